/* The launch of a recurrence: resident.cuh where its matrix has 16 bits and fits a cluster, and else
 * streamed.cuh. */
#include "cells.cuh.h"
#include "compiler/codegen/dedicated/dedicated.h"
#include "elements.cuh.h"
#include "ir/recurrence.h"
#include "pieces.cuh.h"
#include "recurrence.cuh.h"
#include "resident.cuh.h"
#include "streamed.cuh.h"

#include <math.h>

enum { THREADS = 256, WARPS = 8, MOST_OPERANDS = 8 };

/* Every GPU from sm_80 on has this much for a block, and every one with clusters allows 8 blocks in one. So
 * the kernel's PTX also runs on later GPUs. */
enum { MOST_SHARED_BYTES = 99 << 10, MOST_CLUSTER = 8 };
/* A piece is 8 registers of each thread of a warp. A backward cell needs more of the others. */
enum { PIECE_BYTES = 32 * THREADS, REGISTER_PIECES = 22, BACKWARD_REGISTER_PIECES = 20, MOST_PIECES = 50 };
enum { MOST_WARP_TILES = 8, VECTORS_AT = 16 };

/* Estimates in cycles: a round's fixed part, and sending its vectors around a cluster. */
enum { ROUND_CYCLES = 700, EXCHANGE_CYCLES = 400 };

/* A block keeps a matrix of this size in its L1 cache. */
enum { CACHED_BYTES = 256 << 10 };

struct job {
    const struct node *node;
    const struct kernel_context *context;
    struct recurrence shape;
    bool on_tensor_cores;
    struct kernel_operand operands[MOST_OPERANDS];
    struct kernel kernel;
    struct text statements;
};

/* As in resident.cuh, but for the last two. */
struct residence {
    int64_t cluster, rows, units, row_warps, tiles, chunks, in_registers, in_shared, vector_stride,
        sum_stride, sums_at, pieces_at;
    int64_t clusters;
    double cycles;
};

/* As in streamed.cuh. */
struct streaming {
    int64_t rows, units, groups, tiles, blocks, splits, padded, length, sum_stride, split_stride;
};

static const char *typed_library(const struct job *job, const char *library)
{
    bool wide = job->node->type.dtype == DTYPE_F64;
    const char *type = wide ? "double" : "float";
    return arena_format(job->context->arena,
                        "#undef real\n#undef MATH\n#undef TYPED\n#define real %s\n#define MATH(name) name%s\n"
                        "#define TYPED(name) name##_%s\n%s",
                        type, wide ? "" : "##f", type, library);
}

static void write_numbers(struct text *text, const int64_t *numbers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        text_format(text, "%s%lld", i ? ", " : "", (long long)numbers[i]);
}

/* Declares `shape` and `tensors`. */
static void describe_recurrence(struct job *job)
{
    const struct node *node = job->node;
    const struct recurrent_attributes *cell = &node->attributes.recurrent;
    const struct recurrence *shape = &job->shape;
    const int at[] = {0, 1, shape->start_at, shape->vectors_at, shape->mask_at};
    const int64_t numbers[] = {cell->cell,     cell->backward,    cell->reverse,  cell->coupled, shape->steps,
                               shape->rows,    shape->directions, shape->units,   shape->inputs, shape->sums,
                               shape->emitted, shape->states,     shape->vectors, shape->rounds};
    const struct cell_activation *activations[] = {&cell->gate, &cell->candidate, &cell->output};
    struct text *text = &job->statements;
    text_format(text, "    const struct recurrence shape = {");
    write_numbers(text, numbers, COUNT_OF(numbers));
    for (size_t i = 0; i < COUNT_OF(at); i++)
        text_format(text, ", %d", !i || at[i] ? (int)node->inputs[at[i]]->type.dtype : -1);
    text_format(text, ", %d, %d, %a", node->type.dtype, job->on_tensor_cores, cell->clip);
    for (size_t i = 0; i < COUNT_OF(activations); i++)
        text_format(text, ", {%d, %a, %a}", (int)activations[i]->function, activations[i]->alpha,
                    activations[i]->beta);
    text_format(text, "};\n    const struct recurrent_tensors tensors = {");
    for (size_t i = 0; i < COUNT_OF(at); i++)
        text_format(text, !i || at[i] ? "p%d, " : "%d, ", at[i]);
    text_format(text, "p%d};\n", node->n_inputs);
}

/* With fewer rows a round is shorter, so they are spread over as many clusters as surely run at once. */
static void spread_rows(const struct job *job, struct residence *home, int64_t *waves)
{
    const struct recurrence *shape = &job->shape;
    int64_t at_once =
        MAX(job->context->multiprocessors * (home->cluster > 2 ? 3 : 4) / (4 * home->cluster), 2);
    int64_t most = MIN(8, 2 * THREADS / home->units);
    *waves = divide_up(shape->directions * divide_up(shape->rows, most), at_once);
    home->rows = MIN(divide_up(shape->rows, *waves * at_once / shape->directions), most);
    home->clusters = shape->directions * divide_up(shape->rows, home->rows);
}

/* Its cycles are infinite if it does not fit. Most of the variable part is traffic to shared memory, at 128
 * bytes a cycle. */
static struct residence plan_residence(const struct job *job, int64_t cluster, int64_t row_warps)
{
    const struct recurrence *shape = &job->shape;
    struct residence home = {cluster, .units = round_up(divide_up(shape->units, cluster), 8),
                             .row_warps = row_warps, .cycles = INFINITY};
    int64_t splits = WARPS / row_warps, waves;
    home.tiles = divide_up(shape->sums * home.units, 16 * row_warps);
    home.chunks = divide_up(shape->emitted * cluster * home.units, 32 * splits);
    int64_t pieces = home.tiles * home.chunks;
    if (home.units > 2 * THREADS || home.tiles > MOST_WARP_TILES || pieces > MOST_PIECES)
        return home;
    spread_rows(job, &home, &waves);
    home.vector_stride = 32 * (splits * home.chunks | 1); /* so that neighbouring rows meet different banks */
    home.sum_stride = 16 * row_warps * home.tiles + 4;
    home.sums_at = VECTORS_AT + 4 * home.rows * home.vector_stride;
    home.pieces_at = home.sums_at + 4 * splits * home.rows * home.sum_stride;
    if (home.pieces_at > MOST_SHARED_BYTES)
        return home;
    home.in_registers =
        MIN(pieces, job->node->attributes.recurrent.backward ? BACKWARD_REGISTER_PIECES : REGISTER_PIECES);
    home.in_shared = MIN(pieces - home.in_registers, (MOST_SHARED_BYTES - home.pieces_at) / PIECE_BYTES);
    int64_t loaded = pieces - home.in_registers - home.in_shared;
    int64_t bytes =
        PIECE_BYTES * (home.in_shared + 2 * loaded + home.chunks / 2) + 2 * (home.pieces_at - home.sums_at);
    home.cycles = (double)waves * ((double)bytes / 128 + (double)(2 * WARPS * pieces + ROUND_CYCLES +
                                                                  (cluster > 1 ? EXCHANGE_CYCLES : 0)));
    return home;
}

static bool write_resident(struct job *job)
{
    struct residence best = {.cycles = INFINITY};
    for (int64_t cluster = 1; cluster <= (job->context->has_clusters ? MOST_CLUSTER : 1); cluster *= 2)
        for (int64_t row_warps = 1; row_warps <= WARPS; row_warps *= 2) {
            struct residence home = plan_residence(job, cluster, row_warps);
            best = home.cycles < best.cycles ? home : best;
        }
    if (isinf(best.cycles))
        return false;
    text_format(&job->statements, "    const struct residence home = {");
    write_numbers(&job->statements, (const int64_t *)&best,
                  offsetof(struct residence, clusters) / sizeof(int64_t));
    text_format(&job->statements, "};\n    run_resident(shape, home, tensors);\n");
    job->kernel.libraries[4] = resident_cuh;
    job->kernel.blocks = (uint32_t)(best.clusters * best.cluster);
    job->kernel.cluster = best.cluster > 1 ? (uint32_t)best.cluster : 0;
    job->kernel.resident = 1;
    job->kernel.dynamic_bytes = (int)(best.pieces_at + best.in_shared * PIECE_BYTES);
    job->kernel.schedule =
        arena_format(job->context->arena,
                     "dedicated kernel: all steps on tensor cores, with the matrix held by %d "
                     "block%s for each %d of the rows",
                     (int)best.cluster, best.cluster > 1 ? "s" : "", (int)best.rows);
    return true;
}

/* A thread has 4 rows of the matrix. A block that is alone takes all units at once if it can. */
static void tile_plainly(const struct job *job, bool is_alone, struct streaming *plan)
{
    const struct recurrence *shape = &job->shape;
    int64_t most_rows = job->node->type.dtype == DTYPE_F64 ? 4 : 8,
            room = 2 * (int64_t)job->context->multiprocessors;
    plan->rows = MIN(is_alone ? divide_up(shape->rows * shape->directions, room) : shape->rows, most_rows);
    plan->padded = round_up(shape->units, 4);
    plan->length = shape->emitted * plan->padded;
    plan->splits = 32;
    while (plan->splits > 1 &&
           (8 * plan->splits > plan->length ||
            (is_alone && plan->splits > 4 && 4 * THREADS / plan->splits < shape->sums * shape->units)))
        plan->splits /= 2;
    plan->units = MIN(4 * THREADS / plan->splits / shape->sums, shape->units);
    plan->sum_stride = round_up(shape->sums * plan->units, 4);
    plan->split_stride = plan->rows * plan->sum_stride + 1;
}

/* Two tiles of 16 rows of the matrix. */
static void tile_for_tensor_cores(const struct job *job, struct streaming *plan)
{
    const struct recurrence *shape = &job->shape;
    plan->rows = MIN(shape->rows, 32);
    plan->units = 32 / shape->sums;
    plan->padded = round_up(shape->units, 8);
    plan->length = round_up(shape->emitted * plan->padded, 32);
    plan->splits = WARPS;
    plan->sum_stride = 32 + 4;
    plan->split_stride = plan->rows * plan->sum_stride;
}

static struct streaming plan_streaming(const struct job *job)
{
    const struct recurrence *shape = &job->shape;
    int64_t multiprocessors = job->context->multiprocessors;
    struct streaming plan = {0};
    bool is_cached = (int64_t)type_bytes(&job->node->inputs[1]->type) <= CACHED_BYTES * shape->directions;
    if (job->on_tensor_cores)
        tile_for_tensor_cores(job, &plan);
    else
        tile_plainly(job, is_cached, &plan);
    plan.groups = shape->directions * divide_up(shape->rows, plan.rows);
    plan.tiles = divide_up(shape->units, plan.units);
    bool is_alone =
        plan.tiles == 1 || plan.groups >= 2 * multiprocessors || (is_cached && !job->on_tensor_cores);
    plan.blocks = is_alone ? 0 : MIN(plan.groups * plan.tiles, 2 * multiprocessors);
    return plan;
}

static void write_streamed(struct job *job, struct dedicated_launches *launches)
{
    const struct recurrence *shape = &job->shape;
    struct streaming plan = plan_streaming(job);
    int64_t real_bytes = job->node->type.dtype == DTYPE_F64 ? 8 : 4;
    int64_t row_bytes =
        2 * (plan.length * (job->on_tensor_cores ? 2 : real_bytes) + shape->units * real_bytes);
    size_t scratch = job->kernel.n_operands++;
    launches->scratch_bytes[0] = (uint64_t)(shape->directions * shape->rows * row_bytes);
    job->operands[scratch] = (struct kernel_operand){OPERAND_SCRATCH, NULL, true, launches->scratch_bytes[0]};
    if (plan.blocks)
        job->operands[job->kernel.n_operands++] =
            (struct kernel_operand){OPERAND_COUNTERS, NULL, true, 4 * (uint64_t)(2 + plan.groups)};
    text_format(&job->statements, "    const struct streaming plan = {");
    write_numbers(&job->statements, (const int64_t *)&plan, sizeof plan / sizeof(int64_t));
    text_format(&job->statements, "};\n    run_streamed_%s(shape, plan, tensors, p%zu, ",
                real_bytes == 8 ? "double" : "float", scratch);
    text_format(&job->statements, plan.blocks ? "(unsigned *)p%zu, pool, BLOCK);\n" : "0, pool, BLOCK);\n",
                scratch + 1);
    job->kernel.libraries[4] = typed_library(job, streamed_cuh);
    job->kernel.blocks = (uint32_t)(plan.blocks ? plan.blocks : plan.groups);
    job->kernel.resident = 2;
    job->kernel.pool_bytes = (int)round_up(16 + plan.splits * plan.split_stride * real_bytes, 16);
    job->kernel.schedule = arena_format(
        job->context->arena, "dedicated kernel: all steps%s, with the matrix read again in each by %s",
        job->on_tensor_cores ? " on tensor cores" : "", plan.blocks ? "blocks that share it" : "every block");
}

void generate_recurrent(const struct node *node, const struct kernel_context *context,
                        struct dedicated_launches *launches)
{
    struct job job = {node, context, recurrence_of(node)};
    job.on_tensor_cores = recurrence_uses_tensor_cores(node);
    for (int i = 0; i <= node->n_inputs; i++)
        job.operands[i] = tensor_operand(i < node->n_inputs ? node->inputs[i] : node, i == node->n_inputs);
    job.kernel = (struct kernel){
        .libraries = {elements_cuh, pieces_cuh, recurrence_cuh, typed_library(&job, cells_cuh)},
        .operands = job.operands,
        .n_operands = (size_t)node->n_inputs + 1,
        .threads = THREADS};
    describe_recurrence(&job);
    if (!job.on_tensor_cores || !write_resident(&job))
        write_streamed(&job, launches);
    add_dedicated_launch(launches, context, job.kernel, text_string(&job.statements));
    text_release(&job.statements);
}
