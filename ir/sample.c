#include "ir/sample.h"

#include "base/parallel.h"
#include "base/random.h"
#include "ir/tensor/convert.h"

#include <stdlib.h>

enum { RUN = 1024, RUNS_PER_PIECE = 128, LARGEST_POSITION = 4095, END_VALUES = 8 };
/* A prime above any count of values, so its multiples visit all of them, in a scattered order. */
static const uint64_t scatter_step = 2654435761;

/* The values that keep a node from causing an index error. */
struct bounds {
    bool known;
    int64_t least, most;
};

/* A demand that only negative values meet comes from a branch for negative indices, and is left out. */
static void demand(struct bounds *all, const struct node *node, int64_t least, int64_t most)
{
    struct bounds *bounds = &all[node->id];
    least = MAX(least, bounds->least);
    most = bounds->known ? MIN(most, bounds->most) : most;
    if (least <= most && node->type.dtype != DTYPE_BOOL)
        *bounds = (struct bounds){true, least, most};
}

/* Passes bounds on through `x + constant`, `constant + x` or `x - constant`. */
static void demand_shifted(struct bounds *all, const struct node *node)
{
    int side = node->op == OP_ADD && node->inputs[0]->op == OP_CONSTANT ? 0 : 1;
    const struct node *shift = node->inputs[side];
    while (node_class(shift) == CLASS_VIEW || shift->op == OP_CAST)
        shift = shift->inputs[0];
    if (shift->op != OP_CONSTANT)
        return;
    struct bounds own = all[node->id];
    int64_t least = 0, most = MAX_ELEMENTS;
    for (int64_t i = 0; i < type_count(&shift->type); i++) {
        int64_t amount = tensor_integer_at(&shift->attributes.constant.value, i);
        if (amount < -MAX_ELEMENTS || amount > MAX_ELEMENTS)
            return;
        amount = node->op == OP_SUB ? -amount : amount;
        least = MAX(least, own.least - amount);
        most = MIN(most, own.most - amount);
    }
    demand(all, node->inputs[1 - side], least, most);
}

/* How many of the node's leading operands inherit its bounds as an index. Comparisons, multiplications and
 * running sums pass none on, so a mask from which position ids are counted is still sampled as a mask. */
static int carrying_operands(const struct node *node)
{
    switch (node->op) {
    case OP_CONCAT:
    case OP_WHERE:
    case OP_MAXIMUM:
    case OP_MINIMUM: return node->n_inputs;
    case OP_COPY:
    case OP_CAST:
    case OP_PAD:
    case OP_GATHER:
    case OP_ABS:
    case OP_RELU:
    case OP_REM: return 1;
    default: return node_class(node) == CLASS_VIEW;
    }
}

static struct bounds index_bounds(const struct graph *graph, const struct node *input)
{
    struct bounds *all = allocate(graph->nodes.count, sizeof *all);
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        if (node->op == OP_GATHER)
            demand(all, node->inputs[1], 0, node->inputs[0]->type.dims[node->attributes.axis] - 1);
        if (!all[id].known)
            continue;
        if (node->op == OP_ADD || node->op == OP_SUB)
            demand_shifted(all, node);
        for (int i = 0; i < carrying_operands(node); i++)
            demand(all, node->inputs[i], all[id].least, all[id].most);
    }
    struct bounds bounds = all[input->id];
    free(all);
    return bounds;
}

/* Every whole number up to this one fits the type. */
static int64_t largest_index(enum dtype dtype)
{
    switch (dtype) {
    case DTYPE_I8: return INT8_MAX;
    case DTYPE_U8:
    case DTYPE_BF16: return UINT8_MAX;
    case DTYPE_F16: return 1 << 11;
    case DTYPE_I16: return INT16_MAX;
    case DTYPE_F32: return 1 << 24;
    default: return INT32_MAX;
    }
}

/* Whether the input, changed only by views and by arithmetic with constants, is a factor of a contraction or
 * an angle. A mask meets an activation or a comparison first. */
static bool is_read_as_number(const struct graph *graph, const struct node *input)
{
    enum { CONSTANT, NUMBER, OTHER };
    char *kinds = allocate(graph->nodes.count, 1);
    bool found = false;
    FOR_NODES (node, graph) {
        char kind = (char)(node == input                                              ? NUMBER
                           : node->op == OP_INPUT && node != graph_sizes_input(graph) ? OTHER
                                                                                      : CONSTANT);
        bool consumes = node->op == OP_SIN || node->op == OP_COS || node_class(node) == CLASS_CONTRACTION;
        for (int i = 0; i < node->n_inputs; i++) {
            kind = (char)MAX(kind, kinds[node->inputs[i]->id]);
            found |= consumes && i < 2 && kinds[node->inputs[i]->id] == NUMBER;
        }
        kinds[node->id] =
            (char)(kind == NUMBER && (consumes || node->type.dtype == DTYPE_BOOL) ? OTHER : kind);
    }
    free(kinds);
    return found;
}

static struct bounds input_bounds(const struct graph *graph, const struct node *input)
{
    enum dtype dtype = input->type.dtype;
    struct bounds bounds = index_bounds(graph, input);
    if (!bounds.known && dtype_is_integer(dtype) && is_read_as_number(graph, input))
        bounds = (struct bounds){true,
                                 dtype == DTYPE_I8    ? INT8_MIN
                                 : dtype == DTYPE_I16 ? INT16_MIN
                                                      : 0,
                                 dtype_size(dtype) > 2 ? LARGEST_POSITION : INT16_MAX};
    bounds.most = MAX(MIN(bounds.most, largest_index(dtype)), bounds.least);
    return bounds;
}

struct sampling {
    const struct tensor *sample;
    uint64_t key;
    struct bounds bounds;
    int64_t round; /* negative for independent draws */
};

/* The first row hides something whenever it can, since it may be the only one. */
static bool mask_value(const struct sampling *job, int64_t position)
{
    const struct type *type = &job->sample->type;
    int64_t length = type->rank ? type->dims[type->rank - 1] : 1, row = position / length,
            longest = length / 3;
    int64_t hidden = (int64_t)(random_bits(job->key, (uint64_t)row) % (uint64_t)(longest + 1));
    return position % length < length - (row || hidden ? hidden : longest);
}

/* Visits all the choices, those at the two ends first. A vocabulary keeps its special tokens there, and
 * language models have their largest activations at those tokens. */
static uint64_t visit(uint64_t ordinal, uint64_t choices)
{
    ordinal %= choices;
    if (ordinal < END_VALUES)
        return ordinal % 2 ? choices - 1 - ordinal / 2 : ordinal / 2;
    return END_VALUES / 2 + (ordinal - END_VALUES) * scatter_step % (choices - END_VALUES);
}

static double draw(const struct sampling *job, int64_t position)
{
    if (job->bounds.known) {
        uint64_t choices = (uint64_t)(job->bounds.most - job->bounds.least + 1);
        uint64_t ordinal = (uint64_t)(job->round * type_count(&job->sample->type) + position);
        uint64_t choice =
            job->round < 0 ? random_bits(job->key, (uint64_t)position) % choices : visit(ordinal, choices);
        return (double)(job->bounds.least + (int64_t)choice);
    }
    return dtype_is_float(job->sample->type.dtype) ? random_bell(job->key, (uint64_t)position)
                                                   : mask_value(job, position);
}

static void fill(void *context, int64_t begin, int64_t end)
{
    const struct sampling *job = context;
    double values[RUN];
    for (int64_t first = begin; first < end; first += RUN) {
        int64_t count = MIN(RUN, end - first);
        for (int64_t i = 0; i < count; i++)
            values[i] = draw(job, first + i);
        convert_elements(job->sample->type.dtype, tensor_address(job->sample, first), DTYPE_F64, values,
                         count);
    }
}

static bool sample_within(const struct type *type, const char *name, uint64_t seed, struct bounds bounds,
                          int64_t round, struct tensor *sample, struct diag *diag)
{
    if (!tensor_allocate(sample, type, diag))
        return false;
    struct sampling job = {sample, random_bits(seed, (uint64_t)MAX(round, 0)), bounds, round};
    for (const char *letter = name; letter && *letter; letter++)
        job.key = random_bits(job.key, (unsigned char)*letter);
    parallel_for(type_count(type), (int64_t)RUN * RUNS_PER_PIECE, fill, &job);
    return true;
}

bool sample_tensor(const struct type *type, const char *name, uint64_t seed, struct tensor *sample,
                   struct diag *diag)
{
    return sample_within(type, name, seed, (struct bounds){!dtype_is_float(type->dtype), 0, 1}, -1, sample,
                         diag);
}

bool sample_input(const struct graph *graph, const struct node *input, uint64_t seed, struct tensor *sample,
                  struct diag *diag)
{
    return sample_input_round(graph, input, seed, -1, sample, diag);
}

int64_t sample_rounds(const struct graph *graph, const struct node *input)
{
    if (input == graph_sizes_input(graph))
        return 1;
    struct bounds bounds = input_bounds(graph, input);
    return bounds.known ? divide_up(bounds.most - bounds.least + 1, MAX(type_count(&input->type), 1)) : 1;
}

bool sample_input_round(const struct graph *graph, const struct node *input, uint64_t seed, int64_t round,
                        struct tensor *sample, struct diag *diag)
{
    if (input != graph_sizes_input(graph))
        return sample_within(&input->type, input->name, seed, input_bounds(graph, input), round, sample,
                             diag);
    const struct bucket *bucket = &graph->bucket->bucket;
    int64_t sizes[MOST_RANGES];
    if (!tensor_allocate(sample, &input->type, diag))
        return false;
    bucket_largest_sizes(bucket, sizes);
    bucket_evaluate(bucket, sizes, bucket->n_formulas, sample->data);
    return true;
}
