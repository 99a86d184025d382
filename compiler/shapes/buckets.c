#include "compiler/shapes/buckets.h"

#include "ir/extents/extent.h"
#include "passes/rewrite.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_FORCED_CUTS = 31, CUTS_TRIED = 16 };

/* Only ratios of times matter here, so one GPU stands for all, and they all get the same buckets. */
static const double flops_per_second = 4e14, elements_per_second = 3e11, launch_seconds = 3e-6;
/* A further program must make the average run this much faster. */
static const double least_gain = 0.005;

struct box {
    struct size_range ranges[MOST_RANGES];
};

struct chooser {
    struct outliner *outliner;
    const struct setting *settings;
    size_t setting_of[MOST_RANGES];
    int n_ranges;
    struct box whole;
    LIST(struct box) boxes;
    bool has_rows; /* that the unpad pass can take */
    /* A run takes latency + work * the product of (size / largest) ** power. */
    double latency, work, powers[MOST_RANGES];
};

bool settings_have_ranges(const struct setting *settings, size_t count)
{
    struct size_range range;
    for (size_t i = 0; i < count; i++)
        if (setting_to_range(&settings[i], &range))
            return true;
    return false;
}

static struct setting *settings_of(const struct chooser *chooser, const struct box *box)
{
    struct arena *arena = &chooser->outliner->outline->arena;
    struct setting *settings =
        arena_copy(arena, chooser->settings, chooser->outliner->model->n_settings * sizeof *settings);
    for (int i = 0; i < chooser->n_ranges; i++) {
        const struct size_range *range = &box->ranges[i];
        const char *step = range->step > 1 ? arena_format(arena, ":%" PRId64, range->step) : "";
        settings[chooser->setting_of[i]].value =
            arena_format(arena, "%" PRId64 "..%" PRId64 "%s", range->least, range->most, step);
    }
    return settings;
}

/* NULL if the model refuses the box. `cut` may be NULL. */
static struct graph *load(struct chooser *chooser, const struct box *box, struct range_cut *cut)
{
    struct diag quiet = {0};
    chooser->outliner->cut = cut;
    struct graph *graph = outliner_load(chooser->outliner, settings_of(chooser, box), &quiet);
    chooser->outliner->cut = NULL;
    diag_clear(&quiet);
    return graph;
}

static void cut_box(struct chooser *chooser, size_t index, int range, int64_t last)
{
    struct box upper = chooser->boxes.items[index];
    upper.ranges[range].least = last + upper.ranges[range].step;
    chooser->boxes.items[index].ranges[range].most = last;
    LIST_PUSH(chooser->boxes, upper);
}

static bool varies_only_in_rows(const struct graph *graph)
{
    for (size_t i = 0; graph->bucket && i < graph->inputs.count; i++)
        for (int axis = 2; axis < MAX_RANK; axis++)
            if (graph->bucket->inputs[i].words[axis])
                return false;
    return graph->bucket && graph->bucket->n_rows;
}

static bool cut_at_comparisons(struct chooser *chooser)
{
    for (size_t index = 0; index < chooser->boxes.count;) {
        struct range_cut cut = {0};
        struct graph *graph = load(chooser, &chooser->boxes.items[index], &cut);
        chooser->has_rows = graph && varies_only_in_rows(graph);
        outliner_release_graph(chooser->outliner, graph);
        int range = 0;
        while (range < chooser->n_ranges && strcmp(chooser->whole.ranges[range].name, cut.name) != 0)
            range++;
        if (graph)
            index++;
        else if (range < chooser->n_ranges && chooser->boxes.count <= MOST_FORCED_CUTS)
            cut_box(chooser, index, range, cut.last);
        else
            return false;
    }
    return true;
}

/* The seconds that depend on the sizes, with each range fixed at its largest in the box. Only contractions
 * and reductions are taken to store their results, each in a launch of its own and with one beside it. */
static double measure(struct chooser *chooser, struct box box, double *latency)
{
    for (int i = 0; i < chooser->n_ranges; i++)
        box.ranges[i].least = box.ranges[i].most;
    struct graph *graph = load(chooser, &box, NULL);
    double work = 0;
    *latency = launch_seconds;
    if (!graph)
        return 0;
    FOR_NODES (node, graph) {
        bool is_launch = runs_alone(node) || node_class(node) == CLASS_CONTRACTION;
        *latency += is_launch ? 2 * launch_seconds : 0;
        work += node_flops(node) / flops_per_second;
        if (is_launch || node->op == OP_INPUT)
            work += (double)type_count(&node->type) / elements_per_second;
    }
    for (size_t i = 0; i < graph_count_results(graph); i++)
        work += (double)type_count(&graph->outputs.items[i].node->type) / elements_per_second;
    outliner_release_graph(chooser->outliner, graph);
    return work;
}

static int64_t size_up_to(const struct size_range *range, int64_t limit)
{
    return range->least + MAX(limit - range->least, 0) / range->step * range->step;
}

static void fit_times(struct chooser *chooser)
{
    chooser->work = measure(chooser, chooser->whole, &chooser->latency);
    for (int i = 0; i < chooser->n_ranges; i++) {
        struct box half = chooser->whole;
        struct size_range *range = &half.ranges[i];
        double most = (double)range->most, latency = 0;
        range->most = size_up_to(range, range->most / 2);
        double power =
            log(chooser->work / measure(chooser, half, &latency)) / log(most / (double)range->most);
        chooser->powers[i] = isfinite(power) ? fmax(power, 0) : 0;
    }
}

static double run_seconds(const struct chooser *chooser, const struct box *box)
{
    double work = chooser->work;
    for (int i = 0; i < chooser->n_ranges; i++)
        work *= pow((double)MAX(box->ranges[i].most, 1) / (double)MAX(chooser->whole.ranges[i].most, 1),
                    chooser->powers[i]);
    return chooser->latency + work;
}

/* Every size is taken to be as likely as any other. */
static double share_of(const struct chooser *chooser, const struct box *box)
{
    double share = 1;
    for (int i = 0; i < chooser->n_ranges; i++) {
        const struct size_range *own = &box->ranges[i], *whole = &chooser->whole.ranges[i];
        share *=
            (double)(own->most - own->least + own->step) / (double)(whole->most - whole->least + whole->step);
    }
    return share;
}

struct cut {
    size_t box;
    int range;
    int64_t last;
    double gain; /* in the mean of the logarithm of a run's time */
};

/* Buckets end at multiples of a power of two, which suit the kernels' tiles. */
static void try_cuts(const struct chooser *chooser, size_t index, int along, struct cut *best)
{
    const struct box *box = &chooser->boxes.items[index];
    const struct size_range *range = &box->ranges[along];
    int64_t spacing = 1;
    while (spacing * CUTS_TRIED <= range->most - range->least + 1)
        spacing *= 2;
    for (int64_t limit = round_up(range->least, spacing); limit < range->most; limit += spacing) {
        struct box lower = *box;
        int64_t last = lower.ranges[along].most = size_up_to(range, limit);
        double gain =
            share_of(chooser, &lower) * log(run_seconds(chooser, box) / run_seconds(chooser, &lower));
        if (gain > best->gain)
            *best = (struct cut){index, along, last, gain};
    }
}

static bool comes_from_list(const struct chooser *chooser, int range)
{
    return strchr(chooser->outliner->model->settings[chooser->setting_of[range]].value, ',');
}

static void cut_for_speed(struct chooser *chooser, size_t most)
{
    fit_times(chooser);
    while (chooser->boxes.count < most) {
        struct cut best = {.gain = chooser->outliner->model->buckets ? 0 : least_gain, .range = -1};
        for (size_t index = 0; index < chooser->boxes.count; index++)
            for (int range = 0; range < chooser->n_ranges; range++)
                if (!comes_from_list(chooser, range))
                    try_cuts(chooser, index, range, &best);
        if (best.range < 0)
            return;
        cut_box(chooser, best.box, best.range, best.last);
    }
}

static int compare_boxes(const void *a, const void *b)
{
    const struct size_range *one = ((const struct box *)a)->ranges, *other = ((const struct box *)b)->ranges;
    int i = 0;
    while (i + 1 < MOST_RANGES && one[i].least == other[i].least)
        i++;
    return (one[i].least > other[i].least) - (one[i].least < other[i].least);
}

void choose_buckets(struct outliner *outliner, const struct setting *settings, size_t most,
                    bucket_list *buckets)
{
    struct chooser chooser = {outliner, settings};
    for (size_t i = 0; i < outliner->model->n_settings && chooser.n_ranges < MOST_RANGES; i++)
        if (setting_to_range(&settings[i], &chooser.whole.ranges[chooser.n_ranges]))
            chooser.setting_of[chooser.n_ranges++] = i;
    LIST_PUSH(chooser.boxes, chooser.whole);
    bool takes_one_program = outliner->model->replaceable || outliner->model->n_gradients;
    bool loads = cut_at_comparisons(&chooser);
    /* Where kernels stop early, a further bucket only brings tiles that suit its sizes better. */
    if (chooser.has_rows && outliner->model->may_stop_early && !outliner->model->buckets)
        most -= most / 3;
    if (loads && chooser.boxes.count < most && !takes_one_program)
        cut_for_speed(&chooser, most);
    qsort(chooser.boxes.items, chooser.boxes.count, sizeof *chooser.boxes.items, compare_boxes);
    for (size_t i = 0; i < chooser.boxes.count; i++)
        LIST_PUSH(*buckets, settings_of(&chooser, &chooser.boxes.items[i]));
    free(chooser.boxes.items);
}
