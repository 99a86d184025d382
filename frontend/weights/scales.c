/* The FP8 weights of a checkpoint, which stand for their values times their scales. */
#include "frontend/weights/weights.h"
#include "ir/quantize.h"
#include "ir/reference/evaluate.h"

#include <stdlib.h>

enum { USUAL_BLOCK = 128 };

/* How many elements of an axis share each of its scales; 0 if no size fits. Only the usual blocks may be
 * ragged, since a file does not say how large they are. */
static int64_t block_size(int64_t size, int64_t n_scales)
{
    if (n_scales > 1 && divide_up(size, USUAL_BLOCK) == n_scales)
        return USUAL_BLOCK;
    return n_scales && size % n_scales == 0 ? size / n_scales : 0;
}

/* The scales as a matrix: for blocks of rows, and of columns. */
static struct type scale_grid(const struct type *scales)
{
    int64_t rows = scales->rank ? scales->dims[0] : 1;
    return (struct type){DTYPE_F32, 2, {rows, rows ? type_count(scales) / rows : 0}};
}

bool scales_fit(const struct type *scales, const struct type *weight)
{
    struct type grid = scale_grid(scales);
    return dtype_is_float(scales->dtype) &&
           (type_count(scales) == 1 ||
            (weight->rank && block_size(weight->dims[0], grid.dims[0]) &&
             (grid.dims[1] == 1 || (weight->rank == 2 && block_size(weight->dims[1], grid.dims[1])))));
}

/* Blocks of rows are spelled out, which leaves groups along the columns. */
static struct node *build_scaled(struct graph *graph, struct node *codes, const struct tensor *scales)
{
    if (!scales->data || type_count(&scales->type) == 1) {
        double scale = scales->data ? tensor_float_at(scales, 0) : 1;
        return build_dequantize(graph, codes, (struct quantization){build_scalar(graph, DTYPE_F32, scale)});
    }
    struct type grid = scale_grid(&scales->type);
    int64_t rows = codes->type.dims[0], columns = grid.dims[1],
            height = MAX(block_size(rows, grid.dims[0]), 1);
    float *values = arena_allocate(&graph->arena, (size_t)(rows * columns), sizeof *values);
    for (int64_t i = 0; i < rows * columns; i++)
        values[i] = (float)tensor_float_at(scales, i / columns / height * columns + i % columns);
    bool grouped = columns > 1;
    struct tensor all =
        tensor_wrap(&(struct type){DTYPE_F32, 1 + grouped, {rows, grouped ? columns : 0}}, values);
    return build_dequantize(graph, codes,
                            (struct quantization){build_constant(graph, &all), NULL, grouped,
                                                  grouped ? block_size(codes->type.dims[1], columns) : 0});
}

bool weight_widen(const struct weight *weight, struct arena *arena, struct diag *diag)
{
    struct tensor *value = &weight->node->attributes.constant.value, exact = {0};
    struct graph *graph = graph_create();
    struct node *scaled = build_scaled(graph, build_constant(graph, value), &weight->scales);
    if (scaled)
        graph_add_output(graph, weight->name, scaled);
    bool widened = (scaled || diag_error(diag, "the weight '%s': %s", weight->name, graph->error)) &&
                   evaluate_graph(graph, NULL, &exact, NULL, NULL, diag) &&
                   tensor_allocate_weight(value, &scaled->type, arena, diag);
    if (widened)
        tensor_copy(value, &exact);
    free(exact.data);
    graph_destroy(graph);
    return widened;
}

/* Each dequantize goes straight after its weight. */
void weights_dequantize(const struct weights *weights, struct graph *graph)
{
    const struct weight **narrow = allocate(graph->nodes.count, sizeof(struct weight *));
    struct map scaled = {0};
    for (size_t i = 0; i < weights->all.count; i++) {
        const struct weight *weight = weights->all.items[i];
        if (weight->node && dtype_is_public(weight->node->type.dtype) &&
            dtype_is_fp8(weight->node->attributes.constant.value.type.dtype) &&
            (size_t)weight->node->id < graph->nodes.count &&
            graph->nodes.items[weight->node->id] == weight->node)
            narrow[weight->node->id] = weight;
    }
    struct node **old = graph->nodes.items;
    size_t count = graph->nodes.count;
    graph->nodes.items = NULL, graph->nodes.count = graph->nodes.capacity = 0;
    for (size_t id = 0; id < count; id++) {
        struct node *node = old[id];
        for (int i = 0; i < node->n_inputs; i++) {
            struct node *operand = map_get(&scaled, (const void *)&node->inputs[i], sizeof(struct node *));
            node->inputs[i] = operand ? operand : node->inputs[i];
        }
        node->id = (int)graph->nodes.count;
        LIST_PUSH(graph->nodes, node);
        if (!narrow[id])
            continue;
        node->type.dtype = node->attributes.constant.value.type.dtype;
        graph->layer = node->layer;
        *map_slot(&scaled, (const void *)&node, sizeof(struct node *)) =
            build_scaled(graph, node, &narrow[id]->scales);
    }
    for (size_t i = 0; i < graph->outputs.count; i++) {
        struct node **output = &graph->outputs.items[i].node;
        struct node *wide = map_get(&scaled, (const void *)output, sizeof(struct node *));
        *output = wide ? wide : *output;
    }
    map_release(&scaled);
    free((void *)old);
    free((void *)narrow);
}
