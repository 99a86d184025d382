/* The matvec pass: gives a matmul of a few rows to a matrix-vector kernel, where the bytes of its weights
 * clearly bound its time: in a decoder's step, and wherever the weights are narrow. Requires the weights in
 * their final shape, so that entry points with many rows store the same bytes.
 *
 *     matmul(x, w, bias) with ReLU   ->   relu(add(matvec matmul(x, w), bias)), which fusion joins again
 */
#include "passes/fusion/matvec.h"
#include "passes/decoding/matvec.h"

#include "ir/gpu.h"
#include "passes/decoding/narrow_weight.h"
#include "passes/pass.h"
#include "passes/rewrite.h"

/* Beyond these, tensor-core kernels share x better between their columns. */
enum { MOST_ROWS = MOST_BLOCK_ROWS, MOST_NARROW_ROWS = 32 };

struct choice {
    uint32_t architecture;
    bool decodes;
};

/* A lane loads 16 bytes of one group. The kernel would take E4M3's NaN for a number. */
static const char *objection_to(const struct narrow_weight *weight, int64_t rows)
{
    enum dtype dtype = weight->values->type.dtype;
    if (rows > MOST_NARROW_ROWS)
        return "it has many rows";
    if (weight->group * dtype_bits(dtype) % 128)
        return "its groups are not multiples of 16 bytes";
    if (dtype == DTYPE_E4M3 &&
        (is_replaceable(weight->values) || tensor_range(&weight->values->attributes.constant.value).has_nan))
        return "its weights may hold a NaN";
    return NULL;
}

static bool is_candidate(const struct node *node)
{
    return node->op == OP_MATMUL && !is_matvec(node) && node->inputs[1]->type.rank == 2 &&
           node->type.dtype != DTYPE_F64 && dtype_bits(node->inputs[0]->type.dtype) >= 16;
}

static bool runs(const struct graph *graph, const struct pass_context *context)
{
    return graph->mode == GRAPH_INFERENCE && pass_enabled(context, "matvec") &&
           pass_enabled(context, "fuse") && pass_enabled(context, "fold");
}

bool will_stream_narrow_weight(const struct graph *graph, const struct node *node,
                               const struct pass_context *context)
{
    struct narrow_weight narrow;
    return is_candidate(node) && runs(graph, context) && find_narrow_weight(node->inputs[1], &narrow) &&
           !objection_to(&narrow, matmul_rows(node));
}

static struct node *spell_epilogue(struct graph *graph, const struct node *fused, struct node *result)
{
    const struct contraction_epilogue *epilogue = &fused->attributes.matmul.epilogue;
    for (int i = 2; i < fused->n_inputs; i++)
        result = build_binary(graph, OP_ADD, result, fused->inputs[i]);
    if (epilogue->activation)
        result =
            build_unary(graph, epilogue->activation == CONTRACTION_RELU ? OP_RELU : OP_GELU_TANH, result);
    if (result)
        result->type.dtype = fused->type.dtype;
    return result;
}

static struct node *as_matvec(struct graph *graph, const struct node *node, const struct choice *choice)
{
    union attributes attributes = {0};
    attributes.matmul.is_matvec = true;
    struct node *matvec = rebuild(graph, node, node->inputs, 2, &attributes, NULL);
    if (!matvec)
        return NULL;
    matvec->in_loop_kernel = true;
    if (matvec->math == PRECISION_TF32 || !gpu_has(choice->architecture, GPU_ASYNC_COPY))
        matvec->math = PRECISION_FP32;
    node_explain(graph, matvec,
                 "matrix-vector kernel: with so few rows, reading the weights takes all the time");
    return spell_epilogue(graph, node, matvec);
}

static struct node *choose_matvec(struct graph *graph, struct node *node, void *context)
{
    const struct choice *choice = context;
    if (!is_candidate(node))
        return NULL;
    struct node *weights = node->inputs[1];
    struct narrow_weight narrow;
    if (!find_narrow_weight(weights, &narrow)) {
        bool pays = choice->decodes && !node->in_loop_kernel && matmul_rows(node) <= MOST_ROWS &&
                    weights->op == OP_CONSTANT && weights->type.dims[0] % 8 == 0;
        return pays ? as_matvec(graph, node, choice) : NULL;
    }
    if (!(weights = build_narrow_weight(graph, &narrow, weights->type.dtype)))
        return NULL;
    node->inputs[1] = weights;
    const char *objection = objection_to(&narrow, matmul_rows(node));
    if (objection)
        node_explain(graph, node, "its weights are widened by a launch of their own, since %s", objection);
    return objection ? NULL : as_matvec(graph, node, choice);
}

bool choose_matvecs(struct graph *graph, const struct pass_context *context)
{
    if (!runs(graph, context))
        return false;
    struct choice choice = {context->architecture};
    FOR_NODES (node, graph)
        choice.decodes |= is_cache_attention(node);
    return graph_rewrite(graph, choose_matvec, &choice);
}
