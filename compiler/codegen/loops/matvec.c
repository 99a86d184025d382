/* The schedule of a matrix-vector kernel: a few rows against weights that are read once. matvec.cuh streams
 * the weights, and the graph gives what comes before and after, in this order:
 *
 *     the first weights are fetched, and then the kernel waits for the previous one
 *     the reductions inside x, such as a norm's, which each block computes for itself
 *     x, into shared memory, and its products with the weights; in several stages if it is long
 *     the group's other members, from the block's results in shared memory
 */
#include "passes/fusion/matvec.h"
#include "compiler/codegen/loops/decoding.h"
#include "compiler/codegen/loops/members.h"
#include "compiler/codegen/loops/strided.h"
#include "elements.cuh.h"
#include "ir/quantize.h"
#include "matvec.cuh.h"
#include "passes/decoding/narrow_weight.h"
#include "passes/rewrite.h"
#include "pieces.cuh.h"

#include <math.h>

enum { STAGED_BYTES = 36 << 10, LARGEST_PREFETCH = 1 << 16 };
/* What the blocks that start together bring into L2 beyond their first round: about a third of it. */
enum { WEIGHTS_AHEAD_BYTES = 16 << 20, MOST_RESIDENT = 4 };
/* A row of x starts this far past a multiple of 128 bytes, so that two rows' lanes meet different banks. */
enum { ROW_SKEW_BYTES = 64 };

struct matvec {
    struct emitter emitter; /* first, so that held_value finds the rest */
    const struct node *matmul, *x, *weights;
    struct narrow_weight narrow; /* without values, unless the weights are */
    enum dtype math;
    int64_t all_rows, rows, row_blocks, columns, depth; /* `rows` are a block's */
    int64_t tiles, steps, staged, pitch;
    int64_t first_wave, ahead; /* so many blocks prefetch so much of the depth */
    int resident;
    const struct index *thread, *first_row, *block; /* the last counts along the columns */
    const struct node *reductions[MOST_INLINE_REDUCTIONS];
    int n_reductions;
};

/* Enough blocks to fill the GPU twice, if there are so many tiles. Beyond that, a block takes several, so
 * that x is staged less often. Few blocks keep more loads in flight each. Many get fewer registers, since a
 * second wave of a few blocks would take as long as the first. */
static void choose_shape(struct matvec *job, int multiprocessors)
{
    int bits = dtype_bits(job->weights->type.dtype);
    int64_t all_tiles = divide_up(job->columns, MATVEC_TILE), step_depth = 32 * MAX(16 / bits, 1);
    int64_t all_steps = divide_up(job->depth, step_depth), size = (int64_t)dtype_size(job->math);
    job->row_blocks = divide_up(job->all_rows, MOST_BLOCK_ROWS);
    job->rows = divide_up(job->all_rows, job->row_blocks);
    int64_t room = (STAGED_BYTES / job->rows - ROW_SKEW_BYTES) / size / step_depth; /* in steps */
    int64_t blocks = all_tiles * job->row_blocks;
    for (job->tiles = 1; job->tiles < DECODING_WARPS; job->tiles *= 2, blocks /= 2)
        if (blocks < 4 * (int64_t)multiprocessors && DECODING_WARPS / job->tiles <= MIN(all_steps, room))
            break;
    int64_t splits = DECODING_WARPS / job->tiles, own_steps = divide_up(all_steps, splits);
    job->resident =
        job->math == DTYPE_F32 || bits > 16 ? 0 : (int)MIN(divide_up(blocks, multiprocessors), MOST_RESIDENT);
    bool has_groups = job->narrow.values && job->narrow.group < job->depth;
    int64_t most = bits <= 16 && blocks <= multiprocessors        ? 8
                   : has_groups && job->resident == MOST_RESIDENT ? 2
                                                                  : 4;
    most = MIN(most, room / splits);
    int64_t rounds = divide_up(own_steps, most);
    job->steps = divide_up(own_steps, rounds);
    int64_t stages = divide_up(rounds, room / (splits * job->steps));
    job->staged = divide_up(rounds, stages) * splits * job->steps * step_depth;
    job->pitch = job->staged + ROW_SKEW_BYTES / size;
    job->first_wave = MIN(blocks, MOST_RESIDENT * (int64_t)multiprocessors);
    int64_t round = splits * job->steps * step_depth;
    int64_t round_bytes = job->first_wave * job->tiles * MATVEC_TILE * round * bits / 8;
    job->ahead = MIN(job->depth - round, MAX(WEIGHTS_AHEAD_BYTES / MAX(round_bytes, 1), 1) * round);
}

/* FP16 takes the scales of groups in one instruction for two weights, if they are well inside its range. */
static const char *choose_scaling(const struct matvec *job)
{
    if (!job->narrow.values || job->narrow.group == job->depth)
        return "SCALE_SUMS";
    const struct node *scales = job->narrow.scales;
    struct tensor_range range = tensor_range(&scales->attributes.constant.value);
    double factor = job->weights->type.dtype == DTYPE_E4M3 ? 256 : 1;
    bool fits = scales->type.dtype == DTYPE_F16 || factor * range.rms >= 0x1p-12;
    return job->math == DTYPE_F16 && is_fixed_constant(scales) && fits &&
                   factor * range.largest < LARGEST_FP16
               ? "SCALE_HALVES"
               : "SCALE_FLOATS";
}

static uint64_t all_bytes(const struct node *node)
{
    return node_bytes(node, type_count(&node->type));
}

static const char *constant_name(struct emitter *emitter, const struct node *node)
{
    return node ? operand_name(emitter, (struct kernel_operand){OPERAND_TENSOR, node, false, all_bytes(node)})
                : "0";
}

static void write_start(struct matvec *job)
{
    struct emitter *emitter = &job->emitter;
    struct writer *writer = &emitter->writer;
    const struct narrow_weight *narrow = &job->narrow;
    const struct node *scales = narrow->scales, *zeros = narrow->zeros;
    STATE(writer,
          "const struct matvec shape = {%d, %d, %d, %d, %d, %d, %d, %d, %d, %d, %d, %d, %s, %d, %d, %d, %d};",
          (int)job->rows, (int)job->columns, (int)job->depth, (int)matvec_partner(emitter->group),
          (int)job->tiles, (int)job->steps, (int)job->staged, (int)job->pitch, (int)job->math,
          (int)job->weights->type.dtype, dtype_bits(job->weights->type.dtype),
          scales ? (int)scales->type.dtype : -1, choose_scaling(job), scales ? (int)narrow->columns : 1,
          (int)(scales ? narrow->group : job->depth), zeros ? (int)zeros->type.dtype : -1, narrow->zero);
    STATE(writer, "struct matvec_thread own;");
    const char *weights = constant_name(emitter, job->weights), *scale_name = constant_name(emitter, scales);
    const char *constants = FORMAT(writer, "%s, %s, %s", weights, scale_name, constant_name(emitter, zeros));
    const char *block = index_value(writer, job->block).text;
    STATE(writer, "start_matvec(shape, &own, %s, %s);", block, constants);
    if (job->ahead > 0 && !emitter->context->is_stage)
        STATE(writer, "if (BLOCK < %d) prefetch_rounds(shape, %s, %d, %s);", (int)job->first_wave, block,
              (int)job->ahead, constants);
}

static int warps_per_row(const struct matvec *job)
{
    int warps = DECODING_WARPS;
    while (warps * job->rows > DECODING_WARPS)
        warps /= 2;
    return warps;
}

/* x, or a reduction's operand, at a vector of one row. */
static struct value row_vector(struct matvec *job, const struct node *node, const struct index *row,
                               const struct index *vector)
{
    struct writer *writer = &job->emitter.writer;
    vector = index_at_most(writer, vector, job->depth / DECODING_VECTOR);
    const struct index *k = index_add(writer, index_element(writer), vector, DECODING_VECTOR);
    const struct index *number = index_add(writer, k, index_at_most(writer, row, job->all_rows), job->depth);
    struct position position = position_of_number(writer, &node->type, number);
    return node_value(&job->emitter, node, &position);
}

/* A few warps take each row, and each leaves its part in shared memory. */
static void write_reduction(struct matvec *job, const struct node *node)
{
    struct writer *writer = &job->emitter.writer;
    int64_t threads = 32 * (int64_t)warps_per_row(job), vectors = job->depth / DECODING_VECTOR;
    const char *total = define_variable(writer, "float", false, identity_of(writer, node)).text;
    const struct index *vector =
        open_strided_loop(writer, index_remainder(writer, job->thread, threads), threads, vectors);
    struct value term = row_vector(job, node->inputs[0], index_divide(writer, job->thread, threads), vector);
    statement(writer, here(writer, true), "if (%s < %lld) %s = %s;", index_value(writer, vector).text,
              (long long)vectors, total, combination(writer, node, total, term.text));
    close_block(writer);
    STATE(writer, "EACH(5) { float other = shuffle_float(%s, 1 << l); %s = %s; }", total, total,
          combination(writer, node, total, "other"));
    const char *parts = FORMAT(writer, "statistic%d", job->n_reductions);
    define_shared(writer, "float", parts, DECODING_WARPS, sizeof(float));
    STATE(writer, "if (THREAD %% 32 == 0) %s[THREAD / 32] = %s;", parts, total);
    STATE(writer, "barrier();");
    job->reductions[job->n_reductions++] = node;
}

/* Those that the node needs, operands first. */
static void write_reductions(struct matvec *job, const struct node *node)
{
    if (job->emitter.context->fusion->stored[node->id])
        return;
    for (int i = 0; i < job->n_reductions; i++)
        if (job->reductions[i] == node)
            return;
    for (int i = 0; i < node->n_inputs; i++)
        write_reductions(job, node->inputs[i]);
    if (is_parallel_reduction(node))
        write_reduction(job, node);
}

static struct value reduction_value(struct matvec *job, int number, const struct position *position)
{
    struct writer *writer = &job->emitter.writer;
    const struct node *node = job->reductions[number];
    struct value row = index_value(
        writer, index_remainder(writer, number_of_position(writer, &node->type, position), job->rows));
    struct value total = {0};
    for (int warp = 0, warps = warps_per_row(job); warp < warps; warp++) {
        const char *part = FORMAT(writer, "statistic%d[%s * %d + %d]", number, row.text, warps, warp);
        total = define(writer, "float", row, "%s", warp ? combination(writer, node, total.text, part) : part);
    }
    return total;
}

static struct value held_value(struct emitter *emitter, const struct node *node,
                               const struct position *position)
{
    struct matvec *job = (struct matvec *)emitter;
    struct writer *writer = &emitter->writer;
    for (int i = 0; i < job->n_reductions; i++)
        if (job->reductions[i] == node)
            return reduction_value(job, i, position);
    if (node != job->matmul)
        return (struct value){0};
    const struct index *number = number_of_position(writer, &node->type, position);
    struct value row = index_value(writer, index_divide(writer, number, job->columns));
    struct value column = index_value(writer, index_remainder(writer, number, job->columns));
    return define(writer, "float", both(row, column), "matvec_result(shape, parts, %s, %s)", row.text,
                  column.text);
}

/* Past the depth, x is zeros. */
static void write_staging(struct matvec *job, const struct index *stage)
{
    struct writer *writer = &job->emitter.writer;
    int64_t vectors = job->staged / DECODING_VECTOR, count = job->rows * vectors;
    const struct index *item = /* a stored x takes so few registers that all of its loads can be in flight */
        job->emitter.context->fusion->stored[node_under_views(job->x)->id] && !job->emitter.context->is_stage
            ? index_add(writer, job->thread, open_unrolled_loop(writer, divide_up(count, DECODING_THREADS)),
                        DECODING_THREADS)
            : open_strided_loop(writer, job->thread, DECODING_THREADS, count);
    const struct index *row = index_divide(writer, item, vectors),
                       *own = index_remainder(writer, item, vectors);
    const struct index *vector = index_add(writer, own, stage, vectors);
    struct value value = row_vector(job, job->x, index_add(writer, job->first_row, row, 1), vector);
    watch_store(&job->emitter, node_under_views(job->x), NULL, value, (struct value){0});
    STATE(writer, "float x[8]; EACH(8) x[l] = %s;", value.text);
    const char *condition = item->high < count ? ""
                                               : FORMAT(writer, "if (%s < %lld) ",
                                                        index_value(writer, item).text, (long long)count);
    const char *row_text = index_value(writer, row).text, *own_text = index_value(writer, own).text;
    STATE(writer, "%sstage_vector(shape, staged, %s, %s, x, %s - %lld);", condition, row_text, own_text,
          index_value(writer, vector).text, (long long)job->depth / DECODING_VECTOR);
    close_block(writer);
}

static void write_products(struct matvec *job)
{
    struct writer *writer = &job->emitter.writer;
    define_shared(writer, storage_type(job->math), "staged", (int)(job->rows * job->pitch),
                  dtype_size(job->math));
    define_shared(writer, "float", "parts", (int)job->rows * DECODING_WARPS * MATVEC_TILE, sizeof(float));
    const struct index *stage = open_counted_loop(writer, divide_up(job->depth, job->staged));
    write_staging(job, stage);
    STATE(writer, "barrier();");
    STATE(writer, "multiply_staged(shape, &own, staged, %s * %lld);", index_value(writer, stage).text,
          (long long)job->staged);
    if (job->staged < job->depth)
        STATE(writer, "barrier();");
    close_blocks_in(writer, writer->outermost);
    STATE(writer, "leave_sums(shape, &own, parts);");
    STATE(writer, "barrier();");
}

/* A thread takes the element of the member that belongs to one of the block's results. */
static void write_member(struct matvec *job, const struct member *member)
{
    struct writer *writer = &job->emitter.writer;
    struct type space = space_of(member->node);
    int64_t slots = job->tiles * (member->takes_pairs ? MATVEC_TILE / 2 : MATVEC_TILE);
    int64_t width = type_count(&space) / job->all_rows, count = job->rows * slots;
    const struct index *item = open_strided_loop(writer, job->thread, DECODING_THREADS, count);
    item = open_range(writer, index_value(writer, item).text, count);
    const struct index *row = index_add(writer, job->first_row, index_divide(writer, item, slots), 1);
    const char *slot =
        index_value(writer, index_add(writer, index_remainder(writer, item, slots), job->block, slots)).text;
    row = open_range(writer, index_value(writer, row).text, job->all_rows);
    const struct index *column =
        open_range(writer,
                   member->takes_pairs ? slot
                                       : FORMAT(writer, "column_of_slot(shape, %s) - %lld", slot,
                                                (long long)member->first_column),
                   width);
    struct position point = position_of_number(writer, &space, index_add(writer, column, row, width));
    store_member(&job->emitter, member, &point, member_value(&job->emitter, member, &point),
                 (struct value){0});
    close_blocks_in(writer, writer->outermost);
}

/* Small constants, such as a norm's gains, would otherwise be fetched from memory while the block waits. */
static void write_prefetches(const struct operands *operands, size_t first, struct text *body)
{
    for (size_t i = first; i < operands->list.count; i++) {
        const struct kernel_operand *operand = &operands->list.items[i];
        if (operand->role == OPERAND_TENSOR && operand->node->op == OP_CONSTANT &&
            all_bytes(operand->node) <= LARGEST_PREFETCH)
            text_format(body, "    prefetch_constant(p%zu, %d, BLOCK * %d + THREAD);\n", i,
                        (int)all_bytes(operand->node), DECODING_THREADS);
    }
}

/* Of a table that it looks up or writes into, the kernel touches only a few rows. */
static void limit_traffic(const struct matvec *job, size_t first)
{
    struct operands *operands = job->emitter.operands;
    for (size_t i = first; i < operands->list.count; i++) {
        struct kernel_operand *operand = &operands->list.items[i];
        if (operand->role == OPERAND_TENSOR)
            operand->bytes =
                MIN(operand->bytes, node_bytes(operand->node, job->all_rows * MAX(job->depth, job->columns)));
    }
}

static void write_body(struct matvec *job, struct text *body)
{
    struct emitter *emitter = &job->emitter;
    struct writer *writer = &emitter->writer;
    struct text *statements = &writer->outermost->text;
    bool is_kernel = !emitter->context->is_stage;
    write_start(job);
    text_format(body, "%s%s", is_kernel ? "    admit_consumers();\n" : "", text_string(statements));
    size_t start = statements->length, n_weights = emitter->operands->list.count;
    if (is_kernel)
        STATE(writer, "wait_for_producers();");
    write_reductions(job, job->x);
    write_products(job);
    for (size_t i = 0; i < emitter->group->members.count; i++)
        if (emitter->context->fusion->stored[emitter->group->members.items[i].node->id])
            write_member(job, &emitter->group->members.items[i]);
    report_watches(emitter);
    limit_traffic(job, n_weights);
    if (is_kernel)
        write_prefetches(emitter->operands, n_weights, body);
    text_format(body, "%s", text_string(statements) + start);
}

void write_matvec(const struct group *group, const struct kernel_context *context, struct operands *operands,
                  struct kernel *kernel, struct text *body)
{
    const struct node *matmul = group->members.items[0].node, *weights = matmul->inputs[1];
    struct matvec job = {.matmul = matmul,
                         .x = matmul->inputs[0],
                         .math = matvec_math(matmul),
                         .all_rows = matmul_rows(matmul),
                         .columns = weights->type.dims[1],
                         .depth = weights->type.dims[0]};
    job.weights = find_narrow_weight(weights, &job.narrow) ? job.narrow.values : weights;
    choose_shape(&job, context->multiprocessors);
    struct writer *writer = &job.emitter.writer;
    emitter_open(&job.emitter, group, context, operands, DECODING_VECTOR);
    job.emitter.held = held_value;
    writer->has_pool = context->is_stage;
    /* Blocks with the same weights are neighbours, so that L2 serves all but the first. */
    kernel->blocks = (uint32_t)(divide_up(job.columns, MATVEC_TILE * job.tiles) * job.row_blocks);
    const struct index *block = index_variable(writer, (struct value){"BLOCK"}, kernel->blocks);
    job.thread = index_variable(writer, (struct value){"THREAD"}, DECODING_THREADS);
    job.block = index_divide(writer, block, job.row_blocks);
    job.first_row = index_affine(writer, index_remainder(writer, block, job.row_blocks), job.rows, 0);
    write_body(&job, body);
    kernel->threads = DECODING_THREADS;
    kernel->resident = job.resident > 2 ? job.resident : 0;
    kernel->cooperates = true;
    kernel->pool_bytes = writer->pool_bytes;
    kernel->libraries[0] = elements_cuh;
    kernel->libraries[1] = pieces_cuh;
    kernel->libraries[2] = matvec_cuh;
    kernel->schedule = arena_format(context->arena, "matrix-vector kernel: %s weights, %d columns to a block",
                                    dtype_name(job.weights->type.dtype), (int)job.tiles * MATVEC_TILE);
    emitter_release(&job.emitter);
}
