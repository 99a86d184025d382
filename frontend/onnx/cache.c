#include "frontend/onnx/cache.h"

#include "frontend/onnx/operators/compose.h"
#include "ir/counts.h"
#include "ir/lookups.h"

#include <inttypes.h>
#include <string.h>

const char *const cache_entries[] = {"prefill", "decode"};

/* What follows `past` or `present`, and then `_key_values`. NULL for another name. */
static const char *after_prefix(const char *name, const char *prefix)
{
    static const char plural[] = "_key_values";
    if (strncmp(name, prefix, strlen(prefix)) != 0)
        return NULL;
    name += strlen(prefix);
    return strncmp(name, plural, strlen(plural)) ? name : name + strlen(plural);
}

const Onnx__Port *find_present(const struct importer *importer, const Onnx__Graph *source, const char *input)
{
    const char *own = importer->options->kv_cache ? after_prefix(input, "past") : NULL;
    for (size_t i = 0; own && i < source->n_outputs; i++) {
        const char *other = after_prefix(source->outputs[i]->name, "present");
        if (other && !strcmp(own, other))
            return source->outputs[i];
    }
    return NULL;
}

static struct node *checked_length(struct importer *importer)
{
    struct graph *graph = importer->graph;
    struct kv_cache *cache = &importer->cache;
    int64_t capacity = importer->options->kv_cache;
    if (cache->length)
        return cache->checked_length;
    if (!graph->inputs.count || graph->inputs.items[0]->type.rank < 2)
        return graph_fail(
            graph, "--kv-cache takes a run's tokens from axis 1 of the first input, and there is none");
    cache->n_tokens = graph->inputs.items[0]->type.dims[1];
    if (capacity < cache->n_tokens + 2)
        return graph_fail(graph, "--kv-cache must be at least %" PRId64 ", for runs of %" PRId64 " tokens",
                          cache->n_tokens + 2, cache->n_tokens);
    const struct layer *layer = graph->layer;
    import_layer(importer, "state", "length");
    struct node *length = cache->length =
        build_zero_state(graph, "length", &(struct type){DTYPE_I64}, ROLE_BUFFER);
    length = build_required(graph, length,
                            build_unary(graph, OP_NOT, build_with_scalar(graph, OP_LESS, length, 0)),
                            "it is negative");
    cache->checked_length = build_required(
        graph, length, build_with_scalar(graph, OP_LESS_EQUAL, length, (double)(capacity - cache->n_tokens)),
        arena_format(&graph->arena, "the cache is full: it holds %" PRId64 " tokens", capacity));
    graph->layer = layer;
    return cache->checked_length;
}

struct node *declare_past(struct importer *importer, const char *name, const char *present,
                          const struct type *type, int open_axis)
{
    struct graph *graph = importer->graph;
    struct node *state = build_zero_state(graph, name, type, ROLE_BUFFER), *past = state;
    if (open_axis >= 0) {
        struct node *length = checked_length(importer);
        past = length ? build_slice(graph, state, open_axis, 0,
                                    type->dims[open_axis] - importer->cache.n_tokens, 1)
                      : NULL;
        past = build_counted_as_it_is(graph, past, open_axis, length);
    }
    LIST_PUSH(importer->cache.pairs, (struct cached_pair){state, past, present, open_axis});
    return past;
}

struct node *count_as_present(struct importer *importer, struct node *input, int open_axis)
{
    struct node *length = checked_length(importer);
    return build_counted(
        importer->graph, input, open_axis,
        build_with_scalar(importer->graph, OP_ADD, length, (double)importer->cache.n_tokens));
}

/* Of a tensor whose only counted axis is its last one of more than one entry, the room along that; else 0. */
static int64_t row_capacity(const struct node *x)
{
    int last = x->type.rank - 1;
    while (last > 0 && x->type.dims[last] == 1)
        last--;
    for (int axis = 0; axis < last; axis++)
        if (node_count(x, axis))
            return 0;
    return node_count(x, last) ? x->type.dims[last] : 0;
}

static struct node *joined_rows(struct graph *graph, struct node *x, int64_t capacity, int rank)
{
    int64_t rows = type_count(&x->type) / capacity;
    x = build_reshape(graph, x, 2, (int64_t[]){rows, capacity});
    if (!x)
        return NULL;
    struct node *count = node_count(x, 1), *own = compose_positions(graph, rows * capacity, 0, rank);
    struct node *row =
        build_with_scalar(graph, OP_MINIMUM, build_binary(graph, OP_DIV, own, count), (double)rows - 1);
    struct node *places = build_binary(graph, OP_ADD, build_with_scalar(graph, OP_MUL, row, (double)capacity),
                                       build_binary(graph, OP_REM, own, count));
    struct node *flat =
        compose_along(graph, build_uncounted(graph, x, 2, build_integer(graph, DTYPE_I64, 0)), 0, 1);
    return build_counted(graph, build_gather(graph, flat, places, 0), 0,
                         build_with_scalar(graph, OP_MUL, count, (double)rows));
}

struct node *flatten_mask(struct call *call)
{
    struct kv_cache *cache = &call->importer->cache;
    bool reshapes = !strcmp(call->source->kind, "Reshape"), flattens = !strcmp(call->source->kind, "Flatten");
    if (reshapes && call->x == cache->flattened)
        call->x = call->inputs[0].tensor = cache->unflattened;
    int64_t capacity = row_capacity(call->x);
    if (!(reshapes || flattens) || !capacity)
        return NULL;
    struct integers shape = reshapes ? input_integers(call, 1) : (struct integers){0};
    if (reshapes ? shape.count != 1 || shape.at[0] != -1
                 : call_integer(call, "axis", 1) != call->x->type.rank)
        return NULL;
    call_ignore(call, "allowzero");
    cache->unflattened = call->x;
    return cache->flattened = joined_rows(call->graph, call->x, capacity, reshapes ? 1 : 2);
}

bool is_present(const struct importer *importer, const char *output)
{
    for (size_t i = 0; i < importer->cache.pairs.count; i++)
        if (!strcmp(importer->cache.pairs.items[i].present, output))
            return true;
    return false;
}

/* Where the model has appended to the past, that is the update already. */
static struct node *next_value(struct graph *graph, const struct cached_pair *pair, struct node *present)
{
    struct type room = present->type;
    if (pair->open_axis >= 0 && room.dims[pair->open_axis] > pair->state->type.dims[pair->open_axis])
        return graph_fail(graph,
                          "it is %s, which is longer than --kv-cache; if input '%s' does not grow, give "
                          "--set the size of its axis %d",
                          type_name(&room).text, pair->state->name, pair->open_axis);
    if (pair->open_axis >= 0 && pair->open_axis < room.rank)
        room.dims[pair->open_axis] = pair->state->type.dims[pair->open_axis];
    if (!type_can_store(&pair->state->type, &room))
        return graph_fail(graph, "it is %s, which does not fit the state %s of input '%s'%s",
                          type_name(&present->type).text, type_name(&pair->state->type).text,
                          pair->state->name,
                          pair->open_axis < 0 ? "; leave the length of the past out of --set" : "");
    if (pair->open_axis < 0)
        return present;
    if (present->op == OP_RESHAPE && is_put_into(present->inputs[0], pair->state))
        return present->inputs[0];
    struct node *values = build_uncounted(graph, present, -1, build_integer(graph, DTYPE_I64, 0));
    return build_put(
        graph, pair->state, values,
        compose_positions(graph, present->type.dims[pair->open_axis], pair->open_axis, room.rank),
        pair->open_axis);
}

/* A merged decoder gives an empty tensor for a past that stays as it is. */
static bool store_present(struct importer *importer, const struct scope *scope,
                          const struct cached_pair *pair, struct node **length)
{
    struct graph *graph = importer->graph;
    const struct binding *binding = scope_find(importer, scope, pair->present);
    struct node *present = binding ? binding->tensor : NULL;
    if (!present)
        return graph_fail(graph, "only tensors are supported as outputs");
    if (present == pair->past || !type_count(&present->type))
        return true;
    graph->layer = present->layer;
    struct node *next = next_value(graph, pair, present);
    if (!next)
        return false;
    graph_add_next(graph, pair->state, next);
    if (pair->open_axis < 0)
        return true;
    struct node *count = build_count(graph, present, pair->open_axis);
    *length = *length
                  ? build_required(
                        graph, *length, build_binary(graph, OP_EQUAL, *length, count),
                        "the presents differ in length; give --set the size of each past that does not grow")
                  : count;
    return *length;
}

bool store_presents(struct importer *importer, const struct scope *scope)
{
    const struct kv_cache *cache = &importer->cache;
    struct node *length = NULL;
    if (importer->options->kv_cache && !cache->pairs.count)
        return diag_error_at(
            importer->diag, (struct location){importer->file},
            "--kv-cache: the model has no input 'past...' with an output 'present...' of the same name");
    for (size_t i = 0; i < cache->pairs.count; i++)
        if (!store_present(importer, scope, &cache->pairs.items[i], &length))
            return import_failed(importer, "output", cache->pairs.items[i].present);
    if (length)
        graph_add_next(importer->graph, cache->length, length);
    return true;
}

const char *find_cache_switch(const Onnx__Graph *source, const struct model_options *options)
{
    const Onnx__Node *last = source->n_nodes ? source->nodes[source->n_nodes - 1] : NULL;
    if (!options->kv_cache || !last || strcmp(last->kind, "If") != 0 || last->n_inputs != 1)
        return NULL;
    for (size_t i = 0; i < options->n_settings; i++)
        if (!strcmp(options->settings[i].name, last->inputs[0]))
            return NULL;
    for (size_t i = 0; i < source->n_inputs; i++)
        if (!strcmp(source->inputs[i]->name, last->inputs[0]))
            return last->inputs[0];
    return NULL;
}

bool decodes(const struct model_options *options)
{
    return options->entry && !strcmp(options->entry, cache_entries[true]);
}
