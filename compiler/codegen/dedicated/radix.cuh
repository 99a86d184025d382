/* A radix sort of long rows, a byte at a time from the lowest, and a radix select, from the highest. Follows
 * sort.cuh, whose items it moves. In the sort a byte takes three launches: each block counts the digits in
 * its span of a row, the counts are summed, and each block moves its items to their places.
 *
 * Threads: 256, each with `items` items of a tile, and with one digit. Shared memory: a count of each digit
 * for each warp, and then the tile. The table in global memory is [rows][digits][spans + 1]. */
enum { DIGITS = 256, SORT_WARPS = SORT_THREADS / 32 };

#ifdef __CUDA_ARCH__
/* Returns the old count. */
DEVICE unsigned count_in_shared(unsigned *count)
{
    return atomicAdd(count, 1);
}

/* The lanes whose digit is this one's. */
DEVICE unsigned lanes_with_digit(unsigned digit)
{
    unsigned lanes = ~0u;
    FOR_UNROLLED (bit, 8) {
        int is_set = digit >> bit & 1;
        lanes &= __ballot_sync(~0u, is_set) ^ (is_set ? 0 : ~0u);
    }
    return lanes;
}

DEVICE int count_bits(unsigned bits)
{
    return __popc(bits);
}

DEVICE void meet_warp(void)
{
    __syncwarp();
}
#else
/* A block's threads take turns, and a warp's lanes meet at a shuffle. */
DEVICE unsigned count_in_shared(unsigned *count)
{
    return (*count)++;
}

DEVICE void meet_warp(void)
{
    shuffle_bits(0, 1);
}

NOINLINE unsigned lanes_with_digit(unsigned digit)
{
    SHARED unsigned digits[32];
    digits[THREAD % 32] = digit;
    meet_warp();
    unsigned lanes = 0;
    EACH (32)
        lanes |= (unsigned)(digits[l] == digit) << l;
    return lanes;
}

DEVICE int count_bits(unsigned bits)
{
    return __builtin_popcount(bits);
}
#endif

DEVICE unsigned digit_of(struct sort_item item, int byte)
{
    return (unsigned)(item.key >> 8 * byte) & (DIGITS - 1);
}

/* The sum of the values of the threads before this one. `room` has a word for each warp. */
DEVICE unsigned sum_before(unsigned value, unsigned *room, unsigned *total)
{
    unsigned before = 0;
    FOR_UNROLLED (bit, 5) {
        unsigned other = shuffle_bits(value, 1 << bit);
        before += THREAD >> bit & 1 ? other : 0;
        value += other;
    }
    barrier();
    if (THREAD % 32 == 0)
        room[THREAD / 32] = value;
    barrier();
    *total = 0;
    FOR_UNROLLED (warp, SORT_WARPS) {
        before += warp < THREAD / 32 ? room[warp] : 0;
        *total += room[warp];
    }
    barrier();
    return before;
}

DEVICE unsigned *counts_of_digit(struct sort_pass pass, void *table, int row)
{
    return (unsigned *)table + ((i64)row * DIGITS + THREAD) * (pass.spans + 1);
}

DEVICE void count_digits(struct sort_pass pass, int byte, const void *from, void *table, unsigned char *pool,
                         int block)
{
    unsigned *counts = (unsigned *)pool, total = 0;
    int row = block / pass.spans, first = block % pass.spans * pass.span,
        count = lesser(pass.length - first, pass.span);
    FOR_UNROLLED (warp, SORT_WARPS)
        counts[warp * DIGITS + THREAD] = 0;
    barrier();
    for (int done = 0; done < count; done += SORT_THREADS * pass.items) {
        unsigned digits[SORT_MOST_ITEMS];
        FOR_UNROLLED (i, pass.items)
            digits[i] = digit_of(
                load_item(pass, from, row, first + lesser(done + i * SORT_THREADS + THREAD, count - 1)),
                byte);
        FOR_UNROLLED (i, pass.items)
            if (done + i * SORT_THREADS + THREAD < count)
                count_in_shared(&counts[THREAD / 32 * DIGITS + digits[i]]);
    }
    barrier();
    FOR_UNROLLED (warp, SORT_WARPS)
        total += counts[warp * DIGITS + THREAD];
    counts_of_digit(pass, table, row)[block % pass.spans] = total;
}

/* A block takes one digit of one row. Each count becomes the sum of those before it, and the total follows.
 */
DEVICE void sum_counts(int spans, void *table, unsigned char *pool, int block)
{
    unsigned *counts = (unsigned *)table + (i64)block * (spans + 1), earlier = 0, total;
    for (int first = 0; first <= spans; first += SORT_THREADS) {
        unsigned before =
            sum_before(first + THREAD < spans ? counts[first + THREAD] : 0, (unsigned *)pool, &total);
        if (first + THREAD <= spans)
            counts[first + THREAD] = earlier + before;
        earlier += total;
    }
}

/* How many items of the warp come before this one and have its digit. */
DEVICE unsigned rank_in_warp(unsigned *counts, unsigned digit)
{
    unsigned lanes = lanes_with_digit(digit), earlier = counts[digit];
    unsigned rank = count_bits(lanes & ((1u << THREAD % 32) - 1));
    meet_warp();
    if (!rank)
        counts[digit] = earlier + count_bits(lanes);
    meet_warp();
    return earlier + rank;
}

/* Sorts a tile by its digits into `tile`, keeping the order of equals. Returns where this thread's digit
 * starts there, and gives how many have it. Padding has the last digit, and comes last. */
DEVICE unsigned sort_tile_by_digit(struct sort_pass pass, int byte, const struct sort_item *own,
                                   unsigned *counts, unsigned char *tile, unsigned *count)
{
    unsigned ranks[SORT_MOST_ITEMS], *of_warp = counts + THREAD / 32 * DIGITS, total;
    EACH (DIGITS / 32)
        of_warp[32 * l + THREAD % 32] = 0;
    meet_warp();
    FOR_UNROLLED (i, pass.items)
        ranks[i] = rank_in_warp(of_warp, digit_of(own[i], byte));
    barrier();
    *count = 0;
    FOR_UNROLLED (warp, SORT_WARPS)
        *count += counts[warp * DIGITS + THREAD];
    unsigned start = sum_before(*count, (unsigned *)tile, &total), next = start;
    FOR_UNROLLED (warp, SORT_WARPS) {
        unsigned size = counts[warp * DIGITS + THREAD];
        counts[warp * DIGITS + THREAD] = next;
        next += size;
    }
    barrier();
    FOR_UNROLLED (i, pass.items)
        share_item(pass, tile, of_warp[digit_of(own[i], byte)] + ranks[i], own[i]);
    barrier();
    return start;
}

/* Going through shared memory lets neighbouring threads write neighbouring items. */
DEVICE void move_by_digit(struct sort_pass pass, int byte, const void *from, void *table, void *to,
                          unsigned char *pool, int block)
{
    unsigned *counts = (unsigned *)pool, total, size;
    unsigned char *tile = pool + sizeof(unsigned) * SORT_WARPS * DIGITS;
    int row = block / pass.spans, first = block % pass.spans * pass.span,
        count = lesser(pass.length - first, pass.span);
    const unsigned *before = counts_of_digit(pass, table, row);
    unsigned next = before[block % pass.spans] + sum_before(before[pass.spans], counts, &total);
    for (int done = 0; done < count; done += SORT_THREADS * pass.items) {
        struct sort_item own[SORT_MOST_ITEMS];
        FOR_UNROLLED (i, pass.items) {
            int at = done + (THREAD / 32 * pass.items + i) * 32 + THREAD % 32;
            own[i] = load_item(pass, from, row, first + lesser(at, count - 1));
            own[i].key = at < count ? own[i].key : padding_item().key;
        }
        unsigned start = sort_tile_by_digit(pass, byte, own, counts, tile, &size);
        counts[THREAD] = next - start;
        next += size;
        barrier();
        FOR_UNROLLED (i, pass.items) {
            int at = i * SORT_THREADS + THREAD;
            struct sort_item item = shared_item(pass, tile, at);
            unsigned place = counts[digit_of(item, byte)] + at;
            if (at < count - done && place < (unsigned)pass.result_length)
                store_item(pass, to, row, place, item);
        }
        barrier();
    }
}

/* The items whose keys, in the bits of `mask`, are at most `prefix`. */
struct selection {
    u64 prefix, mask;
    unsigned wanted, tied; /* of those that equal it */
};

/* A thread's items of a span, SORT_THREADS apart from `start`. Past the span's end they repeat its last, so
 * that all loads are in flight together. */
DEVICE void load_batch(struct sort_pass pass, const void *from, int row, int first, int count, int start,
                       struct sort_item *own)
{
    FOR_UNROLLED (i, pass.items)
        own[i] = load_item(pass, from, row, first + lesser(start + i * SORT_THREADS, count - 1));
}

/* Adds a byte to the prefix: that of the last item which is wanted. */
DEVICE void refine_selection(struct sort_pass pass, int byte, const void *from, int row, int first, int count,
                             unsigned *counts, struct selection *selection)
{
    unsigned *room = counts + DIGITS, *answer = room + SORT_WARPS, total;
    counts[THREAD] = 0;
    barrier();
    for (int done = THREAD; done < count; done += SORT_THREADS * pass.items) {
        struct sort_item own[SORT_MOST_ITEMS];
        load_batch(pass, from, row, first, count, done, own);
        FOR_UNROLLED (i, pass.items)
            if (done + i * SORT_THREADS < count && (own[i].key & selection->mask) == selection->prefix)
                count_in_shared(&counts[digit_of(own[i], byte)]);
    }
    barrier();
    unsigned size = counts[THREAD], before = sum_before(size, room, &total);
    if (before < selection->wanted && selection->wanted <= before + size) {
        answer[0] = THREAD;
        answer[1] = selection->wanted - before;
        answer[2] = size;
    }
    barrier();
    selection->prefix |= (u64)answer[0] << 8 * byte;
    selection->mask |= 0xFFull << 8 * byte;
    selection->wanted = answer[1];
    selection->tied = answer[2];
}

/* A radix select: keeps the first items of each span, in any order, since a sort follows. For keys of 32
 * bits. Bit i of `bytes` is set if byte i of an item can break a tie. */
DEVICE void select_spans(struct sort_pass pass, unsigned bytes, const void *from, void *to,
                         unsigned char *pool, int block)
{
    int row = block / pass.spans, first = block % pass.spans * pass.span,
        count = lesser(pass.length - first, pass.span);
    struct selection selection = {0, 0, (unsigned)lesser(pass.kept, count), (unsigned)count};
    unsigned *n_stored = (unsigned *)pool;
    FOR_UNROLLED (i, 4)
        if (bytes >> (7 - i) & 1 && selection.wanted < selection.tied)
            refine_selection(pass, 7 - i, from, row, first, count, (unsigned *)pool, &selection);
    for (int byte = 3; byte >= 0 && selection.wanted < selection.tied; byte--)
        if (bytes >> byte & 1)
            refine_selection(pass, byte, from, row, first, count, (unsigned *)pool, &selection);
    if (THREAD == 0)
        *n_stored = 0;
    barrier();
    for (int done = THREAD; done < count; done += SORT_THREADS * pass.items) {
        struct sort_item own[SORT_MOST_ITEMS];
        load_batch(pass, from, row, first, count, done, own);
        FOR_UNROLLED (i, pass.items)
            if (done + i * SORT_THREADS < count && (own[i].key & selection.mask) <= selection.prefix)
                store_item(pass, to, row, block % pass.spans * pass.kept + count_in_shared(n_stored), own[i]);
    }
}
