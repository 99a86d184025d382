/* What attention_two_pass_kernel.cuh does to each score, on wgmma's accumulators.
 *
 * Held rows run down, and streamed ones across. A thread has two rows, 8 apart: score 4 i + 2 r + c is in its
 * row r and in column 8 i + 2 (lane % 4) + c. Scores 2 j and 2 j + 1 are pair j. */

enum { LOG_SUM, DELTA, OFFSET, N_STATISTICS };

typedef struct {
    int first, row;                    /* the warp's first row, and the thread's */
    float statistics[N_STATISTICS][2]; /* in the query pass */
} held_rows;

/* Of an even query, in the workspace. */
DEVICE float *statistics_of(const context *given, int head, int query)
{
    return given->workspace + ((i64)head * (QUERY_TILES * STEP) + query) * QUERY_WORDS;
}

/* The four lanes of a row share its columns. */
DEVICE float find_delta(const context *given, int head, int query)
{
    const f16 *outputs = HEAD_OF(given->given_o, O, head) + query * O_ROW,
              *gradients = HEAD_OF(given->d_o, D_O, head) + query * D_O_ROW;
    float delta = 0;
    FOR_UNROLLED (i, (VALUE_DEPTH + 31) / 32) {
        ALIGNED unsigned output[4] = {0}, gradient[4] = {0};
        int column = 32 * i + lane() % 4 * 8;
        if (VALUE_DEPTH % 32 == 0 || column < VALUE_DEPTH) {
            MOVE(16, output, outputs + column);
            MOVE(16, gradient, gradients + column);
        }
        EACH (8)
            delta += unpack(output[l / 2], l % 2) * unpack(gradient[l / 2], l % 2);
    }
    return delta;
}

/* A query that is padding, or sees no key, gets an infinite log-sum-exp, and so probabilities of 0. */
DEVICE void prepare_statistics(const context *given, held_rows *rows, int head)
{
    FOR_UNROLLED (r, 2) {
        int query = least(rows->row + 8 * r, QUERY_COUNT - 1);
        rows->statistics[LOG_SUM][r] = given->lse[(INDEX)head * QUERY_COUNT + query] * LOG2_E;
        rows->statistics[DELTA][r] = find_delta(given, head, query);
        rows->statistics[OFFSET][r] = offset_of(given, head, query);
    }
    FOR_UNROLLED (r, 2) {
        int query = rows->row + 8 * r;
        EACH (2)
            rows->statistics[DELTA][r] += shuffle_float(rows->statistics[DELTA][r], 1 << l);
        if (query >= QUERY_COUNT || rows->statistics[LOG_SUM][r] == -INFINITE)
            rows->statistics[LOG_SUM][r] = INFINITE;
        if (lane() % 4 == 0 && query < QUERY_TILES * STEP)
            EACH (OFFSET + HAS_OFFSET)
                statistics_of(given, head, query & ~1)[2 * l + query % 2] = rows->statistics[l][r];
    }
}

/* One statistic, for the four scores from 4 i on. */
DEVICE void read_statistic(int pass, float found[4], const held_rows *rows, int tile, int statistic, int i)
{
    ALIGNED float columns[2];
    if (pass == KEY_PASS)
        MOVE(8, columns, shared_memory + (tile + 4 * QUERY_WORDS * (8 * i + lane() % 4 * 2) + 8 * statistic));
    EACH (4)
        found[l] = pass == KEY_PASS ? columns[l % 2] : rows->statistics[statistic][l / 2];
}

/* Places past the end repeat the last. */
DEVICE void load_mask(unsigned *pairs, const f16 *mask, int row, int rows, int row_stride, int tile,
                      int columns, int column_stride, int paired)
{
    EACH (STEP / 4) {
        const f16 *line = mask + least(row + l % 2 * 8, rows - 1) * row_stride;
        int column = tile * STEP + l / 2 * 8 + lane() % 4 * 2, whole = columns % STEP == 0;
        if (paired)
            pairs[l] = *(const unsigned *)(line + (whole ? column : least(column, (columns - 1) & ~1)));
        else
            pairs[l] = line[(whole ? column : least(column, columns - 1)) * column_stride] |
                       (unsigned)line[(whole ? column + 1 : least(column + 1, columns - 1)) * column_stride]
                           << 16;
    }
}

/* NAME is BIAS or KEEP. */
#define LOAD_MASK(pass, pairs, mask, NAME, head, row, tile)                                                  \
    (pass == QUERY_PASS ? load_mask(pairs, HEAD_OF(mask, NAME, head), row, QUERY_COUNT, NAME##_ROW, tile,    \
                                    KEY_COUNT, NAME##_COLUMN, NAME##_PAIRED)                                 \
                        : load_mask(pairs, HEAD_OF(mask, NAME, head), row, KEY_COUNT, NAME##_COLUMN, tile,   \
                                    QUERY_COUNT, NAME##_ROW, 0))

/* In place of the scores. */
DEVICE void find_probabilities(int pass, float *scores, const held_rows *rows, const unsigned *bias,
                               int statistics)
{
    FOR_UNROLLED (i, STEP / 8) {
        float log_sum[4], offset[4] = {0}, *four = scores + 4 * i;
        read_statistic(pass, log_sum, rows, statistics, LOG_SUM, i);
        if (HAS_OFFSET)
            read_statistic(pass, offset, rows, statistics, OFFSET, i);
        EACH (4) {
            if (HAS_BIAS)
                four[l] = rounded_at(fmaf(four[l], SCALE, unpack(bias[2 * i + l / 2], l % 2)), offset[l]);
            four[l] = quick_exp2(fmaf(four[l], HAS_BIAS ? LOG2_E : SCALE * LOG2_E, -log_sum[l]));
        }
    }
}

/* Clears the probabilities of keys past the end, and in causal attention of those past the query. */
DEVICE void hide_scores(int pass, float *probabilities, const held_rows *rows, int tile)
{
    int is_ragged = pass == QUERY_PASS && KEY_COUNT % STEP && tile == KEY_TILES - 1;
    int on_diagonal =
        CAUSAL && (pass == QUERY_PASS ? (tile + 1) * STEP > rows->first : tile * STEP < rows->first + 16);
    if (!is_ragged && !on_diagonal)
        return;
    FOR_UNROLLED (r, 2) {
        int row = rows->row + 8 * r, last_key = CAUSAL ? least(row, KEY_COUNT - 1) : KEY_COUNT - 1;
        int edge = (pass == QUERY_PASS ? last_key : row) - tile * STEP - lane() % 4 * 2;
        EACH (STEP / 4) {
            int column = l / 2 * 8 + l % 2;
            float *probability = &probabilities[l / 2 * 4 + 2 * r + l % 2];
            *probability = (pass == QUERY_PASS ? column <= edge : column >= edge) ? *probability : 0;
        }
    }
}

/* Packs p * keep, and ds. */
DEVICE void find_slopes(int pass, unsigned *kept_pairs, unsigned *ds, const float *probabilities,
                        const float *dp, const held_rows *rows, const unsigned *keep, int statistics)
{
    FOR_UNROLLED (i, STEP / 8) {
        float delta[4], kept[4], slope[4];
        read_statistic(pass, delta, rows, statistics, DELTA, i);
        EACH (4) {
            float factor = HAS_KEEP ? unpack(keep[2 * i + l / 2], l % 2) : 1;
            kept[l] = probabilities[4 * i + l] * factor;
            slope[l] = probabilities[4 * i + l] * (dp[4 * i + l] * factor - delta[l]);
        }
        EACH (2) {
            kept_pairs[2 * i + l] = pack(kept[2 * l], kept[2 * l + 1]);
            ds[2 * i + l] = pack(slope[2 * l], slope[2 * l + 1]);
        }
    }
}

DEVICE void store_bias_gradient(const context *given, const unsigned *ds, int head, int row, int tile)
{
    EACH (STEP / 4) {
        int query = row + l % 2 * 8, key = tile * STEP + l / 2 * 8 + lane() % 4 * 2;
        if (query >= QUERY_COUNT || key >= KEY_COUNT)
            continue;
        f16 *to = HEAD_OF(given->d_bias, D_BIAS, head) + (query * D_BIAS_ROW + key);
        if (D_BIAS_PAIRED)
            *(unsigned *)to = ds[l];
        else
            FOR_UNROLLED (c, 2)
                if (key + c < KEY_COUNT)
                    to[c] = (f16)(ds[l] >> 16 * c);
    }
}
