/* The interleave pass: alternates the columns of a gated MLP's two halves, 8 at a time. A thread of the
 * matmul then holds a gate beside its value, and an epilogue can join them. Requires folded constants, after
 * `merge`.
 *
 *     h = matmul(x, w), y = silu(h[:, :n]) * h[:, n:]   ->   the same, on every other 8 columns of h
 */
#include "ir/gpu.h"
#include "passes/pass.h"
#include "passes/rewrite.h"

#include <stdlib.h>

enum { RUN = 8, BOTH_HALVES = 3 };

/* By node id. */
struct gating {
    int matmul;       /* the id of the one whose halves the node is a pointwise function of; 0 for none */
    int halves;       /* a bit for each */
    bool halves_meet; /* of a matmul: some node is a function of both */
    bool is_read_otherwise;
    struct node *interleaved;
};

static bool can_interleave(const struct node *node)
{
    if (node->op != OP_MATMUL || node->in_loop_kernel || node->n_users != 2 ||
        node->attributes.matmul.epilogue.has_residual || !dtype_is_half(node->type.dtype) ||
        node->inputs[1]->type.rank != 2 || node->type.rank + 2 > MAX_RANK ||
        width_of(node) % (2 * (int64_t)RUN))
        return false;
    for (int i = 1; i < node->n_inputs; i++)
        if (node->inputs[i]->op != OP_CONSTANT)
            return false;
    return true;
}

/* Its bit, or 0 for a node that is not half of such a matmul's columns. */
static int half_of(const struct node *node)
{
    if (node->op != OP_SLICE || !can_interleave(node->inputs[0]))
        return 0;
    int last = node->type.rank - 1;
    int64_t start = node->attributes.slice.start[last], half = width_of(node->inputs[0]) / 2;
    for (int axis = 0; axis <= last; axis++)
        if (node->attributes.slice.step[axis] != 1)
            return 0;
    bool is_half =
        width_of(node) == half && 2 * type_count(&node->type) == type_count(&node->inputs[0]->type);
    return is_half && start % half == 0 ? 1 << (start / half) : 0;
}

static void follow_halves(const struct node *node, struct gating *all)
{
    struct gating *own = &all[node->id];
    if ((own->halves = half_of(node)))
        own->matmul = node->inputs[0]->id;
    for (int i = 0; i < node->n_inputs; i++) {
        const struct gating *operand = &all[node->inputs[i]->id];
        if (node_class(node) != CLASS_ELEMENTWISE) {
            if (operand->matmul && node->inputs[i]->op == OP_SLICE)
                all[operand->matmul].is_read_otherwise = true;
        } else if (operand->matmul && own->matmul <= operand->matmul) {
            own->halves = operand->halves | (own->matmul == operand->matmul ? own->halves : 0);
            own->matmul = operand->matmul;
        }
    }
    if (own->halves == BOTH_HALVES)
        all[own->matmul].halves_meet = true;
}

/* The last axis becomes three. */
static struct node *split_columns(struct graph *graph, struct node *x, int64_t outer, int64_t inner)
{
    struct type type = x->type;
    type.dims[type.rank - 1] = outer;
    type.dims[type.rank] = inner;
    type.dims[type.rank + 1] = RUN;
    return build_reshape(graph, x, type.rank + 2, type.dims);
}

static struct node *interleave_columns(struct graph *graph, struct node *x)
{
    int64_t runs = width_of(x) / 2 / RUN;
    int rank = x->type.rank;
    struct node *swapped = build_transpose(graph, split_columns(graph, x, 2, runs),
                                           rank == 1 ? (int64_t[]){1, 0, 2} : (int64_t[]){0, 2, 1, 3});
    return build_reshape(graph, swapped, rank, x->type.dims);
}

static struct node *interleave_node(struct graph *graph, struct node *node, void *context)
{
    struct gating *all = context, *own = &all[node->id];
    if (own->halves_meet && !own->is_read_otherwise) {
        struct node *operands[3] = {node->inputs[0]};
        for (int i = 1; i < node->n_inputs; i++)
            operands[i] = interleave_columns(graph, node->inputs[i]);
        own->interleaved = rebuild(graph, node, operands, node->n_inputs, NULL, NULL);
        if (own->interleaved)
            node_explain(graph, own->interleaved, "the columns of its two halves alternate, %d at a time",
                         RUN);
        return NULL;
    }
    struct node *whole = node->op == OP_SLICE && own->matmul ? all[own->matmul].interleaved : NULL;
    if (!whole)
        return NULL;
    struct node *runs = split_columns(graph, whole, width_of(node) / RUN, 2);
    return build_reshape(graph, build_slice(graph, runs, -2, own->halves >> 1, 1, 1), node->type.rank,
                         node->type.dims);
}

bool interleave_gates(struct graph *graph, const struct pass_context *context)
{
    if (!pass_enabled(context, "fold") || !pass_enabled(context, "fuse-epilogue") ||
        !pass_agree(context, "gates interleave", 0, 0, gpu_has(context->architecture, GPU_WGMMA)))
        return false;
    struct gating *all = allocate(graph->nodes.count, sizeof *all);
    graph_count_users(graph);
    FOR_NODES (node, graph)
        follow_halves(node, all);
    bool changed = graph_rewrite(graph, interleave_node, all);
    free(all);
    return changed;
}
