/* Steps that stop after their live rows: what their kernels are given, and the sizes that they are judged at.
 */
#ifndef COMPILER_CODEGEN_LIVE_COUNT_H
#define COMPILER_CODEGEN_LIVE_COUNT_H

#include "runtime/plan/contraction.h"

/* An estimate or a timing is the mean over so many counts, since the best tile for just one suits no other.
 */
enum { LIVE_SAMPLES = 4 };

static inline int count_live_samples(const struct live_count *live)
{
    return live->word ? LIVE_SAMPLES : 1;
}

/* The live part of `total` in a sample; all of it without a count. */
int64_t live_sample(const struct live_count *live, int64_t total, int sample);
/* Cuts q, k, v and o to a sample's entries and length. */
struct attention_description live_attention_sample(const struct attention_description *attention, int sample);

#endif
