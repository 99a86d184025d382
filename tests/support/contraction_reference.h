/* A contraction's operands on the CPU, and its result from the reference evaluator. */
#ifndef TESTS_SUPPORT_CONTRACTION_REFERENCE_H
#define TESTS_SUPPORT_CONTRACTION_REFERENCE_H

#include "base/random.h"
#include "compiler/select/operands.h"
#include "ir/build.h"
#include "ir/reference/evaluate.h"
#include "runtime/plan/step_kind.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

struct contraction_values {
    struct contraction_operands shapes;
    struct tensor
        tensors[CONTRACTION_MAX_OPERANDS]; /* rank 4; the gaps between elements, and the result, are NaN */
};

static inline void fill_randomly(const struct tensor *tensor, uint64_t key, double deviation)
{
    struct type type = tensor->type;
    type.dtype = DTYPE_F64;
    double *values = allocate((size_t)type_count(&type), sizeof *values);
    for (int64_t i = 0, count = type_count(&type); i < count; i++)
        values[i] = deviation * random_bell(key, (uint64_t)i);
    struct tensor source = tensor_wrap(&type, values);
    tensor_copy(tensor, &source);
    free(values);
}

static inline struct contraction_values contraction_values_create(const struct plan_step *step)
{
    struct contraction_values values = {.shapes = contraction_operands(step)};
    for (int i = 0; i < values.shapes.count; i++) {
        struct tensor *tensor = &values.tensors[i];
        size_t size = contraction_operand_bytes(&values.shapes, i);
        *tensor =
            (struct tensor){{contraction_operand_dtype(&values.shapes, i), 4}, .data = allocate(size, 1)};
        memcpy(tensor->type.dims, values.shapes.views[i].dims, sizeof values.shapes.views[i].dims);
        memcpy(tensor->strides, values.shapes.views[i].strides, sizeof values.shapes.views[i].strides);
        memset(tensor->data, 0xFF, size);
        /* An axis with no stride is filled once. */
        struct tensor distinct = *tensor;
        for (int axis = 0; axis < 4; axis++)
            distinct.type.dims[axis] = tensor->strides[axis] ? tensor->type.dims[axis] : 1;
        int small = step_factors(step).has_rescale ? values.shapes.result - 1
                    : step_is_attention(step)      ? -1
                                                   : 1;
        if (i < values.shapes.result) /* integers wrap around their whole range */
            fill_randomly(&distinct, random_bits(7, (uint64_t)i),
                          dtype_is_integer(tensor->type.dtype) ? 1000
                          : i == small                         ? 1 / sqrt((double)values.shapes.k)
                                                               : 1);
    }
    return values;
}

static inline void contraction_values_release(struct contraction_values *values)
{
    for (int i = 0; i < values->shapes.count; i++)
        free(values->tensors[i].data);
}

static inline enum op contraction_op(const struct plan_step *step, union attributes *attributes)
{
    if (step_is_attention(step)) {
        attributes->attention.has_keep = step->attention.has_keep;
        attributes->attention.has_offset = step->attention.has_offset;
        attributes->attention.has_bias_gradient = step->attention.has_bias_gradient;
        attributes->attention.scale = step->attention.scale;
        attributes->attention.causal = step->attention.causal;
        return step->kind == STEP_ATTENTION ? OP_ATTENTION : OP_ATTENTION_BACKWARD;
    }
    if (step->kind == STEP_MATMUL) {
        memcpy(&attributes->matmul.epilogue, &step->matmul.epilogue, sizeof(struct contraction_epilogue));
        return OP_MATMUL;
    }
    const struct conv_description *conv = &step->conv;
    attributes->conv = (struct conv_attributes){{conv->stride[0], conv->stride[1]},
                                                {conv->dilation[0], conv->dilation[1]},
                                                {conv->before[0], conv->before[1]},
                                                {conv->after[0], conv->after[1]},
                                                conv->groups};
    memcpy(&attributes->conv.epilogue, &conv->epilogue, sizeof(struct contraction_epilogue));
    return conv->direction == CONV_FORWARD ? OP_CONV
           : conv->direction == CONV_DATA  ? OP_CONV_DATA
                                           : OP_CONV_FILTER;
}

/* `number` counts the step's results from 0. The caller frees result->data. */
static inline bool contraction_reference_result(const struct plan_step *step,
                                                const struct contraction_values *values, int number,
                                                struct tensor *result, struct diag *diag)
{
    union attributes attributes = {0};
    enum op op = contraction_op(step, &attributes);
    int n_inputs = values->shapes.result;
    struct tensor operands[CONTRACTION_MAX_OPERANDS];
    struct node *inputs[CONTRACTION_MAX_OPERANDS];
    memcpy(operands, values->tensors, sizeof operands);
    if ((op == OP_CONV && attributes.conv.epilogue.has_bias) ||
        (op == OP_MATMUL && attributes.matmul.epilogue.has_bias))
        operands[2] = tensor_wrap(&(struct type){operands[2].type.dtype, 1, {type_count(&operands[2].type)}},
                                  operands[2].data);
    struct graph *graph = graph_create();
    for (int i = 0; i < n_inputs; i++)
        inputs[i] = build_input(graph, arena_format(&graph->arena, "input%d", i), &operands[i].type);
    const struct type *given = op == OP_CONV_DATA || op == OP_CONV_FILTER ? &operands[n_inputs].type : NULL;
    struct node *node = graph_add(graph, op, inputs, n_inputs, &attributes, given);
    node = number ? build_result(graph, node, number) : node;
    bool done = node ? evaluate_node(node, operands, result, diag) : diag_error(diag, "%s", graph->error);
    graph_destroy(graph);
    return done;
}

static inline bool contraction_reference(const struct plan_step *step,
                                         const struct contraction_values *values, struct tensor *result,
                                         struct diag *diag)
{
    return contraction_reference_result(step, values, 0, result, diag);
}

/* Makes the keep-mask one of dropout, and gives a backward step the o and lse of its forward one. */
static inline bool contraction_values_for_training(const struct plan_step *step,
                                                   const struct contraction_values *values, struct diag *diag)
{
    enum { O = 3, LSE = 5 };
    const struct tensor *keep = &values->tensors[values->shapes.result - 1];
    for (int64_t i = 0; step->attention.has_keep && i < type_count(&keep->type); i++)
        tensor_fill(&(struct tensor){{keep->type.dtype}, .data = tensor_address(keep, i)},
                    random_uniform(11, (uint64_t)i) < 0.2 ? 0 : 1.25);
    if (step->kind != STEP_ATTENTION_BACKWARD)
        return true;
    struct plan_step forward = *step;
    forward.kind = STEP_ATTENTION;
    struct contraction_values inputs = *values;
    inputs.shapes = contraction_operands(&forward);
    memmove(&inputs.tensors[O], &values->tensors[LSE + 1], 3 * sizeof(struct tensor));
    for (int number = 0; number < 2; number++) {
        struct tensor result = {0};
        if (!contraction_reference_result(&forward, &inputs, number, &result, diag))
            return false;
        tensor_copy(&values->tensors[number ? LSE : O], &result);
        free(result.data);
    }
    return true;
}

#endif
