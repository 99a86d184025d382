/* The reference arithmetic of the elementwise operations, written apart from the kernels' expressions so that
 * each checks the other. */
#include "ir/reference/evaluation.h"
#include "ir/tensor/convert.h"
#include "ir/tensor/tile.h"

#include <math.h>
#include <string.h>

#define EACH(expression)                                                                                     \
    for (int64_t i = 0; i < count; i++)                                                                      \
        y[i] = (expression);                                                                                 \
    return true

static inline double relu(double x)
{
    return x < 0 ? 0 : x;
}

static inline double gelu_tanh(double x)
{
    return 0.5 * x * (1 + tanh(M_2_SQRTPI * M_SQRT1_2 * (x + 0.044715 * x * x * x)));
}

static inline double gelu_slope(double x)
{
    return 0.5 * erfc(-M_SQRT1_2 * x) + 0.5 * M_2_SQRTPI * M_SQRT1_2 * x * exp(-0.5 * x * x);
}

static inline double gelu_tanh_slope(double x)
{
    double factor = M_2_SQRTPI * M_SQRT1_2, t = tanh(factor * (x + 0.044715 * x * x * x));
    return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * factor * (1 + 3 * 0.044715 * x * x);
}

/* Each of these returns whether it knows the operation. */
WIDE_VECTORS static bool float_arithmetic(enum op op, double *restrict y, const double *a, const double *b,
                                          int64_t count)
{
    switch (op) {
    case OP_NEG: EACH (-a[i]) ;
    case OP_ABS: EACH (fabs(a[i])) ;
    case OP_SIGN: EACH (a[i] > 0 ? 1 : a[i] < 0 ? -1 : a[i]) ;
    case OP_RELU: EACH (relu(a[i])) ;
    case OP_FLOOR: EACH (floor(a[i])) ;
    case OP_CEIL: EACH (ceil(a[i])) ;
    case OP_ROUND: EACH (rint(a[i])) ;
    case OP_SQRT: EACH (sqrt(a[i])) ;
    case OP_RSQRT: EACH (1 / sqrt(a[i])) ;
    case OP_ADD: EACH (a[i] + b[i]) ;
    case OP_SUB: EACH (a[i] - b[i]) ;
    case OP_MUL: EACH (a[i] * b[i]) ;
    case OP_DIV: EACH (a[i] / b[i]) ;
    case OP_MAXIMUM: EACH (float_maximum(a[i], b[i])) ;
    case OP_MINIMUM: EACH (float_minimum(a[i], b[i])) ;
    default: return false;
    }
}

static bool float_function(enum op op, double *restrict y, const double *a, const double *b, int64_t count)
{
    switch (op) {
    case OP_EXP: EACH (exp(a[i])) ;
    case OP_EXPM1: EACH (expm1(a[i])) ;
    case OP_LOG: EACH (log(a[i])) ;
    case OP_LOG1P: EACH (log1p(a[i])) ;
    case OP_SIN: EACH (sin(a[i])) ;
    case OP_COS: EACH (cos(a[i])) ;
    case OP_ASIN: EACH (asin(a[i])) ;
    case OP_ACOS: EACH (acos(a[i])) ;
    case OP_SINH: EACH (sinh(a[i])) ;
    case OP_COSH: EACH (cosh(a[i])) ;
    case OP_ASINH: EACH (asinh(a[i])) ;
    case OP_ACOSH: EACH (acosh(a[i])) ;
    case OP_ATANH: EACH (atanh(a[i])) ;
    case OP_TANH: EACH (tanh(a[i])) ;
    case OP_ERF: EACH (erf(a[i])) ;
    case OP_ERFC: EACH (erfc(a[i])) ;
    case OP_SIGMOID: EACH (1 / (1 + exp(-a[i]))) ;
    case OP_GELU: EACH (0.5 * a[i] * erfc(-M_SQRT1_2 * a[i])) ;
    case OP_GELU_TANH: EACH (gelu_tanh(a[i])) ;
    case OP_GELU_SLOPE: EACH (gelu_slope(a[i])) ;
    case OP_GELU_TANH_SLOPE: EACH (gelu_tanh_slope(a[i])) ;
    case OP_REM: EACH (fmod(a[i], b[i])) ;
    case OP_POW: EACH (pow(a[i], b[i])) ;
    case OP_ATAN2: EACH (atan2(a[i], b[i])) ;
    case OP_COPYSIGN: EACH (copysign(a[i], b[i])) ;
    default: return false;
    }
}

static bool float_comparison(enum op op, int64_t *restrict y, const double *a, const double *b, int64_t count)
{
    switch (op) {
    case OP_IS_NAN: EACH (a[i] != a[i]) ;
    case OP_EQUAL: EACH (a[i] == b[i]) ;
    case OP_NOT_EQUAL: EACH (a[i] != b[i]) ;
    case OP_LESS: EACH (a[i] < b[i]) ;
    case OP_LESS_EQUAL: EACH (a[i] <= b[i]) ;
    default: return false;
    }
}

static inline int64_t negated(int64_t x)
{
    return wrapping_multiply(x, -1);
}

static bool integer_arithmetic(enum op op, int64_t *restrict y, const int64_t *a, const int64_t *b,
                               int64_t count)
{
    switch (op) {
    case OP_NEG: EACH (negated(a[i])) ;
    case OP_ABS: EACH (a[i] < 0 ? negated(a[i]) : a[i]) ;
    case OP_SIGN: EACH ((a[i] > 0) - (a[i] < 0)) ;
    case OP_RELU: EACH (MAX(a[i], 0)) ;
    case OP_ADD: EACH (wrapping_add(a[i], b[i])) ;
    case OP_SUB: EACH (wrapping_add(a[i], negated(b[i]))) ;
    case OP_MUL: EACH (wrapping_multiply(a[i], b[i])) ;
    case OP_DIV: EACH (b[i] == 0 ? 0 : b[i] == -1 ? negated(a[i]) : a[i] / b[i]) ;
    case OP_REM: EACH (b[i] == 0 || b[i] == -1 ? 0 : a[i] % b[i]) ;
    case OP_MAXIMUM: EACH (MAX(a[i], b[i])) ;
    case OP_MINIMUM: EACH (MIN(a[i], b[i])) ;
    default: return false;
    }
}

static bool integer_logic(enum op op, int64_t *restrict y, const int64_t *a, const int64_t *b, int64_t count)
{
    switch (op) {
    case OP_NOT: EACH (!a[i]) ;
    case OP_CHECK: EACH (a[i]) ;
    case OP_EQUAL: EACH (a[i] == b[i]) ;
    case OP_NOT_EQUAL: EACH (a[i] != b[i]) ;
    case OP_LESS: EACH (a[i] < b[i]) ;
    case OP_LESS_EQUAL: EACH (a[i] <= b[i]) ;
    case OP_AND: EACH (a[i] & b[i]) ;
    case OP_OR: EACH (a[i] | b[i]) ;
    case OP_XOR: EACH (a[i] ^ b[i]) ;
    default: return false;
    }
}

static bool apply(enum op op, bool on_floats, void *y, const void *a, const void *b, int64_t count)
{
    if (on_floats)
        return float_arithmetic(op, y, a, b, count) || float_function(op, y, a, b, count) ||
               float_comparison(op, y, a, b, count);
    return integer_arithmetic(op, y, a, b, count) || integer_logic(op, y, a, b, count);
}

/* In each visitor the result is the first tile. */
static void compute_tile(void *context, const struct tile *tiles, int piece)
{
    (void)piece;
    const struct node *node = context;
    enum dtype dtype = wide_dtype(tiles[1].dtype);
    union tile_buffer buffers[3];
    const void *a = tile_read(&tiles[1], dtype, &buffers[1]);
    const void *b = node->n_inputs > 1 ? tile_read(&tiles[2], dtype, &buffers[2]) : a;
    bool direct = tile_is_packed(tiles);
    apply(node->op, dtype == DTYPE_F64, direct ? tiles->data : buffers, a, b, tile_count(tiles));
    if (!direct)
        tile_write(tiles, tiles->dtype, buffers);
}

static void cast_tile(void *context, const struct tile *tiles, int piece)
{
    (void)piece;
    const struct node *node = context;
    union tile_buffer buffer;
    tile_write(tiles, node->type.dtype, tile_read(&tiles[1], node->type.dtype, &buffer));
}

static void select_tile(void *context, const struct tile *tiles, int piece)
{
    (void)context, (void)piece;
    union tile_buffer buffers[4];
    const int64_t *condition = tile_read(&tiles[1], DTYPE_I64, &buffers[1]);
    const void *yes = tile_read(&tiles[2], tiles->dtype, &buffers[2]);
    const void *no = tile_read(&tiles[3], tiles->dtype, &buffers[3]);
    for (int64_t i = 0; i < tile_count(tiles); i++)
        memcpy(&buffers->integers[i], (const char *)(condition[i] ? yes : no) + 8 * i, 8);
    tile_write(tiles, tiles->dtype, buffers);
}

static double quantized(double x, double scale, double zero, const struct dtype_info *type)
{
    float quotient = (float)x / (float)scale;
    if (type->class == DTYPE_CLASS_FLOAT)
        return zero == 0 ? quotient : quotient + (float)zero;
    return fmin(fmax(rintf(quotient) + zero, type->lowest), type->highest);
}

static void quantization_tile(void *context, const struct tile *tiles, int piece)
{
    (void)piece;
    const struct node *node = context;
    union tile_buffer buffers[4];
    const double *x = tile_read(&tiles[1], DTYPE_F64, &buffers[1]);
    const double *scale = tile_read(&tiles[2], DTYPE_F64, &buffers[2]);
    const double *zero = tile_read(&tiles[3], DTYPE_F64, &buffers[3]);
    for (int64_t i = 0, count = tile_count(tiles); i < count; i++)
        buffers->floats[i] = node->op == OP_QUANTIZE
                                 ? quantized(x[i], scale[i], zero[i], &dtype_table[node->type.dtype])
                                 : (x[i] - zero[i]) * scale[i];
    enum dtype rounded = node->op == OP_QUANTIZE ? node->type.dtype : DTYPE_F64;
    convert_elements(rounded, &buffers[1], DTYPE_F64, buffers, tile_count(tiles));
    tile_write(tiles, rounded, &buffers[1]);
}

bool evaluate_elementwise(const struct evaluation *evaluation)
{
    const struct node *node = evaluation->node;
    struct tensor tensors[TILE_MAX_TENSORS] = {*evaluation->result};
    for (int i = 0; i < node->n_inputs; i++)
        tensors[1 + i] = tensor_broadcast(&evaluation->operands[i], &node->type);
    if (node->op == OP_COPY || op_only_steers_gradients(node->op)) {
        tensor_copy(&tensors[0], &tensors[1]);
        return true;
    }
    tile_visitor *visit = node->op == OP_CAST                                    ? cast_tile
                          : node->op == OP_WHERE                                 ? select_tile
                          : node->op == OP_QUANTIZE || node->op == OP_DEQUANTIZE ? quantization_tile
                                                                                 : compute_tile;
    if (visit == compute_tile && !apply(node->op, dtype_is_float(tensors[1].type.dtype), NULL, NULL, NULL, 0))
        return diag_error(evaluation->diag, "internal error: the reference has no %s of %s",
                          op_table[node->op].name, dtype_name(tensors[1].type.dtype));
    tiles_visit(tensors, 1 + node->n_inputs, visit, (void *)node);
    return true;
}

/* The tiles are the accumulator, then the bias and the residual where there are any. */
static void epilogue_tile(void *context, const struct tile *tiles, int piece)
{
    (void)piece;
    const struct contraction_epilogue *epilogue = context;
    int64_t count = tile_count(tiles), n_terms = epilogue->has_bias + epilogue->has_residual;
    union tile_buffer sums[2], term;
    const double *values = tile_read(tiles, DTYPE_F64, &sums[0]);
    for (int64_t i = 1; i <= n_terms; i++) {
        float_arithmetic(OP_ADD, sums[i % 2].floats, values, tile_read(&tiles[i], DTYPE_F64, &term), count);
        values = sums[i % 2].floats;
    }
    if (epilogue->activation) {
        apply(epilogue->activation == CONTRACTION_RELU ? OP_RELU : OP_GELU_TANH, true, term.floats, values,
              values, count);
        values = term.floats;
    }
    tile_write(tiles, DTYPE_F64, values);
}

void evaluation_finish(const struct evaluation *evaluation, int channel_axis)
{
    struct contraction_epilogue *epilogue = node_epilogue(evaluation->node);
    if (!epilogue)
        return;
    struct fused_operands at = node_operands(evaluation->node);
    double *sums = evaluation->result->data,
           scale = at.rescale ? tensor_float_at(&evaluation->operands[at.rescale], 0) : 1;
    for (int64_t i = 0, count = at.rescale ? type_count(&evaluation->result->type) : 0; i < count; i++)
        sums[i] *= scale;
    if (!(epilogue->has_bias || epilogue->has_residual || epilogue->activation))
        return;
    struct tensor tensors[3] = {*evaluation->result};
    int count = 1;
    if (epilogue->has_bias) {
        struct tensor bias = {.type = evaluation->result->type, .data = evaluation->operands[at.bias].data};
        bias.type.dtype = evaluation->operands[at.bias].type.dtype;
        bias.strides[channel_axis] = evaluation->operands[at.bias].strides[0];
        tensors[count++] = bias;
    }
    if (epilogue->has_residual)
        tensors[count++] = evaluation->operands[at.residual];
    tiles_visit(tensors, count, epilogue_tile, epilogue);
}
