/* A tensor-core kernel's source is a template, one of the .cuh files, after #defines that specialize it. */
#ifndef COMPILER_CODEGEN_TEMPLATE_H
#define COMPILER_CODEGEN_TEMPLATE_H

#include "base/memory.h"
#include "base/text.h"
#include "compiler/codegen/epilogue.h"
#include "runtime/plan/contraction.h"

#include <stdbool.h>

struct definition {
    const char *name;
    int64_t value;
};

void define_all(struct text *text, const struct definition *definitions, size_t count);
/* HAS_BIAS, HAS_RESIDUAL, HAS_RELU and HAS_GELU. */
void define_epilogue(struct text *text, const struct contraction_epilogue *epilogue);

/* HAS_GENERATED_EPILOGUE, and its source for vectors of this width. Without one, what stands in for it. */
void define_generated_epilogue(struct text *text, const struct generated_epilogue *epilogue, int width);

struct template_operand {
    const char *type, *name; /* a pointer to that type */
    bool present;
};

/* OPERAND_PARAMETERS declares those that are present. OPERAND_VALUES lists all, with 0 for the others. */
void define_operands(struct text *text, const struct template_operand *operands, size_t count);
/* The same for a family that stops early. With a count the parameters end in `sizes`, which only the kernel's
 * own body sees. There LIVE_PART(total) is the live part of a multiple of the capacity. */
void define_live_operands(struct text *text, const struct template_operand *operands, size_t count,
                          const struct live_count *live);

/* Releases the text, and returns a copy of it. */
const char *keep_text(struct text *text, struct arena *arena);

/* Appends the template at `path`, which starts at compiler/codegen/. The first #include of each file is
 * replaced with its text and later ones are dropped, whatever #if they stand under. So a kernel's source
 * stands alone, and has only the primitives that it asks for. */
void append_template(struct text *text, const char *path);

#endif
