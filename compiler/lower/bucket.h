#ifndef COMPILER_LOWER_BUCKET_H
#define COMPILER_LOWER_BUCKET_H

#include "ir/graph.h"
#include "runtime/plan/plan.h"

/* Gives a program that has the graph's inputs and outputs a copy of its bucket, if it has one. */
void program_take_bucket(struct plan_program *program, const struct graph *graph, struct arena *arena);

#endif
