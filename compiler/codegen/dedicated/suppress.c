/* The launch of a non-maximum suppression; suppress.cuh has its code. */
#include "compiler/codegen/dedicated/dedicated.h"
#include "elements.cuh.h"
#include "suppress.cuh.h"

/* A box, with its area and its group, and whether it is still there. */
enum { BYTES_PER_THREAD = 28 };

void generate_suppress(const struct node *node, const struct kernel_context *context,
                       struct dedicated_launches *launches)
{
    const struct type *boxes = &node->inputs[0]->type;
    struct kernel_operand operands[] = {tensor_operand(node->inputs[0], false),
                                        tensor_operand(node->inputs[1], false),
                                        tensor_operand(node->inputs[2], false), tensor_operand(node, true)};
    struct kernel kernel = {.operands = operands,
                            .n_operands = COUNT_OF(operands),
                            .libraries = {elements_cuh, suppress_cuh},
                            .blocks = (uint32_t)boxes->dims[0],
                            .threads = STAGE_THREADS,
                            .pool_bytes = STAGE_THREADS * BYTES_PER_THREAD,
                            .schedule =
                                "dedicated kernel: non-maximum suppression, a block for each row of boxes"};
    add_dedicated_launch(
        launches, context, kernel,
        arena_format(context->arena,
                     "    const struct suppression work = {%d, %d, %d, %d};\n"
                     "    suppress(work, p0, (const int *)p1, p2, (int *)p3, pool, BLOCK);\n",
                     (int)boxes->dtype, (int)node->inputs[2]->type.dtype, (int)boxes->dims[1],
                     (int)node->type.dims[1]));
}
