/* From fused groups to a plan's steps, buffers, constants and modules. */
#ifndef COMPILER_LOWER_LOWERING_H
#define COMPILER_LOWER_LOWERING_H

#include "base/map.h"
#include "compiler/codegen/guard/fallback.h"
#include "compiler/lower/compilation.h"
#include "passes/schedule/tasks.h"

struct stored_constant {
    const struct node *node;
    uint64_t offset;
};

typedef LIST(struct plan_operand) operand_list;

struct kernel_source {
    const char *name, *text;
    uint32_t module;
    const char *libraries[MOST_LIBRARIES];
};

/* The `launch` of a task that the guard adds, or that is not the last of its dedicated operation. */
#define NO_LAUNCH SIZE_MAX

/* What a program shares with its FP32 fallback. */
struct shared_lowering {
    struct checks checks;
    LIST(struct stored_constant) constants;
    struct map constant_offsets;
    uint64_t constant_bytes;
};

struct guard_lowering {
    struct node_watch *watches; /* by node id; NULL in a program without a guard */
    size_t *last_writer;   /* by node id: the last launch, plus one, that writes into the node's buffer */
    size_t n_scans, flags; /* the second is the buffer of all kernels' flags */
    LIST(size_t) scanned_outputs; /* by the guard's own kernel */
    int n_slots;
    uint32_t last_flagging_step; /* plus one */
    struct graph *wide_graph;
    struct plan_program wide;
};

/* Step i is task i, and its operands are that task's first accesses. */
struct lowering {
    const struct graph *graph;
    const struct fusion *fusion;
    const struct compile_options *options;
    const struct pass_context *passes;
    struct compilation *compilation;
    struct plan_program *program;
    struct tasks tasks;
    size_t *buffer_of; /* by node id, plus one; 0 until the node has a buffer */
    struct shared_lowering *shared;
    struct guard_lowering guard;
    struct fallback *fallback;                /* takes the steps as stages, if this is the FP32 fallback */
    uint64_t state_bytes, filled_state_bytes; /* the states past the second start as zeros */

    const struct launch_shape **shapes; /* by launch; NULL where none is tuned */
    LIST(struct kernel_source *) kernels;
    struct map kernel_sources;
    size_t module_bytes, module_kernels; /* of the last module */
    size_t *fused_launches; /* by launch: the contraction's, plus one, whose epilogue it became */
    int *noted;             /* by node id: the last step, plus one, whose notes covered it */
};

/* buffers.c */
struct lowering lowering_open(const struct graph *graph, const struct fusion *fusion,
                              const struct pass_context *passes, const struct compile_options *options,
                              struct compilation *compilation, struct shared_lowering *shared);
void lowering_release(struct lowering *lowering);
size_t add_buffer(struct lowering *lowering, enum plan_space space, uint64_t size);
/* The bytes that a tensor of this type touches at this placement. */
struct access tensor_access(struct lowering *lowering, const struct type *type,
                            const struct placement *placement, bool written);
void place_inputs_and_outputs(struct lowering *lowering);
/* Once the buffers have their offsets. */
struct plan_operand operand_of(const struct lowering *lowering, const struct access *access);
/* Zero-filled bytes that the compilation owns; NULL after an error. */
void *zeroed_bytes(struct lowering *lowering, struct plan_bytes *bytes, uint64_t size, struct diag *diag);

/* constants.c */
/* A constant's or state's value, in its stored type and order. */
void write_leaf(const struct node *leaf, void *bytes);
bool write_constants(struct lowering *lowering, struct diag *diag);

/* states.c */
void place_states(struct lowering *lowering);
/* In its place, for a graph that lists the same states as the lender's. */
void borrow_states(struct lowering *lowering, const struct lowering *lender);
bool write_states(struct lowering *lowering, struct diag *diag);

/* steps.c: one step and one task for each group, then what scheduling and memory planning add to them. */
bool make_steps(struct lowering *lowering, struct diag *diag);
void arrange_steps(struct lowering *lowering);
/* Before those two, and once the guard is open. Without it, loop kernels keep their estimated shapes. */
bool shape_launches(struct lowering *lowering, const struct select_options *options, struct diag *diag);
/* Their parts. `step` is the program's next, and has its label. */
void lower_loop_kernel(struct lowering *lowering, const struct launch *launch, struct plan_step *step,
                       struct task *task);
struct kernel_context kernel_context_of(struct lowering *lowering);
void append_step(struct lowering *lowering, struct task *task);

/* guard.c, in the order of their use. The first decides whether the program gets a guard. */
void open_guard(struct lowering *lowering, const struct input_range *ranges);
/* Where a step raises its flags, or reports its failed checks. */
struct access flag_access(struct lowering *lowering, uint32_t step, bool for_checks);
/* Adds the scans of the tensors that are complete once so many launches have been lowered. */
void add_scans(struct lowering *lowering, size_t launches_done);
bool make_guard(struct lowering *lowering, struct diag *diag);
/* Once memory is planned. */
void add_guard_task(struct lowering *lowering);
void release_guard(struct guard_lowering *guard);

/* epilogues.c: between the contractions' choices and arrange_steps. */
bool fuse_epilogues(struct lowering *lowering, const struct select_options *options, struct diag *diag);

/* halves.c: once the steps are arranged. */
void cut_into_halves(struct lowering *lowering);

/* modules.c */
const struct kernel_source *add_kernel(struct lowering *lowering, const struct kernel *kernel,
                                       const char *label);
/* A kernel whose source is a whole module. Returns the module's number. */
uint32_t add_module(struct lowering *lowering, const char *name, const char *source);
void write_modules(struct lowering *lowering);

/* prepare.c: sets plan->prepare, once every constant has its place. It uses up the graph's recipes. */
bool make_prepare(struct lowering *lowering, struct diag *diag);

/* notes.c: sets the step's label and notes. `schedule` is NULL for a library call. */
void explain_step(struct lowering *lowering, const struct launch *launch, const char *schedule,
                  struct plan_step *step);

#endif
