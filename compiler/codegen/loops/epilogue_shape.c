#include "compiler/codegen/loops/epilogue_shape.h"

#include "passes/rewrite.h"

/* Each sum takes 8 registers. A block of the kernel that ends the sums takes whole groups of columns. */
enum { MOST_SUMS = 4, MOST_GROUP_COLUMNS = 128, FEWEST_SEGMENT_ROWS = 32 };

/* Beyond this the few warps of a tensor-core kernel are slower than a launch that fills the GPU. */
enum { MOST_INSTRUCTIONS = 160 };

/* False unless the result's rows are evenly spaced, with adjacent columns. */
static bool find_matrix(struct epilogue_shape *shape, int64_t *columns)
{
    const struct type *type = &shape->result->type;
    const int64_t *strides = shape->fusion->homes[shape->result->id].strides;
    int channels = shape->result->op == OP_MATMUL ? type->rank - 1 : 1;
    *columns = shape->row_stride = type->dims[channels];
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
    case OP_COPY: return 0;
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

/* For one element, or -1 if the expression is not pointwise. Members count for themselves. */
static int count_instructions(const struct epilogue_shape *shape, const struct node *node)
{
    const struct fusion *fusion = shape->fusion;
    if (!is_pointwise(node))
        return -1;
    int count = type_count(&node->type) > shape->columns || shape->rows == 1 ? instructions_of(node) : 0;
    for (int i = 0; i < node->n_inputs; i++) {
        const struct node *operand = node->inputs[i];
        if (is_literal(operand) || fusion->stored[operand->id] || fusion->group_of[operand->id] >= 0)
            continue;
        int inner = count_instructions(shape, operand);
        if (inner < 0)
            return -1;
        count += inner;
    }
    return count;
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
    return epilogue->sums > MOST_SUMS || epilogue->fan_in > 1 ? "has too many sums" : NULL;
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
    int64_t columns, elements = type_count(&group->space);
    if (!find_matrix(shape, &columns))
        return "follows a result whose channels are not innermost";
    epilogue->fan_in = 2 * elements == type_count(&shape->result->type) ? 2 : 1;
    shape->columns = columns / epilogue->fan_in;
    if (elements != shape->rows * shape->columns)
        return "has another size than the result";
    for (size_t i = 0; i < group->members.count; i++) {
        const struct node *element = element_of(shape, &group->members.items[i]);
        int count = element ? count_instructions(shape, element) : 0;
        if (count < 0)
            return "is not pointwise";
        epilogue->instructions += count;
    }
    if (epilogue->instructions > MOST_INSTRUCTIONS)
        return "has too much arithmetic";
    return group->reduced ? shape_sums(shape, epilogue) : NULL;
}
