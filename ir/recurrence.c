#include "ir/recurrence.h"

struct recurrence recurrence_of(const struct node *node)
{
    static const struct {
        int gates, states, vectors, rounds, backward_inputs, backward_states;
    } cells[] = {[CELL_RNN] = {1, 1, 0, 1, 2, 1},
                 [CELL_LSTM] = {4, 2, 3, 1, 8, 2},
                 [CELL_GRU] = {3, 1, 1, 1, 5, 1},
                 [CELL_GRU_RESET_FIRST] = {3, 1, 0, 2, 6, 2}};
    const struct recurrent_attributes *attributes = &node->attributes.recurrent;
    const int64_t *dims = node->inputs[0]->type.dims, cell = attributes->cell;
    bool backward = attributes->backward;
    struct recurrence recurrence = {dims[0],
                                    dims[1],
                                    dims[2],
                                    dims[4],
                                    .inputs = backward ? cells[cell].backward_inputs : cells[cell].gates,
                                    .sums = backward ? 1 : cells[cell].gates,
                                    .emitted = backward ? cells[cell].gates : 1,
                                    .states = backward ? cells[cell].backward_states : cells[cell].states,
                                    .vectors = backward ? 0 : cells[cell].vectors,
                                    .rounds = cells[cell].rounds};
    int next = 2;
    recurrence.start_at = attributes->has_start ? next++ : 0;
    recurrence.vectors_at = attributes->has_vectors ? next++ : 0;
    recurrence.mask_at = attributes->has_mask ? next : 0;
    return recurrence;
}

bool recurrence_has_rows(const struct node *node, int operand)
{
    return !operand || (operand > 1 && operand != recurrence_of(node).vectors_at);
}

bool recurrence_uses_tensor_cores(const struct node *node)
{
    return node->op == OP_RECURRENT && (node->math == PRECISION_FP16 || node->math == PRECISION_BF16) &&
           dtype_is_half(node->inputs[1]->type.dtype) && !node->in_loop_kernel;
}

struct node *build_recurrent(struct graph *graph, const struct recurrent_attributes *attributes,
                             struct node *x, struct node *matrix, struct node *start, struct node *vectors,
                             struct node *mask)
{
    union attributes all = {0};
    all.recurrent = *attributes;
    all.recurrent.has_start = start != NULL;
    all.recurrent.has_vectors = vectors != NULL;
    all.recurrent.has_mask = mask != NULL;
    struct node *operands[] = {x, matrix, start, vectors, mask};
    int count = 2;
    for (size_t i = 2; i < COUNT_OF(operands); i++)
        if (operands[i])
            operands[count++] = operands[i];
    return graph->error[0] ? NULL : graph_add(graph, OP_RECURRENT, operands, count, &all, NULL);
}

struct recurrent_attributes usual_recurrent_attributes(enum cell cell)
{
    return (struct recurrent_attributes){cell, .gate = {FUNCTION_SIGMOID}, .candidate = {FUNCTION_TANH},
                                         .output = {FUNCTION_TANH}};
}
