/* The softmax of both forward kernels, on the accumulators of wgmma or mma.sync.
 *
 * A thread holds two rows, 8 apart. Of each octet of 8 keys it has two adjacent ones: score 4 i + 2 r + c is
 * in its row r, and belongs to key 8 i + 2 (lane % 4) + c. So four lanes share a row. */

enum {
    KEY_OCTETS = KEYS / 8,
    LAST_KEYS = KEY_COUNT - (KEY_TILES - 1) * KEYS, /* in the last tile */
    BIAS_ROWS = BIAS_ROW ? 2 : 1
};

/* Without a bias, a positive scale can wait until the exponent is taken. */
#define SCALES_LATE (!HAS_BIAS && SCALE > 0)
#define LATE_SCALE (SCALES_LATE ? SCALE : 1.0f)
#define TO_EXPONENT (LOG2_E * LATE_SCALE)

/* A thread's part of a tile of queries. */
typedef struct {
    int first, row;           /* the warp's first query, and the thread's */
    int is_live;              /* whether the warp has any */
    int keys;                 /* that they meet */
    float maximum[2], sum[2]; /* so far: of a row's scores, and of this thread's exponentials in it */
    float fading[2];          /* what the latest maximum makes of earlier keys' weights */
    float offset[2], output[OUTPUTS];
} query_rows;

/* A thread's pairs of one tile of the bias and the dropout mask. In TF32, a pair is two words. */
typedef struct {
    unsigned bias[BIAS_ROWS][KEY_OCTETS << TF32], keep[2][KEY_OCTETS];
} tile_masks;

/* This thread's pairs from one row of the bias or the dropout mask. */
DEVICE void load_mask_row(unsigned *pairs, const f16 *row, int stride, int paired, int key_tile)
{
    int first = key_tile * KEYS + lane() % 4 * 2;
    row += (i64)first * stride;
    FOR_UNROLLED (i, KEY_OCTETS) {
        int left = 8 * i + 8 <= LAST_KEYS ? 2 : KEY_COUNT - first - 8 * i;
        if (TF32) {
            EACH (2)
                pairs[2 * i + l] = l < left ? *(const unsigned *)(row + (i64)(8 * i + l) * stride) : 0;
            continue;
        }
        unsigned second;
        pairs[i] = 0;
        if (left > 0)
            load_early(paired ? 4 : 2, &pairs[i], row + (i64)8 * i * stride);
        if (!paired && left > 1) {
            load_early(2, &second, row + (i64)(8 * i + 1) * stride);
            pairs[i] |= second << 16;
        }
    }
}

/* Queries past the end repeat the last. */
DEVICE void load_masks(tile_masks *masks, const context *given, const query_rows *rows, int head,
                       int key_tile)
{
    FOR_UNROLLED (r, 2) {
        i64 row = least(rows->row + 8 * r, QUERY_COUNT - 1);
        if (HAS_BIAS && !STAGES_BIAS && r < BIAS_ROWS)
            load_mask_row(masks->bias[r % BIAS_ROWS], HEAD_OF(given->bias, BIAS, head) + row * BIAS_ROW,
                          BIAS_COLUMN, BIAS_PAIRED, key_tile);
        if (HAS_KEEP)
            load_mask_row(masks->keep[r], HEAD_OF(given->keep, KEEP, head) + row * KEEP_ROW, KEEP_COLUMN,
                          KEEP_PAIRED, key_tile);
    }
}

DEVICE float bias_of(const tile_masks *masks, int score)
{
    const unsigned *row = masks->bias[score / 2 % BIAS_ROWS];
    return !HAS_BIAS ? 0
           : TF32    ? float_from_bits(row[score / 4 * 2 + score % 2])
                     : unpack(row[score / 4], score % 2);
}

/* The tiles of keys that the queries before `end` see. */
DEVICE int tiles_seen(const context *given, int end)
{
    const int all = KEY_TILES > 1 ? (unsigned)(KEYS_OF(given) + KEYS - 1) / KEYS : 1;
    const int tiles = UNPADDED ? all : KEY_TILES;
    return CAUSAL && KEY_TILES > 1 ? least((unsigned)(end + KEYS - 1) / KEYS, tiles) : tiles;
}

/* The output is left as it is unless the first product `accumulates`. */
DEVICE void start_rows(query_rows *rows, const context *given, int head, int first, int is_live,
                       int accumulates)
{
    rows->is_live = is_live;
    rows->keys = KEYS_OF(given);
    rows->first = first;
    rows->row = first + lane() / 4;
    FOR_UNROLLED (r, 2) {
        rows->maximum[r] = -INFINITE, rows->sum[r] = 0;
        rows->offset[r] = offset_of(given, head, rows->row + 8 * r);
    }
    if (accumulates)
        FOR_UNROLLED (i, OUTPUTS)
            rows->output[i] = 0;
}

/* Writes any statistics, and gives what each row's output is multiplied by. A query that sees no key gets
 * zeros. */
DEVICE void finish_rows(float factor[2], const context *given, const query_rows *rows, int head)
{
    FOR_UNROLLED (r, 2) {
        float sum = rows->sum[r] + shuffle_float(rows->sum[r], 1);
        sum += shuffle_float(sum, 2);
        factor[r] = sum == 0 ? 0 : quick_divide(1, sum);
        if (HAS_STATISTICS && lane() % 4 == 0 && rows->row + 8 * r < QUERY_COUNT)
            given->statistics[(i64)head * QUERY_COUNT + rows->row + 8 * r] =
                rows->maximum[r] * LATE_SCALE + logf(sum);
    }
}

/* Those past the last key, and in causal attention those past the query. */
DEVICE void hide_keys(float *scores, const query_rows *rows, int key_tile)
{
    const int is_whole = UNPADDED ? (key_tile + 1) * KEYS <= rows->keys : key_tile < KEY_TILES - 1;
    const int keys = UNPADDED ? rows->keys : KEY_COUNT;
    if (is_whole && !(CAUSAL && (key_tile + 1) * KEYS > rows->first))
        return;
    FOR_UNROLLED (r, 2) {
        int end = CAUSAL && rows->row + 8 * r < keys ? rows->row + 8 * r + 1 : keys;
        int left = end - key_tile * KEYS - lane() % 4 * 2;
#pragma unroll
        for (int i = CAUSAL || UNPADDED ? 0 : LAST_KEYS / 8; i < KEY_OCTETS; i++)
            FOR_UNROLLED (c, 2)
                scores[4 * i + 2 * r + c] = 8 * i + c < left ? scores[4 * i + 2 * r + c] : -INFINITE;
    }
}

/* Returns what to subtract from the row's scores, and rescales its sum. The maximum ignores a
 * NaN, which still reaches the sum. */
DEVICE float update_maximum(const float *scores, query_rows *rows, int r)
{
    float even = scores[2 * r], odd = scores[2 * r + 1];
#pragma unroll
    for (int i = 1; i < KEY_OCTETS; i++)
        even = fmaxf(even, scores[4 * i + 2 * r]), odd = fmaxf(odd, scores[4 * i + 2 * r + 1]);
    float largest = fmaxf(even, odd);
    largest = fmaxf(largest, shuffle_float(largest, 1));
    largest = fmaxf(largest, shuffle_float(largest, 2));
    if (KEY_TILES > 1)
        largest = fmaxf(largest, rows->maximum[r]);
    float shift = largest == -INFINITE ? 0 : largest;
    if (KEY_TILES > 1) {
        rows->fading[r] = quick_exp2((rows->maximum[r] - shift) * TO_EXPONENT);
        rows->sum[r] *= rows->fading[r];
    }
    rows->maximum[r] = largest;
    return shift;
}

/* A bias may be so large that its product with LOG2_E would overflow, so with one the subtraction comes
 * first. */
DEVICE float exponential(float score, float shift)
{
    return quick_exp2(SCALES_LATE ? fmaf(score, TO_EXPONENT, -shift * TO_EXPONENT)
                                  : (score - shift) * TO_EXPONENT);
}

/* Turns the scores into probabilities that are not yet divided by the rows' sums. */
DEVICE void exponentiate(float *scores, query_rows *rows, const tile_masks *masks, int key_tile)
{
    if (!SCALES_LATE)
        FOR_UNROLLED (i, KEYS / 2)
            scores[i] = fmaf(scores[i], SCALE, bias_of(masks, i));
    if (HAS_OFFSET && (rows->offset[0] != 0 || rows->offset[1] != 0)) /* which is rare */
        FOR_UNROLLED (i, KEYS / 2)
            scores[i] = rounded_at(scores[i], rows->offset[i / 2 % 2]);
    hide_keys(scores, rows, key_tile);
    float shift[2] = {update_maximum(scores, rows, 0), update_maximum(scores, rows, 1)};
    FOR_UNROLLED (i, 2 * KEY_OCTETS) {
        float *pair = scores + 2 * i;
        EACH (2)
            pair[l] = exponential(pair[l], shift[i % 2]);
        rows->sum[i % 2] += pair[0] + pair[1];
        EACH (2 * HAS_KEEP)
            pair[l] *= unpack(masks->keep[i % 2][i / 2], l);
    }
}

/* Readies both sides of the product with the values: its first operand, and what earlier keys gave. */
DEVICE void pack_probabilities(unsigned (*probabilities)[4], const float *scores, query_rows *rows)
{
    if (KEY_TILES > 1)
        EACH (OUTPUTS)
            rows->output[l] *= rows->fading[l / 2 % 2];
    FOR_UNROLLED (i, 2 * KEY_OCTETS)
        if (TF32) /* the product takes an octet's even keys first */
            EACH (2)
                probabilities[i / 2][i % 2 + 2 * l] = round_to_tf32(bits_from_float(scores[2 * i + l]));
        else
            probabilities[i / 4][i % 4] = pack(scores[2 * i], scores[2 * i + 1]);
}

DEVICE void run_softmax(unsigned (*probabilities)[4], float *scores, query_rows *rows,
                        const tile_masks *masks, int key_tile)
{
#pragma unroll
    for (int i = 2 * KEY_OCTETS; i < 4 * VALUE_STEPS; i++)
        probabilities[i / 4][i % 4] = 0;
    if (rows->is_live) {
        exponentiate(scores, rows, masks, key_tile);
        pack_probabilities(probabilities, scores, rows);
    } else {
        /* Any bits do for rows that are not stored. These need no registers beyond those of the scores. */
        FOR_UNROLLED (i, 2 * KEY_OCTETS)
            probabilities[i / 4][i % 4] = bits_from_float(scores[i]);
    }
}
