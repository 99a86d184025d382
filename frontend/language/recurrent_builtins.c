/* The builtin beneath the prelude's recurrent layers. */
#include "frontend/language/builtins.h"
#include "frontend/recurrent.h"

#include <string.h>

static struct node *optional(struct value value)
{
    return value.kind == VALUE_TENSOR ? value.node : NULL;
}

/* ("lstm", "gru", "tanh" or "relu", x, matrix, start, vectors, lengths) */
static struct value builtin_recurrent(struct interpreter *in, const struct value *arguments)
{
    const char *kind = arguments[0].string;
    enum cell cell = !strcmp(kind, "lstm") ? CELL_LSTM : !strcmp(kind, "gru") ? CELL_GRU : CELL_RNN;
    struct recurrent_layer layer = {
        usual_recurrent_attributes(cell), arguments[1].node,      arguments[2].node,
        optional(arguments[3]),           optional(arguments[4]), optional(arguments[5])};
    if (!strcmp(kind, "relu"))
        layer.attributes.candidate.function = FUNCTION_RELU;
    struct recurrent_results results = build_recurrent_layer(in->graph, &layer);
    if (!results.y || !results.last)
        return built(in, NULL);
    struct value pair = list_append(in, (struct value){VALUE_LIST}, built(in, results.y));
    return list_append(in, pair, built(in, results.last));
}

const struct builtin recurrent_builtins[] = {
    {"_recurrent", builtin_recurrent},
    {0},
};
