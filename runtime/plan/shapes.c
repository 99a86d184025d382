#include "runtime/plan/shapes.h"

#include "runtime/plan/sizes.h"

#include <inttypes.h>

enum { NO_FIT = -1 };

static bool agree_from(int first_axis, const struct plan_shape *shape, const struct plan_tensor *input)
{
    for (int axis = first_axis; axis < shape->rank; axis++)
        if (shape->dims[axis] != input->dims[axis])
            return false;
    return true;
}

/* How many rows the program would have to add to these inputs, or NO_FIT. */
static int64_t padding_for(const struct plan_program *program, const struct plan_shape *shapes)
{
    int64_t rows = 0;
    for (uint32_t i = 0; i < program->n_inputs; i++) {
        const struct plan_tensor *input = &program->inputs[i];
        const struct plan_shape *shape = &shapes[i];
        if (!shape->given)
            continue;
        if (shape->rank != input->rank || !agree_from(input->has_rows ? 1 : 0, shape, input))
            return NO_FIT;
        if (!input->has_rows)
            continue;
        if (shape->dims[0] < 1 || shape->dims[0] > program->rows || (rows && rows != shape->dims[0]))
            return NO_FIT;
        rows = shape->dims[0];
    }
    return rows ? program->rows - rows : 0;
}

uint32_t plan_find_fits(const struct plan *plan, const struct plan_shape *shapes, struct plan_fit *fits,
                        uint32_t room)
{
    uint32_t count = 0;
    int64_t least = INT64_MAX;
    for (uint32_t i = 0; i < plan->n_programs; i++) {
        const struct plan_program *program = &plan->programs[i];
        struct plan_fit fit = {i};
        int64_t padding = !program->bucket.n_ranges                     ? padding_for(program, shapes)
                          : plan_find_sizes(program, shapes, fit.sizes) ? 0
                                                                        : NO_FIT;
        if (padding == NO_FIT || padding > least)
            continue;
        if (padding < least)
            count = 0;
        least = padding;
        fit.rows = padding ? program->rows - padding : 0;
        if (count < room)
            fits[count] = fit;
        count++;
    }
    return count;
}

struct plan_fit plan_whole_fit(const struct plan *plan, uint32_t program)
{
    struct plan_fit fit = {program};
    bucket_largest_sizes(&plan->programs[program].bucket, fit.sizes);
    return fit;
}

struct plan_tensor plan_cut_rows(const struct plan_program *program, const struct plan_tensor *tensor,
                                 int64_t rows)
{
    struct plan_tensor part = *tensor;
    if (rows && tensor->has_rows)
        part.dims[0] = tensor->dims[0] / program->rows * rows;
    return part;
}

static void append_dims(struct failure *failure, const int64_t *dims, int rank)
{
    for (int axis = 0; axis < rank; axis++)
        failure_append(failure, "%s%" PRId64, axis ? ", " : "", dims[axis]);
    failure_append(failure, "]");
}

void plan_append_shape(struct failure *failure, const char *name, const int64_t *dims, int rank)
{
    failure_append(failure, " %s[", name);
    append_dims(failure, dims, rank);
}

bool plan_refuse_shapes(const struct plan *plan, const struct plan_shape *shapes, uint32_t n_fits,
                        struct failure *failure)
{
    if (n_fits > 1) {
        failure_set(failure, MPC_ERROR_SHAPE, "%u programs fit, so mpc_set_input_shape must choose", n_fits);
    } else {
        failure_set(failure, MPC_ERROR_SHAPE, "no program fits the inputs' shapes: found");
        for (uint32_t i = 0; i < plan->programs->n_inputs; i++)
            if (shapes[i].given)
                plan_append_shape(failure, plan->programs->inputs[i].name, shapes[i].dims, shapes[i].rank);
    }
    if (plan->programs->bucket.n_ranges) {
        failure_append(failure, "; expected");
        plan_append_ranges(failure, plan);
        return plan_count_inputs(plan->programs) > 1 &&
               failure_append(failure, ", which agree wherever they share a size");
    }
    for (uint32_t k = 0; k < plan->n_programs; k++) {
        failure_append(failure, "%s", k ? " or" : "; expected");
        const struct plan_tensor *inputs = plan->programs[k].inputs;
        for (uint32_t i = 0; i < plan->programs[k].n_inputs; i++) {
            failure_append(failure, " %s[%s", inputs[i].name, inputs[i].has_rows ? "up to " : "");
            append_dims(failure, inputs[i].dims, inputs[i].rank);
        }
    }
    return false;
}
