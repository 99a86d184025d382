/* The fuse pass: puts roots into launches. Requires a decomposed graph with layouts.
 *
 *     e = exp(x), s = sum(e, -1), y = e / s   ->   one launch, which stores only y
 *
 * A root joins the latest launch that it reads from, if it has the same iteration space and each thread needs
 * only values that it computed itself (vertical fusion). Failing that, it joins a later launch that reads the
 * same large tensor (horizontal fusion). Either way all of its other sources are ready by then, so no cycle
 * can form. Further rounds recompute the shared values that turned out to cost more in memory traffic than in
 * arithmetic. */
#include "passes/fusion/fusion.h"

#include "passes/fusion/depthwise.h"
#include "passes/fusion/grouping.h"
#include "passes/fusion/matvec.h"
#include "passes/rewrite.h"

#include <stdlib.h>
#include <string.h>

/* These keep a kernel within its registers and shared memory. */
enum { MOST_MEMBERS = 48, MOST_REDUCTIONS = 5 };

/* Beyond this, compiling a kernel takes far longer than further launches would. */
enum { MOST_OPERATIONS = 512 };

enum { MOST_ROUNDS = 3, LARGEST_SEQUEL = 1 << 17 };

static const struct member *find_member(const struct group *group, const struct node *node)
{
    for (size_t i = 0; i < group->members.count; i++)
        if (group->members.items[i].node == node)
            return &group->members.items[i];
    return NULL;
}

static unsigned member_axes(const struct group *group, bool kept_only)
{
    return ((1u << group->space.rank) - 1) & ~(kept_only ? group->reduced : 0);
}

static struct type part_of_space(const struct group *group, unsigned axes)
{
    struct type part = {0};
    for (int axis = 0; axis < group->space.rank; axis++)
        if (axes >> axis & 1)
            part.dims[part.rank++] = group->space.dims[axis];
    return part;
}

/* Bit i of `axes` becomes the i-th set bit of `onto`. */
static unsigned spread_axes(unsigned axes, unsigned onto)
{
    unsigned result = 0;
    for (; onto; onto &= onto - 1, axes >>= 1)
        result |= axes & 1 ? onto & -onto : 0;
    return result;
}

static unsigned reduced_axes(const struct node *root)
{
    return is_parallel_reduction(root) ? squeeze_axes(&root->inputs[0]->type, root->attributes.reduce.axes)
                                       : 0;
}

/* Whether the group may walk its reduced axes again once a reduction is known, as a softmax does. Each
 * reduction must then stay inside one block or cluster, so there must be enough of them to fill a GPU. Past
 * two million elements, a few blocks are slower than two launches. */
static bool can_revisit(const struct group *group)
{
    struct type reduced = part_of_space(group, group->reduced);
    int64_t length = type_count(&reduced), rows = type_count(&group->space) / length;
    bool along_rows = group->reduced >> group->order[group->space.rank - 1] & 1;
    if (along_rows)
        return length <= 32768 || rows >= 96;
    return length <= 1024 || (length <= 4096 && rows * length <= 1 << 21) || rows >= 4096;
}

/* An update of a state, which is kept out of the kernels that the backward pass waits for. Running statistics
 * count too where they wait for the step's checks; otherwise the kernel that computes a batch's takes them.
 */
static bool is_optimizer(const struct grouping *grouping, const struct node *root)
{
    const struct expression *expression = &grouping->expressions[root->id];
    for (size_t i = 0; !grouping->feeds_work[root->id] && i < expression->sources.count; i++) {
        const struct node *source = expression->sources.items[i].node;
        if (source->op == OP_STATE &&
            (source->attributes.constant.role != ROLE_BUFFER || pass_enabled(grouping->context, "commit")))
            return true;
    }
    return false;
}

static bool has_room(const struct grouping *grouping, const struct group *group, const struct node *root)
{
    int n_operations = grouping->expressions[root->id].n_operations;
    for (size_t i = 0; i < group->members.count; i++)
        n_operations += grouping->expressions[group->members.items[i].node->id].n_operations;
    return group->members.count < MOST_MEMBERS && n_operations <= MOST_OPERATIONS;
}

/* How the root would sit in the group, or false if it cannot. */
static bool fit(const struct grouping *grouping, int index, const struct node *root, struct member *member)
{
    const struct group *group = &grouping->fusion->groups.items[index];
    const struct node *first = group->members.items[0].node;
    unsigned reduced = reduced_axes(root);
    if (index < grouping->first_open || runs_alone(first) ||
        ((grouping->prepares[root->id] || is_optimizer(grouping, root)) && !group->only_updates) ||
        (grouping->feeds_work[root->id] && group->only_updates) || !has_room(grouping, group, root) ||
        (grouping->context->eager && first->layer != root->layer) ||
        (reduced &&
         ((group->reduced && group->reduced != reduced) || group->n_reductions >= MOST_REDUCTIONS)))
        return false;
    if (root->op == OP_PUT &&
        (grouping->last_reader[root->inputs[0]->id] > index || is_tiled_depthwise(first)))
        return false;
    if (has_decoding_kernel(first)) {
        *member = (struct member){root};
        return is_matvec(first) && !reduced && matvec_takes(grouping, index, member);
    }
    struct type space = space_of(root), kept = part_of_space(group, member_axes(group, true));
    bool whole = type_same_shape(&space, &group->space);
    if (!whole && (reduced || !type_same_shape(&space, &kept)))
        return false;
    *member = (struct member){root, reduced || !whole};
    const struct expression *expression = &grouping->expressions[root->id];
    for (size_t i = 0; i < expression->sources.count; i++) {
        const struct source *source = &expression->sources.items[i];
        if (grouping->ready[source->node->id] < index)
            continue;
        const struct member *other = find_member(group, source->node);
        if (!other || source->axes == UNALIGNED ||
            spread_axes(source->axes, member_axes(group, !whole)) != member_axes(group, other->kept_only))
            return false;
        member->phase = MAX(member->phase, other->phase + is_parallel_reduction(other->node));
    }
    const struct node *state = grouping->replaces[root->id];
    if (state && (grouping->last_reader[state->id] - 1 > index || !can_overwrite(grouping, group, member)))
        return false;
    if (is_tiled_depthwise(first))
        return depthwise_takes(group, member, reduced, grouping->expressions);
    return !whole || !member->phase || can_revisit(group);
}

static struct group open_group(const struct grouping *grouping, const struct node *root)
{
    struct group group = {.space = space_of(root), .only_updates = !grouping->feeds_work[root->id]};
    const struct node *walked = root->op == OP_PUT ? root : walked_by(root);
    struct placement placement = grouping->fusion->homes[walked->id];
    if (walked != root && node_class(walked) == CLASS_VIEW && !view_placement(walked, &placement))
        placement = grouping->fusion->homes[walked->id];
    int64_t strides[MAX_RANK] = {0};
    for (int axis = 0, at = 0; axis < walked->type.rank; axis++)
        if (walked_by(root)->type.dims[axis] != 1)
            strides[at++] = placement.strides[axis];
    order_of_strides(&group.space, strides, group.order);
    return group;
}

static bool meets_in_windows(const struct grouping *grouping, const struct node *root, int sibling)
{
    return node_class(root) == CLASS_WINDOW ||
           (sibling >= 0 &&
            node_class(grouping->fusion->groups.items[sibling].members.items[0].node) == CLASS_WINDOW);
}

static int latest_source(const struct grouping *grouping, const struct node *root)
{
    const struct expression *expression = &grouping->expressions[root->id];
    int latest = -1;
    for (size_t i = 0; i < expression->sources.count; i++)
        latest = MAX(latest, grouping->ready[expression->sources.items[i].node->id]);
    return latest;
}

/* Small roots that go on from the results of one reduction, as from a group norm's two sums, share a launch.
 */
static int find_sequel(const struct grouping *grouping, const struct node *root, int latest,
                       struct member *member)
{
    const struct group *groups = grouping->fusion->groups.items;
    struct type space = space_of(root);
    if (latest < 0 || !groups[latest].reduced || !space.rank || type_count(&space) > LARGEST_SEQUEL ||
        !grouping->feeds_work[root->id])
        return -1;
    for (int index = latest + 1; index < (int)MIN(grouping->fusion->groups.count, (size_t)latest + 4);
         index++)
        if (type_same_shape(&groups[index].space, &space) &&
            latest_source(grouping, groups[index].members.items[0].node) == latest &&
            fit(grouping, index, root, member))
            return index;
    return -1;
}

static int choose_group(const struct grouping *grouping, const struct node *root, struct member *member)
{
    if (root->op == OP_RESULT) {
        *member = (struct member){root};
        return grouping->fusion->group_of[root->inputs[0]->id];
    }
    if (runs_alone(root) || is_tiled_depthwise(root) || has_decoding_kernel(root) ||
        !pass_enabled(grouping->context, "fuse"))
        return -1;
    const struct expression *expression = &grouping->expressions[root->id];
    struct type space = space_of(root);
    int latest = latest_source(grouping, root);
    if (latest >= 0 && fit(grouping, latest, root, member))
        return latest;
    for (size_t i = 0; i < expression->sources.count; i++) {
        const struct source *source = &expression->sources.items[i];
        int sibling = grouping->last_reader[source->node->id] - 1;
        bool is_large = source->axes == UNALIGNED ? meets_in_windows(grouping, root, sibling)
                                                  : source->axes == (1u << space.rank) - 1;
        /* All scalars have the same space, but one that updates a state must not delay the others. */
        if (sibling > latest && is_large && (space.rank || !grouping->replaces[root->id]) &&
            fit(grouping, sibling, root, member))
            return sibling;
    }
    int last = (int)grouping->fusion->groups.count - 1; /* keys and values are put side by side */
    if (root->op == OP_PUT && last > latest && !grouping->fusion->groups.items[last].reduced &&
        fit(grouping, last, root, member))
        return last;
    return find_sequel(grouping, root, latest, member);
}

static void add_member(struct grouping *grouping, int index, struct member member)
{
    struct fusion *fusion = grouping->fusion;
    const struct node *root = member.node;
    struct group *group = &fusion->groups.items[index];
    LIST_PUSH(group->members, member);
    group->reduced |= reduced_axes(root);
    group->n_reductions += is_parallel_reduction(root);
    group->revisits |= member.phase && (!member.kept_only || is_parallel_reduction(root));
    fusion->group_of[root->id] = grouping->ready[root->id] = index;
    const struct expression *expression = &grouping->expressions[root->id];
    for (size_t i = 0; i < expression->sources.count; i++) {
        int id = expression->sources.items[i].node->id;
        fusion->stored[id] |= fusion->group_of[id] != index;
        grouping->last_reader[id] = MAX(grouping->last_reader[id], index + 1);
    }
}

void open_group_for(struct grouping *grouping, const struct node *root)
{
    LIST_PUSH(grouping->fusion->groups, open_group(grouping, root));
    add_member(grouping, (int)grouping->fusion->groups.count - 1,
               (struct member){root, is_parallel_reduction(root)});
}

/* Puts a root into a group, or returns false if it has to wait. A parameter's update waits until the scalars
 * that all updates read, such as the learning rate, have their groups. A group that was opened before theirs
 * could not take the part of the update that reads them. */
static bool place_root(struct grouping *grouping, const struct node *root, bool may_wait)
{
    const struct expression *expression = &grouping->expressions[root->id];
    for (size_t i = 0; i < expression->sources.count; i++) {
        const struct node *source = expression->sources.items[i].node;
        if (grouping->ready[source->id] < 0 && node_class(source) != CLASS_LEAF && may_wait &&
            !grouping->feeds_work[root->id])
            return false;
    }
    struct member member;
    int index = choose_group(grouping, root, &member);
    if (index >= 0)
        add_member(grouping, index, member);
    else if (!may_wait || grouping->feeds_work[root->id] || type_count(&root->type) == 1)
        open_group_for(grouping, root);
    return grouping->ready[root->id] >= 0;
}

static void place_roots(struct grouping *grouping, bool backward)
{
    LIST(const struct node *) waiting = {0};
    grouping->first_open = (int)grouping->fusion->groups.count;
    FOR_NODES (node, grouping->graph) {
        if (grouping->is_backward[node->id] != backward)
            continue;
        enum role role = grouping->roots.roles[node->id];
        for (int i = 0; node->in_place && i < node->n_inputs; i++)
            grouping->ready[node->id] =
                MAX(grouping->ready[node->id], grouping->ready[node_under_views(node->inputs[i])->id]);
        if (role == ROLE_INLINE || !type_count(&node->type) || node->in_place ||
            node_class(node) == CLASS_LEAF)
            continue;
        grouping->expressions[node->id] = read_expression(&grouping->roots, node);
        if (!place_root(grouping, node, grouping->graph->mode != GRAPH_GRADIENTS))
            LIST_PUSH(waiting, node);
    }
    for (size_t i = 0; i < waiting.count; i++)
        place_root(grouping, waiting.items[i], false);
    free(waiting.items);
}

static void form_groups(struct grouping *grouping)
{
    struct fusion *fusion = grouping->fusion;
    choose_roots(grouping->graph, grouping->context, &grouping->roots);
    FOR_NODES (node, grouping->graph) {
        fusion->group_of[node->id] = grouping->ready[node->id] = -1;
        fusion->stored[node->id] = grouping->roots.roles[node->id] == ROLE_IN_MEMORY;
        grouping->last_reader[node->id] = 0;
    }
    place_roots(grouping, false);
    if (grouping->graph->mode == GRAPH_GRADIENTS)
        place_roots(grouping, true);
}

static void forget_groups(struct fusion *fusion)
{
    for (size_t i = 0; i < fusion->groups.count; i++)
        free(fusion->groups.items[i].members.items);
    fusion->groups.count = 0;
}

static void forget_expressions(struct grouping *grouping)
{
    for (size_t id = 0; id < grouping->graph->nodes.count; id++) {
        free(grouping->expressions[id].sources.items);
        grouping->expressions[id] = (struct expression){0};
    }
}

static void mark_purposes(struct grouping *grouping)
{
    const struct graph *graph = grouping->graph;
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const struct graph_output *output = &graph->outputs.items[i];
        grouping->replaces[output->node->id] = output->node->op == OP_PUT ? NULL : output->state;
        grouping->feeds_work[output->node->id] |= !output->state && !output->is_gradient;
    }
    bool *reads_table = find_table_readers(graph); /* these must keep their order */
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        grouping->feeds_work[id] |= reads_table[id] || runs_alone(node) || is_parallel_reduction(node) ||
                                    node->in_place || is_tiled_depthwise(node) || has_decoding_kernel(node);
        for (int i = 0; i < node->n_inputs; i++)
            grouping->feeds_work[node->inputs[i]->id] |= grouping->feeds_work[id];
    }
    free(reads_table);
}

void fuse(struct graph *graph, const struct pass_context *context, struct fusion *fusion)
{
    size_t room = graph->nodes.count + graph->outputs.count; /* each update may need a copy */
    struct arena arena = {0};
    graph_count_users(graph);
    *fusion = (struct fusion){.group_of = allocate(room, sizeof(int)),
                              .stored = allocate(room, sizeof(bool)),
                              .homes = reallocate(node_homes(graph), room, sizeof(struct placement))};
    struct grouping grouping = {graph,
                                context,
                                fusion,
                                .expressions = arena_allocate(&arena, room, sizeof(struct expression)),
                                .ready = arena_allocate(&arena, room, sizeof(int)),
                                .last_reader = arena_allocate(&arena, room, sizeof(int)),
                                .feeds_work = arena_allocate(&arena, room, sizeof(bool)),
                                .replaces = arena_allocate(&arena, room, sizeof(struct node *)),
                                .is_backward = arena_allocate(&arena, room, sizeof(bool)),
                                .prepares = arena_allocate(&arena, room, sizeof(bool))};
    roots_create(room, &grouping.roots);
    mark_purposes(&grouping);
    if (graph->mode == GRAPH_GRADIENTS) {
        mark_backward_pass(&grouping);
        mark_preparations(&grouping);
    }
    form_groups(&grouping);
    for (int round = 1; round < MOST_ROUNDS && choose_recomputed(&grouping); round++) {
        forget_groups(fusion);
        forget_expressions(&grouping);
        form_groups(&grouping);
    }
    update_in_place(&grouping);
    order_launches(&grouping);
    forget_expressions(&grouping);
    roots_release(&grouping.roots);
    arena_release(&arena);
}

void fusion_release(struct fusion *fusion)
{
    forget_groups(fusion);
    for (size_t i = 0; i < fusion->launches.count; i++)
        free(fusion->launches.items[i].groups.items);
    free(fusion->launches.items);
    free(fusion->groups.items);
    free(fusion->group_of);
    free(fusion->stored);
    free(fusion->homes);
}

void fusion_print(const struct fusion *fusion, struct text *out)
{
    for (size_t index = 0; index < fusion->launches.count; index++) {
        const struct launch *launch = &fusion->launches.items[index];
        text_format(out, "# launch %zu:", index);
        for (size_t part = 0; part < launch->groups.count; part++) {
            const struct group *group = launch->groups.items[part];
            text_format(out, "%s", part ? " |" : "");
            for (size_t i = 0; i < group->members.count; i++) {
                const struct node *node = group->members.items[i].node;
                text_format(out, fusion->stored[node->id] ? " %%%d" : " (%%%d)", node->id);
            }
        }
        text_format(out, "\n");
    }
}
