#ifndef FRONTEND_EINSUM_H
#define FRONTEND_EINSUM_H

#include "ir/build.h"

/* As NumPy's einsum. It follows the rules of ir/build.h. */
struct node *compose_einsum(struct graph *graph, const char *equation, struct node *const *operands,
                            int count);

#endif
