/* The train block, and the --loss and --optimizer that replace its parts. It runs after the model, in this
 * order:
 *
 *   its statements, which set `loss`  ->  loss |> scaler  ->  gradients |> optimizer
 *
 * `scaler` and `optimizer` are assigned stages of a pipeline, which are kept until their argument exists. */
#include "frontend/language/interpreter.h"
#include "ir/build.h"

#include <string.h>

struct recipe {
    const struct syntax *loss, *scaler, *optimizer; /* the last that was assigned to each, or NULL */
};

static struct symbol *named(struct interpreter *in, const char *text)
{
    return symbol_intern(&in->pool, text, strlen(text));
}

bool declare_train_block(struct interpreter *in, const struct syntax *statement)
{
    const struct syntax *earlier = in->training.block;
    if (earlier)
        return reject(in, "there is already a train block at %s:%d", earlier->location.file->path,
                      earlier->location.line);
    in->training.block = statement;
    return true;
}

static bool assigns(const struct syntax *statement, const char *name)
{
    return statement->kind == SYNTAX_ASSIGN && statement->items.count == 1 &&
           !strcmp(statement->items.first->name->text, name);
}

/* Walks into `if` and braces itself, so that it also sees an optimizer that is assigned under a condition. */
static bool run_statement(struct interpreter *in, const struct syntax *statement, struct recipe *recipe)
{
    if (statement->kind == SYNTAX_BODY) {
        FOR_EACH (each, statement->items)
            if (!run_statement(in, each, recipe))
                return false;
        return true;
    }
    if (statement->kind == SYNTAX_IF) {
        struct value chosen = descend(in, statement) ? evaluate_condition(in, statement->condition) : ABSENT;
        const struct syntax *branch = chosen.integer ? statement->body : statement->otherwise;
        bool done = chosen.kind && (!branch || run_statement(in, branch, recipe));
        in->depth--;
        return done;
    }
    if (assigns(statement, "optimizer") || assigns(statement, "scaler")) {
        *(assigns(statement, "scaler") ? &recipe->scaler : &recipe->optimizer) = statement->value;
        return true;
    }
    if (assigns(statement, "loss"))
        recipe->loss = statement->value;
    return execute(in, statement);
}

static bool is_stage(const struct syntax *syntax)
{
    return syntax->kind == SYNTAX_CALL || syntax->kind == SYNTAX_NAME;
}

/* As `value |> stages`. */
static struct value run_stages(struct interpreter *in, const struct syntax *stages, struct value value)
{
    const struct syntax *first = stages->kind == SYNTAX_CHAIN ? stages->value : stages;
    const struct syntax *next = stages->kind == SYNTAX_CHAIN ? stages->items.first : NULL;
    for (const struct syntax *stage = first; stage && value.kind;
         stage = next, next = next ? next->next : NULL) {
        locate(in, stage);
        if (!is_stage(stage))
            return fail(in, "expected a block, a call or a pipeline of them, such as sgd(lr = 0.1)");
        value = evaluate_call(in, stage, value);
    }
    return value;
}

static const struct syntax *parse_option(struct interpreter *in, const char *flag, const char *text)
{
    struct source_file *file = arena_allocate(&in->graph->arena, 1, sizeof *file);
    *file = (struct source_file){flag, arena_format(&in->graph->arena, "%s", text)};
    const struct syntax *body = syntax_parse(file, &in->pool, in->diag);
    if (body && body->items.count != 1)
        diag_error(in->diag, "%s takes one block, call or pipeline, not '%s'", flag, text);
    return body && body->items.count == 1 ? body->items.first : NULL;
}

/* Keyword arguments are often pasted from Python, so its constants are known here. */
static struct value run_option(struct interpreter *in, const char *flag, const char *text, struct value value)
{
    const struct syntax *stages = parse_option(in, flag, text);
    size_t n_bindings = in->bindings.count;
    bind_local(in, named(in, "True"), value_bool(true));
    bind_local(in, named(in, "False"), value_bool(false));
    bind_local(in, named(in, "None"), NONE);
    value = stages ? run_stages(in, stages, value) : ABSENT;
    unbind(in, n_bindings);
    return value;
}

/* The inputs that the train block declares are its loss's, so --loss does without them. Whatever was computed
 * from them is dead by now. */
static void retire_inputs(struct interpreter *in, size_t n_kept)
{
    static const double zero;
    in->training.prediction = NULL;
    while (in->graph->inputs.count > n_kept) {
        struct node *input = in->graph->inputs.items[--in->graph->inputs.count];
        struct meaning *meaning = meaning_of(in, named(in, input->name));
        meaning->is_input = false;
        meaning->variables[REALM_USER] = ABSENT;
        input->op = OP_CONSTANT;
        input->name = NULL;
        input->attributes.constant.value = (struct tensor){.type = input->type, .data = (void *)&zero};
    }
}

static void report_missing(struct interpreter *in, const char *path, const char *part, const char *example)
{
    struct source_file file = {path, NULL};
    const struct syntax *block = in->training.block;
    diag_error_at(in->diag, block ? block->location : (struct location){&file},
                  "training needs %s; %s, or pass %s", part,
                  block ? "set it in the train block" : "add a train block to the model", example);
}

static struct node *build_loss(struct interpreter *in, const struct recipe *recipe, const char *path)
{
    struct value loss = meaning_of(in, named(in, "loss"))->variables[REALM_USER];
    if (in->options->loss)
        loss = run_option(in, "--loss", in->options->loss, built(in, in->graph->outputs.items[0].node));
    else if (!loss.kind)
        report_missing(in, path, "a loss", "--loss mse or --loss cross_entropy");
    else if (recipe->loss || in->training.block)
        locate(in, recipe->loss ? recipe->loss : in->training.block);
    if (!loss.kind)
        return NULL;
    if (loss.kind != VALUE_TENSOR || !dtype_is_float(loss.node->type.dtype) ||
        type_count(&loss.node->type) != 1) {
        fail(in, "the loss must be a tensor of one float, not %s", value_describe(in, loss));
        return NULL;
    }
    begin_layer(in, "loss");
    struct node *node = build_reshape(in->graph, build_cast(in->graph, loss.node, DTYPE_F32), 0, NULL);
    return built(in, node).kind ? node : NULL;
}

static struct value build_gradients(struct interpreter *in, const struct recipe *recipe, struct node *loss)
{
    if (in->options->loss_scaling && recipe->scaler)
        return run_stages(in, recipe->scaler, built(in, loss));
    return call_prelude(in, in->options->loss_scaling ? "grad_scaler" : "_gradients", built(in, loss),
                        ABSENT);
}

static bool run_optimizer(struct interpreter *in, const struct recipe *recipe, struct value gradients,
                          const char *path)
{
    if (!recipe->optimizer && !in->options->optimizer) {
        report_missing(in, path, "an optimizer", "--optimizer 'sgd(lr=0.1)'");
        return false;
    }
    struct value result = in->options->optimizer
                              ? run_option(in, "--optimizer", in->options->optimizer, gradients)
                              : run_stages(in, recipe->optimizer, gradients);
    if (result.kind > VALUE_NONE)
        return reject(
            in,
            "an optimizer ends with a block that updates the parameters and returns nothing, such as sgd");
    return result.kind;
}

static const struct graph_output *find_output(const struct graph_output *outputs, size_t count,
                                              const char *name)
{
    for (size_t i = 0; i < count; i++)
        if (!strcmp(outputs[i].name, name))
            return &outputs[i];
    return NULL;
}

static bool keep_output(struct interpreter *in, const struct graph_output *outputs, size_t count,
                        const char *name)
{
    if (find_output(in->graph->outputs.items, in->graph->outputs.count, name))
        return diag_error(in->diag, "--outputs: the step already has an output '%s'", name);
    const struct graph_output *output = find_output(outputs, count, name);
    if (output) {
        LIST_PUSH(in->graph->outputs, *output);
        return true;
    }
    struct text names = {0};
    for (size_t i = 0; i < count; i++)
        text_format(&names, "%s'%s'", i ? ", " : "", outputs[i].name);
    diag_error(in->diag, "--outputs: the model has no output '%s'; it has %s", name, text_string(&names));
    text_release(&names);
    return false;
}

/* The step gives the loss, and then those of the model's outputs that were asked for. All of the model's keep
 * their names, so that `mpc check` finds them. */
static bool replace_outputs(struct interpreter *in, struct node *loss)
{
    struct graph *graph = in->graph;
    size_t count = graph->outputs.count;
    const struct graph_output *outputs =
        arena_copy(&in->pool.arena, graph->outputs.items, count * sizeof *outputs);
    for (size_t i = 0; i < count; i++)
        if (node_class(outputs[i].node) != CLASS_LEAF)
            outputs[i].node->name = outputs[i].name;
    graph->outputs.count = 0;
    graph_add_output(graph, "loss", loss);
    for (size_t i = 0; i < in->options->n_outputs; i++)
        if (!keep_output(in, outputs, count, in->options->outputs[i]))
            return false;
    return true;
}

bool build_training_step(struct interpreter *in, const char *path)
{
    struct recipe recipe = {0};
    size_t n_model_inputs = in->graph->inputs.count;
    in->graph->mode = in->options->evaluate ? GRAPH_EVALUATION : GRAPH_TRAINING;
    if (in->options->evaluate)
        return list_states(in);
    in->training.has_begun = true;
    if (in->training.block && !run_statement(in, in->training.block->body, &recipe))
        return false;
    if (in->options->loss)
        retire_inputs(in, n_model_inputs);
    struct node *loss = build_loss(in, &recipe, path);
    if (!loss || !weights_check_ties(in->weights, in->diag) || !apply_freezings(in))
        return false;
    struct value gradients = build_gradients(in, &recipe, loss);
    if (!gradients.kind || !run_optimizer(in, &recipe, gradients, path) || !count_steps(in))
        return false;
    return replace_outputs(in, loss) && weights_check_ties(in->weights, in->diag) && list_states(in);
}
