/* The steps of the run-time guard (passes/precision/guard.h): scans of what no loop kernel would watch, and a
 * last step that holds the FP32 fallback. The fallback is lowered as a program of its own, in the same arena
 * and on the same constants, and its operands become those of that one step. */
#include "compiler/lower/lowering.h"
#include "ir/build.h"
#include "ir/gpu.h"
#include "passes/fusion/roots.h"
#include "passes/rewrite.h"
#include "passes/state/state.h"

#include <stdlib.h>
#include <string.h>

/* Each block of the guard reads this many elements of the outputs in less time than a launch takes. */
enum { MOST_SCANNED_BY_GUARD = 4096 };

static void leave_small_outputs_to_guard(const struct graph *graph, struct guard_lowering *guard)
{
    int64_t room = MOST_SCANNED_BY_GUARD;
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const struct node *base = node_under_views(graph->outputs.items[i].node);
        if (!guard->watches[base->id].scans || type_count(&base->type) > room || base->live.rows)
            continue;
        room -= type_count(&base->type);
        guard->watches[base->id].scans = false;
        LIST_PUSH(guard->scanned_outputs, i);
    }
}

void open_guard(struct lowering *lowering, const struct input_range *ranges)
{
    const struct fusion *fusion = lowering->fusion;
    struct guard_lowering *guard = &lowering->guard;
    if (ranges && pass_enabled(lowering->passes, "guard"))
        guard->watches = find_watches(lowering->graph, fusion->homes, ranges);
    if (!guard->watches && lowering->options->refit == REFIT_FOLLOWING &&
        recipe_has_assumptions(lowering->graph))
        guard->watches = allocate(lowering->graph->nodes.count, sizeof *guard->watches);
    if (!guard->watches)
        return;
    leave_small_outputs_to_guard(lowering->graph, guard);
    guard->last_writer = allocate(lowering->graph->nodes.count, sizeof *guard->last_writer);
    for (size_t launch = 0; launch < fusion->launches.count; launch++) {
        const struct group *group = fusion->launches.items[launch].groups.items[0];
        for (size_t i = 0; i < group->members.count; i++)
            guard->last_writer[fusion->homes[group->members.items[i].node->id].base->id] = launch + 1;
    }
    FOR_NODES (node, lowering->graph)
        guard->n_scans += guard->watches[node->id].scans;
    guard->flags =
        add_buffer(lowering, SPACE_STATE, FLAG_SLOT_BYTES * (fusion->launches.count + guard->n_scans));
}

struct access flag_access(struct lowering *lowering, uint32_t step, bool for_checks)
{
    struct guard_lowering *guard = &lowering->guard;
    if (guard->last_flagging_step != step + 1)
        guard->n_slots++;
    guard->last_flagging_step = step + 1;
    uint64_t slot = (uint64_t)(guard->n_slots - 1) * FLAG_SLOT_BYTES;
    return for_checks
               ? (struct access){guard->flags, slot + FLAG_CHECK * sizeof(uint32_t), sizeof(uint32_t), true}
               : (struct access){guard->flags, slot, FLAG_SLOT_BYTES, true};
}

/* A kernel that loads the tensor, and so watches it, and stores nothing. */
static void add_scan(struct lowering *lowering, const struct node *node)
{
    struct member member = {node};
    struct group group = {.members = {&member, 1}, .space = space_of(node), .only_reads = true};
    int64_t strides[MAX_RANK] = {0};
    for (int axis = 0, at = 0; axis < node->type.rank; axis++)
        if (node->type.dims[axis] != 1)
            strides[at++] = lowering->fusion->homes[node->id].strides[axis];
    order_of_strides(&group.space, strides, group.order);
    const struct group *groups = &group;
    struct arena *arena = &lowering->compilation->arena;
    struct plan_step *step = &lowering->program->steps[lowering->program->n_steps];
    const char *name = node->op == OP_INPUT ? node->name : node->layer->name;
    step->label = arena_format(arena, "%s%srange scan", name, *name ? ": " : "");
    step->notes = node->op == OP_INPUT ? "guard: compares the input with the range that was checked\n"
                                       : "guard: looks for an FP16 overflow that later steps could hide\n";
    struct task task = {.launch = NO_LAUNCH};
    lower_loop_kernel(lowering, &(struct launch){.groups = {&groups, 1}}, step, &task);
    append_step(lowering, &task);
    /* Without the time of a launch, a small scan stays on the main stream, where it costs less than a fork.
     */
    lowering->tasks.list.items[lowering->tasks.list.count - 1].seconds =
        (double)step->traffic_bytes / gpu_peak_rates(lowering->options->target.architecture).bytes;
}

void add_scans(struct lowering *lowering, size_t launches_done)
{
    const struct guard_lowering *guard = &lowering->guard;
    if (guard->n_scans)
        FOR_NODES (node, lowering->graph)
            if (guard->watches[node->id].scans && guard->last_writer[node->id] == launches_done)
                add_scan(lowering, node);
}

/* Lowers the FP32 graph into `wide`. Its stages run one after another, so its memory is planned as for one
 * stream. */
static bool lower_fallback(struct lowering *narrow, struct fallback *fallback, struct plan_program *wide,
                           struct diag *diag)
{
    struct graph *graph = narrow->guard.wide_graph =
        widen_graph(narrow->graph, narrow->options->refit == REFIT_FOLLOWING);
    repeat_last_run(graph);
    struct fusion fusion;
    fuse(graph, narrow->passes, &fusion);
    struct lowering lowering =
        lowering_open(graph, &fusion, narrow->passes, narrow->options, narrow->compilation, narrow->shared);
    lowering.program = wide;
    lowering.fallback = fallback;
    lowering.state_bytes = narrow->state_bytes;
    place_inputs_and_outputs(&lowering);
    borrow_states(&lowering, narrow);
    bool lowered = make_steps(&lowering, diag);
    if (lowered)
        arrange_steps(&lowering);
    narrow->state_bytes = lowering.state_bytes;
    lowering_release(&lowering);
    fusion_release(&fusion);
    return lowered;
}

static struct plan_operand input_operand(const struct lowering *lowering, size_t index)
{
    return (struct plan_operand){SPACE_IO, false, lowering->program->inputs[index].offset,
                                 type_bytes(&lowering->graph->inputs.items[index]->type)};
}

static void list_contrast_operands(const struct lowering *lowering, struct fallback *fallback,
                                   operand_list *operands)
{
    const struct graph *graph = lowering->graph;
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const struct node *input = graph->inputs.items[i];
        const struct input_range *range = &lowering->guard.watches[input->id].range;
        if (!(range->mean_square > 0))
            continue;
        fallback_add_contrasts(fallback, &input->type, graph->bucket ? &graph->bucket->inputs[i] : NULL,
                               range);
        LIST_PUSH(*operands, input_operand(lowering, i));
        if (graph->bucket)
            LIST_PUSH(*operands, input_operand(lowering, graph->inputs.count - 1));
    }
}

static void list_own_operands(struct lowering *lowering, struct fallback *fallback, operand_list *operands)
{
    struct guard_lowering *guard = &lowering->guard;
    struct access flags = {guard->flags, 0, lowering->tasks.buffers.items[guard->flags].size, true};
    struct access counters = {add_buffer(lowering, SPACE_STATE, GUARD_COUNTER_BYTES), 0, GUARD_COUNTER_BYTES,
                              true};
    LIST_PUSH(*operands, operand_of(lowering, &flags));
    LIST_PUSH(*operands, operand_of(lowering, &counters));
    LIST_PUSH(*operands, (struct plan_operand){SPACE_STATUS, true, STATUS_FALLBACK_RUNS * sizeof(uint32_t),
                                               sizeof(uint32_t)});
    for (size_t i = 0; i < lowering->graph->inputs.count; i++) {
        const struct node *input = lowering->graph->inputs.items[i];
        lowering->program->inputs[i].low = guard->watches[input->id].range.low;
        lowering->program->inputs[i].high = guard->watches[input->id].range.high;
        if (guard->watches[input->id].range.low > 0) {
            fallback_add_input(fallback, input, guard->watches[input->id].range.low);
            LIST_PUSH(*operands, input_operand(lowering, i));
        }
    }
    for (size_t i = 0; i < guard->scanned_outputs.count; i++) {
        const struct type *type = &lowering->graph->outputs.items[guard->scanned_outputs.items[i]].node->type;
        fallback_add_output(fallback, type);
        LIST_PUSH(*operands,
                  (struct plan_operand){SPACE_IO, false,
                                        lowering->program->outputs[guard->scanned_outputs.items[i]].offset,
                                        type_bytes(type)});
    }
}

static const char *explain_guard(const struct lowering *lowering)
{
    struct text notes = {0};
    text_format(&notes, "guard: ends at once, unless a value has left FP16's range; then it computes the "
                        "model again in FP32\n");
    for (size_t i = 0; i < lowering->graph->inputs.count; i++) {
        const struct node *input = lowering->graph->inputs.items[i];
        struct input_range range = lowering->guard.watches[input->id].range;
        if (range.high > 0)
            text_format(
                &notes,
                "so it does unless the largest magnitude in input '%s' is zero, or from %.3g to %.3g\n",
                input->name, range.low, range.high);
        if (range.mean_square > 0)
            text_format(
                &notes,
                "it also does if input '%s' has far less contrast than the sample, since a later layer "
                "cancels its offset\n",
                input->name);
    }
    const char *text = arena_format(&lowering->compilation->arena, "%s", text_string(&notes));
    text_release(&notes);
    return text;
}

static void add_guard_step(struct lowering *lowering, const struct fallback *fallback,
                           const operand_list *operands)
{
    struct arena *arena = &lowering->compilation->arena;
    uint32_t blocks = fallback_blocks(fallback, lowering->options->target.multiprocessors);
    uint32_t module = add_module(lowering, GUARD_KERNEL,
                                 fallback_source(fallback, blocks, MAX(lowering->guard.n_slots, 1), arena));
    lowering->program->steps[lowering->program->n_steps++] = (struct plan_step){
        STEP_KERNEL,
        .kernel = {GUARD_KERNEL, module, blocks, STAGE_THREADS, .cooperates = true,
                   .dependent_launch = pass_enabled(lowering->passes, "overlap"), .guards = true},
        .operands = arena_copy(arena, operands->items, operands->count * sizeof *operands->items),
        .n_operands = (uint32_t)operands->count,
        .label = "guard",
        .notes = explain_guard(lowering)};
}

bool make_guard(struct lowering *lowering, struct diag *diag)
{
    if (!lowering->guard.watches)
        return true;
    struct fallback fallback = {0};
    struct plan_program *wide = &lowering->guard.wide;
    operand_list operands = {0};
    list_own_operands(lowering, &fallback, &operands);
    list_contrast_operands(lowering, &fallback, &operands);
    bool lowered = lower_fallback(lowering, &fallback, wide, diag);
    for (const struct plan_step *stage = wide->steps; lowered && stage < wide->steps + wide->n_steps; stage++)
        for (uint32_t i = 0; i < stage->n_operands; i++)
            LIST_PUSH(operands, stage->operands[i]);
    if (lowered)
        add_guard_step(lowering, &fallback, &operands);
    free(operands.items);
    fallback_release(&fallback);
    return lowered;
}

/* The fallback may write any byte of the arena and of the outputs, so the guard comes after every step. */
void add_guard_task(struct lowering *lowering)
{
    struct plan_program *program = lowering->program;
    const struct plan_program *wide = &lowering->guard.wide;
    program->arena_bytes = MAX(program->arena_bytes, wide->arena_bytes);
    program->live_bytes = MAX(program->live_bytes, wide->live_bytes);
    add_buffer(lowering, SPACE_ARENA, program->arena_bytes);
    const struct tasks *tasks = &lowering->tasks;
    struct task task = {NO_LAUNCH, arena_allocate(&lowering->compilation->arena, tasks->buffers.count,
                                                  sizeof(struct access))};
    for (size_t i = 0; i < tasks->buffers.count; i++) {
        const struct buffer *buffer = &tasks->buffers.items[i];
        bool is_state = buffer->space == SPACE_STATE && lowering->graph->states.count;
        if (buffer->space == SPACE_IO || is_state || i == lowering->guard.flags ||
            i == tasks->buffers.count - 1)
            task.accesses[task.n_accesses++] = (struct access){i, 0, buffer->size, true};
    }
    LIST_PUSH(lowering->tasks.list, task);
}

void release_guard(struct guard_lowering *guard)
{
    free(guard->watches);
    free(guard->last_writer);
    free(guard->scanned_outputs.items);
}
