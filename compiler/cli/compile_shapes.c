/* The summary of mpc MODEL --set NAME=1,8,32 -o PLAN */
#include "base/parallel.h"
#include "compiler/analysis/report/print.h"
#include "compiler/cli/calibration.h"
#include "compiler/cli/commands.h"
#include "runtime/plan/entries.h"
#include "runtime/plan/query.h"

static void print_shape(const char *heading, const struct shape *shape, const struct plan_program *program,
                        FILE *stream)
{
    fprintf(stream, "  %-10s %s%s%u launch%s, arena %s", heading, shape->name, *shape->name ? ": " : "",
            program->n_steps, program->n_steps == 1 ? "" : "es",
            figure_bytes((double)program->arena_bytes).text);
    if (program->rows)
        fputs("; takes smaller batches", stream);
    else if (shape->obstacle)
        fprintf(stream, "; no smaller batches, since %s", shape->obstacle);
    fputc('\n', stream);
}

void compile_print_shapes(const struct shapes *shapes, FILE *stream)
{
    const struct merger *merger = &shapes->joint.merger;
    const struct plan *plan = &merger->plan;
    uint32_t n_shapes = plan_entry_at(plan, 0).n_programs;
    fprintf(stream, "%s: %s for %s, %u shape%s\n", shapes->options->output, plan->model,
            plan_target_name(plan).text, n_shapes, n_shapes == 1 ? "" : "s");
    uint64_t io_bytes = 0;
    for (uint32_t i = 0; i < plan->n_programs; i++) {
        const char *heading =
            n_shapes < plan->n_programs ? plan_entry_name(plan, &plan->programs[i]) : "shape";
        print_shape(heading, &shapes->outline.shapes[i], &plan->programs[i], stream);
        io_bytes = MAX(io_bytes, plan->programs[i].io_bytes);
    }
    fprintf(stream, "  kernels    %zu distinct loop kernels\n", merger->kernels.count);
    fprintf(stream, "  precision  %s\n", plan->precision);
    print_quantized(&shapes->joint.quantized, stream);
    fprintf(stream, "  memory     %s %s, arena %s, inputs and outputs %s\n",
            plan->training ? "weights and optimizer" : "weights",
            figure_bytes((double)(plan->constants.size + (plan->n_states ? plan_state_bytes(plan) : 0))).text,
            figure_bytes((double)plan_arena_bytes(plan)).text, figure_bytes((double)io_bytes).text);
    if (!plan->training && plan->constants.size > merger->largest_constants)
        fprintf(stream, "  unshared   %s more weights than one shape needs; the largest part is for %s\n",
                figure_bytes((double)(plan->constants.size - merger->largest_constants)).text,
                merger->unshared_label);
    fprintf(stream, "  needs      %s\n", plan_needs(plan));
    fprintf(stream, "  seconds    %.2f\n", seconds_now() - shapes->start);
}
