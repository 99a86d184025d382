/* put, scatter_reduce, segment_reduce and search. */
#include "ir/reference/evaluation.h"

#include <stdlib.h>
#include <string.h>

static void fill_with_identity(const struct evaluation *evaluation)
{
    const struct node *node = evaluation->node;
    enum scatter_reduction reduction = (enum scatter_reduction)node->attributes.scatter.reduction;
    int64_t most = node->type.dtype == DTYPE_I64 ? INT64_MAX : INT32_MAX;
    for (int64_t i = 0, count = type_count(&node->type); i < count; i++)
        if (dtype_is_float(node->type.dtype))
            ((double *)evaluation->result->data)[i] = (const double[]){0, 1, -INFINITY, INFINITY}[reduction];
        else
            ((int64_t *)evaluation->result->data)[i] = (const int64_t[]){0, 1, -most - 1, most}[reduction];
}

static void combine(const struct evaluation *evaluation, int64_t to, const struct tensor *terms, int64_t from)
{
    enum scatter_reduction reduction = (enum scatter_reduction)evaluation->node->attributes.scatter.reduction;
    if (terms->type.dtype == DTYPE_F64) {
        double *total = (double *)evaluation->result->data + to, term = ((const double *)terms->data)[from];
        *total = reduction == REDUCTION_SUM       ? *total + term
                 : reduction == REDUCTION_PRODUCT ? *total * term
                 : reduction == REDUCTION_MAX     ? float_maximum(*total, term)
                                                  : float_minimum(*total, term);
        return;
    }
    int64_t *total = (int64_t *)evaluation->result->data + to, term = ((const int64_t *)terms->data)[from];
    *total = reduction == REDUCTION_SUM       ? wrapping_add(*total, term)
             : reduction == REDUCTION_PRODUCT ? wrapping_multiply(*total, term)
             : reduction == REDUCTION_MAX     ? MAX(*total, term)
                                              : MIN(*total, term);
}

static void scatter(const struct evaluation *evaluation, const struct tensor *updates,
                    const struct tensor *indices)
{
    const int64_t *dims = updates->type.dims, *own = indices->type.dims;
    int64_t rows = evaluation->node->attributes.scatter.rows;
    fill_with_identity(evaluation);
    for (int64_t outer = 0, i = 0; outer < dims[0]; outer++)
        for (int64_t along = 0; along < dims[1]; along++) {
            const int64_t *line =
                (const int64_t *)indices->data + ((own[0] > 1 ? outer : 0) * own[1] + along) * own[2];
            for (int64_t inner = 0; inner < dims[2]; inner++, i++) {
                int64_t row = line[own[2] > 1 ? inner : 0];
                if (row >= 0 && row < rows)
                    combine(evaluation, (outer * rows + row) * dims[2] + inner, updates, i);
            }
        }
}

static void reduce_segments(const struct evaluation *evaluation, const struct tensor *x, const int64_t *begin,
                            const int64_t *end)
{
    int64_t width = x->type.dims[1];
    fill_with_identity(evaluation);
    for (int64_t row = 0; row < evaluation->node->attributes.scatter.rows; row++)
        for (int64_t i = MAX(begin[row], 0); i < MIN(end[row], x->type.dims[0]); i++)
            for (int64_t column = 0; column < width; column++)
                combine(evaluation, row * width + column, x, i * width + column);
}

static void search(const struct tensor *result, const struct tensor *sorted, const struct tensor *values)
{
    int64_t length = sorted->type.dims[1], n_values = type_count(&values->type);
    for (int64_t i = 0, count = type_count(&result->type); i < count; i++) {
        const int64_t *row = (const int64_t *)sorted->data + i / result->type.dims[1] * length;
        int64_t low = 0, high = length;
        while (low < high) {
            int64_t middle = (low + high) / 2;
            if (row[middle] < ((const int64_t *)values->data)[i % n_values])
                low = middle + 1;
            else
                high = middle;
        }
        ((int64_t *)result->data)[i] = low;
    }
}

bool evaluate_scatter(const struct evaluation *evaluation)
{
    struct widened operands[3] = {0};
    bool ok = evaluation_widen(&evaluation->operands[0], &operands[0], evaluation->diag) &&
              evaluation_widen(&evaluation->operands[1], &operands[1], evaluation->diag);
    if (ok && evaluation->node->op == OP_SEARCH)
        search(evaluation->result, &operands[0].tensor, &operands[1].tensor);
    else if (ok && evaluation->node->op == OP_SCATTER_REDUCE)
        scatter(evaluation, &operands[0].tensor, &operands[1].tensor);
    else if ((ok = ok && evaluation_widen(&evaluation->operands[2], &operands[2], evaluation->diag)))
        reduce_segments(evaluation, &operands[0].tensor, operands[1].tensor.data, operands[2].tensor.data);
    for (size_t i = 0; i < COUNT_OF(operands); i++)
        free(operands[i].owned);
    return ok;
}

bool evaluate_put(const struct evaluation *evaluation)
{
    const struct tensor *result = evaluation->result;
    struct widened values;
    if (!evaluation_widen(&evaluation->operands[1], &values, evaluation->diag))
        return false;
    tensor_copy(result, &evaluation->operands[0]);
    struct tensor indices = tensor_broadcast(&evaluation->operands[2], &values.tensor.type), places = *result;
    int64_t axis = evaluation->node->attributes.axis;
    places.type = values.tensor.type;
    places.strides[axis] = 0;
    for (int64_t i = 0, count = type_count(&places.type); i < count; i++) {
        int64_t index = tensor_integer_at(&indices, i);
        if (index >= 0 && index < result->type.dims[axis])
            memcpy(tensor_address(result, tensor_offset(&places, i) + index * result->strides[axis]),
                   tensor_address(&values.tensor, i), sizeof(int64_t));
    }
    free(values.owned);
    return true;
}
