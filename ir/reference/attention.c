/* Attention and its gradients, a block of queries at a time. */
#include "base/parallel.h"
#include "ir/reference/evaluation.h"
#include "ir/reference/matrix.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { SCORES_PER_BLOCK = 1 << 16 };
enum { QUERY, KEY, VALUE, OUTPUT, OUTPUT_GRADIENT, LOG_SUM };
enum { BIAS_GRADIENT = 3 }; /* the result after those of q, k and v */

/* Past this magnitude, as under a large mask, a stored log-sum-exp has too few digits to be used. */
static const double largest_log_sum = 1e3;

struct attention {
    const struct node *node; /* the attention or attention_backward */
    int64_t wanted;          /* the number of its result */
    const struct tensor *operands, *result;
    struct tensor bias, offset; /* with the scores' shape, but for a batch that may repeat */
    int64_t group;              /* the query heads for each head of keys */
    int64_t n_queries, n_keys, block_rows, blocks_per_task;
    atomic_bool out_of_memory;
};

/* Some queries of one head, with three packed matrices of [rows, n_keys] to work in. */
struct block {
    const struct attention *job;
    int64_t head, first, rows;
    struct tensor weights, slopes, spare;
};

static struct tensor queries_of(const struct block *block, const struct tensor *tensor)
{
    struct tensor matrix = matrix_at(tensor, block->head % (tensor->type.dims[0] * tensor->type.dims[1]));
    return matrix_block(&matrix, 0, block->first, block->rows);
}

static struct tensor keys_of(const struct block *block, const struct tensor *tensor)
{
    return matrix_at(tensor, block->head / block->job->group);
}

static const double *read_per_score(const struct block *block, const struct tensor *tensor)
{
    struct tensor part = queries_of(block, tensor);
    tensor_copy(&block->spare, &part);
    return block->spare.data;
}

/* Turns a query's scores into probabilities, and returns their log-sum-exp. A query that sees no key gets
 * zeros, as in PyTorch's scaled_dot_product_attention. */
static double normalize_scores(const struct node *node, double *scores, int64_t count)
{
    double largest = -INFINITY, sum = 0;
    for (int64_t key = 0; key < count; key++)
        largest = float_maximum(largest, scores[key]);
    largest = score_as_stored(node, largest, largest);
    for (int64_t key = 0; key < count; key++)
        sum += scores[key] =
            largest == -INFINITY ? 0 : exp(score_as_stored(node, scores[key], largest) - largest);
    for (int64_t key = 0; sum != 0 && key < count; key++)
        scores[key] /= sum;
    return largest + log(sum);
}

static void round_at_offset(const struct block *block, int64_t row, double *scores)
{
    struct tensor offsets = queries_of(block, &block->job->offset);
    double offset = block->job->n_keys ? tensor_float_at(&offsets, row * block->job->n_keys) : 0;
    for (int64_t key = 0; offset != 0 && key < block->job->n_keys; key++)
        scores[key] = (float)(scores[key] + offset) - offset;
}

static void weigh_keys(const struct block *block, int64_t row, const double *bias)
{
    const struct attention *job = block->job;
    int64_t query = block->first + row, position = block->head * job->n_queries + query;
    double *scores = (double *)block->weights.data + row * job->n_keys;
    for (int64_t key = 0; key < job->n_keys; key++)
        scores[key] = job->node->attributes.attention.causal && key > query
                          ? -INFINITY
                          : scores[key] * job->node->attributes.attention.scale + (bias ? bias[key] : 0);
    if (attention_offset_index(job->node))
        round_at_offset(block, row, scores);
    bool backward = job->node->op == OP_ATTENTION_BACKWARD;
    double stored = backward ? tensor_float_at(&job->operands[LOG_SUM], position) : NAN;
    if (fabs(stored) < largest_log_sum) {
        for (int64_t key = 0; key < job->n_keys; key++)
            scores[key] = exp(scores[key] - stored);
        return;
    }
    double log_sum = normalize_scores(job->node, scores, job->n_keys);
    if (!backward && job->wanted)
        ((double *)job->result->data)[position] = log_sum;
}

static void find_probabilities(const struct block *block)
{
    const struct attention *job = block->job;
    struct tensor q = queries_of(block, &job->operands[QUERY]), k = keys_of(block, &job->operands[KEY]);
    k = matrix_transpose(&k);
    matrix_multiply(&block->weights, &q, &k, false);
    const double *bias = attention_bias_index(job->node) ? read_per_score(block, &job->bias) : NULL;
    for (int64_t row = 0; row < block->rows; row++)
        weigh_keys(block, row, bias ? bias + row * job->n_keys : NULL);
}

static void drop_out(const struct block *block, const struct tensor *matrix)
{
    int index = attention_keep_index(block->job->node);
    const double *keep = index ? read_per_score(block, &block->job->operands[index]) : NULL;
    for (int64_t i = 0; keep && i < block->rows * block->job->n_keys; i++)
        ((double *)matrix->data)[i] *= keep[i];
}

/* scale p (keep (do vᵀ) − do · o): the gradient of q kᵀ, or with a scale of 1 that of the scores. */
static void find_slopes(const struct block *block, double scale)
{
    const struct attention *job = block->job;
    struct tensor output = queries_of(block, &job->operands[OUTPUT]);
    struct tensor gradient = queries_of(block, &job->operands[OUTPUT_GRADIENT]);
    struct tensor v = keys_of(block, &job->operands[VALUE]);
    v = matrix_transpose(&v);
    matrix_multiply(&block->slopes, &gradient, &v, false);
    drop_out(block, &block->slopes);
    double *slopes = block->slopes.data;
    const double *weights = block->weights.data;
    for (int64_t row = 0, width = output.type.dims[1]; row < block->rows; row++) {
        double shared = 0;
        for (int64_t i = row * width; i < (row + 1) * width; i++)
            shared += tensor_float_at(&output, i) * tensor_float_at(&gradient, i);
        for (int64_t i = row * job->n_keys; i < (row + 1) * job->n_keys; i++)
            slopes[i] = scale * weights[i] * (slopes[i] - shared);
    }
}

/* The result's rows for these queries are `scores` times a tensor that has a row for each key. */
static void mix_keys(const struct block *block, const struct tensor *scores, int operand)
{
    struct tensor result = queries_of(block, block->job->result);
    struct tensor rows = keys_of(block, &block->job->operands[operand]);
    matrix_multiply(&result, scores, &rows, false);
}

/* Adds these queries' contribution to a result that has a row for each key. */
static void mix_queries(const struct block *block, const struct tensor *scores, int operand)
{
    struct tensor result = keys_of(block, block->job->result), by_key = matrix_transpose(scores);
    struct tensor rows = queries_of(block, &block->job->operands[operand]);
    matrix_multiply(&result, &by_key, &rows, true);
}

static void attend_block(const struct block *block)
{
    const struct attention *job = block->job;
    find_probabilities(block);
    if (job->node->op == OP_ATTENTION) {
        if (job->wanted)
            return;
        drop_out(block, &block->weights);
        mix_keys(block, &block->weights, VALUE);
    } else if (job->wanted == VALUE) {
        drop_out(block, &block->weights);
        mix_queries(block, &block->weights, OUTPUT_GRADIENT);
    } else if (job->wanted == BIAS_GRADIENT) {
        struct tensor result = queries_of(block, job->result);
        find_slopes(block, 1);
        tensor_copy(&result, &block->slopes);
    } else {
        find_slopes(block, job->node->attributes.attention.scale);
        if (job->wanted == KEY)
            mix_queries(block, &block->slopes, QUERY);
        else
            mix_keys(block, &block->slopes, KEY);
    }
}

static void attend_tasks(void *context, int64_t begin, int64_t end)
{
    struct attention *job = context;
    int64_t n_keys = job->n_keys, size = job->block_rows * n_keys;
    double *scratch = calloc((size_t)(3 * size + 1), sizeof *scratch);
    if (!scratch)
        job->out_of_memory = true;
    int64_t blocks_per_head = divide_up(job->n_queries, job->block_rows);
    for (int64_t i = begin * job->blocks_per_task; scratch && i < end * job->blocks_per_task; i++) {
        int64_t first = i % blocks_per_head * job->block_rows;
        int64_t rows = MIN(job->block_rows, job->n_queries - first);
        attend_block(&(struct block){job, i / blocks_per_head, first, rows,
                                     matrix_wrap(scratch, rows, n_keys, n_keys),
                                     matrix_wrap(scratch + size, rows, n_keys, n_keys),
                                     matrix_wrap(scratch + 2 * size, rows, n_keys, n_keys)});
    }
    free(scratch);
}

static struct tensor for_each_score(const struct tensor *operand, struct type scores)
{
    if (operand->type.rank < 4)
        return tensor_broadcast(operand, &scores);
    struct tensor unpadded = tensor_slice(operand, 3, 0, MIN(operand->type.dims[3], scores.dims[3]));
    scores.dims[0] = operand->type.dims[0];
    return tensor_broadcast(&unpadded, &scores);
}

bool evaluate_attention(const struct evaluation *evaluation)
{
    const struct node *node = evaluation->node;
    struct type scores = evaluation->operands[QUERY].type;
    scores.dims[3] = evaluation->operands[KEY].type.dims[2];
    struct attention job = {.node = node->op == OP_RESULT ? node->inputs[0] : node,
                            .wanted = node->op == OP_RESULT ? node->attributes.axis : 0,
                            .operands = evaluation->operands,
                            .result = evaluation->result,
                            .n_queries = scores.dims[2],
                            .n_keys = scores.dims[3]};
    if (attention_bias_index(job.node))
        job.bias = for_each_score(&evaluation->operands[attention_bias_index(job.node)], scores);
    if (attention_offset_index(job.node))
        job.offset = for_each_score(&evaluation->operands[attention_offset_index(job.node)], scores);
    bool sums_queries = job.node->op == OP_ATTENTION_BACKWARD && (job.wanted == KEY || job.wanted == VALUE);
    if (sums_queries)
        tensor_fill(job.result, 0);
    if (!job.n_queries || !scores.dims[1])
        return true;
    job.group = scores.dims[1] / evaluation->operands[KEY].type.dims[1];
    job.block_rows = MIN(divide_up(SCORES_PER_BLOCK, MAX(job.n_keys, 1)), job.n_queries);
    int64_t blocks_per_head = divide_up(job.n_queries, job.block_rows);
    job.blocks_per_task = sums_queries ? job.group * blocks_per_head : 1;
    parallel_for(scores.dims[0] * scores.dims[1] * blocks_per_head / job.blocks_per_task,
                 grain_for(16 * job.blocks_per_task * job.block_rows * job.n_keys), attend_tasks, &job);
    return !job.out_of_memory ||
           diag_error(evaluation->diag, "out of memory for attention scores %s", type_name(&scores).text);
}
