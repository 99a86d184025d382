/* A description becomes one node over strided views of the operands, for the reference evaluator. So inputs
 * and results round as they do on a GPU, while the accumulation between them is more exact. */
#include "compiler/execute/host/contraction.h"

#include "ir/build.h"
#include "ir/reference/evaluate.h"
#include "ir/tensor/convert.h"
#include "runtime/plan/contraction_views.h"
#include "runtime/plan/query.h"
#include "runtime/plan/step_kind.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

struct problem {
    struct contraction_math math;
    enum op op;
    union attributes attributes;
    struct tensor operands[CONTRACTION_MAX_VIEWS]; /* the inputs, then the results */
    int n_operands;
    int n_further_results;
    int n_factors;               /* the first inputs, which go through the tensor cores */
    struct fused_operands fused; /* zero for attention */
};

static void put_operand(struct problem *problem, int index, int rank, const int64_t *dims,
                        const int64_t *strides)
{
    struct tensor *operand = &problem->operands[index];
    problem->n_operands++;
    operand->type = (struct type){(enum dtype)problem->math.dtype, rank};
    memcpy(operand->type.dims, dims, (size_t)rank * sizeof *dims);
    memcpy(operand->strides, strides, (size_t)rank * sizeof *strides);
}

static void add_operand(struct problem *problem, int rank, const int64_t *dims, const int64_t *strides)
{
    put_operand(problem, problem->n_operands, rank, dims, strides);
}

static void add_tensor(struct problem *problem, const struct contraction_tensor *tensor)
{
    add_operand(problem, 4, tensor->dims, tensor->strides);
}

/* Adds what follows the two factors. */
static void add_fused(struct problem *problem, struct fused_operands at, int rank, const int64_t *dims,
                      const int64_t *strides, int channel_axis)
{
    if (at.bias)
        put_operand(problem, at.bias, 1, &dims[channel_axis], (int64_t[]){1});
    if (at.residual)
        put_operand(problem, at.residual, rank, dims, strides);
    if (at.scale) {
        struct type vector = {DTYPE_F32, 1, {problem->operands[0].type.dims[1]}};
        problem->operands[at.scale] = problem->operands[at.shift] = tensor_wrap(&vector, NULL);
        problem->n_operands += 2;
    }
    if (at.rescale) {
        problem->operands[at.rescale] = tensor_wrap(&(struct type){DTYPE_F32}, NULL);
        problem->n_operands++;
    }
    put_operand(problem, at.n_inputs, rank, dims, strides);
    problem->fused = at;
}

static void describe_conv(struct problem *problem, const struct conv_description *conv)
{
    bool data = conv->direction == CONV_DATA, filter = conv->direction == CONV_FILTER;
    problem->math = conv->math;
    problem->op = data ? OP_CONV_DATA : filter ? OP_CONV_FILTER : OP_CONV;
    problem->n_factors = 2;
    add_tensor(problem, data ? &conv->y : &conv->x);
    add_tensor(problem, filter ? &conv->y : &conv->w);
    const struct contraction_tensor *result = data ? &conv->x : filter ? &conv->w : &conv->y;
    struct conv_attributes *attributes = &problem->attributes.conv;
    attributes->epilogue = conv->epilogue;
    attributes->has_rescale = conv->factors.has_rescale;
    add_fused(problem,
              with_rescale(fused_operands(&conv->epilogue, conv->has_prologue), attributes->has_rescale), 4,
              result->dims, result->strides, 1);
    attributes->groups = conv->groups;
    for (int i = 0; i < 2; i++) {
        attributes->stride[i] = conv->stride[i];
        attributes->dilation[i] = conv->dilation[i];
        attributes->before[i] = conv->before[i];
        attributes->after[i] = conv->after[i];
    }
}

static void describe_matmul(struct problem *problem, const struct matmul_description *matmul)
{
    problem->math = matmul->math;
    problem->op = OP_MATMUL;
    problem->n_factors = 2;
    int64_t a[] = {matmul->batch, matmul->m, matmul->k}, b[] = {matmul->batch, matmul->k, matmul->n};
    int64_t d[] = {matmul->batch, matmul->m, matmul->n};
    int shared = !matmul->b_strides[0]; /* then b needs no batch axis, and is converted once */
    add_operand(problem, 3, a, matmul->a_strides);
    add_operand(problem, 3 - shared, b + shared, matmul->b_strides + shared);
    problem->attributes.matmul.epilogue = matmul->epilogue;
    problem->attributes.matmul.has_rescale = matmul->factors.has_rescale;
    add_fused(problem, with_rescale(fused_operands(&matmul->epilogue, false), matmul->factors.has_rescale), 3,
              d, matmul->d_strides, 2);
    for (int i = 2; matmul->f32_result && i < problem->n_operands; i++)
        problem->operands[i].type.dtype = DTYPE_F32;
}

static void describe_attention(struct problem *problem, const struct plan_step *step)
{
    struct contraction_views views = contraction_views(step);
    problem->math = views.math;
    problem->op = step->kind == STEP_ATTENTION ? OP_ATTENTION : OP_ATTENTION_BACKWARD;
    problem->n_factors = 3;
    problem->n_further_results = views.count - views.n_inputs - 1;
    problem->attributes.attention.scale = step->attention.scale;
    problem->attributes.attention.causal = step->attention.causal;
    problem->attributes.attention.has_keep = step->attention.has_keep;
    problem->attributes.attention.has_offset = step->attention.has_offset;
    problem->attributes.attention.has_bias_gradient = step->attention.has_bias_gradient;
    for (int i = 0; i < views.count; i++) {
        add_tensor(problem, &views.items[i]);
        problem->operands[i].type.dtype = (enum dtype)views.dtypes[i];
    }
}

static int count_inputs(const struct problem *problem)
{
    return problem->n_operands - problem->n_further_results - 1;
}

/* Refuses what a library would trap or get wrong. */
static bool bind_operands(struct problem *problem, const struct plan_step *step, void *const *addresses,
                          struct diag *diag)
{
    if (step->n_operands != (uint32_t)step_count_operands(step))
        return diag_error(diag, "%s: the step has %u operands and its description %d", plan_step_label(step),
                          step->n_operands, step_count_operands(step));
    int64_t alignment = MAX(problem->math.alignment, (int64_t)dtype_size((enum dtype)problem->math.dtype));
    for (int i = 0; i < problem->n_operands; i++) {
        if (step->operands[i].offset % (uint64_t)alignment)
            return diag_error(diag, "%s: operand %d is not aligned to %" PRId64 " bytes",
                              plan_step_label(step), i, alignment);
        for (int result = MAX(count_inputs(problem), i + 1); result < problem->n_operands; result++)
            if (addresses[i] == addresses[result])
                return diag_error(diag, "%s: the result overwrites operand %d", plan_step_label(step), i);
        problem->operands[i].data = addresses[i];
    }
    return true;
}

/* Replaces the view by a row-major copy in the arena. */
static bool convert(struct tensor *operand, enum dtype dtype, struct arena *arena, struct diag *diag)
{
    struct tensor copy;
    struct type type = operand->type;
    type.dtype = dtype;
    if (!tensor_allocate(&copy, &type, diag))
        return false;
    arena_adopt(arena, copy.data, free);
    tensor_copy(&copy, operand);
    *operand = copy;
    return true;
}

static bool narrow_to_tf32(struct tensor *operand, struct arena *arena, struct diag *diag)
{
    if (!convert(operand, DTYPE_F32, arena, diag))
        return false;
    round_to_tf32(operand->data, type_count(&operand->type));
    return true;
}

/* Replaces x, and drops the scale and the shift. */
static bool apply_prologue(struct problem *problem, struct arena *arena, struct diag *diag)
{
    struct tensor *x = &problem->operands[0], *vectors = &problem->operands[problem->fused.scale];
    if (!convert(x, DTYPE_F32, arena, diag))
        return false;
    const float *scale = vectors[0].data, *shift = vectors[1].data;
    float *values = x->data;
    for (int64_t i = 0, count = type_count(&x->type); i < count; i++) {
        int64_t channel = i / (x->type.dims[2] * x->type.dims[3]) % x->type.dims[1];
        float value = fmaf(values[i], scale[channel], shift[channel]);
        values[i] = value < 0 ? 0 : value;
    }
    vectors[0] = vectors[2];
    problem->n_operands -= 2;
    return convert(x, (enum dtype)problem->math.dtype, arena, diag);
}

static bool solve(struct problem *problem, struct graph *graph, const char *label, struct diag *diag)
{
    int n_inputs = count_inputs(problem);
    const struct tensor *destination = &problem->operands[n_inputs];
    struct node *inputs[CONTRACTION_MAX_VIEWS];
    for (int i = 0; i < n_inputs; i++)
        inputs[i] =
            build_input(graph, arena_format(&graph->arena, "operand%d", i), &problem->operands[i].type);
    bool shape_is_given = problem->op == OP_CONV_DATA || problem->op == OP_CONV_FILTER;
    struct node *node = graph_add(graph, problem->op, inputs, n_inputs, &problem->attributes,
                                  shape_is_given ? &destination->type : NULL);
    if (!node)
        return diag_error(diag, "%s: %s", label, graph->error);
    if (!type_same_shape(&node->type, &destination->type))
        return diag_error(diag, "%s: the result is %s, but is described as %s", label,
                          type_name(&node->type).text, type_name(&destination->type).text);
    if (problem->math.dtype == DTYPE_F32 && problem->math.allow_tf32)
        for (int i = 0; i < problem->n_factors; i++)
            if (!narrow_to_tf32(&problem->operands[i], &graph->arena, diag))
                return false;
    for (int i = 0; i <= problem->n_further_results; i++) {
        struct tensor result;
        if (!evaluate_node(i ? build_result(graph, node, i) : node, problem->operands, &result, diag))
            return false;
        tensor_copy(&destination[i], &result);
        free(result.data);
    }
    return true;
}

static int64_t live_value(const struct live_count *live, const int32_t *sizes)
{
    return live->capacity - sizes[live->word - 1];
}

static void keep_live_entries(struct attention_description *attention, const int32_t *sizes)
{
    struct contraction_tensor *tensors[] = {&attention->q, &attention->k,    &attention->v,
                                            &attention->o, &attention->bias, &attention->offset};
    int64_t count = live_value(&attention->live, sizes), all = attention->q.dims[0];
    int64_t length = attention->length.word ? live_value(&attention->length, sizes) : 0;
    int64_t entries = length ? count / length : all / attention->live.capacity * count;
    if (attention->bias.dims[0] > 1 && attention->bias.dims[0] < all) /* it repeats */
        entries = round_up(entries, attention->bias.dims[0]);
    for (size_t i = 0; i < COUNT_OF(tensors); i++) {
        tensors[i]->dims[0] = MIN(tensors[i]->dims[0], entries);
        tensors[i]->dims[2] = length ? MIN(tensors[i]->dims[2], length) : tensors[i]->dims[2];
        if (length && i < 4)
            tensors[i]->strides[0] = length * tensors[i]->strides[2];
    }
    if (length)
        attention->bias.dims[3] = MIN(attention->bias.dims[3], length);
}

/* The step with just its live rows, so that the others stay as they were. False for sizes that none has. */
static bool keep_live_rows(struct plan_step *step, const int32_t *sizes)
{
    struct live_count live = step_live(step);
    int64_t count = live_value(&live, sizes);
    const struct live_count *length = step->kind == STEP_ATTENTION ? &step->attention.length : &live;
    if (count < 1 || count > live.capacity ||
        (length->word && (live_value(length, sizes) < 1 || live_value(length, sizes) > length->capacity)))
        return false;
    if (step->kind == STEP_MATMUL)
        step->matmul.m = step->matmul.m / live.capacity * count;
    else if (step->kind == STEP_CONV)
        step->conv.x.dims[0] = step->conv.y.dims[0] = step->conv.y.dims[0] / live.capacity * count;
    else
        keep_live_entries(&step->attention, sizes);
    return true;
}

bool host_run_contraction(const struct plan_step *step, void *const *operands, struct diag *diag)
{
    struct plan_step live = *step;
    if (step_live(step).word && !keep_live_rows(&live, operands[contraction_views(step).count]))
        return diag_error(diag, "%s: the sizes are outside the program's", plan_step_label(step));
    step = &live;
    struct problem problem = {0};
    if (step->kind == STEP_CONV)
        describe_conv(&problem, &step->conv);
    else if (step->kind == STEP_MATMUL)
        describe_matmul(&problem, &step->matmul);
    else
        describe_attention(&problem, step);
    for (int i = 0; i < 2 && step_has_8_bits(step); i++)
        problem.operands[i].type.dtype = (enum dtype)step_factors(step).dtypes[i];
    if (!bind_operands(&problem, step, operands, diag))
        return false;
    struct graph *graph = graph_create();
    bool solved = (!problem.fused.scale || apply_prologue(&problem, &graph->arena, diag)) &&
                  solve(&problem, graph, plan_step_label(step), diag);
    graph_destroy(graph);
    return solved;
}
