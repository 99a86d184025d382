#include "compiler/autotune/loop_tuner.h"
#include "compiler/codegen/dedicated/dedicated.h"
#include "compiler/lower/describe.h"
#include "compiler/lower/lowering.h"
#include "passes/rewrite.h"
#include "runtime/plan/step_kind.h"

#include <stdlib.h>
#include <string.h>

/* The task has room for a workspace after its operands. */
static struct access *reserve_operands(struct lowering *lowering, struct plan_step *step, struct task *task,
                                       size_t count)
{
    struct arena *arena = &lowering->compilation->arena;
    step->operands = arena_allocate(arena, count, sizeof *step->operands);
    step->n_operands = (uint32_t)count;
    task->n_accesses = count;
    return task->accesses = arena_allocate(arena, count + 1, sizeof *task->accesses);
}

/* Result `number` of a library call. One that nothing reads still needs a place. */
static struct access result_access(struct lowering *lowering, const struct group *group, int number,
                                   struct placement *placement)
{
    for (size_t i = 0; i < group->members.count; i++) {
        const struct node *node = group->members.items[i].node;
        if (number == (i ? node->attributes.axis : 0)) {
            *placement = lowering->fusion->homes[node->id];
            return tensor_access(lowering, &node->type, placement, true);
        }
    }
    const struct node *call = group->members.items[0].node;
    uint64_t bytes = 4 * (uint64_t)(type_count(&call->type) / call->type.dims[3]); /* the log-sum-exp */
    if (call->op == OP_ATTENTION_BACKWARD) {
        struct type type = attention_gradient_type(call, number);
        *placement = gradient_placement(call, number, call->order);
        bytes = type_bytes(&type);
    }
    return (struct access){add_buffer(lowering, SPACE_ARENA, bytes), 0, bytes, true};
}

static bool lower_library_call(struct lowering *lowering, const struct launch *launch, struct plan_step *step,
                               struct task *task)
{
    const struct group *group = launch->groups.items[0];
    const struct node *node = group->members.items[0].node;
    struct contraction_context context = {graph_has_gradients(lowering->graph),
                                          lowering->options->deterministic};
    int n_results = node->op == OP_ATTENTION_BACKWARD              ? attention_gradient_count(node)
                    : node->op == OP_ATTENTION && context.training ? 2
                                                                   : 1;
    struct access *accesses =
        reserve_operands(lowering, step, task, (size_t)node->n_inputs + (size_t)n_results + 1);
    struct placement placements[MAX_CONTRACTION_TENSORS];
    explain_step(lowering, launch, NULL, step);
    for (int i = 0; i < node->n_inputs; i++) {
        placements[i] = lowering->fusion->homes[node->inputs[i]->id];
        if (node_class(node->inputs[i]) == CLASS_VIEW && !view_placement(node->inputs[i], &placements[i]))
            return false;
        accesses[i] = tensor_access(lowering, &node->inputs[i]->type, &placements[i], false);
        step->traffic_bytes += type_bytes(&node->inputs[i]->type);
    }
    for (int i = 0; i < n_results; i++)
        accesses[node->n_inputs + i] = result_access(lowering, group, i, &placements[node->n_inputs + i]);
    for (size_t i = 0; i < group->members.count; i++)
        step->traffic_bytes += type_bytes(&group->members.items[i].node->type);
    if (!describe_contraction(node, placements, context, step))
        return false;
    task->n_accesses = step->n_operands -= !step_live(step).word;
    if (step_live(step).word) {
        const struct node *sizes = graph_sizes_input(lowering->graph);
        accesses[step->n_operands - 1] =
            tensor_access(lowering, &sizes->type, &lowering->fusion->homes[sizes->id], false);
    }
    if (lowering->fallback)
        fallback_add_contraction(lowering->fallback, node, step);
    else
        lowering->compilation->contraction_steps_in[node->math]++;
    return true;
}

static struct access kernel_access(struct lowering *lowering, const struct kernel_operand *operand)
{
    if (operand->role == OPERAND_TENSOR) {
        struct placement placement = lowering->fusion->homes[operand->node->id];
        if (!lowering->fusion->stored[operand->node->id] && node_class(operand->node) == CLASS_VIEW)
            view_placement(operand->node, &placement);
        return tensor_access(lowering, &operand->node->type, &placement, operand->written);
    }
    if (operand->role == OPERAND_FLAGS || (operand->role == OPERAND_STATUS && lowering->guard.watches))
        return flag_access(lowering, lowering->program->n_steps, operand->role == OPERAND_STATUS);
    enum plan_space space = operand->role == OPERAND_STATUS     ? SPACE_STATUS
                            : operand->role == OPERAND_COUNTERS ? SPACE_STATE
                                                                : SPACE_ARENA;
    return (struct access){add_buffer(lowering, space, operand->bytes), 0, operand->bytes, true};
}

struct kernel_context kernel_context_of(struct lowering *lowering)
{
    return (struct kernel_context){lowering->fusion,
                                   lowering->options->target.multiprocessors,
                                   target_has(&lowering->options->target, GPU_CLUSTERS),
                                   &lowering->shared->checks,
                                   &lowering->compilation->arena,
                                   lowering->guard.watches,
                                   lowering->fallback != NULL,
                                   .sizes = graph_sizes_input(lowering->graph)};
}

/* `scratch` has the buffers of a dedicated operation. */
static void lower_kernel(struct lowering *lowering, const struct launch *launch, const struct kernel *kernel,
                         const size_t *scratch, struct plan_step *step, struct task *task)
{
    struct access *accesses = reserve_operands(lowering, step, task, kernel->n_operands);
    for (size_t i = 0; i < kernel->n_operands; i++) {
        const struct kernel_operand *operand = &kernel->operands[i];
        accesses[i] = scratch && operand->role == OPERAND_SCRATCH
                          ? (struct access){scratch[operand->number], 0, operand->bytes, operand->written}
                          : kernel_access(lowering, operand);
        step->traffic_bytes += operand->bytes;
    }
    if (lowering->fallback) {
        fallback_add_loop(lowering->fallback, kernel);
        return;
    }
    if (!step->label)
        explain_step(lowering, launch, kernel->schedule, step);
    const struct kernel_source *source = add_kernel(lowering, kernel, step->label);
    step->kind = STEP_KERNEL;
    step->kernel = (struct kernel_launch){source->name,
                                          source->module,
                                          kernel->blocks,
                                          kernel->threads,
                                          (uint32_t)kernel->dynamic_bytes,
                                          kernel->cluster,
                                          .cooperates = kernel->cooperates,
                                          .dependent_launch = pass_enabled(lowering->passes, "overlap")};
}

bool shape_launches(struct lowering *lowering, const struct select_options *options, struct diag *diag)
{
    struct kernel_context context = kernel_context_of(lowering);
    lowering->shapes = (const struct launch_shape **)arena_allocate(
        context.arena, lowering->fusion->launches.count, sizeof(struct launch_shape *));
    return choose_launch_shapes(&context, options, lowering->shapes, diag);
}

void lower_loop_kernel(struct lowering *lowering, const struct launch *launch, struct plan_step *step,
                       struct task *task)
{
    struct kernel_context context = kernel_context_of(lowering);
    context.shape = lowering->shapes && task->launch != NO_LAUNCH ? lowering->shapes[task->launch] : NULL;
    struct kernel kernel = generate_kernel(launch, &context);
    if (context.shape)
        kernel.schedule = arena_format(context.arena, "%s; tuned: %s", kernel.schedule, context.shape->name);
    lower_kernel(lowering, launch, &kernel, NULL, step, task);
}

/* Appends all of its steps. */
static void lower_dedicated(struct lowering *lowering, size_t index)
{
    const struct launch *launch = &lowering->fusion->launches.items[index];
    struct kernel_context context = kernel_context_of(lowering);
    struct dedicated_launches launches = {0};
    generate_dedicated(launch->groups.items[0], &context, &launches);
    size_t scratch[MOST_SCRATCH_BUFFERS] = {0};
    for (int i = 0; i < MOST_SCRATCH_BUFFERS; i++)
        if (launches.scratch_bytes[i])
            scratch[i] = add_buffer(lowering, SPACE_ARENA, launches.scratch_bytes[i]);
    for (int i = 0; i < launches.count; i++) {
        struct task task = {.launch = i == launches.count - 1 ? index : NO_LAUNCH};
        lower_kernel(lowering, launch, &launches.kernels[i], scratch,
                     &lowering->program->steps[lowering->program->n_steps], &task);
        append_step(lowering, &task);
    }
}

/* A rough estimate, which only has to tell the scheduler which steps are worth a side stream. */
static double rough_seconds(const struct plan_step *step, const struct target *target)
{
    struct gpu_rates rates =
        gpu_scale_rates(target->architecture, (struct gpu_rates){.bytes = 2.5e12, .half_flops = 400e12});
    return 3e-6 + MAX((double)step->flops / rates.half_flops, (double)step->traffic_bytes / rates.bytes);
}

void append_step(struct lowering *lowering, struct task *task)
{
    struct plan_step *step = &lowering->program->steps[lowering->program->n_steps++];
    for (uint32_t j = 0; j < step->n_operands; j++)
        step->operands[j] = operand_of(lowering, &task->accesses[j]);
    task->seconds = rough_seconds(step, &lowering->options->target);
    LIST_PUSH(lowering->tasks.list, *task);
}

static bool lower_launch(struct lowering *lowering, size_t index, struct diag *diag)
{
    const struct launch *launch = &lowering->fusion->launches.items[index];
    const struct node *first = launch->groups.items[0]->members.items[0].node;
    if (node_class(first) == CLASS_DEDICATED) {
        lower_dedicated(lowering, index);
        return true;
    }
    struct plan_step *step = &lowering->program->steps[lowering->program->n_steps];
    struct task task = {.launch = index};
    if (!is_library_call(first))
        lower_loop_kernel(lowering, launch, step, &task);
    else if (!lower_library_call(lowering, launch, step, &task))
        return diag_error(diag, "internal error: the layout of %s fits no library call",
                          step->label ? step->label : "a step");
    append_step(lowering, &task);
    return true;
}

static size_t most_steps(const struct lowering *lowering)
{
    size_t count = lowering->fusion->launches.count + lowering->guard.n_scans + 1;
    FOR_NODES (node, lowering->graph)
        count += node_class(node) == CLASS_DEDICATED ? MOST_DEDICATED_LAUNCHES : 0;
    return count;
}

bool make_steps(struct lowering *lowering, struct diag *diag)
{
    const struct fusion *fusion = lowering->fusion;
    struct plan_program *program = lowering->program;
    program->steps =
        arena_allocate(&lowering->compilation->arena, most_steps(lowering), sizeof *program->steps);
    add_scans(lowering, 0);
    for (size_t i = 0; i < fusion->launches.count; i++) {
        if (!lower_launch(lowering, i, diag))
            return false;
        add_scans(lowering, i + 1);
        if (lowering->graph->mode == GRAPH_GRADIENTS && i < fusion->n_forward_launches)
            lowering->tasks.n_forward = program->n_steps;
    }
    program->n_checks = (uint32_t)lowering->shared->checks.messages.count;
    program->checks = arena_copy(&lowering->compilation->arena, lowering->shared->checks.messages.items,
                                 program->n_checks * sizeof(char *));
    return true;
}

static void observe_group(struct lowering *lowering, const struct group *group, uint32_t step)
{
    const struct fusion *fusion = lowering->fusion;
    struct compilation *compilation = lowering->compilation;
    for (size_t i = 0; i < group->members.count; i++) {
        const struct node *node = group->members.items[i].node;
        if (node->source_id < 0 || !fusion->stored[node->id])
            continue;
        struct access access = tensor_access(lowering, &node->type, &fusion->homes[node->id], false);
        struct observable *observable = &compilation->observables[compilation->n_observables++];
        *observable = (struct observable){node->source_id, step, operand_of(lowering, &access), {node->type}};
        memcpy(observable->layout.strides, fusion->homes[node->id].strides,
               sizeof observable->layout.strides);
    }
}

static void list_observables(struct lowering *lowering)
{
    struct compilation *compilation = lowering->compilation;
    compilation->observables =
        arena_allocate(&compilation->arena, lowering->graph->nodes.count, sizeof(struct observable));
    for (uint32_t step = 0; step < lowering->program->n_steps; step++) {
        if (lowering->tasks.list.items[step].launch == NO_LAUNCH)
            continue;
        size_t index = lowering->tasks.list.items[step].launch;
        const struct launch *launches = lowering->fusion->launches.items, *launch = &launches[index];
        if (lowering->fused_launches && lowering->fused_launches[index])
            observe_group(lowering, launches[lowering->fused_launches[index] - 1].groups.items[0], step);
        for (size_t i = 0; i < launch->groups.count; i++)
            observe_group(lowering, launch->groups.items[i], step);
    }
}

void arrange_steps(struct lowering *lowering)
{
    struct plan_program *program = lowering->program;
    struct tasks *tasks = &lowering->tasks;
    for (size_t i = 0; i < tasks->list.count; i++) {
        uint64_t size = program->steps[i].workspace.size;
        struct task *task = &tasks->list.items[i];
        if (size)
            task->accesses[task->n_accesses++] =
                (struct access){add_buffer(lowering, SPACE_ARENA, size), 0, size, true};
    }
    /* A weight gradient can run beside many other steps, and a branch of a network beside few. */
    size_t reach = graph_has_gradients(lowering->graph) ? 6 : 2;
    assign_streams(tasks, pass_enabled(lowering->passes, "schedule") && !lowering->fallback ? reach : 0);
    struct memory_use use = plan_memory(tasks, pass_enabled(lowering->passes, "memory"));
    program->arena_bytes = use.arena_bytes;
    program->live_bytes = use.live_bytes;
    if (lowering->guard.watches)
        add_guard_task(lowering);
    derive_waits(tasks);
    for (uint32_t i = 0; i < program->n_steps; i++) {
        struct plan_step *step = &program->steps[i];
        const struct task *task = &tasks->list.items[i];
        for (size_t j = 0; !step_is_guard(step) && j < task->n_accesses; j++)
            *(j < step->n_operands ? &step->operands[j] : &step->workspace) =
                operand_of(lowering, &task->accesses[j]);
        step->stream = task->stream;
        step->n_waits = (uint32_t)task->waits.count;
        step->waits = arena_copy(&lowering->compilation->arena, task->waits.items,
                                 task->waits.count * sizeof(uint32_t));
    }
    if (!lowering->fallback)
        list_observables(lowering);
}
