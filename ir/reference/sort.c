/* argsort: each row is sorted by keys that order as its values do, and then by position. */
#include "base/parallel.h"
#include "ir/reference/evaluation.h"

#include <stdlib.h>
#include <string.h>

struct entry {
    int64_t key, place;
};

struct sorting {
    const struct node *node;
    struct tensor operand;
    int64_t *result;
};

/* NaN is the largest, and the two zeros are equal. */
static int64_t float_key(double value)
{
    int64_t bits;
    double magnitude = fabs(value);
    memcpy(&bits, &magnitude, sizeof bits);
    return isnan(value) ? INT64_MAX : value < 0 ? -bits : bits;
}

static int compare_entries(const void *left, const void *right)
{
    const struct entry *a = left, *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->place < b->place ? -1 : 1;
}

static void sort_rows(void *context, int64_t begin, int64_t end)
{
    const struct sorting *sorting = context;
    const struct tensor *x = &sorting->operand;
    int64_t length = x->type.dims[x->type.rank - 1], count = sorting->node->attributes.sort.count;
    struct entry *entries = allocate((size_t)length, sizeof *entries);
    for (int64_t row = begin; row < end; row++) {
        for (int64_t i = 0; i < length; i++) {
            int64_t key = x->type.dtype == DTYPE_F64 ? float_key(((const double *)x->data)[row * length + i])
                                                     : ((const int64_t *)x->data)[row * length + i];
            entries[i] = (struct entry){sorting->node->attributes.sort.descending ? ~key : key, i};
        }
        qsort(entries, (size_t)length, sizeof *entries, compare_entries);
        for (int64_t i = 0; i < count; i++)
            sorting->result[row * count + i] = entries[i].place;
    }
    free(entries);
}

bool evaluate_argsort(const struct evaluation *evaluation)
{
    struct widened wide;
    if (!evaluation_widen(evaluation->operands, &wide, evaluation->diag))
        return false;
    struct sorting sorting = {evaluation->node, wide.tensor, evaluation->result->data};
    int64_t length = wide.tensor.type.dims[wide.tensor.type.rank - 1];
    parallel_for(type_count(&wide.tensor.type) / length, grain_for(16 * length), sort_rows, &sorting);
    free(wide.owned);
    return true;
}
