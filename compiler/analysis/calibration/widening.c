/* Starts from a uniform assignment that passes, and narrows whole ranges of candidates, halving those that
 * fail. The least suspect half goes first, so a good ranking costs log n tests and a bad one k log n for k
 * culprits. Each accepted step was tested, so nothing rests on the error growing as layers narrow. */
#include "compiler/analysis/calibration/widening.h"

#include "base/memory.h"

#include <math.h>
#include <stdlib.h>

struct stage {
    struct widening *search;
    size_t *members; /* the candidates that are still wide */
    enum width from, to;
    int tests_left;
    bool broken;
};

static void assign(const struct stage *stage, size_t begin, size_t end, enum width width)
{
    for (size_t i = begin; i < end; i++)
        stage->search->widths[stage->members[i]] = width;
}

static void record_failure(const struct stage *stage, size_t begin, size_t end, double error)
{
    for (size_t i = begin; i < end; i++) {
        stage->search->errors[stage->members[i]] = error;
        stage->search->company[stage->members[i]] = end - begin - 1;
    }
}

/* Returns whether all of the range is narrow now. `known` is the error that narrowing it gives, or NaN. */
static bool narrow(struct stage *stage, size_t begin, size_t end, double known)
{
    struct widening *search = stage->search;
    if (begin == end)
        return true;
    double error = known;
    if (isnan(known)) {
        if (stage->broken || stage->tests_left-- <= 0)
            return false;
        assign(stage, begin, end, stage->to);
        error = search->test(search->context);
        if (error <= search->tolerance)
            return true;
        assign(stage, begin, end, stage->from);
        stage->broken = isnan(error);
    }
    record_failure(stage, begin, end, error);
    if (end - begin > 1) {
        size_t middle = begin + (end - begin) / 2;
        narrow(stage, begin, middle, narrow(stage, middle, end, NAN) ? error : NAN);
    }
    return false;
}

static bool run_stage(struct widening *search, enum width from, enum width to, double known)
{
    struct stage stage = {search, allocate(search->count, sizeof(size_t)), from, to, search->budget};
    size_t count = 0;
    for (size_t i = 0; i < search->count; i++)
        if (search->widths[i] == from)
            stage.members[count++] = i;
    narrow(&stage, 0, count, known);
    free(stage.members);
    return !stage.broken;
}

static double test_uniform(struct widening *search, enum width width)
{
    for (size_t i = 0; i < search->count; i++)
        search->widths[i] = width;
    return search->test(search->context);
}

static bool search_down_to(struct widening *search, enum width narrowest, double first_error)
{
    double error = test_uniform(search, WIDTH_TF32);
    if (error <= search->tolerance)
        return run_stage(search, WIDTH_TF32, narrowest, first_error);
    return !isnan(error) && test_uniform(search, WIDTH_FP32) <= search->tolerance &&
           run_stage(search, WIDTH_FP32, narrowest, first_error) &&
           run_stage(search, WIDTH_FP32, WIDTH_TF32, NAN);
}

bool widening_search(struct widening *search, double first_error)
{
    if (!search->has_fp8)
        return search_down_to(search, WIDTH_AUTO, first_error);
    double error = test_uniform(search, WIDTH_FP16);
    if (error <= search->tolerance)
        return run_stage(search, WIDTH_FP16, WIDTH_AUTO, first_error);
    return !isnan(error) && search_down_to(search, WIDTH_FP16, error) &&
           run_stage(search, WIDTH_FP16, WIDTH_AUTO, NAN);
}
