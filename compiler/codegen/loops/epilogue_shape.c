#include "compiler/codegen/loops/epilogue_shape.h"

#include "passes/rewrite.h"

/* Each sum takes 8 registers. A block of the kernel that ends the sums takes whole groups of columns. */
enum { MOST_SUMS = 4, MOST_GROUP_COLUMNS = 128, FEWEST_SEGMENT_ROWS = 32 };

/* A thread holds a vector for each pixel of a window, twice. */
enum { WIDEST_WINDOW = 2 };

/* Beyond this the few warps of a tensor-core kernel are slower than a launch that fills the GPU. */
enum { MOST_INSTRUCTIONS = 160 };

/* False unless the result's rows are evenly spaced, with adjacent columns. */
static bool find_matrix(struct epilogue_shape *shape)
{
    const struct type *type = &shape->result->type;
    const int64_t *strides = shape->fusion->homes[shape->result->id].strides;
    int channels = shape->result->op == OP_MATMUL ? type->rank - 1 : 1;
    shape->columns = shape->row_stride = type->dims[channels];
    shape->rows = 1;
    for (int axis = type->rank - 1; axis >= 0; axis--) {
        if (axis == channels || type->dims[axis] == 1)
            continue;
        if (shape->rows == 1)
            shape->row_stride = strides[axis];
        if (strides[axis] != shape->rows * shape->row_stride)
            return false;
        shape->rows *= type->dims[axis];
    }
    return strides[channels] == 1;
}

static int instructions_of(const struct node *node)
{
    switch (node->op) {
    case OP_COPY: return dtype_is_fp8(node->type.dtype) ? 8 : 0; /* with the guard's watches */
    case OP_WINDOW_ARGMAX: return 5;
    case OP_SQRT:
    case OP_RSQRT:
    case OP_DIV:
    case OP_EXP: return 6;
    case OP_SIGMOID:
    case OP_RANDOM: return 10;
    case OP_GELU_TANH:
    case OP_TANH: return 14;
    case OP_GELU:
    case OP_GELU_SLOPE:
    case OP_GELU_TANH_SLOPE: return 18;
    default: break;
    }
    if (node_class(node) != CLASS_ELEMENTWISE)
        return node_class(node) != CLASS_VIEW;
    const char *expression = op_table[node->op].float_expression;
    bool is_call = expression && *expression == '@' && node->op != OP_ABS && node->op != OP_MAXIMUM &&
                   node->op != OP_MINIMUM;
    return is_call || node->type.dtype == DTYPE_F64 ? 20 : 1;
}

static bool is_pointwise(const struct node *node)
{
    return (node_class(node) == CLASS_ELEMENTWISE && node->op != OP_CHECK) ||
           node_class(node) == CLASS_VIEW || node->op == OP_PAD || node->op == OP_CONCAT ||
           node->op == OP_IOTA || node->op == OP_RANDOM;
}

/* A pool over the result's pixels whose windows lie side by side. A group's pools must agree. */
static bool take_window(const struct epilogue_shape *shape, const struct node *pool, int window[2])
{
    const struct window_attributes *own = &pool->attributes.window;
    if ((pool->op != OP_WINDOW_MAX && pool->op != OP_WINDOW_ARGMAX && pool->op != OP_WINDOW_SUM) ||
        shape->result->op == OP_MATMUL || !type_same_shape(&pool->inputs[0]->type, &shape->result->type))
        return false;
    for (int axis = 0; axis < pool->type.rank; axis++)
        if (own->size[axis] != own->stride[axis] || own->dilation[axis] != 1 || own->before[axis] ||
            own->after[axis] || own->size[axis] > (axis < 2 ? 1 : WIDEST_WINDOW))
            return false;
    bool agrees = window[0] * window[1] == 1 || (window[0] == own->size[2] && window[1] == own->size[3]);
    window[0] = (int)own->size[2], window[1] = (int)own->size[3];
    return agrees;
}

/* For one element, or -1 if the expression is not pointwise. Members count for themselves. */
static int count_instructions(const struct epilogue_shape *shape, const struct node *node, int window[2])
{
    const struct fusion *fusion = shape->fusion;
    bool pools = node_class(node) == CLASS_WINDOW;
    if (pools ? !take_window(shape, node, window) : !is_pointwise(node))
        return -1;
    int count = type_count(&node->type) > shape->columns || shape->rows == 1 ? instructions_of(node) : 0;
    for (int i = 0; i < node->n_inputs; i++) {
        const struct node *operand = node->inputs[i];
        if (is_literal(operand) || fusion->stored[operand->id] || fusion->group_of[operand->id] >= 0)
            continue;
        int inner = count_instructions(shape, operand, window);
        if (inner < 0)
            return -1;
        count += inner;
    }
    return pools ? count * window[0] * window[1] : count;
}

int moment_power(const struct epilogue_shape *shape, const struct node *reduction,
                 const struct node **distance)
{
    const struct node *summand = reduction->inputs[0];
    bool is_square = summand->op == OP_MUL && summand->inputs[0] == summand->inputs[1];
    *distance = is_square ? summand->inputs[0] : summand;
    if ((*distance)->op != OP_SUB || node_under_views((*distance)->inputs[0]) != shape->result ||
        !type_same_shape(&(*distance)->inputs[0]->type, &summand->type) ||
        !type_same_shape(&(*distance)->inputs[1]->type, &reduction->type))
        return 0;
    return 1 + is_square;
}

/* Takes the next axes outwards, from `at` on, while they are reduced or kept and fit in `limit` elements. */
static int64_t take_axes(const struct group *group, int *at, bool reduced, int64_t limit)
{
    int64_t count = 1;
    for (; *at >= 0 && (group->reduced >> group->order[*at] & 1) == reduced &&
           count * group->space.dims[group->order[*at]] <= limit;
         --*at)
        count *= group->space.dims[group->order[*at]];
    return count;
}

static const char *shape_sums(const struct epilogue_shape *shape, struct generated_epilogue *epilogue)
{
    const struct group *group = shape->group;
    int at = group->space.rank - 1;
    epilogue->group_columns = take_axes(group, &at, true, shape->columns);
    int64_t groups = take_axes(group, &at, false, shape->columns / epilogue->group_columns);
    epilogue->segment_rows = take_axes(group, &at, true, shape->rows);
    take_axes(group, &at, false, shape->rows);
    if (at >= 0 || groups * epilogue->group_columns != shape->columns ||
        epilogue->segment_rows < FEWEST_SEGMENT_ROWS ||
        epilogue->group_columns > MOST_GROUP_COLUMNS / 8 * 8 ||
        (epilogue->group_columns % 8 && epilogue->group_columns > MOST_GROUP_COLUMNS / 8))
        return "reduces along the channels, which several blocks share";
    if (group->revisits)
        return "reads the result again once a reduction is known";
    for (const struct member *member = group->members.items;
         member < group->members.items + group->members.count; member++) {
        const struct node *distance;
        if (!is_parallel_reduction(member->node))
            continue;
        if (member->node->op != OP_REDUCE_SUM || member->node->type.dtype == DTYPE_F64 ||
            !dtype_is_float(member->node->type.dtype))
            return "has a reduction that is no sum in FP32";
        if (moment_power(shape, member->node, &distance))
            epilogue->has_moments = true;
        else
            epilogue->sums++;
    }
    epilogue->sums += 2 * epilogue->has_moments;
    epilogue->instructions += epilogue->sums + epilogue->has_moments;
    return epilogue->sums > MOST_SUMS ? "has too many sums" : NULL;
}

/* What is computed for each element: a member of the whole space, or a sum's summand. NULL for the others. */
static const struct node *element_of(const struct epilogue_shape *shape, const struct member *member)
{
    const struct node *node = member->node, *distance;
    if (!is_parallel_reduction(node))
        return member->kept_only ? NULL : node;
    const struct node *summand = node->inputs[0];
    return moment_power(shape, node, &distance) || shape->fusion->stored[summand->id] ||
                   shape->fusion->group_of[summand->id] >= 0
               ? NULL
               : summand;
}

const char *shape_epilogue(struct epilogue_shape *shape, struct generated_epilogue *epilogue)
{
    const struct group *group = shape->group;
    const int64_t *dims = shape->result->type.dims, elements = type_count(&group->space);
    int *window = epilogue->window;
    if (!find_matrix(shape))
        return "follows a result whose channels are not innermost";
    window[0] = window[1] = 1;
    for (size_t i = 0; i < group->members.count; i++) {
        const struct node *element = element_of(shape, &group->members.items[i]);
        int count = element ? count_instructions(shape, element, window) : 0;
        if (count < 0)
            return "is not pointwise";
        epilogue->instructions += count;
    }
    bool pools = window[0] * window[1] > 1;
    if (pools)
        shape->rows = dims[0] * (dims[2] / window[0]) * (dims[3] / window[1]);
    epilogue->fan_in = !pools && 2 * elements == shape->rows * shape->columns ? 2 : 1;
    shape->columns /= epilogue->fan_in;
    if (elements != shape->rows * shape->columns)
        return "has another size than the result";
    if (epilogue->instructions > MOST_INSTRUCTIONS)
        return "has too much arithmetic";
    if (group->reduced && epilogue_reads(epilogue) > 1)
        return "has sums after a gate or a pool";
    return group->reduced ? shape_sums(shape, epilogue) : NULL;
}
