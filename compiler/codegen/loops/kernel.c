/* A kernel is its groups' statements behind one list of parameters. Several groups each get a range of
 * blocks. */
#include "compiler/codegen/loops/kernel.h"

#include "compiler/codegen/loops/decoding.h"
#include "compiler/codegen/loops/depthwise.h"
#include "compiler/codegen/loops/members.h"
#include "compiler/codegen/loops/walk.h"

#include <stdlib.h>

static const char *parameter_type(const struct kernel_operand *operand)
{
    return operand->role == OPERAND_TENSOR     ? storage_type(operand->node->type.dtype)
           : operand->role == OPERAND_PARTIALS ? compute_type(operand->node->type.dtype)
                                               : "unsigned";
}

static const char *assemble(const struct operands *operands, const struct text *body, bool waits_itself,
                            struct arena *arena)
{
    struct text parameters = {0};
    for (size_t i = 0; i < operands->list.count; i++) {
        const struct kernel_operand *operand = &operands->list.items[i];
        /* A load through a restrict pointer may move above await_producers, which only a constant can bear.
         */
        bool constant = operand->role == OPERAND_TENSOR && operand->node->op == OP_CONSTANT;
        text_format(&parameters, "%s%s%s *%sp%zu", i ? ", " : "", operand->written ? "" : "const ",
                    parameter_type(operand), constant ? "__restrict__ " : "", i);
    }
    const char *text = arena_format(arena, "(%s)\n{\n%s%s}\n", text_string(&parameters),
                                    waits_itself ? "" : "    await_producers();\n", text_string(body));
    text_release(&parameters);
    return text;
}

static const char *assemble_stage(const struct operands *operands, const struct text *body,
                                  struct arena *arena)
{
    struct text pointers = {0};
    for (size_t i = 0; i < operands->list.count; i++) {
        const char *type = parameter_type(&operands->list.items[i]);
        text_format(&pointers, "    %s *p%zu = (%s *)operands[%zu];\n", type, i, type, i);
    }
    const char *text = arena_format(arena, "(void **operands, int block)\n{\n%s%s}\n", text_string(&pointers),
                                    text_string(body));
    text_release(&pointers);
    return text;
}

static const char *describe(const struct group *group, const struct tiling *tiling, struct arena *arena)
{
    const char *kind = !group->reduced      ? (tiling->transposes ? "tiled transpose" : "pointwise")
                       : tiling->along_rows ? "row reduction"
                                            : "column reduction";
    const char *manner = tiling->clustered                            ? ", shared by a cluster"
                         : tiling->splits > 1                         ? ", split over blocks"
                         : group->revisits && tiling->iterations == 1 ? ", held in registers"
                                                                      : "";
    return arena_format(arena, "loop kernel: %s%s, %d elements at a time", kind, manner,
                        tiling->kept.vector_width * tiling->reduced.vector_width);
}

struct kernel generate_kernel(const struct launch *launch, const struct kernel_context *context)
{
    struct kernel kernel = {0};
    struct operands operands = {0};
    struct text body = {0};
    bool several = launch->groups.count > 1;
    const struct node *first = launch->groups.items[0]->members.items[0].node;
    for (size_t i = 0; i < launch->groups.count; i++) {
        const struct group *group = launch->groups.items[i];
        if (is_tiled_depthwise(group->members.items[0].node) && !several && !context->is_stage) {
            write_depthwise(group, context, &operands, &kernel, &body);
            continue;
        }
        if (has_decoding_kernel(first)) {
            (is_matvec(first) ? write_matvec : write_cache_attention)(group, context, &operands, &kernel,
                                                                      &body);
            continue;
        }
        struct tiling tiling = choose_tiling(group, several, context);
        struct emitter emitter;
        emitter_open(&emitter, group, context, &operands,
                     tiling.kept.vector_width * tiling.reduced.vector_width);
        emitter.writer.outermost->depth += several;
        emitter.writer.has_pool = context->is_stage;
        write_group(&emitter, &tiling, kernel.blocks);
        report_watches(&emitter);
        kernel.blocks += (uint32_t)(tiling.tiles * tiling.splits);
        kernel.threads = (uint32_t)(tiling.kept.threads * tiling.reduced.threads);
        kernel.cluster = tiling.clustered ? (uint32_t)tiling.splits : 0;
        kernel.resident = tiling.resident;
        kernel.pool_bytes = MAX(kernel.pool_bytes, emitter.writer.pool_bytes);
        kernel.cooperates = group->reduced != 0;
        const char *statements = text_string(&emitter.writer.outermost->text);
        if (several) {
            text_format(&body, "    if (BLOCK < %u) {\n%s        return;\n    }\n", kernel.blocks,
                        statements);
        } else {
            text_format(&body, "%s", statements);
            kernel.schedule = describe(group, &tiling, context->arena);
        }
        emitter_release(&emitter);
    }
    if (several)
        kernel.schedule =
            arena_format(context->arena, "loop kernel: %zu tensors in one launch", launch->groups.count);
    kernel.text = context->is_stage ? assemble_stage(&operands, &body, context->arena)
                                    : assemble(&operands, &body, is_matvec(first), context->arena);
    kernel.n_operands = operands.list.count;
    kernel.operands =
        arena_copy(context->arena, operands.list.items, kernel.n_operands * sizeof *kernel.operands);
    free(operands.list.items);
    text_release(&body);
    return kernel;
}

const char *kernel_definition(const struct kernel *kernel, const char *name, struct arena *arena)
{
    return arena_format(arena, "/* %s */\nKERNEL(%u%s) %s%s\n", kernel->schedule, kernel->threads,
                        kernel->resident ? arena_format(arena, ", %d", kernel->resident) : "", name,
                        kernel->text);
}
