#include "compiler/codegen/live_count.h"

#include "base/memory.h"

/* The samples are spread evenly, as far to both sides of the mean as the capacity allows. */
int64_t live_sample(const struct live_count *live, int64_t total, int sample)
{
    if (!live->word)
        return total;
    int64_t reach = MIN(live->mean, live->capacity - live->mean);
    int64_t count = live->mean + reach * (2 * sample + 1 - LIVE_SAMPLES) / LIVE_SAMPLES;
    return total / live->capacity * MAX(count, 1);
}

struct attention_description live_attention_sample(const struct attention_description *attention, int sample)
{
    struct attention_description cut = *attention;
    struct contraction_tensor *tensors[] = {&cut.q, &cut.k, &cut.v, &cut.o};
    const int64_t *q = attention->q.dims;
    int64_t length = live_sample(&cut.length, q[2], sample);
    int64_t entries = cut.length.word ? divide_up(live_sample(&cut.live, q[0] * q[2], sample), length)
                                      : live_sample(&cut.live, q[0], sample);
    for (size_t i = 0; i < COUNT_OF(tensors); i++) {
        tensors[i]->dims[0] = MIN(entries, tensors[i]->dims[0]);
        tensors[i]->dims[2] = cut.length.word ? length : tensors[i]->dims[2];
    }
    return cut;
}
