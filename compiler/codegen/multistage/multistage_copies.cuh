/* How multistage_kernel.cuh copies tiles to shared memory, 16 bytes at a time. A tile keeps its operand's
 * order.
 *
 *     K-major      a line of K_BYTES for each row
 *     otherwise    panels of up to 128 bytes of rows, each with a line for each element of K
 *
 * Lines are swizzled, so that neither the copies nor the loads of fragments meet in a bank. */

enum {
    COPY_ELEMENTS = 16 / ELEMENT_BYTES,
    MOST_COPIES = (TILE_ROWS > TILE_COLUMNS ? TILE_ROWS : TILE_COLUMNS) * K_BYTES / 16 / THREADS
};

DEVICE int is_k_major(int operand)
{
    return operand == A ? A_K_MAJOR : B_K_MAJOR;
}

DEVICE int rows_of(int operand)
{
    return operand == A ? TILE_ROWS : TILE_COLUMNS;
}

/* Of an element, within its stage. `aligned_row` and `aligned_k` are added to the row and to k. They are
 * multiples of 8 and constants, which the swizzle does not touch where they count lines. */
DEVICE unsigned stage_offset(int operand, unsigned row, unsigned k, unsigned aligned_row, unsigned aligned_k)
{
    const unsigned start = operand == A ? 0 : TILE_ROWS * K_BYTES;
    if (is_k_major(operand))
        return start + aligned_row * K_BYTES + swizzled(K_BYTES, row, (k + aligned_k) * ELEMENT_BYTES);
    const unsigned line = rows_of(operand) * ELEMENT_BYTES < 128 ? rows_of(operand) * ELEMENT_BYTES : 128;
    const unsigned byte = (row + aligned_row) * ELEMENT_BYTES;
    const unsigned panel = start + (byte / line * TILE_K + aligned_k) * line;
    /* A warp reads 8 adjacent floats from each of 4 lines. */
    return panel + (F32_OPERANDS ? k * line + (byte % line ^ k % 4 * 32) : swizzled(line, k, byte % line));
}

DEVICE int count_copies(int operand)
{
    return rows_of(operand) * K_BYTES / 16 / THREADS;
}

DEVICE unsigned line_threads(int operand)
{
    return (is_k_major(operand) ? TILE_K : rows_of(operand)) / COPY_ELEMENTS;
}

/* A thread's copies are at one place in several lines. */
DEVICE unsigned copied_line(int operand, int copy, place at)
{
    return at.thread / line_threads(operand) + copy * (THREADS / line_threads(operand));
}

DEVICE unsigned copied_place(int operand, place at)
{
    return at.thread % line_threads(operand) * COPY_ELEMENTS;
}

/* What is the same for every stage. Unless the operand is K-major, the thread's copies share one row. */
typedef struct {
    const element *data[2];
    part rows[2][MOST_COPIES];
} tile_sources;

DEVICE void locate_sources(tile_sources *sources, const operands *given, const phase *of, place at)
{
    sources->data[A] = (SWAPPED ? given->second : given->first) + at.matrix * A_BATCH;
    sources->data[B] = (SWAPPED ? given->first : given->second) + at.matrix * B_BATCH;
    FOR_UNROLLED (operand, 2)
        FOR_UNROLLED (copy, MOST_COPIES)
            if (copy < (is_k_major(operand) ? count_copies(operand) : 1))
                sources->rows[operand][copy] = row_part(
                    operand, operand == A ? at.first_row : at.first_column,
                    is_k_major(operand) ? copied_line(operand, copy, at) : copied_place(operand, at), of);
}

DEVICE void copy_one(int stage, const tile_sources *sources, int operand, int copy, unsigned first_k,
                     const phase *of, place at)
{
    const unsigned line = copied_line(operand, copy, at), along = copied_place(operand, at);
    const unsigned later = copy * (THREADS / line_threads(operand)) / 8 * 8;
    const part row = sources->rows[operand][is_k_major(operand) ? copy : 0];
    const part k = k_part(operand, first_k, is_k_major(operand) ? along : line, of);
    const unsigned to = is_k_major(operand) ? stage_offset(operand, line - later, along, later, 0)
                                            : stage_offset(operand, along, line - later, 0, later);
    const int inside = exists(operand, row, k);
    async_copy_16(stage + to, sources->data[operand] + (inside ? row.offset + k.offset : 0), inside);
}

DEVICE void copy_stage(int stage, const tile_sources *sources, unsigned first_k, const phase *of, place at)
{
    FOR_UNROLLED (operand, 2)
        FOR_UNROLLED (copy, MOST_COPIES)
            if (copy < count_copies(operand))
                copy_one(stage, sources, operand, copy, first_k, of, at);
}
