#include "compiler/cli/train/trainer.h"

#include "ir/reference/evaluate.h"
#include "runtime/device.h"
#include "runtime/plan/query.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* What the GPU's feed copies in each step: the loss out, and the learning rate and the inputs in. */
enum { FEED_LOSS, FEED_RATE, FEED_INPUTS };

static struct tensor scalar(enum dtype dtype, void *value)
{
    return tensor_wrap(&(struct type){dtype}, value);
}

static void list_plan_states(struct trainer *trainer, const struct plan *plan)
{
    for (size_t i = 0; i < trainer->n_states; i++) {
        const struct plan_state *state = &plan->states[i];
        trainer->states[i] =
            (struct trainer_state){state->tensor.name, plan_tensor_type(&state->tensor), state->kind};
    }
}

/* States are kept in their declared types, as a checkpoint keeps them. Tied ones share their data. */
static bool list_graph_states(struct trainer *trainer, const struct graph *graph)
{
    static const enum plan_state_kind kinds[] = {[ROLE_PARAMETER] = PLAN_STATE_PARAMETER,
                                                 [ROLE_BUFFER] = PLAN_STATE_BUFFER,
                                                 [ROLE_INTERNAL] = PLAN_STATE_INTERNAL};
    struct arena *arena = &trainer->session->arena;
    trainer->values = arena_allocate(arena, trainer->n_states, sizeof *trainer->values);
    for (size_t i = 0; i < trainer->n_states; i++) {
        const struct graph_state *state = &graph->states.items[i];
        trainer->states[i] = (struct trainer_state){state->name, state->node->type, kinds[state->kind]};
        size_t owner = 0;
        while (graph->states.items[owner].node != state->node)
            owner++;
        trainer->values[i] = trainer->values[owner];
        if (owner < i)
            continue;
        if (!tensor_allocate(&trainer->values[i], &state->node->type, trainer->session->diag))
            return false;
        arena_adopt(arena, trainer->values[i].data, free);
        tensor_copy(&trainer->values[i], &state->node->attributes.constant.value);
    }
    return true;
}

static bool find_rate(struct trainer *trainer)
{
    for (size_t i = 0; i < trainer->n_states; i++) {
        const struct trainer_state *state = &trainer->states[i];
        if (state->kind != PLAN_STATE_INTERNAL || strcmp(state->name, "lr") != 0 || state->type.rank ||
            state->type.dtype != DTYPE_F32)
            continue;
        trainer->rate_state = i;
        struct tensor rate = scalar(DTYPE_F64, &trainer->compiled_rate);
        return trainer_get(trainer, i, &rate);
    }
    return diag_error(trainer->session->diag, "%s: has no learning rate, an f32 state named 'lr'",
                      trainer->session->options->path);
}

static struct plan_operand place_of(const struct plan_tensor *tensor, enum plan_space space, bool written)
{
    return (struct plan_operand){space, written, tensor->offset, plan_tensor_size(tensor)};
}

static bool open_feed(struct trainer *trainer, struct device_context *gpu)
{
    struct session *session = trainer->session;
    const struct plan_program *program = session_program(session);
    size_t n_places = FEED_INPUTS + session->inputs.count;
    struct plan_operand *places = arena_allocate(&session->arena, n_places, sizeof *places);
    places[FEED_LOSS] = place_of(program->outputs, SPACE_IO, true);
    places[FEED_RATE] = place_of(&session->plan->states[trainer->rate_state].tensor, SPACE_STATE, false);
    for (size_t i = 0; i < session->inputs.count; i++)
        places[FEED_INPUTS + i] = place_of(&program->inputs[i], SPACE_IO, false);
    struct failure failure;
    trainer->feed = device_feed_create(gpu, places, n_places, &failure);
    trainer->depth = DEVICE_FEED_DEPTH;
    return trainer->feed || diag_error(session->diag, "%s", failure.message);
}

bool trainer_open(struct trainer *trainer, struct session *session)
{
    size_t n_states = session->executor ? session->plan->n_states : session->graph->states.count;
    *trainer = (struct trainer){
        .session = session,
        .states = arena_allocate(&session->arena, n_states, sizeof *trainer->states),
        .n_states = n_states,
        .depth = 1,
        .inputs = arena_copy(&session->arena, session->inputs.values,
                             session->inputs.count * sizeof(struct tensor)),
    };
    if (!session->executor)
        return list_graph_states(trainer, session->graph) && find_rate(trainer);
    list_plan_states(trainer, session->plan);
    struct device_context *gpu = executor_gpu(session->executor);
    return find_rate(trainer) && (!gpu || open_feed(trainer, gpu));
}

void trainer_release(struct trainer *trainer)
{
    device_feed_destroy(trainer->feed);
    trainer->feed = NULL;
}

const struct tensor *trainer_inputs(struct trainer *trainer)
{
    for (size_t i = 0; trainer->feed && i < trainer->session->inputs.count; i++)
        trainer->inputs[i].data = device_feed_bytes(trainer->feed, FEED_INPUTS + i);
    return trainer->inputs;
}

bool trainer_queue(struct trainer *trainer, double rate)
{
    trainer->rate = (float)rate;
    if (!trainer->feed)
        return true;
    struct failure failure;
    memcpy(device_feed_bytes(trainer->feed, FEED_RATE), &trainer->rate, sizeof trainer->rate);
    return device_feed_queue(trainer->feed, &failure) ||
           diag_error(trainer->session->diag, "%s", failure.message);
}

static bool step_on_host(struct trainer *trainer, const struct tensor *loss)
{
    struct session *session = trainer->session;
    for (uint32_t i = 0; i < session->inputs.count; i++)
        if (!executor_set_input(session->executor, i, &trainer->inputs[i], session->diag))
            return false;
    bool passed = executor_run(session->executor, 1, session->diag);
    return executor_get_output(session->executor, 0, loss, session->diag) && passed;
}

static bool step_in_reference(struct trainer *trainer, const struct tensor *loss)
{
    const struct graph *graph = trainer->session->graph;
    struct tensor *outputs = allocate(graph->outputs.count, sizeof *outputs);
    struct tensor *next = allocate(trainer->n_states, sizeof *next);
    bool ok =
        evaluate_step(graph, trainer->inputs, trainer->values, outputs, NULL, NULL, trainer->session->diag);
    if (ok) {
        tensor_copy(loss, &outputs[0]);
        if (isfinite(tensor_float_at(loss, 0)))
            evaluate_advance(graph, outputs, next);
    }
    for (size_t i = 0; i < trainer->n_states; i++) {
        if (next[i].data)
            tensor_copy(&trainer->values[i], &next[i]);
        free(next[i].data);
    }
    for (size_t i = 0; i < graph->outputs.count; i++)
        free(outputs[i].data);
    free(next);
    free(outputs);
    return ok;
}

static bool collect_from_gpu(struct trainer *trainer, double *loss)
{
    struct failure failure;
    bool passed = device_feed_collect(trainer->feed, &failure);
    if (passed || failure.status == MPC_ERROR_CHECK)
        *loss = *(const float *)device_feed_bytes(trainer->feed, FEED_LOSS);
    return passed || diag_error(trainer->session->diag, "%s", failure.message);
}

bool trainer_collect(struct trainer *trainer, double *loss)
{
    struct session *session = trainer->session;
    struct tensor wide = scalar(DTYPE_F64, loss), rate = scalar(DTYPE_F32, &trainer->rate);
    *loss = 0;
    bool passed = trainer->feed ? collect_from_gpu(trainer, loss)
                                : trainer_set(trainer, trainer->rate_state, &rate) &&
                                      (trainer->values ? step_in_reference : step_on_host)(trainer, &wide);
    return passed || (!isfinite(*loss) && executor_take_failed_step(session->executor, session->diag));
}

void trainer_drain(struct trainer *trainer)
{
    struct failure ignored;
    for (int i = 0; trainer->feed && i < trainer->depth; i++)
        (void)device_feed_collect(trainer->feed, &ignored);
}

bool trainer_get(struct trainer *trainer, size_t state, const struct tensor *value)
{
    const struct session *session = trainer->session;
    if (!trainer->values)
        return executor_get_state(session->executor, &session->plan->states[state], value, session->diag);
    tensor_copy(value, &trainer->values[state]);
    return true;
}

bool trainer_set(struct trainer *trainer, size_t state, const struct tensor *value)
{
    const struct session *session = trainer->session;
    if (!trainer->values)
        return executor_set_state(session->executor, &session->plan->states[state], value, session->diag);
    tensor_copy(&trainer->values[state], value);
    return true;
}
