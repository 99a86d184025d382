/* Decision trees. All trees of all rows take one step down in each round, by look-ups in tables of the nodes.
 * A leaf leads to itself, so there are as many rounds as the deepest tree has levels. */
#include "frontend/onnx/operators/compose.h"
#include "ir/extents/shapes.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_LEVELS = 1024 };
/* How a feature compares with a node's threshold. */
enum outcome { BELOW, EQUAL, ABOVE, MISSING, N_OUTCOMES };
/* In TreeEnsemble's order. */
enum mode { MODE_LEQ, MODE_LT, MODE_GTE, MODE_GT, MODE_EQ, MODE_NEQ, MODE_MEMBER, MODE_LEAF };

struct branch {
    int64_t feature;
    double threshold;
    int64_t next[N_OUTCOMES];
};

struct forest {
    struct call *call;
    LIST(struct branch) nodes;
    LIST(int64_t) roots;
    int64_t n_targets;
    double neutral, *values; /* by node, and then by target */
    struct forest_result result;
};

/* A list of numbers, which may also be written as a tensor. Where it is absent, it is empty. */
static struct tensor read_numbers(struct call *call, const char *prefix, const char *name)
{
    struct arena *scratch = &call->importer->scratch;
    const Onnx__Attribute *given = call_any_attribute(call, arena_format(scratch, "%s%s", prefix, name));
    const Onnx__Attribute *wide =
        call_any_attribute(call, arena_format(scratch, "%s%s_as_tensor", prefix, name));
    given = wide ? wide : given;
    struct node *constant =
        given && given->tensor ? read_tensor(&call->importer->reader, given->tensor) : NULL;
    if (constant)
        return constant->attributes.constant.value;
    if (given && given->n_reals)
        return tensor_wrap(&(struct type){DTYPE_F32, 1, {(int64_t)given->n_reals}}, given->reals);
    return tensor_wrap(&(struct type){DTYPE_I64, 1, {given ? (int64_t)given->n_integers : 0}},
                       given ? given->integers : NULL);
}

/* With `count` values. An optional one that is absent holds zeros. */
static const double *read_column(struct call *call, const char *prefix, const char *name, int64_t count,
                                 bool optional)
{
    struct tensor values = read_numbers(call, prefix, name);
    double *column = call_scratch(call, count, sizeof *column);
    if (type_count(&values.type) == count && count) {
        struct type type = values.type;
        type.dtype = DTYPE_F64;
        struct tensor wide = tensor_wrap(&type, column);
        tensor_copy(&wide, &values);
    } else if (type_count(&values.type) != (optional ? 0 : count)) {
        graph_fail(call->graph, "'%s%s' must hold %" PRId64 " values", prefix, name, count);
    }
    return column;
}

static int64_t length_of(struct call *call, const char *prefix, const char *name)
{
    struct tensor values = read_numbers(call, prefix, name);
    return type_count(&values.type);
}

/* 0 after a failure. */
static int64_t checked_index(struct call *call, double index, int64_t size, const char *what)
{
    if (index >= 0 && index < (double)size)
        return (int64_t)index;
    graph_fail(call->graph, "there is no %s %.0f", what, index);
    return 0;
}

static struct branch branch_of(enum mode mode, int64_t feature, double threshold, int64_t yes, int64_t no,
                               bool missing_is_yes)
{
    static const bool holds[][N_OUTCOMES] = {[MODE_LEQ] = {[BELOW] = true, [EQUAL] = true},
                                             [MODE_LT] = {[BELOW] = true},
                                             [MODE_GTE] = {[ABOVE] = true, [EQUAL] = true},
                                             [MODE_GT] = {[ABOVE] = true},
                                             [MODE_EQ] = {[EQUAL] = true},
                                             [MODE_NEQ] = {true, false, true, true}};
    struct branch branch = {feature, threshold};
    for (int i = 0; i < N_OUTCOMES; i++)
        branch.next[i] = holds[mode][i] || (i == MISSING && missing_is_yes) ? yes : no;
    return branch;
}

static struct branch leaf_at(int64_t index)
{
    return (struct branch){.next = {index, index, index, index}};
}

static bool allocate_values(struct forest *forest)
{
    int64_t count = (int64_t)forest->nodes.count;
    if (forest->n_targets < 1 || !count || forest->n_targets > MAX_ELEMENTS / count) {
        graph_fail(forest->call->graph, "it cannot have %" PRId64 " nodes and %" PRId64 " targets", count,
                   forest->n_targets);
        return false;
    }
    forest->values = call_scratch(forest->call, count * forest->n_targets, sizeof *forest->values);
    for (int64_t i = 0; i < count * forest->n_targets; i++)
        forest->values[i] = forest->neutral;
    return !call_failed(forest->call);
}

static void add_value(struct forest *forest, int64_t leaf, double target, double weight, bool is_first)
{
    int64_t column = checked_index(forest->call, target, forest->n_targets, "target");
    double *value = &forest->values[leaf * forest->n_targets + column];
    *value = *value == forest->neutral ? weight : *value + weight;
    forest->result.only_target = is_first || forest->result.only_target == column ? column : -1;
    forest->result.has_negative |= weight < 0;
}

static enum mode mode_named(struct call *call, const char *name)
{
    static const char *const names[] = {"BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE",
                                        "BRANCH_GT",  "BRANCH_EQ", "BRANCH_NEQ"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (!strcmp(name, names[i]))
            return (enum mode)i;
    if (strcmp(name, "LEAF") != 0)
        graph_fail(call->graph, "the mode \"%s\" is not supported", name);
    return MODE_LEAF;
}

/* The map holds each node's entry in the column `ids`. */
static int64_t find_node(struct call *call, const struct map *places, const double *ids, double tree,
                         double id)
{
    const double key[] = {tree, id}, *found = map_get(places, key, sizeof key);
    if (!found)
        graph_fail(call->graph, "tree %.0f has no node %.0f", tree, id);
    return found ? found - ids : 0;
}

static void read_numbered_leaves(struct forest *forest, const char *prefix, const struct map *places,
                                 const double *node_ids)
{
    struct call *call = forest->call;
    int64_t count = length_of(call, prefix, "ids");
    const double *targets = read_column(call, prefix, "ids", count, false),
                 *trees = read_column(call, prefix, "treeids", count, false),
                 *ids = read_column(call, prefix, "nodeids", count, false),
                 *weights = read_column(call, prefix, "weights", count, false);
    for (int64_t i = 0; i < count && !call_failed(call); i++)
        add_value(forest, find_node(call, places, node_ids, trees[i], ids[i]), targets[i], weights[i], !i);
}

/* The classifier's and the regressor's form: nodes and leaves are numbered within their trees, root first. */
static void read_numbered(struct forest *forest, const char *prefix, int64_t n_features)
{
    struct call *call = forest->call;
    const Onnx__Attribute *modes = call_required(call, "nodes_modes", FORM_TEXTS);
    int64_t count = modes ? (int64_t)modes->n_texts : 0;
    const double *trees = read_column(call, "nodes_", "treeids", count, false),
                 *ids = read_column(call, "nodes_", "nodeids", count, false),
                 *features = read_column(call, "nodes_", "featureids", count, false),
                 *thresholds = read_column(call, "nodes_", "values", count, false),
                 *yes = read_column(call, "nodes_", "truenodeids", count, false),
                 *no = read_column(call, "nodes_", "falsenodeids", count, false),
                 *missing = read_column(call, "nodes_", "missing_value_tracks_true", count, true);
    struct map places = {0}, seen_trees = {0};
    for (int64_t i = 0; i < count; i++) {
        *map_slot(&places, (double[]){trees[i], ids[i]}, 2 * sizeof(double)) = (void *)&ids[i];
        void **seen = map_slot(&seen_trees, &trees[i], sizeof(double));
        if (!*seen)
            LIST_PUSH(forest->roots, i);
        *seen = forest;
    }
    for (int64_t i = 0; i < count && !call_failed(call); i++) {
        enum mode mode = mode_named(call, modes->texts[i]);
        LIST_PUSH(forest->nodes,
                  mode == MODE_LEAF
                      ? leaf_at(i)
                      : branch_of(mode, checked_index(call, features[i], n_features, "feature"),
                                  thresholds[i], find_node(call, &places, ids, trees[i], yes[i]),
                                  find_node(call, &places, ids, trees[i], no[i]), missing[i] != 0));
    }
    if (allocate_values(forest))
        read_numbered_leaves(forest, prefix, &places, ids);
    map_release(&places);
    map_release(&seen_trees);
}

/* Makes the test for equality at `index` one for any of the members from `*next` to the NaN that ends them.
 */
static void test_members(struct forest *forest, int64_t index, const struct tensor *members, int64_t *next)
{
    struct branch test = forest->nodes.items[index];
    int64_t first = test.next[BELOW];
    for (; *next < type_count(&members->type) && !isnan(tensor_float_at(members, *next)); ++*next) {
        struct branch member = test;
        member.threshold = tensor_float_at(members, *next);
        member.next[BELOW] = member.next[ABOVE] = first;
        first = (int64_t)forest->nodes.count;
        LIST_PUSH(forest->nodes, member);
    }
    ++*next;
    forest->nodes.items[index] = forest->nodes.items[first];
}

/* Of the nodes, which the leaves follow. */
static const int64_t *read_children(struct call *call, const char *side, int64_t count, int64_t n_leaves)
{
    const double *ids = read_column(call, side, "nodeids", count, false),
                 *is_leaf = read_column(call, side, "leafs", count, false);
    int64_t *children = call_scratch(call, count, sizeof *children);
    for (int64_t i = 0; i < count; i++)
        children[i] = is_leaf[i] != 0 ? count + checked_index(call, ids[i], n_leaves, "leaf")
                                      : checked_index(call, ids[i], count, "node");
    return children;
}

/* TreeEnsemble's form: nodes and leaves are in lists of their own. */
static void read_listed(struct forest *forest, int64_t n_features)
{
    struct call *call = forest->call;
    int64_t count = length_of(call, "nodes_", "modes"), n_leaves = length_of(call, "leaf_", "weights"),
            n_trees = length_of(call, "tree_", "roots"), next_member = 0;
    const double *modes = read_column(call, "nodes_", "modes", count, false),
                 *features = read_column(call, "nodes_", "featureids", count, false),
                 *thresholds = read_column(call, "nodes_", "splits", count, false),
                 *missing = read_column(call, "nodes_", "missing_value_tracks_true", count, true),
                 *targets = read_column(call, "leaf_", "targetids", n_leaves, false),
                 *weights = read_column(call, "leaf_", "weights", n_leaves, false),
                 *roots = read_column(call, "tree_", "roots", n_trees, false);
    const int64_t *yes = read_children(call, "nodes_true", count, n_leaves),
                  *no = read_children(call, "nodes_false", count, n_leaves);
    struct tensor members = read_numbers(call, "membership_", "values");
    for (int64_t i = 0; i < count; i++) {
        enum mode mode = (enum mode)checked_index(call, modes[i], MODE_LEAF, "mode");
        LIST_PUSH(forest->nodes, branch_of(mode == MODE_MEMBER ? MODE_EQ : mode,
                                           checked_index(call, features[i], n_features, "feature"),
                                           thresholds[i], yes[i], no[i], missing[i] != 0));
    }
    for (int64_t i = 0; i < n_leaves; i++)
        LIST_PUSH(forest->nodes, leaf_at(count + i));
    for (int64_t i = 0; i < count && !call_failed(call); i++)
        if (modes[i] == MODE_MEMBER)
            test_members(forest, i, &members, &next_member);
    for (int64_t i = 0; i < n_trees; i++)
        LIST_PUSH(forest->roots, checked_index(call, roots[i], count, "node"));
    for (int64_t i = 0, ready = allocate_values(forest); ready && i < n_leaves; i++)
        add_value(forest, count + i, targets[i], weights[i], !i);
}

/* The steps from a node to its furthest leaf, which `heights` keeps plus 1. Past MOST_LEVELS in a cycle. */
static int height_of(const struct forest *forest, int64_t index, int level, int *heights)
{
    if (heights[index] || level > MOST_LEVELS)
        return heights[index] ? heights[index] - 1 : MOST_LEVELS + 1;
    int height = 0;
    for (int i = 0; i < N_OUTCOMES && height <= MOST_LEVELS; i++) {
        int64_t next = forest->nodes.items[index].next[i];
        int below = next == index ? 0 : 1 + height_of(forest, next, level + 1, heights);
        height = MAX(height, below);
    }
    heights[index] = height + 1;
    return height;
}

static int count_levels(const struct forest *forest)
{
    int *heights = call_scratch(forest->call, (int64_t)forest->nodes.count, sizeof *heights), levels = 0;
    for (size_t i = 0; i < forest->roots.count && levels <= MOST_LEVELS; i++) {
        int height = height_of(forest, forest->roots.items[i], 0, heights);
        levels = MAX(levels, height);
    }
    if (levels > MOST_LEVELS)
        graph_fail(forest->call->graph, "a tree has a cycle, or more than %d levels", MOST_LEVELS);
    return levels;
}

/* A packed copy in another type. `stride` is in elements of the source, which have 8 bytes. */
static struct node *table_of(struct graph *graph, struct type type, enum dtype from, const void *first,
                             int64_t stride)
{
    struct tensor table = tensor_wrap(&type, arena_allocate(&graph->arena, 1, type_bytes(&type)));
    type.dtype = from;
    struct tensor source = tensor_wrap(&type, (void *)first);
    source.strides[0] = stride;
    tensor_copy(&table, &source);
    return build_constant(graph, &table);
}

static struct node *outcome_of(struct graph *graph, struct node *value, struct node *threshold)
{
    struct node *outcome = build_integer(graph, DTYPE_I32, MISSING);
    outcome = build_where(graph, build_binary(graph, OP_LESS, threshold, value),
                          build_integer(graph, DTYPE_I32, ABOVE), outcome);
    outcome = build_where(graph, build_binary(graph, OP_EQUAL, value, threshold),
                          build_integer(graph, DTYPE_I32, EQUAL), outcome);
    return build_where(graph, build_binary(graph, OP_LESS, value, threshold),
                       build_integer(graph, DTYPE_I32, BELOW), outcome);
}

static struct node *descend_trees(const struct forest *forest, struct node *x, int levels)
{
    struct graph *graph = forest->call->graph;
    const struct branch *nodes = forest->nodes.items;
    int64_t count = (int64_t)forest->nodes.count, stride = sizeof *nodes / sizeof(int64_t);
    int64_t n_trees = (int64_t)forest->roots.count;
    struct sizes shape = {2, {extent_of(graph, x, 0), extent_number(graph, (double)n_trees)}};
    struct node *features =
        table_of(graph, (struct type){DTYPE_I32, 1, {count}}, DTYPE_I64, &nodes->feature, stride);
    struct node *thresholds =
        table_of(graph, (struct type){x->type.dtype, 1, {count}}, DTYPE_F64, &nodes->threshold, stride);
    struct node *next =
        table_of(graph, (struct type){DTYPE_I32, 2, {count, N_OUTCOMES}}, DTYPE_I64, nodes->next, stride);
    struct node *values = table_of(graph, (struct type){x->type.dtype, 2, {count, forest->n_targets}},
                                   DTYPE_F64, forest->values, forest->n_targets);
    struct node *at =
        table_of(graph, (struct type){DTYPE_I32, 1, {n_trees}}, DTYPE_I64, forest->roots.items, 1);
    struct node *rows =
        build_with_scalar(graph, OP_MUL, build_positions(graph, shape.at[0], 0, 2), (double)x->type.dims[1]);
    at = build_sized_broadcast(graph, at, &shape);
    x = compose_along(graph, x, 0, 1);
    next = compose_along(graph, next, 0, 1);
    for (int level = 0; level < levels; level++) {
        struct node *places = build_binary(graph, OP_ADD, rows, build_gather(graph, features, at, 0));
        struct node *outcome =
            outcome_of(graph, build_gather(graph, x, places, 0), build_gather(graph, thresholds, at, 0));
        at = build_gather(
            graph, next,
            build_binary(graph, OP_ADD, build_with_scalar(graph, OP_MUL, at, N_OUTCOMES), outcome), 0);
    }
    return build_gather(graph, values, at, 0);
}

struct forest_result import_forest(struct call *call, struct node *x, const char *prefix, int64_t n_targets,
                                   double neutral)
{
    struct forest forest = {call, .n_targets = n_targets, .neutral = neutral, .result = {.only_target = -1}};
    read_numbers(call, "nodes_", "hitrates"); /* only a hint */
    if (prefix)
        read_numbered(&forest, prefix, x->type.dims[1]);
    else
        read_listed(&forest, x->type.dims[1]);
    if (!forest.roots.count)
        graph_fail(call->graph, "it has no tree");
    if (axis_varies(x, 1))
        graph_fail(call->graph, "the number of features has a range of sizes; list the sizes in its place");
    int levels = call_failed(call) ? 0 : count_levels(&forest);
    if (!call_failed(call) && forest.nodes.items)
        forest.result.values = descend_trees(&forest, x, levels);
    free(forest.nodes.items);
    free(forest.roots.items);
    return forest.result;
}
