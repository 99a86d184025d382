/* The gradients of elementwise operations, with PyTorch's choices at ties and kinks. A rule reads the result
 * in place of the operand where it can, since the next layer keeps that anyway. */
#include "passes/training/autodiff/backward.h"

#include <math.h>

static struct node *unary_gradient(struct graph *graph, struct node *y, struct node *dy)
{
    struct node *x = y->inputs[0];
    switch (y->op) {
    case OP_COPY: return dy;
    case OP_SPOIL: return build_where(graph, BY_SCALAR(EQUAL, dy, 0), dy, NUMBER(dy, NAN));
    case OP_CAST: return build_cast(graph, dy, x->type.dtype);
    case OP_NEG: return UNARY(NEG, dy);
    case OP_ABS: return MUL(dy, UNARY(SIGN, x));
    case OP_RELU: return build_where(graph, BY_SCALAR(LESS_EQUAL, y, 0), NUMBER(dy, 0), dy);
    case OP_SQRT: return BINARY(DIV, dy, BY_SCALAR(MUL, y, 2));
    case OP_RSQRT: return MUL(BY_SCALAR(MUL, dy, -0.5), MUL(MUL(y, y), y));
    case OP_EXP: return MUL(dy, y);
    case OP_EXPM1: return MUL(dy, BY_SCALAR(ADD, y, 1));
    case OP_LOG: return BINARY(DIV, dy, x);
    case OP_LOG1P: return BINARY(DIV, dy, BY_SCALAR(ADD, x, 1));
    case OP_SIN: return MUL(dy, UNARY(COS, x));
    case OP_COS: return MUL(dy, UNARY(NEG, UNARY(SIN, x)));
    case OP_ASIN: return MUL(dy, UNARY(RSQRT, SUB(NUMBER(x, 1), MUL(x, x))));
    case OP_ACOS: return MUL(dy, UNARY(NEG, UNARY(RSQRT, SUB(NUMBER(x, 1), MUL(x, x)))));
    case OP_SINH: return MUL(dy, UNARY(COSH, x));
    case OP_COSH: return MUL(dy, UNARY(SINH, x));
    case OP_ASINH: return MUL(dy, UNARY(RSQRT, BY_SCALAR(ADD, MUL(x, x), 1)));
    case OP_ACOSH: return MUL(dy, UNARY(RSQRT, BY_SCALAR(SUB, MUL(x, x), 1)));
    case OP_ATANH: return BINARY(DIV, dy, SUB(NUMBER(x, 1), MUL(x, x)));
    case OP_TANH: return MUL(dy, SUB(NUMBER(y, 1), MUL(y, y)));
    case OP_ERF: return MUL(dy, BY_SCALAR(MUL, UNARY(EXP, UNARY(NEG, MUL(x, x))), M_2_SQRTPI));
    case OP_ERFC: return MUL(dy, BY_SCALAR(MUL, UNARY(EXP, UNARY(NEG, MUL(x, x))), -M_2_SQRTPI));
    case OP_SIGMOID: return MUL(dy, MUL(y, SUB(NUMBER(y, 1), y)));
    case OP_GELU: return MUL(dy, UNARY(GELU_SLOPE, x));
    case OP_GELU_TANH: return MUL(dy, UNARY(GELU_TANH_SLOPE, x));
    default: return NULL;
    }
}

/* Equal operands share the gradient. */
static struct node *extreme_gradient(struct graph *graph, const struct node *y, int side, struct node *dy)
{
    struct node *own = y->inputs[side], *other = y->inputs[!side];
    struct node *loses = y->op == OP_MAXIMUM ? BINARY(LESS, own, other) : BINARY(LESS, other, own);
    struct node *share = build_where(graph, BINARY(EQUAL, own, other), BY_SCALAR(MUL, dy, 0.5), dy);
    return build_where(graph, loses, NUMBER(dy, 0), share);
}

/* The gradient is 0 where the formula would multiply 0 by an infinity. */
static struct node *power_gradient(struct graph *graph, struct node *y, int side, struct node *dy)
{
    struct node *base = y->inputs[0], *exponent = y->inputs[1];
    struct node *slope =
        side ? MUL(y, UNARY(LOG, base)) : MUL(exponent, BINARY(POW, base, BY_SCALAR(SUB, exponent, 1)));
    struct node *flat = BY_SCALAR(EQUAL, side ? base : exponent, 0);
    if (side)
        flat = BINARY(AND, flat, BINARY(LESS_EQUAL, NUMBER(exponent, 0), exponent));
    return build_where(graph, flat, NUMBER(dy, 0), MUL(dy, slope));
}

/* The origin has no gradient. */
static struct node *angle_gradient(struct graph *graph, const struct node *y, int side, struct node *dy)
{
    struct node *a = y->inputs[0], *b = y->inputs[1], *square = BINARY(ADD, MUL(a, a), MUL(b, b));
    struct node *slope = BINARY(DIV, side ? UNARY(NEG, a) : b, square);
    return build_where(graph, BY_SCALAR(EQUAL, square, 0), NUMBER(dy, 0), MUL(dy, slope));
}

static struct node *operand_gradient(struct backward *backward, struct node *y, int side, struct node *dy)
{
    struct graph *graph = backward->graph;
    if (y->n_inputs == 1)
        return unary_gradient(graph, y, dy);
    struct node *a = y->inputs[0], *b = y->inputs[1];
    switch (y->op) {
    case OP_STAND_IN: return side ? dy : BY_SCALAR(MUL, dy, 0);
    case OP_SIFT:
        return build_where(graph, BY_SCALAR(LESS, UNARY(ABS, dy), INFINITY), side ? NUMBER(dy, 0) : dy,
                           NUMBER(dy, side));
    case OP_ADD: return dy;
    case OP_SUB: return side ? UNARY(NEG, dy) : dy;
    case OP_MUL: return MUL(dy, forward_value(backward, y->inputs[!side]));
    case OP_DIV: return side ? UNARY(NEG, MUL(dy, BINARY(DIV, y, b))) : BINARY(DIV, dy, b);
    case OP_REM: return side ? MUL(dy, UNARY(ROUND, BINARY(DIV, SUB(y, a), b))) : dy;
    case OP_POW: return power_gradient(graph, y, side, dy);
    case OP_ATAN2: return angle_gradient(graph, y, side, dy);
    case OP_COPYSIGN: return side ? BY_SCALAR(MUL, dy, 0) : MUL(dy, MUL(UNARY(SIGN, a), UNARY(SIGN, y)));
    case OP_MAXIMUM:
    case OP_MINIMUM: return extreme_gradient(graph, y, side, dy);
    case OP_WHERE:
        return side == 1 ? build_where(graph, a, dy, NUMBER(dy, 0))
                         : build_where(graph, a, NUMBER(dy, 0), dy);
    default: return NULL;
    }
}

bool elementwise_backward(struct backward *backward, struct node *node, struct node *dy)
{
    if (node->op == OP_MUL && scaled_normalize_backward(backward, node, dy))
        return true;
    for (int side = 0; side < node->n_inputs; side++) {
        if (!wants_gradient(backward, node->inputs[side]))
            continue;
        struct node *gradient = operand_gradient(backward, node, side, dy);
        if (!gradient)
            return false;
        add_gradient(backward, node->inputs[side], gradient);
    }
    return true;
}
