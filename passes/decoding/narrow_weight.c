#include "passes/decoding/narrow_weight.h"

#include "ir/reference/evaluate.h"
#include "passes/repeat.h"
#include "passes/rewrite.h"

#include <math.h>

enum { VALUES, SCALES, ZEROS };

static bool is_plain_float(enum dtype dtype)
{
    return dtype == DTYPE_F32 || dtype_is_half(dtype);
}

/* The dequantize beneath the node, if it is all there. `view` gets the node's strides over it. */
static const struct node *find_dequantize(const struct node *node, struct tensor *view)
{
    static const char origin[8];
    if (!is_plain_float(node->type.dtype))
        return NULL;
    if (node->op == OP_DEQUANTIZE) {
        *view = tensor_wrap(&node->type, origin);
        return node;
    }
    if (node->op == OP_COPY || node->op == OP_CAST)
        return find_dequantize(node->inputs[0], view);
    struct tensor inner;
    const struct node *found =
        node->op == OP_RESHAPE || node->op == OP_TRANSPOSE ? find_dequantize(node->inputs[0], &inner) : NULL;
    return found && evaluate_view(node, &inner, view) ? found : NULL;
}

/* How many neighbouring elements along the axes [first, end) share a scale; 0 if those that do are not
 * neighbours. */
static int64_t run_along(const struct type *values, const struct type *scales, int first, int end)
{
    int64_t run = 1;
    for (int axis = first; axis < end; axis++) {
        if (!scales->rank || scales->dims[axis] == 1)
            run *= values->dims[axis];
        else if (run > 1)
            return 0;
    }
    return run;
}

static bool find_groups(struct narrow_weight *weight)
{
    const struct type *values = &weight->values->type, *scales = &weight->scales->type;
    int64_t outer = weight->is_depth_major ? weight->depth : weight->all_columns, count = 1;
    int middle = 0;
    while (count < outer)
        count *= values->dims[middle++];
    int64_t runs[] = {run_along(values, scales, 0, middle), run_along(values, scales, middle, values->rank)};
    weight->columns = runs[weight->is_depth_major];
    weight->group = runs[!weight->is_depth_major];
    return count == outer && weight->columns && weight->group;
}

static bool find_zeros(struct narrow_weight *weight, struct node *zeros)
{
    enum dtype dtype = weight->values->type.dtype;
    double zero;
    if (!is_uniform(zeros, &zero)) {
        weight->zeros = zeros;
        return zeros->op == OP_CONSTANT && dtype_is_integer(dtype) && zeros->type.dtype == dtype &&
               type_same_shape(&zeros->type, &weight->scales->type);
    }
    bool fits = dtype_is_fp8(dtype) ? zero == 0
                                    : zero == rint(zero) && zero >= dtype_table[dtype].lowest &&
                                          zero <= dtype_table[dtype].highest;
    weight->zero = fits ? (int)zero : 0;
    return fits;
}

bool find_narrow_weight(const struct node *operand, struct narrow_weight *weight)
{
    *weight = (struct narrow_weight){0};
    struct tensor view;
    const struct node *node = operand->type.rank == 2 ? find_dequantize(operand, &view) : NULL;
    if (!node)
        return false;
    struct narrow_weight found = {node->inputs[VALUES], node->inputs[SCALES],
                                  .all_columns = operand->type.dims[1], .depth = operand->type.dims[0]};
    found.is_depth_major = found.all_columns > 1 && found.depth > 1 && view.strides[1] == 1;
    enum dtype dtype = found.values->type.dtype;
    if (found.values->op != OP_CONSTANT || found.scales->op != OP_CONSTANT || dtype_bits(dtype) > 8 ||
        !is_plain_float(found.scales->type.dtype) || !type_same_shape(&found.values->type, &node->type) ||
        !find_groups(&found) || !find_zeros(&found, node->inputs[ZEROS]))
        return false;
    *weight = found;
    return true;
}

/* One of the constants as a matrix with the depth innermost, where an element serves so many columns and so
 * much of the depth. */
static struct node *as_matrix(struct graph *graph, const struct narrow_weight *weight,
                              const struct node *constant, int64_t columns, int64_t group)
{
    int64_t dims[2];
    dims[weight->is_depth_major] = weight->all_columns / columns;
    dims[!weight->is_depth_major] = weight->depth / group;
    struct node *matrix = build_reshape(graph, rebuild(graph, constant, NULL, 0, NULL, NULL), 2, dims);
    return weight->is_depth_major ? build_swap_axes(graph, matrix, 0, 1) : matrix;
}

/* From such matrices. */
static struct node *build_operand(struct graph *graph, struct node *values, struct node *scales,
                                  struct node *zeros, int zero, enum dtype dtype)
{
    if (!values || !scales)
        return NULL;
    const int64_t *all = values->type.dims, *blocks = scales->type.dims,
                  each[] = {blocks[0], 1, blocks[1], 1};
    struct node *operands[] = {
        build_reshape(graph, values, 4,
                      (int64_t[]){blocks[0], all[0] / blocks[0], blocks[1], all[1] / blocks[1]}),
        build_reshape(graph, scales, 4, each),
        zeros ? build_reshape(graph, zeros, 4, each) : build_scalar(graph, DTYPE_F32, zero)};
    struct node *wide = graph_add(graph, OP_DEQUANTIZE, operands, 3, NULL, NULL);
    if (wide)
        wide->type.dtype = dtype;
    return build_swap_axes(graph, build_reshape(graph, wide, 2, all), 0, 1);
}

struct node *build_narrow_weight(struct graph *graph, const struct narrow_weight *weight, enum dtype dtype)
{
    return join_narrow_weights(graph, weight, 1, dtype);
}

struct node *join_narrow_weights(struct graph *graph, const struct narrow_weight *parts, int count,
                                 enum dtype dtype)
{
    int64_t columns = parts->columns;
    for (int i = 1; i < count; i++)
        columns = parts[i].columns == columns ? columns : 1;
    struct node *joined[3] = {0},
                **matrices = arena_allocate(&graph->arena, (size_t)count, sizeof(struct node *));
    for (int role = VALUES; role <= (parts->zeros ? ZEROS : SCALES); role++) {
        for (int i = 0; i < count; i++) {
            const struct narrow_weight *part = &parts[i];
            matrices[i] =
                role == VALUES
                    ? as_matrix(graph, part, part->values, 1, 1)
                    : build_repeat(graph,
                                   as_matrix(graph, part, role == SCALES ? part->scales : part->zeros,
                                             part->columns, part->group),
                                   0, part->all_columns / columns, REPEAT_EACH);
        }
        joined[role] = build_concat(graph, matrices, count, 0);
    }
    return build_operand(graph, joined[VALUES], joined[SCALES], joined[ZEROS], parts->zero, dtype);
}
