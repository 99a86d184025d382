/* What the mma.sync families ask to see a step's operands as matrices. */
#ifndef COMPILER_CODEGEN_STRIDES_H
#define COMPILER_CODEGEN_STRIDES_H

#include "runtime/plan/contraction_views.h"
#include "runtime/plan/query.h"

/* The stride of an axis of extent 1 means nothing. */
static inline int64_t stride_of(int64_t extent, int64_t stride)
{
    return extent > 1 ? stride : 0;
}

/* The one stride that walks three axes, given innermost first; -1 when there is none. */
static inline int64_t joined_stride(const int64_t extents[3], const int64_t strides[3])
{
    int64_t count = 1, stride = 0;
    for (int i = 0; i < 3; count *= extents[i++])
        if (count == 1)
            stride = stride_of(extents[i], strides[i]);
        else if (extents[i] > 1 && strides[i] != count * stride)
            return -1;
    return stride;
}

/* -1 where its pixels are not evenly spaced. */
static inline int64_t pixel_stride(const struct contraction_tensor *tensor)
{
    const int64_t *dims = tensor->dims, *strides = tensor->strides;
    return joined_stride((int64_t[]){dims[3], dims[2], dims[0]},
                         (int64_t[]){strides[3], strides[2], strides[0]});
}

/* Along one filter's channels and then its taps; -1 where they are not evenly spaced. */
static inline int64_t filter_stride(const struct contraction_tensor *w)
{
    return joined_stride((int64_t[]){w->dims[1], w->dims[3], w->dims[2]},
                         (int64_t[]){w->strides[1], w->strides[3], w->strides[2]});
}

static inline bool meets_padding(const struct conv_description *conv, int axis)
{
    int64_t last = (conv->y.dims[2 + axis] - 1) * conv->stride[axis] +
                   (conv->w.dims[2 + axis] - 1) * conv->dilation[axis] - conv->before[axis];
    return conv->before[axis] > 0 || last >= conv->x.dims[2 + axis];
}

/* Whether ints hold its offsets, with room for the windows and tiles that reach past an end. */
static inline bool has_small_offsets(const struct plan_step *step)
{
    struct contraction_views views = contraction_views(step);
    for (int i = 0; i < views.count; i++) {
        uint64_t extent = plan_extent(4, views.items[i].dims, views.items[i].strides);
        if (!extent || extent > INT32_MAX / 4)
            return false;
    }
    return true;
}

#endif
