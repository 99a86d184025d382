/* Operations and their attributes. ops.def is the table. */
#ifndef IR_OP_H
#define IR_OP_H

#include "ir/tensor/tensor.h"
#include "runtime/plan/epilogue.h"

enum op {
#define ELEMENTWISE(id, ...) OP_##id,
#define OP(id, ...) OP_##id,
#include "ir/ops.def"
    OP_COUNT
};

enum op_class {
    CLASS_LEAF,
    CLASS_ELEMENTWISE,
    CLASS_VIEW,     /* the operand's elements under other strides */
    CLASS_INDEXING, /* moves elements, but is no view */
    CLASS_REDUCE,
    CLASS_WINDOW,
    CLASS_COMPOSITE,
    CLASS_CONTRACTION,
    CLASS_DEDICATED /* has handwritten kernels, which read and write whole row-major tensors */
};

enum op_operands { OPERANDS_ANY, OPERANDS_NUMBER, OPERANDS_FLOAT, OPERANDS_BITS, OPERANDS_BOOL };
enum op_result { RESULT_SAME, RESULT_BOOL, RESULT_GIVEN };

enum attribute_kind {
    ATTRIBUTES_NONE,
    ATTRIBUTES_CONSTANT,
    ATTRIBUTES_AXIS,
    ATTRIBUTES_TRANSPOSE,
    ATTRIBUTES_SLICE,
    ATTRIBUTES_PAD,
    ATTRIBUTES_REDUCE,
    ATTRIBUTES_WINDOW,
    ATTRIBUTES_NORMALIZE,
    ATTRIBUTES_CONV,
    ATTRIBUTES_MATMUL,
    ATTRIBUTES_ATTENTION,
    ATTRIBUTES_SCATTER,
    ATTRIBUTES_SUPPRESS,
    ATTRIBUTES_RECURRENT,
    ATTRIBUTES_SORT
};

struct op_info {
    const char *name;
    int min_inputs, max_inputs;
    enum op_class class;
    enum op_operands operands;
    enum op_result result;
    enum attribute_kind attributes;
    const char *float_expression, *integer_expression; /* @name is name or namef, by width */
};

extern const struct op_info op_table[OP_COUNT];
bool op_parse(const char *name, enum op *op);
/* For an elementwise operation that finite operands can take to an infinity or a NaN: a value at which it and
 * its gradient are finite. 0 for any other. */
double op_safe_operand(enum op op);

enum scatter_reduction { REDUCTION_SUM, REDUCTION_PRODUCT, REDUCTION_MAX, REDUCTION_MIN };

/* The operation that reduces axes so, and the one that joins two values. */
enum op reduction_op(enum scatter_reduction reduction);
enum op reduction_step(enum scatter_reduction reduction);

/* Only a state is internal or a backup (passes/state/state.h), and no state is a literal. */
enum constant_role { ROLE_LITERAL, ROLE_PARAMETER, ROLE_BUFFER, ROLE_INTERNAL, ROLE_BACKUP };

/* Kernels know these numbers too: compiler/codegen/dedicated/recurrence.cuh. The functions are ONNX's. */
enum cell { CELL_RNN, CELL_LSTM, CELL_GRU, CELL_GRU_RESET_FIRST };
enum cell_function {
    FUNCTION_SIGMOID,
    FUNCTION_TANH,
    FUNCTION_RELU,
    FUNCTION_AFFINE,
    FUNCTION_LEAKY_RELU,
    FUNCTION_THRESHOLDED_RELU,
    FUNCTION_SCALED_TANH,
    FUNCTION_HARD_SIGMOID,
    FUNCTION_ELU,
    FUNCTION_SOFTSIGN,
    FUNCTION_SOFTPLUS
};

struct cell_activation {
    int64_t function;
    double alpha, beta;
};

/* Every field is eight bytes wide and unused entries are zero, so equal attributes are equal bytes.
 * Start from `union attributes attributes = {0}`, which clears the widest member. */
union attributes {
    struct window_attributes {
        int64_t size[MAX_RANK], stride[MAX_RANK], dilation[MAX_RANK], before[MAX_RANK], after[MAX_RANK];
    } window;
    struct {
        /* Has the node's shape. Its element type may be wider than the node's, which is the stored one. */
        struct tensor value;
        int64_t role;   /* parameters and buffers are the state_dict, under the node's name */
        int64_t recipe; /* 1 + the id of a node in graph->recipes, or 0; see recipe.h */
    } constant;
    int64_t axis;
    struct {
        int64_t axes[MAX_RANK]; /* result axis i is operand axis axes[i] */
    } transpose;
    struct {
        int64_t start[MAX_RANK],
            step[MAX_RANK]; /* a step may be negative; the node's shape gives the counts */
    } slice;
    struct {
        int64_t before[MAX_RANK], after[MAX_RANK];
        double value;
    } pad;
    struct {
        int64_t axes; /* bit i is axis i */
    } reduce;
    struct {
        int64_t axes;     /* bit i is axis i */
        int64_t centered; /* (x − mean) / √(variance + epsilon), or else x / √(mean(x²) + epsilon) */
        double epsilon;
    } normalize;
    struct conv_attributes {
        int64_t stride[2], dilation[2], before[2], after[2], groups;
        struct contraction_epilogue epilogue;
        /* x stands for relu(x * scale + shift); the two vectors, along its channels, are the last operands.
         */
        int64_t has_prologue;
        /* If not 0, each group is this many of the model's, under block-diagonal weights. */
        int64_t joined;
        /* Where blocks of pixels became channels: a block's size, and how many of the last tap's rows and
         * columns are zeros that fill it. Zeros unless there are such. */
        int64_t block[2], zero_taps[2];
        int64_t zero_channels; /* the weights of this many last input channels are padding */
        int64_t has_rescale;   /* the last operand is a scalar, which multiplies the accumulators */
    } conv;
    struct {
        struct contraction_epilogue epilogue;
        int64_t is_matvec;     /* a matrix-vector kernel computes it */
        int64_t zero_channels; /* as of a conv */
        int64_t has_rescale;
    } matmul;
    struct {
        double scale;
        int64_t causal, has_keep, has_offset, has_bias_gradient, has_lengths;
    } attention;
    struct {
        int64_t count, descending;
    } sort;
    struct {
        int64_t rows, reduction;
    } scatter;
    struct {
        int64_t most;
    } suppress;
    struct recurrent_attributes {
        int64_t cell, backward, reverse, coupled, has_start, has_vectors, has_mask;
        double clip; /* 0 for none */
        struct cell_activation gate, candidate, output;
    } recurrent;
};

/* Its value is its first operand, which takes its place once the gradients are made. */
static inline bool op_only_steers_gradients(enum op op)
{
    return op == OP_DETACH || op == OP_STAND_IN || op == OP_SIFT || op == OP_SPOIL;
}

#endif
