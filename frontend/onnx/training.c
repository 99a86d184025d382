#include "frontend/onnx/training.h"

#include "frontend/onnx/exporter.h"
#include "frontend/onnx/onnx.h"

#include <string.h>

enum { MOST_LISTED = 24 };

enum doubt { DOUBT_NONE, DOUBT_KIND, DOUBT_MERGED, DOUBT_SPLIT, DOUBT_FOLDED, DOUBT_STATISTIC, DOUBT_COUNT };

static const char *const doubts[DOUBT_COUNT] = {
    [DOUBT_KIND] = "may be parameters, or else buffers or literals",
    [DOUBT_MERGED] = "may each stand for several equal parameters that the exporter merged",
    [DOUBT_SPLIT] = "are transposed copies of other weights, and would no longer be tied to them",
    [DOUBT_FOLDED] = "may have a batch norm folded in, without which a network may not learn",
    [DOUBT_STATISTIC] =
        "belong to batch norms exported for inference, which use the batch's statistics if trainable",
};

struct evidence {
    enum doubt doubt;
    bool use_decides;   /* it is a parameter if a layer reads it in a weight's place */
    bool may_be_merged; /* if several nodes read it */
    bool may_be_folded; /* if a convolution reads it */
    bool is_statistic;
    const Onnx__Node *last_reader; /* that has it in a weight's place */
};

static bool is_named(const char *name, const char *const *patterns, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (weight_name_matches(name, patterns[i]))
            return true;
    return false;
}

bool trains_all_initialisers(const struct model_options *options)
{
    return options->n_trainable == 1 && !strcmp(options->trainable[0], ONNX_ALL_INITIALISERS);
}

static bool is_frozen(const struct importer *importer, const struct node *state)
{
    return is_named(state->name, importer->options->frozen, importer->options->n_frozen);
}

static bool is_trainable(const struct importer *importer, const struct node *state)
{
    return is_named(state->name, importer->options->trainable, importer->options->n_trainable);
}

/* A mask may hold infinities, which no optimizer can step. */
static bool could_be_trained(const struct node *node)
{
    if (!dtype_is_float(node->type.dtype) || !type_count(&node->type))
        return false;
    struct tensor_range range = tensor_range(&node->attributes.constant.value);
    return !range.has_infinity && !range.has_nan;
}

struct map find_needed_values(struct importer *importer, const Onnx__Graph *source, int64_t opset)
{
    struct map needed = {0};
    for (size_t at = source->n_nodes; at-- > 0;) {
        Onnx__Node *node = source->nodes[at];
        const struct onnx_operator *row = find_operator(importer, node, opset);
        bool is_needed = false;
        for (size_t i = 0; i < node->n_outputs; i++)
            is_needed |= *node->outputs[i] && map_get(&needed, node->outputs[i], strlen(node->outputs[i]));
        size_t n_read = !strcmp(node->kind, "Shape") || !strcmp(node->kind, "Size") ? 0
                        : !strcmp(node->kind, "CastLike")                           ? 1
                                                                                    : node->n_inputs;
        for (size_t i = 0; i < MIN(n_read, node->n_inputs); i++)
            if (is_needed || (row && row->known & INPUT(i)))
                *map_slot(&needed, node->inputs[i], strlen(node->inputs[i])) = node;
    }
    return needed;
}

static const char *last_part(const char *name)
{
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

/* GPT-2 calls its mask `bias`, too. */
static bool has_parameter_name(const struct node *node)
{
    return !strcmp(last_part(node->name), "weight") ||
           (!strcmp(last_part(node->name), "bias") && node->type.rank == 1);
}

static bool is_transposed_copy(const struct graph *graph, const struct node *copy)
{
    const int64_t *dims = copy->type.dims;
    FOR_NODES (other, graph) {
        bool same = other != copy && copy->type.rank == 2 && other->type.rank == 2 &&
                    other->type.dims[0] == dims[1] && other->type.dims[1] == dims[0] &&
                    !is_made_up(other->name);
        for (int64_t i = 0; same && i < type_count(&copy->type); i += 1 + type_count(&copy->type) / 64)
            same = tensor_float_at(&copy->attributes.constant.value, i) ==
                   tensor_float_at(&other->attributes.constant.value, i % dims[1] * dims[0] + i / dims[1]);
        if (same)
            return true;
    }
    return false;
}

/* Where the tensors have PyTorch's names, a buffer may well be in a weight's place, as a fixed filter is. */
static struct evidence first_evidence(const struct graph *graph, const struct node *node,
                                      const struct signature *signature, bool has_pytorch_names)
{
    const char *name = node->name, *part = last_part(name);
    bool is_plain = listed_as(signature, name) != TENSOR_UNLISTED || has_parameter_name(node);
    struct tensor_range range = tensor_range(&node->attributes.constant.value);
    return (struct evidence){.doubt = is_plain                                              ? DOUBT_NONE
                                      : is_made_up(name) && is_transposed_copy(graph, node) ? DOUBT_SPLIT
                                                                                            : DOUBT_KIND,
                             .use_decides = !has_pytorch_names || is_made_up(name) ||
                                            strstr(part, "weight") || strstr(part, "bias"),
                             .may_be_merged = signature->lacks_parameter &&
                                              (node->type.rank < 2 || range.smallest == range.largest),
                             .may_be_folded = signature->lacks_statistic ||
                                              !strncmp(name, "onnx::Conv", strlen("onnx::Conv"))};
}

void declare_states(struct importer *importer, const struct scope *scope, const Onnx__Graph *source)
{
    struct graph *graph = importer->graph;
    struct signature signature = read_signature(source, scope);
    struct map needed = find_needed_values(importer, source, scope->opset);
    bool has_pytorch_names = signature.kinds.count;
    FOR_NODES (node, graph)
        has_pytorch_names |= has_parameter_name(node);
    importer->evidence = arena_allocate(&importer->scratch, graph->nodes.count, sizeof *importer->evidence);
    FOR_NODES (node, graph) {
        bool takes_all = trains_all_initialisers(importer->options);
        enum module_tensor listed = takes_all ? TENSOR_UNLISTED : listed_as(&signature, node->name);
        bool is_literal =
            listed == TENSOR_UNLISTED && !node->type.rank && (takes_all || is_made_up(node->name));
        if (listed == TENSOR_CONSTANT || is_literal || map_get(&needed, node->name, strlen(node->name)) ||
            !could_be_trained(node))
            continue;
        importer->evidence[node->id] = first_evidence(graph, node, &signature, has_pytorch_names);
        node->op = OP_STATE;
        node->attributes.constant.role = listed == TENSOR_BUFFER ? ROLE_BUFFER : ROLE_PARAMETER;
        struct weight *weight = weights_entry(importer->states, node->name);
        weight->node = node;
        weight->declared = true;
        weight->location = node->layer->location;
    }
    map_release(&needed);
    map_release(&signature.kinds);
}

/* NULL unless the input is a state. */
static struct weight *state_at(const struct call *call, int index)
{
    const struct node *node = call_input(call, index);
    return node && node->op == OP_STATE ? weights_entry(call->importer->states, node->name) : NULL;
}

/* The state that a node is, but for its shape or width. */
static const struct node *state_under(const struct node *node)
{
    while (node && (node->op == OP_CAST || node_class(node) == CLASS_VIEW))
        node = node->inputs[0];
    return node && node->op == OP_STATE ? node : NULL;
}

/* An addition has a bias where the other operand is a layer's result, and so does not name its place. */
static bool is_weight_place(const struct call *call, const struct onnx_operator *row, int index)
{
    if (strcmp(row->name, "Add") != 0)
        return row->weights & INPUT(index);
    const struct node *bias = call_input(call, index), *other = node_under_views(call_input(call, !index));
    bool is_vector = false;
    for (int axis = 0; axis < bias->type.rank; axis++)
        is_vector |= bias->type.dims[axis] == type_count(&bias->type);
    return is_vector && node_class(other) == CLASS_CONTRACTION;
}

static void weigh_use(const struct call *call, const struct onnx_operator *row, int index)
{
    const struct node *state = state_under(call_input(call, index));
    if (!state || state->attributes.constant.role != ROLE_PARAMETER || !is_weight_place(call, row, index))
        return;
    struct evidence *evidence = &call->importer->evidence[state->id];
    if (evidence->doubt == DOUBT_KIND && evidence->use_decides)
        evidence->doubt = DOUBT_NONE;
    if (evidence->may_be_folded && !strncmp(row->name, "Conv", strlen("Conv")))
        evidence->doubt = DOUBT_FOLDED;
    if (evidence->may_be_merged && evidence->last_reader && evidence->last_reader != call->source)
        evidence->doubt = DOUBT_MERGED;
    evidence->last_reader = call->source;
}

bool assign_roles(struct call *call, const struct onnx_operator *row)
{
    if (!call->importer->options->train ||
        !strcmp(row->name, "Identity")) /* only another name for its input */
        return true;
    for (int i = 0; i < call->n_inputs; i++) {
        weigh_use(call, row, i);
        struct weight *state = state_at(call, i);
        if (!state)
            continue;
        struct evidence *evidence = &call->importer->evidence[state->node->id];
        if (row->statistics & INPUT(i)) {
            state->node->attributes.constant.role = ROLE_BUFFER;
            evidence->doubt = evidence->doubt == DOUBT_STATISTIC ? DOUBT_STATISTIC : DOUBT_NONE;
            evidence->is_statistic = true;
        } else {
            state->operand = true;
        }
        if (evidence->is_statistic && state->operand)
            return graph_fail(call->graph,
                              "'%s' is both a running statistic and a weight, so it cannot be trained; the "
                              "exporter may have merged equal tensors, which it does not do in training mode",
                              state->name);
    }
    return true;
}

/* By id. The loss is taken of the first output. */
static bool *find_read(struct importer *importer)
{
    const struct graph *graph = importer->graph;
    bool *read = arena_allocate(&importer->scratch, graph->nodes.count, sizeof *read);
    read[graph->outputs.items[0].node->id] = true;
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        for (int i = 0; read[id] && node_passes_gradients(node) && i < node->n_inputs; i++)
            read[node->inputs[i]->id] = true;
    }
    return read;
}

static void list_doubt(const struct importer *importer, const bool *read, enum doubt doubt, struct text *list)
{
    size_t count = 0;
    FOR_NODES (node, importer->graph)
        if (node->op == OP_STATE && node->attributes.constant.role != ROLE_INTERNAL && read[node->id] &&
            importer->evidence[node->id].doubt == doubt && !is_frozen(importer, node) &&
            !is_trainable(importer, node) && ++count <= MOST_LISTED)
            text_format(list, "%s%s", count > 1 ? ", " : "\n  ", node->layer->name);
    if (count > MOST_LISTED)
        text_format(list, " and %zu more", count - MOST_LISTED);
    if (count)
        text_format(list, "\n    %s", doubts[doubt]);
}

static bool check_patterns(const struct importer *importer, const char *flag, const char *const *patterns,
                           size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!weights_check_pattern(importer->states, patterns[i], flag, (struct location){0}, importer->diag))
            return false;
    return true;
}

bool check_doubts(struct importer *importer)
{
    const struct model_options *options = importer->options;
    if (!options->loss || !options->optimizer) /* that error comes first */
        return true;
    if (!check_patterns(importer, "--freeze", options->frozen, options->n_frozen) ||
        !check_patterns(importer, "--trainable", options->trainable, options->n_trainable))
        return false;
    struct text list = {0};
    const bool *read = find_read(importer);
    for (enum doubt doubt = DOUBT_KIND; doubt < DOUBT_COUNT; doubt++)
        list_doubt(importer, read, doubt, &list);
    if (list.length)
        diag_error_at(
            importer->diag, (struct location){importer->file},
            "the file does not say whether to train these tensors:%s\nName each with --trainable or "
            "--freeze, in which * is any text, as in --trainable '*.running_mean'. An export with "
            "optimize=False (TorchScript: do_constant_folding=False and training=TrainingMode.TRAINING) "
            "leaves less in doubt",
            text_string(&list));
    text_release(&list);
    return !diag_failed(importer->diag);
}

bool uses_batch_statistics(struct call *call, int index, bool exported)
{
    const struct weight *state = state_at(call, index);
    if (!state || trains_all_initialisers(call->importer->options))
        return exported;
    if (call->importer->options->evaluate)
        return false;
    if (!exported)
        call->importer->evidence[state->node->id].doubt = DOUBT_STATISTIC;
    return !is_frozen(call->importer, state->node) && (exported || is_trainable(call->importer, state->node));
}

struct node *latest_statistic(const struct call *call, int index)
{
    const struct weight *state = state_at(call, index);
    return state && state->next ? state->next : call_input(call, index);
}

void move_statistic(struct call *call, int index, struct node *next)
{
    struct weight *state = state_at(call, index);
    struct node *taken = call->graph->taken;
    if (state)
        state->next = taken ? build_where(call->graph, taken, next, latest_statistic(call, index)) : next;
}
