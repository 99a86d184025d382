/* The handwritten part of a matrix-vector kernel; matvec.c writes the rest. Follows pieces.cuh.
 *
 * The weights are [columns, depth] in memory. A tile is 16 columns, and a block's 8 warps take a few tiles
 * and split the depth. In one step, lane 4 r + c loads a chunk of 16 bytes (32 of FP32) from each of the
 * tile's columns r and r + 8, straight into registers. It fetches each chunk a round of steps ahead, and the
 * first round before the previous kernel has ended. The block's rows of x are staged in shared memory, as
 * vectors of 8. */
enum { MATVEC_WARPS = 8, MOST_MATVEC_ROWS = 8, MOST_MATVEC_STEPS = 8 };
enum { SCALE_SUMS, SCALE_HALVES, SCALE_FLOATS }; /* where the weights' scales are applied */

struct matvec {
    int rows, columns, depth; /* the rows are those of one block */
    int partner;              /* a tile is two runs of 8 columns, this far apart */
    int tiles, steps;         /* of a block, and of a round */
    int staged, pitch;        /* elements of each row of x in shared memory, and between its rows */
    int math;                 /* the type of x there; 16 bits use tensor cores */
    int type, bits;           /* of the weights */
    int scale_type, scaling;  /* the type is -1 without scales */
    int scale_columns, group; /* how many columns, and how much of the depth, one scale serves */
    int zero_type, zero;      /* the type is -1 where all scales have this zero point */
};

/* As loaded, since a conversion would wait for the load. */
struct weight_chunk {
    ALIGNED unsigned words[8];
    unsigned scale, zero;
};

struct matvec_thread {
    const char *weights[2], *scales, *zeros; /* the first are at its chunks of the first step */
    unsigned first_scales[2];                /* the numbers of those chunks' scales */
    int first;                               /* where they start along the depth */
    struct weight_chunk chunks[MOST_MATVEC_STEPS][2];
    float sums[2 * MOST_MATVEC_ROWS];
};

/* The host's compiler must see the shape's constants too, or it tests them for every weight. */
#ifdef __CUDA_ARCH__
#define INLINED DEVICE
#else
#define INLINED DEVICE __attribute__((always_inline))
#endif

/* The first two work on the two FP16 values of a word. */
#ifdef __CUDA_ARCH__
DEVICE unsigned subtract_halves(unsigned a, unsigned b)
{
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE unsigned multiply_halves(unsigned a, unsigned b)
{
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

/* (word & mask) ^ flips. With two constants, the compiler would take two instructions. */
DEVICE unsigned mask_and_flip(unsigned word, unsigned mask, unsigned flips)
{
    asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(flips));
    return word;
}

DEVICE void prefetch_constant(const void *constant, int bytes, int thread)
{
    if (thread < (bytes + 127) / 128)
        asm volatile("prefetch.global.L2 [%0];" : : "l"((const char *)constant + 128 * thread));
}

/* A constant starts and ends at multiples of 16 bytes, with its padding. */
DEVICE void prefetch_bits(const void *constant, u64 first, unsigned count)
{
#if __CUDA_ARCH__ >= 900
    u64 start = first / 128 * 16;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                 :
                 : "l"((const char *)constant + start),
                   "r"(((unsigned)first % 128 + count + 127) / 128 * 16));
#endif
}

DEVICE void load_byte_if(unsigned *word, const char *from, int holds)
{
    asm volatile(PREDICATED("%1", "u8 %0, [%2]") : "+r"(*word) : "r"(holds), "l"(from));
}
#else
DEVICE unsigned subtract_halves(unsigned a, unsigned b)
{
    return to_f16(from_f16_pair(a, 0) - from_f16_pair(b, 0)) |
           (unsigned)to_f16(from_f16_pair(a, 1) - from_f16_pair(b, 1)) << 16;
}

DEVICE unsigned multiply_halves(unsigned a, unsigned b)
{
    return to_f16(from_f16_pair(a, 0) * from_f16_pair(b, 0)) |
           (unsigned)to_f16(from_f16_pair(a, 1) * from_f16_pair(b, 1)) << 16;
}

DEVICE unsigned mask_and_flip(unsigned word, unsigned mask, unsigned flips)
{
    return (word & mask) ^ flips;
}

DEVICE void prefetch_constant(const void *constant, int bytes, int thread)
{
}

DEVICE void prefetch_bits(const void *constant, u64 first, unsigned count)
{
}

DEVICE void load_byte_if(unsigned *word, const char *from, int holds)
{
    if (holds)
        *word = (unsigned char)*from;
}
#endif

INLINED unsigned pair_of(int type, float low, float high)
{
    return type == TYPE_BF16 ? to_bf16(low) | (unsigned)to_bf16(high) << 16
                             : to_f16(low) | (unsigned)to_f16(high) << 16;
}

INLINED int chunk_vectors(struct matvec shape)
{
    return shape.bits < 16 ? 16 / shape.bits : 1;
}

INLINED int step_depth(struct matvec shape)
{
    return 32 * chunk_vectors(shape);
}

INLINED int round_depth(struct matvec shape)
{
    return MATVEC_WARPS / shape.tiles * shape.steps * step_depth(shape);
}

/* `slot` counts through the 16 columns of each tile. */
INLINED int column_of_slot(struct matvec shape, unsigned slot)
{
    unsigned pair = slot / 16 * 8 + slot % 8, partner = shape.partner;
    return (int)((pair / partner * 2 + slot / 8 % 2) * partner + pair % partner);
}

INLINED unsigned slot_of_column(struct matvec shape, unsigned column)
{
    unsigned partner = shape.partner, pair = column / partner / 2 * partner + column % partner;
    return pair / 8 * 16 + column / partner % 2 * 8 + pair % 8;
}

INLINED int scale_index(struct matvec shape, unsigned column, unsigned k)
{
    return (int)(column / shape.scale_columns * (shape.depth / shape.group) + k / shape.group);
}

INLINED int has_packed_zeros(struct matvec shape)
{
    return shape.zero_type == TYPE_I4 || shape.zero_type == TYPE_U4;
}

INLINED int scale_bytes(struct matvec shape)
{
    return shape.scale_type == TYPE_F32 ? 4 : 2;
}

/* How many scales past the lane's first that of a step lies. */
INLINED unsigned scales_before(struct matvec shape, const struct matvec_thread *own, int round, int step)
{
    unsigned group = shape.group, k = own->first + round * round_depth(shape) + step * step_depth(shape);
    return shape.scaling == SCALE_SUMS ? 0
           : step_depth(shape) % shape.group == 0
               ? round * (round_depth(shape) / shape.group) + step * (step_depth(shape) / shape.group)
               : k / group - own->first / group;
}

/* Then a round's scales, and the bytes of its zero points, lie at constant distances from one address. */
INLINED int steps_hold_group_pairs(struct matvec shape)
{
    return step_depth(shape) % (2 * shape.group) == 0;
}

/* A chunk keeps what it had unless it is `inside`. */
INLINED void fetch_scale(struct matvec shape, struct matvec_thread *own, int round, int step, int half,
                         int inside)
{
    struct weight_chunk *chunk = &own->chunks[step][half];
    int near = steps_hold_group_pairs(shape) ? step : 0, each = has_packed_zeros(shape) ? 2 : 1;
    unsigned at = own->first_scales[half] + scales_before(shape, own, round, step - near);
    int further = near * (step_depth(shape) / shape.group);
    const char *scale = own->scales + scale_bytes(shape) * (u64)at + scale_bytes(shape) * further;
    if (shape.scale_type == TYPE_F32)
        LOAD_IF(4, &chunk->scale, scale, 0, inside);
    else
        LOAD_IF(2, &chunk->scale, scale, 0, inside);
    if (shape.zero_type >= 0)
        load_byte_if(&chunk->zero, own->zeros + at / each + further / each, inside);
}

/* Past the depth x is zeros. A chunk of integers may then keep what it had, but floats may be infinite. */
INLINED void fetch_step(struct matvec shape, struct matvec_thread *own, int round, int step)
{
    int k = own->first + round * round_depth(shape) + step * step_depth(shape), inside = k < shape.depth;
    int bytes = round * (round_depth(shape) / 8 * shape.bits) + step * (step_depth(shape) / 8 * shape.bits);
    FOR_UNROLLED (half, 2) {
        struct weight_chunk *chunk = &own->chunks[step][half];
        const char *from = own->weights[half] + bytes;
        EACH (8)
            if (shape.bits >= 16 || shape.type == TYPE_E5M2)
                chunk->words[l] = 0;
        LOAD_IF(16, chunk->words, from, 0, inside);
        if (shape.bits == 32)
            LOAD_IF(16, chunk->words + 4, from, 16, inside);
        if (shape.scaling != SCALE_SUMS)
            fetch_scale(shape, own, round, step, half, inside);
    }
}

/* Reads only constants. `block` counts along the columns. */
INLINED void start_matvec(struct matvec shape, struct matvec_thread *own, int block, const void *weights,
                          const void *scales, const void *zeros)
{
    int warp = THREAD / 32, splits = MATVEC_WARPS / shape.tiles, tile = block * shape.tiles + warp / splits;
    own->scales = (const char *)scales;
    own->zeros = (const char *)zeros;
    own->first = warp % splits * shape.steps * step_depth(shape) + THREAD % 4 * 8 * chunk_vectors(shape);
    EACH (2) {
        int column = lesser(column_of_slot(shape, 16 * tile + 8 * l + THREAD % 32 / 4), shape.columns - 1);
        own->weights[l] = (const char *)weights + ((u64)column * shape.depth + own->first) * shape.bits / 8;
        own->first_scales[l] = scale_index(shape, column, shape.scaling == SCALE_SUMS ? 0 : own->first);
    }
    EACH (2 * MOST_MATVEC_ROWS)
        own->sums[l] = 0;
    FOR_UNROLLED (step, MOST_MATVEC_STEPS) {
        struct weight_chunk empty = {{0}};
        own->chunks[step][0] = own->chunks[step][1] = empty;
        if (step < shape.steps)
            fetch_step(shape, own, 0, step);
    }
    EACH (2)
        if (shape.scale_type >= 0 && shape.scaling == SCALE_SUMS)
            fetch_scale(shape, own, 0, 0, l, 1);
}

/* Brings so much more of the depth of the block's columns into L2, which keeps the memory busy while the
 * kernels before this one end. */
INLINED void prefetch_rounds(struct matvec shape, int block, int ahead, const void *weights,
                             const void *scales, const void *zeros)
{
    int k = round_depth(shape), groups = (k + ahead - 1) / shape.group - k / shape.group + 1;
    int scale_bits = 8 * scale_bytes(shape), zero_bits = has_packed_zeros(shape) ? 4 : 8;
    if (THREAD % 32)
        return;
    UNROLL_1 for (int slot = THREAD / 32; slot < 16 * shape.tiles; slot += MATVEC_WARPS)
    {
        int column = lesser(column_of_slot(shape, 16 * shape.tiles * block + slot), shape.columns - 1);
        u64 at = scale_index(shape, column, k);
        prefetch_bits(weights, ((u64)column * shape.depth + k) * shape.bits, ahead * shape.bits);
        if (shape.scaling != SCALE_SUMS)
            prefetch_bits(scales, at * scale_bits, groups * scale_bits);
        if (shape.scaling != SCALE_SUMS && shape.zero_type >= 0)
            prefetch_bits(zeros, at * zero_bits, groups * zero_bits);
    }
}

/* Narrow weights leave their word in pairs that are half a word apart, so x takes the same order. Within a
 * step, the vectors that the lanes read together lie side by side.
 *
 * Unless `past_end` is negative, the vector is zeros. NVRTC would make a branch of a choice, and each load
 * would then wait for the one before. */
INLINED void stage_vector(struct matvec shape, void *staged, int row, unsigned vector, const float *values,
                          int past_end)
{
    unsigned mask = (unsigned)(past_end >> 31);
    unsigned each = chunk_vectors(shape), in_word = 2 * each;
    int at = row * shape.pitch + 8 * (vector / (4 * each) * 4 * each + vector % each * 4 + vector / each % 4);
    ALIGNED float ordered[8];
    ALIGNED unsigned pairs[4];
    EACH (8)
        ordered[l] = values[l / in_word * in_word + l % in_word / 2 + l % 2 * each];
    if (shape.math == TYPE_F32) {
        EACH (8)
            ordered[l] = float_from_bits(bits_from_float(ordered[l]) & mask);
        MOVE(16, (float *)staged + at, ordered);
        MOVE(16, (float *)staged + at + 4, ordered + 4);
        return;
    }
    EACH (4)
        pairs[l] = pair_of(shape.math, ordered[2 * l], ordered[2 * l + 1]) & mask;
    MOVE(16, (f16 *)staged + at, pairs);
}

INLINED float scale_of(struct matvec shape, const struct weight_chunk *chunk)
{
    float scale = shape.scale_type == TYPE_F32   ? float_from_bits(chunk->scale)
                  : shape.scale_type == TYPE_F16 ? from_f16_pair(chunk->scale, 0)
                                                 : from_bf16_pair(chunk->scale, 0);
    return shape.type == TYPE_E4M3 ? 256 * scale : scale;
}

INLINED int zero_of(struct matvec shape, const struct weight_chunk *chunk, unsigned at)
{
    if (shape.zero_type < 0)
        return shape.zero;
    int zero = (int)(has_packed_zeros(shape) ? chunk->zero >> at % 2 * 4 & 15 : chunk->zero);
    return shape.zero_type == TYPE_I4   ? (zero ^ 8) - 8
           : shape.zero_type == TYPE_I8 ? (zero ^ 128) - 128
                                        : zero;
}

/* Two narrow weights less their zero point, exactly, in FP16. An integer goes into the last bits of 1024,
 * which spares a conversion, or four bits higher into 64, which spares a shift. E4M3 keeps its bits, and so
 * comes out 256 times too small. */
INLINED unsigned exact_pair(struct matvec shape, unsigned word, int pair, int zero)
{
    if (shape.type == TYPE_E4M3 || shape.type == TYPE_E5M2) {
        word <<= 8 - 8 * pair;
        return shape.type == TYPE_E5M2 ? word & 0xFF00FF00u
                                       : (word & 0x80008000u) | (word >> 1 & 0x3F803F80u);
    }
    int place = shape.bits == 4 ? pair % 2 * 4 : 0;
    unsigned mask = (shape.bits == 4 ? 0x000F000Fu : 0x00FF00FFu) << place;
    unsigned origin = (place ? 0x5400 : 0x6400) + ((shape.type == TYPE_I4   ? 8
                                                    : shape.type == TYPE_I8 ? 128
                                                                            : 0)
                                                   << place);
    return subtract_halves(mask_and_flip(word >> (pair * shape.bits - place), mask, origin * 0x10001u),
                           origin * 0x10001u + (unsigned)zero * (0x10001u << place));
}

/* Eight of a chunk's weights, as pairs of the type of x, and as floats. The caller uses one or the other. */
INLINED void widen_vector(struct matvec shape, const struct weight_chunk *chunk, int vector, int zero,
                          unsigned *pairs, float *floats)
{
    int each = chunk_vectors(shape);
    float scale = shape.scaling == SCALE_SUMS ? 1 : scale_of(shape, chunk);
    unsigned half_scale =
        shape.scale_type == TYPE_F16 && shape.type != TYPE_E4M3 ? chunk->scale : to_f16(scale);
    EACH (4) {
        unsigned pair = shape.bits >= 16
                            ? chunk->words[l]
                            : exact_pair(shape, chunk->words[(4 * vector + l) / each], l % each, zero);
        FOR_UNROLLED (i, 2)
            floats[2 * l + i] = shape.type == TYPE_F32    ? float_from_bits(chunk->words[2 * l + i])
                                : shape.type == TYPE_BF16 ? from_bf16_pair(pair, i)
                                                          : from_f16_pair(pair, i) * scale;
        if (shape.scaling == SCALE_HALVES)
            pair = multiply_halves(pair, half_scale * 0x10001u);
        else if (shape.bits < 16 && (shape.math == TYPE_BF16 || shape.scaling == SCALE_FLOATS))
            pair = pair_of(shape.math, floats[2 * l], floats[2 * l + 1]);
        pairs[l] = pair;
    }
}

/* `at` is the lane's place in a staged row, and `further` is from scales_before. */
INLINED void multiply_vector(struct matvec shape, struct matvec_thread *own, int step, int vector,
                             const void *staged, int at, unsigned further)
{
    struct piece piece;
    float weights[2][8];
    FOR_UNROLLED (half, 2) {
        /* Only its parity counts. */
        unsigned scale = own->first_scales[half] + (steps_hold_group_pairs(shape) ? 0 : further);
        int zero = zero_of(shape, &own->chunks[shape.scaling == SCALE_SUMS ? 0 : step][half], scale);
        unsigned pairs[4];
        widen_vector(shape, &own->chunks[step][half], vector, zero, pairs, weights[half]);
        EACH (4)
            piece.words[2 * l + half] = pairs[l];
    }
    if (shape.math != TYPE_F32) {
        ALIGNED unsigned x[4];
        MOVE(16, x, (const f16 *)staged + lesser(THREAD % 32 / 4, shape.rows - 1) * shape.pitch + at);
        multiply_piece(shape.math, own->sums, piece, x, shape.rows);
        return;
    }
    FOR_UNROLLED (row, MOST_MATVEC_ROWS) {
        ALIGNED float x[8];
        if (row >= shape.rows)
            continue;
        MOVE(16, x, (const float *)staged + row * shape.pitch + at);
        MOVE(16, x + 4, (const float *)staged + row * shape.pitch + at + 4);
        EACH (16)
            own->sums[2 * row + l % 2] += weights[l % 2][l / 2] * x[l / 2];
    }
}

/* Multiplies by the part of x that is staged, which starts at `start`. */
INLINED void multiply_staged(struct matvec shape, struct matvec_thread *own, const void *staged, int start)
{
    int lane_depth = THREAD % 4 * 8 * chunk_vectors(shape);
    int end = lesser(start + shape.staged, shape.depth);
    UNROLL_1 for (int round = start / round_depth(shape); round * round_depth(shape) < end; round++)
    {
        FOR_UNROLLED (step, MOST_MATVEC_STEPS) {
            if (step >= shape.steps)
                continue;
            int k = own->first + round * round_depth(shape) + step * step_depth(shape);
            FOR_UNROLLED (vector, 4)
                if (vector < chunk_vectors(shape))
                    multiply_vector(shape, own, step, vector, staged,
                                    k - lane_depth - start + 32 * vector + THREAD % 4 * 8,
                                    scales_before(shape, own, round, step));
            if (round_depth(shape) < shape.depth)
                fetch_step(shape, own, round + 1, step);
        }
    }
}

/* Leaves each warp's sums in `parts`, which is [warp, row, 16]. */
INLINED void leave_sums(struct matvec shape, struct matvec_thread *own, float *parts)
{
    FOR_UNROLLED (half, 2) {
        float *column = parts + THREAD / 32 * shape.rows * 16 + 8 * half + THREAD % 32 / 4;
        float scale =
            shape.scale_type >= 0 && shape.scaling == SCALE_SUMS ? scale_of(shape, &own->chunks[0][half]) : 1;
        EACH (2)
            if (shape.math != TYPE_F32 && THREAD % 4 * 2 + l < shape.rows)
                column[16 * (THREAD % 4 * 2 + l)] = own->sums[2 * half + l] * scale;
        FOR_UNROLLED (row, MOST_MATVEC_ROWS) {
            if (shape.math != TYPE_F32 || row >= shape.rows)
                continue;
            float sum = own->sums[2 * row + half];
            sum += shuffle_float(sum, 1);
            sum += shuffle_float(sum, 2);
            if (THREAD % 4 == 0)
                column[16 * row] = sum * scale;
        }
    }
}

/* One of the block's results. Any other row and column give junk, but stay inside `parts`. */
INLINED float matvec_result(struct matvec shape, const float *parts, unsigned row, unsigned column)
{
    unsigned slot = slot_of_column(shape, column), splits = MATVEC_WARPS / shape.tiles;
    const float *part =
        parts + (slot / 16 % shape.tiles * splits * shape.rows + row % shape.rows) * 16 + slot % 16;
    float sum = part[0];
    FOR_UNROLLED (split, MATVEC_WARPS)
        if (split && split < (int)splits)
            sum += part[split * shape.rows * 16];
    return sum;
}
