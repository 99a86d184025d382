/* Weights that are made of other weights, without the float64 copy of the whole that evaluate_node gives. */
#include "base/parallel.h"
#include "ir/reference/evaluation.h"

#include <stdlib.h>

enum { SLAB_ELEMENTS = 1 << 16 };

struct derivation {
    struct node node; /* a copy, whose inputs may go before it does */
    struct tensor *operands;
};

/* Neighbours in the source stay neighbours, since transposing costs several times as much as copying. */
static struct tensor choose_layout(const struct node *node, const struct tensor *source,
                                   const struct type *type)
{
    if (node->op == OP_CONCAT || node->op == OP_PAD)
        return tensor_with_innermost(type, tensor_densest_axis(source));
    for (int axis = type->rank; node->op == OP_RESHAPE && axis-- > 0;) {
        struct tensor layout = tensor_with_innermost(type, axis), view;
        if (evaluation_reshape(&layout, &source->type, &view) &&
            tensor_densest_axis(&view) == tensor_densest_axis(source))
            return layout;
    }
    return tensor_wrap(type, NULL);
}

static void move_elements(const void *context, const struct tensor *result)
{
    const struct derivation *derivation = context;
    struct tensor view;
    if (derivation->node.op != OP_RESHAPE)
        evaluate_indexing(&(struct evaluation){&derivation->node, derivation->operands, result});
    else if (evaluation_reshape(result, &derivation->operands->type, &view))
        tensor_copy(&view, derivation->operands);
}

struct slabs {
    const struct node *node;
    struct tensor operands[3], result;
    int axis;
};

static void compute_slab(void *context, int64_t begin, int64_t end)
{
    const struct slabs *job = context;
    struct node node = *job->node;
    node.type.dims[job->axis] = end - begin;
    struct tensor operands[COUNT_OF(job->operands)], exact;
    for (int i = 0; i < node.n_inputs; i++)
        operands[i] = tensor_slice(&job->operands[i], job->axis, begin, end - begin);
    struct diag diag = {0};
    if (!evaluate_node(&node, operands, &exact, &diag))
        out_of_memory();
    struct tensor place = tensor_slice(&job->result, job->axis, begin, end - begin);
    tensor_copy(&place, &exact);
    free(exact.data);
}

static void compute_elements(const void *context, const struct tensor *result)
{
    const struct derivation *derivation = context;
    const struct node *node = &derivation->node;
    struct slabs job = {node, .result = *result};
    for (int i = 0; i < node->n_inputs; i++) {
        struct tensor held = tensor_hold(&derivation->operands[i]);
        job.operands[i] = tensor_broadcast(&held, &node->type);
    }
    while (node->type.dims[job.axis] == 1)
        job.axis++;
    int64_t count = node->type.dims[job.axis];
    parallel_for(count, divide_up(SLAB_ELEMENTS, type_count(&node->type) / count), compute_slab, &job);
    for (int i = 0; i < node->n_inputs; i++)
        tensor_release(&derivation->operands[i]);
}

bool evaluate_weight(const struct node *node, const struct tensor *operands, enum dtype dtype,
                     struct arena *arena, struct tensor *result, struct diag *diag)
{
    struct type type = node->type;
    type.dtype = dtype;
    bool moves = node->op == OP_CONCAT || node->op == OP_PAD || node->op == OP_RESHAPE;
    bool is_arithmetic = node_class(node) == CLASS_ELEMENTWISE && dtype_is_float(dtype);
    if ((moves || is_arithmetic) && type_count(&type) > 1) {
        struct derivation derivation = {
            *node, arena_copy(arena, operands, (size_t)node->n_inputs * sizeof *operands)};
        *result = choose_layout(node, operands, &type);
        return tensor_derive(result, moves ? move_elements : compute_elements,
                             arena_copy(arena, &derivation, sizeof derivation), arena, diag);
    }
    struct tensor exact;
    bool made =
        evaluate_node(node, operands, &exact, diag) && tensor_allocate_weight(result, &type, arena, diag);
    if (made)
        tensor_copy(result, &exact);
    free(exact.data);
    return made;
}
