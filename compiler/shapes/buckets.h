/* Cuts ranges into buckets. Each is a program, which runs every size in it at the cost of its largest. */
#ifndef COMPILER_SHAPES_BUCKETS_H
#define COMPILER_SHAPES_BUCKETS_H

#include "compiler/shapes/smaller_batches.h"

enum { USUAL_BUCKETS = 12 };

/* Each has as many settings as the model's options. */
typedef LIST(struct setting *) bucket_list;

bool settings_have_ranges(const struct setting *settings, size_t count);
/* Cuts the ranges among `settings` wherever a comparison in the model changes its answer, and then where that
 * saves most work, until there are `most` buckets. A range that comes from a list is not cut for speed. A
 * bucket that the model refuses is left for the caller to report. */
void choose_buckets(struct outliner *outliner, const struct setting *settings, size_t most,
                    bucket_list *buckets);

#endif
