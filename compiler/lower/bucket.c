#include "compiler/lower/bucket.h"

#include <string.h>

void program_take_bucket(struct plan_program *program, const struct graph *graph, struct arena *arena)
{
    if (!graph->bucket)
        return;
    struct bucket *bucket = &program->bucket;
    *bucket = graph->bucket->bucket;
    bucket->ranges = arena_copy(arena, bucket->ranges, bucket->n_ranges * sizeof *bucket->ranges);
    bucket->formulas = arena_copy(arena, bucket->formulas, bucket->n_formulas * sizeof *bucket->formulas);
    for (uint32_t i = 0; i < program->n_inputs; i++)
        memcpy(program->inputs[i].words, graph->bucket->inputs[i].words, sizeof program->inputs[i].words);
    for (size_t i = 0; i < graph->bucket->n_outputs; i++)
        memcpy(program->outputs[i].words, graph->bucket->outputs[i].words, sizeof program->outputs[i].words);
    program->inputs[program->n_inputs - 1].holds_sizes = true;
}
