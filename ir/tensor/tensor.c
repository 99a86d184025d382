#include "ir/tensor/tensor.h"

#include "base/bulk.h"
#include "base/deferred.h"
#include "ir/tensor/convert.h"
#include "ir/tensor/tile.h"

#include <stdlib.h>

struct tensor tensor_wrap(const struct type *type, const void *data)
{
    struct tensor tensor = {.type = *type, .data = (void *)data};
    type_strides(type, tensor.strides);
    return tensor;
}

static bool wrap_new(struct tensor *tensor, struct type type, void *data, struct diag *diag)
{
    *tensor = tensor_wrap(&type, data);
    if (!data)
        diag_error(diag, "out of memory: a tensor %s needs %zu bytes", type_name(&type).text,
                   type_bytes(&type));
    return data != NULL;
}

bool tensor_allocate(struct tensor *tensor, const struct type *type, struct diag *diag)
{
    return wrap_new(tensor, *type, malloc(MAX(type_bytes(type), 1)), diag);
}

bool tensor_allocate_weight(struct tensor *tensor, const struct type *type, struct arena *arena,
                            struct diag *diag)
{
    void *data = bulk_allocate(type_bytes(type));
    arena_adopt(arena, data, bulk_free);
    return wrap_new(tensor, *type, data, diag);
}

int tensor_densest_axis(const struct tensor *tensor)
{
    int densest = tensor->type.rank - 1;
    for (int axis = densest; axis-- > 0;)
        if (tensor->type.dims[axis] > 1 && tensor->strides[axis] &&
            (tensor->type.dims[densest] == 1 ||
             llabs(tensor->strides[axis]) < llabs(tensor->strides[densest])))
            densest = axis;
    return densest;
}

struct tensor tensor_with_innermost(const struct type *type, int innermost)
{
    struct tensor layout = {*type};
    if (!type->rank)
        return layout;
    layout.strides[innermost] = 1;
    int64_t stride = type->dims[innermost];
    for (int axis = type->rank; axis-- > 0;)
        if (axis != innermost) {
            layout.strides[axis] = stride;
            stride *= type->dims[axis];
        }
    return layout;
}

struct derived {
    struct tensor layout;
    tensor_writer *write;
    const void *context;
};

static void write_derived(const void *context, void *bytes)
{
    const struct derived *derived = context;
    struct tensor tensor = derived->layout;
    tensor.data = bytes;
    derived->write(derived->context, &tensor);
}

bool tensor_derive(struct tensor *tensor, tensor_writer *write, const void *context, struct arena *arena,
                   struct diag *diag)
{
    size_t size = type_bytes(&tensor->type);
    if (!bulk_fits(size)) {
        struct derived derived = {*tensor, write, context};
        tensor->data =
            deferred_create(size, write_derived, arena_copy(arena, &derived, sizeof derived), arena);
        return true;
    }
    struct tensor room;
    if (!tensor_allocate_weight(&room, &tensor->type, arena, diag))
        return false;
    tensor->data = room.data;
    write(context, tensor);
    return true;
}

struct tensor tensor_hold(const struct tensor *tensor)
{
    struct tensor held = *tensor;
    held.data = deferred_hold(tensor->data);
    return held;
}

void tensor_release(const struct tensor *tensor)
{
    deferred_release(tensor->data);
}

bool tensor_is_packed(const struct tensor *tensor)
{
    int64_t strides[MAX_RANK];
    type_strides(&tensor->type, strides);
    for (int axis = 0; axis < tensor->type.rank; axis++)
        if (tensor->type.dims[axis] != 1 && tensor->strides[axis] != strides[axis])
            return type_count(&tensor->type) == 0;
    return true;
}

static void copy_tile(void *context, const struct tile *tiles, int piece)
{
    (void)context, (void)piece;
    union tile_buffer buffer;
    tile_write(&tiles[0], tiles[1].dtype, tile_read(&tiles[1], tiles[1].dtype, &buffer));
}

void tensor_copy(const struct tensor *to, const struct tensor *from)
{
    tiles_visit((struct tensor[]){*to, *from}, 2, copy_tile, NULL);
}

struct tensor tensor_broadcast(const struct tensor *tensor, const struct type *shape)
{
    struct tensor view = {.type = *shape, .data = tensor->data};
    view.type.dtype = tensor->type.dtype;
    int added = shape->rank - tensor->type.rank;
    for (int axis = 0; axis < tensor->type.rank; axis++)
        view.strides[added + axis] = tensor->type.dims[axis] == 1 ? 0 : tensor->strides[axis];
    return view;
}

struct tensor tensor_slice(const struct tensor *tensor, int axis, int64_t start, int64_t count)
{
    struct tensor view = *tensor;
    view.type.dims[axis] = count;
    if (type_count(&view.type))
        view.data = tensor_address(tensor, start * tensor->strides[axis]);
    return view;
}

void tensor_fill(const struct tensor *tensor, double value)
{
    struct tensor scalar = {.type = {.dtype = DTYPE_F64}, .data = &value};
    struct tensor everywhere = tensor_broadcast(&scalar, &tensor->type);
    tensor_copy(tensor, &everywhere);
}

int64_t tensor_offset(const struct tensor *tensor, int64_t position)
{
    int64_t offset = 0;
    for (int axis = tensor->type.rank - 1; axis >= 0 && position; axis--) {
        offset += position % tensor->type.dims[axis] * tensor->strides[axis];
        position /= tensor->type.dims[axis];
    }
    return offset;
}

static void read_element(const struct tensor *tensor, int64_t position, enum dtype dtype, void *value)
{
    const void *address = tensor_address(tensor, tensor_offset(tensor, position));
    convert_elements(dtype, value, tensor->type.dtype, deferred_hold(address), 1);
    deferred_release(address);
}

double tensor_float_at(const struct tensor *tensor, int64_t position)
{
    double value = 0;
    read_element(tensor, position, DTYPE_F64, &value);
    return value;
}

int64_t tensor_integer_at(const struct tensor *tensor, int64_t position)
{
    int64_t value = 0;
    read_element(tensor, position, DTYPE_I64, &value);
    return value;
}

static void copy_tiled(const struct tensor *to, const struct tensor *from, int axis)
{
    if (type_same_shape(&to->type, &from->type)) {
        tensor_copy(to, from);
        return;
    }
    for (int64_t start = 0; start < to->type.dims[axis]; start += from->type.dims[axis]) {
        int64_t count = MIN(from->type.dims[axis], to->type.dims[axis] - start);
        struct tensor part = tensor_slice(to, axis, start, count),
                      source = tensor_slice(from, axis, 0, count);
        copy_tiled(&part, &source, axis + 1);
    }
}

void tensor_copy_tiled(const struct tensor *to, const struct tensor *from)
{
    copy_tiled(to, from, 0);
}
