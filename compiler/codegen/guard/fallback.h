/* The source of a plan's guard: one kernel that holds the whole FP32 fallback, a stage for each launch.
 * guard.cuh says how it runs. */
#ifndef COMPILER_CODEGEN_GUARD_FALLBACK_H
#define COMPILER_CODEGEN_GUARD_FALLBACK_H

#include "base/map.h"
#include "compiler/codegen/loops/kernel.h"
#include "runtime/plan/plan.h"

#define GUARD_KERNEL "mpc_guard"

#define DEFINE(source, name, value) text_format(source, "#define " name " %d\n", (int)(value))

/* The guard's first operands. The watched inputs, the scanned outputs and the inputs whose contrast is tested
 * follow, and then the operands of each stage. */
enum { GUARD_FLAGS, GUARD_COUNTERS, GUARD_COUNT, GUARD_FIXED_OPERANDS };
enum { GUARD_COUNTER_BYTES = 16 };

struct fallback_stage {
    int function, shape; /* a case of run_stage, and for a contraction its row in that function's table */
    uint32_t n_operands;
    int64_t blocks;
};

/* A zeroed one has no stages. */
struct fallback {
    LIST(struct fallback_stage) stages;
    struct map loop_functions; /* by their text */
    struct text loops, gemms, attentions, inputs, outputs, contrasts;
    int n_loops, n_gemms, n_attentions, n_inputs, n_outputs, n_contrast_operands;
    /* What any of them has, so that the code for the rest can be left out. A set has a bit for each type. */
    unsigned gemm_dtypes, attention_dtypes, input_dtypes;
    bool any_bias, any_offset, any_keep;
    int shared_bytes;
    double flops;
};

/* Call it for each input that may be too small, in the order of their operands. */
void fallback_add_input(struct fallback *fallback, const struct node *input, double low);
/* Then for each small output that the guard itself must scan. */
void fallback_add_output(struct fallback *fallback, const struct type *type);
/* Then for each input with a least contrast. With `live`, the next operand is the run's sizes. */
void fallback_add_contrasts(struct fallback *fallback, const struct type *type, const struct port_words *live,
                            const struct input_range *range);
/* For a kernel that was generated as a stage. */
void fallback_add_loop(struct fallback *fallback, const struct kernel *kernel);
/* `step` describes the node, whose operands and result may each have an element type of their own. */
void fallback_add_contraction(struct fallback *fallback, const struct node *node,
                              const struct plan_step *step);

/* As many as its work can use. */
uint32_t fallback_blocks(const struct fallback *fallback, int multiprocessors);
/* All of a kernel's source up to run_stages (stages.cuh). The stages' operands start at `first_operand`. */
void fallback_write_stages(const struct fallback *fallback, uint32_t blocks, int first_operand,
                           struct text *source);
const char *fallback_source(const struct fallback *fallback, uint32_t blocks, int n_slots,
                            struct arena *arena);
void fallback_release(struct fallback *fallback);

/* shapes.c: these append one row of a table, and return how many blocks the stage has. */
int64_t write_gemm_shape(struct text *table, const struct node *node, const struct plan_step *step);
int64_t write_attention_shape(struct text *table, const struct node *node, const struct plan_step *step);

#endif
