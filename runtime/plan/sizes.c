#include "runtime/plan/sizes.h"

#include "runtime/plan/query.h"

#include <inttypes.h>
#include <string.h>

static int64_t word_at(const struct bucket *bucket, const int64_t *sizes, uint32_t word)
{
    int32_t words[MOST_FORMULAS];
    bucket_evaluate(bucket, sizes, word, words);
    return words[word - 1];
}

/* Bit i says that the formula depends on range i. */
static unsigned ranges_in(const struct bucket *bucket, uint32_t word)
{
    uint8_t ranges[MOST_FORMULAS];
    for (uint32_t i = 0; i < word; i++) {
        const struct formula *formula = &bucket->formulas[i];
        ranges[i] = formula->op == FORMULA_NUMBER ? 0
                    : formula->op == FORMULA_SIZE ? (uint8_t)(1U << (int)formula->number)
                                                  : ranges[formula->a] | ranges[formula->b];
    }
    return ranges[word - 1];
}

/* An input's dimension never shrinks as a size grows. This lowers the size to the largest that it allows. */
static void narrow_down(const struct bucket *bucket, uint32_t word, int64_t dimension, int64_t *sizes)
{
    unsigned ranges = ranges_in(bucket, word);
    if (__builtin_popcount(ranges) != 1)
        return;
    const struct size_range *range = &bucket->ranges[__builtin_ctz(ranges)];
    int64_t *size = &sizes[__builtin_ctz(ranges)], low = 0, high = (*size - range->least) / range->step;
    while (low < high) {
        int64_t middle = high - (high - low) / 2;
        *size = range->least + middle * range->step;
        if (word_at(bucket, sizes, word) <= dimension)
            low = middle;
        else
            high = middle - 1;
    }
    *size = range->least + low * range->step;
}

static bool has_room(const struct plan_tensor *input, const struct plan_shape *shape)
{
    bool has = shape->rank == input->rank;
    for (int axis = 0; has && axis < shape->rank; axis++)
        has = input->words[axis] ? shape->dims[axis] <= input->dims[axis]
                                 : shape->dims[axis] == input->dims[axis];
    return has;
}

bool plan_find_sizes(const struct plan_program *program, const struct plan_shape *shapes, int64_t *sizes)
{
    const struct plan_tensor *inputs = program->inputs;
    for (uint32_t i = 0; i < program->n_inputs; i++)
        if (shapes[i].given && !has_room(&inputs[i], &shapes[i]))
            return false;
    bucket_largest_sizes(&program->bucket, sizes);
    for (int checking = 0; checking < 2; checking++)
        for (uint32_t i = 0; i < program->n_inputs; i++)
            for (int axis = 0; shapes[i].given && axis < inputs[i].rank; axis++) {
                uint32_t word = inputs[i].words[axis];
                if (word && !checking)
                    narrow_down(&program->bucket, word, shapes[i].dims[axis], sizes);
                else if (word && word_at(&program->bucket, sizes, word) != shapes[i].dims[axis])
                    return false;
            }
    return true;
}

/* No formula can take a copy outside the tensor. */
struct plan_tensor plan_live_tensor(const struct plan_tensor *tensor, const int32_t *words)
{
    struct plan_tensor live = *tensor;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->words[axis] && words[tensor->words[axis] - 1] < tensor->dims[axis])
            live.dims[axis] = words[tensor->words[axis] - 1] > 0 ? words[tensor->words[axis] - 1] : 0;
    return live;
}

/* The dimensions that an axis has in one program, or in several in a row. */
struct interval {
    int64_t least, most, step;
};

static struct interval interval_of(const struct plan_program *program, uint32_t input, int axis)
{
    const struct bucket *bucket = &program->bucket;
    const struct plan_tensor *tensor = &program->inputs[input];
    uint32_t word = tensor->words[axis];
    if (!word)
        return (struct interval){tensor->dims[axis], tensor->dims[axis], 1};
    int64_t least[MOST_RANGES], next[MOST_RANGES], most[MOST_RANGES];
    bucket_largest_sizes(bucket, most);
    for (uint32_t i = 0; i < bucket->n_ranges; i++)
        next[i] = (least[i] = bucket->ranges[i].least) + bucket->ranges[i].step;
    int64_t first = word_at(bucket, least, word), step = word_at(bucket, next, word) - first;
    return (struct interval){first, word_at(bucket, most, word),
                             step > 1 && __builtin_popcount(ranges_in(bucket, word)) == 1 ? step : 1};
}

/* The longest run of the axis's dimensions that starts after `last`. Its least is negative if there is none.
 */
static struct interval next_interval(const struct plan *plan, uint32_t input, int axis, int64_t last)
{
    struct interval run = {-1};
    for (uint32_t round = 0; round <= plan->n_programs; round++) {
        int64_t before = run.most;
        for (uint32_t k = 0; k < plan->n_programs; k++) {
            struct interval own = interval_of(&plan->programs[k], input, axis);
            int64_t step = own.step > run.step ? own.step : run.step;
            if (!round && own.least > last && (run.least < 0 || own.least < run.least))
                run = own;
            else if (round && run.least >= 0 && own.least <= run.most + step && own.most > run.most)
                run = (struct interval){run.least, own.most, step};
        }
        if (round && run.most == before)
            break;
    }
    return run;
}

static void append_axis(struct failure *failure, const struct plan *plan, uint32_t input, int axis)
{
    const char *separator = axis ? ", " : "";
    for (struct interval run = next_interval(plan, input, axis, -1); run.least >= 0;
         run = next_interval(plan, input, axis, run.most > run.least ? run.most : run.least)) {
        failure_append(failure, "%s%" PRId64, separator, run.least);
        if (run.most > run.least)
            failure_append(failure, "..%" PRId64, run.most);
        if (run.step > 1)
            failure_append(failure, " in steps of %" PRId64, run.step);
        separator = " or ";
    }
}

void plan_append_ranges(struct failure *failure, const struct plan *plan)
{
    for (uint32_t i = 0; i < plan_count_inputs(plan->programs); i++) {
        failure_append(failure, " %s[", plan->programs->inputs[i].name);
        for (int axis = 0; axis < plan->programs->inputs[i].rank; axis++)
            append_axis(failure, plan, i, axis);
        failure_append(failure, "]");
    }
}

static bool has_valid_formulas(const struct bucket *bucket)
{
    bool valid = bucket->n_ranges <= MOST_RANGES && bucket->n_formulas <= MOST_FORMULAS;
    for (uint32_t i = 0; valid && i < bucket->n_ranges; i++) {
        const struct size_range *range = &bucket->ranges[i];
        valid = memchr(range->name, 0, sizeof range->name) && range->least >= 0 &&
                range->least <= range->most && range->most <= INT32_MAX && range->step >= 1 &&
                range->step <= INT32_MAX && (range->most - range->least) % range->step == 0;
    }
    for (uint32_t i = 0; valid && i < bucket->n_formulas; i++) {
        const struct formula *formula = &bucket->formulas[i];
        valid = formula->op == FORMULA_NUMBER ||
                (formula->op == FORMULA_SIZE
                     ? formula->number >= 0 && formula->number < bucket->n_ranges
                     : formula->op < FORMULA_OP_COUNT && formula->a < i && formula->b < i);
    }
    return valid;
}

bool plan_check_bucket(const struct plan_program *program, struct failure *failure)
{
    const struct bucket *bucket = &program->bucket;
    if (!has_valid_formulas(bucket) || (bucket->n_ranges && program->rows))
        return failure_set(failure, MPC_ERROR_PLAN, "the ranges or their formulas are not valid");
    for (uint64_t i = 0; i < (uint64_t)program->n_inputs + program->n_outputs; i++) {
        const struct plan_tensor *tensor =
            i < program->n_inputs ? &program->inputs[i] : &program->outputs[i - program->n_inputs];
        bool valid = !tensor->holds_sizes ||
                     (i + 1 == program->n_inputs && bucket->n_ranges && tensor->dtype == MPC_I32 &&
                      tensor->rank == 1 && tensor->dims[0] == bucket->n_formulas);
        for (int axis = 0; axis < PLAN_MAX_RANK; axis++)
            valid &=
                tensor->words[axis] <=
                (axis < tensor->rank && bucket->n_ranges && !tensor->holds_sizes ? bucket->n_formulas : 0);
        if (!valid)
            return failure_set(failure, MPC_ERROR_PLAN, "'%s' does not fit its program's ranges",
                               tensor->name);
    }
    return !bucket->n_ranges || program->follows || plan_count_inputs(program) < program->n_inputs ||
           failure_set(failure, MPC_ERROR_PLAN, "a program with ranges has no input for its sizes");
}
