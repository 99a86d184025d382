/* A step as the wgmma kernels see it: a forward convolution from pixels to pixels, with channels innermost.
 * A matmul is one row of pixels under a 1x1 filter, and a data gradient has its filter flipped.
 *
 * A strided data gradient is several such convolutions of stride 1, its *phases*. Each takes every stride-th
 * tap, and gives every stride-th pixel. */
#ifndef COMPILER_CODEGEN_WGMMA_WGMMA_PROBLEM_H
#define COMPILER_CODEGEN_WGMMA_WGMMA_PROBLEM_H

#include "base/memory.h"
#include "compiler/codegen/epilogue.h"
#include "runtime/plan/plan.h"

enum { WGMMA_STEP_K = 64, WGMMA_ROW_BYTES = 128, WARPGROUP_THREADS = 128 };

/* How the input is loaded; see wgmma_kernel.cuh. */
enum wgmma_input {
    INPUT_MATRIX,
    INPUT_IM2COL, /* each tap's pixels are loaded anew */
    INPUT_PATCH   /* a rectangle of one image is loaded once, for all taps */
};

/* Pairs are height, then width. Strides count elements. */
struct wgmma_image {
    int64_t channels, size[2], strides[2], image_stride;
};

struct wgmma_problem {
    struct contraction_epilogue epilogue;
    struct contraction_factors factors;         /* of E4M3, whose input channels the rest counts in pairs */
    const struct generated_epilogue *generated; /* what follows that; may be NULL */
    struct live_count live;                     /* of the pixels, or with patches of the images */
    bool bf16, constant_weights, has_prologue;
    bool plain; /* a product of matrices: no filter, stride or padding, and evenly spaced pixels */
    /* The weights are the result, from the input and the gradient of the output. */
    bool filter_gradient, gradient_first, f32_result;
    bool flipped;
    bool weights_per_image;  /* a batch of matmuls. Each is an image of one row, and tap_stride parts their
                                weights. */
    bool weights_transposed; /* their innermost axis is the output channel */
    int64_t images, groups;
    struct wgmma_image in, out;
    int64_t filter[2], stride[2], dilation[2], before[2], after[2];
    int64_t phases[2], stored_filter[2]; /* `filter` is one phase's */
    int64_t tap_stride, outer_stride;    /* of the weights; the outer axis is the other channel */
};

/* False for a step that TMA cannot address, or whose result is not in 16 bits. */
bool wgmma_problem_of(const struct plan_step *step, struct wgmma_problem *problem);

/* Whether the output can be cut into runs of pixels, whose input TMA gathers. */
bool wgmma_has_runs(const struct wgmma_problem *problem);

/* The most input channels that one tile of so many output channels reads, from the start of its first group
 * on, rounded down to 16 bytes. With one group, that is all of them. */
int64_t wgmma_window(const struct wgmma_problem *problem, int64_t tile_channels);

static inline int64_t wgmma_taps(const struct wgmma_problem *problem)
{
    return problem->filter[0] * problem->filter[1];
}

static inline int64_t wgmma_phases(const struct wgmma_problem *problem)
{
    return problem->phases[0] * problem->phases[1];
}

/* The result's height or width in one phase. */
static inline int64_t wgmma_phase_size(const struct wgmma_problem *problem, int axis)
{
    return divide_up(problem->out.size[axis], problem->phases[axis]);
}

static inline int64_t wgmma_pixels(const struct wgmma_problem *problem)
{
    return problem->images * problem->out.size[0] * problem->out.size[1];
}

/* How far the filter's last tap lies from its first. */
static inline int64_t wgmma_reach(const struct wgmma_problem *problem, int axis)
{
    return (problem->filter[axis] - 1) * problem->dilation[axis];
}

#endif
