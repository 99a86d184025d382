/* From a model file to a plan, for every client: the commands, the benchmarks and the tests.
 *
 *     driver_load      frontend, then the passes up to autodiff  ->  source graph
 *     driver_compile   simplify, calibrate, the other passes, lower  ->  plan
 *
 * A plan with several entry points or shapes starts from outline_model. Each of its programs then takes
 * driver_load with its settings, and driver_compile_part in place of driver_compile. So only one graph's
 * weights are in memory at a time.
 */
#ifndef COMPILER_DRIVER_H
#define COMPILER_DRIVER_H

#include "compiler/analysis/calibration/calibrate.h"
#include "compiler/shapes/merger.h"
#include "compiler/shapes/outline.h"

/* Reads a model and differentiates a training step. Of `options`, only eager mode and the passes' switches
 * count. The caller destroys the graph. */
struct graph *driver_load(const char *path, const struct model_options *model,
                          const struct compile_options *options, struct diag *diag);

/* The graph is left unchanged. It must outlive the compilation. */
struct compilation *driver_compile(const struct graph *source, const struct compile_options *options,
                                   const struct calibration_request *request, struct diag *diag);

/* One plan for all the programs of an outline. It starts as zeros, but for `outline`. */
struct joint_compilation {
    const struct outline *outline;
    struct map agreed; /* the choices that the first graph makes for the others; see pass_agree */
    struct state_table states;
    struct quantized_error quantized; /* the largest of any program */
    struct merger merger;             /* has the plan, once every program is compiled */
};

/* The program to compile after `position` others. The first entry's largest shape comes first, since its
 * choices matter most. */
uint32_t driver_shape_order(const struct outline *outline, uint32_t position);
/* driver_compile for the next program in that order. It also copies the program into the joint plan. */
struct compilation *driver_compile_part(struct joint_compilation *joint, const struct graph *source,
                                        const struct compile_options *options,
                                        const struct calibration_request *request, struct diag *diag);
bool joint_compilation_is_complete(const struct joint_compilation *joint);
void joint_compilation_release(struct joint_compilation *joint);

#endif
