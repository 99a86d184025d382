#include "compiler/shapes/smaller_batches.h"

#include "base/parallel.h"
#include "passes/rows/rows.h"
#include "passes/state/state.h"
#include "runtime/plan/query.h"
#include "runtime/plan/shapes.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* Bounds the time of the proof: a program that would be given more sizes takes no smaller batches. */
enum { MOST_SIZES = 1 << 14 };

struct graph *outliner_load(struct outliner *outliner, const struct setting *settings, struct diag *diag)
{
    struct model_options model = *outliner->model;
    model.settings = settings;
    model.outline = true;
    model.decoded = &outliner->decoded;
    model.cut = outliner->cut;
    struct graph *graph = model_load(outliner->path, &model, diag);
    if (!graph && !outliner->first) /* what was decoded has gone with the graph */
        outliner->decoded = (struct decoded_file){0};
    return graph;
}

void outliner_release_graph(struct outliner *outliner, struct graph *graph)
{
    if (outliner->first)
        graph_destroy(graph);
    else
        outliner->first = graph;
}

/* The claim that one setting of one shape is a batch size. A model may do anything with that number, such as
 * branch on it. So the model is read again at every size that the program would be given, and each graph is
 * proved to be the program's own on fewer rows. */
struct claim {
    struct outliner *outliner;
    const struct shape *shape;
    size_t setting;
    struct batched_graph model;
    const struct plan_program *program;
    LIST(int64_t) sizes;          /* that it must hold for */
    atomic_int_least64_t refuted; /* the position of the first that it does not hold for, or their count */
};

static const char *compare_at(const struct claim *claim, int64_t rows, bool *has_rows, struct arena *arena)
{
    struct setting *settings =
        arena_copy(arena, claim->shape->settings, claim->outliner->model->n_settings * sizeof *settings);
    settings[claim->setting].value = arena_format(arena, "%" PRId64, rows);
    struct diag quiet = {0};
    struct graph *witness = outliner_load(claim->outliner, settings, &quiet);
    diag_clear(&quiet);
    if (!witness)
        return arena_format(arena, "the model does not take %s=%" PRId64, settings[claim->setting].name,
                            rows);
    const char *obstacle =
        prove_rows_independent(claim->model, (struct batched_graph){witness, rows}, has_rows, arena);
    graph_destroy(witness);
    return obstacle;
}

static const char *check_size(const struct claim *claim, int64_t rows, struct arena *arena)
{
    const struct plan_program *program = claim->program;
    bool *has_rows = arena_allocate(arena, program->n_inputs + program->n_outputs, sizeof *has_rows);
    const char *obstacle = compare_at(claim, rows, has_rows, arena);
    for (uint32_t i = 0; !obstacle && i < program->n_inputs + program->n_outputs; i++)
        if (has_rows[i] != program->inputs[i].has_rows)
            obstacle = arena_format(arena, "'%s' changes with the batch size", program->inputs[i].name);
    return obstacle;
}

static void check_sizes(void *context, int64_t begin, int64_t end)
{
    struct claim *claim = context;
    for (int64_t at = begin; at < end && at < claim->refuted; at++) {
        struct arena arena = {0};
        bool holds = !check_size(claim, claim->sizes.items[at], &arena);
        arena_release(&arena);
        for (int_least64_t first = claim->refuted; !holds && at < first;)
            if (atomic_compare_exchange_weak(&claim->refuted, &first, at))
                break;
    }
}

/* The batch sizes for which a run would choose the program. It stops when there are too many. */
static void list_sizes(struct claim *claim, const struct plan *plan, struct arena *arena)
{
    const struct plan_program *program = claim->program;
    struct plan_shape *given = arena_allocate(arena, program->n_inputs, sizeof *given);
    for (int64_t rows = 1; rows < program->rows && claim->sizes.count <= MOST_SIZES; rows++) {
        for (uint32_t i = 0; i < program->n_inputs; i++) {
            struct plan_tensor input = plan_cut_rows(program, &program->inputs[i], rows);
            given[i] = (struct plan_shape){true, input.rank};
            memcpy(given[i].dims, input.dims, sizeof input.dims);
        }
        struct plan_fit fit;
        if (plan_find_fits(plan, given, &fit, 1) > 1 || &plan->programs[fit.program] == program)
            LIST_PUSH(claim->sizes, rows);
    }
}

static const char *check_every_size(struct claim *claim, const struct plan *plan, struct arena *arena)
{
    const char *name = claim->shape->settings[claim->setting].name;
    list_sizes(claim, plan, arena);
    if (claim->sizes.count > MOST_SIZES)
        return arena_format(arena, "more than %d sizes would have to be checked; list a %s in between",
                            MOST_SIZES, name);
    claim->refuted = (int64_t)claim->sizes.count;
    parallel_for((int64_t)claim->sizes.count, 1, check_sizes, claim);
    if (claim->refuted == (int64_t)claim->sizes.count)
        return NULL;
    int64_t rows = claim->sizes.items[claim->refuted];
    return arena_format(arena, "%s (at %s=%" PRId64 ")", check_size(claim, rows, arena), name, rows);
}

static bool is_first_dimension(const struct plan_program *program, int64_t size, const bool *among)
{
    for (uint32_t i = 0; i < program->n_inputs; i++)
        if ((!among || among[i]) && program->inputs[i].rank && program->inputs[i].dims[0] == size)
            return true;
    return false;
}

static void set_rows(struct plan_program *program, int64_t rows, const bool *has_rows)
{
    program->rows = rows;
    for (uint32_t i = 0; i < program->n_inputs + program->n_outputs; i++)
        program->inputs[i].has_rows = rows && has_rows[i];
}

/* A neighbouring size shows which tensors have rows, and so which inputs the program would be given. */
static const char *try_claim(struct claim *claim, struct plan_program *program)
{
    struct outline *outline = claim->outliner->outline;
    int64_t rows = claim->model.rows;
    bool *has_rows =
        arena_allocate(&outline->arena, program->n_inputs + program->n_outputs, sizeof *has_rows);
    const char *obstacle = compare_at(claim, rows == 2 ? 3 : rows - 1, has_rows, &outline->arena);
    if (obstacle || !is_first_dimension(program, rows, has_rows))
        return obstacle;
    set_rows(program, rows, has_rows);
    obstacle = check_every_size(claim, &claim->outliner->entry, &outline->arena);
    if (obstacle)
        set_rows(program, 0, NULL);
    free(claim->sizes.items);
    return obstacle;
}

static void find_rows(struct outliner *outliner, struct shape *shape, struct plan_program *program)
{
    const struct model_options *lists = outliner->model;
    struct diag quiet = {0};
    struct graph *graph = outliner_load(outliner, shape->settings, &quiet);
    diag_clear(&quiet);
    if (graph && changes_model_state(graph))
        shape->obstacle = "the further rows would reach its state";
    for (size_t i = 0; graph && !changes_model_state(graph) && i < lists->n_settings && !program->rows; i++) {
        struct claim claim = {
            outliner, shape, i, {graph, strtoll(shape->settings[i].value, NULL, 10)}, program};
        bool is_listed = strcmp(shape->settings[i].value, lists->settings[i].value) != 0;
        if (!is_listed || claim.model.rows < 2 || !is_first_dimension(program, claim.model.rows, NULL))
            continue;
        const char *obstacle = try_claim(&claim, program);
        if (program->rows || !shape->obstacle)
            shape->obstacle = obstacle;
    }
    graph_destroy(graph);
}

/* The smallest comes first, since the sizes that it serves need no check for the others. */
void find_smaller_batches(struct outliner *outliner)
{
    struct plan_program *programs = outliner->entry.programs;
    bool done[MAX_SHAPES] = {0};
    for (uint32_t round = 0; round < outliner->entry.n_programs; round++) {
        uint32_t next = 0;
        for (uint32_t i = 0; i < outliner->entry.n_programs; i++)
            if (done[next] ||
                (!done[i] && plan_input_bytes(&programs[i]) < plan_input_bytes(&programs[next])))
                next = i;
        find_rows(outliner, &outliner->shapes[next], &programs[next]);
        done[next] = true;
    }
}
