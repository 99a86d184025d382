/* Dedicated kernels: handwritten ones, for the operations of CLASS_DEDICATED, which no loop nest expresses.
 *
 * Each is a call of one function of a .cuh library, with a structure of constants that describes the work.
 * Inlining makes that as quick as a template, and several such kernels can share a module, or be stages of
 * the guard's fallback. A library is written in the dialect, and ends with a function's closing brace. */
#ifndef COMPILER_CODEGEN_DEDICATED_DEDICATED_H
#define COMPILER_CODEGEN_DEDICATED_DEDICATED_H

#include "compiler/codegen/loops/kernel.h"

enum { MOST_DEDICATED_LAUNCHES = 24, MOST_SCRATCH_BUFFERS = 3 };

/* What computes one node. Every tensor is row-major, without gaps, and aligned to 16 bytes. */
struct dedicated_launches {
    struct kernel kernels[MOST_DEDICATED_LAUNCHES];
    int count;
    uint64_t scratch_bytes[MOST_SCRATCH_BUFFERS]; /* of the buffers that OPERAND_SCRATCH numbers */
};

/* The group holds the node, and then those of its further results that are used. */
void generate_dedicated(const struct group *group, const struct kernel_context *context,
                        struct dedicated_launches *launches);

/* For the generators. Appends a launch whose body is `statements`. They see the operands as `void *p0`, `p1`
 * and so on, the block's number as BLOCK, and kernel.pool_bytes of shared memory as `pool`. */
void add_dedicated_launch(struct dedicated_launches *launches, const struct kernel_context *context,
                          struct kernel kernel, const char *statements);
struct kernel_operand tensor_operand(const struct node *node, bool written);

void generate_recurrent(const struct node *node, const struct kernel_context *context,
                        struct dedicated_launches *launches);
void generate_argsort(const struct node *node, const struct kernel_context *context,
                      struct dedicated_launches *launches);
void generate_suppress(const struct node *node, const struct kernel_context *context,
                       struct dedicated_launches *launches);

#endif
