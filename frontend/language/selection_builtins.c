/* The builtins of scatters, of selections, and of the counted dimensions that those give. */
#include "frontend/language/builtins.h"
#include "ir/counts.h"
#include "ir/lookups.h"

#include <string.h>

/* (updates, indices, rows, the reduction's name) */
static struct value builtin_scatter_reduce(struct interpreter *in, const struct value *arguments)
{
    enum scatter_reduction reduction = REDUCTION_SUM;
    while (strcmp((const char *[]){"sum", "prod", "amax", "amin"}[reduction], arguments[3].string) != 0)
        reduction++;
    return built(in, build_scatter_reduce(in->graph, arguments[0].node, arguments[1].node,
                                          arguments[2].integer, reduction));
}

static struct value builtin_scattered_elements(struct interpreter *in, const struct value *arguments)
{
    return built(in, build_scattered_elements(in->graph, arguments[0].node, arguments[1].node));
}

static struct value builtin_unexpanded(struct interpreter *in, const struct value *arguments)
{
    struct node *x = arguments[0].node;
    return built(in, x->op == OP_BROADCAST ? x->inputs[0] : x);
}

static struct value builtin_search(struct interpreter *in, const struct value *arguments)
{
    return built(in, build_search(in->graph, arguments[0].node, arguments[1].node));
}

/* (boxes, groups, threshold, most) */
static struct value builtin_suppress(struct interpreter *in, const struct value *arguments)
{
    union attributes attributes = {0};
    attributes.suppress.most = arguments[3].integer;
    struct node *operands[] = {arguments[0].node, arguments[1].node, arguments[2].node};
    return built(in, graph_add(in->graph, OP_SUPPRESS, operands, 3, &attributes, NULL));
}

static struct value builtin_require(struct interpreter *in, const struct value *arguments)
{
    struct node *holds = build_cast(in->graph, arguments[1].node, DTYPE_BOOL);
    return built(in, build_required(in->graph, arguments[0].node, holds, arguments[2].string));
}

static struct value builtin_count(struct interpreter *in, const struct value *arguments)
{
    struct node *x = arguments[0].node, *count = node_count(x, arguments[1].integer);
    return count ? built(in, count) : value_integer(x->type.dims[arguments[1].integer]);
}

static struct value builtin_counted(struct interpreter *in, const struct value *arguments)
{
    return built(in, build_counted(in->graph, arguments[0].node, arguments[1].integer, arguments[2].node));
}

/* (x, a set of dimensions, the filler) */
static struct value builtin_uncounted(struct interpreter *in, const struct value *arguments)
{
    return built(in, build_uncounted(in->graph, arguments[0].node, arguments[1].integer, arguments[2].node));
}

/* (x, dim, start, stop, step, capacity) */
static struct value builtin_between(struct interpreter *in, const struct value *arguments)
{
    return built(in, build_between(in->graph, arguments[0].node, arguments[1].integer, arguments[2].node,
                                   arguments[3].node, arguments[4].integer, arguments[5].integer));
}

const struct builtin selection_builtins[] = {
    {"_between", builtin_between},
    {"_count", builtin_count},
    {"_counted", builtin_counted},
    {"_scatter_reduce", builtin_scatter_reduce},
    {"_scattered_elements", builtin_scattered_elements},
    {"_search", builtin_search},
    {"_suppress", builtin_suppress},
    {"_uncounted", builtin_uncounted},
    {"_unexpanded", builtin_unexpanded},
    {"require", builtin_require},
    {0},
};
