/* Finding a node's operator or function, and listing the nodes that have neither. */
#include "frontend/onnx/call.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_NODES_SHOWN = 5 };

static const struct onnx_operator *const families[] = {
    onnx_activations, onnx_arithmetic, onnx_attention, onnx_constants,  onnx_control,   onnx_indexing,
    onnx_loops,       onnx_norms,      onnx_products,  onnx_quantizing, onnx_recurrent, onnx_reductions,
    onnx_resampling,  onnx_sequences,  onnx_shapes,    onnx_windows};

static bool is_default_domain(const char *domain)
{
    return !*domain || !strcmp(domain, "ai.onnx");
}

struct text operator_name(const Onnx__Node *node)
{
    struct text name = {0};
    bool foreign = !is_default_domain(node->domain);
    text_format(&name, "%s%s%s", foreign ? node->domain : "", foreign ? "." : "", node->kind);
    return name;
}

static const struct onnx_operator *find_block_of(struct importer *importer, const Onnx__Node *node)
{
    struct text name = operator_name(node);
    const struct onnx_operator *row = find_block_operator(importer, text_string(&name));
    text_release(&name);
    return row;
}

/* The block `old.NAME` serves the opsets before the row's. */
static const struct onnx_operator *for_opset(struct importer *importer, const struct onnx_operator *row,
                                             int64_t opset)
{
    const struct onnx_operator *old =
        opset < row->since
            ? find_block_operator(importer, arena_format(&importer->scratch, "old.%s", row->name))
            : NULL;
    return old ? old : row;
}

const struct onnx_operator *find_operator(struct importer *importer, const Onnx__Node *node, int64_t opset)
{
    if (node->kind == onnx_masked_fill.name)
        return &onnx_masked_fill;
    const struct onnx_operator *block = find_block_of(importer, node);
    for (size_t i = 0; !block && i < COUNT_OF(families) && is_default_domain(node->domain); i++)
        for (const struct onnx_operator *row = families[i]; row->name; row++)
            if (!strcmp(row->name, node->kind))
                return for_opset(importer, row, opset);
    return block;
}

static struct text function_key(const char *domain, const char *name, const char *overload)
{
    struct text key = {0};
    text_format(&key, "%s%c%s%c%s", domain, 0, name, 0, overload);
    return key;
}

void declare_functions(struct importer *importer, const Onnx__Model *model)
{
    for (size_t i = 0; i < model->n_functions; i++) {
        Onnx__Function *function = model->functions[i];
        struct text key = function_key(function->domain, function->name, function->overload);
        *map_slot(&importer->functions, key.bytes, key.length) = function;
        text_release(&key);
    }
}

const Onnx__Function *find_function(struct importer *importer, const Onnx__Node *node)
{
    struct text key = function_key(node->domain, node->kind, node->overload);
    const Onnx__Function *function = map_get(&importer->functions, key.bytes, key.length);
    text_release(&key);
    const struct onnx_operator *block = function ? find_block_of(importer, node) : NULL;
    return block && block->is_users ? NULL : function;
}

int64_t default_opset(Onnx__Opset *const *opsets, size_t n_opsets, int64_t otherwise)
{
    for (size_t i = 0; i < n_opsets; i++)
        if (is_default_domain(opsets[i]->domain))
            return opsets[i]->version;
    return otherwise;
}

const char *node_label(const Onnx__Node *node)
{
    return *node->name || !node->n_outputs ? node->name : node->outputs[0];
}

struct unsupported {
    struct text line;
    const Onnx__Node *first;
    size_t n_nodes;
};

struct operator_scan {
    struct importer *importer;
    LIST(struct unsupported *) kinds;
    LIST(const Onnx__Function *) functions;
    struct map by_kind, seen_functions;
};

static void list_node(struct operator_scan *scan, const Onnx__Node *node, int64_t opset)
{
    struct text kind = operator_name(node);
    if (find_operator(scan->importer, node, opset))
        text_format(&kind, " of opset %" PRId64, opset);
    void **slot = map_slot(&scan->by_kind, text_string(&kind), kind.length);
    if (!*slot) {
        *slot = arena_allocate(&scan->importer->scratch, 1, sizeof(struct unsupported));
        ((struct unsupported *)*slot)->first = node;
        LIST_PUSH(scan->kinds, *slot);
    }
    struct unsupported *entry = *slot;
    if (!entry->n_nodes)
        text_format(&entry->line, "%s: '%s'", text_string(&kind), node_label(node));
    else if (entry->n_nodes < MAX_NODES_SHOWN)
        text_format(&entry->line, ", '%s'", node_label(node));
    entry->n_nodes++;
    text_release(&kind);
}

static bool suits_opset(const struct onnx_operator *row, const Onnx__Node *node, int64_t opset)
{
    return row->is_users || !is_default_domain(node->domain) ||
           (opset >= (row->since ? row->since : OLDEST_OPSET) && opset <= NEWEST_OPSET);
}

static void scan_nodes(struct operator_scan *scan, int64_t opset, Onnx__Node *const *nodes, size_t n_nodes)
{
    for (size_t i = 0; i < n_nodes; i++) {
        const struct onnx_operator *row = find_operator(scan->importer, nodes[i], opset);
        const Onnx__Function *function = find_function(scan->importer, nodes[i]);
        if (function) {
            void **seen = map_slot(&scan->seen_functions, &function, sizeof function);
            if (!*seen)
                LIST_PUSH(scan->functions, function);
            *seen = scan;
        } else if (!row || !suits_opset(row, nodes[i], opset)) {
            list_node(scan, nodes[i], opset);
        }
    }
}

/* As the model language reads it. */
static void append_name(struct text *out, const char *name)
{
    bool plain = *name && !isdigit((unsigned char)*name);
    for (const char *next = name; *next; next++)
        plain = plain && (isalnum((unsigned char)*next) || *next == '_');
    text_format(out, "%s", plain ? "" : "`");
    for (const unsigned char *next = (const unsigned char *)name; *next; next++)
        text_format(out, *next < ' ' || strchr("`\\", *next) ? "\\x%02x" : "%c", *next);
    text_format(out, "%s", plain ? "" : "`");
}

static void append_outline(struct text *out, const Onnx__Node *node)
{
    struct text name = operator_name(node);
    text_format(out, "\n  block ");
    append_name(out, text_string(&name));
    text_release(&name);
    text_format(out, "(");
    for (size_t i = 0; i < node->n_inputs; i++)
        text_format(out, "%sx%zu", i ? ", " : "", i);
    for (size_t i = 0; i < node->n_attributes; i++) {
        text_format(out, "%s", i || node->n_inputs ? ", " : "");
        append_name(out, node->attributes[i]->name);
    }
    text_format(out, ") { return ... }");
}

static void append_advice(struct text *out, const struct operator_scan *scan)
{
    for (size_t i = 0; i < scan->kinds.count; i++)
        if (!strcmp(scan->kinds.items[i]->first->domain, "com.microsoft.nchwc")) {
            text_format(
                out, "\nONNX Runtime has laid the weights out for one kind of CPU, and the file does not say "
                     "which; use the original model, or optimise it with ORT_ENABLE_EXTENDED");
            return;
        }
    text_format(out, "\nan operator can be defined as a block in a .net file, given with --operators:");
    for (size_t i = 0; i < scan->kinds.count; i++)
        append_outline(out, scan->kinds.items[i]->first);
}

static void report(const struct operator_scan *scan, int64_t opset)
{
    struct text lines = {0};
    for (size_t i = 0; i < scan->kinds.count; i++) {
        struct unsupported *entry = scan->kinds.items[i];
        text_format(&lines, "\n  %s", text_string(&entry->line));
        if (entry->n_nodes > MAX_NODES_SHOWN)
            text_format(&lines, " and %zu more", entry->n_nodes - MAX_NODES_SHOWN);
        text_release(&entry->line);
    }
    if (opset < OLDEST_OPSET || opset > NEWEST_OPSET)
        text_format(&lines, "\nexport the model with an opset from %d to %d", OLDEST_OPSET, NEWEST_OPSET);
    else
        append_advice(&lines, scan);
    diag_error_at(scan->importer->diag, (struct location){scan->importer->file},
                  "%zu unsupported operator%s, in these nodes:%s", scan->kinds.count,
                  scan->kinds.count == 1 ? "" : "s", text_string(&lines));
    graph_fail(scan->importer->graph, "unsupported operators");
    text_release(&lines);
}

bool check_operators(struct importer *importer, int64_t opset, Onnx__Node *const *nodes, size_t n_nodes)
{
    struct operator_scan scan = {importer};
    scan_nodes(&scan, opset, nodes, n_nodes);
    for (size_t i = 0; i < scan.functions.count; i++) {
        const Onnx__Function *function = scan.functions.items[i];
        scan_nodes(&scan, default_opset(function->opsets, function->n_opsets, opset), function->nodes,
                   function->n_nodes);
    }
    if (scan.kinds.count)
        report(&scan, opset);
    free(scan.kinds.items);
    free(scan.functions.items);
    map_release(&scan.by_kind);
    map_release(&scan.seen_functions);
    return !scan.kinds.count;
}
