#include "compiler/cli/sizes.h"

#include "runtime/plan/sizes.h"

static const struct plan_program *chosen_program(const struct session *session)
{
    return &session->shapes->plan->programs[session->fit.program];
}

bool session_has_ranges(const struct session *session)
{
    return session->shapes && session->shapes->plan && chosen_program(session)->bucket.n_ranges;
}

void session_set_sizes(struct session *session)
{
    if (!session_has_ranges(session))
        return;
    const struct bucket *bucket =
        session->graph ? &session->graph->bucket->bucket : &chosen_program(session)->bucket;
    struct tensor *sizes = &session->inputs.values[session->inputs.count - 1];
    sizes->data = arena_allocate(&session->arena, bucket->n_formulas, sizeof(int32_t));
    bucket_evaluate(bucket, session->fit.sizes, bucket->n_formulas, sizes->data);
}

struct type session_live_type(const struct session *session, const struct plan_tensor *tensor)
{
    const struct plan_program *program = chosen_program(session);
    int32_t words[MOST_FORMULAS];
    bucket_evaluate(&program->bucket, session->fit.sizes, program->bucket.n_formulas, words);
    struct plan_tensor live = plan_cut_rows(program, tensor, session->fit.rows);
    live = plan_live_tensor(&live, words);
    return plan_tensor_type(&live);
}

static void fill_padding(const struct tensor *value, struct type live, bool repeats)
{
    for (int axis = 0; type_count(&value->type) && axis < live.rank; axis++) {
        int64_t size = live.dims[axis], missing = value->type.dims[axis] - size;
        if (!missing)
            continue;
        struct tensor padding = tensor_slice(value, axis, size, missing),
                      last = tensor_slice(value, axis, MAX(size - 1, 0), 1);
        last = tensor_broadcast(&last, &padding.type);
        if (repeats && size)
            tensor_copy(&padding, &last);
        else
            tensor_fill(&padding, 0);
    }
}

void session_pad_inputs(const struct session *session)
{
    for (size_t i = 0; session_has_ranges(session) && i + 1 < session->inputs.count; i++)
        if (session->inputs.values[i].data)
            fill_padding(&session->inputs.values[i],
                         session_live_type(session, &chosen_program(session)->inputs[i]), true);
}

void session_clear_padding(const struct session *session, const struct tensor *outputs)
{
    for (size_t i = 0; session_has_ranges(session) && i < session->outputs.count; i++)
        fill_padding(&outputs[i], session_live_type(session, &chosen_program(session)->outputs[i]), false);
}

void session_cut_inputs(struct session *session)
{
    if (!session_has_ranges(session))
        return;
    session->inputs.count--;
    for (size_t i = 0; i < session->inputs.count; i++) {
        struct type live = session_live_type(session, &chosen_program(session)->inputs[i]);
        session->inputs.values[i] = tensor_wrap(&live, NULL);
    }
}
