/* The fuse-epilogue pass: makes one step of a GEMM or convolution and a loop kernel that reads its result.
 * Requires steps with their choices, and buffers without offsets.
 *
 *     h = conv(x, w), y = h * sigmoid(h)   ->   one kernel, which stores only y
 *
 * The step keeps the loop kernel and the result's buffer. Where the fused kernel does not load, as on a later
 * GPU, the runtime calls a library and then that kernel. */
#include "compiler/autotune/epilogues.h"
#include "compiler/codegen/loops/epilogue.h"
#include "compiler/codegen/loops/live.h"
#include "compiler/lower/lowering.h"
#include "passes/rewrite.h"
#include "runtime/generated/launch.h"
#include "runtime/plan/step_kind.h"

#include <stdlib.h>
#include <string.h>

/* Step numbers. The fused step takes the place of one of the two. */
struct places {
    uint32_t contraction, loop, fused;
};

struct pairing {
    struct lowering *lowering;
    LIST(struct epilogue_pair) pairs;
    LIST(struct places) places;
    uint32_t *partner; /* by step: the other of its pair, plus one */
    struct arena arena;
};

static bool overlap(const struct access *a, const struct access *b)
{
    return a->buffer == b->buffer && a->offset < b->offset + b->size && b->offset < a->offset + a->size;
}

static bool touches(const struct task *task, const struct access *access)
{
    for (size_t i = 0; i < task->n_accesses; i++)
        if ((task->accesses[i].written || access->written) && overlap(&task->accesses[i], access))
            return true;
    return false;
}

static bool conflict(const struct task *a, const struct task *b)
{
    for (size_t i = 0; i < b->n_accesses; i++)
        if (touches(a, &b->accesses[i]))
            return true;
    return false;
}

static const struct task *task_of(const struct lowering *lowering, uint32_t step)
{
    return &lowering->tasks.list.items[step];
}

static const struct launch *launch_of(const struct lowering *lowering, uint32_t step)
{
    return &lowering->fusion->launches.items[task_of(lowering, step)->launch];
}

static const struct node *contraction_of(const struct lowering *lowering, uint32_t step)
{
    return launch_of(lowering, step)->groups.items[0]->members.items[0].node;
}

static const struct access *result_of(const struct lowering *lowering, uint32_t step)
{
    return &task_of(lowering, step)->accesses[contraction_of(lowering, step)->n_inputs];
}

/* Whether a step may move across those strictly between the two. A step with a partner may itself move to the
 * partner's place, so it counts in both. */
static bool can_cross(const struct pairing *pairing, uint32_t moved, struct places places)
{
    const struct lowering *lowering = pairing->lowering;
    for (uint32_t step = places.contraction + 1; step < places.loop; step++) {
        uint32_t partner = pairing->partner[step];
        if (conflict(task_of(lowering, moved), task_of(lowering, step)) ||
            (partner && conflict(task_of(lowering, moved), task_of(lowering, partner - 1))))
            return false;
    }
    return true;
}

static bool is_read_elsewhere(const struct lowering *lowering, struct places places)
{
    const struct access *result = result_of(lowering, places.contraction);
    for (uint32_t step = places.contraction + 1; step < lowering->tasks.list.count; step++)
        if (step != places.loop && touches(task_of(lowering, step), result))
            return true;
    return lowering->tasks.buffers.items[result->buffer].space != SPACE_ARENA;
}

/* The loop kernel may see the contraction's bytes only as its result: not through a concatenation. */
static bool shares_other_bytes(const struct lowering *lowering, struct places places,
                               const struct kernel *kernel)
{
    for (size_t i = 0; i < kernel->n_operands; i++)
        if ((kernel->operands[i].role != OPERAND_TENSOR ||
             kernel->operands[i].node != contraction_of(lowering, places.contraction)) &&
            touches(task_of(lowering, places.contraction), &task_of(lowering, places.loop)->accesses[i]))
            return true;
    return false;
}

static const struct epilogue_operand *list_operands(struct pairing *pairing, struct places places,
                                                    const struct kernel *kernel)
{
    struct epilogue_operand *operands = arena_allocate(&pairing->arena, kernel->n_operands, sizeof *operands);
    bool is_unpadded = group_live_axes(launch_of(pairing->lowering, places.loop)->groups.items[0]).rows;
    for (size_t i = 0; i < kernel->n_operands; i++) {
        const struct node *node =
            kernel->operands[i].role == OPERAND_TENSOR ? kernel->operands[i].node : NULL;
        const struct access *access = &task_of(pairing->lowering, places.loop)->accesses[i];
        if (is_unpadded && node == graph_sizes_input(pairing->lowering->graph))
            node = NULL; /* while it is timed, zeros say that no row is missing */
        operands[i] = (struct epilogue_operand){
            !node                                                           ? EPILOGUE_SCRATCH
            : node == contraction_of(pairing->lowering, places.contraction) ? EPILOGUE_RESULT
                                                                            : EPILOGUE_TENSOR,
            node ? node->type.dtype : DTYPE_U8, access->written, access->offset, access->size};
    }
    return operands;
}

/* A subtile's sums may span several rows, of which only some are live. */
static bool needs_every_row(const struct group *group, const struct node *contraction,
                            const struct generated_epilogue *epilogue)
{
    for (size_t i = 0; epilogue->sums && i < group->members.count; i++)
        if (group->members.items[i].node->live.rows)
            return true;
    return contraction->live.rows && group_live_axes(group).rows != contraction->live.rows;
}

/* Returns NULL, or why the two cannot be one step, in words that follow "it". */
static const char *add_pair(struct pairing *pairing, struct places places)
{
    struct lowering *lowering = pairing->lowering;
    const struct launch *launch = launch_of(lowering, places.loop);
    const struct plan_step *contraction = &lowering->program->steps[places.contraction];
    struct kernel_context context = kernel_context_of(lowering);
    context.arena = &pairing->arena;
    context.shape = lowering->shapes[task_of(lowering, places.loop)->launch];
    struct kernel kernel = generate_kernel(launch, &context);
    struct epilogue_pair pair = {contraction, {.keeps_result = is_read_elsewhere(lowering, places)}};
    if (kernel.n_operands != task_of(lowering, places.loop)->n_accesses ||
        contraction->n_operands + kernel.n_operands > GENERATED_MAX_OPERANDS)
        return "has too many operands";
    if (shares_other_bytes(lowering, places, &kernel))
        return "reads the result as part of a concatenation, or overwrites an operand";
    const char *refusal =
        generate_epilogue(launch->groups.items[0], &kernel, contraction_of(lowering, places.contraction),
                          &context, &pair.epilogue);
    if (refusal)
        return refusal;
    if (needs_every_row(launch->groups.items[0], contraction_of(lowering, places.contraction),
                        &pair.epilogue))
        return "needs rows that may be skipped";
    places.fused = can_cross(pairing, places.loop, places) ? places.contraction : places.loop;
    if (places.fused == places.loop && !can_cross(pairing, places.contraction, places))
        return "must wait for another step that needs the result";
    pair.loop_source = kernel_definition(&kernel, GENERATED_ENTRY, &pairing->arena);
    pair.loop_launch =
        (struct kernel_launch){.blocks = kernel.blocks, .threads = kernel.threads, .cluster = kernel.cluster};
    pair.operands = list_operands(pairing, places, &kernel);
    pair.n_operands = (uint32_t)kernel.n_operands;
    for (size_t i = 0; i < kernel.n_operands; i++)
        pair.read_bytes += pair.operands[i].kind == EPILOGUE_RESULT ? kernel.operands[i].bytes : 0;
    LIST_PUSH(pairing->pairs, pair);
    LIST_PUSH(pairing->places, places);
    pairing->partner[places.contraction] = places.loop + 1;
    pairing->partner[places.loop] = places.contraction + 1;
    return NULL;
}

static void explain_refusal(struct lowering *lowering, struct places places, const char *subject,
                            const char *reason)
{
    struct plan_step *step = &lowering->program->steps[places.loop];
    const char *label = lowering->program->steps[places.contraction].label;
    step->notes = arena_format(&lowering->compilation->arena, "%snot fused into %.*s: %s%s\n", step->notes,
                               (int)strcspn(label, ":"), label, subject, reason);
}

static bool is_loop_of_one_group(const struct lowering *lowering, uint32_t step)
{
    if (task_of(lowering, step)->launch == NO_LAUNCH || launch_of(lowering, step)->groups.count > 1)
        return false;
    const struct group *group = launch_of(lowering, step)->groups.items[0];
    const struct node *first = group->members.items[0].node;
    return !runs_alone(first) && !has_decoding_kernel(first) && !group->only_updates;
}

/* Not a weight's gradient, which only the optimizer reads. */
static bool takes_epilogue(const struct plan_step *step)
{
    return step->kind == STEP_MATMUL ? step->matmul.a_strides[2] == 1
                                     : step->kind == STEP_CONV && step->conv.direction != CONV_FILTER;
}

/* The first loop kernel that reads the result and can be its epilogue. Only the first refusal is noted. */
static void find_partner(struct pairing *pairing, uint32_t contraction, uint32_t end)
{
    struct lowering *lowering = pairing->lowering;
    struct places refused = {0};
    const char *reason = NULL;
    for (struct places places = {contraction, contraction + 1}; places.loop < end; places.loop++) {
        if (!touches(task_of(lowering, places.loop), result_of(lowering, contraction)) ||
            pairing->partner[places.loop] || !is_loop_of_one_group(lowering, places.loop))
            continue;
        const char *refusal = add_pair(pairing, places);
        if (!refusal)
            break;
        if (reason)
            return explain_refusal(lowering, refused, "it ", reason);
        refused = places, reason = refusal;
    }
    if (reason)
        explain_refusal(lowering, refused, "it ", reason);
}

/* Later contractions go first, so that a loop kernel which reads two joins the one that it waits for. */
static void find_pairs(struct pairing *pairing)
{
    const struct lowering *lowering = pairing->lowering;
    uint32_t count = (uint32_t)lowering->tasks.list.count;
    uint32_t cut = (uint32_t)lowering->tasks.n_forward;
    for (uint32_t step = count; step-- > 0;)
        if (takes_epilogue(&lowering->program->steps[step]))
            find_partner(pairing, step, step < cut ? cut : count);
}

static void explain_fused(struct lowering *lowering, struct places places, const struct epilogue_pair *pair,
                          struct plan_step *step)
{
    const struct group *loop = launch_of(lowering, places.loop)->groups.items[0];
    struct group whole = {0};
    LIST_PUSH(whole.members, (struct member){contraction_of(lowering, places.contraction)});
    for (size_t i = 0; i < loop->members.count; i++)
        LIST_PUSH(whole.members, loop->members.items[i]);
    const struct group *groups = &whole;
    memset(lowering->noted, 0, lowering->graph->nodes.count * sizeof *lowering->noted);
    explain_step(lowering, &(struct launch){.groups = {&groups, 1}}, NULL, step);
    step->notes =
        arena_format(&lowering->compilation->arena, "%sthe epilogue is generated%s\n%s\n", step->notes,
                     pair->epilogue.sums ? ", and a second kernel ends its sums" : "", pair->note);
    step->cores = contraction_is_strict(step_math(step)) ? CORES_PLAIN : CORES_TENSOR;
    free(whole.members.items);
}

static void join_steps(struct lowering *lowering, struct places places, const struct epilogue_pair *pair)
{
    struct arena *arena = &lowering->compilation->arena;
    struct plan_step step = *pair->contraction;
    const struct task *first = task_of(lowering, places.contraction),
                      *second = task_of(lowering, places.loop);
    const struct node *contraction = contraction_of(lowering, places.contraction);
    step.n_epilogue_operands = pair->n_operands;
    step.n_operands += pair->n_operands;
    step.operands = arena_allocate(arena, step.n_operands, sizeof *step.operands);
    step.choice = pair->choice;
    step.workspace.size = pair->workspace_bytes;
    step.traffic_bytes += lowering->program->steps[places.loop].traffic_bytes - pair->read_bytes -
                          (pair->epilogue.keeps_result ? 0 : type_bytes(&contraction->type));
    lowering->fusion->stored[contraction->id] = pair->epilogue.keeps_result;
    explain_fused(lowering, places, pair, &step);
    struct task task = {second->launch, arena_allocate(arena, step.n_operands + 1, sizeof(struct access)),
                        step.n_operands, first->seconds + second->seconds / 2};
    memcpy(task.accesses, first->accesses, first->n_accesses * sizeof *task.accesses);
    memcpy(task.accesses + first->n_accesses, second->accesses, second->n_accesses * sizeof *task.accesses);
    lowering->fused_launches[second->launch] = first->launch + 1;
    lowering->program->steps[places.fused] = step;
    lowering->tasks.list.items[places.fused] = task;
}

/* The guard's step comes last, and has no task yet. */
static void remove_steps(struct lowering *lowering, const bool *removed)
{
    struct plan_program *program = lowering->program;
    uint32_t kept = 0, n_forward = (uint32_t)lowering->tasks.n_forward;
    for (uint32_t step = 0; step < program->n_steps; step++) {
        lowering->tasks.n_forward -= removed[step] && step < n_forward;
        if (removed[step])
            continue;
        if (step < lowering->tasks.list.count)
            lowering->tasks.list.items[kept] = lowering->tasks.list.items[step];
        program->steps[kept++] = program->steps[step];
    }
    lowering->tasks.list.count -= program->n_steps - kept;
    program->n_steps = kept;
}

bool fuse_epilogues(struct lowering *lowering, const struct select_options *options, struct diag *diag)
{
    if (!pass_enabled(lowering->passes, "fuse-epilogue"))
        return true;
    struct pairing pairing = {lowering};
    struct arena *arena = &lowering->compilation->arena;
    pairing.partner = arena_allocate(&pairing.arena, lowering->program->n_steps, sizeof *pairing.partner);
    bool *removed = arena_allocate(&pairing.arena, lowering->program->n_steps, sizeof *removed);
    lowering->fused_launches = arena_allocate(arena, lowering->fusion->launches.count, sizeof(size_t));
    find_pairs(&pairing);
    bool chosen = choose_epilogues(pairing.pairs.items, pairing.pairs.count, options, arena, diag);
    for (size_t i = 0; chosen && i < pairing.pairs.count; i++)
        if (!pairing.pairs.items[i].fuses)
            explain_refusal(lowering, pairing.places.items[i], "", pairing.pairs.items[i].note);
    for (size_t i = 0; chosen && i < pairing.pairs.count; i++) {
        struct places places = pairing.places.items[i];
        if (pairing.pairs.items[i].fuses) {
            join_steps(lowering, places, &pairing.pairs.items[i]);
            removed[places.contraction + places.loop - places.fused] = true;
        }
    }
    remove_steps(lowering, removed);
    free(pairing.pairs.items);
    free(pairing.places.items);
    arena_release(&pairing.arena);
    return chosen;
}
