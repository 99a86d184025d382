/* How attention_backward_kernel.cuh loads its operands. */

/* The keys that a stage loads ahead. */
enum { KEYS_PER_STAGE = ((KEYS + STAGES - 1) / STAGES + PASS - 1) / PASS * PASS };

DEVICE void load_keys(const context *given, task next, int buffer, int begin, int count)
{
    int first = next.chunk * KEYS, valid = KEY_COUNT - first;
    load_tile(K_AT + buffer * KEY_TILE, KEYS, WIDTH, begin, count,
              HEAD_OF(given->k, K, next.head) + first * K_ROW, K_ROW, valid, DEPTH);
    load_tile(V_AT + buffer * KEY_TILE, KEYS, WIDTH, begin, count,
              HEAD_OF(given->v, V, next.head) + first * V_ROW, V_ROW, valid, VALUE_DEPTH);
}

/* The offset of a query's log-sum-exp. Two queries share 16 bytes: those, then their deltas. */
DEVICE int statistics_of(int parity, int row)
{
    return STATISTICS_AT + 8 * STAGE * parity + row / 2 * 16 + row % 2 * 4;
}

/* All that a stage has for each query. */
DEVICE void load_queries(const context *given, task next, int stage, int parity)
{
    int first = stage * STAGE, valid = QUERY_COUNT - first, key = next.chunk * KEYS;
#define LOAD_STAGE(tile, width, tensor, NAME, column, columns)                                               \
    load_tile(tile, STAGE, width, 0, STAGE,                                                                  \
              HEAD_OF(given->tensor, NAME, next.head) + first * NAME##_ROW + column, NAME##_ROW, valid,      \
              columns)
    LOAD_STAGE(Q_AT + parity * QUERY_TILE, WIDTH, q, Q, 0, DEPTH);
    LOAD_STAGE(D_O_AT + parity * QUERY_TILE, WIDTH, d_o, D_O, 0, VALUE_DEPTH);
    LOAD_STAGE(O_AT, WIDTH, given_o, O, 0, VALUE_DEPTH);
    if (BIAS_FORM == STAGED)
        LOAD_STAGE(BIAS_AT + parity * MASK_TILE, KEYS, bias, BIAS, key, KEY_COUNT - key);
    if (KEEP_FORM == STAGED)
        LOAD_STAGE(KEEP_AT + parity * MASK_TILE, KEYS, keep, KEEP, key, KEY_COUNT - key);
    if (THREAD < least(STAGE, valid))
        async_copy_4(statistics_of(parity, THREAD),
                     given->lse + ((INDEX)next.head * QUERY_COUNT + first + THREAD));
}

/* Starts to load the next stage, and with two key buffers this stage's share of the next task's keys. */
DEVICE void load_ahead(const context *given, unsigned turn, int stage, int parity)
{
    task now = task_at(turn), next = task_at(turn + 1);
    int stays = stage + 1 < STAGES, more = next.head < ALL_HEADS;
    if (stays || more)
        load_queries(given, stays ? now : next, stays ? stage + 1 : first_stage(next.chunk), !parity);
    if (KEY_BUFFERS == 1 || !more)
        return;
    /* The first stage also takes the shares of those that a causal task skips. */
    int share = CAUSAL && stage == first_stage(now.chunk) ? 0 : stage;
#pragma unroll 1
    for (; share <= stage && share * KEYS_PER_STAGE < KEYS; share++)
        load_keys(given, next, (turn + 1) % 2, share * KEYS_PER_STAGE, KEYS_PER_STAGE);
}

/* Computes the deltas, and turns the log-sum-exp to base 2. A thread reads only what it has copied itself, so
 * no barrier comes before. A query that is padding, or sees no key, gets an infinite one, and so
 * probabilities of 0. */
DEVICE void prepare_statistics(int warp, int stage, int parity)
{
#pragma unroll
    for (int down = 0; down < STAGE; down += PASS) {
        if (down + PASS > STAGE && down + 4 * warp >= STAGE)
            break;
        float delta = 0;
#pragma unroll
        for (int across = 0; across < WIDTH; across += 64) {
            ALIGNED unsigned output[4] = {0}, gradient[4] = {0};
            int place = (across / 64 * STAGE + down) * ROW_BYTES + place_of(THREAD / 8, THREAD % 8);
            if (across + 64 <= WIDTH || across + THREAD % 8 * 8 < WIDTH) {
                MOVE(16, output, shared_memory + (O_AT + place));
                MOVE(16, gradient, shared_memory + (D_O_AT + parity * QUERY_TILE + place));
            }
            EACH (8)
                delta += unpack(output[l / 2], l % 2) * unpack(gradient[l / 2], l % 2);
        }
        EACH (3)
            delta += shuffle_float(delta, 1 << l);
        if (THREAD % 8 == 0)
            *(float *)(shared_memory + (statistics_of(parity, THREAD / 8) + 8 * down + 8)) = delta;
    }
    if (warp < STAGE / 32) {
        float *place = (float *)(shared_memory + statistics_of(parity, THREAD));
        float log_sum = stage * STAGE + THREAD < QUERY_COUNT ? *place * LOG2_E : INFINITE;
        *place = log_sum == -INFINITE ? INFINITE : log_sum;
    }
}

/* A PER_KEY bias, for the thread's two keys. */
DEVICE void load_key_bias(float key_bias[2], const f16 *bias, int head, int key)
{
    EACH (2)
        key_bias[l] =
            BIAS_FORM == PER_KEY
                ? unpack(HEAD_OF(bias, BIAS, head)[least(key + 8 * l, KEY_COUNT - 1) * BIAS_COLUMN], 0)
                : 0;
}

/* A warp's part of a STAGED or DIRECT bias or dropout mask, as pairs that are laid out like the scores. */
DEVICE void load_mask(unsigned *pairs, int form, int tile, const f16 *head, int query_stride, int key_stride,
                      int query, int key)
{
    if (form == STAGED)
        FOR_UNROLLED (i, STEP / 16)
            load_square(pairs + 4 * i, tile, STAGE, query % STAGE + 16 * i, THREAD / 32 * 16, ACROSS_FIRST,
                        1);
    if (form == DIRECT)
        FOR_UNROLLED (i, STEP / 4) {
            const f16 *column = head + least(key + 8 * (i % 2), KEY_COUNT - 1) * key_stride;
            int row = query + i / 2 * 8 + THREAD % 4 * 2;
            pairs[i] = column[least(row, QUERY_COUNT - 1) * query_stride] |
                       (unsigned)column[least(row + 1, QUERY_COUNT - 1) * query_stride] << 16;
        }
}
