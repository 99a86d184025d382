/* What the kernels of a recurrence share. ir/recurrence.h defines the operation, and ir/op.h the numbers of
 * the cells and the activations. Follows pieces.cuh. */
enum { CELL_RNN, CELL_LSTM, CELL_GRU, CELL_GRU_RESET_FIRST };
enum {
    FUNCTION_SIGMOID,
    FUNCTION_TANH,
    FUNCTION_RELU,
    FUNCTION_AFFINE,
    FUNCTION_LEAKY_RELU,
    FUNCTION_THRESHOLDED_RELU,
    FUNCTION_SCALED_TANH,
    FUNCTION_HARD_SIGMOID,
    FUNCTION_ELU,
    FUNCTION_SOFTSIGN
};
enum { RECURRENT_THREADS = 256, RECURRENT_WARPS = 8, MOST_CELL_INPUTS = 8, MOST_GATES = 4 };

#ifdef __CUDA_ARCH__
#define NEVER_UNROLL _Pragma("unroll 1")
#else
#define NEVER_UNROLL
#endif

struct cell_activation {
    int function;
    double alpha, beta;
};

struct recurrence {
    int cell, backward, reverse, coupled;
    int steps, rows, directions, units;
    int inputs, sums, emitted, states, vectors, rounds;
    int x_type, matrix_type, start_type, vectors_type, mask_type, result_type; /* -1 for what is absent */
    int on_tensor_cores;
    double clip;
    struct cell_activation gate, candidate, output;
};

struct recurrent_tensors {
    const void *x, *matrix, *start, *vectors, *mask;
    void *result;
};

struct cell_place {
    int direction, row, unit;
};

/* The step of a round. */
DEVICE int step_of(struct recurrence shape, int direction, int round)
{
    return direction != shape.reverse ? shape.steps - 1 - round / shape.rounds : round / shape.rounds;
}

/* A value that FP16 cannot hold becomes NaN, which no activation hides from the guard. */
DEVICE unsigned narrow_bits(int type, float value)
{
    return type == TYPE_BF16 ? to_bf16(value) : fabsf(value) < 65520.0f ? to_f16(value) : 0x7FFF;
}

/* A tile's rows are `tile_units` units of each sum in turn. Gives where one starts in the matrix, or -1. */
DEVICE int matrix_row(struct recurrence shape, int direction, int first_unit, int tile_units, int row)
{
    int sum = row / tile_units, unit = first_unit + row % tile_units;
    return sum < shape.sums && unit < shape.units
               ? ((direction * shape.sums + sum) * shape.units + unit) * shape.emitted * shape.units
               : -1;
}

/* In a vector, each emitted value has `padded` entries, a multiple of 8. Loads the part of a 16-bit row that
 * meets 8 entries from `k` on. */
DEVICE void load_eight(struct recurrence shape, const void *matrix, int row, int padded, int k,
                       unsigned *words)
{
    int emitted = k / padded, unit = k % padded;
    int count = row >= 0 && emitted < shape.emitted ? shape.units - unit : 0;
    const f16 *first = (const f16 *)matrix + row + emitted * shape.units + unit;
    EACH (4)
        words[l] = 0;
    if (shape.units % 8 == 0 && count > 0)
        MOVE(16, words, first);
    FOR_UNROLLED (i, 4)
        if (shape.units % 8 && 2 * i < count)
            words[i] = shape.units % 2 == 0
                           ? ((const unsigned *)first)[i]
                           : first[2 * i] | (2 * i + 1 < count ? (unsigned)first[2 * i + 1] << 16 : 0);
}

/* `rows` are the starts of the lane's two. */
DEVICE struct piece load_piece(struct recurrence shape, const void *matrix, const int *rows, int padded,
                               int chunk)
{
    struct piece piece;
    FOR_UNROLLED (half, 2) {
        ALIGNED unsigned words[4];
        load_eight(shape, matrix, rows[half], padded, 32 * chunk + THREAD % 4 * 8, words);
        EACH (4)
            piece.words[2 * l + half] = words[l];
    }
    return piece;
}

/* Puts a piece's sums into a table [vector][row], from the piece's first row and vector on. */
DEVICE void share_sums(float *table, int stride, int vectors, const float *sums)
{
    EACH (4)
        if (THREAD % 4 * 2 + l % 2 < vectors)
            table[(THREAD % 4 * 2 + l % 2) * stride + THREAD % 32 / 4 + l / 2 * 8] = sums[l];
}
