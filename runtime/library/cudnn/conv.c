#include "runtime/library/cudnn/forms.h"

static const int channels_last[4] = {1, 3, 2, 0}, channels_first[4] = {3, 2, 1, 0};

static const struct direction {
    cudnnBackendDescriptorType_t operation;
    cudnnBackendAttributeName_t settings, alpha, beta, x, w, y;
    int x_index, w_index, y_index; /* among the operands, without an epilogue */
} directions[] = {
    [CONV_FORWARD] = {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
                      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, 0, 1, 2},
    [CONV_DATA] = {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
                   CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                   CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                   CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
                   CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                   CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY, 2, 1, 0},
    [CONV_FILTER] = {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
                     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
                     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY, 0, 2, 1},
};

bool dnn_takes_conv(const struct conv_description *conv)
{
    const struct contraction_epilogue *epilogue = &conv->epilogue;
    for (int i = 0; i < 4; i++)
        if (conv->x.dims[i] < 1 || conv->w.dims[i] < 1 || conv->y.dims[i] < 1)
            return false;
    if (conv->has_prologue || conv->factors.dtypes[1] || !contraction_element_bytes(&conv->math) ||
        conv->direction < CONV_FORWARD || conv->direction > CONV_FILTER || conv->stride[0] < 1 ||
        conv->stride[1] < 1)
        return false;
    /* Only these epilogues have precompiled kernels. */
    if (!epilogue->has_bias)
        return !epilogue->has_residual && !epilogue->activation;
    return conv->direction == CONV_FORWARD &&
           (epilogue->activation == CONTRACTION_NO_ACTIVATION || epilogue->activation == CONTRACTION_RELU);
}

static bool has_inner_channels(const struct contraction_tensor *tensor)
{
    return tensor->dims[1] == 1 || tensor->strides[1] == 1;
}

/* Most engines want equal pads. The pad after an axis only sets the output's size, so it may often change. */
static int64_t pad_after(const struct conv_description *conv, int axis)
{
    int64_t window = (conv->w.dims[2 + axis] - 1) * conv->dilation[axis] + 1;
    int64_t room = conv->x.dims[2 + axis] + 2 * conv->before[axis] - window;
    bool same_size = room >= 0 && room / conv->stride[axis] + 1 == conv->y.dims[2 + axis];
    return same_size ? conv->before[axis] : conv->after[axis];
}

static dnn_descriptor conv_settings(struct dnn_graph *graph, const struct conv_description *conv)
{
    int64_t after[2] = {pad_after(conv, 0), pad_after(conv, 1)};
    dnn_descriptor settings = dnn_create(graph, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    dnn_set(graph, settings, CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, 1,
            &(cudnnDataType_t){CUDNN_DATA_FLOAT});
    dnn_set(graph, settings, CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, 1,
            &(cudnnConvolutionMode_t){CUDNN_CROSS_CORRELATION});
    dnn_set(graph, settings, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, 1, &(int64_t){2});
    dnn_set(graph, settings, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, 2, conv->before);
    dnn_set(graph, settings, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, 2, after);
    dnn_set(graph, settings, CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, 2, conv->dilation);
    dnn_set(graph, settings, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, 2, conv->stride);
    return dnn_finalize(graph, settings, "describe a convolution");
}

/* Residual, bias, ReLU: in any other order cuDNN has no precompiled kernel. */
static void add_epilogue(struct dnn_graph *graph, const struct conv_description *conv, const int order[4],
                         dnn_descriptor value)
{
    const struct contraction_epilogue *epilogue = &conv->epilogue;
    struct contraction_tensor y = dnn_canonical(&conv->y, order);
    struct contraction_tensor channels =
        dnn_canonical(&(struct contraction_tensor){{1, y.dims[1], 1, 1}, {0, 1}}, order);
    struct fused_operands at = fused_operands(epilogue, false);
    dnn_descriptor bias = dnn_operand(graph, at.bias, &conv->math, &channels);
    dnn_descriptor result = dnn_operand(graph, at.n_inputs, &conv->math, &y);
    if (epilogue->has_residual) {
        dnn_descriptor residual = dnn_operand(graph, at.residual, &conv->math, &y);
        value = dnn_pointwise(graph, (struct dnn_pointwise){CUDNN_POINTWISE_ADD, value, residual},
                              dnn_virtual(graph, CUDNN_DATA_FLOAT, &y));
    }
    value = dnn_pointwise(graph, (struct dnn_pointwise){CUDNN_POINTWISE_ADD, value, bias},
                          epilogue->activation ? dnn_virtual(graph, CUDNN_DATA_FLOAT, &y) : result);
    if (epilogue->activation)
        dnn_pointwise(graph, (struct dnn_pointwise){CUDNN_POINTWISE_RELU_FWD, value}, result);
}

void dnn_add_conv(struct dnn_graph *graph, const struct conv_description *conv)
{
    const struct direction *direction = &directions[conv->direction];
    bool inner = has_inner_channels(&conv->x) && has_inner_channels(&conv->w) && has_inner_channels(&conv->y);
    const int *order = inner ? channels_last : channels_first;
    struct contraction_tensor x = dnn_canonical(&conv->x, order), w = dnn_canonical(&conv->w, order),
                              y = dnn_canonical(&conv->y, order);
    dnn_descriptor product = conv->epilogue.has_bias
                                 ? dnn_virtual(graph, CUDNN_DATA_FLOAT, &y)
                                 : dnn_operand(graph, direction->y_index, &conv->math, &y);
    dnn_descriptor operation = dnn_create(graph, direction->operation);
    dnn_link(graph, operation, direction->settings, conv_settings(graph, conv));
    dnn_link(graph, operation, direction->x, dnn_operand(graph, direction->x_index, &conv->math, &x));
    dnn_link(graph, operation, direction->w, dnn_operand(graph, direction->w_index, &conv->math, &w));
    dnn_link(graph, operation, direction->y, product);
    dnn_set(graph, operation, direction->alpha, CUDNN_TYPE_FLOAT, 1, &(float){1});
    dnn_set(graph, operation, direction->beta, CUDNN_TYPE_FLOAT, 1, &(float){0});
    dnn_add_operation(graph, operation);
    if (conv->epilogue.has_bias)
        add_epilogue(graph, conv, order, product);
}
