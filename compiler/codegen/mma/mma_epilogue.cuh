/* The split-K reduction and the epilogue of mma_kernel.cuh.
 *
 * A thread finishes PIECES pieces, each of PIECE_COLUMNS adjacent results and all in the same columns.
 * Without split-K those are its own accumulators. With it, the tile is dealt out anew to all of the block's
 * threads. */

enum {
    ROW_PIECES = TILE_COLUMNS / PIECE_COLUMNS,
    PIECES = SPLITS_K ? (TILE_ROWS * ROW_PIECES + THREADS - 1) / THREADS : 2 * X_GROUPS,
    PIECE_BYTES = PIECE_COLUMNS * (F32_RESULT ? 4 : 2),
    PIECE_WORDS = PIECE_BYTES / 4,
    PARTIAL_PITCH = TILE_COLUMNS + 4, /* padded against bank conflicts */
    INBOX_BYTES = 4 * (CLUSTER - 1) * TILE_SIZE
};

/* Within a tile. */
DEVICE int piece_row(place at, int piece)
{
    return SPLITS_K ? at.thread / ROW_PIECES + piece * (THREADS / ROW_PIECES)
                    : tile_row(at, piece / 2, 2 * at.quad + piece % 2);
}

DEVICE int piece_column(place at)
{
    return (SPLITS_K ? at.thread % ROW_PIECES : 8 * at.warp_n + at.group_row) * PIECE_COLUMNS;
}

DEVICE int is_piece(place at, int piece)
{
    return !SPLITS_K || TILE_ROWS * ROW_PIECES % THREADS == 0 || piece_row(at, piece) < TILE_ROWS;
}

/* Its offset in y, or -1 for a piece that is not this thread's to write. */
DEVICE int piece_offset(place at, int tile, int piece)
{
    int row = tile * TILE_ROWS + piece_row(at, piece), column = at.first_column + piece_column(at);
    int exists = at.rank == 0 && is_piece(at, piece) && (ROWS % TILE_ROWS == 0 || row < ROWS) &&
                 (COLUMNS % TILE_COLUMNS == 0 || column < COLUMNS);
    return exists ? row * Y_ROW + column : -1;
}

/* A negative offset gives zeros. */
DEVICE void load_piece(unsigned to[PIECE_WORDS], const result *from, int offset, place at)
{
    FOR_UNROLLED (i, PIECE_WORDS)
        to[i] = 0;
    if (Y_VECTORS) {
        FOR_UNROLLED (i, (PIECE_BYTES + 15) / 16)
            load_early(at_most(PIECE_BYTES, 16), to + 4 * i,
                       offset >= 0 ? (const char *)(from + offset) + 16 * i : (const char *)zeros);
    } else if (offset >= 0) {
        FOR_UNROLLED (i, PIECE_COLUMNS)
            if (at.first_column + piece_column(at) + i < COLUMNS)
                to[F32_RESULT ? i : i / 2] |= F32_RESULT ? bits_from_float(from[offset + i])
                                                         : (unsigned)from[offset + i] << 16 * (i % 2);
    }
}

/* Of this thread's pieces in the bias, or -1. */
DEVICE int bias_offset_of(place at)
{
    int column = at.first_column + piece_column(at);
    return COLUMNS % TILE_COLUMNS == 0 || column < COLUMNS ? column : -1;
}

DEVICE void load_residuals(unsigned residuals[PIECES][PIECE_WORDS], const result *residual, place at,
                           int tile)
{
    FOR_UNROLLED (piece, PIECES)
        load_piece(residuals[piece], residual, piece_offset(at, tile, piece), at);
}

DEVICE float piece_value(const unsigned *piece, int i)
{
    return F32_RESULT ? float_from_bits(piece[i]) : unpack(piece[i / 2], i % 2);
}

/* What a generated epilogue (codegen/epilogue.h) has loaded for the thread's pieces. */
#if HAS_GENERATED_EPILOGUE
typedef struct {
    epilogue_operands operands;
    int first_row; /* of this matrix of the batch */
    epilogue_column column;
    epilogue_row rows[PIECES];
} generated_epilogue;

DEVICE int piece_vector(place at)
{
    return at_most(at.first_column + piece_column(at), COLUMNS - PIECE_COLUMNS) / PIECE_COLUMNS;
}

DEVICE int result_row(const generated_epilogue *further, place at, int tile, int piece)
{
    return piece_offset(at, tile, piece) < 0 ? -1
                                             : further->first_row + tile * TILE_ROWS + piece_row(at, piece);
}

DEVICE void load_generated(generated_epilogue *further, place at, int tile)
{
    epilogue_load_column(&further->column, &further->operands, piece_vector(at));
    FOR_UNROLLED (piece, PIECES)
        epilogue_load_row(&further->rows[piece], &further->operands, result_row(further, at, tile, piece),
                          piece_vector(at));
}

DEVICE void finish_generated(const generated_epilogue *further, const unsigned *words, place at, int tile,
                             int piece)
{
    epilogue_finish_row(&further->column, &further->rows[piece], &further->operands,
                        result_row(further, at, tile, piece), piece_vector(at), words, 0);
}
#else
typedef int generated_epilogue;
#define load_generated(...) (void)0
#define finish_generated(...) (void)0
#endif

/* NaN stays NaN. */
DEVICE float activate(float value)
{
    return HAS_RELU ? maximumf(value, 0) : HAS_GELU ? gelu_tanhf(value) : value;
}

/* Leaves the results in `words` too, as they are stored. */
DEVICE void finish_piece(result *y, int offset, place at, float values[PIECE_COLUMNS], const unsigned *bias,
                         const unsigned *residual, unsigned words[PIECE_WORDS])
{
    FOR_UNROLLED (i, PIECE_COLUMNS) {
        float value = HAS_BIAS ? values[i] + piece_value(bias, i) : values[i];
        values[i] = activate(HAS_RESIDUAL ? value + piece_value(residual, i) : value);
    }
    FOR_UNROLLED (i, PIECE_WORDS)
        words[i] = F32_RESULT ? bits_from_float(values[i]) : pack(values[2 * i], values[2 * i + 1]);
    if (offset >= 0 && Y_VECTORS) {
        move(PIECE_BYTES, y + offset, words);
    } else if (offset >= 0) {
        FOR_UNROLLED (i, PIECE_COLUMNS)
            if (at.first_column + piece_column(at) + i < COLUMNS)
                y[offset + i] = F32_RESULT ? (result)values[i] : (result)(words[i / 2] >> 16 * (i % 2));
    }
}

/* The lane's accumulators for row 2 quad + odd of a group, in the order of their columns. */
DEVICE void gather_row(float *to, float group[W_GROUPS / 2][4], int odd)
{
    FOR_UNROLLED (i, W_GROUPS)
        to[i] = group[i / 2][2 * (i % 2) + odd];
}

/* Split-K within the block. The order of the additions is fixed. */
DEVICE void reduce_warps(float values[PIECES][PIECE_COLUMNS], warp_tile accumulators, place at)
{
    float *partial = (float *)(shared_memory + PARTIAL_AT);
    if (PERSISTENT)
        barrier(); /* the last tile's partial sums have been read */
    FOR_UNROLLED (i, 2 * X_GROUPS) {
        ALIGNED float own[W_GROUPS];
        gather_row(own, accumulators[i / 2], i % 2);
        int row = at.warp_k * TILE_ROWS + tile_row(at, i / 2, 2 * at.quad + i % 2);
        move(4 * W_GROUPS, partial + row * PARTIAL_PITCH + (8 * at.warp_n + at.group_row) * W_GROUPS, own);
    }
    barrier();
    FOR_UNROLLED (piece, PIECES)
        if (is_piece(at, piece))
            FOR_UNROLLED (warp, WARPS_K) {
                ALIGNED float other[PIECE_COLUMNS];
                move(4 * PIECE_COLUMNS, other,
                     partial + (warp * TILE_ROWS + piece_row(at, piece)) * PARTIAL_PITCH + piece_column(at));
                FOR_UNROLLED (i, PIECE_COLUMNS)
                    values[piece][i] = warp ? ADD_SUMS(values[piece][i], other[i]) : other[i];
            }
}

DEVICE u64 *inbox_signal(void)
{
    return (u64 *)(shared_memory + INBOX_AT + INBOX_BYTES);
}

/* Split-K within the cluster. Only its first block gets the totals. */
DEVICE void reduce_blocks(float values[PIECES][PIECE_COLUMNS], place at)
{
    float *inbox = (float *)(shared_memory + INBOX_AT);
    if (at.rank) {
        FOR_UNROLLED (piece, PIECES)
            if (is_piece(at, piece))
                send_to_first(inbox + (at.rank - 1) * TILE_SIZE +
                                  (piece * THREADS + at.thread) * PIECE_COLUMNS,
                              values[piece], PIECE_COLUMNS, inbox_signal());
        return;
    }
    wait_for_bytes(inbox_signal());
    FOR_UNROLLED (piece, PIECES)
        if (is_piece(at, piece))
            FOR_UNROLLED (sender, CLUSTER - 1) {
                ALIGNED float other[PIECE_COLUMNS];
                move(4 * PIECE_COLUMNS, other,
                     inbox + sender * TILE_SIZE + (piece * THREADS + at.thread) * PIECE_COLUMNS);
                FOR_UNROLLED (i, PIECE_COLUMNS)
                    values[piece][i] = ADD_SUMS(values[piece][i], other[i]);
            }
}

DEVICE void run_epilogue(result *y, warp_tile accumulators, const unsigned *biases,
                         unsigned residuals[PIECES][PIECE_WORDS], const generated_epilogue *further, place at,
                         int tile)
{
    float values[PIECES][PIECE_COLUMNS] = {0};
    if (SPLITS_K)
        reduce_warps(values, accumulators, at);
    else
        FOR_UNROLLED (piece, PIECES)
            gather_row(values[piece], accumulators[piece / 2], piece % 2);
    if (CLUSTER > 1)
        reduce_blocks(values, at);
    FOR_UNROLLED (piece, PIECES) {
        ALIGNED unsigned words[PIECE_WORDS];
        finish_piece(y, EPILOGUE_KEEPS_RESULT ? piece_offset(at, tile, piece) : -1, at, values[piece], biases,
                     residuals[piece], words);
        finish_generated(further, words, at, tile, piece);
    }
}
