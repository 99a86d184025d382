/* How a tensor-core kernel is launched. As in contraction.h, every field is eight bytes wide and
 * unused ones are zero. */
#ifndef RUNTIME_GENERATED_LAUNCH_H
#define RUNTIME_GENERATED_LAUNCH_H

#include <stdint.h>

/* Stored plans hold machine code under these names, so they are part of the format. */
#define GENERATED_ENTRY "heavy"
#define GENERATED_FINISH "finish"

enum { GENERATED_MAX_OPERANDS = 48, GENERATED_MAX_MAPS = 4, TENSOR_MAP_RANK = 5 };

/* The arguments of cuTensorMapEncodeTiled or cuTensorMapEncodeIm2col, innermost axis first. What lies outside
 * the tensor reads as zero. */
struct tensor_map {
    int64_t operand, offset_bytes; /* its address: a place in one of the step's operands */
    int64_t element_bytes, rank;
    int64_t dims[TENSOR_MAP_RANK];
    int64_t stride_bytes[TENSOR_MAP_RANK]; /* the first is not used */
    int64_t steps[TENSOR_MAP_RANK];        /* between the elements that are taken; 0 counts as 1 */
    int64_t swizzle_bytes;                 /* 0, 32, 64 or 128 */
    int64_t promotion_bytes;               /* what L2 fetches at a time: 0, 64, 128 or 256 */
    int64_t box[TENSOR_MAP_RANK];          /* with im2col: channels a pixel, then pixels a column */
    int64_t im2col, lower_corner[3], upper_corner[3];
};

/* The kernel is named GENERATED_ENTRY. Its parameters are a pointer for each operand of the step, in order,
 * then one to the workspace, then each tensor map by value (128 bytes, aligned to 64). Grids, clusters and
 * blocks have one dimension. The workspace holds anything at the start.
 *
 * From sm_90 on it may start while the kernels before it still run. Until griddepcontrol.wait it may only
 * read constant weights, and some thread of it must execute that wait. */
struct generated_launch {
    int64_t blocks, threads;
    int64_t shared_bytes; /* dynamic */
    int64_t cluster;      /* blocks in a cluster; 0 or 1 for none */
    int64_t workspace_bytes;
    /* A second kernel, GENERATED_FINISH, which follows under the same rules and with the same parameters.
     * It has no blocks if there is none. With no threads, it has the threads and shared memory of the first.
     */
    int64_t finish_blocks, finish_threads;
    int64_t n_maps;
    struct tensor_map maps[GENERATED_MAX_MAPS];
};

#endif
