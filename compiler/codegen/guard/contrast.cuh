/* The guard's test of an input's contrast along one axis (passes/precision/guard.h). Each thread takes a row,
 * or a band of them, and reads scattered pairs of its elements until they show enough contrast. Most rows
 * need only a few. Every block reads the same pairs, so all of them reach the same verdict.
 *
 * Given: FOR_CONTRASTS(ACTION), which lists ACTION(operand, type, to_float, rows, outer, length, inner,
 * least, mean_square). The four sizes are the input's shape, and may use LIVE_SIZE. */

enum { CONTRAST_PAIRS = 256, PAIRS_AT_ONCE = 4 };

#define LIVE_SIZE(operand, word) ((const int *)operands[operand])[word]

DEVICE int scattered(unsigned number, unsigned step, int count)
{
    return (int)((u64)(number * step) * (unsigned)count >> 32);
}

/* A band of zeros passes, since rounding changes all of its results alike. So does one with a NaN. */
#define TEST_CONTRAST(operand, type, to_float, rows, outer, length, inner, least, mean_square)               \
    {                                                                                                        \
        const type *values = (const type *)operands[operand];                                                \
        int bands = (rows) < THREADS ? (rows) : THREADS, row = (outer) * (length) * (inner);                 \
        if (THREAD < bands && row && (length) > 1) {                                                         \
            int first = (int)((i64)THREAD * (rows) / bands),                                                 \
                end = (int)((i64)(THREAD + 1) * (rows) / bands);                                             \
            float sum = 0, largest = 0, enough = CONTRAST_PAIRS * (least);                                   \
            for (unsigned pair = 1; pair <= CONTRAST_PAIRS && sum < enough; pair += PAIRS_AT_ONCE)           \
                EACH (PAIRS_AT_ONCE) {                                                                       \
                    int at = first * row + scattered(pair + l, 0x9E3779B9u, (end - first) * row);            \
                    int place = at / (inner) % (length);                                                     \
                    int other = (place + 1 + scattered(pair + l, 0x6A09E667u, (length)-1)) % (length);       \
                    float a = to_float(values[at]), b = to_float(values[at + (other - place) * (inner)]);    \
                    sum += (a - b) * (a - b) / fmaxf(fmaxf(a * a, b * b), mean_square);                      \
                    largest = fmaxf(largest, fabsf(a));                                                      \
                }                                                                                            \
            is_faint |= sum < enough && largest > 0;                                                         \
        }                                                                                                    \
    }

DEVICE int lacks_contrast(void **operands)
{
    int is_faint = 0;
    FOR_CONTRASTS(TEST_CONTRAST)
    return is_faint;
}
