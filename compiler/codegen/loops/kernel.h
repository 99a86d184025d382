/* The kernel generator: one launch to the text of one kernel, in the dialect that is both CUDA and C. */
#ifndef COMPILER_CODEGEN_LOOPS_KERNEL_H
#define COMPILER_CODEGEN_LOOPS_KERNEL_H

#include "compiler/codegen/loops/launch_shape.h"
#include "passes/fusion/fusion.h"
#include "passes/precision/guard.h"

/* The words that one kernel sets for the guard: a value is out of range, an input may be too small, or a
 * check has failed. In FLAG_TINY, input i has byte i % 4. */
enum { FLAG_RANGE, FLAG_TINY, FLAG_CHECK, FLAGS_PER_SLOT = 4, FLAG_SLOT_BYTES = 16 };
enum { STAGE_THREADS = 256, MOST_LIBRARIES = 5 };

enum operand_role {
    OPERAND_TENSOR,   /* points at the node's first element */
    OPERAND_STATUS,   /* the word that reports a failed check */
    OPERAND_FLAGS,    /* the kernel's slot of those */
    OPERAND_PARTIALS, /* scratch, where blocks that share a reduction leave their parts */
    OPERAND_SCRATCH,  /* what one launch of a dedicated operation leaves for the next */
    OPERAND_COUNTERS  /* words that are zero before and after the launch */
};

struct kernel_operand { /* NOLINT(clang-analyzer-optin.performance.Padding): few exist at a time */
    enum operand_role role;
    const struct node *node;
    bool written;
    uint64_t bytes; /* that the kernel touches, at least */
    int number;     /* of a scratch buffer */
};

/* The messages of a program's run-time checks. Equal ones are listed once. */
struct checks {
    LIST(const char *) messages;
};

struct kernel {
    const char *text; /* from the parameter list on; equal for kernels that do the same */
    struct kernel_operand *operands;
    size_t n_operands;
    uint32_t blocks, threads, cluster;
    int resident;      /* as in the tiling */
    int pool_bytes;    /* of shared memory that a stage needs */
    int dynamic_bytes; /* of shared memory that the launch gives */
    bool cooperates;
    const char *libraries[MOST_LIBRARIES]; /* texts that its module must hold first, each once; then NULL */
    const char *schedule;                  /* in words */
};

struct kernel_context {
    const struct fusion *fusion;
    int multiprocessors;
    bool has_clusters;
    struct checks *checks;
    struct arena *arena;              /* takes the kernel and the checks' messages */
    const struct node_watch *watches; /* by node id; NULL without a guard */
    /* A stage of the guard's fallback instead of a kernel: a function of (operands, block) for STAGE_THREADS
     * threads, whose shared memory is `pool`. */
    bool is_stage;
    const struct launch_shape *shape; /* NULL for the estimated one */
    const struct node *sizes;         /* SIZES_INPUT; NULL without ranges */
};

struct kernel generate_kernel(const struct launch *launch, const struct kernel_context *context);
/* Its text under a name and its launch bounds, as a module holds it. */
const char *kernel_definition(const struct kernel *kernel, const char *name, struct arena *arena);

#endif
