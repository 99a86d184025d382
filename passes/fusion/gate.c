/* Part of the prologue pass: moves a factor for each image and channel from the input of a 1x1 convolution
 * into its weights, where those are much smaller. The input is then not read and written once more. Requires
 * precisions and epilogues. Squeeze-and-excitation is the usual case:
 *
 *     conv(x [N, C, H, W] * gate [N, C, 1, 1], w)   ->   matmul(x [N, H W, C], w * gate as [N, C, K])
 */
#include "passes/fusion/gate.h"

#include "passes/pass.h"
#include "passes/rewrite.h"

/* Below this, the launch that multiplies takes as long for the weights as for the input. */
enum { FEWEST_SAVED_ELEMENTS = 1 << 19 };

static bool is_one_by_one(const struct node *conv)
{
    const struct conv_attributes *shape = &conv->attributes.conv;
    const struct type *w = &conv->inputs[1]->type;
    for (int axis = 0; axis < 2; axis++)
        if (shape->stride[axis] != 1 || shape->before[axis] || shape->after[axis] || w->dims[2 + axis] != 1)
            return false;
    return w->rank == 4 && shape->groups == 1 && !shape->has_prologue;
}

static int64_t count_pixels(const struct type *type)
{
    return type->dims[2] * type->dims[3];
}

/* The side of the product that the gate is on, or -1. */
static int find_gate(const struct node *product)
{
    for (int side = 0; product->op == OP_MUL && product->n_users == 1 && side < 2; side++) {
        const struct node *gate = product->inputs[side], *x = product->inputs[!side];
        if (gate->type.rank == 4 && gate->type.dims[0] == product->type.dims[0] &&
            count_pixels(&gate->type) == 1 && type_same_shape(&x->type, &product->type) &&
            x->type.dtype == product->type.dtype && is_in_memory_anyway(x))
            return side;
    }
    return -1;
}

static struct node *as_rows(struct graph *graph, struct node *x)
{
    const int64_t *dims = x->type.dims;
    return build_reshape(graph, build_transpose(graph, x, (int64_t[]){0, 2, 3, 1}), 3,
                         (int64_t[]){dims[0], dims[2] * dims[3], dims[1]});
}

static struct node *gated_weights(struct graph *graph, struct node *w, struct node *gate)
{
    struct node *matrix = build_reshape(graph, w, 3, (int64_t[]){1, w->type.dims[0], w->type.dims[1]});
    struct node *product = build_binary(graph, OP_MUL, matrix, as_rows(graph, gate));
    if (product)
        product->type.dtype = w->type.dtype;
    return build_transpose(graph, product, (int64_t[]){0, 2, 1});
}

struct node *move_gate(struct graph *graph, struct node *conv, const struct pass_context *context)
{
    if (conv->op != OP_CONV || conv->in_loop_kernel || !dtype_is_half(conv->type.dtype) ||
        !is_one_by_one(conv))
        return NULL;
    struct node *product = conv->inputs[0];
    const int64_t *y = conv->type.dims, pixels = count_pixels(&conv->type);
    int side = find_gate(product);
    if (side < 0 || 2 * y[1] > pixels ||
        y[0] * product->type.dims[1] * (pixels - y[1]) < FEWEST_SAVED_ELEMENTS)
        return NULL;
    union attributes attributes = {.matmul.epilogue = conv->attributes.conv.epilogue};
    struct fused_operands at = fused_operands(&attributes.matmul.epilogue, false);
    struct node *operands[MOST_FUSED_INPUTS] = {as_rows(graph, product->inputs[!side]),
                                                gated_weights(graph, conv->inputs[1], product->inputs[side])};
    if (at.bias)
        operands[at.bias] = conv->inputs[at.bias];
    if (at.residual)
        operands[at.residual] = as_rows(graph, conv->inputs[at.residual]);
    struct node model = *conv;
    model.op = OP_MATMUL;
    struct node *matmul = rebuild(graph, &model, operands, at.n_inputs, &attributes, NULL);
    if (!library_accepts(matmul, context))
        return NULL;
    node_explain(graph, matmul, "each image has its own weights, which hold the factors of its input");
    return build_transpose(graph, build_reshape(graph, matmul, 4, (int64_t[]){y[0], y[2], y[3], y[1]}),
                           (int64_t[]){0, 3, 1, 2});
}
