/* What a generated epilogue adds to a wgmma kernel. All take a problem with one. */
#ifndef COMPILER_CODEGEN_WGMMA_WGMMA_GENERATED_H
#define COMPILER_CODEGEN_WGMMA_WGMMA_GENERATED_H

#include "base/text.h"
#include "compiler/codegen/wgmma/wgmma_tiling.h"
#include "runtime/generated/launch.h"

/* Whether its registers fit beside the accumulators, and no subtile cuts a window or a segment of its sums.
 */
bool wgmma_generated_fits(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling);
int64_t wgmma_generated_shared_bytes(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling);

/* For each of a thread's accumulators. */
double wgmma_generated_cycles(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling,
                              const struct kernel_costs *costs);
/* What the epilogue loads and stores, as a multiple of the result's bytes. */
double wgmma_generated_traffic(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling);

/* What wgmma_generated_epilogue.cuh is given. */
void wgmma_define_generated(struct text *text, const struct wgmma_problem *problem,
                            const struct wgmma_tiling *tiling);
/* Adds the workspace and the second kernel that its sums need. */
void wgmma_launch_generated(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling,
                            struct generated_launch *launch);

static inline bool wgmma_has_narrow_residual(const struct wgmma_problem *problem,
                                             const struct wgmma_tiling *tiling)
{
    return problem->generated && tiling->narrows && problem->generated->narrowing.residual >= 0;
}

#endif
