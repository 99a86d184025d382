/* What the parts of the generator share: a node's value at a position, and the loads and stores beneath it.
 */
#ifndef COMPILER_CODEGEN_LOOPS_EMITTER_H
#define COMPILER_CODEGEN_LOOPS_EMITTER_H

#include "compiler/codegen/loops/index.h"
#include "compiler/codegen/loops/kernel.h"

/* One index for each axis of a node. Entries past its rank are NULL. */
struct position {
    const struct index *at[MAX_RANK];
};

/* A position may lie outside its tensor where this does not hold. Loads are then skipped, and the value is
 * junk. */
struct guard {
    struct value holds;
    const struct guard *outer;
};

/* A load or a store, as the choice of a tiling sees it. */
struct traffic {
    const struct node *node;
    const struct index *address;
    double repeats; /* for each element, by the loops around it */
};

struct operands {
    LIST(struct kernel_operand) list;
};

struct input_peak {
    const struct node *node;
    const char *peak;
};

/* The names of a thread's registers for the guard; NULL until one is needed. */
struct watched {
    const char *poison; /* NaN once a loaded value is not finite */
    const char *peak;   /* the largest magnitude that it has stored in FP16 */
    LIST(struct input_peak) inputs;
};

/* Where a load or a store goes. */
struct place {
    const char *pointer;
    const struct index *address; /* of the first element, if `run` is more than 1 */
    int run;                     /* how many elements one access moves */
    bool inside;                 /* whatever the guards say */
};

struct emitter {
    struct writer writer;
    const struct kernel_context *context;
    const struct group *group;
    const struct guard *guard; /* NULL where every position is inside */
    struct map values;
    struct operands *operands;
    LIST(struct traffic) traffic;
    struct watched watched;
    int rereads_before; /* a member of an earlier phase than this is loaded from where the thread stored it */
    bool loops;         /* some element takes a loop of its own */
    double repeats;     /* the steps of the open loops of that kind, multiplied */
    bool predicates_loads; /* guarded loads are many, and must all be in flight together */

    /* For an epilogue, which loads and computes in different functions. `fetch` gives a load's element as it
     * is stored, and has the guard's condition if that matters. */
    struct value (*fetch)(struct emitter *emitter, const struct node *node, const struct place *place,
                          struct value condition);
    const char *operand_prefix;
    /* For a schedule that keeps some nodes in shared memory. Gives no text for the others. */
    struct value (*held)(struct emitter *emitter, const struct node *node, const struct position *position);
};

/* value.c */
struct value node_value(struct emitter *emitter, const struct node *node, const struct position *position);
/* From now on this is the reduction's value, wherever it is asked for. */
void set_reduction_value(struct emitter *emitter, const struct node *node, struct value value);
/* The same for any other node, at one position. */
void set_node_value(struct emitter *emitter, const struct node *node, const struct position *position,
                    struct value value);

/* Narrows a guard to where `index` is in [begin, end). Returns false where it never is. Start from
 * (struct guard){.outer = emitter->guard}; the guard has no text as long as it excludes nothing. */
bool narrow_guard(struct emitter *emitter, struct guard *guard, const struct index *index, int64_t begin,
                  int64_t end);
/* The node's value where the guard holds, and `otherwise` elsewhere, as the C type of `result`. */
struct value guarded_value(struct emitter *emitter, struct guard guard, const struct node *node,
                           const struct position *position, enum dtype result, struct value otherwise);

/* Fails the run where `active` is true, or has no text, and `holds` is not. The message must last as long as
 * the context's arena. */
void report_unless(struct emitter *emitter, struct value holds, struct value active, const char *message);

/* arithmetic.c */
const char *compute_type(enum dtype dtype); /* "float" for f16, "int" for u8 */
struct value float_literal(struct writer *writer, enum dtype dtype, double value);
struct value constant_literal(struct writer *writer, const struct node *constant);
struct value elementwise_value(struct writer *writer, const struct node *node, const struct value *operands);
/* For a reduction, window, scan or contraction: the value that it starts from, and two values combined. */
const char *identity_of(struct writer *writer, const struct node *node);
const char *combination(struct writer *writer, const struct node *node, const char *a, const char *b);
/* An integer result, wrapped to the node's width. */
struct value wrapped(struct writer *writer, const struct node *node, struct value value);

/* loops.c: windows, scans, short reductions, and the contractions that no library runs. */
struct value loop_value(struct emitter *emitter, const struct node *node, const struct position *position);

/* segments.c: two of loop_value's cases. `per_element` says whether a vector's elements may differ. */
struct value segment_value(struct emitter *emitter, const struct node *node, const struct position *position,
                           bool per_element);
struct value search_value(struct emitter *emitter, const struct node *node, const struct position *position,
                          bool per_element);

/* watch.c: the first two do nothing for a node that the guard does not watch. */
void watch_load(struct emitter *emitter, const struct node *node, const struct position *position,
                struct value value);
/* The position may be NULL for a node that is computed whole. */
void watch_store(struct emitter *emitter, const struct node *node, const struct position *position,
                 struct value value, struct value condition);
/* Raises the kernel's flags. Call it wherever a thread may end. */
void report_watches(struct emitter *emitter);

/* access.c */
const char *storage_type(enum dtype dtype);
/* The name of the kernel's parameter for an operand. */
const char *operand_name(struct emitter *emitter, struct kernel_operand operand);
/* Between a vector's array and memory. */
void move_runs(struct writer *writer, const struct place *place, enum dtype dtype, const char *array,
               struct value needs, struct value condition, bool storing);
struct value load(struct emitter *emitter, const struct node *node, const struct position *position);
/* `condition` is the same for a whole vector, and has no text where the store is certain. */
void store(struct emitter *emitter, const struct node *node, const struct position *position,
           struct value value, struct value condition);

#endif
