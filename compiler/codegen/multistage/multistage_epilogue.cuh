/* The epilogue of multistage_kernel.cuh. In each pass, every warp puts 16 rows of its accumulators into
 * shared memory. The block reads them back along the rows, VECTOR columns to a thread, so that every
 * access to global memory is 16 bytes wide and coalesced. */

enum {
    VECTOR_WORDS = F32_RESULT ? VECTOR : VECTOR / 2,
    ROW_VECTORS = COLUMNS / VECTOR,
    ROW_THREADS = TILE_COLUMNS / VECTOR,
    PASS_VECTORS = WARP_COLUMNS / 2 / VECTOR, /* of a thread */
    STAGED_PITCH = TILE_COLUMNS + 8           /* padded against bank conflicts */
};

#if HAS_GENERATED_EPILOGUE
#define EPILOGUE_OPERANDS                                                                                    \
    {                                                                                                        \
        EPILOGUE_VALUES                                                                                      \
    }
#else
typedef int epilogue_operands, epilogue_column, epilogue_row;
#define EPILOGUE_OPERANDS 0
#define epilogue_load_column(...) (void)0
#define epilogue_load_row(...) (void)0
#define epilogue_finish_row(...) (void)0
#endif

typedef struct {
    operands given;
    epilogue_operands generated;
} destination;

/* What is loaded once for a vector's columns, and what for each row. */
typedef struct {
    ALIGNED unsigned bias[VECTOR_WORDS];
    float rescale;
    epilogue_column generated;
} column_operands;

typedef struct {
    ALIGNED unsigned residual[VECTOR_WORDS];
    epilogue_row generated;
} row_operands;

DEVICE void move_vector(int element_bytes, void *to, const void *from)
{
    FOR_UNROLLED (i, element_bytes * VECTOR / 16)
        MOVE(16, (char *)to + 16 * i, (const char *)from + 16 * i);
}

/* Among the columns of all groups, and the rows of all matrices, as the bias and a generated epilogue count.
 */
DEVICE int whole_column(unsigned matrix, unsigned column)
{
    return (GROUPED ? matrix * COLUMNS : 0) + column;
}

DEVICE int whole_row(unsigned matrix, int row)
{
    return GROUPED || row < 0 ? row : (int)matrix * ROWS + row;
}

DEVICE unsigned result_offset(unsigned matrix, unsigned row, unsigned column)
{
    return matrix * Y_BATCH + row * Y_ROW + column;
}

DEVICE unsigned partial_offset(unsigned split, unsigned matrix, unsigned row, unsigned column)
{
    return ((split * BATCH + matrix) * ROWS + row) * COLUMNS + column;
}

DEVICE void load_for_column(column_operands *loaded, const destination *to, unsigned matrix, unsigned column)
{
    loaded->rescale = HAS_RESCALE ? *to->given.rescale : 1;
    if (HAS_BIAS)
        move_vector(sizeof(result), loaded->bias, to->given.bias + whole_column(matrix, column));
    epilogue_load_column(&loaded->generated, &to->generated, whole_column(matrix, column) / VECTOR);
}

/* A negative row does nothing. */
DEVICE void load_for_row(row_operands *loaded, const destination *to, unsigned matrix, int row,
                         unsigned column)
{
    FOR_UNROLLED (i, VECTOR_WORDS)
        loaded->residual[i] = 0;
    if (HAS_RESIDUAL && row >= 0)
        move_vector(sizeof(result), loaded->residual,
                    to->given.residual + result_offset(matrix, row, column));
    epilogue_load_row(&loaded->generated, &to->generated, whole_row(matrix, row),
                      whole_column(matrix, column) / VECTOR);
}

DEVICE float stored_value(const unsigned *words, int i)
{
    return F32_RESULT ? float_from_bits(words[i]) : unpack(words[i / 2], i % 2);
}

DEVICE void finish_vector(const destination *to, float values[VECTOR], const column_operands *for_column,
                          const row_operands *for_row, unsigned matrix, int row, unsigned column)
{
    FOR_UNROLLED (i, VECTOR) {
        if (HAS_RESCALE)
            values[i] *= for_column->rescale;
        if (HAS_BIAS)
            values[i] += stored_value(for_column->bias, i);
        if (HAS_RESIDUAL)
            values[i] += stored_value(for_row->residual, i);
        values[i] = HAS_RELU ? maximumf(values[i], 0) : HAS_GELU ? gelu_tanhf(values[i]) : values[i];
    }
    ALIGNED unsigned words[VECTOR_WORDS];
    FOR_UNROLLED (i, VECTOR_WORDS)
        words[i] = F32_RESULT ? bits_from_float(values[i])
                              : pack(values[2 * i % VECTOR], values[2 * i % VECTOR + 1]);
    if (EPILOGUE_KEEPS_RESULT && row >= 0)
        move_vector(sizeof(result), to->given.y + result_offset(matrix, row, column), words);
    epilogue_finish_row(&for_column->generated, &for_row->generated, &to->generated, whole_row(matrix, row),
                        whole_column(matrix, column) / VECTOR, words, 0);
}

/* Registers cannot be indexed, so each pass has its own stores. */
DEVICE void stage_accumulators(warp_tile accumulators, int pass, place at)
{
    float *corner = (float *)shared_memory + (16 * at.warp_m + at.lane / 4) * STAGED_PITCH +
                    at.warp_n * WARP_COLUMNS + at.lane % 4 * 2;
    FOR_UNROLLED (i, WARP_ROWS / 16)
        if (i == pass)
            FOR_UNROLLED (j, WARP_COLUMNS / 4) {
                ALIGNED float pair[2] = {accumulators[i][j / 2][j % 2 * 2],
                                         accumulators[i][j / 2][j % 2 * 2 + 1]};
                MOVE(8, corner + j % 2 * 8 * STAGED_PITCH + j / 2 * 8, pair);
            }
}

DEVICE unsigned staged_row(int vector, place at)
{
    return at.thread / ROW_THREADS + vector * (THREADS / ROW_THREADS);
}

/* The loop over passes is not unrolled, so that a generated epilogue is compiled only for one. */
DEVICE void run_epilogue(const destination *to, float *workspace, warp_tile accumulators, const phase *of,
                         place at)
{
    const unsigned in_tile = at.thread % ROW_THREADS * VECTOR;
    const int has_column = COLUMNS % TILE_COLUMNS == 0 || at.first_column + in_tile < COLUMNS;
    const unsigned column = has_column ? at.first_column + in_tile : 0;
    column_operands for_column;
    if (SPLITS == 1)
        load_for_column(&for_column, to, at.matrix, column);
#pragma unroll 1
    for (int pass = 0; pass < WARP_ROWS / 16; pass++) {
        int rows[PASS_VECTORS];
        row_operands for_rows[PASS_VECTORS];
        FOR_UNROLLED (i, PASS_VECTORS) {
            const unsigned row = staged_row(i, at) / 16 * WARP_ROWS + 16 * pass + staged_row(i, at) % 16;
            rows[i] = has_column ? result_row(at.first_row + row, of) : -1;
            if (SPLITS == 1)
                load_for_row(&for_rows[i], to, at.matrix, rows[i], column);
        }
        barrier(); /* the last fragments, or the pass before, have been read */
        stage_accumulators(accumulators, pass, at);
        barrier();
        FOR_UNROLLED (i, PASS_VECTORS) {
            ALIGNED float values[VECTOR];
            move_vector(4, values, (const float *)shared_memory + staged_row(i, at) * STAGED_PITCH + in_tile);
            if (SPLITS == 1)
                finish_vector(to, values, &for_column, &for_rows[i], at.matrix, rows[i], column);
            else if (rows[i] >= 0)
                move_vector(4, workspace + partial_offset(at.split, at.matrix, rows[i], column), values);
        }
    }
}
