#include "frontend/onnx/reader.h"

#include "frontend/files/stored.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Two bytes of a file can stand for a whole message, so what decoding allocates is tied to the file's size.
 */
enum { ALLOWANCE_PER_BYTE = 24, LEAST_ALLOWANCE = 64 << 20, LARGE_BLOCK = 1 << 16 };

static void *allocate_decoded(void *context, size_t size)
{
    struct reader *reader = context;
    struct arena *arena = &reader->graph->arena;
    void *memory = size > reader->allowance ? NULL
                   : size < LARGE_BLOCK     ? arena_allocate(arena, 1, size)
                                            : malloc(size);
    if (!memory) {
        reader->exhausted = true;
        return NULL;
    }
    if (size >= LARGE_BLOCK)
        arena_adopt(arena, memory, free);
    reader->allowance -= size;
    return memory;
}

static void leave_to_arena(void *context, void *memory)
{
    (void)context;
    (void)memory;
}

static void *decode(struct reader *reader, const ProtobufCMessageDescriptor *form, struct bytes bytes)
{
    ProtobufCAllocator allocator = {allocate_decoded, leave_to_arena, reader};
    void *message = protobuf_c_message_unpack(form, &allocator, bytes.size, bytes.data);
    if (reader->exhausted)
        return graph_fail(reader->graph, "decoding it takes too much memory for a file of its size");
    return message;
}

const Onnx__Model *read_model(struct reader *reader, struct bytes file)
{
    static const char lfs_pointer[] = "version https://git-lfs";
    if (file.size > INT32_MAX)
        return (void *)graph_fail(reader->graph, "it is larger than 2 GiB, which is the limit of an ONNX "
                                                 "file; larger weights belong in side files");
    reader->allowance = LEAST_ALLOWANCE + ALLOWANCE_PER_BYTE * file.size;
    const Onnx__Model *model = decode(reader, &onnx__model__descriptor, file);
    if (model && model->graph)
        return model;
    bool pointer = file.size >= sizeof lfs_pointer && !memcmp(file.data, lfs_pointer, strlen(lfs_pointer));
    graph_fail(reader->graph, "this is not an ONNX model%s",
               !file.size            ? ": the file is empty"
               : pointer             ? " but a Git LFS pointer to one"
               : stored_is_zip(file) ? " but a zip archive, as torch.save writes"
                                     : ", or it is damaged or cut short");
    return NULL;
}

const Onnx__Graph *read_subgraph(struct reader *reader, ProtobufCBinaryData bytes)
{
    const Onnx__Graph *graph =
        decode(reader, &onnx__graph__descriptor, (struct bytes){bytes.data, bytes.len});
    if (!graph)
        graph_fail(reader->graph, "its subgraph is damaged");
    return graph;
}

bool read_narrow_dtype(struct graph *graph, int64_t element, enum dtype *dtype)
{
    static const struct {
        const char *name;
        enum dtype dtype;
    } elements[] = {
        {"undefined", DTYPE_COUNT},
        {"float", DTYPE_F32},
        {"uint8", DTYPE_U8},
        {"int8", DTYPE_I8},
        {"uint16", DTYPE_U16},
        {"int16", DTYPE_I16},
        {"int32", DTYPE_I32},
        {"int64", DTYPE_I64},
        {"string", DTYPE_COUNT},
        {"bool", DTYPE_BOOL},
        {"float16", DTYPE_F16},
        {"double", DTYPE_F64},
        {"uint32", DTYPE_COUNT},
        {"uint64", DTYPE_COUNT},
        {"complex64", DTYPE_COUNT},
        {"complex128", DTYPE_COUNT},
        {"bfloat16", DTYPE_BF16},
        {"float8e4m3fn", DTYPE_E4M3},
        {"float8e4m3fnuz", DTYPE_COUNT},
        {"float8e5m2", DTYPE_E5M2},
        {"float8e5m2fnuz", DTYPE_COUNT},
        {"uint4", DTYPE_U4},
        {"int4", DTYPE_I4},
    };
    if ((uint64_t)element >= COUNT_OF(elements))
        return graph_fail(graph, "the element type number %" PRId64 " is not supported", element);
    if (elements[element].dtype == DTYPE_COUNT)
        return graph_fail(graph, "the element type %s is not supported", elements[element].name);
    *dtype = elements[element].dtype;
    return true;
}

bool read_dtype(struct graph *graph, int64_t element, enum dtype *dtype)
{
    return read_narrow_dtype(graph, element, dtype) &&
           (dtype_is_public(*dtype) ||
            graph_fail(graph, "only QuantizeLinear can give the element type %s", dtype_name(*dtype)));
}

enum dtype port_dtype(enum dtype dtype)
{
    return dtype_is_fp8(dtype)  ? DTYPE_F32
           : dtype == DTYPE_I4  ? DTYPE_I8
           : dtype == DTYPE_U4  ? DTYPE_U8
           : dtype == DTYPE_U16 ? DTYPE_I32
                                : dtype;
}

static bool read_type(struct graph *graph, const Onnx__Tensor *tensor, struct type *type)
{
    if (tensor->n_dims > MAX_RANK)
        return graph_fail(graph, "a tensor has at most %d axes, not %zu", MAX_RANK, tensor->n_dims);
    if (tensor->has_segment)
        return graph_fail(graph, "a tensor in segments is not supported");
    *type = (struct type){.rank = (int)tensor->n_dims};
    for (int axis = 0; axis < type->rank; axis++)
        type->dims[axis] = tensor->dims[axis];
    if (!read_narrow_dtype(graph, tensor->element, &type->dtype))
        return false;
    return type_is_valid(type) || graph_fail(graph, "%s has a negative size or more than %d elements",
                                             type_name(type).text, MAX_ELEMENTS);
}

/* The low bytes of each word. */
static struct bytes narrow_words(struct graph *graph, const Onnx__Tensor *tensor, size_t size)
{
    char *data = arena_allocate(&graph->arena, tensor->n_words, size);
    for (size_t i = 0; i < tensor->n_words; i++)
        memcpy(data + i * size, &tensor->words[i], size);
    return (struct bytes){data, tensor->n_words * size};
}

static size_t file_bytes(const struct type *type)
{
    return (size_t)divide_up(type_count(type) * dtype_bits(type->dtype), 8);
}

static struct bytes stored_bytes(struct reader *reader, const Onnx__Tensor *tensor, const struct type *type)
{
    if (tensor->in_side_file)
        return (struct bytes){read_side_file(reader, tensor, file_bytes(type)), file_bytes(type)};
    if (tensor->raw.len)
        return (struct bytes){tensor->raw.data, tensor->raw.len};
    switch (type->dtype) {
    case DTYPE_F32: return (struct bytes){tensor->floats, tensor->n_floats * sizeof(float)};
    case DTYPE_F64: return (struct bytes){tensor->doubles, tensor->n_doubles * sizeof(double)};
    case DTYPE_I64: return (struct bytes){tensor->longs, tensor->n_longs * sizeof(int64_t)};
    default: return narrow_words(reader->graph, tensor, dtype_size(type->dtype));
    }
}

struct node *read_packed(struct graph *graph, const void *bytes, int bits, const struct type *type)
{
    struct diag diag = {0};
    struct tensor value;
    if (!type_is_valid(type))
        return graph_fail(graph, "%s has more than %d elements", type_name(type).text, MAX_ELEMENTS);
    if (!tensor_allocate_weight(&value, type, &graph->arena, &diag))
        return fail_from(graph, &diag);
    int sign = type->dtype == DTYPE_I4 ? 1 << (bits - 1) : 0;
    for (int64_t i = 0, count = type_count(type); i < count; i++) {
        int element = ((const uint8_t *)bytes)[i * bits / 8] >> (i * bits % 8) & ((1 << bits) - 1);
        ((int8_t *)value.data)[i] = (int8_t)((element ^ sign) - sign);
    }
    return build_constant(graph, &value);
}

struct node *read_tensor(struct reader *reader, const Onnx__Tensor *tensor)
{
    static const int64_t nothing;
    struct graph *graph = reader->graph;
    struct type type = {0};
    if (!read_type(graph, tensor, &type))
        return NULL;
    struct bytes bytes = stored_bytes(reader, tensor, &type);
    if (graph->error[0])
        return NULL;
    if (bytes.size != file_bytes(&type))
        return graph_fail(graph, "%s takes %zu bytes, but the file holds %zu", type_name(&type).text,
                          file_bytes(&type), bytes.size);
    if (dtype_bits(type.dtype) == 4)
        return read_packed(graph, bytes.data, 4, &type);
    struct stored_element element = {.dtype = type.dtype, .size = (unsigned)dtype_size(type.dtype)};
    struct diag diag = {0};
    struct tensor value;
    bool decoded = stored_decode(bytes.size ? bytes.data : &nothing, &element, false, &type, tensor->name,
                                 &graph->arena, &value, &diag);
    return decoded ? build_constant(graph, &value) : fail_from(graph, &diag);
}

struct node *fail_from(struct graph *graph, struct diag *diag)
{
    static const char label[] = "error: ";
    const char *message = text_string(&diag->error), *start = strstr(message, label);
    graph_fail(graph, "%s", start ? start + strlen(label) : message);
    diag_clear(diag);
    return NULL;
}
