#include "compiler/codegen/loops/launch_shape.h"

#include "base/memory.h"

#include <string.h>

static const struct launch_shape shapes[] = {
    {"unroll 2", SCHEDULE_POINTWISE, .unroll = 2},
    {"unroll 4", SCHEDULE_POINTWISE, .unroll = 4},
    {"unroll 1", SCHEDULE_POINTWISE, .unroll = 1},
    {"unroll 8", SCHEDULE_POINTWISE, .unroll = 8},
    {"half the threads", SCHEDULE_POINTWISE, .thread_halves = 1},
    {"half a row's threads", SCHEDULE_ROWS, .thread_halves = 1},
    {"twice a row's threads", SCHEDULE_ROWS, .thread_halves = -1},
    {"half a row's threads, unroll 8", SCHEDULE_ROWS, .unroll = 8, .thread_halves = 1},
    {"rows, unroll 2", SCHEDULE_ROWS, .unroll = 2},
    {"rows, unroll 8", SCHEDULE_ROWS, .unroll = 8},
    {"width 16, 2 blocks an SM", SCHEDULE_COLUMNS, .width = 16, .blocks = 2},
    {"width 8, 4 blocks an SM, unroll 4", SCHEDULE_COLUMNS, .unroll = 4, .width = 8, .blocks = 4},
    {"width 8, 3 blocks an SM, unroll 2", SCHEDULE_COLUMNS, .unroll = 2, .width = 8, .blocks = 3},
    {"width 8, 2 blocks an SM", SCHEDULE_COLUMNS, .width = 8, .blocks = 2},
    {"width 16, 4 blocks an SM, unroll 2", SCHEDULE_COLUMNS, .unroll = 2, .width = 16, .blocks = 4},
    {"width 4, 2 blocks an SM", SCHEDULE_COLUMNS, .width = 4, .blocks = 2},
    {"4 channels by 8 pixels", SCHEDULE_DEPTHWISE, .channels = 4, .pixels = 8},
    {"2 channels by 16 pixels", SCHEDULE_DEPTHWISE, .channels = 2, .pixels = 16},
    {"4 channels by 16 pixels", SCHEDULE_DEPTHWISE, .channels = 4, .pixels = 16},
    {"8 channels by 8 pixels", SCHEDULE_DEPTHWISE, .channels = 8, .pixels = 8},
    {"2 channels by 32 pixels", SCHEDULE_DEPTHWISE, .channels = 2, .pixels = 32},
};

const struct launch_shape *launch_shape_at(size_t index)
{
    return index < COUNT_OF(shapes) ? &shapes[index] : NULL;
}

const struct launch_shape *launch_shape_named(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        if (!strcmp(shapes[i].name, name))
            return &shapes[i];
    return NULL;
}
