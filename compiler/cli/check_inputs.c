/* A plan's precision was chosen on one sample, so agreeing with the reference there proves little. These runs
 * use the sample's further rows, other seeds, and for `auto`, which promises any range, much larger and
 * smaller floats. The reference is slow, so their number follows from a budget of work. */
#include "base/random.h"
#include "compiler/cli/check.h"
#include "compiler/cli/sizes.h"
#include "ir/reference/evaluate.h"
#include "ir/sample.h"
#include "passes/rewrite.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { LEAST_SEEDS = 2, MOST_RUNS = 512 };
/* In floating-point operations of the reference. Past the second, only one further run is made in all. */
static const double work_per_kind = 1e10, most_work_per_run = 1e11;
static const double work_per_element = 30, work_per_node = 1e5;

enum variation_kind { OTHER_ROWS, OTHER_SEEDS, SCALED };

struct variation {
    enum variation_kind kind;
    const char *label;
    int64_t n_runs; /* that would cover it all */
    double scale;
};

/* Of one output, over the runs of one variation. */
struct tally {
    double error; /* the largest; of integers, the share that differs */
    int64_t n_different, n_compared;
};

struct checker {
    struct session *session;
    struct ports sample; /* the inputs of the first run */
    struct tensor *expected;
    struct tally *tallies;
};

static double reference_work(const struct graph *graph)
{
    double work = 0;
    FOR_NODES (node, graph)
        work += node_flops(node) + work_per_node +
                (node_class(node) == CLASS_VIEW ? 0 : work_per_element * (double)type_count(&node->type));
    return work;
}

static int64_t rows_of(const struct tensor *value)
{
    return value->data && value->type.rank && type_count(&value->type) ? value->type.dims[0] : 1;
}

static bool can_be_scaled(const struct tensor *value)
{
    return dtype_is_float(value->type.dtype) && value->type.dtype != DTYPE_F16;
}

/* Batch `run + 1` of the file, which wraps round at its end. */
static void take_rows(const struct tensor *input, const struct tensor *file, int64_t run)
{
    for (int64_t row = 0; row < rows_of(input); row++) {
        struct tensor to = tensor_slice(input, 0, row, 1);
        struct tensor from = tensor_slice(file, 0, ((run + 1) * rows_of(input) + row) % rows_of(file), 1);
        tensor_copy(&to, &from);
    }
}

/* Scales the sample's floats. With a key, each element also comes from the same place in a random row, which
 * gives new rows whose every feature keeps its range. */
static void derive_floats(const struct tensor *input, const struct tensor *sample, double scale, uint64_t key)
{
    int64_t count = type_count(&input->type), rows = rows_of(sample), width = count / rows;
    struct type type = input->type;
    type.dtype = DTYPE_F64;
    double *old = allocate(2 * (size_t)count, sizeof *old), *new = old + count;
    struct tensor before = tensor_wrap(&type, old), after = tensor_wrap(&type, new);
    tensor_copy(&before, sample);
    for (int64_t i = 0; i < count; i++)
        new[i] = scale
            *old[key ? (int64_t)(random_bits(key, (uint64_t)i) % (uint64_t)rows) * width + i % width : i];
    tensor_copy(input, &after);
    free(old);
}

static bool vary_input(struct checker *checker, const struct variation *variation, int64_t run, size_t index)
{
    struct session *session = checker->session;
    const struct tensor *input = &session->inputs.values[index], *sample = &checker->sample.values[index],
                        *file = &checker->sample.files[index];
    uint64_t seed = session->options->seed.value + 1;
    if (variation->kind == OTHER_ROWS && rows_of(file) > rows_of(input)) {
        take_rows(input, file, run);
    } else if (variation->kind == SCALED && can_be_scaled(input)) {
        derive_floats(input, sample, variation->scale, 0);
    } else if (variation->kind != OTHER_SEEDS ||
               session->graph->inputs.items[index] == graph_sizes_input(session->graph)) {
        tensor_copy(input, sample);
    } else if (file->data && dtype_is_float(input->type.dtype)) {
        derive_floats(input, sample, 1, random_bits(seed, (uint64_t)run) | 1);
    } else {
        struct tensor seeded;
        if (!sample_input_round(session->graph, session->graph->inputs.items[index], seed, run, &seeded,
                                session->diag))
            return false;
        tensor_copy(input, &seeded);
        free(seeded.data);
    }
    return true;
}

/* A model that draws random numbers is compared on those of its first run. */
static bool rewind_draws(const struct session *session)
{
    const struct graph *graph = session->graph;
    for (uint32_t i = 0; i < session->plan->n_states; i++)
        for (size_t k = 0; k < graph->states.count; k++)
            if (!strcmp(graph->states.items[k].name, session->plan->states[i].tensor.name) &&
                !executor_set_state(session->executor, &session->plan->states[i],
                                    &graph->states.items[k].node->attributes.constant.value, session->diag))
                return false;
    return true;
}

static bool run_plan(struct session *session)
{
    bool ok = rewind_draws(session) && session_set_inputs(session) &&
              executor_run(session->executor, 1, session->diag);
    for (uint32_t i = 0; ok && i < session->outputs.count; i++)
        ok = executor_get_output(session->executor, i, &session->outputs.values[i], session->diag);
    return ok;
}

/* Integers are mostly an argmax, and over many runs a near tie will round the other way. So they get the
 * floats' tolerance, and one element more. */
static bool is_within(const struct session *session, size_t output, const struct tally *tally)
{
    enum dtype dtype = session->outputs.values[output].type.dtype;
    if (dtype_is_float(dtype))
        return tally->error <= check_tolerance(session, dtype);
    return (double)tally->n_different <= 1 + check_tolerance(session, DTYPE_F32) * (double)tally->n_compared;
}

/* Returns the first output that is off, or else their number. */
static size_t add_to_tallies(const struct session *session, const struct tensor *expected,
                             struct tally *tallies)
{
    size_t off = session->outputs.count;
    for (size_t i = session->outputs.count; i-- > 0;) {
        const struct tensor *value = &session->outputs.values[i];
        struct tally *tally = &tallies[i];
        if (dtype_is_float(value->type.dtype)) {
            tally->error = MAX(tally->error, tensor_relative_error(value, &expected[i]));
        } else {
            tally->n_different += check_count_differences(value, &expected[i]);
            tally->n_compared += type_count(&value->type);
            tally->error = (double)tally->n_different / (double)MAX(tally->n_compared, 1);
        }
        off = is_within(session, i, tally) ? off : i;
    }
    return off;
}

/* At another scale a model may be ill-conditioned, as a sine of a million is. No plan can be blamed for that.
 */
static bool defeats_fp32(const struct checker *checker, size_t output)
{
    const struct session *session = checker->session;
    struct options options = *session->options;
    options.precision = PRECISION_FP32;
    options.tune = (struct optional_tune){true, TUNE_OFF};
    options.calibration.count = 0;
    struct diag quiet = {0};
    struct session wide = session_borrow(session, &options, &quiet);
    struct tally *tallies = arena_allocate(&wide.arena, wide.outputs.count, sizeof *tallies);
    bool ran = session_run_once(&wide);
    if (ran)
        add_to_tallies(&wide, checker->expected, tallies);
    bool defeats = ran && !is_within(session, output, &tallies[output]);
    session_release(&wide);
    diag_clear(&quiet);
    return defeats;
}

struct outcome {
    int64_t n_runs;
    size_t off;         /* as add_to_tallies gives it */
    const char *excuse; /* why the variation says nothing of the plan, or NULL */
};

static bool try_run(struct checker *checker, const struct variation *variation, int64_t run,
                    struct outcome *outcome)
{
    struct session *session = checker->session;
    for (size_t i = 0; i < session->inputs.count; i++)
        if (!vary_input(checker, variation, run, i))
            return false;
    session_pad_inputs(session);
    if (!evaluate_graph(session->graph, session->inputs.values, checker->expected, NULL, NULL,
                        session->diag)) {
        if (variation->kind == OTHER_ROWS) /* the user's own */
            return false;
        diag_clear(session->diag);
        outcome->excuse = outcome->n_runs ? NULL : "the reference refuses them";
        return true;
    }
    session_clear_padding(session, checker->expected);
    bool ran = run_plan(session);
    outcome->n_runs++;
    outcome->excuse = NULL;
    if (ran)
        outcome->off = add_to_tallies(session, checker->expected, checker->tallies);
    if (variation->kind == SCALED && outcome->off < session->outputs.count &&
        defeats_fp32(checker, outcome->off))
        outcome->excuse = "FP32 is outside the tolerance too";
    for (size_t i = 0; i < session->graph->outputs.count; i++)
        free(checker->expected[i].data);
    return ran;
}

static void print_outcome(const struct checker *checker, const struct variation *variation,
                          struct outcome outcome)
{
    const struct ports *outputs = &checker->session->outputs;
    printf("  %s", variation->label);
    if (outcome.excuse) {
        printf(": not judged, since %s\n", outcome.excuse);
        return;
    }
    if (outcome.n_runs < variation->n_runs)
        printf(", %" PRId64 " of %" PRId64 " runs", outcome.n_runs, variation->n_runs);
    else if (outcome.n_runs > 1)
        printf(", %" PRId64 " runs", outcome.n_runs);
    size_t shown = outcome.off < outputs->count ? outcome.off : 0;
    for (size_t i = 0; outcome.off == outputs->count && i < outputs->count; i++)
        shown = checker->tallies[i].error > checker->tallies[shown].error ? i : shown;
    printf(": %s is off by at most %.3g%s\n", outputs->names[shown], checker->tallies[shown].error,
           outcome.off < outputs->count ? ": FAILED" : ", within the tolerance");
}

static bool try_variation(struct checker *checker, const struct variation *variation, int64_t n_runs,
                          const char **failed)
{
    const struct ports *outputs = &checker->session->outputs;
    struct outcome outcome = {0, outputs->count, "the reference would take too long"};
    for (size_t i = 0; i < outputs->count; i++)
        checker->tallies[i] = (struct tally){0};
    fflush(stdout);
    for (int64_t run = 0; run < n_runs && outcome.off == outputs->count; run++)
        if (!try_run(checker, variation, run, &outcome))
            return false;
    print_outcome(checker, variation, outcome);
    if (outcome.off < outputs->count && !outcome.excuse)
        *failed = outputs->names[outcome.off];
    return true;
}

/* Fills `variations`, which has room for four, and returns how many apply. */
static int list_variations(const struct checker *checker, struct variation *variations)
{
    const struct session *session = checker->session;
    int64_t n_batches = 1, n_seeds = 0;
    bool has_floats = false;
    for (size_t i = 0; i < session->inputs.count; i++) {
        const struct tensor *input = &checker->sample.values[i], *file = &checker->sample.files[i];
        n_batches = MAX(n_batches, divide_up(rows_of(file), rows_of(input)));
        has_floats |= can_be_scaled(input);
        if (!file->data || !dtype_is_float(input->type.dtype) || rows_of(input) > 1)
            n_seeds = MAX(MAX(n_seeds, LEAST_SEEDS),
                          sample_rounds(session->graph, session->graph->inputs.items[i]));
    }
    int count = 0;
    if (n_batches > 1 && !session_is_one_of_several(session) &&
        !session_has_ranges(session)) /* whose files fit only one of the shapes */
        variations[count++] = (struct variation){OTHER_ROWS, "the sample's other rows", n_batches - 1};
    if (n_seeds)
        variations[count++] = (struct variation){OTHER_SEEDS, "other seeds", n_seeds};
    if (has_floats && session->options->precision == PRECISION_AUTO && !session->options->eager) {
        variations[count++] = (struct variation){SCALED, "floats times 1e5", 1, 1e5};
        variations[count++] = (struct variation){SCALED, "floats times 1e-8", 1, 1e-8};
    }
    return count;
}

bool check_other_inputs(struct session *session, const char **failed)
{
    struct arena *arena = &session->arena;
    struct checker checker = {session, session->inputs,
                              arena_allocate(arena, session->graph->outputs.count, sizeof(struct tensor)),
                              arena_allocate(arena, session->outputs.count, sizeof(struct tally))};
    *failed = NULL;
    session->inputs = ports_like(&checker.sample, arena);
    if (!ports_allocate(&session->inputs, arena, session->diag))
        return false;
    struct variation variations[4];
    double work = reference_work(session->graph);
    for (int i = 0, count = list_variations(&checker, variations); i < count && !*failed; i++) {
        int64_t affordable =
            (int64_t)MIN(MAX(work_per_kind / work, !i || work <= most_work_per_run), MOST_RUNS);
        if (!try_variation(&checker, &variations[i], MIN(variations[i].n_runs, affordable), failed))
            return false;
    }
    return true;
}
