/* Times a contraction and its loop kernel, one after the other, against kernels that do both. */
#ifndef COMPILER_AUTOTUNE_EPILOGUE_TIMING_H
#define COMPILER_AUTOTUNE_EPILOGUE_TIMING_H

#include "compiler/autotune/epilogues.h"
#include "runtime/message.h"

struct fused_way {
    struct plan_step step; /* with its choice, its workspace's size and the number of its operands */
    double seconds;        /* 0 unless it ran, and gave what the two launches give */
    char failure[STEP_MESSAGE_BYTES];
};

struct epilogue_bench;

/* NULL after an error. */
struct epilogue_bench *epilogue_bench_create(const struct target *target, struct diag *diag);
/* Accepts NULL. */
void epilogue_bench_destroy(struct epilogue_bench *bench);

/* Sets each way's seconds or failure, and the seconds of the two launches, or 0 if they could not run. False
 * only when the GPU is lost. */
bool time_epilogue(struct epilogue_bench *bench, const struct epilogue_pair *pair, struct fused_way *ways,
                   size_t n_ways, double *separate_seconds, struct diag *diag);

#endif
