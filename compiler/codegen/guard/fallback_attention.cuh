/* The fallback's attention. A block takes 64 queries and 64 columns of the values, and walks the keys with an
 * online softmax, so the scores never reach memory. Follows fallback_tile.cuh.
 *
 * Given: LOWEST_BIAS, to which the legalize pass raises a mask for FP16's sake. Here it hides its key.
 * ATTENTION_DTYPES, ANY_BIAS, ANY_OFFSET and ANY_KEEP say what any attention of the program has. */

enum { QUERY, KEY, VALUE, BIAS, OFFSET, KEEP, RESULT, N_ROLES };

struct attention {
    int heads, queries, keys, head_size, value_size, causal;
    int group, period; /* the query heads that share keys, and the entries after which the bias repeats */
    int length_word;   /* of unpadded tokens, as in the step, whose sizes follow the result; else 0 */
    float scale;
    int operands[N_ROLES]; /* positions in the stage's list, and -1 where absent */
    int dtypes[N_ROLES], strides[N_ROLES][4];
};

/* One head of one batch entry. */
struct head {
    const struct attention *attention;
    void **operands;
    int missing;         /* the queries, and the keys, that are not live */
    int starts[N_ROLES]; /* where it lies in each operand */
};

#define HAS_ROLE(role) (ANY_##role && attention->operands[role] >= 0)

DEVICE struct head find_head(const struct attention *attention, void **operands, int number)
{
    struct head head = {attention, operands};
    if (attention->length_word)
        head.missing = ((const int *)operands[attention->operands[RESULT] + 1])[attention->length_word - 1];
    FOR_UNROLLED (role, N_ROLES) {
        const int *strides = attention->strides[role];
        int entry = number / attention->heads, index = number % attention->heads;
        entry = role == BIAS || role == OFFSET ? entry % attention->period : entry;
        index = role == KEY || role == VALUE ? index / attention->group : index;
        int is_unpadded = attention->length_word && (role <= VALUE || role == RESULT);
        head.starts[role] =
            entry * (is_unpadded ? (attention->queries - head.missing) * strides[2] : strides[0]) +
            index * strides[1];
    }
    return head;
}

DEVICE int head_offset(struct head head, int role, int row, int column)
{
    const int *strides = head.attention->strides[role];
    return head.starts[role] + row * strides[2] + column * strides[3];
}

/* Zero outside `rows` x `columns`. */
DEVICE float head_element(struct head head, int role, int row, int rows, int column, int columns)
{
    return row < rows - head.missing && column < columns
               ? load_element(head.operands[head.attention->operands[role]], ATTENTION_DTYPES,
                              head.attention->dtypes[role], head_offset(head, role, row, column))
               : 0;
}

DEVICE float masked_score(struct head head, int query, int key, float product)
{
    const struct attention *attention = head.attention;
    float bias =
        HAS_ROLE(BIAS) ? head_element(head, BIAS, query, attention->queries, key, attention->keys) : 0;
    int hidden =
        key >= attention->keys - head.missing || (attention->causal && key > query) || bias <= LOWEST_BIAS;
    float offset = HAS_ROLE(OFFSET) ? head_element(head, OFFSET, query, attention->queries, 0, 1) : 0;
    return hidden ? -INFINITE : product * attention->scale + (bias + offset) - offset;
}

DEVICE void score_tile(struct head head, int first_query, int first_key, float scores[OWN][OWN])
{
    const struct attention *attention = head.attention;
    for (int d = FILLED_K; d - FILLED_K < attention->head_size; d += TILE_K) {
        EACH (OWN)
            TILE_A[FILLED_K * TILE_STRIDE + FILLED_ROW(l)] = head_element(
                head, QUERY, first_query + FILLED_ROW(l), attention->queries, d, attention->head_size);
        EACH (OWN)
            TILE_B[FILLED_K * TILE_STRIDE + FILLED_ROW(l)] =
                head_element(head, KEY, first_key + FILLED_ROW(l), attention->keys, d, attention->head_size);
        multiply_tiles(scores);
    }
    FOR_UNROLLED (i, OWN) {
        EACH (OWN)
            scores[i][l] =
                masked_score(head, first_query + OWN_ROW + i, first_key + OWN_COLUMN + l, scores[i][l]);
    }
}

/* Turns one row of scores into weights under the row's running maximum, and rescales what was summed so far.
 * The ACROSS threads of a row are neighbours in a warp. */
DEVICE void fold_row(float scores[OWN], float *highest, float *total, float results[OWN])
{
    float raised = *highest, sum = 0;
    EACH (OWN)
        raised = maximumf(raised, scores[l]);
    for (int mask = 1; mask < ACROSS; mask *= 2)
        raised = maximumf(raised, shuffle_float(raised, mask));
    float origin = raised == -INFINITE ? 0 : raised, fading = expf(*highest - origin);
    EACH (OWN)
        sum += scores[l] = expf(scores[l] - origin);
    for (int mask = 1; mask < ACROSS; mask *= 2)
        sum += shuffle_float(sum, mask);
    EACH (OWN)
        results[l] *= fading;
    *total = *total * fading + sum;
    *highest = raised;
}

DEVICE void weigh_values(struct head head, int first_query, int first_key, int first_column,
                         float weights[OWN][OWN], float results[OWN][OWN])
{
    const struct attention *attention = head.attention;
    FOR_UNROLLED (i, OWN) {
        if (HAS_ROLE(KEEP))
            EACH (OWN)
                weights[i][l] *= head_element(head, KEEP, first_query + OWN_ROW + i, attention->queries,
                                              first_key + OWN_COLUMN + l, attention->keys);
    }
    for (int key = 0; key < TILE; key += TILE_K) {
        FOR_UNROLLED (i, OWN) {
            if (OWN_COLUMN / TILE_K == key / TILE_K)
                EACH (OWN)
                    TILE_A[(OWN_COLUMN - key + l) * TILE_STRIDE + OWN_ROW + i] = weights[i][l];
        }
        EACH (OWN)
            TILE_B[FILLED_K * TILE_STRIDE + FILLED_ROW(l)] =
                head_element(head, VALUE, first_key + key + FILLED_K, attention->keys,
                             first_column + FILLED_ROW(l), attention->value_size);
        multiply_tiles(results);
    }
}

NOINLINE void run_attention(const struct attention *attention, void **operands, int block)
{
    int tiles_across = (attention->value_size + TILE - 1) / TILE,
        tiles_down = (attention->queries + TILE - 1) / TILE;
    int first_column = block % tiles_across * TILE, first_query = block / tiles_across % tiles_down * TILE;
    const struct head head = find_head(attention, operands, block / tiles_across / tiles_down);
    const int queries = attention->queries - head.missing, keys = attention->keys - head.missing;
    float results[OWN][OWN] = {{0}}, highest[OWN], totals[OWN] = {0};
    EACH (OWN)
        highest[l] = -INFINITE;
    for (int key = 0; key < keys && !(attention->causal && key > first_query); key += TILE) {
        float scores[OWN][OWN] = {{0}};
        score_tile(head, first_query, key, scores);
        FOR_UNROLLED (i, OWN)
            fold_row(scores[i], &highest[i], &totals[i], results[i]);
        weigh_values(head, first_query, key, first_column, scores, results);
    }
    for (int i = 0; i < OWN && first_query + OWN_ROW + i < queries; i++)
        for (int j = 0; j < OWN && first_column + OWN_COLUMN + j < attention->value_size; j++)
            store_element(operands[attention->operands[RESULT]], ATTENTION_DTYPES, attention->dtypes[RESULT],
                          head_offset(head, RESULT, first_query + OWN_ROW + i, first_column + OWN_COLUMN + j),
                          totals[i] == 0 ? 0 : results[i][j] / totals[i]);
}
