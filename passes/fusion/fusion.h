/* Fusion: which nodes share a launch, and which values reach memory.
 *
 * Some nodes are *roots*: each is computed once, by one launch. Every other node is computed again, in
 * registers, wherever a root needs it. A root is stored only if a later launch or an output reads it. */
#ifndef PASSES_FUSION_FUSION_H
#define PASSES_FUSION_FUSION_H

#include "passes/context.h"

/* A concatenation of this many parts or more is a root. */
enum { CONCAT_PARTS = 32 };

struct member {
    const struct node *node;
    bool kept_only; /* it has one value for each position on the axes that are not reduced */
    int phase;      /* how many reductions, one after another, it must wait for */
    /* In a matrix-vector kernel: the column whose thread computes the first element of each row, unless it
     * has an element for each pair of columns; and how far apart it needs a tile's two runs, or 0. */
    int64_t first_column, partner;
    bool takes_pairs;
};

/* A library call with its results, or the roots that a loop kernel computes in one iteration space. */
struct group {
    LIST(struct member) members; /* roots, operands first */
    struct type space;           /* without axes of size 1 */
    int8_t order[MAX_RANK];      /* its axes as they lie in memory, outermost first */
    unsigned reduced;            /* bit i is axis i */
    int n_reductions;
    bool only_reads;   /* it stores nothing: a scan of the guard, whose one member is in memory already */
    bool only_updates; /* it is pointwise, and only updates states, prepares parameters or ends gradients */
    bool revisits;     /* it walks the reduced axes again once a reduction is known, as softmax does */
};

/* One group, or the independent groups of a multi-tensor update. */
struct launch {
    LIST(const struct group *) groups;
};

struct fusion {
    LIST(struct launch) launches; /* in an order that they can run in */
    size_t n_forward_launches;    /* all of them, unless a backward pass runs apart */
    LIST(struct group) groups;
    int *group_of;           /* by node id; -1 where no launch computes the node once */
    bool *stored;            /* by node id; leaves and in-place concats too */
    struct placement *homes; /* by node id; a next value lies in its state */
};

void fuse(struct graph *graph, const struct pass_context *context, struct fusion *fusion);
void fusion_release(struct fusion *fusion);
/* One comment line for each launch. */
void fusion_print(const struct fusion *fusion, struct text *out);

/* A reduction long enough to be spread over threads. A shorter one is a loop inside a thread. */
bool is_parallel_reduction(const struct node *node);
/* A depthwise convolution or one of its gradients, whose threads take tiles of pixels. It opens a group. */
bool is_tiled_depthwise(const struct node *node);
/* The two kernels of a decoder's step, which open groups too. */
static inline bool is_matvec(const struct node *node)
{
    return node->op == OP_MATMUL && node->attributes.matmul.is_matvec;
}

static inline bool is_cache_attention(const struct node *node)
{
    return node->op == OP_ATTENTION && node->in_loop_kernel;
}

static inline bool has_decoding_kernel(const struct node *node)
{
    return is_matvec(node) || is_cache_attention(node);
}

/* A constant of one element, which kernels hold in their source. */
bool is_literal(const struct node *node);

#endif
