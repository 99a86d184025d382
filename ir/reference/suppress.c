/* Non-maximum suppression. It computes in FP32, which decides an overlap that is just at the threshold. */
#include "ir/reference/evaluation.h"

#include <stdlib.h>

static float span(double low, double high)
{
    return (float)high - (float)low;
}

static float overlap(const double *a, const double *b)
{
    float shared = fmaxf(span(fmax(a[0], b[0]), fmin(a[2], b[2])), 0) *
                   fmaxf(span(fmax(a[1], b[1]), fmin(a[3], b[3])), 0);
    return shared / (span(a[0], a[2]) * span(a[1], a[3]) + span(b[0], b[2]) * span(b[1], b[3]) - shared);
}

static void choose(const double *boxes, const int64_t *groups, int64_t n_boxes, float threshold,
                   int64_t *kept, int64_t most)
{
    int64_t n_kept = 0;
    for (int64_t i = 0; i < n_boxes && groups[i] >= 0 && n_kept < most; i++) {
        int64_t j = 0;
        while (j < n_kept &&
               !(groups[kept[j]] == groups[i] && overlap(boxes + 4 * kept[j], boxes + 4 * i) > threshold))
            j++;
        if (j == n_kept)
            kept[n_kept++] = i;
    }
}

bool evaluate_suppress(const struct evaluation *evaluation)
{
    struct widened boxes = {0}, groups = {0};
    bool ok = evaluation_widen(&evaluation->operands[0], &boxes, evaluation->diag) &&
              evaluation_widen(&evaluation->operands[1], &groups, evaluation->diag);
    int64_t n_boxes = evaluation->operands[0].type.dims[1], most = evaluation->result->type.dims[1];
    tensor_fill(evaluation->result, -1);
    for (int64_t row = 0; ok && row < evaluation->result->type.dims[0]; row++)
        choose((const double *)boxes.tensor.data + 4 * row * n_boxes,
               (const int64_t *)groups.tensor.data + row * n_boxes, n_boxes,
               (float)tensor_float_at(&evaluation->operands[2], 0),
               (int64_t *)evaluation->result->data + row * most, most);
    free(boxes.owned);
    free(groups.owned);
    return ok;
}
