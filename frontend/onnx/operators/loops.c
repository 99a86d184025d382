/* Loop and Scan, whose bodies are imported once for each round. */
#include "frontend/onnx/operators/compose.h"

#include <inttypes.h>
#include <stdlib.h>

/* Of a loop that may stop early at run time, where every round up to its count has to be computed. */
enum { MOST_OPEN_ROUNDS = 4096 };

struct loop {
    struct call *call;
    struct subgraph body;
    struct binding *inputs, *outputs; /* the body's, in one round */
    struct binding *carried;          /* among the inputs */
    int n_carried, n_stacked;
    LIST(struct node *) rows; /* by round, and then by stacked output */
};

/* The body has `n_inputs` inputs, of which those from `first_carried` are the node's from `first_given`. */
static bool open_loop(struct loop *loop, int n_inputs, int first_carried, int first_given, int n_leading)
{
    struct call *call = loop->call;
    const Onnx__Attribute *body = call_required(call, "body", FORM_GRAPH);
    if (!body || !subgraph_open(call, body, &loop->body))
        return false;
    loop->n_stacked = (int)loop->body.source->n_outputs - n_leading - loop->n_carried;
    if (loop->body.source->n_inputs != (size_t)n_inputs || loop->n_stacked < 0 ||
        call->n_outputs > loop->n_carried + loop->n_stacked)
        return graph_fail(call->graph, "its body's inputs and outputs do not match its own");
    loop->inputs = call_scratch(call, n_inputs, sizeof *loop->inputs);
    loop->outputs = call_scratch(call, (int64_t)loop->body.source->n_outputs, sizeof *loop->outputs);
    loop->carried = loop->inputs + first_carried;
    for (int i = 0; i < loop->n_carried; i++)
        loop->carried[i] = call->inputs[first_given + i];
    return true;
}

static void close_loop(struct loop *loop)
{
    for (int i = 0; !call_failed(loop->call) && i < MIN(loop->n_carried, loop->call->n_outputs); i++)
        loop->call->outputs[i] = loop->carried[i];
    subgraph_close(&loop->body);
    free((void *)loop->rows.items);
}

static bool keep_rows(struct loop *loop, const struct binding *results)
{
    for (int i = 0; i < loop->n_stacked; i++) {
        if (!results[i].tensor)
            return graph_fail(loop->call->graph, "only tensors can be stacked");
        LIST_PUSH(loop->rows, results[i].tensor);
    }
    return true;
}

/* Without any round, the rows are those of a trial round, for their shape. */
static struct node *stacked(struct loop *loop, int index, int64_t n_rounds, int64_t axis, bool backwards)
{
    struct call *call = loop->call;
    int64_t count = MAX(n_rounds, 1);
    struct node **parts = (struct node **)call_scratch(call, count, sizeof(struct node *));
    for (int64_t i = 0; i < count && loop->rows.items; i++) {
        struct node *row = loop->rows.items[(backwards ? count - 1 - i : i) * loop->n_stacked + index];
        parts[i] = compose_unsqueeze(call->graph, row, 1 << checked_axis(call, axis, row->type.rank + 1));
    }
    return build_slice(call->graph, build_concat(call->graph, parts, (int)count, axis), axis, 0, n_rounds, 1);
}

/* Integers are folded, so that a counter is no chain as long as the loop. */
static struct binding carried_on(struct call *call, struct binding result)
{
    if (result.tensor && !dtype_is_float(result.tensor->type.dtype) && type_count(&result.tensor->type) == 1)
        result.tensor = compose_folded(call, result.tensor);
    return result;
}

/* `running` is NULL, or else says at run time whether the round counts. */
static bool take_round(struct loop *loop, const struct binding *results, struct node *running)
{
    struct call *call = loop->call;
    for (int i = 0; i < loop->n_carried; i++) {
        struct node *old = loop->carried[i].tensor, *new = results[i].tensor;
        if (running && (!old || !new || !type_same_shape(&old->type, &new->type)))
            return fail_at_run_time(call, running, "when it stops",
                                    "what it carries must be tensors that keep their shapes");
        loop->carried[i] = running ? (struct binding){build_where(call->graph, running, new, old)}
                                   : carried_on(call, results[i]);
    }
    return !call_failed(call) && keep_rows(loop, results + loop->n_carried);
}

static bool import_round(struct loop *loop, int64_t round, struct node *condition, struct node *running)
{
    struct graph *graph = loop->call->graph;
    loop->inputs[0] = (struct binding){build_integer(graph, DTYPE_I64, round)};
    loop->inputs[1] = (struct binding){condition};
    return !call_failed(loop->call) &&
           subgraph_import(loop->call, &loop->body, running, loop->inputs, loop->outputs);
}

static bool check_open_loop(struct loop *loop, const struct node *running, int64_t count)
{
    if (count > MOST_OPEN_ROUNDS)
        return fail_at_run_time(loop->call, running, "when it stops",
                                "it needs a count of at most 4096 rounds, all of which are computed");
    return loop->call->n_outputs <= loop->n_carried ||
           fail_at_run_time(loop->call, running, "when it stops",
                            "the lengths of its stacked outputs are not known; let it run to its count");
}

static bool is_false(struct call *call, const struct node *condition)
{
    struct tensor value;
    return !known_value(call->importer, condition, &value) || !tensor_integer_at(&value, 0);
}

/* Returns the number of rounds. A loop without a condition ignores the one that its body gives. */
static int64_t run_rounds(struct loop *loop, int64_t count)
{
    struct call *call = loop->call;
    struct graph *graph = call->graph;
    struct node *yes = build_integer(graph, DTYPE_BOOL, 1), *given = call_input(call, 1);
    struct node *condition = given ? build_reshape(graph, given, 0, NULL) : yes;
    int64_t round = 0;
    for (; round < count && condition; round++) {
        struct node *running = runtime_source(call->importer, condition) ? condition : NULL;
        if ((running ? !check_open_loop(loop, running, count) : is_false(call, condition)) ||
            !import_round(loop, round, given ? compose_reshape_like(graph, yes, &given->type) : yes,
                          running) ||
            !take_round(loop, loop->outputs + 1, running))
            break;
        if (given && !loop->outputs[0].tensor)
            graph_fail(graph, "its body's condition is no tensor");
        if (given)
            condition = build_binary(graph, OP_AND, running ? running : yes,
                                     build_reshape(graph, loop->outputs[0].tensor, 0, NULL));
    }
    return round;
}

static struct node *counted_loop(struct call *call)
{
    if (!call_input(call, 0) && !call_input(call, 1))
        return graph_fail(call->graph, "it has neither a count nor a condition, so it never ends");
    struct loop loop = {call, .n_carried = MAX(call->n_inputs - 2, 0)};
    int64_t count = input_integer(call, 0, INT64_MAX), n_rounds = 0;
    if (open_loop(&loop, 2 + loop.n_carried, 2, 2, 1))
        n_rounds = run_rounds(&loop, count);
    if (!call_failed(call) && !n_rounds && call->n_outputs > loop.n_carried &&
        import_round(&loop, 0, build_integer(call->graph, DTYPE_BOOL, 1),
                     build_integer(call->graph, DTYPE_BOOL, 0)))
        keep_rows(&loop, loop.outputs + 1 + loop.n_carried);
    for (int i = loop.n_carried; i < call->n_outputs && !call_failed(call); i++)
        call_output(call, i, stacked(&loop, i - loop.n_carried, n_rounds, 0, false));
    close_loop(&loop);
    return NULL;
}

/* An attribute with a value for each of `count` inputs or outputs, which is 0 by default. */
static const int64_t *for_each(struct call *call, const char *name, int count)
{
    struct integers list = call_integers(call, name);
    if (list.at && list.count != count)
        graph_fail(call->graph, "'%s' must hold %d values, not %" PRId64, name, count, list.count);
    return list.at && list.count == count ? list.at : call_scratch(call, count, sizeof(int64_t));
}

/* Returns the number of rounds. */
static int64_t scan_rounds(struct loop *loop, struct node *const *scanned, int n_scanned,
                           const char *directions)
{
    struct call *call = loop->call;
    const int64_t *axes = for_each(call, "scan_input_axes", n_scanned),
                  *backwards = for_each(call, directions, n_scanned);
    int64_t length = scanned[0]->type.dims[checked_axis(call, axes[0], scanned[0]->type.rank)];
    if (!length)
        graph_fail(call->graph, "there is nothing to scan in %s", type_name(&scanned[0]->type).text);
    for (int64_t round = 0; round < length && !call_failed(call); round++) {
        for (int i = 0; i < n_scanned; i++) {
            int axis = checked_axis(call, axes[i], scanned[i]->type.rank);
            if (scanned[i]->type.dims[axis] != length)
                graph_fail(call->graph, "the inputs that it scans differ in length");
            struct node *row =
                build_slice(call->graph, scanned[i], axis, backwards[i] ? length - 1 - round : round, 1, 1);
            loop->inputs[loop->n_carried + i].tensor = compose_squeeze(call->graph, row, 1 << axis);
        }
        if (!call_failed(call) && subgraph_import(call, &loop->body, NULL, loop->inputs, loop->outputs))
            take_round(loop, loop->outputs, NULL);
    }
    return length;
}

/* Over the node's inputs from `first`. */
static void scan_from(struct call *call, int first, const char *directions)
{
    int64_t n_scanned = call_integer(call, "num_scan_inputs", 0);
    if (n_scanned < 1 || n_scanned > call->n_inputs - first) {
        graph_fail(call->graph, "'num_scan_inputs' must be from 1 to the number of inputs");
        return;
    }
    struct loop loop = {call, .n_carried = call->n_inputs - first - (int)n_scanned};
    struct node **scanned = (struct node **)call_scratch(call, n_scanned, sizeof(struct node *));
    for (int i = 0; i < n_scanned; i++)
        scanned[i] = call_input(call, first + loop.n_carried + i);
    if (open_loop(&loop, call->n_inputs - first, 0, first, 0)) {
        int64_t length = scan_rounds(&loop, scanned, (int)n_scanned, directions);
        const int64_t *axes = for_each(call, "scan_output_axes", loop.n_stacked),
                      *backwards = for_each(call, "scan_output_directions", loop.n_stacked);
        for (int i = 0; loop.n_carried + i < call->n_outputs && !call_failed(call); i++)
            call_output(call, loop.n_carried + i, stacked(&loop, i, length, axes[i], backwards[i]));
    }
    close_loop(&loop);
}

/* In opset 8, every input and output has a batch axis first, whose rows are scanned apart. */
static struct node *scan_batch(struct call *call)
{
    if (call->x || call->n_inputs < 2 || !call_input(call, 1) || !check_rank(call, 1, 1, MAX_RANK))
        return graph_fail(call->graph, "in opset 8 it takes a batch, and 'sequence_lens' is not supported");
    int64_t batch = call_input(call, 1)->type.dims[0];
    if (batch > MAX_NODES)
        return graph_fail(call->graph, "a batch of %" PRId64 " is too large", batch);
    struct node **parts = (struct node **)call_scratch(call, batch * call->n_outputs, sizeof(struct node *));
    struct call one = *call;
    one.inputs = call_scratch(call, call->n_inputs, sizeof *one.inputs);
    for (int64_t row = 0; row < batch && !call_failed(call); row++) {
        for (int i = 1; i < call->n_inputs; i++)
            one.inputs[i].tensor =
                compose_squeeze(call->graph, build_slice(call->graph, call_input(call, i), 0, row, 1, 1), 1);
        if (!call_failed(call))
            scan_from(&one, 1, "directions");
        for (int i = 0; i < call->n_outputs; i++)
            parts[i * batch + row] = compose_unsqueeze(call->graph, one.outputs[i].tensor, 1);
    }
    for (int i = 0; i < call->n_outputs; i++)
        call_output(call, i, build_concat(call->graph, parts + i * batch, (int)batch, 0));
    return NULL;
}

static struct node *scan(struct call *call)
{
    for (int i = call->opset < 9; i < call->n_inputs; i++)
        if (!call_input(call, i))
            return graph_fail(call->graph, "its input %d is missing", i);
    if (call->opset < 9)
        return scan_batch(call);
    scan_from(call, 0, "scan_input_directions");
    return NULL;
}

const struct onnx_operator onnx_loops[] = {
    {"Loop", 1, 0, MANY_OPTIONAL, counted_loop, .known = INPUT(0), .sequences = ~(INPUT(0) | INPUT(1))},
    {"Scan", 8, 0, MANY_OPTIONAL, scan},
    {0},
};
