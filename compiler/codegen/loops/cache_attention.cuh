/* The handwritten part of attention over a cache; cache_attention.c writes the rest. Follows elements.cuh.
 *
 * A block takes a few queries that share a head of keys, and a span of those keys. A team of lanes takes one
 * key at a time, with 8 elements in each lane, and keeps an online softmax for each query. What teams, warps
 * and blocks have found is joined in a fixed order. A *part* in memory is a query's weighted sums, then its
 * highest score and the total of its weights. */
enum { CACHE_WARPS = 8, MOST_CACHE_QUERIES = 8, MOST_CACHE_KEYS = 4 };

struct cache_attention {
    int queries, lanes; /* of a block, and of a team */
    int keys;           /* that a team has in flight */
    int splits;         /* blocks that share a query's keys, at most */
    float scale;
};

struct attending {
    float queries[MOST_CACHE_QUERIES][8], sums[MOST_CACHE_QUERIES][8];
    float highest[MOST_CACHE_QUERIES], totals[MOST_CACHE_QUERIES];
    int lengths[MOST_CACHE_QUERIES];
};

struct cached_keys {
    float keys[MOST_CACHE_KEYS][8], values[MOST_CACHE_KEYS][8], biases[MOST_CACHE_KEYS][MOST_CACHE_QUERIES];
};

struct joined_parts {
    float sum, highest, total;
};

#define FOR_CACHE_QUERIES(query, shape)                                                                      \
    FOR_UNROLLED (query, MOST_CACHE_QUERIES)                                                                 \
        if (query < shape.queries)
#define FOR_CACHE_KEYS(key, shape)                                                                           \
    FOR_UNROLLED (key, MOST_CACHE_KEYS)                                                                      \
        if (key < shape.keys)

DEVICE void prefetch_if(int holds, const void *address)
{
#ifdef __CUDA_ARCH__
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p prefetch.global.L2 [%1]; }"
                 :
                 : "r"(holds), "l"(address));
#endif
}

DEVICE int teams_of(struct cache_attention shape)
{
    return 32 * CACHE_WARPS / shape.lanes;
}

DEVICE int part_length(struct cache_attention shape)
{
    return 8 * shape.lanes + 2;
}

/* A score's weight against the highest so far, which is -inf until a key is seen. */
DEVICE float weight_against(float score, float highest)
{
    return flushed_exp(score - (highest == -INFINITE ? 0 : highest));
}

/* Returns the longest of the lengths, which must be set. */
DEVICE int start_attending(struct cache_attention shape, struct attending *own)
{
    int longest = 0;
    FOR_CACHE_QUERIES(query, shape)
    {
        own->highest[query] = -INFINITE;
        own->totals[query] = 0;
        EACH (8)
            own->sums[query][l] = 0;
        longest = greater(longest, own->lengths[query]);
    }
    return longest;
}

/* How many keys each block takes: whole rounds, so that a short cache needs few blocks. */
DEVICE int span_of_keys(struct cache_attention shape, int longest)
{
    int round = teams_of(shape) * shape.keys;
    return (greater(longest - 1, 0) / (round * shape.splits) + 1) * round;
}

/* `first` is the number of the team's first key. */
DEVICE void attend_keys(struct cache_attention shape, struct attending *own, const struct cached_keys *cached,
                        int first)
{
    FOR_CACHE_QUERIES(query, shape)
    {
        float scores[MOST_CACHE_KEYS], highest = own->highest[query];
        FOR_CACHE_KEYS(key, shape)
        {
            float score = 0;
            EACH (8)
                score += own->queries[query][l] * cached->keys[key][l];
            EACH (5)
                if (1 << l < shape.lanes)
                    score += shuffle_float(score, 1 << l);
            scores[key] = first + key * teams_of(shape) < own->lengths[query]
                              ? score * shape.scale + cached->biases[key][query]
                              : -INFINITE;
            highest = fmaxf(highest, scores[key]);
        }
        float kept = weight_against(own->highest[query], highest);
        own->highest[query] = highest;
        own->totals[query] *= kept;
        EACH (8)
            own->sums[query][l] *= kept;
        FOR_CACHE_KEYS(key, shape)
        {
            float weight = weight_against(scores[key], highest);
            own->totals[query] += weight;
            EACH (8)
                if (first + key * teams_of(shape) < own->lengths[query]) /* the value may be infinite */
                    own->sums[query][l] += weight * cached->values[key][l];
        }
    }
}

DEVICE float sum_over_teams(struct cache_attention shape, float value)
{
    EACH (5)
        if (1 << l >= shape.lanes)
            value += shuffle_float(value, 1 << l);
    return value;
}

/* Joins a warp's teams, and leaves the result in `parts`, which is [warp, query]. */
DEVICE void leave_warp_parts(struct cache_attention shape, const struct attending *own, float *parts)
{
    int lane = THREAD % 32;
    FOR_CACHE_QUERIES(query, shape)
    {
        float *part = parts + (THREAD / 32 * shape.queries + query) * part_length(shape);
        float highest = own->highest[query];
        EACH (5)
            if (1 << l >= shape.lanes)
                highest = fmaxf(highest, shuffle_float(highest, 1 << l));
        float kept = weight_against(own->highest[query], highest);
        float total = sum_over_teams(shape, own->totals[query] * kept);
        FOR_UNROLLED (i, 8) {
            float sum = sum_over_teams(shape, own->sums[query][i] * kept);
            if (lane < shape.lanes)
                part[8 * lane + i] = sum;
        }
        if (lane == 0) {
            part[8 * shape.lanes] = highest;
            part[8 * shape.lanes + 1] = total;
        }
    }
}

/* Joins one element of the first `count` of `most` parts. A fixed number of loads can all be in flight, so
 * the last part is repeated. Its copies share its weight, since a weight of 0 would make NaN of an infinity.
 */
DEVICE struct joined_parts join_parts(struct cache_attention shape, const float *parts, int count, int most,
                                      int query, int element)
{
    int pitch = shape.queries * part_length(shape);
    struct joined_parts joined = {0, -INFINITE, 0};
    float share = quick_divide(1.0f, (float)(most - count + 1));
    parts += query * part_length(shape);
    FOR_UNROLLED (i, most)
        joined.highest = fmaxf(joined.highest, parts[lesser(i, count - 1) * pitch + 8 * shape.lanes]);
    FOR_UNROLLED (i, most) {
        const float *part = parts + lesser(i, count - 1) * pitch;
        float kept = weight_against(part[8 * shape.lanes], joined.highest) * (i + 1 < count ? 1 : share);
        joined.sum += kept * part[element];
        joined.total += kept * part[8 * shape.lanes + 1];
    }
    return joined;
}

/* Joins the warps' parts into the block's. */
DEVICE void leave_block_parts(struct cache_attention shape, const float *warp_parts, float *block_parts)
{
    int width = 8 * shape.lanes;
    for (int at = THREAD; at < shape.queries * width; at += 32 * CACHE_WARPS) {
        struct joined_parts joined =
            join_parts(shape, warp_parts, CACHE_WARPS, CACHE_WARPS, at / width, at % width);
        float *part = block_parts + at / width * part_length(shape);
        part[at % width] = joined.sum;
        if (at % width == 0) {
            part[width] = joined.highest;
            part[width + 1] = joined.total;
        }
    }
}

/* A query that sees no key gets zeros. */
DEVICE float attended_value(struct cache_attention shape, const float *warp_parts, const float *block_parts,
                            int n_blocks, int query, int element)
{
    struct joined_parts joined =
        shape.splits > 1 && n_blocks > 1
            ? join_parts(shape, block_parts, n_blocks, shape.splits, query, element)
            : join_parts(shape, warp_parts, CACHE_WARPS, CACHE_WARPS, query, element);
    return joined.total == 0 ? 0 : joined.sum / joined.total;
}
