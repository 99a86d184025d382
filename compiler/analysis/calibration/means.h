/* The mean of each input channel of the layers with a bias, which the fp8 pass corrects by them. */
#ifndef COMPILER_ANALYSIS_CALIBRATION_MEANS_H
#define COMPILER_ANALYSIS_CALIBRATION_MEANS_H

#include "passes/precision/ranges.h"

#include <jansson.h>

/* Gives those layers' ranges means of zero, which the arena owns. */
void means_request(const struct graph *graph, struct range *ranges, struct arena *arena);
/* Takes in a value of a cut graph (probe.h), if it is the input of such a layer. */
void means_observe(const struct graph *cut, const struct node *node, const struct tensor *value,
                   struct range *ranges);

json_t *means_to_json(const struct graph *graph, const struct range *ranges);
/* Entries that do not fit the graph are passed over. */
void means_from_json(const json_t *json, const struct graph *graph, struct range *ranges,
                     struct arena *arena);

#endif
