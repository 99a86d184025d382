/* The outline of a plan with several programs. A model's settings may hold lists, as in `batch=1,8,32`, and
 * each combination of them is a shape. So is each bucket that its ranges are cut into. A training plan may
 * have the entry `evaluate`, at the same shapes. The model is read for each program, without its weights, to
 * learn its inputs and outputs. */
#ifndef COMPILER_SHAPES_OUTLINE_H
#define COMPILER_SHAPES_OUTLINE_H

#include "frontend/model.h"
#include "runtime/plan/plan.h"

enum { MAX_SHAPES = 256 };

struct shape {
    struct setting *settings; /* as many as the model's options have, each with one value */
    const char *name;         /* "batch=8 seq=64" */
    const char *obstacle;     /* why it takes no smaller batch; may be NULL */
    const char *entry;        /* see model_options */
    bool evaluates;           /* see model_options */
};

struct outline {
    struct shape *shapes; /* one for each program; NULL for a plan of one unnamed program without ranges */
    struct plan plan;     /* its programs have only an entry, inputs, outputs and rows */
    struct arena arena;
};

/* `model->evaluate` asks for that entry after the step. Of the entries that a model declares, it takes
 * `model->entry`, or else the first or with `every_entry` all. `outline` starts as zeros, and must be
 * released even after an error. */
bool outline_model(const char *path, const struct model_options *model, bool every_entry,
                   struct outline *outline, struct diag *diag);
void outline_release(struct outline *outline);

#endif
