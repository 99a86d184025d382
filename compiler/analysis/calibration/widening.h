/* The search for the narrowest assignment of widths that passes a test, in few tests. */
#ifndef COMPILER_ANALYSIS_CALIBRATION_WIDENING_H
#define COMPILER_ANALYSIS_CALIBRATION_WIDENING_H

#include <stdbool.h>
#include <stddef.h>

enum width { WIDTH_AUTO, WIDTH_FP16, WIDTH_TF32, WIDTH_FP32 };

struct widening {
    size_t count;       /* of candidates, the likeliest culprit first */
    enum width *widths; /* the assignment under test, and in the end the result */
    double *errors;     /* for each candidate, the error of the last test that failed to narrow it */
    size_t *company;    /* and how many others that test narrowed as well */
    double tolerance;
    int budget; /* of tests for each stage; when it runs out, what is left stays wide */
    /* The error of the present widths. NaN ends the search. */
    double (*test)(void *context);
    void *context;
    bool has_fp8; /* WIDTH_AUTO is FP8, and only then is WIDTH_FP16 used */
};

/* For candidates that fail with `first_error` while all are WIDTH_AUTO. False when they fail in fp32 too, or
 * a test gave NaN. */
bool widening_search(struct widening *search, double first_error);

#endif
