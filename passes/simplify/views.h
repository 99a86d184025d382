/* The simplify pass's rules for chains of views. */
#ifndef PASSES_SIMPLIFY_VIEWS_H
#define PASSES_SIMPLIFY_VIEWS_H

#include "ir/graph.h"

/* A shorter chain with the same elements, or NULL. */
struct node *simplify_view(struct graph *graph, struct node *node);

#endif
