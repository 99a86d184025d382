/* A calibration in the tuning file or the cache. A later compile of the same model, weights and samples skips
 * the check, and makes the same plan whether or not it has a GPU. */
#ifndef COMPILER_ANALYSIS_CALIBRATION_OUTCOME_H
#define COMPILER_ANALYSIS_CALIBRATION_OUTCOME_H

#include "compiler/analysis/calibration/calibration.h"
#include "compiler/compile.h"

/* `samples` is as in samples_make. */
const char *outcome_key(const struct graph *graph, const struct compile_options *options,
                        const struct tensor *samples, size_t most_batches, double tolerance,
                        struct arena *arena);
/* Fills in all but the input ranges, and pins the graph's layers. False if nothing is stored, or after an
 * error. */
bool outcome_load(const char *key, struct graph *graph, const char *tuning_path,
                  struct calibration *calibration, struct diag *diag);
bool outcome_save(const char *key, const struct graph *graph, const struct compile_options *options,
                  const struct calibration *calibration, struct diag *diag);

#endif
