/* Operators that are blocks of the model language: mpc's own in operators/, and the user's from --operators.
 * A block has its operator's name, and takes the inputs by position and the attributes by name. */
#include "frontend/onnx/call.h"
#include "frontend/onnx/inner_operator.h"

#include "frontend/language/sizes.h"
#include "frontend/onnx/ranges.h"
#include "images.net.h"
#include "loss_operators.net.h"
#include "microsoft.net.h"
#include "ml.net.h"
#include "old_opsets.net.h"
#include "ordering.net.h"
#include "quantized_operators.net.h"
#include "random_draws.net.h"
#include "scatters.net.h"
#include "selecting.net.h"
#include "spectra.net.h"

#include <string.h>

static const struct source_file standard_files[] = {
    {"operators/loss_operators.net", loss_operators_net},
    {"operators/images.net", images_net},
    {"operators/scatters.net", scatters_net},
    {"operators/selecting.net", selecting_net},
    {"operators/spectra.net", spectra_net},
    {"operators/microsoft.net", microsoft_net},
    {"operators/ml.net", ml_net},
    {"operators/old_opsets.net", old_opsets_net},
    {"operators/random_draws.net", random_draws_net},
    {"operators/ordering.net", ordering_net},
    {"operators/quantized_operators.net", quantized_operators_net},
};

enum { N_RANDOM_STATES = 2 }; /* `step` and `seed` */

struct operator_blocks {
    struct interpreter in;
    struct model_options options;
    struct weights weights; /* stays empty, unless a block wrongly declares one */
    struct map rows;        /* struct onnx_operator, by block */
};

static bool is_typed(const struct syntax *parameter, const char *type)
{
    return parameter->source && !strcmp(parameter->source->name->text, type);
}

static bool takes_numbers(const struct syntax *parameter)
{
    return parameter->source && !is_typed(parameter, "tensor") && !is_typed(parameter, "tensors");
}

static struct value element_value(const struct tensor *values, int64_t index)
{
    return dtype_is_float(values->type.dtype) ? value_real(tensor_float_at(values, index))
                                              : value_integer(tensor_integer_at(values, index));
}

static struct value list_of_elements(struct interpreter *in, const struct tensor *values)
{
    struct value list = EMPTY_LIST;
    for (int64_t i = 0; list.kind && i < type_count(&values->type); i++)
        list = list_append(in, list, element_value(values, i));
    return list;
}

/* The values in the form that the parameter's type asks for. */
static struct value from_values(struct interpreter *in, const struct syntax *parameter, struct tensor values)
{
    if (is_typed(parameter, "tensor"))
        return built(in, build_constant(in->graph, &values));
    bool is_single = is_typed(parameter, "int") || is_typed(parameter, "number") ||
                     is_typed(parameter, "bool") || (!parameter->source && !values.type.rank);
    if (!is_single || type_count(&values.type) != 1)
        return list_of_elements(in, &values);
    struct value single = element_value(&values, 0);
    return is_typed(parameter, "bool") ? value_bool(value_number(single) != 0) : single;
}

static struct value from_extents(struct interpreter *in, const struct syntax *parameter,
                                 struct extent_list list, bool is_real)
{
    struct value values = EMPTY_LIST;
    for (int64_t i = 0; i < list.count; i++)
        values = list_append(in, values, value_of_extent(in, list.at[i], is_real));
    return values.count == 1 && (is_typed(parameter, "int") || is_typed(parameter, "number"))
               ? list_item(values, 0)
               : values;
}

static struct value from_input(struct interpreter *in, struct call *call, const struct syntax *parameter,
                               int index)
{
    const struct binding *input = &call->inputs[index];
    struct value list = EMPTY_LIST;
    for (size_t i = 0; i < input->n_items; i++)
        list = list_append(in, list, built(in, input->items[i]));
    if (!input->tensor)
        return input->items ? list : NONE;
    if (parameter->is_rest || !takes_numbers(parameter))
        return built(in, input->tensor);
    if (input_varies(call, index))
        return from_extents(in, parameter, input_extents(call, index),
                            dtype_is_float(input->tensor->type.dtype));
    struct tensor values;
    return input_values(call, index, &values) ? from_values(in, parameter, values) : ABSENT;
}

static struct tensor row_of(enum dtype dtype, size_t count, const void *data)
{
    return tensor_wrap(&(struct type){dtype, 1, {(int64_t)count}}, (void *)(count ? data : ""));
}

static struct value from_attribute(struct interpreter *in, struct call *call, const struct syntax *parameter,
                                   const Onnx__Attribute *attribute)
{
    struct value texts = EMPTY_LIST;
    switch (attribute->form) {
    case FORM_REAL:
        return from_values(in, parameter, tensor_wrap(&(struct type){DTYPE_F32}, (void *)&attribute->real));
    case FORM_INTEGER:
        return from_values(in, parameter,
                           tensor_wrap(&(struct type){DTYPE_I64}, (void *)&attribute->integer));
    case FORM_REALS:
        return from_values(in, parameter, row_of(DTYPE_F32, attribute->n_reals, attribute->reals));
    case FORM_INTEGERS:
        return from_values(in, parameter, row_of(DTYPE_I64, attribute->n_integers, attribute->integers));
    case FORM_TEXT: return value_string(attribute->text);
    case FORM_TEXTS:
        for (size_t i = 0; i < attribute->n_texts; i++)
            texts = list_append(in, texts, value_string(attribute->texts[i]));
        return texts;
    default: break;
    }
    if (attribute->form != FORM_TENSOR || !attribute->tensor) {
        graph_fail(call->graph, "a block cannot take the attribute '%s'", attribute->name);
        return ABSENT;
    }
    struct node *constant = read_tensor(&call->importer->reader, attribute->tensor);
    return !constant                  ? ABSENT
           : takes_numbers(parameter) ? from_values(in, parameter, constant->attributes.constant.value)
                                      : built(in, constant);
}

static struct value remaining_inputs(struct interpreter *in, struct call *call,
                                     const struct syntax *parameter, int first)
{
    struct value list = EMPTY_LIST;
    for (int i = first; i < call->n_inputs; i++)
        list = list_append(in, list, from_input(in, call, parameter, i));
    return list;
}

/* ABSENT leaves the parameter its default. `index` is past the inputs for one that follows `*rest`. */
static struct value argument_for(struct interpreter *in, struct call *call, const struct syntax *parameter,
                                 int index)
{
    const char *name = parameter->name->text;
    if (parameter->is_rest)
        return remaining_inputs(in, call, parameter, index);
    if (index < call->n_inputs && (call->inputs[index].tensor || call->inputs[index].items))
        return from_input(in, call, parameter, index);
    const Onnx__Attribute *attribute = call_any_attribute(call, name);
    if (attribute)
        return from_attribute(in, call, parameter, attribute);
    if (!strcmp(name, "opset"))
        return value_integer(call->opset);
    if (!strcmp(name, "capacity") && call->importer->capacity)
        return value_integer(call->importer->capacity);
    if (!strcmp(name, "n_outputs"))
        return value_integer(call->n_outputs);
    return index < call->n_inputs && !parameter->value && !parameter->source ? NONE : ABSENT;
}

static bool take_output(struct call *call, int index, struct value result)
{
    struct binding *output = &call->outputs[index];
    if (result.kind == VALUE_TENSOR)
        output->tensor = result.node;
    if (result.kind != VALUE_LIST)
        return result.kind == VALUE_TENSOR || result.kind == VALUE_NONE;
    output->items = (struct node **)call_scratch(call, result.count, sizeof(struct node *));
    for (int i = 0; i < result.count; i++) {
        if (list_item(result, i).kind != VALUE_TENSOR)
            return false;
        output->items[output->n_items++] = list_item(result, i).node;
    }
    return true;
}

static void take_outputs(struct interpreter *in, struct call *call, struct value result)
{
    bool several = result.kind == VALUE_LIST, taken = result.kind != VALUE_NONE;
    for (int i = 0; taken && i < MIN(call->n_outputs, several ? result.count : 1); i++)
        taken = take_output(call, i, several ? list_item(result, i) : result);
    if (!taken)
        graph_fail(call->graph, "its block must return a tensor for each output, not %s",
                   value_describe(in, result));
}

/* The user's blocks are found first. Of the prelude's, only those in operators/ are operators. */
static const struct block *block_named(struct interpreter *in, const char *name)
{
    const struct symbol *symbol = map_get(&in->pool.by_text, name, strlen(name));
    if (!symbol || !symbol->meaning)
        return NULL;
    if (symbol->meaning->blocks[REALM_USER])
        return symbol->meaning->blocks[REALM_USER];
    const struct block *block = symbol->meaning->blocks[REALM_PRELUDE];
    for (size_t i = 0; block && symbol->text[0] != '_' && i < COUNT_OF(standard_files); i++)
        if (block->syntax->location.file == &standard_files[i])
            return block;
    return NULL;
}

/* A standard block adds to the node's own layer, and its errors name the node. The user's makes layers under
 * the node's name, and its errors point into the user's file. */
static void enter_node(struct interpreter *in, struct call *call, const struct block *block)
{
    const struct layer *layer = call->graph->layer;
    bool is_users = block->realm == REALM_USER;
    struct layer named = {.kind = arena_format(&in->pool.arena, "%s node '%s'", layer->kind, layer->name)};
    in->layer = is_users ? NULL : arena_copy(&in->pool.arena, &named, sizeof named);
    in->location = is_users ? block->syntax->location : layer->location;
    in->context = (struct context){.realm = block->realm, .path = is_users ? layer->name : ""};
    in->host = call;
}

/* A standard block may leave attributes to the operators that it calls. */
static struct value run_block(struct interpreter *in, struct call *call, const struct block *block)
{
    struct value arguments[MAX_PARAMETERS];
    int n_arguments = 0, index = 0;
    FOR_EACH (parameter, block->syntax->items) {
        arguments[n_arguments++] = argument_for(in, call, parameter, index);
        index = parameter->is_rest ? call->n_inputs : index + 1;
    }
    bool ready = !call_failed(call) && !diag_failed(in->diag) &&
                 (block->realm == REALM_PRELUDE || check_attributes(call));
    return ready ? call_block(in, block, arguments) : ABSENT;
}

static struct node *import_block(struct call *call)
{
    struct operator_blocks *blocks = call->importer->blocks;
    struct interpreter *in = &blocks->in;
    const struct block *block = find_operator(call->importer, call->source, call->opset)->block;
    const struct layer *layer = call->graph->layer;
    struct interpreter outer = *in; /* of the block whose `_operator` this may be */
    enter_node(in, call, block);
    struct value result = run_block(in, call, block);
    call->graph->layer = layer;
    in->layer = outer.layer;
    in->location = outer.location;
    in->context = outer.context;
    in->host = outer.host;
    if (!result.kind)
        return graph_fail(call->graph, "its block failed");
    if (blocks->weights.all.count ||
        in->training.internal.count > (in->training.random_key ? N_RANDOM_STATES : 0))
        return graph_fail(call->graph, "its block cannot declare weights or states; pass them as inputs");
    take_outputs(in, call, result);
    return NULL;
}

static struct onnx_operator row_for(const struct block *block)
{
    struct onnx_operator row = {block->syntax->name->text, .import = import_block, .block = block,
                                .is_users = block->realm == REALM_USER};
    FOR_EACH (parameter, block->syntax->items) {
        if (parameter->is_rest) {
            row.max_inputs = MANY_OPTIONAL;
            break;
        }
        const char *name = parameter->name->text;
        unsigned bit = INPUT(row.max_inputs);
        row.sized = row.known |= takes_numbers(parameter) ? bit : 0;
        row.sequences |= is_typed(parameter, "tensors") || !parameter->source ? bit : 0;
        row.weights |= strstr(name, "weight") || strstr(name, "bias") ? bit : 0;
        row.max_inputs++;
    }
    return row;
}

const struct onnx_operator *find_block_operator(struct importer *importer, const char *name)
{
    const struct block *block = block_named(&importer->blocks->in, name);
    if (!block)
        return NULL;
    void **slot = map_slot(&importer->blocks->rows, (const void *)&block, sizeof(void *));
    if (!*slot) {
        struct onnx_operator row = row_for(block);
        *slot = arena_copy(&importer->scratch, &row, sizeof row);
    }
    return *slot;
}

static bool run_users_file(struct operator_blocks *blocks, const char *path)
{
    struct interpreter *in = &blocks->in;
    if (!run_path(in, path))
        return false;
    struct source_file file = {path, NULL};
    return !(in->graph->nodes.count || in->training.block) ||
           diag_error_at(in->diag, (struct location){&file},
                         "a file of operators has tensors only inside its blocks, and no train block");
}

bool open_blocks(struct importer *importer)
{
    struct operator_blocks *blocks = importer->blocks = arena_allocate(&importer->scratch, 1, sizeof *blocks);
    blocks->options = *importer->options;
    blocks->options.n_settings = blocks->options.n_frozen = 0; /* those are the model's */
    struct interpreter *in = &blocks->in;
    bool opened = interpreter_start(in, &blocks->options, importer->graph, &blocks->weights, importer->diag);
    in->host_builtins = operator_builtins;
    in->context.realm = REALM_PRELUDE;
    for (size_t i = 0; opened && i < COUNT_OF(standard_files); i++)
        opened = run_file(in, &standard_files[i]);
    in->context.realm = REALM_USER;
    return opened &&
           (!blocks->options.operators_path || run_users_file(blocks, blocks->options.operators_path));
}

bool finish_draws(struct importer *importer)
{
    struct interpreter *in = &importer->blocks->in;
    if (!importer->options->train)
        return count_runs(in);
    /* The loss and the optimizer have states of those names, so the model's own get others. */
    for (size_t i = 0; i < in->training.internal.count; i++) {
        struct node *state = in->training.internal.items[i];
        bool counts = !strcmp(state->name, "step");
        state->name = arena_format(&in->graph->arena, "random.%s", state->name);
        struct weight *weight = weights_entry(importer->states, state->name);
        weight->node = state;
        weight->declared = true;
        weight->next = counts ? build_with_scalar(in->graph, OP_ADD, state, 1) : NULL;
    }
    return true;
}

void close_blocks(struct importer *importer)
{
    if (!importer->blocks)
        return;
    interpreter_release(&importer->blocks->in);
    weights_release(&importer->blocks->weights);
    map_release(&importer->blocks->rows);
}
