/* Moves attention's tiles without TMA. A tile is named by its offset in shared memory. It is a row of panels,
 * each 64 elements wide and with the 128-byte swizzle. Given THREADS. */
enum { ROW_BYTES = 128 };
enum { PASS = THREADS / 8 }; /* the rows that a block copies at a time, eight threads to each */
enum { DOWN_FIRST, ACROSS_FIRST };

/* The offset in a panel of one of a row's 16-byte pieces. */
DEVICE int place_of(int row, int piece)
{
    return row * ROW_BYTES + ((piece ^ (row & 7)) << 4);
}

/* The four 8 x 8 quarters of 16 x 16 elements, in that order. `row` and `column` are multiples of 16. */
DEVICE void load_square(unsigned *to, int tile, int rows, int row, int column, int order, int transposed)
{
    unsigned own = lane();
    int place =
        order == DOWN_FIRST ? place_of(own % 16, own / 16) : place_of(own % 8 + own / 16 * 8, own / 8 % 2);
    int offset = tile + ((column >> 6) * rows + row) * ROW_BYTES + (place ^ (column & 63) * 2);
    load_matrices(to, shared_at(offset), 4, transposed);
}

/* Starts to copy `count` rows of a tile from `begin` on. What lies past `valid` rows or `columns` becomes
 * zero. */
DEVICE void load_tile(int tile, int rows, int width, int begin, int count, const f16 *from, int stride,
                      int valid, int columns)
{
    int row = begin + THREAD / 8, column = THREAD % 8 * 8;
    int to = tile + begin * ROW_BYTES + place_of(THREAD / 8, THREAD % 8);
    from += (unsigned)(row * stride + column);
#pragma unroll
    for (int down = 0; down < count; down += PASS)
#pragma unroll
        for (int across = 0; across < width; across += 64)
            if (((rows % PASS == 0 && rows % count == 0) || row + down < rows) &&
                (across + 64 <= width || column + across < width))
                async_copy_16(to + (across / 64 * rows + down) * ROW_BYTES,
                              from + ((i64)down * stride + across),
                              row + down < valid && column + across < columns);
}

/* Writes a warp's accumulators, of which this thread has parts of `row` and of the eighth after it. Four
 * lanes trade pairs until each has 16 adjacent bytes. */
DEVICE void store_rows(f16 *to, int stride, int row, int rows, int column, int columns,
                       const float *accumulators, int width, float factor)
{
    FOR_UNROLLED (i, width / 16) {
        ALIGNED unsigned pairs[4];
        const float *first = accumulators + i / 2 * 16 + i % 2 * 2;
        EACH (4)
            pairs[l] = pack(factor * first[4 * l], factor * first[4 * l + 1]);
        EACH (4) {
            int bit = 1 + l / 2, low = l % 2 * (3 - bit), upper = THREAD & bit;
            unsigned traded = shuffle_bits(upper ? pairs[low] : pairs[low + bit], bit);
            pairs[low] = upper ? traded : pairs[low];
            pairs[low + bit] = upper ? pairs[low + bit] : traded;
        }
        int down = row + i % 2 * 8, across = column + i / 2 * 32 + THREAD % 4 * 8;
        if (down < rows && across < columns)
            store_16_bytes(to + (down * stride + across), pairs);
    }
}
