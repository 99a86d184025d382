/* The narrow-state pass: stores a cache in the 16 bits that its readers take, so that no run converts all of
 * it. Requires the precision pass.
 *
 *     attention(q, f16 copy(put(f32 cache, k, at)), ...)   ->   attention(q, put(f16 cache, k, at), ...)
 *
 * The fallback of `auto` could not store a larger value either, so there every value must be proved to fit.
 * The first graph of a plan that has a state decides for the others. */
#include "passes/pass.h"
#include "passes/precision/bounds.h"
#include "passes/rewrite.h"
#include "passes/state/state.h"

#include <stdlib.h>

/* A smaller state that is replaced as a whole is not worth a change of its type. */
enum { FEWEST_ELEMENTS = 1 << 16 };

/* How the graph uses a state, by its id. */
struct use {
    enum dtype converted; /* the type of its readers' copies */
    bool is_read_wide, has_puts;
    enum dtype written;       /* the type of the values that it is given */
    const struct node *whole; /* the value that replaces all of it */
    const struct node *unfit; /* a value for it that FP16 may not hold */
};

static struct node *state_beneath(const struct node *node)
{
    struct node *base = node_under_puts(node_under_views(node));
    return base->op == OP_STATE && base->attributes.constant.role == ROLE_BUFFER &&
                   dtype_is_float(base->type.dtype)
               ? base
               : NULL;
}

static void find_updates(const struct graph *graph, struct use *uses, bool *is_gate)
{
    for (size_t i = graph_count_results(graph); i < graph->outputs.count; i++) {
        const struct graph_output *update = &graph->outputs.items[i];
        const struct node *next = update->node;
        is_gate[next->id] = next->op == OP_WHERE && next->inputs[2] == update->state;
        if (is_put_into(next, update->state))
            uses[update->state->id].has_puts = true;
        else
            uses[update->state->id].whole = is_gate[next->id] ? next->inputs[1] : next;
        uses[update->state->id].written =
            (next->op == OP_PUT || is_gate[next->id] ? next->inputs[1] : next)->type.dtype;
    }
}

static struct use *find_uses(const struct graph *graph)
{
    struct use *uses = allocate(graph->nodes.count, sizeof *uses);
    bool *is_gate = allocate(graph->nodes.count, sizeof *is_gate);
    find_updates(graph, uses, is_gate);
    FOR_NODES (node, graph)
        for (int i = node->op == OP_PUT; i < node->n_inputs - is_gate[node->id]; i++) {
            const struct node *state = state_beneath(node->inputs[i]);
            if (!state || node_class(node) == CLASS_VIEW || node->layer->kind == undo_kind)
                continue;
            if (node->op == OP_COPY && dtype_is_half(node->type.dtype))
                uses[state->id].converted = node->type.dtype;
            else
                uses[state->id].is_read_wide = true;
        }
    free(is_gate);
    return uses;
}

/* A state that this graph only fills, with 16-bit values, is for another entry point to read. */
static enum dtype wanted_dtype(const struct node *state, const struct use *use)
{
    if (use->is_read_wide || !(use->has_puts || (use->whole && type_count(&state->type) >= FEWEST_ELEMENTS)))
        return DTYPE_F32;
    if (dtype_is_half(use->converted))
        return use->converted;
    return dtype_is_half(use->written) ? use->written : DTYPE_F32;
}

static bool first_value_fits(const struct node *state)
{
    struct tensor value = state->attributes.constant.value;
    for (int axis = 0; axis < value.type.rank; axis++)
        value.type.dims[axis] = value.strides[axis] ? value.type.dims[axis] : 1;
    return tensor_range(&value).largest <= LARGEST_FP16;
}

static void find_unfit(const struct graph *graph, struct use *uses)
{
    bool *asked = allocate(graph->nodes.count, sizeof *asked);
    for (int proved = 0; proved < 2; proved++) {
        if (proved)
            keep_those_within_fp16(graph, asked);
        FOR_NODES (node, graph) {
            const struct node *state =
                node->op == OP_PUT || node->op == OP_STATE ? state_beneath(node) : NULL;
            const struct node *value = node->op == OP_PUT ? node->inputs[1] : uses[node->id].whole;
            if (!state || !value || node->layer->kind == undo_kind)
                continue;
            if (!proved)
                asked[value->id] = true;
            else if (!asked[value->id])
                uses[state->id].unfit = value;
        }
    }
    free(asked);
}

static const struct stored_state *stored_earlier(const struct pass_context *context, const struct node *state)
{
    const struct stored_state *stored = NULL;
    for (enum dtype dtype = DTYPE_F32; !stored && dtype <= DTYPE_BF16; dtype++)
        stored = state_table_find(context->states, state->name, dtype);
    return stored;
}

static enum dtype choose_dtype(const struct pass_context *context, struct node *state, const struct use *use)
{
    const struct stored_state *stored = stored_earlier(context, state);
    enum dtype dtype = stored ? stored->type.dtype : wanted_dtype(state, use);
    if (stored && !type_same_shape(&stored->type, &state->type)) {
        diag_error(context->diag,
                   "'%s' is %s, but %s elsewhere in the plan, whose programs share their state", state->name,
                   type_name(&state->type).text, type_name(&stored->type).text);
        return DTYPE_F32;
    }
    if (dtype != DTYPE_F16 || (!use->unfit && (stored || first_value_fits(state))))
        return dtype;
    if (stored)
        diag_error_at(
            context->diag, use->unfit->layer->location,
            "this may be too large for FP16, in which an earlier entry stores the state '%s'; declare "
            "the state with precision = fp32",
            state->name);
    return DTYPE_F32;
}

static struct node *follow_state(struct graph *graph, struct node *node, void *context)
{
    (void)context;
    if ((node->op == OP_PUT || node_class(node) == CLASS_VIEW) && state_beneath(node))
        node->type.dtype = node->inputs[0]->type.dtype;
    if (node->op == OP_COPY && state_beneath(node->inputs[0]) && dtype_is_half(node->type.dtype) &&
        node->type.dtype == node->inputs[0]->type.dtype)
        return node->inputs[0];
    for (int i = 0; node_class(node) == CLASS_CONTRACTION && i < (node->op == OP_ATTENTION ? 3 : 2); i++) {
        bool differs = state_beneath(node->inputs[i]) && node->inputs[i]->type.dtype != node->type.dtype;
        struct node *copy = differs ? build_copy(graph, node->inputs[i], node->type.dtype) : NULL;
        node->inputs[i] = copy ? copy : node->inputs[i];
    }
    return NULL;
}

bool narrow_states(struct graph *graph, const struct pass_context *context)
{
    if (graph->mode != GRAPH_INFERENCE || !graph->states.count)
        return false;
    struct use *uses = find_uses(graph);
    if (context->precision == PRECISION_AUTO)
        find_unfit(graph, uses);
    bool changed = false;
    FOR_NODES (node, graph) {
        if (state_beneath(node) != node || node->type.dtype != DTYPE_F32 ||
            node->layer->pinned == PRECISION_FP32)
            continue;
        node->type.dtype = choose_dtype(context, node, &uses[node->id]);
        changed |= node->type.dtype != DTYPE_F32;
    }
    free(uses);
    for (size_t i = graph_count_results(graph); i < graph->outputs.count; i++)
        graph->outputs.items[i].dtype = graph->outputs.items[i].state->type.dtype;
    if (changed)
        graph_rewrite(graph, follow_state, NULL);
    return changed;
}
