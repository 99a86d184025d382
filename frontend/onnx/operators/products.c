/* Matrix products. */
#include "frontend/einsum.h"
#include "frontend/onnx/operators/compose.h"

static struct node *matmul(struct call *call)
{
    return compose_matmul(call->graph, call->x, call_input(call, 1));
}

static struct node *scaled(struct graph *graph, struct node *x, double factor)
{
    if (!x || factor == 1)
        return x;
    return build_with_scalar(graph, OP_MUL,
                             dtype_is_float(x->type.dtype) ? x : build_cast(graph, x, DTYPE_F64), factor);
}

static struct node *gemm(struct call *call)
{
    struct graph *graph = call->graph;
    struct node *a = call->x, *b = call_input(call, 1), *addend = call_input(call, 2);
    bool any_rank = call->opset >= 29;
    if (!check_rank(call, 0, any_rank ? 1 : 2, any_rank ? MAX_RANK : 2) || !check_rank(call, 1, 2, 2))
        return NULL;
    if (call_integer(call, "transA", 0) && a->type.rank > 1)
        a = build_swap_axes(graph, a, -1, -2);
    if (call_integer(call, "transB", 0))
        b = build_swap_axes(graph, b, 0, 1);
    double beta = call_real(call, "beta", 1);
    struct node *product = scaled(graph, compose_matmul(graph, a, b), call_real(call, "alpha", 1));
    if (product && addend && beta != 0 &&
        build_broadcast(graph, addend, product->type.rank, product->type.dims))
        product = build_binary(graph, OP_ADD, product, scaled(graph, addend, beta));
    return build_cast(graph, product, call->x->type.dtype);
}

static struct node *einsum(struct call *call)
{
    const Onnx__Attribute *equation = call_required(call, "equation", FORM_TEXT);
    struct node **operands = (struct node **)call_scratch(call, call->n_inputs, sizeof(struct node *));
    for (int i = 0; i < call->n_inputs; i++)
        operands[i] = call_input(call, i);
    return equation ? compose_einsum(call->graph, equation->text, operands, call->n_inputs) : NULL;
}

const struct onnx_operator onnx_products[] = {
    {"Einsum", 12, 1, MANY, einsum},
    {"Gemm", 7, 2, 3, gemm, .weights = INPUT(1) | INPUT(2)},
    {"MatMul", 1, 2, 2, matmul, .weights = INPUT(1)},
    {0},
};
