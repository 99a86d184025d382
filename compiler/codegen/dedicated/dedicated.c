#include "compiler/codegen/dedicated/dedicated.h"

#include <assert.h>

struct kernel_operand tensor_operand(const struct node *node, bool written)
{
    return (struct kernel_operand){OPERAND_TENSOR, node, written, type_bytes(&node->type)};
}

static void open_stage(const struct kernel *kernel, struct text *text)
{
    text_format(text, "(void **operands, int block)\n{\n");
    for (size_t i = 0; i < kernel->n_operands; i++)
        text_format(text, "    void *p%zu = operands[%zu];\n", i, i);
}

static void open_kernel(const struct kernel *kernel, struct text *text)
{
    for (size_t i = 0; i < kernel->n_operands; i++)
        text_format(text, "%svoid *p%zu", i ? ", " : "(", i);
    text_format(text, ")\n{\n");
    if (kernel->pool_bytes)
        text_format(text, "    SHARED ALIGNED unsigned char pool[%d];\n", kernel->pool_bytes);
    text_format(text, "    await_producers();\n");
}

void add_dedicated_launch(struct dedicated_launches *launches, const struct kernel_context *context,
                          struct kernel kernel, const char *statements)
{
    assert(launches->count < MOST_DEDICATED_LAUNCHES &&
           (!context->is_stage || kernel.threads == STAGE_THREADS));
    struct text text = {0};
    (context->is_stage ? open_stage : open_kernel)(&kernel, &text);
    kernel.text = arena_format(context->arena, "%s%s}\n", text_string(&text), statements);
    kernel.operands =
        arena_copy(context->arena, kernel.operands, kernel.n_operands * sizeof *kernel.operands);
    kernel.cooperates = true;
    launches->kernels[launches->count++] = kernel;
    text_release(&text);
}

void generate_dedicated(const struct group *group, const struct kernel_context *context,
                        struct dedicated_launches *launches)
{
    const struct node *node = group->members.items[0].node;
    switch (node->op) {
    case OP_RECURRENT: generate_recurrent(node, context, launches); break;
    case OP_ARGSORT: generate_argsort(node, context, launches); break;
    case OP_SUPPRESS: generate_suppress(node, context, launches); break;
    default: assert(!"a dedicated operation without a generator");
    }
}
