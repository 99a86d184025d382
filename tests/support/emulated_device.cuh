/* The instructions of compiler/codegen/device/, as the PTX manual describes them, on the host device's
 * fibers. It follows the dialect, runtime/generated/launch.h, emulated_cluster.h and a kernel's definitions.
 *
 * What is asynchronous happens at the least convenient time, so that a missing wait gives a wrong result: TMA
 * loads land at once, while wgmma, TMA stores and cp.async take effect only when they are awaited. Fences are
 * not checked.
 *
 * A warp runs alone until it waits. So its lanes can exchange values through a static array and sync_warp. */
#define static_assert _Static_assert
#define min(a, b) ((a) < (b) ? (a) : (b))

typedef struct __attribute__((aligned(8))) {
    float x, y;
} float2;

typedef struct ALIGNED {
    float x, y, z, w;
} float4;

#define make_float2(...) ((float2){__VA_ARGS__})
#define make_float4(...) ((float4){__VA_ARGS__})

/* Calls keep an unrolled kernel small, and quick to compile. */
#define OUTLINED static __attribute__((noinline, unused))

struct emulated_cluster emulated_cluster;
#define RANK (BLOCK % emulated_cluster.blocks)
#define LANE (THREAD % 32)

/* The block's other warps and the cluster's other blocks each get a turn. */
DEVICE void yield(void)
{
    host_meet(HOST_CLUSTER_BARRIER, 0);
}

#define WAIT_UNTIL(condition)                                                                                \
    do {                                                                                                     \
        do                                                                                                   \
            yield();                                                                                         \
        while (!(condition));                                                                                \
        emulated_cluster.progress++;                                                                         \
    } while (0)

OUTLINED void break_rule(const char *rule)
{
    if (!emulated_cluster.broken_rule)
        emulated_cluster.broken_rule = rule;
    for (;;)
        yield();
}

#define REQUIRE(condition) ((condition) ? (void)0 : break_rule(#condition))

/* What a thread has started and not yet awaited. */
#define PENDING(type, name, most)                                                                            \
    static struct {                                                                                          \
        int count;                                                                                           \
        type items[most];                                                                                    \
    } name[EMULATED_MOST_BLOCKS][1024]
#define OWN(name) name[RANK][THREAD]
#define NEXT(name)                                                                                           \
    (REQUIRE(OWN(name).count < sizeof OWN(name).items / sizeof *OWN(name).items),                            \
     &OWN(name).items[OWN(name).count++])

/* types.cuh and math.cuh */

DEVICE float unpack(unsigned pair, int high);

OUTLINED unsigned pack(float low, float high)
{
    return BF16 ? to_bf16(low) | (unsigned)to_bf16(high) << 16 : to_f16(low) | (unsigned)to_f16(high) << 16;
}

OUTLINED unsigned pack_relu(float low, float high)
{
    return pack(maximumf(low, 0), maximumf(high, 0));
}

DEVICE unsigned join_halves(unsigned a, unsigned b, int high)
{
    return high ? a >> 16 | (b & 0xFFFF0000u) : (a & 0xFFFFu) | b << 16;
}

OUTLINED unsigned permute_bytes(unsigned a, unsigned b, unsigned selector)
{
    unsigned result = 0;
    for (int i = 0; i < 4; i++)
        result |= (unsigned)(((u64)b << 32 | a) >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
    return result;
}

DEVICE unsigned round_to_tf32(unsigned word)
{
    return (word & 0x7F800000u) == 0x7F800000u ? word : (word + 0x1000) & ~0x1FFFu;
}

#define quick_exp2 exp2f
#define quick_tanh tanhf

/* warp.cuh */

#define warp_index() (THREAD / 32)
#define elect_one() (LANE == 0)
#define sync_warp() shuffle_bits(0, 0)
#define GIVE_UP_REGISTERS(count) (void)0
#define TAKE_REGISTERS(count) (void)0
#define never() 0

OUTLINED unsigned shuffle_from(unsigned value, int source_lane)
{
    static unsigned values[32];
    values[LANE] = value;
    sync_warp();
    value = values[source_lane];
    sync_warp();
    return value;
}

OUTLINED void NAMED_BARRIER(int number, int threads)
{
    int *arrivals = &emulated_cluster.barrier_arrivals[RANK][number],
        all = ((*arrivals)++ / threads + 1) * threads;
    WAIT_UNTIL(*arrivals >= all);
}

/* The dialect's own would take a warp that waits for something else as having arrived. */
#define barrier() NAMED_BARRIER(0, emulated_cluster.threads)

/* global_memory.cuh */

#define DEVICE_DATA
#define load_element(from) (*(from))
#define load_past_l1(from) (*(from))
#define store_16_bytes(to, words) host_move(16, to, words)

DEVICE void prefetch_to_l2(const void *address)
{
    (void)*(const volatile char *)address;
}

DEVICE void load_early(int bytes, unsigned *to, const void *from)
{
    ALIGNED unsigned words[4] = {0};
    host_move(bytes, words, from);
    __builtin_memcpy(to, words, bytes < 4 ? 4 : bytes);
}

/* shared_memory.cuh. An address is an offset. */

#define shared_memory emulated_cluster.shared[RANK]
#define shared_at(offset) ((unsigned)(offset))
#define fence_async_proxy() (void)0

DEVICE void *shared_in(int rank, unsigned address, unsigned bytes)
{
    REQUIRE(rank < emulated_cluster.blocks && emulated_cluster.shared[rank]);
    REQUIRE(address % bytes == 0 && address < emulated_cluster.shared_bytes &&
            address + bytes <= emulated_cluster.shared_bytes);
    return emulated_cluster.shared[rank] + address;
}

DEVICE unsigned apply_swizzle(unsigned address, unsigned row_bytes)
{
    return address ^ (address >> 7 & (row_bytes / 16 - 1)) << 4;
}

static void move_matrices(unsigned *registers, unsigned row, int count, int transposed, int stores)
{
    static f16 *rows[32];
    if (LANE < 8 * count)
        rows[LANE] = shared_in(RANK, row, 16);
    sync_warp();
    for (int i = 0; i < 2 * count; i++) {
        int down = LANE / 4, across = LANE % 4 * 2 + i % 2;
        f16 *element = transposed ? &rows[i / 2 * 8 + across][down] : &rows[i / 2 * 8 + down][across];
        if (stores)
            *element = ((f16 *)registers)[i];
        else
            ((f16 *)registers)[i] = *element;
    }
    sync_warp();
}

#define load_matrices(to, row, count, transposed) move_matrices(to, row, count, transposed, 0)
#define store_matrices(row, from, count, transposed) move_matrices(from, row, count, transposed, 1)

/* async_copy.cuh. A copy spoils its destination until it is awaited. */

typedef struct {
    void *to;
    const void *from;
    int bytes, later_groups; /* that have been committed since it started */
} async_copy;
PENDING(async_copy, async_copies, 256);

OUTLINED void start_async_copy(int to, const void *from, int bytes)
{
    *NEXT(async_copies) =
        (async_copy){__builtin_memset(shared_in(RANK, to, bytes), 0xFF, bytes), from, bytes};
}

static const ALIGNED f16 no_elements[8];
#define async_copy_16(to, from, inside) start_async_copy(to, (inside) ? (from) : no_elements, 16)
#define async_copy_4(to, from) start_async_copy(to, from, 4)

OUTLINED void async_copy_commit(void)
{
    for (int i = 0; i < OWN(async_copies).count; i++)
        OWN(async_copies).items[i].later_groups++;
}

OUTLINED void ASYNC_COPY_WAIT_FOR_GROUPS(int pending)
{
    int kept = 0;
    for (int i = 0; i < OWN(async_copies).count; i++) {
        async_copy copy = OWN(async_copies).items[i];
        if (copy.later_groups > pending)
            host_move(copy.bytes, copy.to, copy.from);
        else
            OWN(async_copies).items[kept++] = copy;
    }
    OWN(async_copies).count = kept;
}

#define async_copy_wait() ASYNC_COPY_WAIT_FOR_GROUPS(-1)

/* mbarrier.cuh and cluster.cuh */

typedef struct {
    int awaited_bytes; /* negative while bytes land before they are announced */
    unsigned char arrivals, missing, phase;
} mbarrier_state;

DEVICE mbarrier_state *mbarrier_in(int rank, unsigned mbarrier)
{
    mbarrier_state *state = shared_in(rank, mbarrier, 8);
    REQUIRE(state->phase <= 1); /* it has been initialized */
    return state;
}

OUTLINED void mbarrier_count(int rank, unsigned mbarrier, int arrivals, int bytes)
{
    mbarrier_state *state = mbarrier_in(rank, mbarrier);
    REQUIRE(state->missing >= arrivals);
    state->missing -= arrivals;
    state->awaited_bytes += bytes;
    if (!state->missing && !state->awaited_bytes)
        state->missing = state->arrivals, state->phase ^= 1;
}

OUTLINED void mbarrier_init(unsigned mbarrier, int arrivals)
{
    *(mbarrier_state *)shared_in(RANK, mbarrier, 8) = (mbarrier_state){0, arrivals, arrivals, 0};
}

#define mbarrier_arrive(mbarrier) mbarrier_count(RANK, mbarrier, 1, 0)
#define mbarrier_arrive_in_block(mbarrier, rank) mbarrier_count(rank, mbarrier, 1, 0)
#define mbarrier_arrive_expecting(mbarrier, bytes) mbarrier_count(RANK, mbarrier, 1, bytes)

OUTLINED void mbarrier_wait(unsigned mbarrier, unsigned parity)
{
    WAIT_UNTIL(mbarrier_in(RANK, mbarrier)->phase != parity);
}

/* A kernel has at most one cluster barrier. */
#define cluster_arrive() (void)emulated_cluster.cluster_arrivals++
#define cluster_wait()                                                                                       \
    WAIT_UNTIL(emulated_cluster.cluster_arrivals == emulated_cluster.blocks * emulated_cluster.threads)

DEVICE void mbarrier_publish(int cluster_blocks)
{
    barrier();
    if (cluster_blocks > 1) {
        cluster_arrive();
        cluster_wait();
    }
}

#define shared_address(place) ((unsigned)((unsigned char *)(place)-shared_memory))
#define wait_for_bytes(signal) mbarrier_wait(shared_address(signal), 0)

DEVICE void expect_bytes(u64 *signal, int bytes)
{
    mbarrier_init(shared_address(signal), 1);
    mbarrier_arrive_expecting(shared_address(signal), bytes);
}

OUTLINED void send_to_first(float *place, const float *values, int count, u64 *signal)
{
    __builtin_memcpy(shared_in(0, shared_address(place), 4 * count), values, 4 * count);
    mbarrier_count(0, shared_address(signal), 0, -4 * count);
}

/* tma.cuh. The test has added each operand's address to its map's offset_bytes. */

typedef const struct tensor_map *map_handle;
#define MAP_PARAMETER(name) map_handle name
#define tma_prefetch_map(map) (void)(map)

DEVICE void tma_prefetch_to_l2(const void *from, int bytes)
{
    REQUIRE(((u64)from | bytes) % 16 == 0);
    (void)((const volatile char *)from)[bytes - 1];
}

OUTLINED void tma_load_bytes(unsigned to, const void *from, int bytes, unsigned mbarrier)
{
    for (int byte = 0; byte < bytes; byte += 16)
        host_move(16, shared_in(RANK, to + byte, 16), (const char *)from + byte);
    mbarrier_count(RANK, mbarrier, 0, -bytes);
}

typedef struct {
    unsigned address;
    map_handle map;
    int rank, corner[4], tap[2];
} tma_box;

DEVICE int count_box_rows(map_handle map)
{
    int rows = 1;
    for (int axis = 1; axis < (map->im2col ? 2 : map->rank); axis++)
        rows *=
            map->im2col || !map->steps[axis] ? map->box[axis] : (map->box[axis] - 1) / map->steps[axis] + 1;
    return rows;
}

/* From one row of a box to the next. With im2col, a window's corner stays within the map's corners. */
static void step_in_box(const tma_box *box, int at[4])
{
    map_handle map = box->map;
    for (int axis = 1; axis < box->rank; axis++) {
        at[axis] += map->steps[axis] ? map->steps[axis] : 1;
        int end =
            map->im2col ? map->dims[axis] + map->upper_corner[axis - 1] : box->corner[axis] + map->box[axis];
        if (axis == box->rank - 1 || at[axis] < end)
            return;
        at[axis] = map->im2col ? map->lower_corner[axis - 1] : box->corner[axis];
    }
}

/* Null outside the tensor. */
static void *tensor_address(const tma_box *box, const int at[4], int byte)
{
    map_handle map = box->map;
    u64 address = map->offset_bytes;
    for (int axis = 0; axis < box->rank; axis++) {
        i64 index = at[axis] + (axis == 0 ? byte / map->element_bytes : axis < 3 ? box->tap[axis - 1] : 0);
        if (index < 0 || index >= map->dims[axis])
            return 0;
        address += (u64)index * (axis ? map->stride_bytes[axis] : map->element_bytes);
    }
    return (void *)address;
}

/* Returns the box's bytes. */
static int copy_box(const tma_box *box, int rank, int stores)
{
    map_handle map = box->map;
    int row_bytes = map->box[0] * map->element_bytes, bytes = count_box_rows(map) * row_bytes, at[4];
    REQUIRE(box->rank == map->rank && map->dims[0] * map->element_bytes % 16 == 0);
    REQUIRE(row_bytes == (map->swizzle_bytes ? map->swizzle_bytes : 16) &&
            box->address % (8 * row_bytes) == 0);
    __builtin_memcpy(at, box->corner, sizeof at);
    for (int row = 0; row < bytes; row += row_bytes, step_in_box(box, at))
        for (int byte = 0; byte < row_bytes; byte += 16) {
            void *near = shared_in(rank, apply_swizzle(box->address + row + byte, row_bytes), 16);
            void *far = tensor_address(box, at, byte);
            if (!stores)
                host_move(16, near, far ? far : no_elements);
            else if (far)
                host_move(16, far, near);
        }
    return bytes;
}

OUTLINED void tma_load(tma_box box, unsigned mbarrier, int multicast, int im2col)
{
    REQUIRE(im2col == box.map->im2col);
    for (int rank = 0; rank < EMULATED_MOST_BLOCKS; rank++)
        if (multicast ? multicast >> rank & 1 : rank == RANK)
            mbarrier_count(rank, mbarrier, 0, -copy_box(&box, rank, 0));
}

#define BOX(address, map, rank, ...) ((tma_box){address, map, rank, {__VA_ARGS__}})
#define tma_load_2d(to, map, mbarrier, multicast, ...)                                                       \
    tma_load(BOX(to, map, 2, __VA_ARGS__), mbarrier, multicast, 0)
#define tma_load_3d(to, map, mbarrier, multicast, ...)                                                       \
    tma_load(BOX(to, map, 3, __VA_ARGS__), mbarrier, multicast, 0)
#define tma_load_4d(to, map, mbarrier, multicast, ...)                                                       \
    tma_load(BOX(to, map, 4, __VA_ARGS__), mbarrier, multicast, 0)
#define tma_load_im2col(to, map, mbarrier, multicast, channel, x, y, image, right, down)                     \
    tma_load((tma_box){to, map, 4, {channel, x, y, image}, {right, down}}, mbarrier, multicast, 1)

PENDING(tma_box, tma_stores, 8);
#define tma_store_2d(from, map, ...) (*NEXT(tma_stores) = BOX(from, map, 2, __VA_ARGS__))
#define tma_store_4d(from, map, ...) (*NEXT(tma_stores) = BOX(from, map, 4, __VA_ARGS__))

OUTLINED void tma_store_wait(void)
{
    for (int i = 0; i < OWN(tma_stores).count; i++)
        copy_box(&OWN(tma_stores).items[i], RANK, 1);
    OWN(tma_stores).count = 0;
}

/* mma.cuh. A warp gathers its operands as floats, both with K innermost. */

static float gathered_a[16][32], gathered_b[256][32];

/* Only the kernels that take 8 bits define these. */
#ifndef E4M3
#define E4M3 0
#define INT8 0
#endif

/* `each` is the elements in a register: 1 in TF32, 2 in 16 bits and 4 in 8. */
DEVICE float fragment_element(const unsigned *fragment, int i, int each, int is_unsigned)
{
    const unsigned char byte = each == 4 ? (unsigned char)(fragment[i / 4] >> 8 * (i % 4)) : 0;
    if (each == 4)
        return is_unsigned ? byte : INT8 ? (signed char)byte : from_e4m3(byte);
    return each == 1 ? float_from_bits(fragment[i] & ~0x1FFFu) : unpack(fragment[i / 2], i % 2);
}

static void gather_a_fragment(const unsigned a[4], int each, int is_unsigned)
{
    for (int i = 0; i < 4 * each; i++)
        gathered_a[LANE / 4 + 8 * (i / each % 2)][each * (LANE % 4 + 4 * (i / each / 2)) + i % each] =
            fragment_element(a, i, each, is_unsigned);
}

static int exponent_of(float value)
{
    return (int)(bits_from_float(value) >> 23 & 0xFF) - 127;
}

/* How Hopper's wgmma adds products of E4M3. Each term, and then their sum, is cut off 13 bits below the
 * largest exponent. A product's exponent is the sum of its factors'. */
static float add_as_hopper(float sum, const float *row, const float *column, int depth)
{
    enum { FRACTION = 13, LEAST_FACTOR = -6 };
    int top = (int)fmaxf(exponent_of(sum), 2 * LEAST_FACTOR - 8);
    for (int k = 0; k < depth; k++)
        if (row[k] * column[k] != 0)
            top = (int)fmaxf(top, fmaxf(exponent_of(row[k]), LEAST_FACTOR) +
                                      fmaxf(exponent_of(column[k]), LEAST_FACTOR));
    if (top > 100) /* a NaN */
        return NOT_A_NUMBER;
    const float units = float_from_bits((unsigned)(127 + FRACTION - top) << 23);
    sum = truncf(sum * units);
    for (int k = 0; k < depth; k++)
        sum += truncf(row[k] * column[k] * units);
    return float_from_bits(bits_from_float(sum / units) >> (23 - FRACTION) << (23 - FRACTION));
}

static void multiply_gathered(float *d, int n, int depth, int accumulates, int truncates)
{
    sync_warp();
    for (int i = 0; i < n / 2; i++) {
        const float *row = gathered_a[LANE / 4 + i / 2 % 2 * 8],
                    *column = gathered_b[i / 4 * 8 + LANE % 4 * 2 + i % 2];
        float sum = accumulates && !INT8 ? d[i] : 0;
        if (truncates)
            sum = add_as_hopper(sum, row, column, depth);
        for (int k = 0; !truncates && k < depth; k++)
            sum += row[k] * column[k];
        d[i] = INT8 ? float_from_bits(bits_from_float(d[i]) + (unsigned)(int)sum) : sum;
    }
    sync_warp();
}

OUTLINED void mma_sync(float d[4], const unsigned a[4], const unsigned b[2], int each, int a_unsigned,
                       int b_unsigned)
{
    gather_a_fragment(a, each, a_unsigned);
    for (int i = 0; i < 2 * each; i++)
        gathered_b[LANE / 4][each * (LANE % 4 + 4 * (i / each)) + i % each] =
            fragment_element(b, i, each, b_unsigned);
    multiply_gathered(d, 8, 8 * each, 1, 0);
}

#define mma_16_bits(d, a, b) mma_sync(d, a, b, 2, 0, 0)
#define mma_tf32(d, a, b) mma_sync(d, a, b, 1, 0, 0)
#define mma_e4m3(d, a, b) mma_sync(d, a, b, 4, 0, 0)
#define mma_int8(d, a, b, ...) mma_sync(d, a, b, 4, __VA_ARGS__)

/* wgmma.cuh */

typedef struct {
    float *d;
    u64 a, b;
    int accumulates, n, a_transposed, b_transposed;
    int a_in_registers, group;
    unsigned fragment[4];
} wgmma_instruction;
PENDING(wgmma_instruction, wgmmas, 64);

/* The element at `index` along M or N, and at k. */
static float operand_element(u64 descriptor, int transposed, unsigned index, unsigned k)
{
    unsigned start = (descriptor & 0x3FFF) * 16, swizzle = descriptor >> 62,
             row_bytes = swizzle ? 256 >> swizzle : 16;
    unsigned leading = (descriptor >> 16 & 0x3FFF) * 16, stride = (descriptor >> 32 & 0x3FFF) * 16, offset;
    const unsigned byte = E4M3 ? k : 2 * k;
    REQUIRE(!E4M3 || !transposed);
    if (!transposed)
        offset =
            index / 8 * stride + index % 8 * row_bytes + (swizzle ? byte : byte / 16 * leading + byte % 16);
    else if (swizzle)
        offset = 2 * index / row_bytes * leading + 2 * index % row_bytes + k / 8 * stride + k % 8 * row_bytes;
    else
        offset = index / 8 * stride + index % 8 * 2 + k / 8 * leading + k % 8 * row_bytes;
    const void *element = shared_in(RANK, apply_swizzle(start + offset, row_bytes), E4M3 ? 1 : 2);
    return E4M3 ? from_e4m3(*(const unsigned char *)element) : unpack(*(const f16 *)element, 0);
}

static void execute_wgmma(const wgmma_instruction *wgmma)
{
    enum { WGMMA_DEPTH = E4M3 ? 32 : 16 };
    if (wgmma->a_in_registers)
        gather_a_fragment(wgmma->fragment, WGMMA_DEPTH / 8, 0);
    for (int i = LANE; !wgmma->a_in_registers && i < 16 * WGMMA_DEPTH; i += 32)
        gathered_a[i / WGMMA_DEPTH][i % WGMMA_DEPTH] = operand_element(
            wgmma->a, wgmma->a_transposed, THREAD / 32 % 4 * 16 + i / WGMMA_DEPTH, i % WGMMA_DEPTH);
    for (int i = LANE; i < wgmma->n * WGMMA_DEPTH; i += 32)
        gathered_b[i / WGMMA_DEPTH][i % WGMMA_DEPTH] =
            operand_element(wgmma->b, wgmma->b_transposed, i / WGMMA_DEPTH, i % WGMMA_DEPTH);
    multiply_gathered(wgmma->d, wgmma->n, WGMMA_DEPTH, wgmma->accumulates, E4M3);
}

OUTLINED void start_wgmma(float *d, u64 a, const unsigned *fragment, u64 b, int accumulates, int n,
                          int a_transposed, int b_transposed)
{
    wgmma_instruction *wgmma = NEXT(wgmmas);
    *wgmma = (wgmma_instruction){d, a, b, accumulates, n, a_transposed, b_transposed, fragment != 0};
    if (fragment)
        __builtin_memcpy(wgmma->fragment, fragment, sizeof wgmma->fragment);
}

#define WGMMA_SS(d, a, b, accumulates, n, a_transposed, b_transposed, ...)                                   \
    start_wgmma(d, a, 0, b, accumulates, n, a_transposed, b_transposed)
#define WGMMA_RS(d, a, b, accumulates, n, a_transposed, b_transposed, ...)                                   \
    start_wgmma(d, 0, a, b, accumulates, n, 0, b_transposed)
#define wgmma_fence() (void)0
#define pin_accumulator(value) (void)0
#define pin_fragment(pair) (void)0

/* An instruction's `group` is 0 until it is committed, then 1, and rises with each later commit. */
OUTLINED void wgmma_commit(void)
{
    for (int i = 0; i < OWN(wgmmas).count; i++)
        OWN(wgmmas).items[i].group++;
}

/* It yields first, so that a producer can overwrite a stage that was released too soon. */
OUTLINED void WGMMA_WAIT(int pending)
{
    WAIT_UNTIL(1);
    int kept = 0;
    for (int i = 0; i < OWN(wgmmas).count; i++)
        if (OWN(wgmmas).items[i].group > pending)
            execute_wgmma(&OWN(wgmmas).items[i]);
        else
            OWN(wgmmas).items[kept++] = OWN(wgmmas).items[i];
    OWN(wgmmas).count = kept;
}
