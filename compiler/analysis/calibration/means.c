#include "compiler/analysis/calibration/means.h"

#include "base/text.h"
#include "passes/precision/fp8.h"
#include "passes/rewrite.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A mean is stored as the hexadecimal digits of its bits. */
enum { DIGITS = 2 * sizeof(float) };

static bool takes_means(const struct node *node)
{
    return (node->op == OP_MATMUL || node->op == OP_CONV) && is_weight(node->inputs[1]);
}

static struct channel_means *allocate_means(const struct node *contraction, struct arena *arena)
{
    int64_t count = contraction->inputs[0]->type.dims[summed_axis(contraction, 0)];
    struct channel_means means = {count, 0, arena_allocate(arena, (size_t)count, sizeof(float))};
    return arena_copy(arena, &means, sizeof means);
}

/* Not behind an embedding: a sample of tokens is partly padding, whose mean is far from that of the others.
 */
void means_request(const struct graph *graph, struct range *ranges, struct arena *arena)
{
    bool *has_tokens = allocate(graph->nodes.count, sizeof *has_tokens);
    FOR_NODES (node, graph) {
        has_tokens[node->id] = node->op == OP_GATHER && is_weight(node->inputs[0]);
        for (int i = 0; i < node->n_inputs; i++)
            has_tokens[node->id] |= has_tokens[node->inputs[i]->id];
        for (int side = 0; node->op == OP_ADD && !has_tokens[node->id] && side < 2; side++) {
            const struct node *product = node->inputs[side];
            if (takes_means(product) && is_weight(node->inputs[1 - side]))
                ranges[product->id].input_means = allocate_means(product, arena);
        }
    }
    free(has_tokens);
}

static void add_rows(struct channel_means *means, const struct tensor *value, int axis)
{
    struct type type = value->type;
    type.dtype = DTYPE_F32;
    int64_t count = type_count(&type), inner = 1;
    for (int i = axis + 1; i < type.rank; i++)
        inner *= type.dims[i];
    float *elements = allocate((size_t)count, sizeof *elements);
    double *sums = allocate((size_t)means->count, sizeof *sums);
    struct tensor packed = tensor_wrap(&type, elements);
    tensor_copy(&packed, value);
    for (const float *element = elements; element < elements + count;)
        for (int64_t channel = 0; channel < means->count; channel++)
            for (int64_t i = 0; i < inner; i++, element++)
                sums[channel] += isfinite(*element) ? *element : 0;
    int64_t rows = means->rows + count / means->count;
    for (int64_t channel = 0; channel < means->count; channel++)
        means->values[channel] =
            (float)((means->values[channel] * (double)means->rows + sums[channel]) / (double)rows);
    means->rows = rows;
    free(sums);
    free(elements);
}

void means_observe(const struct graph *cut, const struct node *node, const struct tensor *value,
                   struct range *ranges)
{
    FOR_NODES (reader, cut) {
        if (reader->source_id < 0 || !takes_means(reader) || reader->inputs[0] != node)
            continue;
        struct channel_means *means = ranges[reader->source_id].input_means;
        int axis = summed_axis(reader, 0);
        if (means && type_count(&value->type) && value->type.dims[axis] == means->count)
            add_rows(means, value, axis);
    }
}

json_t *means_to_json(const struct graph *graph, const struct range *ranges)
{
    json_t *json = json_array();
    FOR_NODES (node, graph) {
        const struct channel_means *means = ranges[node->id].input_means;
        if (!means)
            continue;
        struct text digits = {0};
        for (int64_t i = 0; i < means->count; i++) {
            uint32_t bits;
            memcpy(&bits, &means->values[i], sizeof bits);
            text_format(&digits, "%0*" PRIx32, DIGITS, bits);
        }
        json_array_append_new(json, json_pack("[i s]", node->id, text_string(&digits)));
        text_release(&digits);
    }
    return json;
}

static bool read_values(const char *digits, struct channel_means *means)
{
    bool sound = strlen(digits) == DIGITS * (size_t)means->count;
    for (int64_t i = 0; sound && i < means->count; i++) {
        char word[DIGITS + 1] = "", *end;
        uint32_t bits = (uint32_t)strtoul(memcpy(word, digits + DIGITS * i, DIGITS), &end, 16);
        memcpy(&means->values[i], &bits, sizeof bits);
        sound = !*end && isfinite(means->values[i]);
    }
    return sound;
}

void means_from_json(const json_t *json, const struct graph *graph, struct range *ranges, struct arena *arena)
{
    for (size_t i = 0; i < json_array_size(json); i++) {
        int id;
        const char *digits;
        if (json_unpack(json_array_get(json, i), "[i s]", &id, &digits) || (size_t)id >= graph->nodes.count ||
            !takes_means(graph->nodes.items[id]))
            continue;
        struct channel_means *means = allocate_means(graph->nodes.items[id], arena);
        ranges[id].input_means = read_values(digits, means) ? means : NULL;
    }
}
