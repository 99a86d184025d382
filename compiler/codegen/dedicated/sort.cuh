/* A merge sort of rows, which keeps only the first elements of each run where a top-k needs no more.
 *
 * An item is an element's key and its place in the row. No two are equal, so the sort is stable. A key of 32
 * bits shares one word with the place.
 *
 * Threads: 256, with `items` items each. Shared memory: one tile of items, with a gap after every 16, so that
 * threads which write their own items meet different banks. Follows elements.cuh. */
enum { SORT_THREADS = 256, SORT_MOST_ITEMS = 16, SORT_ITEMS_TYPE = -1 };

struct sort_pass {
    int type; /* of the input: an element type, or SORT_ITEMS_TYPE after the first pass */
    int is_wide, descending, is_last, items;
    int rows, length, result_length; /* the last two count the items of a row */
    i64 span;                        /* so many items of a row become one sorted run */
    int spans, kept;                 /* the spans of a row, and the length of those runs */
};

struct sort_item {
    u64 key;
    unsigned place; /* only beside a key of 64 bits */
};

DEVICE int precedes(struct sort_pass pass, struct sort_item a, struct sort_item b)
{
    return a.key < b.key || (pass.is_wide && a.key == b.key && a.place < b.place);
}

/* Follows every real item. */
DEVICE struct sort_item padding_item(void)
{
    struct sort_item item = {~0ull, ~0u};
    return item;
}

/* Unsigned keys order as the values do. NaN is the largest, and the two zeros are equal. A key of fewer
 * than 32 bits is at the top of those. */
DEVICE u64 key_of(int type, const void *values, int at)
{
    if (type == TYPE_I64)
        return (u64)read_integer(values, type, at) ^ 1ull << 63;
    if (type >= TYPE_U8)
        return (unsigned)read_integer(values, type, at) << 24;
    if (type > TYPE_I64)
        return (unsigned)read_integer(values, type, at) << (type == TYPE_I8    ? 24
                                                            : type == TYPE_I16 ? 16
                                                                               : 0) ^
               1u << 31;
    if (type == TYPE_F64) {
        double value = ((const double *)values)[at];
        u64 bits = bits_from_double(value);
        return value != value ? ~0ull : value < 0 ? ~bits : bits | 1ull << 63;
    }
    float value = read_float(values, type, at);
    unsigned bits = type == TYPE_F16 ? (unsigned)((const f16 *)values)[at] << 16 : bits_from_float(value);
    return value != value ? ~0u : value < 0 ? ~bits : bits | 1u << 31;
}

DEVICE struct sort_item load_item(struct sort_pass pass, const void *from, int row, int place)
{
    struct sort_item item = {0, 0};
    int at = row * pass.length + place;
    if (pass.type == SORT_ITEMS_TYPE) {
        const u64 *words = (const u64 *)from + (i64)at * (1 + pass.is_wide);
        item.key = words[0];
        item.place = pass.is_wide ? (unsigned)words[1] : 0;
        return item;
    }
    u64 key = key_of(pass.type, from, at) ^ (pass.descending ? ~0ull : 0);
    item.key = pass.is_wide ? key : key << 32 | (unsigned)place;
    item.place = pass.is_wide ? (unsigned)place : 0;
    return item;
}

DEVICE void store_item(struct sort_pass pass, void *to, int row, int place, struct sort_item item)
{
    i64 at = row * pass.result_length + place;
    if (pass.is_last) {
        ((unsigned *)to)[at] = pass.is_wide ? item.place : (unsigned)item.key;
        return;
    }
    ((u64 *)to)[at * (1 + pass.is_wide)] = item.key;
    if (pass.is_wide)
        ((u64 *)to)[2 * at + 1] = item.place;
}

DEVICE unsigned *shared_places(struct sort_pass pass, unsigned char *pool)
{
    return (unsigned *)((u64 *)pool + SORT_THREADS * pass.items / 16 * 17 + 1);
}

/* It may be asked for the item just past the tile. */
DEVICE struct sort_item shared_item(struct sort_pass pass, unsigned char *pool, unsigned at)
{
    at += at / 16;
    struct sort_item item = {((u64 *)pool)[at], pass.is_wide ? shared_places(pass, pool)[at] : 0};
    return item;
}

DEVICE void share_item(struct sort_pass pass, unsigned char *pool, unsigned at, struct sort_item item)
{
    at += at / 16;
    ((u64 *)pool)[at] = item.key;
    if (pass.is_wide)
        shared_places(pass, pool)[at] = item.place;
}

DEVICE void share_own_items(struct sort_pass pass, unsigned char *pool, const struct sort_item *own)
{
    FOR_UNROLLED (i, pass.items)
        share_item(pass, pool, THREAD * pass.items + i, own[i]);
}

/* Batcher's odd-even merge sort, in registers. */
DEVICE void sort_own_items(struct sort_pass pass, struct sort_item *own)
{
    FOR_UNROLLED (level, 4)
        FOR_UNROLLED (round, 4)
            FOR_UNROLLED (i, SORT_MOST_ITEMS) {
                int half = 1 << level, distance = half >> round, j = i + distance;
                if (!distance || j >= pass.items || i / (2 * half) != j / (2 * half) ||
                    ((i & distance) != 0) != (round > 0))
                    continue;
                struct sort_item a = own[i], b = own[j];
                int swaps = precedes(pass, b, a);
                own[i] = swaps ? b : a;
                own[j] = swaps ? a : b;
            }
}

/* Two runs lie in shared memory, from `a` to `b` and from `b` to `end`. Gives the items of their merge from
 * number `skipped` on, after a binary search along that diagonal of the merge path. */
DEVICE void merge_own_items(struct sort_pass pass, unsigned char *pool, int a, int b, int end, int skipped,
                            struct sort_item *own)
{
    int a_end = b, low = greater(skipped - (end - b), 0), high = lesser(skipped, b - a);
    while (low < high) {
        int middle = (low + high) >> 1;
        if (precedes(pass, shared_item(pass, pool, a + middle),
                     shared_item(pass, pool, b + skipped - 1 - middle)))
            low = middle + 1;
        else
            high = middle;
    }
    a += low;
    b += skipped - low;
    struct sort_item left = shared_item(pass, pool, a), right = shared_item(pass, pool, b);
    FOR_UNROLLED (i, pass.items) {
        int takes_left = b >= end || (a < a_end && precedes(pass, left, right));
        own[i] = takes_left ? left : right;
        a += takes_left;
        b += !takes_left;
        struct sort_item next = shared_item(pass, pool, lesser(takes_left ? a : b, end));
        left = takes_left ? next : left;
        right = takes_left ? right : next;
    }
}

/* Sorts spans, whose length is a power of two, inside one block. Once runs are long enough, each round of
 * merging drops half of the items, and the threads that are left move together so that whole warps rest. */
DEVICE void sort_spans(struct sort_pass pass, const void *from, void *to, unsigned char *pool, int block)
{
    int sharers = pass.span / pass.items, spans = SORT_THREADS / sharers;
    int span = block * spans + THREAD / sharers, row = span / pass.spans,
        first = span % pass.spans * pass.span;
    struct sort_item own[SORT_MOST_ITEMS];
    FOR_UNROLLED (i, pass.items) {
        int place = THREAD % sharers + i * sharers;
        own[i] = row < pass.rows && place < pass.length - first ? load_item(pass, from, row, first + place)
                                                                : padding_item();
    }
    sort_own_items(pass, own);
    int run = pass.items, busy = SORT_THREADS;
    FOR_UNROLLED (round, 8) {
        if (1 << round >= sharers)
            continue;
        if (THREAD < busy)
            share_own_items(pass, pool, own);
        barrier();
        int merged = run < pass.kept ? 2 * run : run, mergers = merged / pass.items;
        int a = THREAD / mergers * 2 * run;
        busy = merged > run ? busy : busy / 2;
        if (THREAD < busy)
            merge_own_items(pass, pool, a, a + run, a + 2 * run, THREAD % mergers * pass.items, own);
        run = merged;
        barrier();
    }
    if (THREAD < busy)
        share_own_items(pass, pool, own);
    barrier();
    for (int i = THREAD; i < spans * pass.kept; i += SORT_THREADS) {
        span = block * spans + i / pass.kept;
        first = span % pass.spans * pass.kept;
        if (span / pass.spans < pass.rows && i % pass.kept < pass.result_length - first)
            store_item(pass, to, span / pass.spans, first + i % pass.kept,
                       shared_item(pass, pool, i / pass.kept * run + i % pass.kept));
    }
}

/* How many of the first `skipped` items of a merge come from the run at `a`. A warp tries 32 places at a
 * time, since each round waits for global memory. */
DEVICE int cross_merge_path(struct sort_pass pass, const void *from, int row, int a, int b, int end,
                            int skipped)
{
    int low = greater(skipped - (end - b), 0), high = lesser(skipped, b - a);
    while (low < high) {
        int stride = (high - low + 31) / 32, tried = low + THREAD % 32 * stride;
        int passed = tried < high && precedes(pass, load_item(pass, from, row, a + tried),
                                              load_item(pass, from, row, b + skipped - 1 - tried));
        FOR_UNROLLED (bit, 5)
            passed += shuffle_int(passed, 1 << bit);
        high = lesser(high, low + passed * stride);
        low = passed ? low + (passed - 1) * stride + 1 : low;
    }
    return low;
}

/* A span is two sorted runs, of which the second may be short or absent. A block makes one tile of their
 * merge. */
DEVICE void merge_spans(struct sort_pass pass, const void *from, void *to, unsigned char *pool, int block)
{
    int tile = SORT_THREADS * pass.items, tiles = (pass.kept - 1) / tile + 1;
    int span = block / tiles % pass.spans, row = block / tiles / pass.spans, skipped = block % tiles * tile;
    int a = span * pass.span, size = pass.length - a < pass.span ? pass.length - a : pass.span;
    int b = a + lesser(size, pass.span / 2), count = lesser(lesser(size, pass.kept) - skipped, tile);
    if (count <= 0)
        return;
    if (THREAD < 64) {
        int crossing = cross_merge_path(pass, from, row, a, b, a + size, skipped + THREAD / 32 * count);
        if (THREAD % 32 == 0)
            ((int *)pool)[THREAD / 32] = crossing;
    }
    barrier();
    int before = ((int *)pool)[0], from_a = ((int *)pool)[1] - before;
    barrier();
    struct sort_item own[SORT_MOST_ITEMS];
    FOR_UNROLLED (i, pass.items) {
        int at = lesser(THREAD + i * SORT_THREADS, count - 1);
        own[i] =
            load_item(pass, from, row, at < from_a ? a + before + at : b + skipped - before + at - from_a);
    }
    FOR_UNROLLED (i, pass.items)
        share_item(pass, pool, THREAD + i * SORT_THREADS, own[i]);
    barrier();
    merge_own_items(pass, pool, 0, from_a, count, lesser(THREAD * pass.items, count), own);
    barrier();
    share_own_items(pass, pool, own);
    barrier();
    FOR_UNROLLED (i, pass.items) {
        int at = THREAD + i * SORT_THREADS;
        if (at < count)
            store_item(pass, to, row, span * pass.kept + skipped + at, shared_item(pass, pool, at));
    }
}
