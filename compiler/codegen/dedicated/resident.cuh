/* A recurrence whose 16-bit matrix stays on the chip. A cluster takes up to 8 rows of one direction through
 * all steps, and each of its blocks has some of the units. The hardware starts a cluster's blocks together,
 * and clusters never wait for each other, so other work on the GPU cannot cause a deadlock.
 *
 * In a round, the warps multiply their pieces of the matrix with the vectors, and leave the sums in shared
 * memory. After a barrier, each thread steps two units of one row, and sends what they emit to all blocks. An
 * mbarrier counts the bytes of the next vectors as they arrive. There are two buffers for those, which is
 * enough, since no block can send for the next round before all have finished reading in the last.
 *
 * Threads: 256. The warps are `row_warps` across the matrix's rows, and the rest along them. A warp's first
 * pieces are in registers, the next in shared memory, and any others are loaded in each round.
 * Shared memory: two mbarriers, the vectors, the sums and those pieces. Follows cells.cuh, for float. */
enum { MOST_RESIDENT_PIECES = 24, MOST_WARP_TILES = 8, RESIDENT_VECTORS_AT = 16 };

struct residence {
    int cluster, rows, units;     /* the blocks and rows of a cluster, and the units of a block */
    int row_warps, tiles, chunks; /* a warp has `tiles` by `chunks` pieces */
    int in_registers, in_shared;
    int vector_stride, sum_stride; /* in elements, from row to row */
    int sums_at, pieces_at;        /* in bytes */
};

#ifdef __CUDA_ARCH__
extern SHARED ALIGNED unsigned char resident_memory[];

DEVICE unsigned char *memory_of_block(int rank)
{
    return resident_memory;
}

/* The barrier also orders the stores that clear the vectors before those of other blocks. */
DEVICE void open_exchange(unsigned char *memory)
{
#if __CUDA_ARCH__ >= 900
    if (THREAD < 2)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
                     :
                     : "r"(shared_address(memory + 8 * THREAD))
                     : "memory");
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

DEVICE void send_words(unsigned char *memory, int rank, int at, const unsigned *words, int buffer)
{
#if __CUDA_ARCH__ >= 900
    unsigned there;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(shared_address(memory)), "r"(rank));
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
        :
        : "r"(there + at), "r"(there + 8 * buffer), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
#endif
}

DEVICE void await_vectors(unsigned char *memory, int round, int bytes)
{
#if __CUDA_ARCH__ >= 900
    unsigned signal = shared_address(memory + round % 2 * 8);
    if (THREAD == 0)
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :
                     : "r"(signal), "r"(bytes)
                     : "memory");
    asm volatile("{ .reg .pred done;"
                 "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
                 :
                 : "r"(signal), "r"(round / 2 % 2)
                 : "memory");
#endif
}
#else
/* The blocks of a cluster take turns on one core. Here an mbarrier is the count of the bytes that have come.
 */
SHARED ALIGNED unsigned char resident_memory[8][99 << 10];

DEVICE unsigned char *memory_of_block(int rank)
{
    return resident_memory[rank];
}

DEVICE void open_exchange(unsigned char *memory)
{
    *(int *)memory = *(int *)(memory + 8) = 0;
    await_bytes(0, 0);
}

DEVICE void send_words(unsigned char *memory, int rank, int at, const unsigned *words, int buffer)
{
    MOVE(16, resident_memory[rank] + at, words);
    *(int *)(resident_memory[rank] + 8 * buffer) += 16;
}

DEVICE void await_vectors(unsigned char *memory, int round, int bytes)
{
    await_bytes(0, 0);
    if (THREAD == 0 && (*(int *)(memory + round % 2 * 8) -= bytes))
        __builtin_trap(); /* a GPU would hang */
}
#endif

/* Four lanes join their pairs of units, since 16 bytes are the most that one store sends. */
DEVICE void send_pair(struct residence home, unsigned char *memory, int at, unsigned pair, int buffer,
                      int sends)
{
    if (home.cluster == 1) {
        if (sends)
            *(unsigned *)(memory + at) = pair;
        return;
    }
    unsigned other = shuffle_bits(pair, 1), two[2] = {THREAD & 1 ? other : pair, THREAD & 1 ? pair : other};
    ALIGNED unsigned words[4];
    EACH (2) {
        other = shuffle_bits(two[l], 2);
        words[l] = THREAD & 2 ? other : two[l];
        words[2 + l] = THREAD & 2 ? two[l] : other;
    }
    FOR_UNROLLED (i, (home.cluster + 3) / 4)
        if (sends && 4 * i + THREAD % 4 < home.cluster)
            send_words(memory, 4 * i + THREAD % 4, at & ~15, words, buffer);
}

DEVICE struct piece load_own_piece(struct recurrence shape, struct residence home, const void *matrix,
                                   int direction, int rank, int number)
{
    int warp = THREAD / 32, rows[2];
    EACH (2)
        rows[l] = matrix_row(shape, direction, rank * home.units, home.units,
                             (warp % home.row_warps * home.tiles + number % home.tiles) * 16 + 8 * l +
                                 THREAD % 32 / 4);
    return load_piece(shape, matrix, rows, home.cluster * home.units,
                      warp / home.row_warps * home.chunks + number / home.tiles);
}

DEVICE unsigned char *shared_piece(struct residence home, unsigned char *memory, int number, int half)
{
    return memory + home.pieces_at + ((number - home.in_registers) * 2 + half) * 16 * RECURRENT_THREADS +
           16 * THREAD;
}

DEVICE void multiply_resident(struct recurrence shape, struct residence home, const void *matrix,
                              int direction, int rank, const struct piece *pieces, int round)
{
    unsigned char *memory = memory_of_block(rank);
    int warp = THREAD / 32, split = warp / home.row_warps, row = lesser(THREAD % 32 / 4, home.rows - 1);
    const f16 *vector = (const f16 *)(memory + RESIDENT_VECTORS_AT) +
                        (round % 2 * home.rows + row) * home.vector_stride + split * home.chunks * 32 +
                        THREAD % 4 * 8;
    float sums[MOST_WARP_TILES][4] = {{0}};
    FOR_UNROLLED (chunk, home.chunks) {
        ALIGNED unsigned entries[4];
        MOVE(16, entries, vector + 32 * chunk);
        FOR_UNROLLED (tile, home.tiles) {
            int number = chunk * home.tiles + tile;
            struct piece piece;
            if (number < home.in_registers)
                piece = pieces[number];
            else if (number < home.in_registers + home.in_shared)
                EACH (2)
                    MOVE(16, piece.words + 4 * l, shared_piece(home, memory, number, l));
            else
                piece = load_own_piece(shape, home, matrix, direction, rank, number);
            multiply_piece(shape.matrix_type, sums[tile], piece, entries, 8);
        }
    }
    float *table = (float *)(memory + home.sums_at) + split * home.rows * home.sum_stride;
    FOR_UNROLLED (tile, home.tiles)
        share_sums(table + (warp % home.row_warps * home.tiles + tile) * 16, home.sum_stride, home.rows,
                   sums[tile]);
}

DEVICE void send_emitted(struct recurrence shape, struct residence home, int rank,
                         float emitted[2][MOST_GATES], int round)
{
    int row = THREAD / (home.units / 2), unit = rank * home.units + THREAD % (home.units / 2) * 2;
    FOR_UNROLLED (i, shape.emitted) {
        int entry = (round % 2 * home.rows + row) * home.vector_stride + i * home.cluster * home.units + unit;
        unsigned pair = narrow_bits(shape.matrix_type, unit < shape.units ? emitted[0][i] : 0) |
                        narrow_bits(shape.matrix_type, unit + 1 < shape.units ? emitted[1][i] : 0) << 16;
        send_pair(home, memory_of_block(rank), RESIDENT_VECTORS_AT + 2 * entry, pair, round % 2,
                  row < home.rows);
    }
}

DEVICE void collect_sums(struct recurrence shape, struct residence home, int rank, float sums[2][MOST_GATES])
{
    int row = lesser(THREAD / (home.units / 2), home.rows - 1);
    const float *table =
        (const float *)(memory_of_block(rank) + home.sums_at) + THREAD % (home.units / 2) * 2;
    FOR_UNROLLED (split, RECURRENT_WARPS / home.row_warps)
        FOR_UNROLLED (i, shape.sums) {
            ALIGNED float two[2];
            MOVE(8, two, table + (split * home.rows + row) * home.sum_stride + i * home.units);
            EACH (2)
                sums[l][i] = split ? sums[l][i] + two[l] : two[l];
        }
}

/* A thread past the last row or unit repeats that one's loads, and stores nothing. Warps without any rest. */
DEVICE void run_resident(struct recurrence shape, struct residence home, struct recurrent_tensors tensors)
{
    int rank = BLOCK % home.cluster, direction = BLOCK / home.cluster % shape.directions;
    int own_row = THREAD / (home.units / 2),
        row = BLOCK / home.cluster / shape.directions * home.rows + own_row;
    int unit = rank * home.units + THREAD % (home.units / 2) * 2, rounds = shape.steps * shape.rounds;
    int has_cells = THREAD / 32 * 32 < home.rows * home.units / 2;
    unsigned char *memory = memory_of_block(rank);
    for (int at = RESIDENT_VECTORS_AT + 4 * THREAD; at < home.sums_at; at += 4 * RECURRENT_THREADS)
        *(unsigned *)(memory + at) = 0;
    if (home.cluster > 1)
        open_exchange(memory);
    else
        barrier();
    for (int number = home.in_registers; number < home.in_registers + home.in_shared; number++) {
        struct piece piece = load_own_piece(shape, home, tensors.matrix, direction, rank, number);
        EACH (2)
            MOVE(16, shared_piece(home, memory, number, l), piece.words + 4 * l);
    }
    struct piece pieces[MOST_RESIDENT_PIECES];
    FOR_UNROLLED (number, home.in_registers)
        pieces[number] = load_own_piece(shape, home, tensors.matrix, direction, rank, number);

    struct cell_place places[2];
    struct cell_float cells[2];
    float emitted[2][MOST_GATES];
    EACH (2) {
        places[l].direction = direction;
        places[l].row = lesser(row, shape.rows - 1);
        places[l].unit =
            shape.units % 2 ? lesser(unit + l, shape.units - 1) : lesser(unit, shape.units - 2) + l;
        cells[l] = start_cell_float(shape, tensors, places[l], emitted[l]);
    }
    send_emitted(shape, home, rank, emitted, 0);
    NEVER_UNROLL for (int round = 0; round < rounds; round++)
    {
        struct cell_inputs_float inputs[2];
        if (has_cells)
            EACH (2)
                inputs[l] = fetch_inputs_float(shape, tensors, places[l], round);
        if (home.cluster > 1)
            await_vectors(memory, round, 2 * home.rows * shape.emitted * home.cluster * home.units);
        else
            barrier();
        multiply_resident(shape, home, tensors.matrix, direction, rank, pieces, round);
        barrier();
        if (!has_cells)
            continue;
        float sums[2][MOST_GATES], states[2][2];
        collect_sums(shape, home, rank, sums);
        EACH (2)
            step_cell_float(shape, tensors, places[l], round, inputs[l], sums[l], &cells[l], states[l],
                            emitted[l]);
        if (round + 1 < rounds)
            send_emitted(shape, home, rank, emitted, round + 1);
        EACH (2)
            if (own_row < home.rows && row < shape.rows && unit + l < shape.units)
                store_states_float(shape, tensors, places[l], round, states[l]);
    }
}
