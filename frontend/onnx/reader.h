/* An ONNX file's messages and tensors. All that is returned lives in the graph's arena, and a failure fills
 * graph->error. */
#ifndef FRONTEND_ONNX_READER_H
#define FRONTEND_ONNX_READER_H

#include "base/file.h"
#include "base/map.h"
#include "ir/build.h"

#include "onnx.pb-c.h"

struct reader {
    struct graph *graph;
    const char *path;
    size_t allowance; /* the bytes that decoding may still allocate */
    bool exhausted;
    struct map side_files; /* struct bytes, by location; the owner releases it */
    struct text *files;    /* as in struct diag */
};

const Onnx__Model *read_model(struct reader *reader, struct bytes file);
const Onnx__Graph *read_subgraph(struct reader *reader, ProtobufCBinaryData bytes);

/* From ONNX's number for an element type. */
bool read_dtype(struct graph *graph, int64_t element, enum dtype *dtype);
/* The same, where it may also be a type that only quantised tensors have. */
bool read_narrow_dtype(struct graph *graph, int64_t element, enum dtype *dtype);
/* What an input or an output of such a type is passed as. Any other stays as it is. */
enum dtype port_dtype(enum dtype dtype);
/* A constant of a 4-bit type, from elements of so many bits that start at the low end of each byte. */
struct node *read_packed(struct graph *graph, const void *bytes, int bits, const struct type *type);
/* A constant that keeps the file's element type. */
struct node *read_tensor(struct reader *reader, const Onnx__Tensor *tensor);
/* The `size` bytes that a tensor has in its side file. */
const void *read_side_file(struct reader *reader, const Onnx__Tensor *tensor, size_t size);

/* Moves an error to graph->error, where its node or initialiser will be named. Returns NULL. */
struct node *fail_from(struct graph *graph, struct diag *diag);

#endif
