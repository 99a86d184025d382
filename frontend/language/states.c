/* The builtins of states and their next values, and of training: freezing, gradients and random numbers.
 * Only the last next value that a state is given counts. */
#include "base/random.h"
#include "frontend/language/builtins.h"
#include "ir/lookups.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>

static const struct type counter = {DTYPE_I64};

static bool check_training(struct interpreter *in)
{
    return in->options->train || reject(in, "this is for training only; 'is_training()' tells when that is");
}

bool is_inference(const struct interpreter *in)
{
    return !in->options->train && !in->options->n_gradients;
}

static bool check_stateful(struct interpreter *in)
{
    return !in->options->n_gradients ||
           reject(in, "a model with --gradients has no state; make it an input and an output");
}

static bool has_gradients(const struct interpreter *in)
{
    return (in->options->train && !in->options->evaluate) || in->options->n_gradients;
}

struct node *internal_state(struct interpreter *in, const char *name, const struct type *type, double value)
{
    struct training *training = &in->training;
    struct node *node = map_get(&training->internal_by_name, name, strlen(name));
    if (node && (node->type.dtype != type->dtype || !type_same_shape(&node->type, type))) {
        fail(in, "the state '%s' is %s here, but %s elsewhere", name, type_name(type).text,
             type_name(&node->type).text);
        return NULL;
    }
    if (node)
        return node;
    union attributes attributes = {0};
    struct type kept = {dtype_is_float(type->dtype) ? DTYPE_F64 : type->dtype};
    struct tensor scalar = tensor_wrap(&kept, arena_allocate(&in->graph->arena, 1, sizeof(double)));
    tensor_fill(&scalar, value);
    attributes.constant.value = tensor_broadcast(&scalar, type);
    attributes.constant.role = ROLE_INTERNAL;
    node = graph_add(in->graph, OP_STATE, NULL, 0, &attributes, type);
    if (!built(in, node).kind)
        return NULL;
    node->name = arena_format(&in->graph->arena, "%s", name);
    LIST_PUSH(training->internal, node);
    *map_slot(&training->internal_by_name, name, strlen(name)) = node;
    return node;
}

static struct node *next_value(const struct interpreter *in, const struct node *state)
{
    return map_get(&in->training.next_values, &state->id, sizeof state->id);
}

void set_next_value(struct interpreter *in, const struct node *state, struct node *value)
{
    *map_slot(&in->training.next_values, &state->id, sizeof state->id) = value;
}

static struct value builtin_is_training(struct interpreter *in, const struct value *arguments)
{
    (void)arguments;
    return value_bool(has_gradients(in) && !in->context.inference);
}

static struct value builtin_has_gradients(struct interpreter *in, const struct value *arguments)
{
    (void)arguments;
    return value_bool(has_gradients(in));
}

/* (name, shape, value, dtype) */
static struct value builtin_state(struct interpreter *in, const struct value *arguments)
{
    struct type type;
    const char *name = check_stateful(in) ? qualify(in, arguments[0].string) : NULL;
    if (!name || !value_to_type(in, arguments[3], arguments[1], &type))
        return ABSENT;
    if (!type_count(&type))
        return fail(in, "the state '%s' would be empty: %s", name, type_name(&type).text);
    struct node *state = internal_state(in, name, &type, value_number(arguments[2]));
    if (state && is_inference(in))
        state->attributes.constant.role = ROLE_BUFFER;
    return built(in, state);
}

/* There is one state `lr`, which holds the first rate that is asked for. A later rate is that state times a
 * fixed ratio, so that one schedule drives every group of parameters. */
static struct value builtin_learning_rate(struct interpreter *in, const struct value *arguments)
{
    double rate = value_number(arguments[0]);
    if (!(rate >= 0 && rate <= FLT_MAX))
        return fail(in, "'lr' must be finite and at least 0, not %g", rate);
    struct node *state =
        check_training(in) ? internal_state(in, "lr", &(struct type){DTYPE_F32}, rate) : NULL;
    if (!state)
        return ABSENT;
    double first = tensor_float_at(&state->attributes.constant.value, 0);
    if (first == 0 && rate != 0)
        return fail(in, "a learning rate of %g cannot follow one of 0, to which it is relative", rate);
    return built(in, rate == first ? state : build_with_scalar(in->graph, OP_MUL, state, rate / first));
}

static bool covers(const struct freezing *freezing, const struct weight *weight)
{
    return weight->owner->node && weight_name_matches(weight->name, freezing->pattern) &&
           (freezing->statistics || weight->owner->node->attributes.constant.role == ROLE_PARAMETER);
}

static bool is_frozen(const struct interpreter *in, const struct node *state)
{
    const struct weight *weight = map_get(&in->weights->by_name, state->name, strlen(state->name));
    for (size_t i = 0; weight && i < in->training.freezings.count; i++)
        if (covers(&in->training.freezings.items[i], weight))
            return true;
    return weight && weight->owner->frozen;
}

void adopt_next_values(struct interpreter *in)
{
    for (size_t i = 0; i < in->weights->all.count; i++) {
        const struct weight *weight = in->weights->all.items[i];
        if (weight->next && !is_frozen(in, weight->node))
            set_next_value(in, weight->node, weight->next);
    }
}

static struct value builtin_is_frozen(struct interpreter *in, const struct value *arguments)
{
    return value_bool(arguments[0].node->op == OP_CONSTANT || is_frozen(in, arguments[0].node));
}

/* (layers, statistics) */
static struct value builtin_freeze(struct interpreter *in, const struct value *arguments)
{
    for (int i = 0; i < arguments[0].count; i++) {
        struct value layer = list_item(arguments[0], i);
        if (layer.kind != VALUE_STRING)
            return fail(in, "a layer is named by a string, not %s", value_describe(in, layer));
        const char *pattern = qualify(in, layer.string);
        if (!pattern || !spend_steps(in, 1000))
            return ABSENT;
        LIST_PUSH(in->training.freezings, (struct freezing){pattern, arguments[1].integer, in->location});
    }
    return NONE;
}

static bool apply_freezing(struct interpreter *in, const struct freezing *freezing)
{
    const char *source = freezing->location.file ? "freeze" : "--freeze";
    if (!weights_check_pattern(in->weights, freezing->pattern, source, freezing->location, in->diag))
        return false;
    for (size_t i = 0; i < in->weights->all.count; i++) {
        struct weight *weight = in->weights->all.items[i];
        if (!covers(freezing, weight))
            continue;
        if (next_value(in, weight->owner->node))
            return diag_error_at(in->diag, freezing->location,
                                 "%s: '%s' is already being updated; put this before its layer, or pass "
                                 "statistics = false",
                                 source, weight->name);
        weight->owner->frozen = true;
    }
    return true;
}

bool apply_freezings(struct interpreter *in)
{
    for (size_t i = 0; i < in->training.freezings.count; i++)
        if (!apply_freezing(in, &in->training.freezings.items[i]))
            return false;
    return true;
}

static bool check_state(struct interpreter *in, const struct node *node)
{
    if (!check_stateful(in))
        return false;
    if (node->op == OP_CONSTANT && node->name)
        return reject(
            in, "'%s' is fixed in inference; declare it with state(...) or buffer(..., writable = true)",
            node->name);
    return node->op == OP_STATE ||
           reject(in, "expected a weight, a buffer or a state, not %s", type_name(&node->type).text);
}

static struct value builtin_state_name(struct interpreter *in, const struct value *arguments)
{
    return check_state(in, arguments[0].node) ? value_string(arguments[0].node->name) : ABSENT;
}

static struct value builtin_is_inference(struct interpreter *in, const struct value *arguments)
{
    (void)arguments;
    return value_bool(is_inference(in));
}

static struct value builtin_is_updated_in_place(struct interpreter *in, const struct value *arguments)
{
    return value_bool(is_inference(in) && node_under_puts(arguments[0].node)->op == OP_STATE);
}

/* (table, values, indices, dim) */
static struct value builtin_put(struct interpreter *in, const struct value *arguments)
{
    return built(in, build_put(in->graph, arguments[0].node, arguments[1].node, arguments[2].node,
                               arguments[3].integer));
}

static struct value builtin_latest(struct interpreter *in, const struct value *arguments)
{
    struct node *next = next_value(in, arguments[0].node);
    return next ? built(in, next) : arguments[0];
}

static struct value builtin_update(struct interpreter *in, const struct value *arguments)
{
    struct node *state = arguments[0].node, *value = arguments[1].node;
    if (!check_state(in, state))
        return ABSENT;
    if (!type_can_store(&state->type, &value->type))
        return fail(in, "'%s' is %s, and cannot become %s", state->name, type_name(&state->type).text,
                    type_name(&value->type).text);
    if (value->counts)
        return fail(in,
                    "'%s' has a fixed shape, and cannot become a tensor whose size varies; use update_slice "
                    "or uncounted",
                    state->name);
    if (in->options->train && is_frozen(in, state))
        return NONE;
    if (in->training.may_update) {
        struct node *otherwise = next_value(in, state);
        value = build_where(in->graph, in->training.may_update, value, otherwise ? otherwise : state);
    }
    set_next_value(in, state, value);
    return built(in, value).kind ? NONE : ABSENT;
}

static struct value builtin_update_only_if(struct interpreter *in, const struct value *arguments)
{
    struct node *condition = arguments[0].node, *earlier = in->training.may_update;
    if (!check_training(in))
        return ABSENT;
    if (condition->type.dtype != DTYPE_BOOL || condition->type.rank)
        return fail(in, "expected a scalar bool, not %s", type_name(&condition->type).text);
    in->training.may_update = earlier ? build_binary(in->graph, OP_AND, earlier, condition) : condition;
    return built(in, in->training.may_update).kind ? NONE : ABSENT;
}

/* By id, the nodes that the objective's gradient reaches. The caller frees. */
static bool *find_reached(const struct graph *graph, const struct node *objective)
{
    bool *reached = allocate(graph->nodes.count, sizeof *reached);
    reached[objective->id] = true;
    for (int id = objective->id; id >= 0; id--) {
        const struct node *node = graph->nodes.items[id];
        reached[id] &= node_passes_gradients(node);
        for (int i = 0; reached[id] && i < node->n_inputs; i++)
            reached[node->inputs[i]->id] = true;
    }
    return reached;
}

/* As in PyTorch, a parameter that gets no gradient is not decayed either. */
static struct value builtin_gradients(struct interpreter *in, const struct value *arguments)
{
    if (!check_training(in))
        return ABSENT;
    bool *reached = find_reached(in->graph, arguments[0].node);
    struct value list = EMPTY_LIST;
    for (size_t i = 0; list.kind && i < in->weights->all.count; i++) {
        const struct weight *weight = in->weights->all.items[i];
        struct node *operands[] = {arguments[0].node, weight->node}, *node = weight->node;
        if (!node || node->attributes.constant.role != ROLE_PARAMETER || weight->frozen || !reached[node->id])
            continue;
        if (dtype_is_half(node->type.dtype)) {
            list = fail(in,
                        "'%s' is %s, in which small updates are lost; make it f32 and let --precision narrow "
                        "the step, or freeze it",
                        node->name, dtype_name(node->type.dtype));
            break;
        }
        struct value entry =
            list_append(in, list_append(in, EMPTY_LIST, value_string(node->name)), built(in, node));
        entry = list_append(in, entry, built(in, graph_add(in->graph, OP_GRADIENT, operands, 2, NULL, NULL)));
        list = list_append(in, list, entry);
    }
    free(reached);
    if (list.kind && !list.count)
        return fail(in, "there is nothing to train: the loss depends on no parameter that is not frozen");
    return list;
}

/* The key is step + seed * a large odd number. With step + seed, seed 1 would draw in each step what seed 0
 * draws in the next. A forward pass has no steps to count, so its caller gives the key. */
static struct node *build_random_key(struct interpreter *in)
{
    if (in->options->n_gradients)
        return build_input(in->graph, "random.key", &counter);
    struct node *step = internal_state(in, "step", &counter, 0),
                *seed = internal_state(in, "seed", &counter, 0);
    if (!seed)
        return NULL;
    memcpy(seed->attributes.constant.value.data, &in->options->seed, sizeof in->options->seed);
    struct node *spacing = build_integer(in->graph, DTYPE_I64, INT64_C(0x2545F4914F6CDD1D));
    return build_binary(in->graph, OP_ADD, step, build_binary(in->graph, OP_MUL, seed, spacing));
}

/* (shape, salt). Each call has a stream of its own, which a salt other than 0 moves elsewhere. */
static struct value builtin_rand(struct interpreter *in, const struct value *arguments)
{
    struct training *training = &in->training;
    struct type type;
    if (!value_to_type(in, value_string("f32"), arguments[0], &type))
        return ABSENT;
    if (!training->random_key)
        training->random_key = build_random_key(in);
    int64_t offset =
        arguments[1].integer ? (int64_t)(random_bits((uint64_t)arguments[1].integer, 0) >> 34) : 0;
    return built(in,
                 build_random(in->graph, training->random_key, offset + training->n_random_streams++, &type));
}

static struct value builtin_detach(struct interpreter *in, const struct value *arguments)
{
    struct node *x = arguments[0].node;
    return built(in, has_gradients(in) && dtype_is_float(x->type.dtype) ? build_unary(in->graph, OP_DETACH, x)
                                                                        : x);
}

static void list_state(struct interpreter *in, const char *name, struct node *node)
{
    LIST_PUSH(in->graph->states,
              (struct graph_state){name, node, (enum constant_role)node->attributes.constant.role});
}

bool count_steps(struct interpreter *in)
{
    begin_layer(in, "step");
    struct node *step = internal_state(in, "step", &counter, 0);
    struct node *next = build_with_scalar(in->graph, OP_ADD, step, 1);
    if (next)
        set_next_value(in, step, next);
    return built(in, next).kind;
}

bool count_runs(struct interpreter *in)
{
    return (!in->training.random_key || in->options->n_gradients || count_steps(in)) && list_states(in);
}

bool list_states(struct interpreter *in)
{
    for (size_t i = 0; i < in->weights->all.count; i++)
        if (in->weights->all.items[i]->owner->node->op == OP_STATE)
            list_state(in, in->weights->all.items[i]->name, in->weights->all.items[i]->owner->node);
    for (size_t i = 0; i < in->training.internal.count; i++) {
        struct node *node = in->training.internal.items[i];
        const struct weight *namesake = map_get(&in->weights->by_name, node->name, strlen(node->name));
        if (namesake && namesake->owner->node->op == OP_STATE)
            return diag_error_at(in->diag, namesake->location,
                                 "a weight cannot be named '%s', since %s keeps a state of that name",
                                 node->name, in->options->train ? "training" : "the model");
        list_state(in, node->name, node);
    }
    FOR_NODES (node, in->graph)
        if (node->op == OP_STATE && next_value(in, node) && !in->options->evaluate)
            graph_add_next(in->graph, node, next_value(in, node));
    return true;
}

void training_release(struct training *training)
{
    free(training->freezings.items);
    free(training->internal.items);
    map_release(&training->internal_by_name);
    map_release(&training->next_values);
}

const struct builtin state_builtins[] = {
    {"_gradients", builtin_gradients},
    {"_has_gradients", builtin_has_gradients},
    {"_is_frozen", builtin_is_frozen},
    {"_is_inference", builtin_is_inference},
    {"_is_updated_in_place", builtin_is_updated_in_place},
    {"_put", builtin_put},
    {"_rand", builtin_rand},
    {"_state_name", builtin_state_name},
    {"_update", builtin_update},
    {"detach", builtin_detach},
    {"freeze", builtin_freeze},
    {"is_training", builtin_is_training},
    {"latest", builtin_latest},
    {"learning_rate", builtin_learning_rate},
    {"state", builtin_state},
    {"update_only_if", builtin_update_only_if},
    {0},
};
