/* All that one command has measured of a model: its variants, and the launches of the first of them.
 * Plain data, from which findings, tables and charts follow. A figure that cannot be had is NaN. */
#ifndef COMPILER_ANALYSIS_REPORT_STUDY_H
#define COMPILER_ANALYSIS_REPORT_STUDY_H

#include "compiler/analysis/report/profile.h"
#include "compiler/analysis/report/sides.h"
#include "compiler/analysis/report/timing.h"
#include "compiler/compile.h"

enum mode { MODE_EAGER, MODE_EAGER_GRAPH, MODE_COMPILED, MODE_COUNT };

struct measurement {
    struct timing timing;
    double load_seconds; /* from a plan (or its file) to an executor that is ready to run */
    double launches, cast_launches;
    double without_casts; /* the steady state with the cast launches left out */
    double device_bytes, arena_bytes, live_bytes;
};

/* One way to compile the model. */
struct variant {
    enum precision precision; /* as asked for */
    enum precision math;      /* of most of its contractions */
    enum tune_level tune;
    int64_t batch;        /* the rows of its first input */
    const char *settings; /* swept parameters other than the batch, such as "size=32"; "" for none */
    const char *without;  /* the pass that is switched off, or without_loss_scaling; "" for none */
    const char *error;    /* why it has no figures, or NULL */
    double output_error;  /* the largest of its outputs', against strict FP32; measured where precisions are
                             compared */

    /* Reading the model is not part of these. `compile` is with the caches as they were. */
    struct compile_seconds compile, cold, cached;
    struct measurement modes[MODE_COUNT];
};

extern const char without_loss_scaling[];

struct study {
    const char *model, *target, *device;
    bool on_gpu, training;
    bool has_source; /* a PLAN does not record how it was tuned */
    struct version versions[VERSION_COUNT];
    LIST(struct variant) variants;
    const struct profile *profile; /* may be NULL */
    LIST(const struct source_file *) sources;
    struct sides sides; /* may have none */
};

void study_release(struct study *study);

/* With every figure absent. */
struct variant variant_absent(void);

static inline double variant_seconds(const struct variant *variant, enum mode mode)
{
    return variant->modes[mode].timing.steady.median;
}

static inline bool variant_is_narrow(const struct variant *variant)
{
    return variant->math == PRECISION_FP16 || variant->math == PRECISION_BF16 ||
           variant->math == PRECISION_FP8;
}

/* The runs after which `compile_seconds` are paid for, against a mode; infinite when compiled is no faster.
 */
double break_even_runs(const struct variant *variant, enum mode against, double compile_seconds);

/* The ways in which two variants can differ. */
enum { AXIS_PRECISION = 1, AXIS_BATCH = 2, AXIS_TUNE = 4, AXIS_SETTINGS = 8, AXIS_WITHOUT = 16 };

unsigned variant_differences(const struct variant *a, const struct variant *b);
/* The axes along which any variants differ. */
unsigned study_axes(const struct study *study);
/* Such as "fp16, batch 4": the variant's values on these axes, or its precision if there are none. */
const char *variant_name(const struct variant *variant, unsigned axes, struct arena *arena);

const char *mode_name(enum mode mode); /* "eager in a CUDA graph" */
const char *tune_name(enum tune_level level);
/* "mpc 0.1.0, CUDA 13.0, ...". */
const char *study_versions(const struct study *study, struct arena *arena);

#endif
