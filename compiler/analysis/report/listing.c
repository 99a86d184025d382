/* A profile, for a terminal. */
#include "compiler/analysis/report/output.h"
#include "compiler/execute/executor.h"
#include "runtime/plan/query.h"
#include "runtime/plan/sizes.h"

const char *describe_rates(const struct peak_rates *rates, struct arena *arena)
{
    return arena_format(arena, "%.0f GB/s and %.0f, %.0f, %.0f TFLOP/s (fp32, tf32, 16 bits), %s%s",
                        rates->bytes * 1e-9, rates->fp32_flops * 1e-12, rates->tf32_flops * 1e-12,
                        rates->half_flops * 1e-12,
                        rates->typical_of ? "assumed as for " : "from this card's clocks",
                        rates->typical_of ? rates->typical_of : "");
}

static void print_tensors(const char *title, const struct plan_tensor *tensors, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        struct type type = plan_tensor_type(&tensors[i]);
        printf("  %-8s %s %s\n", title, tensors[i].name, type_name(&type).text);
    }
}

void print_split(const struct profile *profile)
{
    if (!profile->program->n_steps)
        return;
    printf("  split   ");
    for (int part = 0; part < PART_COUNT; part++)
        printf("%s %s %.0f%%", part ? "," : "", part_name((enum part)part),
               100 * profile->parts[part] / profile->cost);
    puts(profile->device ? "" : " (estimated from floors)");
}

static void print_totals(const struct profile *profile, struct arena *arena)
{
    const struct plan *plan = profile->plan;
    const struct plan_program *program = profile->program;
    printf("%s, %s in %s for %s\n", plan->model, plan->eager ? "eager" : "compiled", plan->precision,
           plan_target_name(plan).text);
    print_tensors("input", program->inputs, plan_count_inputs(program));
    print_tensors("output", program->outputs, program->n_outputs);
    printf("  work     %u launch%s, %s, %s moved\n", program->n_steps, program->n_steps == 1 ? "" : "es",
           figure_flops(profile->flops).text, figure_bytes(profile->bytes).text);
    printf("  needs    %s\n", plan_needs(plan));
    printf("  memory   weights %s, arena %s (%s live at once)\n",
           figure_bytes((double)(plan->constants.size + plan_state_bytes(plan))).text,
           figure_bytes((double)program->arena_bytes).text, figure_bytes((double)program->live_bytes).text);
    printf("  floor    %s at %s\n", figure_seconds(profile->floor).text,
           describe_rates(&profile->rates, arena));
    if (profile->device)
        printf("  time     %s on %s, with each launch timed alone\n", figure_seconds(profile->seconds).text,
               profile->device);
    print_split(profile);
}

/* Fixed units, so that the lines can be sorted and summed. */
static void print_brief(const struct profile *profile)
{
    printf("%4s %-9s ", "#", "kind");
    if (profile->device)
        printf("%9s %8s %6s ", "us", "TFLOP/s", "GB/s");
    printf("%9s %10s %9s  %s\n", "floor us", "MFLOP", "MB", "label");
    for (uint32_t i = 0; i < profile->program->n_steps; i++) {
        const struct launch_cost *launch = &profile->launches[i];
        double flops = (double)launch->step->flops, bytes = (double)launch->step->traffic_bytes;
        printf("%4u %-9s ", i, step_kind_name(launch->step));
        if (profile->device)
            printf("%9.2f %8.1f %6.0f ", launch->seconds * 1e6, flops / launch->seconds * 1e-12,
                   bytes / launch->seconds * 1e-9);
        printf("%9.2f %10.2f %9.3f  %s\n", launch->floor * 1e6, flops * 1e-6, bytes * 1e-6,
               plan_step_label(launch->step));
    }
}

static void print_launch(const struct profile *profile, uint32_t index, struct arena *arena)
{
    const struct launch_cost *launch = &profile->launches[index];
    const struct plan_step *step = launch->step;
    printf("\n%4u  %s\n      ", index, plan_step_label(step));
    if (step->kind == STEP_KERNEL)
        printf("loop kernel, %u x %u threads", step->kernel.blocks, step->kernel.threads);
    else
        printf("%s %s", step->choice.library == LIBRARY_GENERATED ? "mpc's own" : "library",
               step_kind_name(step));
    printf(", stream %u: %s, %s\n      ", step->stream, figure_flops((double)step->flops).text,
           figure_bytes((double)step->traffic_bytes).text);
    if (profile->device)
        printf("takes %s (%.1f%%), ", figure_seconds(launch->seconds).text,
               100 * launch->seconds / profile->seconds);
    printf("floor %s, %s-bound\n", figure_seconds(launch->floor).text, bound_name(launch->bound));
    for (const char **line = step_notes(step, arena); *line; line++)
        printf("      %s\n", *line);
    if (launch->why_plain)
        printf("      no tensor cores: %s\n", launch->why_plain);
    else if (launch->cores == CORES_UNKNOWN)
        puts("      tensor cores are allowed, and the library decides");
}

void print_launches(const struct profile *profile, bool brief)
{
    struct arena arena = {0};
    print_totals(profile, &arena);
    if (brief)
        print_brief(profile);
    for (uint32_t i = 0; !brief && i < profile->program->n_steps; i++)
        print_launch(profile, i, &arena);
    arena_release(&arena);
}
