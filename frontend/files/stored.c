#include "frontend/files/stored.h"

#include <inttypes.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are mapped as little-endian data");

enum { WIDEST_ELEMENT = 16 };

/* Whether every element is already a valid value of its type, given the right size and byte order. */
static bool values_fit(const unsigned char *data, const struct stored_element *element, int64_t count)
{
    if (element->dtype != DTYPE_BOOL)
        return !element->is_unsigned || element->dtype == DTYPE_U8;
    for (int64_t i = 0; i < count; i++)
        if (data[i] > 1)
            return false;
    return true;
}

/* False for an unsigned value that is too large for i64. */
static bool decode_element(const unsigned char *from, const struct stored_element *element, bool big_endian,
                           void *to)
{
    unsigned char bytes[WIDEST_ELEMENT] = {0};
    for (size_t i = 0; i < element->size; i++)
        bytes[i] = from[big_endian ? element->size - 1 - i : i];
    if (element->dtype == DTYPE_BOOL)
        bytes[0] = bytes[0] != 0;
    if (element->size > sizeof(double)) {
        long double wide;
        memcpy(&wide, bytes, sizeof wide);
        double value = (double)wide;
        memcpy(bytes, &value, sizeof value);
    }
    memcpy(to, bytes, dtype_size(element->dtype));
    return !element->is_unsigned || bytes[sizeof(int64_t) - 1] < 0x80;
}

bool stored_decode(const void *data, const struct stored_element *element, bool big_endian,
                   const struct type *type, const char *what, struct arena *arena, struct tensor *tensor,
                   struct diag *diag)
{
    size_t size = dtype_size(type->dtype);
    int64_t count = type_count(type);
    bool verbatim = element->size == size && (!big_endian || size == 1) && values_fit(data, element, count);
    if (verbatim && (uintptr_t)data % size == 0) {
        *tensor = tensor_wrap(type, data);
        return true;
    }
    if (!tensor_allocate_weight(tensor, type, arena, diag))
        return false;
    if (verbatim) {
        memcpy(tensor->data, data, type_bytes(type));
        return true;
    }
    for (int64_t i = 0; i < count; i++)
        if (!decode_element((const unsigned char *)data + (size_t)i * element->size, element, big_endian,
                            (char *)tensor->data + (size_t)i * size))
            return diag_error(diag, "%s: element %" PRId64 " is too large for a signed 64-bit integer", what,
                              i);
    return true;
}

bool stored_encode(const struct tensor *tensor, enum dtype dtype, struct arena *arena, struct bytes *bytes,
                   struct diag *diag)
{
    struct tensor packed = *tensor;
    if (dtype != tensor->type.dtype || !tensor_is_packed(tensor)) {
        struct type type = tensor->type;
        type.dtype = dtype;
        if (!tensor_allocate_weight(&packed, &type, arena, diag))
            return false;
        tensor_copy(&packed, tensor);
    }
    *bytes = (struct bytes){packed.data, type_bytes(&packed.type)};
    return true;
}

bool stored_is_zip(struct bytes file)
{
    return file.size >= 4 && !memcmp(file.data, "PK\3\4", 4);
}
