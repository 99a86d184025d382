/* What a step says about itself: the layers in it, where they were written, and what was decided for them. */
#include "compiler/lower/lowering.h"
#include "ir/recurrence.h"
#include "passes/rewrite.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_KINDS = 6, MOST_LINES = 16 };

struct account {
    struct lowering *lowering;
    LIST(const struct layer *) layers; /* in the order that they are computed */
    struct text reasons;
    double flops;
    bool multiplies;
};

static void add_layer(struct account *account, const struct layer *layer)
{
    for (size_t i = 0; i < account->layers.count; i++)
        if (account->layers.items[i] == layer)
            return;
    LIST_PUSH(account->layers, layer);
}

static void add_absorbed(struct account *account, const struct layer_list *list)
{
    if (list) {
        add_absorbed(account, list->next);
        add_layer(account, list->layer);
    }
}

/* Each line once, since the nodes of a step often share one. */
static void add_reasons(struct account *account, const char *lines)
{
    for (size_t length; lines && *lines; lines += length) {
        const char *known = text_string(&account->reasons);
        length = strcspn(lines, "\n") + 1;
        if (!memmem(known, strlen(known), lines, length))
            text_format(&account->reasons, "%.*s", (int)length, lines);
    }
}

static void add_node(struct account *account, const struct node *node)
{
    const struct fusion *fusion = account->lowering->fusion;
    int *noted = &account->lowering->noted[node->id], stamp = (int)account->lowering->program->n_steps + 1;
    if (*noted == stamp)
        return;
    *noted = stamp;
    for (int i = 0; !runs_alone(node) && i < node->n_inputs; i++)
        if (!fusion->stored[node->inputs[i]->id] && !is_weight(node->inputs[i]))
            add_node(account, node->inputs[i]);
    if (node_class(node) != CLASS_VIEW && node->op != OP_COPY)
        add_layer(account, node->layer);
    add_absorbed(account, node->absorbed);
    account->flops += node_flops(node);
    account->multiplies |= node_multiplies(node);
    add_reasons(account, node->reasons);
}

static const struct node *copied_node(const struct node *copy)
{
    const struct node *from = node_under_views(copy->n_inputs ? copy->inputs[0] : copy);
    while (from->op == OP_COPY)
        from = node_under_views(from->inputs[0]);
    return from;
}

static enum step_purpose find_purpose(const struct account *account, const struct node *last)
{
    if (account->multiplies)
        return STEP_MULTIPLIES;
    if (account->layers.count)
        return STEP_COMPUTES;
    return copied_node(last)->type.dtype != last->type.dtype ? STEP_CASTS : STEP_REARRANGES;
}

/* A kernel that only moves a tensor is named for what it changes. */
static const char *kind_of_copy(const struct account *account, const struct node *last)
{
    enum step_purpose purpose = find_purpose(account, last);
    return purpose == STEP_CASTS ? "cast" : purpose == STEP_REARRANGES ? "layout" : "";
}

/* A model's names may hold any byte, and must neither start a line of the notes nor steer a terminal. */
static void blank_controls(struct text *text, size_t from)
{
    for (size_t i = from; i < text->length; i++)
        if ((unsigned char)text->bytes[i] < ' ' || text->bytes[i] == '\x7f')
            text->bytes[i] = ' ';
}

static void write_label(const struct account *account, const struct node *last, struct text *label)
{
    const char *name = account->layers.count ? "" : last->layer->name; /* a copy is named for its reader */
    for (size_t i = 0; i < account->layers.count && !*name; i++)
        name = account->layers.items[i]->name;
    text_format(label, "%s%s%s", name, *name ? ": " : "", kind_of_copy(account, last));
    for (size_t i = 0; i < MIN(account->layers.count, MOST_KINDS); i++)
        text_format(label, "%s%s", i ? " + " : "", account->layers.items[i]->kind);
    if (account->layers.count > MOST_KINDS)
        text_format(label, " + %zu more", account->layers.count - MOST_KINDS);
    blank_controls(label, 0);
}

/* Only the file's name, so that a plan does not depend on where it was compiled. */
static void write_source_line(const struct layer *layer, struct text *notes)
{
    const struct source_file *file = layer->location.file;
    if (!file)
        return;
    const char *slash = strrchr(file->path, '/');
    size_t start = notes->length;
    text_format(notes, "%s", slash ? slash + 1 : file->path);
    if (layer->location.line)
        text_format(notes, ":%d", layer->location.line);
    text_format(notes, ": %s%s%s", layer->kind, *layer->name ? " " : "", layer->name);
    blank_controls(notes, start);
    text_format(notes, "\n");
}

static void write_result(const struct fusion *fusion, const struct node *node, struct text *notes)
{
    const struct placement *home = &fusion->homes[node->id];
    const char *layout = node->type.rank > 1 ? ", row-major" : "";
    if (home->base->op == OP_STATE)
        layout = ", over its last value";
    else if (home->base != node)
        layout = ", straight into a concatenation";
    else if (!same_strides(&node->type, home->strides,
                           packed_placement(node, (int8_t[]){0, 1, 2, 3, 4, 5, 6, 7}).strides))
        layout = node->type.rank == 4 && node->order[3] == 1 ? ", channels last for the convolutions"
                                                             : ", with its axes reordered";
    text_format(notes, "writes %s%s\n", type_name(&node->type).text, layout);
}

static const char *reason_for_width(const struct lowering *lowering, const struct node *node)
{
    const struct graph *graph = lowering->graph;
    if (lowering->fusion->homes[node->id].base->op == OP_STATE)
        return "that is the state's type";
    for (size_t i = 0; i < lowering->program->n_outputs; i++)
        if (node_under_views(graph->outputs.items[i].node) == node)
            return "that is the output's declared type";
    enum precision asked = node->layer->pinned ? node->layer->pinned : lowering->options->precision;
    if (dtype_is_fp8(node->type.dtype))
        return "its reader takes 8 bits";
    if (dtype_is_half(node->type.dtype))
        return node->op == OP_COPY ? "its reader takes 16 bits" : "its range follows from its operands'";
    if (asked == PRECISION_FP32 || asked == PRECISION_TF32)
        return node->layer->pinned ? "its layer is pinned" : "that was asked for";
    return "its operands or its reader are wide, or 16 bits are not known to hold it";
}

/* Notes the step's element types, since the precision pass leaves notes only on contractions. */
static void write_widths(const struct account *account, const struct node *last, struct text *notes)
{
    if (account->multiplies || !dtype_is_float(last->type.dtype))
        return;
    if (find_purpose(account, last) == STEP_CASTS)
        text_format(notes, "%s becomes", dtype_name(copied_node(last)->type.dtype));
    else
        text_format(notes, "computes in %s and stores", last->type.dtype == DTYPE_F64 ? "f64" : "f32");
    text_format(notes, " %s: %s\n", dtype_name(last->type.dtype), reason_for_width(account->lowering, last));
    for (size_t i = 0; i < account->layers.count; i++) {
        const struct layer *layer = account->layers.items[i];
        if (layer->pin_reason && !strstr(text_string(notes), layer->pin_reason))
            text_format(notes, "%s: %s\n", precision_name(layer->pinned), layer->pin_reason);
    }
}

void explain_step(struct lowering *lowering, const struct launch *launch, const char *schedule,
                  struct plan_step *step)
{
    struct account account = {lowering};
    struct text label = {0}, notes = {0};
    const struct group *group = launch->groups.items[0];
    const struct node *last = group->members.items[group->members.count - 1].node;
    for (size_t part = 0; part < launch->groups.count; part++)
        for (size_t i = 0; i < launch->groups.items[part]->members.count; i++)
            add_node(&account, launch->groups.items[part]->members.items[i].node);
    if (launch->groups.count > 1)
        text_format(&label, "update of %zu tensors", launch->groups.count);
    else
        write_label(&account, last, &label);
    if (!account.layers.count)
        write_source_line(last->layer, &notes);
    for (size_t i = 0; i < MIN(account.layers.count, MOST_LINES); i++)
        write_source_line(account.layers.items[i], &notes);
    for (size_t i = 0; launch->groups.count == 1 && i < group->members.count; i++)
        if (lowering->fusion->stored[group->members.items[i].node->id])
            write_result(lowering->fusion, group->members.items[i].node, &notes);
    write_widths(&account, last, &notes);
    text_format(&notes, "%s%s%s", text_string(&account.reasons), schedule ? schedule : "",
                schedule ? "\n" : "");
    step->label = arena_format(&lowering->compilation->arena, "%s", text_string(&label));
    step->notes = arena_format(&lowering->compilation->arena, "%s", text_string(&notes));
    step->flops = (uint64_t)account.flops;
    step->purpose = find_purpose(&account, last);
    step->cores = account.multiplies && schedule ? CORES_PLAIN : CORES_UNKNOWN;
    const struct node *first = group->members.items[0].node;
    if (recurrence_uses_tensor_cores(last) || (is_matvec(first) && first->math != PRECISION_FP32))
        step->cores = CORES_TENSOR;
    text_release(&label);
    text_release(&notes);
    text_release(&account.reasons);
    free(account.layers.items);
}
