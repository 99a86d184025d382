/* What may share a launch with a depthwise convolution. */
#ifndef PASSES_FUSION_DEPTHWISE_H
#define PASSES_FUSION_DEPTHWISE_H

#include "passes/fusion/roots.h"

/* Whether the group of a depthwise convolution can take a member that fits its space. `reduced` has the axes
 * that the member reduces, and `expressions` is by node id. */
bool depthwise_takes(const struct group *group, const struct member *member, unsigned reduced,
                     const struct expression *expressions);

#endif
