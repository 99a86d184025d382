#include "compiler/analysis/calibration/outcome.h"

#include "base/deferred.h"
#include "base/parallel.h"
#include "compiler/analysis/calibration/means.h"
#include "compiler/autotune/tuning_file.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* Raise it when a change to the passes or to the check makes stored outcomes unfit. */
enum { REVISION = 3 };

/* Of the bytes from the tensor's lowest address to its highest, and of how it walks them. */
static uint64_t hash_tensor(const struct tensor *tensor)
{
    int64_t lowest = 0, highest = 0, form[1 + 2 * MAX_RANK] = {tensor->type.dtype};
    for (int axis = 0; axis < tensor->type.rank; axis++) {
        if (!tensor->type.dims[axis])
            return 0;
        form[1 + 2 * axis] = tensor->type.dims[axis];
        form[2 + 2 * axis] = tensor->type.dims[axis] > 1 ? tensor->strides[axis] : 0;
        *(tensor->strides[axis] < 0 ? &lowest : &highest) +=
            (tensor->type.dims[axis] - 1) * tensor->strides[axis];
    }
    struct tensor held = tensor_hold(tensor);
    uint64_t hash = XXH3_64bits_withSeed(tensor_address(&held, lowest),
                                         (size_t)(highest - lowest + 1) * dtype_size(tensor->type.dtype),
                                         XXH3_64bits(form, sizeof form));
    tensor_release(tensor);
    return hash;
}

static uint64_t hash_node(const struct node *node)
{
    int64_t head[] = {node->op, node->type.dtype, node->type.rank, node->layer->pinned};
    uint64_t hash = op_table[node->op].attributes == ATTRIBUTES_CONSTANT
                        ? hash_tensor(&node->attributes.constant.value)
                        : XXH3_64bits(&node->attributes, sizeof node->attributes);
    hash = XXH3_64bits_withSeed(head, sizeof head, hash);
    hash = XXH3_64bits_withSeed(node->type.dims, (size_t)node->type.rank * sizeof(int64_t), hash);
    for (int i = 0; i < node->n_inputs; i++)
        hash = XXH3_64bits_withSeed(&node->inputs[i]->id, sizeof(int), hash);
    return node->op == OP_INPUT ? XXH3_64bits_withSeed(node->name, strlen(node->name), hash) : hash;
}

struct hashing {
    const struct graph *graph;
    uint64_t *hashes;
};

static bool is_deferred_leaf(const struct node *node)
{
    return op_table[node->op].attributes == ATTRIBUTES_CONSTANT &&
           is_deferred(node->attributes.constant.value.data);
}

static void hash_nodes(void *context, int64_t begin, int64_t end)
{
    const struct hashing *hashing = context;
    for (int64_t id = begin; id < end; id++)
        if (!is_deferred_leaf(hashing->graph->nodes.items[id]))
            hashing->hashes[id] = hash_node(hashing->graph->nodes.items[id]);
}

/* Rows past any budget do not count, so a large file is not read to its end. */
static uint64_t hash_sample(const struct tensor *sample, const struct type *declared, size_t most_batches)
{
    struct tensor used = *sample;
    if (used.type.rank && declared->rank)
        used.type.dims[0] =
            (int64_t)fmin((double)used.type.dims[0], (double)most_batches * (double)declared->dims[0]);
    return used.data ? hash_tensor(&used) : 0;
}

const char *outcome_key(const struct graph *graph, const struct compile_options *options,
                        const struct tensor *samples, size_t most_batches, double tolerance,
                        struct arena *arena)
{
    size_t count = graph->nodes.count;
    uint64_t *hashes = allocate(count + graph->outputs.count + graph->inputs.count, sizeof *hashes);
    parallel_for((int64_t)count, 1, hash_nodes, &(struct hashing){graph, hashes});
    FOR_NODES (node, graph) /* one at a time, as each takes memory */
        if (is_deferred_leaf(node))
            hashes[node->id] = hash_node(node);
    for (size_t i = 0; i < graph->outputs.count; i++)
        hashes[count++] = (uint64_t)graph->outputs.items[i].node->id;
    for (size_t i = 0; samples && i < graph->inputs.count; i++) {
        hashes[count] = hash_sample(&samples[i], &graph->inputs.items[i]->type, most_batches);
        if (hashes[count]) /* one file may be given for either of two inputs */
            hashes[count++] += i;
    }
    XXH128_hash_t hash = XXH3_128bits_withSeed(hashes, count * sizeof *hashes, options->seed);
    free(hashes);
    return arena_format(arena, "calibration %d sm_%u tolerance %g passes %llx%s%s model %016llx%016llx",
                        REVISION, options->target.architecture, tolerance,
                        (unsigned long long)options->disabled_passes, options->eager ? " eager" : "",
                        options->agreed ? " shared" : "", (unsigned long long)hash.high64,
                        (unsigned long long)hash.low64);
}

/* JSON has no infinity. */
static json_t *figure_to_json(double figure)
{
    return isfinite(figure) ? json_real(figure) : json_null();
}

static double figure_from_json(const json_t *figure)
{
    return json_is_number(figure) ? json_number_value(figure) : INFINITY;
}

/* FP8 needs every magnitude, for its scales. */
static json_t *outcome_to_json(const struct graph *graph, const struct calibration *calibration, bool fp8)
{
    json_t *risks = json_array(), *widened = json_array();
    for (size_t id = 0; id < graph->nodes.count; id++)
        if (calibration->ranges[id].risk || (fp8 && calibration->ranges[id].magnitude > 0))
            json_array_append_new(risks, json_pack("[i i f]", (int)id, calibration->ranges[id].risk,
                                                   calibration->ranges[id].magnitude));
    for (size_t i = 0; i < calibration->widened.count; i++) {
        const struct widened_layer *entry = &calibration->widened.items[i];
        json_array_append_new(widened,
                              json_pack("[i i b s s]", entry->node, (int)entry->n_followers, entry->follows,
                                        precision_name(entry->layer->pinned), entry->layer->pin_reason));
    }
    json_t *outcome =
        json_pack("{so so sf so so si si sf sb sf}", "risks", risks, "widened", widened, "tolerance",
                  calibration->tolerance, "first_error", figure_to_json(calibration->first_error), "error",
                  figure_to_json(calibration->error), "batches", (int)calibration->n_batches, "trials",
                  (int)calibration->n_trials, "share", calibration->share, "on_gpu", calibration->on_gpu,
                  "smallest_rms", calibration->smallest_rms);
    if (fp8)
        json_object_set_new(outcome, "means", means_to_json(graph, calibration->ranges));
    return outcome;
}

/* With a NULL calibration these only test the list, since a damaged outcome must change nothing. */
static bool read_risks(const json_t *risks, const struct graph *graph, struct calibration *calibration)
{
    for (size_t i = 0; i < json_array_size(risks); i++) {
        int id, risk;
        double magnitude;
        if (json_unpack(json_array_get(risks, i), "[i i F]", &id, &risk, &magnitude) ||
            (size_t)id >= graph->nodes.count || (unsigned)risk >= RISK_COUNT)
            return false;
        if (calibration)
            calibration->ranges[id] = (struct range){(enum risk)risk, magnitude};
    }
    return json_is_array(risks);
}

static bool read_widened(const json_t *widened, struct graph *graph, struct calibration *calibration)
{
    for (size_t i = 0; i < json_array_size(widened); i++) {
        int id, n_followers, follows;
        const char *name, *reason;
        enum precision precision;
        if (json_unpack(json_array_get(widened, i), "[i i b s s]", &id, &n_followers, &follows, &name,
                        &reason) ||
            (size_t)id >= graph->nodes.count || !precision_parse(name, &precision) ||
            precision > PRECISION_BF16)
            return false;
        if (calibration)
            calibration_pin(calibration, graph,
                            (struct widened_layer){id, NULL, (size_t)n_followers, follows}, precision,
                            reason);
    }
    return json_is_array(widened);
}

static bool outcome_from_json(json_t *outcome, struct graph *graph, struct calibration *calibration)
{
    json_t *risks, *widened, *first_error, *error;
    int n_batches, n_trials, on_gpu;
    double tolerance, share, smallest_rms;
    if (json_unpack(outcome, "{so so sF so so si si sF sb sF}", "risks", &risks, "widened", &widened,
                    "tolerance", &tolerance, "first_error", &first_error, "error", &error, "batches",
                    &n_batches, "trials", &n_trials, "share", &share, "on_gpu", &on_gpu, "smallest_rms",
                    &smallest_rms) ||
        n_batches < 1 || !read_risks(risks, graph, NULL) || !read_widened(widened, graph, NULL))
        return false;
    *calibration = (struct calibration){calibration->arena,
                                        tolerance,
                                        figure_from_json(first_error),
                                        figure_from_json(error),
                                        (size_t)n_batches,
                                        (size_t)n_trials,
                                        share,
                                        .on_gpu = on_gpu,
                                        .ranges = allocate(graph->nodes.count, sizeof(struct range)),
                                        .smallest_rms = smallest_rms};
    bool read = read_risks(risks, graph, calibration) && read_widened(widened, graph, calibration);
    means_from_json(json_object_get(outcome, "means"), graph, calibration->ranges, &calibration->arena);
    return read;
}

bool outcome_load(const char *key, struct graph *graph, const char *tuning_path,
                  struct calibration *calibration, struct diag *diag)
{
    struct tuning_file *file = tuning_file_open(tuning_path, diag);
    json_t *outcome = file ? tuning_file_find_record(file, key) : NULL;
    bool found = outcome && outcome_from_json(outcome, graph, calibration);
    tuning_file_close(file);
    return found;
}

bool outcome_save(const char *key, const struct graph *graph, const struct compile_options *options,
                  const struct calibration *calibration, struct diag *diag)
{
    struct tuning_file *file = tuning_file_open(options->tuning_path, diag);
    if (!file)
        return false;
    tuning_file_add_record(file, key,
                           outcome_to_json(graph, calibration, options->precision == PRECISION_FP8));
    bool saved = tuning_file_save(file, diag);
    tuning_file_close(file);
    return saved;
}
