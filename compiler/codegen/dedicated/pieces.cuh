/* A matrix that goes from memory to the tensor cores without passing shared memory. Follows elements.cuh. */

/* A piece is 16 rows of the matrix by 32 columns. Lane 4 r + c holds columns 8 c to 8 c + 7 of rows r and
 * r + 8, which is not mma's order of columns, but the vector has the same. The words are in mma's order. */
struct piece {
    ALIGNED unsigned words[8];
};

/* Adds a piece's product with 8 vectors. Lane 4 r + c gives entries 8 c to 8 c + 7 of vector r, and gets rows
 * r and r + 8 for vectors 2 c and 2 c + 1. Only the sums of the first `n_vectors` are sure to be computed. */
#ifdef __CUDA_ARCH__
#define MULTIPLY_HALF_PIECE(type)                                                                            \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                       \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                    \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                         \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(vector[2 * half]), "r"(vector[2 * half + 1]))

DEVICE void multiply_piece(int type, float *sums, struct piece piece, const unsigned *vector, int n_vectors)
{
#if __CUDA_ARCH__ >= 800
    FOR_UNROLLED (half, 2) {
        const unsigned *a = piece.words + 4 * half;
        if (type == TYPE_BF16)
            MULTIPLY_HALF_PIECE("bf16");
        else
            MULTIPLY_HALF_PIECE("f16");
    }
#endif
}
#else
/* One warp runs at a time, and its lanes meet at a shuffle. A lane may write its next piece before the others
 * have read this one, so there are two places for it. */
NOINLINE void multiply_piece(int type, float *sums, struct piece piece, const unsigned *vector, int n_vectors)
{
    SHARED float all_rows[2][16][32], all_vectors[2][8][32];
    SHARED unsigned char turns[1024]; /* they start alike, but not as zeros */
    int r = THREAD % 32 / 4, c = THREAD % 4, turn = ++turns[THREAD] % 2;
    float(*rows)[32] = all_rows[turn], (*vectors)[32] = all_vectors[turn];
    EACH (8) {
        rows[r][8 * c + l] = read_float(piece.words + l / 2 * 2, type, l % 2);
        rows[r + 8][8 * c + l] = read_float(piece.words + l / 2 * 2 + 1, type, l % 2);
        if (r < n_vectors)
            vectors[r][8 * c + l] = read_float(vector, type, l);
    }
    shuffle_bits(0, 1);
    for (int i = 0; i < 2 && 2 * c + i < n_vectors; i++) {
        float upper = sums[i], lower = sums[2 + i];
        for (int k = 0; k < 32; k++) {
            upper += rows[r][k] * vectors[2 * c + i][k];
            lower += rows[r + 8][k] * vectors[2 * c + i][k];
        }
        sums[i] = upper;
        sums[2 + i] = lower;
    }
}
#endif
