#include "ir/tensor/type.h"

#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

const struct dtype_info dtype_table[DTYPE_COUNT] = {
    {"f32", 32, DTYPE_CLASS_FLOAT, -FLT_MAX, FLT_MAX, "float"},
    {"f16", 16, DTYPE_CLASS_FLOAT, -65504, 65504, "f16"},
    {"bf16", 16, DTYPE_CLASS_FLOAT, -0x1.FEp127, 0x1.FEp127, "bf16"},
    {"f64", 64, DTYPE_CLASS_FLOAT, -DBL_MAX, DBL_MAX, "double"},
    {"i64", 64, DTYPE_CLASS_SIGNED, -0x1p63, 0x1p63, "i64"},
    {"i32", 32, DTYPE_CLASS_SIGNED, INT32_MIN, INT32_MAX, "int"},
    {"i16", 16, DTYPE_CLASS_SIGNED, INT16_MIN, INT16_MAX, "short"},
    {"i8", 8, DTYPE_CLASS_SIGNED, INT8_MIN, INT8_MAX, "signed char"},
    {"u8", 8, DTYPE_CLASS_UNSIGNED, 0, UINT8_MAX, "unsigned char"},
    {"bool", 8, DTYPE_CLASS_BOOL, 0, 1, "unsigned char"},
    {"e4m3", 8, DTYPE_CLASS_FLOAT, -448, 448, "unsigned char"},
    {"e5m2", 8, DTYPE_CLASS_FLOAT, -57344, 57344, "unsigned char"},
    {"i4", 4, DTYPE_CLASS_SIGNED, -8, 7, "signed char"},
    {"u4", 4, DTYPE_CLASS_UNSIGNED, 0, 15, "unsigned char"},
    {"u16", 16, DTYPE_CLASS_UNSIGNED, 0, UINT16_MAX, "unsigned short"},
};

const char *dtype_name(enum dtype dtype)
{
    return dtype_table[dtype].name;
}

bool dtype_parse(const char *name, enum dtype *dtype)
{
    for (int i = 0; i < DTYPE_COUNT; i++)
        if (!strcmp(name, dtype_table[i].name)) {
            *dtype = (enum dtype)i;
            return true;
        }
    return false;
}

enum dtype dtype_promote(enum dtype a, enum dtype b)
{
    if (a == b || b == DTYPE_BOOL)
        return a;
    if (a == DTYPE_BOOL)
        return b;
    if (dtype_is_float(a) != dtype_is_float(b))
        return dtype_is_float(a) ? a : b;
    if (dtype_size(a) == dtype_size(b))
        return dtype_is_float(a) ? DTYPE_F32 : DTYPE_I16;
    return dtype_size(a) > dtype_size(b) ? a : b;
}

bool type_is_valid(const struct type *type)
{
    if (type->rank < 0 || type->rank > MAX_RANK)
        return false;
    int64_t count = 1;
    for (int axis = 0; axis < type->rank; axis++) {
        int64_t dim = type->dims[axis];
        if (dim < 0 || dim > MAX_ELEMENTS || (count *= dim ? dim : 1) > MAX_ELEMENTS)
            return false;
    }
    return true;
}

int64_t type_count(const struct type *type)
{
    int64_t count = 1;
    for (int axis = 0; axis < type->rank; axis++)
        count *= type->dims[axis];
    return count;
}

size_t type_bytes(const struct type *type)
{
    return (size_t)type_count(type) * dtype_size(type->dtype);
}

bool type_same_shape(const struct type *a, const struct type *b)
{
    return a->rank == b->rank && !memcmp(a->dims, b->dims, (size_t)a->rank * sizeof a->dims[0]);
}

bool type_can_store(const struct type *storage, const struct type *value)
{
    return type_same_shape(storage, value) &&
           (storage->dtype == value->dtype ||
            (dtype_is_float(storage->dtype) && dtype_is_float(value->dtype)));
}

struct type_name type_name(const struct type *type)
{
    struct type_name name;
    char *next = name.text, *end = name.text + sizeof name.text;
    next += snprintf(next, (size_t)(end - next), "%s[", dtype_name(type->dtype));
    for (int axis = 0; axis < type->rank; axis++)
        next += snprintf(next, (size_t)(end - next), "%s%" PRId64, axis ? ", " : "", type->dims[axis]);
    snprintf(next, (size_t)(end - next), "]");
    return name;
}

void type_strides(const struct type *type, int64_t strides[MAX_RANK])
{
    int64_t stride = 1;
    for (int axis = MAX_RANK - 1; axis >= 0; axis--) {
        strides[axis] = axis < type->rank ? stride : 0;
        stride *= axis < type->rank ? type->dims[axis] : 1;
    }
}
