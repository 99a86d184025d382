#include "compiler/analysis/calibration/contrast.h"

#include "passes/precision/raw_inputs.h"
#include "passes/rewrite.h"

#include <math.h>
#include <stdlib.h>

/* An input's differences may be smaller than the sample's by a factor between these. */
static const double least_fading = 2, most_fading = 8;
enum { PAIRS = 1024, MOST_ROWS = 256, MOST_COLOURS = 4 };

/* A number below `count`. With an odd `step` near an irrational share of 2³², they fill that range evenly. */
static int64_t scattered(uint32_t number, uint32_t step, int64_t count)
{
    return (int64_t)((uint64_t)(number * step) * (uint64_t)count >> 32);
}

/* The lowest of a row that is not constant, or infinity. */
static double lowest_contrast(const struct tensor *value, int axis, double mean_square)
{
    int64_t strides[MAX_RANK], length = value->type.dims[axis], rows = axis ? value->type.dims[0] : 1;
    int64_t size = type_count(&value->type) / rows;
    type_strides(&value->type, strides);
    double lowest = INFINITY;
    for (int64_t row = 0; row < rows; row += divide_up(rows, MOST_ROWS)) {
        double sum = 0;
        for (uint32_t pair = 1; pair <= PAIRS; pair++) {
            int64_t at = row * size + scattered(pair, 0x9E3779B9, size), place = at / strides[axis] % length;
            int64_t other = (place + 1 + scattered(pair, 0x6A09E667, length - 1)) % length;
            double a = tensor_float_at(value, at),
                   b = tensor_float_at(value, at + (other - place) * strides[axis]);
            sum += (a - b) * (a - b) / fmax(fmax(a * a, b * b), mean_square);
        }
        lowest = sum > 0 ? fmin(lowest, sum / PAIRS) : lowest;
    }
    return lowest;
}

/* A batch may repeat a row, and an image may be grey. */
static bool is_watched(const struct type *type, int axis, bool across_rows)
{
    return axis == 0 && type->rank > 1 ? across_rows && type->dims[0] > 1
                                       : type->dims[axis] > (type->rank == 4 ? MOST_COLOURS : 1);
}

/* Rounded weights would move an offset across a ReLU's kink, and would not sum to zero in a filter. */
static void keep_exact_weights(struct graph *graph, const struct cancellation *cancelled, struct arena *arena)
{
    FOR_NODES (contraction, graph) {
        const struct layer *old = contraction->layer;
        if (!cancelled[contraction->id].is_deep || !node_multiplies(contraction) || old->falls_back_exactly)
            continue;
        struct layer *layer = arena_copy(arena, old, sizeof *old);
        layer->falls_back_exactly = true;
        FOR_NODES (node, graph)
            node->layer = node->layer == old ? layer : node->layer;
    }
}

bool limit_contrasts(struct graph *graph, const struct samples *samples, struct calibration *calibration)
{
    struct cancellation *cancelled = find_cancellations(graph);
    double fading = fmin(fmax(2 * calibration->tolerance / calibration->error, least_fading), most_fading);
    size_t n_batches = MIN(MAX(calibration->n_batches, 1), samples->n_batches);
    bool any = false;
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const struct node *input = graph->inputs.items[i];
        struct input_range *range = &calibration->input_ranges[i];
        if (!cancelled[input->id].is_deep || !type_count(&input->type))
            continue;
        for (size_t batch = 0; batch < n_batches; batch++)
            range->mean_square =
                fmax(range->mean_square, pow(tensor_range(&samples_batch(samples, batch)[i]).rms, 2));
        range->mean_square = range->mean_square > 0 ? range->mean_square : 1;
        for (int axis = 0; axis < input->type.rank; axis++) {
            if (!is_watched(&input->type, axis, cancelled[input->id].across_rows))
                continue;
            double contrast = 1; /* about that of normal values, for which a constant sample stands */
            for (size_t batch = 0; batch < n_batches; batch++)
                contrast = fmin(contrast,
                                lowest_contrast(&samples_batch(samples, batch)[i], axis, range->mean_square));
            range->contrasts[axis] = contrast / (fading * fading);
            any = true;
        }
    }
    if (any)
        keep_exact_weights(graph, cancelled, &calibration->arena);
    free(cancelled);
    return any;
}
