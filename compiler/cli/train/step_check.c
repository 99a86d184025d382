/* The plan runs first, and every value of the source graph that it stores is kept. The reference then
 * compares each of them with its own, and goes on from the plan's, so no error outlives the launch that made
 * it.
 *
 * Some values are nothing but rounding, such as the gradient of a bias that a batch norm cancels. To tell
 * them from faults, the reference runs again with noise of one rounding in every node, and a value may be off
 * by a few times as much as that moves it. */
#include "compiler/cli/train/step_check.h"

#include "base/random.h"
#include "ir/reference/evaluate.h"
#include "runtime/plan/state.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double f32_rounding = 0x1p-23, noise_allowance = 8;

struct watch {
    struct tensor compiled;        /* without data where the plan does not store the node */
    const struct tensor *previous; /* of the state that this is the next value of */
    bool is_update;                /* the optimizer's arithmetic, which is FP32 in every precision */
    struct finding finding;
    double distance, scale;  /* from the reference, and what that is relative to */
    struct tensor reference; /* kept only past the tolerance */
    bool is_sensitive;
};

struct step_check {
    struct session *session;
    struct arena arena;
    struct watch *watches;         /* by node */
    struct tensor *states;         /* before the step, following graph->states */
    struct forward_check *forward; /* or NULL */
    double tolerance, rounding;
    bool is_noisy, has_suspects;
};

static bool make_room(struct step_check *check, const struct type *type, struct tensor *tensor)
{
    if (!tensor_allocate(tensor, type, check->session->diag))
        return false;
    arena_adopt(&check->arena, tensor->data, free);
    return true;
}

static bool read_state(struct step_check *check, const struct graph_state *state, struct tensor *value)
{
    struct session *session = check->session;
    const struct plan_state *stored = plan_state_find(session->plan, state->name);
    if (!stored)
        return diag_error(session->diag, "internal error: the plan has no state '%s'", state->name);
    return make_room(check, &state->node->type, value) &&
           executor_get_state(session->executor, stored, value, session->diag);
}

static bool keep_observable(struct step_check *check, const struct observable *observable)
{
    struct session *session = check->session;
    const struct node *node = session->graph->nodes.items[observable->source_id];
    struct watch *watch = &check->watches[node->id];
    if (watch->compiled.data || !type_same_shape(&observable->layout.type, &node->type))
        return true;
    struct tensor stored = observable->layout;
    stored.data = malloc(MAX(observable->operand.size, 1));
    if (!stored.data)
        return diag_error(session->diag, "out of memory for a layer's value");
    bool ok = executor_read(session->executor, &observable->operand, stored.data, session->diag) &&
              make_room(check, &stored.type, &watch->compiled);
    if (ok)
        tensor_copy(&watch->compiled, &stored);
    watch->finding.launch = observable->step;
    free(stored.data);
    return ok;
}

static bool run_launches(struct step_check *check, struct step_result *result)
{
    struct session *session = check->session;
    const struct observable *next = session->compilation->observables;
    const struct observable *end = next + session->compilation->n_observables;
    for (uint32_t step = 0; step < session_program(session)->n_steps; step++) {
        if (!executor_run_step(session->executor, step, session->diag) &&
            !(result->failure = executor_take_failed_step(session->executor, session->diag)))
            return false;
        for (; next < end && next->step == step; next++)
            if (next->source_id >= 0 && !keep_observable(check, next))
                return false;
    }
    return true;
}

/* A state without a next value must stay as it is, so its leaf is watched. After a step that failed, only the
 * forward pass has anything to compare. */
static bool keep_results(struct step_check *check, struct step_result *result)
{
    struct session *session = check->session;
    const struct graph *graph = session->graph;
    const struct node *loss_node = graph->outputs.items[0].node;
    for (size_t id = (size_t)loss_node->id + 1; result->failure && id < graph->nodes.count; id++)
        check->watches[id].compiled.data = NULL;
    for (size_t i = 0; !result->failure && i < graph->states.count; i++) {
        const struct graph_state *state = &graph->states.items[i];
        const struct node *next = state->node;
        for (size_t k = graph_count_results(graph); k < graph->outputs.count; k++)
            next = graph->outputs.items[k].state == state->node ? graph->outputs.items[k].node : next;
        struct watch *watch = &check->watches[next->id];
        watch->previous = &check->states[i];
        watch->finding.state = state->name;
        if (!read_state(check, state, &watch->compiled))
            return false;
        if (state->kind == ROLE_INTERNAL && !strcmp(state->name, "loss_scale"))
            result->overflowed = tensor_float_at(&watch->compiled, 0) < tensor_float_at(watch->previous, 0);
    }
    struct tensor *loss = &check->watches[loss_node->id].compiled;
    *loss = tensor_wrap(&(struct type){DTYPE_F64}, &result->loss);
    return executor_get_output(session->executor, 0, loss, session->diag);
}

/* The elementwise nodes that lead to nothing but next values. */
static void find_updates(const struct graph *graph, struct watch *watches)
{
    FOR_NODES (node, graph)
        watches[node->id].is_update = node_class(node) == CLASS_ELEMENTWISE;
    for (size_t i = 0, count = graph_count_results(graph); i < count; i++)
        watches[graph->outputs.items[i].node->id].is_update = false;
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        for (int i = 0; !watches[id].is_update && i < node->n_inputs; i++)
            watches[node->inputs[i]->id].is_update = false;
    }
}

static double norm_of(const struct tensor *value)
{
    return tensor_range(value).rms * sqrt((double)type_count(&value->type));
}

static double distance_between(const struct tensor *value, const struct tensor *reference)
{
    double norm = norm_of(reference);
    return tensor_relative_error(value, reference) * (norm > 0 ? norm : 1);
}

static void compare(struct step_check *check, struct watch *watch, const struct tensor *reference)
{
    watch->distance = distance_between(&watch->compiled, reference);
    watch->scale = norm_of(reference);
    if (watch->previous && dtype_is_float(reference->type.dtype)) {
        /* A step may change a weight by less than the tolerance, and storing the weight rounds it. */
        watch->distance = fmax(watch->distance - 2 * f32_rounding * watch->scale, 0);
        watch->scale = distance_between(watch->previous, reference);
    }
    watch->finding.error = watch->distance == 0 ? 0 : watch->distance / watch->scale;
    if (watch->finding.error <= check->tolerance || !make_room(check, &reference->type, &watch->reference))
        return;
    tensor_copy(&watch->reference, reference);
    check->has_suspects = true;
}

/* The evaluator's own data, unless it is a leaf's or repeats. */
static bool can_replace(const struct node *node, const struct tensor *value)
{
    while (node_class(node) == CLASS_VIEW)
        node = node->inputs[0];
    for (int axis = 0; axis < value->type.rank; axis++)
        if (value->type.dims[axis] > 1 && !value->strides[axis])
            return false;
    return node_class(node) != CLASS_LEAF;
}

static void add_noise(const struct node *node, const struct tensor *value, double rounding)
{
    if (node_class(node) == CLASS_LEAF || node_class(node) == CLASS_VIEW || value->type.dtype != DTYPE_F64 ||
        node->op == OP_RANDOM)
        return;
    double *values = value->data;
    uint64_t key = random_bits(1, (uint64_t)node->id);
    for (int64_t i = 0, count = type_count(&value->type); i < count; i++)
        values[i] *= 1 + rounding * random_bell(key, (uint64_t)i);
}

static void observe(void *context, const struct node *node, const struct tensor *value)
{
    struct step_check *check = context;
    struct watch *watch = &check->watches[node->id];
    if (watch->compiled.data && !check->is_noisy)
        compare(check, watch, value);
    if (watch->reference.data && check->is_noisy)
        watch->is_sensitive =
            isfinite(watch->distance) &&
            watch->distance <= check->tolerance * watch->scale +
                                   noise_allowance * distance_between(value, &watch->reference);
    if (watch->compiled.data && can_replace(node, value))
        tensor_copy(value, &watch->compiled);
    if (check->is_noisy)
        add_noise(node, value, watch->is_update ? f32_rounding : check->rounding);
    else if (check->forward)
        forward_check_record(check->forward, node, watch->compiled.data ? &watch->compiled : value);
}

static bool run_reference(struct step_check *check, bool is_noisy)
{
    struct session *session = check->session;
    check->is_noisy = is_noisy;
    return evaluate_step(session->graph, session->inputs.values, check->states, NULL, observe, check,
                         session->diag) &&
           !diag_failed(session->diag);
}

static void sum_up(const struct step_check *check, struct step_result *result)
{
    FOR_NODES (node, check->session->graph) {
        const struct watch *watch = &check->watches[node->id];
        if (!watch->compiled.data)
            continue;
        result->n_compared++;
        if (watch->is_sensitive)
            result->n_sensitive++;
        else if (watch->reference.data && !result->first_off.node)
            result->first_off = watch->finding;
        else if (!watch->reference.data &&
                 (!result->worst.node || watch->finding.error > result->worst.error))
            result->worst = watch->finding;
    }
}

bool check_step(struct session *session, double tolerance, double rounding, bool end_to_end,
                struct step_result *result)
{
    const struct graph *graph = session->graph;
    *result = (struct step_result){0};
    struct step_check check = {.session = session, .tolerance = tolerance, .rounding = rounding};
    check.watches = arena_allocate(&check.arena, graph->nodes.count, sizeof *check.watches);
    check.states = arena_allocate(&check.arena, graph->states.count, sizeof *check.states);
    FOR_NODES (node, graph)
        check.watches[node->id].finding = (struct finding){node, .launch = -1};
    find_updates(graph, check.watches);
    bool ok = true;
    for (size_t i = 0; ok && i < graph->states.count; i++)
        ok = read_state(&check, &graph->states.items[i], &check.states[i]);
    ok = ok && run_launches(&check, result) && keep_results(&check, result);
    if (ok && !result->overflowed) {
        check.forward = end_to_end ? forward_check_create(graph) : NULL;
        ok = run_reference(&check, false) && (!check.has_suspects || run_reference(&check, true));
        sum_up(&check, result);
    }
    if (ok && check.forward && !result->first_off.node)
        ok = forward_check_finish(check.forward, session->inputs.values, check.states, tolerance, rounding,
                                  &result->forward, session->diag);
    forward_check_destroy(check.forward);
    arena_release(&check.arena);
    return ok;
}
