/* The samples that a command gives to calibration, and what it says of the outcome. */
#ifndef COMPILER_CLI_CALIBRATION_H
#define COMPILER_CLI_CALIBRATION_H

#include "compiler/analysis/calibration/calibrate.h"
#include "compiler/cli/session.h"

#include <jansson.h>

/* The files of --calibrate, else those of --input. An input without a value takes --calibrate's first batch.
 */
bool session_samples(struct session *session, struct calibration_request *request);
/* NULL for a PLAN, and for a model that was not checked. */
const struct calibration *session_calibration(const struct session *session);
/* Says how --calibrate went, and warns of a plan that misses its bound. */
void note_calibration(const struct session *session);

/* These accept NULL, for a model that was not calibrated. */
void print_checked(const struct calibration *calibration, bool training, FILE *stream);
void print_quantized(const struct quantized_error *quantized, FILE *stream);
void print_widened_layers(const struct calibration *calibration);
json_t *calibration_json(const struct calibration *calibration);

#endif
