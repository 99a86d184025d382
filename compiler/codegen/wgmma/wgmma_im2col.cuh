/* A convolution's input as the matrix of an implicit GEMM, for both wgmma kernels. Given:
 *
 *     IN_CHANNELS, OUT_CHANNELS, GROUPS, OUT_HEIGHT, OUT_WIDTH, FILTER_HEIGHT, FILTER_WIDTH,
 *     STRIDE_Y, STRIDE_X, DILATION_Y, DILATION_X, PAD_TOP, PAD_LEFT
 *     USES_IM2COL, USES_PATCH    how the input is loaded; with neither, it is a plain matrix
 *
 * A tap is one position of the filter, counted row by row. */
#include "compiler/codegen/device/tma.cuh"

enum {
    TAPS = FILTER_HEIGHT * FILTER_WIDTH,
    GROUP_INPUTS = IN_CHANNELS / GROUPS,
    GROUP_OUTPUTS = OUT_CHANNELS / GROUPS
};

/* The first input channel of an output channel's group. */
DEVICE int group_start(unsigned output)
{
    return GROUPS == 1 ? 0 : output / GROUP_OUTPUTS * GROUP_INPUTS;
}

/* A tile of output channels reads only a window of the input's: those of the groups that it meets. */
DEVICE int window_start(unsigned first_output)
{
    return group_start(first_output) & ~7;
}

/* Loads 64 channels of the input that one tap meets at a run of consecutive output pixels. */
DEVICE void load_run(unsigned to, map_handle map, unsigned mbarrier, short multicast, int channel,
                     unsigned pixel, unsigned tap)
{
    if (!USES_IM2COL) {
        tma_load_2d(to, map, mbarrier, multicast, channel, pixel);
        return;
    }
    int x = (int)(pixel % OUT_WIDTH) * STRIDE_X - PAD_LEFT;
    int y = (int)(pixel / OUT_WIDTH % OUT_HEIGHT) * STRIDE_Y - PAD_TOP;
    short right = tap % FILTER_WIDTH * DILATION_X, down = tap / FILTER_WIDTH * DILATION_Y;
    tma_load_im2col(to, map, mbarrier, multicast, channel, x, y, pixel / (OUT_WIDTH * OUT_HEIGHT), right,
                    down);
}
