/* Cuts the one program of a graph with gradients into the entry points "forward" and "backward". They keep
 * its arena and its places for inputs and outputs, so the saved tensors stay where they are. */
#include "compiler/lower/lowering.h"
#include "runtime/plan/query.h"

static bool is_read(const struct plan_program *program, const struct plan_tensor *tensor)
{
    uint64_t end = tensor->offset + plan_tensor_size(tensor);
    for (const struct plan_step *step = program->steps; step < program->steps + program->n_steps; step++)
        for (const struct plan_operand *each = step->operands; each < step->operands + step->n_operands;
             each++)
            if (each->space == SPACE_IO && each->offset >= tensor->offset && each->offset < end)
                return true;
    return false;
}

/* The forward pass has ended when the backward one starts, so no wait leads back to it. */
static void renumber_waits(struct plan_program *backward, uint32_t cut)
{
    for (struct plan_step *step = backward->steps; step < backward->steps + backward->n_steps; step++) {
        uint32_t kept = 0;
        for (uint32_t i = 0; i < step->n_waits; i++)
            if (step->waits[i] >= cut)
                step->waits[kept++] = step->waits[i] - cut;
        step->n_waits = kept;
    }
}

/* The backward pass also lists the forward pass's inputs that it reads again, so that the caller knows which
 * of them must not change in between. */
static void share_inputs(const struct lowering *lowering, struct plan_program *forward,
                         struct plan_program *backward)
{
    const struct plan_program *whole = lowering->program;
    struct arena *arena = &lowering->compilation->arena;
    forward->inputs = arena_allocate(arena, whole->n_inputs, sizeof *whole->inputs);
    backward->inputs = arena_allocate(arena, whole->n_inputs, sizeof *whole->inputs);
    forward->n_inputs = backward->n_inputs = 0;
    for (uint32_t i = 0; i < whole->n_inputs; i++) {
        bool is_gradient = lowering->graph->inputs.items[i]->role == INPUT_GRADIENT;
        if (!is_gradient)
            forward->inputs[forward->n_inputs++] = whole->inputs[i];
        if (is_gradient || is_read(backward, &whole->inputs[i]))
            backward->inputs[backward->n_inputs++] = whole->inputs[i];
    }
}

void cut_into_halves(struct lowering *lowering)
{
    const struct plan_program *whole = lowering->program;
    struct plan_program *halves = arena_allocate(&lowering->compilation->arena, 2, sizeof *halves);
    struct plan_program *forward = &halves[0], *backward = &halves[1];
    uint32_t cut = (uint32_t)lowering->tasks.n_forward;
    *forward = *backward = *whole;
    forward->entry = "forward";
    forward->n_steps = cut;
    while (forward->n_outputs && lowering->graph->outputs.items[forward->n_outputs - 1].is_gradient)
        forward->n_outputs--;
    backward->entry = "backward";
    backward->follows = 1;
    backward->steps += cut;
    backward->n_steps -= cut;
    backward->outputs += forward->n_outputs;
    backward->n_outputs -= forward->n_outputs;
    renumber_waits(backward, cut);
    share_inputs(lowering, forward, backward);
    lowering->compilation->plan.programs = halves;
    lowering->compilation->plan.n_programs = 2;
}
