#include "compiler/analysis/calibration/samples.h"

#include "compiler/analysis/calibration/probe.h"
#include "ir/sample.h"
#include "passes/state/state.h"

#include <math.h>
#include <stdlib.h>

/* An input may be this many times as large as the sample, and at most this many times as small. */
static const double most_growth = 4, most_shrinking = 64;
/* FP16's subnormal steps of 6e-8 round values of this size by 0.2%. */
static const double smallest_usable_rms = 1e-5;
/* A few seeded values may all be small by chance, but stand for any from the normal distribution. */
static const double seeded_magnitude = 3;
/* A first run says little of a model with state, so it gets some more within this much work. */
static const double stateful_runs = 8, stateful_work = 1e10;

static int64_t row_count(const struct type *type)
{
    return type->rank ? type->dims[0] : 1;
}

static bool is_usable(const struct tensor *given, const struct type *type)
{
    return given->data && given->type.rank == type->rank && type_count(type) && type_count(&given->type);
}

static size_t batches_of(const struct graph *graph, const struct tensor *given, size_t index)
{
    const struct node *input = graph->inputs.items[index];
    return given && is_usable(&given[index], &input->type)
               ? (size_t)divide_up(row_count(&given[index].type), row_count(&input->type))
               : 0;
}

static bool take_batch(struct tensor *value, const struct type *type, const struct tensor *given,
                       int64_t batch, struct arena *arena, struct diag *diag)
{
    int64_t rows = row_count(type), available = row_count(&given->type), first = batch * rows % available;
    *value = type->rank ? tensor_slice(given, 0, first, MIN(rows, available - first)) : *given;
    if (value->type.dtype == type->dtype && type_same_shape(&value->type, type) && tensor_is_packed(value))
        return true;
    if (!tensor_allocate(value, type, diag))
        return false;
    arena_adopt(arena, value->data, free);
    for (int64_t row = 0, count; row < rows; row += count) {
        int64_t from = (first + row) % available;
        count = MIN(rows - row, available - from);
        struct tensor to = type->rank ? tensor_slice(value, 0, row, count) : *value;
        struct tensor source = type->rank ? tensor_slice(given, 0, from, count) : *given;
        tensor_copy_tiled(&to, &source);
    }
    return true;
}

static bool seed_value(struct samples *samples, size_t at, const struct graph *graph, uint64_t seed,
                       struct arena *arena, struct diag *diag)
{
    const struct node *input = graph->inputs.items[at % samples->n_inputs];
    samples->is_seeded[at] = true;
    if (!sample_input_round(graph, input, seed, (int64_t)(at / samples->n_inputs), &samples->values[at],
                            diag))
        return false;
    arena_adopt(arena, samples->values[at].data, free);
    return true;
}

static bool is_all_zeros(const struct samples *samples, size_t input)
{
    for (size_t batch = 0; batch < samples->n_batches; batch++) {
        const struct tensor *value = &samples_batch(samples, batch)[input];
        if (!dtype_is_float(value->type.dtype) || !type_count(&value->type))
            return false;
        struct tensor_range range = tensor_range(value);
        if (range.largest > 0 || range.has_infinity) /* as a mask of 0 and -inf has */
            return false;
    }
    return true;
}

/* It goes first, so that any budget reaches it. */
static bool add_batch_for_zeros(struct samples *samples, const struct graph *graph, uint64_t seed,
                                struct arena *arena, struct diag *diag)
{
    size_t n_inputs = samples->n_inputs, first = samples->n_batches * n_inputs;
    bool any = false;
    for (size_t i = 0; i < n_inputs; i++) {
        samples->values[first + i] = samples->values[i];
        samples->is_seeded[first + i] = samples->is_seeded[i];
        if (!is_all_zeros(samples, i))
            continue;
        any = true;
        if (!seed_value(samples, i, graph, seed, arena, diag))
            return false;
    }
    samples->n_batches += any;
    return true;
}

static size_t fewest_batches(const struct graph *graph)
{
    return changes_model_state(graph)
               ? (size_t)fmin(stateful_work / fmax(graph_work(graph), 1), stateful_runs)
               : 1;
}

bool samples_make(struct samples *samples, const struct graph *graph, const struct tensor *given,
                  uint64_t seed, size_t most_batches, struct arena *arena, struct diag *diag)
{
    size_t n_inputs = graph->inputs.count, n_given = 0, n_seeded = 1;
    for (size_t i = 0; i < n_inputs; i++) {
        n_given = MAX(n_given, batches_of(graph, given, i));
        n_seeded = MAX(n_seeded, (size_t)sample_rounds(graph, graph->inputs.items[i]));
    }
    size_t wanted = MAX(n_given ? n_given : n_seeded, fewest_batches(graph));
    size_t n_batches = MIN(wanted, most_batches), room = (n_batches + 1) * n_inputs;
    *samples = (struct samples){n_inputs, n_batches, arena_allocate(arena, room, sizeof(struct tensor)),
                                arena_allocate(arena, room, sizeof(bool)), n_given > 0};
    for (size_t at = 0; at < n_batches * n_inputs; at++) {
        size_t i = at % n_inputs;
        if (batches_of(graph, given, i) ? !take_batch(&samples->values[at], &graph->inputs.items[i]->type,
                                                      &given[i], (int64_t)(at / n_inputs), arena, diag)
                                        : !seed_value(samples, at, graph, seed, arena, diag))
            return false;
    }
    return !n_given || add_batch_for_zeros(samples, graph, seed, arena, diag);
}

struct input_range *samples_ranges(const struct samples *samples, size_t n_batches, double smallest_rms,
                                   double degree, bool fp8, struct arena *arena)
{
    struct input_range *ranges = arena_allocate(arena, samples->n_inputs, sizeof *ranges);
    double shrinking =
        smallest_rms > 0 ? fmin(fmax(pow(smallest_rms / smallest_usable_rms, 1 / degree), 2), most_shrinking)
                         : most_shrinking;
    shrinking =
        fp8 ? fmin(shrinking, 32) : shrinking; /* further down, typical values are E4M3's subnormals */
    for (size_t at = 0; at < n_batches * samples->n_inputs; at++) {
        struct input_range *range = &ranges[at % samples->n_inputs];
        bool is_float = dtype_is_float(samples->values[at].type.dtype);
        struct tensor_range seen = tensor_range(&samples->values[at]);
        double largest = seen.largest;
        bool is_placeholder =
            samples->is_seeded[at] || (largest == 1 && seen.rms == 1); /* as torch.ones is */
        double assumed = !is_float ? 1 : is_placeholder ? seeded_magnitude : 0;
        range->high = fmax(range->high, most_growth * fmax(largest, assumed));
        if (is_float && largest > 0)
            range->low = range->low > 0 ? fmin(range->low, largest / shrinking) : largest / shrinking;
    }
    return ranges;
}
