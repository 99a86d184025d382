/* The step, as every kernel for attention sees it. runtime/plan/contraction.h gives its meaning. A head's
 * number counts the query heads of the whole batch.
 *
 * Given by attention_source.c
 *     HEADS, ALL_HEADS        query heads, of one batch entry and of all
 *     GROUP                   the query heads that share a head of keys and values
 *     QUERY_COUNT, KEY_COUNT, DEPTH, VALUE_DEPTH, SCALE, CAUSAL
 *     HAS_BIAS, HAS_OFFSET, HAS_KEEP, HAS_STATISTICS, HAS_BIAS_GRADIENT
 *     STOPS_EARLY             forward only: just the live entries of the batch are computed (template.h)
 *     UNPADDED                and each has LIVE_LENGTH tokens, right after those of the entry before it
 *     TF32                    an element is two f16, and strides count those
 *     INDEX                   a type that holds any offset in an operand
 * and for each operand, here the bias
 *     BIAS_BATCH, BIAS_HEAD, BIAS_ROW, BIAS_COLUMN    strides
 *     BIAS_PERIOD             the batch entries after which it repeats
 *     BIAS_GROUP              the query heads that share one of its heads
 *     BIAS_PAIRED             two adjacent columns are one access */

/* Those that the step lacks are null. The backward step reads `given_o` and `lse`, which the forward one
 * wrote to `o` and `statistics`. */
typedef struct {
    const f16 *q, *k, *v, *given_o, *d_o;
    const float *lse;
    const f16 *bias;
    const float *offsets;
    const f16 *keep;
    f16 *o;
    float *statistics;
    f16 *dq, *dk, *dv, *d_bias;
    float *workspace;
    int warp;
    int live_heads, length; /* from TAKE_SIZES */
} context;

/* Constants, unless the step stops early. */
#define HEADS_OF(given) (STOPS_EARLY ? (given)->live_heads : ALL_HEADS)
#define QUERIES_OF(given) (UNPADDED ? (given)->length : QUERY_COUNT)
#define KEYS_OF(given) (UNPADDED ? (given)->length : KEY_COUNT)

/* For the kernel's own body. */
#define TAKE_SIZES(given)                                                                                    \
    ((given).length = LIVE_LENGTH,                                                                           \
     (given).live_heads = HEADS * (UNPADDED ? LIVE_PART(ALL_HEADS / HEADS * QUERY_COUNT) / (given).length    \
                                            : LIVE_PART(ALL_HEADS / HEADS)))

/* NAME is that of the tensor's strides. */
#define ENTRY_OF(NAME, head)                                                                                 \
    (NAME##_PERIOD * HEADS < ALL_HEADS ? (unsigned)(head) / HEADS % NAME##_PERIOD : (unsigned)(head) / HEADS)
#define HEAD_OF(tensor, NAME, head)                                                                          \
    (tensor + ((INDEX)ENTRY_OF(NAME, head) * NAME##_BATCH +                                                  \
               (INDEX)((unsigned)(head) % HEADS / NAME##_GROUP) * NAME##_HEAD))

/* The same for the context's q, k, v or o, which may be unpadded. */
#define TOKENS_OF(given, tensor, NAME, head)                                                                 \
    (UNPADDED ? (given)->tensor + ((INDEX)((unsigned)(head) / HEADS * (given)->length) * NAME##_ROW +        \
                                   (INDEX)((unsigned)(head) % HEADS / NAME##_GROUP) * NAME##_HEAD)           \
              : HEAD_OF((given)->tensor, NAME, head))

DEVICE int least(int a, int b)
{
    return a < b ? a : b;
}

/* Queries past the end repeat the last. */
DEVICE float offset_of(const context *given, int head, int query)
{
    return HAS_OFFSET ? HEAD_OF(given->offsets, OFFSET, head)[least(query, QUERY_COUNT - 1) * OFFSET_ROW] : 0;
}

/* Rounds a score as FP32 does where the offset is still part of the bias. */
DEVICE float rounded_at(float score, float offset)
{
    return HAS_OFFSET ? score + offset - offset : score;
}
