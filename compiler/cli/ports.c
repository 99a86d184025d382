#include "compiler/cli/ports.h"

#include "base/suggest.h"
#include "compiler/execute/executor.h"
#include "frontend/files/npy.h"
#include "ir/build.h"
#include "ir/sample.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static struct ports create_ports(const char *role, size_t count, struct arena *arena)
{
    return (struct ports){role, count, arena_allocate(arena, count, sizeof(const char *)),
                          arena_allocate(arena, count, sizeof(struct tensor)),
                          arena_allocate(arena, count, sizeof(struct tensor))};
}

static void declare(struct ports *ports, size_t index, const char *name, struct type type)
{
    ports->names[index] = name;
    ports->values[index] = tensor_wrap(&type, NULL);
}

void ports_of_graph(const struct graph *graph, struct arena *arena, struct ports *inputs,
                    struct ports *outputs)
{
    *inputs = create_ports("input", graph->inputs.count, arena);
    for (size_t i = 0; i < inputs->count; i++)
        declare(inputs, i, graph->inputs.items[i]->name, graph->inputs.items[i]->type);
    *outputs = create_ports("output", graph_count_results(graph), arena);
    for (size_t i = 0; i < outputs->count; i++) {
        const struct graph_output *output = &graph->outputs.items[i];
        struct type type = output->node->type;
        type.dtype = output->dtype;
        declare(outputs, i, output->name, type);
    }
}

void ports_of_program(const struct plan_program *program, struct arena *arena, struct ports *inputs,
                      struct ports *outputs)
{
    *inputs = create_ports("input", program->n_inputs, arena);
    for (size_t i = 0; i < inputs->count; i++)
        declare(inputs, i, program->inputs[i].name, plan_tensor_type(&program->inputs[i]));
    *outputs = create_ports("output", program->n_outputs, arena);
    for (size_t i = 0; i < outputs->count; i++)
        declare(outputs, i, program->outputs[i].name, plan_tensor_type(&program->outputs[i]));
}

struct ports ports_like(const struct ports *ports, struct arena *arena)
{
    struct ports copy = create_ports(ports->role, ports->count, arena);
    for (size_t i = 0; i < copy.count; i++)
        declare(&copy, i, ports->names[i], ports->values[i].type);
    return copy;
}

static bool allocate_value(struct tensor *value, struct arena *arena, struct diag *diag)
{
    struct type type = value->type;
    if (!tensor_allocate(value, &type, diag))
        return false;
    arena_adopt(arena, value->data, free);
    return true;
}

/* A file that is being read into an input or an expected output. */
struct transfer {
    const char *what; /* "FILE: input 'x'" */
    struct tensor found, *value;
    struct arena *arena;
    struct diag *diag;
};

static bool check_fit(const struct transfer *transfer, enum port_reading reading)
{
    const struct type *found = &transfer->found.type, *declared = &transfer->value->type;
    struct type shape = *found;
    if ((reading == READ_SAMPLE || reading == READ_ROWS) && shape.rank && shape.dims[0])
        shape.dims[0] = declared->dims[0];
    for (int axis = 0; reading == READ_TILED && axis < shape.rank; axis++)
        shape.dims[axis] = shape.dims[axis] ? declared->dims[axis] : 0;
    const char *advice = NULL;
    if (!type_same_shape(&shape, declared))
        advice = "shape";
    else if (dtype_is_float(found->dtype) != dtype_is_float(declared->dtype) &&
             (dtype_is_float(found->dtype) || reading == READ_EXPECTED))
        advice = "element type";
    return !advice || diag_error(transfer->diag, "%s has the wrong %s: found %s, expected %s", transfer->what,
                                 advice, type_name(found).text, type_name(declared).text);
}

bool holds_every_integer(enum dtype declared, enum dtype found)
{
    if (dtype_is_float(declared)) /* at least half of a float's bits are its digits */
        return dtype_size(declared) >= 2 * dtype_size(found);
    return dtype_promote(found, declared) == declared;
}

/* A long double holds both kinds exactly. */
bool element_equals(const struct tensor *value, int64_t position, int64_t integer)
{
    return dtype_is_float(value->type.dtype)
               ? (long double)tensor_float_at(value, position) == (long double)integer
               : tensor_integer_at(value, position) == integer;
}

const char *integer_misfit(enum dtype declared)
{
    return dtype_is_float(declared) ? "has no exact value in" : "is out of range for";
}

/* A converted float may be rounded but not become infinite, and an integer may not change at all. */
static bool check_range(const struct transfer *transfer)
{
    struct tensor first_tiles[] = {transfer->found, *transfer->value}, *found = first_tiles,
                  *value = found + 1;
    for (int axis = 0; axis < value->type.rank; axis++)
        found->type.dims[axis] = value->type.dims[axis] = MIN(found->type.dims[axis], value->type.dims[axis]);
    const char *declared = dtype_name(value->type.dtype);
    if (dtype_is_float(found->type.dtype)) {
        if (dtype_promote(found->type.dtype, value->type.dtype) == value->type.dtype)
            return true;
        double largest = tensor_range(found).largest, room = 0;
        struct tensor wide = tensor_wrap(&(struct type){DTYPE_F64}, &largest);
        struct tensor narrow = tensor_wrap(&(struct type){value->type.dtype}, &room);
        tensor_copy(&narrow, &wide);
        return !tensor_range(&narrow).has_infinity ||
               diag_error(transfer->diag, "%s reaches %g, which is out of range for its type, %s",
                          transfer->what, largest, declared);
    }
    if (holds_every_integer(value->type.dtype, found->type.dtype))
        return true;
    for (int64_t i = 0, count = type_count(&found->type); i < count; i++)
        if (!element_equals(value, i, tensor_integer_at(found, i)))
            return diag_error(
                transfer->diag, "%s has %" PRId64 " as element %" PRId64 ", which %s its type, %s",
                transfer->what, tensor_integer_at(found, i), i, integer_misfit(value->type.dtype), declared);
    return true;
}

static bool finish_transfer(const struct transfer *transfer, enum port_reading reading)
{
    const struct tensor *found = &transfer->found;
    struct tensor *value = transfer->value;
    if (!check_fit(transfer, reading))
        return false;
    if (reading == READ_EXPECTED || reading == READ_ROWS ||
        (found->type.dtype == value->type.dtype && tensor_is_packed(found) &&
         type_same_shape(&found->type, &value->type))) {
        *value = *found;
        return true;
    }
    if (!allocate_value(value, transfer->arena, transfer->diag))
        return false;
    tensor_copy_tiled(value, found);
    return check_range(transfer);
}

static struct tensor *find_port(const struct ports *ports, const char *name, struct diag *diag)
{
    size_t count = ports->count - (ports->count && !strcmp(ports->names[ports->count - 1], SIZES_INPUT));
    for (size_t i = 0; i < count; i++)
        if (!strcmp(ports->names[i], name))
            return &ports->values[i];
    struct suggestion suggestion = {.word = name};
    struct text known = {0};
    for (size_t i = 0; i < count; i++) {
        suggestion_offer(&suggestion, ports->names[i]);
        text_format(&known, "%s'%s' %s", i ? ", " : "", ports->names[i],
                    type_name(&ports->values[i].type).text);
    }
    diag_error(diag, "unknown %s '%s' (the model has %s)%s", ports->role, name,
               ports->count ? text_string(&known) : "none", suggestion_hint(&suggestion).text);
    text_release(&known);
    return NULL;
}

static struct transfer begin_transfer(const struct ports *ports, struct setting file, struct arena *arena,
                                      struct diag *diag)
{
    return (struct transfer){.what = arena_format(arena, "%s: %s '%s'", file.value, ports->role, file.name),
                             .value = find_port(ports, file.name, diag),
                             .arena = arena,
                             .diag = diag};
}

bool ports_read(struct ports *ports, const setting_list *files, enum port_reading reading,
                struct arena *arena, struct diag *diag)
{
    for (size_t i = 0; i < files->count; i++) {
        const char *path = files->items[i].value;
        struct transfer transfer = begin_transfer(ports, files->items[i], arena, diag);
        if (!transfer.value ||
            !(reading == READ_ROWS ? npy_read_rows : npy_read)(path, arena, &transfer.found, diag) ||
            !finish_transfer(&transfer, reading))
            return false;
        ports->files[transfer.value - ports->values] = transfer.found;
    }
    return true;
}

bool ports_tile(struct ports *ports, struct setting file, const struct tensor *value, struct arena *arena,
                struct diag *diag)
{
    struct transfer transfer = begin_transfer(ports, file, arena, diag);
    transfer.found = *value;
    if (!transfer.value || !finish_transfer(&transfer, READ_TILED))
        return false;
    ports->files[transfer.value - ports->values] = transfer.found;
    return true;
}

bool ports_require(const struct ports *inputs, struct diag *diag)
{
    struct text missing = {0};
    for (size_t i = 0; i < inputs->count; i++)
        if (!inputs->values[i].data)
            text_format(&missing, "%s--input %s=FILE.npy with %s", missing.length ? ", and " : "",
                        inputs->names[i], type_name(&inputs->values[i].type).text);
    bool complete = !missing.length || diag_error(diag, "missing input: expected %s", text_string(&missing));
    text_release(&missing);
    return complete;
}

static bool seed_from_graph(struct ports *inputs, const struct graph *graph, uint64_t seed,
                            struct arena *arena, struct diag *diag)
{
    for (size_t i = 0; i < inputs->count; i++) {
        if (inputs->values[i].data)
            continue;
        if (!sample_input(graph, graph->inputs.items[i], seed, &inputs->values[i], diag))
            return false;
        arena_adopt(arena, inputs->values[i].data, free);
    }
    return true;
}

bool ports_seed(struct ports *inputs, const struct graph *graph, uint64_t seed, struct arena *arena,
                struct diag *diag)
{
    if (graph)
        return seed_from_graph(inputs, graph, seed, arena, diag);
    struct graph *bare = graph_create();
    for (size_t i = 0; i < inputs->count; i++)
        build_input(bare, inputs->names[i], &inputs->values[i].type);
    bool seeded = bare->error[0] ? diag_error(diag, "%s", bare->error)
                                 : seed_from_graph(inputs, bare, seed, arena, diag);
    graph_destroy(bare);
    return seeded;
}

static bool scale_into_range(const struct tensor *value, const struct plan_tensor *input, struct diag *diag)
{
    double largest = tensor_range(value).largest;
    if (!(input->low > 0) || !largest || (largest >= input->low && largest <= input->high))
        return true;
    struct type type = value->type;
    type.dtype = DTYPE_F64;
    struct tensor wide;
    if (!tensor_allocate(&wide, &type, diag))
        return false;
    tensor_copy(&wide, value);
    for (int64_t i = 0, count = type_count(&type); i < count; i++)
        ((double *)wide.data)[i] *= sqrt(input->low * input->high) / largest;
    tensor_copy(value, &wide);
    free(wide.data);
    return true;
}

bool ports_seed_for_plan(struct ports *inputs, const struct plan_program *program, uint64_t seed,
                         struct arena *arena, struct diag *diag)
{
    bool seeded = ports_seed(inputs, NULL, seed, arena, diag);
    for (size_t i = 0; seeded && i < inputs->count; i++)
        seeded = inputs->files[i].data || scale_into_range(&inputs->values[i], &program->inputs[i], diag);
    return seeded;
}

bool ports_allocate(struct ports *ports, struct arena *arena, struct diag *diag)
{
    for (size_t i = 0; i < ports->count; i++)
        if (!ports->values[i].data && !allocate_value(&ports->values[i], arena, diag))
            return false;
    return true;
}
