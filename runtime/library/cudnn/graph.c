#include "runtime/library/cudnn/graph.h"

#include "runtime/library/loader.h"

#include <stdio.h>
#include <stdlib.h>

enum { FIRST_VIRTUAL_ID = 100, WIDEST_ACCESS_BYTES = 16 };

bool dnn_check(cudnnStatus_t status, const char *action, char *message)
{
    if (status == CUDNN_STATUS_SUCCESS)
        return true;
    char reasons[STEP_MESSAGE_BYTES] = "";
    cudnn.GetLastErrorString(reasons, sizeof reasons);
    return message_set(message, "cuDNN could not %s: %s%s%s", action, cudnn.GetErrorString(status),
                       *reasons ? ": " : "", reasons);
}

static void record(struct dnn_graph *graph, cudnnStatus_t status, const char *action)
{
    graph->failed = !dnn_check(status, action, graph->message);
}

static void record_attribute(struct dnn_graph *graph, cudnnStatus_t status, cudnnBackendAttributeName_t name)
{
    if (status == CUDNN_STATUS_SUCCESS)
        return;
    char action[32];
    snprintf(action, sizeof action, "use attribute %d", (int)name);
    record(graph, status, action);
}

dnn_descriptor dnn_create(struct dnn_graph *graph, cudnnBackendDescriptorType_t type)
{
    if (graph->failed)
        return NULL;
    if (graph->n_owned == graph->capacity) {
        size_t capacity = 2 * graph->capacity + 32;
        dnn_descriptor *owned = realloc(graph->owned, capacity * sizeof *owned);
        if (!owned) {
            graph->failed = !message_set(graph->message, "out of memory");
            return NULL;
        }
        graph->owned = owned;
        graph->capacity = capacity;
    }
    dnn_descriptor descriptor = NULL;
    record(graph, cudnn.BackendCreateDescriptor(type, &descriptor), "make a descriptor");
    if (!graph->failed)
        graph->owned[graph->n_owned++] = descriptor;
    return descriptor;
}

void dnn_set(struct dnn_graph *graph, dnn_descriptor descriptor, cudnnBackendAttributeName_t name,
             cudnnBackendAttributeType_t type, int64_t count, const void *values)
{
    if (!graph->failed)
        record_attribute(graph, cudnn.BackendSetAttribute(descriptor, name, type, count, values), name);
}

void dnn_link(struct dnn_graph *graph, dnn_descriptor descriptor, cudnnBackendAttributeName_t name,
              dnn_descriptor value)
{
    dnn_set(graph, descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &value);
}

dnn_descriptor dnn_finalize(struct dnn_graph *graph, dnn_descriptor descriptor, const char *action)
{
    if (!graph->failed)
        record(graph, cudnn.BackendFinalize(descriptor), action);
    return descriptor;
}

int64_t dnn_get(struct dnn_graph *graph, dnn_descriptor descriptor, cudnnBackendAttributeName_t name,
                cudnnBackendAttributeType_t type, int64_t capacity, void *values)
{
    int64_t count = 0;
    if (!graph->failed)
        record_attribute(graph, cudnn.BackendGetAttribute(descriptor, name, type, capacity, &count, values),
                         name);
    return graph->failed ? 0 : capacity && count > capacity ? capacity : count;
}

void dnn_release(struct dnn_graph *graph)
{
    while (graph->n_owned)
        cudnn.BackendDestroyDescriptor(graph->owned[--graph->n_owned]);
    free(graph->owned);
    *graph = (struct dnn_graph){0};
}

cudnnDataType_t dnn_data_type(const struct contraction_math *math)
{
    return math->dtype == MPC_F16    ? CUDNN_DATA_HALF
           : math->dtype == MPC_BF16 ? CUDNN_DATA_BFLOAT16
                                     : CUDNN_DATA_FLOAT;
}

struct contraction_tensor dnn_canonical(const struct contraction_tensor *tensor, const int order[4])
{
    struct contraction_tensor result = *tensor;
    int64_t span = 1;
    for (int i = 0; i < 4; i++) {
        int axis = order[i];
        if (result.dims[axis] == 1)
            result.strides[axis] = span;
        else if (result.dims[axis] * result.strides[axis] > span)
            span = result.dims[axis] * result.strides[axis];
    }
    return result;
}

static dnn_descriptor start_tensor(struct dnn_graph *graph, int64_t id, cudnnDataType_t type,
                                   int64_t alignment, const struct contraction_tensor *shape)
{
    dnn_descriptor tensor = dnn_create(graph, CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    dnn_set(graph, tensor, CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, 1, &id);
    dnn_set(graph, tensor, CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &type);
    dnn_set(graph, tensor, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, 1, &alignment);
    dnn_set(graph, tensor, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, 4, shape->dims);
    dnn_set(graph, tensor, CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, 4, shape->strides);
    return tensor;
}

dnn_descriptor dnn_operand(struct dnn_graph *graph, int index, const struct contraction_math *math,
                           const struct contraction_tensor *shape)
{
    int64_t element = contraction_element_bytes(math);
    int64_t alignment = math->alignment > element ? math->alignment : element;
    /* A few engines want more than the widest access. */
    alignment = alignment > 2 * WIDEST_ACCESS_BYTES ? 2 * WIDEST_ACCESS_BYTES : alignment;
    graph->n_operands++;
    return dnn_finalize(graph, start_tensor(graph, index + 1, dnn_data_type(math), alignment, shape),
                        "describe an operand");
}

dnn_descriptor dnn_scalar(struct dnn_graph *graph, float value)
{
    static const struct contraction_tensor single = {{1, 1, 1, 1}, {1, 1, 1, 1}};
    graph->scalars[graph->n_scalars++] = value;
    dnn_descriptor tensor =
        start_tensor(graph, LIBRARY_MAX_OPERANDS + graph->n_scalars, CUDNN_DATA_FLOAT, sizeof value, &single);
    dnn_set(graph, tensor, CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, 1, &(bool){true});
    return dnn_finalize(graph, tensor, "describe a scalar");
}

dnn_descriptor dnn_scratch(struct dnn_graph *graph, const struct contraction_tensor *shape)
{
    uint64_t size = (uint64_t)(shape->dims[0] * shape->strides[0]) * sizeof(float);
    graph->scratch_offsets[graph->n_scratch++] = graph->scratch_bytes;
    graph->scratch_bytes += (size + PLAN_ALIGNMENT - 1) / PLAN_ALIGNMENT * PLAN_ALIGNMENT;
    int64_t id = LIBRARY_MAX_OPERANDS + DNN_MAX_SCALARS + graph->n_scratch;
    return dnn_finalize(graph, start_tensor(graph, id, CUDNN_DATA_FLOAT, WIDEST_ACCESS_BYTES, shape),
                        "describe a scratch tensor");
}

dnn_descriptor dnn_virtual(struct dnn_graph *graph, cudnnDataType_t type,
                           const struct contraction_tensor *shape)
{
    dnn_descriptor tensor =
        start_tensor(graph, FIRST_VIRTUAL_ID + graph->n_virtual++, type, WIDEST_ACCESS_BYTES, shape);
    dnn_set(graph, tensor, CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, 1, &(bool){true});
    return dnn_finalize(graph, tensor, "describe an inner tensor");
}

void dnn_add_operation(struct dnn_graph *graph, dnn_descriptor operation)
{
    graph->operations[graph->n_operations++] = dnn_finalize(graph, operation, "describe an operation");
}

dnn_descriptor dnn_pointwise(struct dnn_graph *graph, struct dnn_pointwise pointwise, dnn_descriptor result)
{
    cudnnDataType_t precision = pointwise.compares ? CUDNN_DATA_BOOLEAN : CUDNN_DATA_FLOAT;
    dnn_descriptor settings = dnn_create(graph, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    dnn_set(graph, settings, CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, 1, &pointwise.mode);
    dnn_set(graph, settings, CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, 1, &precision);
    if (pointwise.mode == CUDNN_POINTWISE_GEN_INDEX)
        dnn_set(graph, settings, CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, 1, &pointwise.axis);
    if (pointwise.mode == CUDNN_POINTWISE_RELU_FWD)
        dnn_set(graph, settings, CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_TYPE_NAN_PROPOGATION, 1,
                &(cudnnNanPropagation_t){CUDNN_PROPAGATE_NAN});
    dnn_finalize(graph, settings, "describe a pointwise operation");

    dnn_descriptor operation = dnn_create(graph, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, settings);
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_POINTWISE_XDESC, pointwise.x);
    if (pointwise.b)
        dnn_link(graph, operation, CUDNN_ATTR_OPERATION_POINTWISE_BDESC, pointwise.b);
    if (pointwise.t)
        dnn_link(graph, operation, CUDNN_ATTR_OPERATION_POINTWISE_TDESC, pointwise.t);
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result);
    dnn_add_operation(graph, operation);
    return result;
}

dnn_descriptor dnn_matmul(struct dnn_graph *graph, dnn_descriptor a, dnn_descriptor b, dnn_descriptor result)
{
    dnn_descriptor settings = dnn_create(graph, CUDNN_BACKEND_MATMUL_DESCRIPTOR);
    dnn_set(graph, settings, CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, 1,
            &(cudnnDataType_t){CUDNN_DATA_FLOAT});
    dnn_finalize(graph, settings, "describe a GEMM");

    dnn_descriptor operation = dnn_create(graph, CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR);
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_MATMUL_DESC, settings);
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_MATMUL_ADESC, a);
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_MATMUL_BDESC, b);
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_MATMUL_CDESC, result);
    dnn_add_operation(graph, operation);
    return result;
}

dnn_descriptor dnn_reduce(struct dnn_graph *graph, cudnnReduceTensorOp_t mode, dnn_descriptor x,
                          dnn_descriptor result)
{
    dnn_descriptor settings = dnn_create(graph, CUDNN_BACKEND_REDUCTION_DESCRIPTOR);
    dnn_set(graph, settings, CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, 1, &mode);
    dnn_set(graph, settings, CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, 1,
            &(cudnnDataType_t){CUDNN_DATA_FLOAT});
    dnn_finalize(graph, settings, "describe a reduction");

    dnn_descriptor operation = dnn_create(graph, CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR);
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_REDUCTION_DESC, settings);
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x);
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_REDUCTION_YDESC, result);
    dnn_add_operation(graph, operation);
    return result;
}

dnn_descriptor dnn_reshape(struct dnn_graph *graph, dnn_descriptor x, dnn_descriptor result)
{
    dnn_descriptor operation = dnn_create(graph, CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR);
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x);
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_RESHAPE_YDESC, result);
    dnn_add_operation(graph, operation);
    return result;
}

dnn_descriptor dnn_finish(struct dnn_graph *graph, const struct dnn_device *device)
{
    dnn_descriptor whole = dnn_create(graph, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    dnn_set(graph, whole, CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, graph->n_operations,
            graph->operations);
    if (device->handle)
        dnn_set(graph, whole, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, 1, &device->handle);
    return dnn_finalize(graph, whole, "accept the graph");
}
