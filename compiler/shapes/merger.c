#include "compiler/shapes/merger.h"

#include "base/bulk.h"
#include "runtime/plan/reader.h"

#include <stdlib.h>
#include <string.h>

#define COPY_ARRAY(arena, items, count) arena_copy(arena, (const void *)(items), (count) * sizeof *(items))

static const char *copy_string(struct arena *arena, const char *text)
{
    return text ? arena_copy(arena, text, strlen(text)) : NULL;
}

static struct plan_tensor *copy_tensors(struct arena *arena, const struct plan_tensor *tensors,
                                        uint32_t count)
{
    struct plan_tensor *copies = COPY_ARRAY(arena, tensors, count);
    for (uint32_t i = 0; i < count; i++)
        copies[i].name = copy_string(arena, tensors[i].name);
    return copies;
}

static struct plan_program copy_program(struct arena *arena, const struct plan_program *original)
{
    struct plan_program program = *original;
    program.entry = copy_string(arena, original->entry);
    program.bucket.ranges = COPY_ARRAY(arena, original->bucket.ranges, program.bucket.n_ranges);
    program.bucket.formulas = COPY_ARRAY(arena, original->bucket.formulas, program.bucket.n_formulas);
    program.inputs = copy_tensors(arena, original->inputs, program.n_inputs);
    program.outputs = copy_tensors(arena, original->outputs, program.n_outputs);
    program.checks = (const char **)COPY_ARRAY(arena, original->checks, program.n_checks);
    for (uint32_t i = 0; i < program.n_checks; i++)
        program.checks[i] = copy_string(arena, original->checks[i]);
    program.steps = COPY_ARRAY(arena, original->steps, program.n_steps);
    for (struct plan_step *step = program.steps; step < program.steps + program.n_steps; step++) {
        step->choice.data.data = arena_copy(arena, step->choice.data.data, step->choice.data.size);
        step->operands = COPY_ARRAY(arena, step->operands, step->n_operands);
        step->waits = COPY_ARRAY(arena, step->waits, step->n_waits);
        step->label = copy_string(arena, step->label);
        step->notes = copy_string(arena, step->notes);
    }
    return program;
}

bool merger_add(struct merger *merger, const struct plan *plan, const struct target *target,
                struct diag *diag)
{
    if (!merger->programs.count)
        merger->plan = (struct plan){.architecture = plan->architecture,
                                     .host = plan->host,
                                     .eager = plan->eager,
                                     .training = plan->training,
                                     .model = copy_string(&merger->arena, plan->model),
                                     .precision = copy_string(&merger->arena, plan->precision),
                                     .notes = copy_string(&merger->arena, plan->notes)};
    struct plan_program program = copy_program(&merger->arena, plan->programs);
    if (!merge_states(merger, plan, diag) || !merge_constants(merger, plan, &program, diag) ||
        !merge_kernels(merger, plan, &program, target, diag))
        return false;
    LIST_PUSH(merger->programs, program);
    merger->plan.programs = merger->programs.items;
    merger->plan.n_programs = (uint32_t)merger->programs.count;

    struct plan latest = merger->plan;
    latest.programs = &program;
    latest.n_programs = 1;
    latest.training = plan->training;
    char message[PLAN_MESSAGE_BYTES];
    return plan_verify(&latest, message) || diag_error(diag, "internal error: %s", message);
}

void merger_release(struct merger *merger)
{
    free(merger->programs.items);
    free(merger->modules.items);
    spool_release(&merger->constants);
    bulk_free(merger->first_values);
    free(merger->states.items);
    map_release(&merger->state_offsets);
    map_release(&merger->pieces);
    map_release(&merger->kernels);
    arena_release(&merger->arena);
}
