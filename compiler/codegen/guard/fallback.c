#include "compiler/codegen/guard/fallback.h"

#include "contrast.cuh.h"
#include "fallback_attention.cuh.h"
#include "fallback_gemm.cuh.h"
#include "fallback_tile.cuh.h"
#include "guard.cuh.h"
#include "passes/legalize/attention.h"
#include "passes/rewrite.h"
#include "stages.cuh.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { FUNCTION_GEMM, FUNCTION_ATTENTION, FIRST_LOOP_FUNCTION };
enum { TILE_BYTES = 2 * 16 * 68 * 4 }; /* the two tiles of fallback_tile.cuh */
/* More tickets than this for each block would only add atomics. */
enum { TICKETS_PER_BLOCK = 4 };
/* Every run pays for the launch of each block, so a small model gets few. */
static const double flops_per_block = 4e6;
enum { FEWEST_BLOCKS = 8, BLOCKS_PER_MULTIPROCESSOR = 2 };

void fallback_add_input(struct fallback *fallback, const struct node *input, double low)
{
    text_format(&fallback->inputs, "    {%d, %d, %lld, (float)%a},\n",
                GUARD_FIXED_OPERANDS + fallback->n_inputs++, input->type.dtype,
                (long long)type_count(&input->type), low);
    fallback->input_dtypes |= 1U << input->type.dtype;
}

void fallback_add_output(struct fallback *fallback, const struct type *type)
{
    text_format(&fallback->outputs, " ACTION(%d, %d, %lld)",
                GUARD_FIXED_OPERANDS + fallback->n_inputs + fallback->n_outputs++, type->dtype,
                (long long)type_count(type));
}

static int own_operand_count(const struct fallback *fallback)
{
    return GUARD_FIXED_OPERANDS + fallback->n_inputs + fallback->n_outputs + fallback->n_contrast_operands;
}

void fallback_add_contrasts(struct fallback *fallback, const struct type *type, const struct port_words *live,
                            const struct input_range *range)
{
    struct text *list = &fallback->contrasts;
    const struct dtype_info *dtype = &dtype_table[type->dtype];
    bool is_coded = dtype_is_float(type->dtype) && dtype->bits < 32;
    int operand = own_operand_count(fallback);
    fallback->n_contrast_operands += live ? 2 : 1;
    for (int axis = 0; axis < type->rank; axis++) {
        if (!(range->contrasts[axis] > 0))
            continue;
        text_format(list, " ACTION(%d, %s, %s%s", operand, dtype->kernel_type, is_coded ? "from_" : "(float)",
                    is_coded ? dtype->name : "");
        const int starts[] = {0, MIN(axis, 1), axis, axis + 1, type->rank};
        for (int part = 0; part < 4; part++) {
            text_format(list, ", 1");
            for (int i = starts[part]; i < starts[part + 1]; i++)
                if (live && live->words[i])
                    text_format(list, " * LIVE_SIZE(%d, %u)", operand + 1, live->words[i] - 1);
                else
                    text_format(list, " * %lld", (long long)type->dims[i]);
        }
        text_format(list, ", (float)%a, (float)%a)", range->contrasts[axis], range->mean_square);
    }
}

void fallback_add_loop(struct fallback *fallback, const struct kernel *kernel)
{
    void **known = map_slot(&fallback->loop_functions, kernel->text, strlen(kernel->text));
    if (!*known) {
        int function = FIRST_LOOP_FUNCTION + fallback->n_loops++;
        *known = arena_copy(&fallback->loop_functions.keys, &function, sizeof function);
        for (int i = 0; i < MOST_LIBRARIES && kernel->libraries[i]; i++)
            if (!strstr(text_string(&fallback->loops), kernel->libraries[i]))
                text_format(&fallback->loops, "%s", kernel->libraries[i]);
        text_format(&fallback->loops, "/* %s */\nNOINLINE void run_loop_%d%s\n", kernel->schedule, function,
                    kernel->text);
    }
    fallback->shared_bytes = MAX(fallback->shared_bytes, kernel->pool_bytes);
    LIST_PUSH(fallback->stages,
              (struct fallback_stage){*(const int *)*known, 0, (uint32_t)kernel->n_operands, kernel->blocks});
}

static void note_operands(struct fallback *fallback, const struct node *node)
{
    unsigned *dtypes = node->op == OP_ATTENTION ? &fallback->attention_dtypes : &fallback->gemm_dtypes;
    *dtypes |= 1U << node->type.dtype;
    for (int i = 0; i < node->n_inputs; i++)
        *dtypes |= 1U << node->inputs[i]->type.dtype;
    if (node->op != OP_ATTENTION)
        return;
    fallback->any_bias |= attention_bias_index(node) != 0;
    fallback->any_offset |= attention_offset_index(node) != 0;
    fallback->any_keep |= attention_keep_index(node) != 0;
}

void fallback_add_contraction(struct fallback *fallback, const struct node *node,
                              const struct plan_step *step)
{
    struct fallback_stage stage =
        node->op == OP_ATTENTION
            ? (struct fallback_stage){FUNCTION_ATTENTION, fallback->n_attentions++, step->n_operands,
                                      write_attention_shape(&fallback->attentions, node, step)}
            : (struct fallback_stage){FUNCTION_GEMM, fallback->n_gemms++, step->n_operands,
                                      write_gemm_shape(&fallback->gemms, node, step)};
    LIST_PUSH(fallback->stages, stage);
    note_operands(fallback, node);
    fallback->flops += node_flops(node);
}

uint32_t fallback_blocks(const struct fallback *fallback, int multiprocessors)
{
    double wanted = fallback->flops / flops_per_block;
    for (size_t i = 0; i < fallback->stages.count; i++)
        wanted = fmax(wanted, (double)fallback->stages.items[i].blocks / TICKETS_PER_BLOCK);
    return (uint32_t)fmin(fmax(wanted, FEWEST_BLOCKS), BLOCKS_PER_MULTIPROCESSOR * multiprocessors);
}

static void write_constants(const struct fallback *fallback, uint32_t blocks, int n_slots,
                            struct text *source)
{
    DEFINE(source, "GUARD_BLOCKS", blocks);
    DEFINE(source, "N_SLOTS", n_slots);
    DEFINE(source, "N_INPUTS", fallback->n_inputs);
    DEFINE(source, "INPUT_DTYPES", fallback->input_dtypes);
    text_format(source, "#define FOR_OUTPUTS(ACTION)%s\n", text_string(&fallback->outputs));
    DEFINE(source, "FLAG_RANGE", FLAG_RANGE);
    DEFINE(source, "FLAG_TINY", FLAG_TINY);
    DEFINE(source, "FLAG_CHECK", FLAG_CHECK);
    DEFINE(source, "FLAGS_PER_SLOT", FLAGS_PER_SLOT);
    DEFINE(source, "OPERAND_FLAGS", GUARD_FLAGS);
    DEFINE(source, "OPERAND_COUNTERS", GUARD_COUNTERS);
    DEFINE(source, "OPERAND_COUNT", GUARD_COUNT);
    text_format(source,
                "struct watched_input {\n    int operand, dtype, count;\n    float low;\n};\n"
                "TABLE struct watched_input inputs[] = {\n%s    {0}};\n",
                text_string(&fallback->inputs));
}

static void write_table(const struct fallback *fallback, uint32_t blocks, int first_operand,
                        struct text *source)
{
    text_format(source,
                "struct stage {\n    int function, shape, first_operand, blocks, first_ticket, tickets;\n};\n"
                "TABLE struct stage stages[] = {\n");
    int64_t operand = first_operand, ticket = 0;
    for (size_t i = 0; i < fallback->stages.count; i++) {
        const struct fallback_stage *stage = &fallback->stages.items[i];
        int64_t tickets = MIN(stage->blocks, (int64_t)TICKETS_PER_BLOCK * blocks);
        text_format(source, "    {%d, %d, %lld, %lld, %lld, %lld},\n", stage->function, stage->shape,
                    (long long)operand, (long long)stage->blocks, (long long)ticket, (long long)tickets);
        operand += stage->n_operands;
        ticket += tickets;
    }
    text_format(source, "    {0}};\n");
    DEFINE(source, "N_TICKETS", ticket);
}

static void write_dispatch(const struct fallback *fallback, struct text *source)
{
    text_format(source, "DEVICE void run_stage(const struct stage *stage, void **operands, int block)\n{\n"
                        "    switch (stage->function) {\n");
    if (fallback->n_gemms)
        text_format(source, "    case %d: run_gemm(&gemms[stage->shape], operands, block); break;\n",
                    FUNCTION_GEMM);
    if (fallback->n_attentions)
        text_format(source,
                    "    case %d: run_attention(&attentions[stage->shape], operands, block); break;\n",
                    FUNCTION_ATTENTION);
    for (int i = FIRST_LOOP_FUNCTION; i < FIRST_LOOP_FUNCTION + fallback->n_loops; i++)
        text_format(source, "    case %d: run_loop_%d(operands, block); break;\n", i, i);
    text_format(source, "    }\n}\n");
}

void fallback_write_stages(const struct fallback *fallback, uint32_t blocks, int first_operand,
                           struct text *source)
{
    DEFINE(source, "POOL_BYTES", MAX(fallback->shared_bytes, TILE_BYTES));
    DEFINE(source, "LOWEST_BIAS", LOWEST_BIAS);
    DEFINE(source, "CONTRACTION_RELU", CONTRACTION_RELU);
    DEFINE(source, "DTYPE_F32", DTYPE_F32);
    DEFINE(source, "DTYPE_F16", DTYPE_F16);
    DEFINE(source, "DTYPE_BF16", DTYPE_BF16);
    DEFINE(source, "DTYPE_F64", DTYPE_F64);
    DEFINE(source, "DTYPE_E4M3", DTYPE_E4M3);
    DEFINE(source, "GEMM_DTYPES", fallback->gemm_dtypes);
    DEFINE(source, "ATTENTION_DTYPES", fallback->attention_dtypes);
    DEFINE(source, "ANY_BIAS", fallback->any_bias);
    DEFINE(source, "ANY_OFFSET", fallback->any_offset);
    DEFINE(source, "ANY_KEEP", fallback->any_keep);
    text_format(source, "%s", fallback_tile_cuh);
    if (fallback->n_gemms)
        text_format(source, "%sTABLE struct gemm gemms[] = {\n%s};\n", fallback_gemm_cuh,
                    text_string(&fallback->gemms));
    if (fallback->n_attentions)
        text_format(source, "%sTABLE struct attention attentions[] = {\n%s};\n", fallback_attention_cuh,
                    text_string(&fallback->attentions));
    text_format(source, "#undef BLOCK\n#define BLOCK block\n%s", text_string(&fallback->loops));
    write_table(fallback, blocks, first_operand, source);
    write_dispatch(fallback, source);
    text_format(source, "%s", stages_cuh);
}

const char *fallback_source(const struct fallback *fallback, uint32_t blocks, int n_slots,
                            struct arena *arena)
{
    struct text source = {0};
    write_constants(fallback, blocks, n_slots, &source);
    fallback_write_stages(fallback, blocks, own_operand_count(fallback), &source);
    if (fallback->n_contrast_operands)
        text_format(&source, "#define FOR_CONTRASTS(ACTION)%s\n%s", text_string(&fallback->contrasts),
                    contrast_cuh);
    const char *text = arena_format(arena, "%s%s", text_string(&source), guard_cuh);
    text_release(&source);
    return text;
}

void fallback_release(struct fallback *fallback)
{
    free(fallback->stages.items);
    map_release(&fallback->loop_functions);
    text_release(&fallback->loops);
    text_release(&fallback->gemms);
    text_release(&fallback->attentions);
    text_release(&fallback->inputs);
    text_release(&fallback->outputs);
    text_release(&fallback->contrasts);
}
