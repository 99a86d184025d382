/* The first half of fusion: which nodes are roots, and what each of them reads. */
#ifndef PASSES_FUSION_ROOTS_H
#define PASSES_FUSION_ROOTS_H

#include "passes/fusion/fusion.h"

enum role {
    ROLE_INLINE,
    ROLE_SHARED,   /* a root because it is used more than once; it could be recomputed instead */
    ROLE_ROOT,     /* a reduction, or the end of an expression that has grown too large */
    ROLE_IN_MEMORY /* a library, an output or the absence of fusion needs it there */
};

/* The path from a root down to a source does not keep each element in its place. */
static const unsigned UNALIGNED = ~0u;

/* A root or a leaf that a root's expression reads. */
struct source {
    const struct node *node;
    unsigned axes;      /* those of the reader's space that the source's own axes run along, or UNALIGNED */
    double evaluations; /* how many of its elements are fetched, repeats included */
};

struct expression {
    LIST(struct source) sources;
    int n_operations;
    bool loops, looks_up;
};

struct roots {
    enum role *roles;     /* by node id */
    bool *recomputed;     /* by node id: shared, but cheaper to compute again than to store */
    struct visit *visits; /* scratch for read_expression */
    int stamp;
};

void roots_create(size_t count, struct roots *roots);
void roots_release(struct roots *roots);
/* Sets every role, minding `recomputed`. */
void choose_roots(const struct graph *graph, const struct pass_context *context, struct roots *roots);
/* The caller frees sources.items. */
struct expression read_expression(struct roots *roots, const struct node *root);

/* By id, the nodes but views that read a table which a put overwrites, the put too. The caller frees. */
bool *find_table_readers(const struct graph *graph);

/* The root itself, the operand of a parallel reduction, or the values of a put. */
const struct node *walked_by(const struct node *root);
/* The root's iteration space: the shape of that, without axes of size 1. */
struct type space_of(const struct node *root);
/* Renumbers a set of a type's axes for the same type without its axes of size 1. */
unsigned squeeze_axes(const struct type *type, int64_t axes);

#endif
