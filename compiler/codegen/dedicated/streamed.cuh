/* A recurrence of any size and type, on any GPU. The matrix is read again in each round, and the vectors and
 * the cells lie in global scratch memory.
 *
 * A tile is some units of a group: some rows of one direction. Where the groups can fill the GPU or the
 * matrix is small, a block takes one group through all rounds. Otherwise blocks draw tickets, each for one
 * tile of one round, and wait until the group's round before is done. Only running blocks hold tickets, so
 * the grid need not be resident at once, and other work on the GPU cannot cause a deadlock.
 *
 * Threads: 256, in `splits` teams that share the products' K. Shared memory: each team's sums.
 * Follows cells.cuh, and is given the same. */
#ifndef STREAMED_TYPES
#define STREAMED_TYPES
enum { NEXT_TILE, BLOCKS_FINISHED, TILES_DONE }; /* the counters; the last is one for each group */
enum { THREAD_SUMS = 4, MOST_PLAIN_ROWS = 8, STREAMED_TILES = 2, MOST_ROW_OCTETS = 4 };

struct streaming {
    int rows, units;    /* of a tile */
    int groups, tiles;  /* the second of a group */
    int blocks;         /* that draw tickets; 0 for one block to a group */
    int splits;         /* the lanes, or on tensor cores the warps, that share a sum */
    int padded, length; /* the entries of a vector: for each emitted value, and in all */
    int sum_stride, split_stride;
};
#endif

/* Scratch holds two buffers of vectors, and then the cells. */
DEVICE void *TYPED(vector_of)(struct recurrence shape, struct streaming plan, void *scratch, int round,
                              int direction, int row)
{
    i64 entry = (((i64)(round % 2) * shape.directions + direction) * shape.rows + row) * plan.length;
    return (char *)scratch + entry * (shape.on_tensor_cores ? 2 : sizeof(real));
}

DEVICE struct TYPED(cell) *
    TYPED(cell_of)(struct recurrence shape, struct streaming plan, void *scratch, struct cell_place place)
{
    return (struct TYPED(cell) *)TYPED(vector_of)(shape, plan, scratch, 0, 2 * shape.directions, 0) +
           (place.direction * shape.rows + place.row) * shape.units + place.unit;
}

DEVICE void TYPED(put_entry)(struct recurrence shape, void *vector, int at, real value)
{
    if (shape.on_tensor_cores)
        ((f16 *)vector)[at] = (f16)narrow_bits(shape.matrix_type, (float)value);
    else
        ((real *)vector)[at] = value;
}

/* The last unit also clears the padding. */
DEVICE void TYPED(emit)(struct recurrence shape, struct streaming plan, void *scratch, int round,
                        struct cell_place place, const real *emitted)
{
    void *vector = TYPED(vector_of)(shape, plan, scratch, round, place.direction, place.row);
    FOR_UNROLLED (i, shape.emitted) {
        TYPED(put_entry)(shape, vector, i * plan.padded + place.unit, emitted[i]);
        int end = i == shape.emitted - 1 ? plan.length : (i + 1) * plan.padded;
        for (int at = i * plan.padded + shape.units; round < 2 && place.unit == shape.units - 1 && at < end;
             at++)
            TYPED(put_entry)(shape, vector, at, 0);
    }
}

/* The part of a row that meets 4 entries of the vector, from `k` on. */
DEVICE void TYPED(load_four)(struct recurrence shape, struct streaming plan, const void *matrix, int row,
                             int k, real *values)
{
    int unit = k % plan.padded, at = row + k / plan.padded * shape.units + unit;
    ALIGNED unsigned words[4];
    if (shape.units % 4 || shape.matrix_type == TYPE_F64) {
        EACH (4)
            values[l] = unit + l < shape.units ? TYPED(read_as)(matrix, shape.matrix_type, at + l) : 0;
    } else if (shape.matrix_type == TYPE_F32) {
        MOVE(16, words, (const float *)matrix + at);
        EACH (4)
            values[l] = float_from_bits(words[l]);
    } else {
        MOVE(8, words, (const f16 *)matrix + at);
        EACH (4) {
            f16 bits = (f16)(words[l / 2] >> l % 2 * 16);
            values[l] = shape.matrix_type == TYPE_F16 ? from_f16(bits) : from_bf16(bits);
        }
    }
}

/* `first` is the tile's first cell. Rows past the matrix's or the batch's end repeat another, and are
 * ignored. */
DEVICE void TYPED(multiply_plainly)(struct recurrence shape, struct streaming plan, const void *matrix,
                                    void *scratch, struct cell_place first, int round, real *table)
{
    int split = THREAD % plan.splits, own = THREAD / plan.splits * THREAD_SUMS, starts[THREAD_SUMS];
    if (own >= shape.sums * plan.units)
        return;
    FOR_UNROLLED (i, THREAD_SUMS)
        starts[i] = greater(matrix_row(shape, first.direction, first.unit, plan.units, own + i), 0);
    real sums[MOST_PLAIN_ROWS][THREAD_SUMS] = {{0}};
    UNROLL_4 for (int k = 4 * split; k < plan.length; k += 4 * plan.splits)
    {
        real factors[THREAD_SUMS][4];
        FOR_UNROLLED (i, THREAD_SUMS)
            TYPED(load_four)(shape, plan, matrix, starts[i], k, factors[i]);
        FOR_UNROLLED (row, plan.rows) {
            const real *vector = (const real *)TYPED(vector_of)(shape, plan, scratch, round, first.direction,
                                                                lesser(first.row + row, shape.rows - 1));
            ALIGNED real entries[4];
            FOR_UNROLLED (word, (int)sizeof(real) / 4)
                MOVE(16, entries + 2 * word, vector + k + 2 * word);
            FOR_UNROLLED (i, THREAD_SUMS)
                EACH (4)
                    sums[row][i] += factors[i][l] * entries[l];
        }
    }
    FOR_UNROLLED (row, plan.rows)
        FOR_UNROLLED (i, THREAD_SUMS)
            table[split * plan.split_stride + row * plan.sum_stride + own + i] = sums[row][i];
}

DEVICE void TYPED(multiply_pieces)(struct recurrence shape, struct streaming plan, const void *matrix,
                                   void *scratch, struct cell_place first, int round, float *table)
{
    int split = THREAD / 32, octets = (plan.rows + 7) / 8, starts[STREAMED_TILES][2];
    FOR_UNROLLED (tile, STREAMED_TILES)
        EACH (2)
            starts[tile][l] = matrix_row(shape, first.direction, first.unit, plan.units,
                                         16 * tile + 8 * l + THREAD % 32 / 4);
    float sums[STREAMED_TILES][MOST_ROW_OCTETS][4] = {{{0}}};
    UNROLL_4 for (int chunk = split; chunk < plan.length / 32; chunk += RECURRENT_WARPS)
    {
        struct piece pieces[STREAMED_TILES];
        FOR_UNROLLED (tile, STREAMED_TILES)
            pieces[tile] = load_piece(shape, matrix, starts[tile], plan.padded, chunk);
        FOR_UNROLLED (octet, octets) {
            int row = lesser(first.row + 8 * octet + THREAD % 32 / 4, shape.rows - 1);
            ALIGNED unsigned entries[4];
            MOVE(16, entries,
                 (const f16 *)TYPED(vector_of)(shape, plan, scratch, round, first.direction, row) +
                     32 * chunk + THREAD % 4 * 8);
            FOR_UNROLLED (tile, STREAMED_TILES)
                multiply_piece(shape.matrix_type, sums[tile][octet], pieces[tile], entries, 8);
        }
    }
    FOR_UNROLLED (tile, STREAMED_TILES)
        FOR_UNROLLED (octet, octets)
            share_sums(table + split * plan.split_stride + 8 * octet * plan.sum_stride + 16 * tile,
                       plan.sum_stride, plan.rows - 8 * octet, sums[tile][octet]);
}

/* Leaves the totals in the first team's table. */
DEVICE void TYPED(multiply_tile)(struct recurrence shape, struct streaming plan, const void *matrix,
                                 void *scratch, struct cell_place first, int round, real *table)
{
    if (shape.on_tensor_cores)
        TYPED(multiply_pieces)(shape, plan, matrix, scratch, first, round, (float *)table);
    else
        TYPED(multiply_plainly)(shape, plan, matrix, scratch, first, round, table);
    barrier();
    int count = shape.sums * plan.units;
    for (int i = THREAD; i < plan.rows * count; i += RECURRENT_THREADS) {
        real *sum = table + i / count * plan.sum_stride + i % count, total = 0;
        FOR_UNROLLED (split, plan.splits)
            total += sum[split * plan.split_stride];
        *sum = total;
    }
    barrier();
}

/* Round -1 starts the cells. */
DEVICE void TYPED(run_tile)(struct recurrence shape, struct streaming plan, struct recurrent_tensors tensors,
                            void *scratch, real *table, int group, int tile, int round)
{
    struct cell_place first = {group % shape.directions, group / shape.directions * plan.rows,
                               tile * plan.units};
    if (round >= 0)
        TYPED(multiply_tile)(shape, plan, tensors.matrix, scratch, first, round, table);
    for (int i = THREAD; i < plan.rows * plan.units; i += RECURRENT_THREADS) {
        struct cell_place place = {first.direction, first.row + i / plan.units, first.unit + i % plan.units};
        if (place.row >= shape.rows || place.unit >= shape.units)
            continue;
        struct TYPED(cell) *home = TYPED(cell_of)(shape, plan, scratch, place), cell;
        real sums[MOST_GATES], states[2], emitted[MOST_GATES];
        if (round < 0) {
            cell = TYPED(start_cell)(shape, tensors, place, emitted);
        } else {
            cell = *home;
            FOR_UNROLLED (j, shape.sums)
                sums[j] = table[i / plan.units * plan.sum_stride + j * plan.units + i % plan.units];
            TYPED(step_cell)
            (shape, tensors, place, round, TYPED(fetch_inputs)(shape, tensors, place, round), sums, &cell,
             states, emitted);
            TYPED(store_states)(shape, tensors, place, round, states);
        }
        TYPED(emit)(shape, plan, scratch, round + 1, place, emitted);
        *home = cell;
    }
    barrier();
}

/* The first word of `pool` passes on a ticket. A fence also drops what the multiprocessor has cached. */
DEVICE void TYPED(draw_tiles)(struct recurrence shape, struct streaming plan,
                              struct recurrent_tensors tensors, void *scratch, unsigned *counters,
                              unsigned char *pool)
{
    unsigned *drawn = (unsigned *)pool, per_round = plan.groups * plan.tiles;
    unsigned end = per_round * (shape.steps * shape.rounds + 1u);
    unsigned next = THREAD == 0 ? count_up_to(&counters[NEXT_TILE], ~0u) : 0;
    for (;;) {
        if (THREAD == 0) {
            *drawn = next;
            const volatile unsigned *done = &counters[TILES_DONE + next % per_round / plan.tiles];
            while (next < end && *done < next / per_round * plan.tiles)
                continue;
            fence();
        }
        barrier();
        unsigned ticket = *drawn, group = ticket % per_round / plan.tiles;
        if (ticket >= end)
            break;
        TYPED(run_tile)
        (shape, plan, tensors, scratch, (real *)(pool + 16), group, ticket % plan.tiles,
         (int)(ticket / per_round) - 1);
        if (THREAD == 0) {
            next = count_up_to(&counters[NEXT_TILE], ~0u);
            fence();
            count_up_to(&counters[TILES_DONE + group], ~0u);
        }
    }
    if (finishes_last(&counters[BLOCKS_FINISHED], plan.blocks, (int *)pool + 1))
        for (int i = THREAD; i < TILES_DONE + plan.groups; i += RECURRENT_THREADS)
            counters[i] = 0;
}

DEVICE void TYPED(run_streamed)(struct recurrence shape, struct streaming plan,
                                struct recurrent_tensors tensors, void *scratch, unsigned *counters,
                                unsigned char *pool, int block)
{
    if (plan.blocks) {
        TYPED(draw_tiles)(shape, plan, tensors, scratch, counters, pool);
        return;
    }
    NEVER_UNROLL for (int round = -1; round < shape.steps * shape.rounds; round++)
        NEVER_UNROLL for (int tile = 0; tile < plan.tiles; tile++)
            TYPED(run_tile)(shape, plan, tensors, scratch, (real *)(pool + 16), block, tile, round);
}
