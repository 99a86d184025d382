/* The buffer behind each stored node. */
#include "base/bulk.h"
#include "compiler/lower/lowering.h"

#include "compiler/lower/bucket.h"
#include "ir/quantize.h"
#include "ir/recipe.h"

#include <stdlib.h>
#include <string.h>

struct lowering lowering_open(const struct graph *graph, const struct fusion *fusion,
                              const struct pass_context *passes, const struct compile_options *options,
                              struct compilation *compilation, struct shared_lowering *shared)
{
    return (struct lowering){graph,
                             fusion,
                             options,
                             passes,
                             compilation,
                             compilation->plan.programs,
                             .buffer_of = allocate(graph->nodes.count, sizeof(size_t)),
                             .shared = shared,
                             .noted = allocate(graph->nodes.count, sizeof(int))};
}

void lowering_release(struct lowering *lowering)
{
    if (lowering->guard.wide_graph)
        compilation_take_graph(lowering->compilation, lowering->guard.wide_graph);
    release_guard(&lowering->guard);
    tasks_release(&lowering->tasks);
    map_release(&lowering->kernel_sources);
    free(lowering->buffer_of);
    free(lowering->noted);
    free(lowering->kernels.items);
}

static uint64_t take_bytes(uint64_t *used, uint64_t size)
{
    uint64_t offset = *used;
    *used += (uint64_t)round_up((int64_t)size, PLAN_ALIGNMENT);
    return offset;
}

size_t add_buffer(struct lowering *lowering, enum plan_space space, uint64_t size)
{
    uint64_t *used = space == SPACE_IO      ? &lowering->program->io_bytes
                     : space == SPACE_STATE ? &lowering->state_bytes
                                            : NULL;
    LIST_PUSH(lowering->tasks.buffers,
              (struct buffer){size, space, space == SPACE_ARENA, used ? take_bytes(used, size) : 0});
    return lowering->tasks.buffers.count - 1;
}

/* Constants that give the same bytes, as a tied weight and its transpose may, are stored once. */
static size_t constant_buffer(struct lowering *lowering, const struct node *node)
{
    const struct tensor *value = &node->attributes.constant.value;
    int64_t key[4 + 2 * MAX_RANK] = {(int64_t)(intptr_t)value->data, value->type.dtype, node->type.dtype,
                                     recipe_base(lowering->graph, node)};
    int64_t *next = key + 4;
    for (int i = 0; i < node->type.rank; i++) {
        int axis = (int)node->order[i];
        if (node->type.dims[axis] != 1) {
            *next++ = node->type.dims[axis];
            *next++ = value->strides[axis];
        }
    }
    struct shared_lowering *shared = lowering->shared;
    uint64_t bytes = node_bytes(node, type_count(&node->type));
    void **slot = map_slot(&shared->constant_offsets, key, sizeof key);
    if (!*slot) {
        uint64_t offset = take_bytes(&shared->constant_bytes, bytes);
        LIST_PUSH(shared->constants, (struct stored_constant){node, offset});
        *slot = arena_copy(&shared->constant_offsets.keys, &offset, sizeof offset);
    }
    LIST_PUSH(lowering->tasks.buffers,
              (struct buffer){bytes, SPACE_CONSTANTS, false, *(const uint64_t *)*slot});
    return lowering->tasks.buffers.count - 1;
}

struct access tensor_access(struct lowering *lowering, const struct type *type,
                            const struct placement *placement, bool written)
{
    const struct node *base = placement->base;
    size_t *buffer = &lowering->buffer_of[base->id], size = dtype_size(type->dtype);
    if (!*buffer)
        *buffer = 1 + (base->op == OP_CONSTANT ? constant_buffer(lowering, base)
                                               : add_buffer(lowering, SPACE_ARENA, type_bytes(&base->type)));
    if (node_is_packed(base))
        return (struct access){*buffer - 1, (uint64_t)placement->offset / 2,
                               node_bytes(base, placement->offset % 2 + placement_span(type, placement)),
                               written};
    return (struct access){*buffer - 1, (uint64_t)placement->offset * size,
                           (uint64_t)placement_span(type, placement) * size, written};
}

static struct plan_tensor place_tensor(struct lowering *lowering, const char *name, const struct node *node)
{
    size_t buffer = add_buffer(lowering, SPACE_IO, type_bytes(&node->type));
    struct plan_tensor tensor = {arena_format(&lowering->compilation->arena, "%s", name), node->type.dtype,
                                 node->type.rank, .offset = lowering->tasks.buffers.items[buffer].offset};
    memcpy(tensor.dims, node->type.dims, sizeof tensor.dims);
    lowering->buffer_of[node_under_views(node)->id] = buffer + 1;
    return tensor;
}

void place_inputs_and_outputs(struct lowering *lowering)
{
    const struct graph *graph = lowering->graph;
    struct plan_program *program = lowering->program;
    struct arena *arena = &lowering->compilation->arena;
    program->n_inputs = (uint32_t)graph->inputs.count;
    program->n_outputs = (uint32_t)graph_count_results(graph);
    program->inputs = arena_allocate(arena, program->n_inputs, sizeof(struct plan_tensor));
    program->outputs = arena_allocate(arena, program->n_outputs, sizeof(struct plan_tensor));
    for (uint32_t i = 0; i < program->n_inputs; i++)
        program->inputs[i] = place_tensor(lowering, graph->inputs.items[i]->name, graph->inputs.items[i]);
    for (uint32_t i = 0; i < program->n_outputs; i++)
        program->outputs[i] =
            place_tensor(lowering, graph->outputs.items[i].name, graph->outputs.items[i].node);
    program_take_bucket(program, graph, arena);
}

struct plan_operand operand_of(const struct lowering *lowering, const struct access *access)
{
    const struct buffer *buffer = &lowering->tasks.buffers.items[access->buffer];
    return (struct plan_operand){(enum plan_space)buffer->space, access->written,
                                 buffer->offset + access->offset, access->size};
}

void *zeroed_bytes(struct lowering *lowering, struct plan_bytes *bytes, uint64_t size, struct diag *diag)
{
    void *data = bulk_allocate(size);
    if (!data) {
        diag_error(diag, "out of memory: the plan's weights need %llu bytes", (unsigned long long)size);
        return NULL;
    }
    arena_adopt(&lowering->compilation->arena, data, bulk_free);
    *bytes = (struct plan_bytes){data, size};
    return data;
}
