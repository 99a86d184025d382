/* Chooses between two ways to run a contraction and the loop kernel after it: as they are, or as one
 * tensor-core kernel with a generated epilogue. */
#ifndef COMPILER_AUTOTUNE_EPILOGUES_H
#define COMPILER_AUTOTUNE_EPILOGUES_H

#include "compiler/codegen/epilogue.h"
#include "compiler/select/select.h"
#include "ir/tensor/type.h"

/* An operand of the loop kernel, as timing it needs to know. */
struct epilogue_operand {
    enum { EPILOGUE_TENSOR, EPILOGUE_RESULT, EPILOGUE_SCRATCH } kind; /* the contraction's result; zeros */
    enum dtype dtype;
    bool written;
    uint64_t offset, size; /* in its buffer */
};

struct epilogue_pair {
    const struct plan_step *contraction; /* with its choice */
    struct generated_epilogue epilogue;
    const char *loop_source; /* of a kernel named GENERATED_ENTRY */
    struct kernel_launch loop_launch;
    const struct epilogue_operand *operands;
    uint32_t n_operands;
    uint64_t read_bytes; /* of the result, in the loop kernel's traffic */

    /* The outcome. */
    bool fuses;
    struct step_choice choice;
    uint64_t workspace_bytes;
    const char *note; /* the kernel, or why there is none */
};

/* Each distinct pair takes its stored tuning result, else a fresh one, else what the estimates prefer. The
 * outcomes live in the arena. */
bool choose_epilogues(struct epilogue_pair *pairs, size_t n_pairs, const struct select_options *options,
                      struct arena *arena, struct diag *diag);

#endif
