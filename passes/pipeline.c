#include "passes/pipeline.h"

#include "ir/text/dump.h"
#include "ir/verify.h"
#include "passes/pass.h"
#include "passes/training/autodiff/autodiff.h"

#include <assert.h>
#include <string.h>

enum when { ALWAYS, OPTIONAL, COMPILED_ONLY };

struct pass {
    struct pass_info info;
    bool in_eager;
    graph_pass *run; /* NULL for the passes that follow the graph's last rewrite */
};

#define PASS(name, when, run, summary)                                                                       \
    {                                                                                                        \
        {name, summary, (when) != ALWAYS}, (when) != COMPILED_ONLY, run                                      \
    }

/* The part of another pass that works on a training step's forward pass, so that it carries over to the
 * gradients. */
#define FORWARD_PART(name, whole, run, summary)                                                              \
    {                                                                                                        \
        {name, summary, true, whole}, false, run                                                             \
    }

static bool run_autodiff(struct graph *graph, const struct pass_context *context)
{
    return differentiate(graph, context->diag);
}

static const struct pass passes[] = {
    FORWARD_PART("raise-forward", "raise", raise_forward_attention,
                 "recognise attention in a training step before its gradients are made"),
    FORWARD_PART("batch-first-forward", "batch-first", keep_forward_batch_first,
                 "keep a training step batch-first before its gradients are made"),
    FORWARD_PART("trim-forward", "trim", trim_forward_pass,
                 "trim a training step before its gradients are made"),
    FORWARD_PART("merge-forward", "merge", join_projections,
                 "join trained matmuls that read the same tensor"),
    FORWARD_PART("pool-first", "recompute", pool_before_relu,
                 "move a ReLU after the max pool that follows it"),
    PASS("autodiff", ALWAYS, run_autodiff, "add the backward pass of a training step"),
    PASS("fold", OPTIONAL, fold_constants, "compute at compile time what depends only on constants"),
    PASS("batch-first", COMPILED_ONLY, keep_batch_first,
         "apply linear layers outside a swap of batch and tokens"),
    PASS("simplify", COMPILED_ONLY, simplify, "remove identities and common subexpressions; join views"),
    PASS("raise", OPTIONAL, raise_layers, "recognise spelled-out attention, norms and GELU"),
    PASS("sink-views", COMPILED_ONLY, sink_views, "move pointwise work to the convolution behind its views"),
    PASS("fold-batch-norm", COMPILED_ONLY, fold_batch_norm, "move scales and shifts into weights and biases"),
    PASS("trim", COMPILED_ONLY, trim_unneeded, "compute only the part of a tensor that an output needs"),
    PASS("integer", OPTIONAL, multiply_quantized, "multiply a quantised model's 8-bit codes on tensor cores"),
    PASS("commit", OPTIONAL, commit_if_sound, "let a training step that fails change no state"),
    PASS("update-state", ALWAYS, settle_updates, "update states in place, unless the run fails"),
    PASS("reshape-conv", COMPILED_ONLY, reshape_convolutions, "give convolutions shapes that run faster"),
    PASS("recompute", COMPILED_ONLY, recompute_for_backward,
         "recompute ReLU masks in the backward pass, instead of reading them"),
    PASS("postpone", COMPILED_ONLY, postpone_totals, "sum the loss later, off the critical path"),
    PASS("scatter", ALWAYS, multiply_out_scatters, "turn scatter-adds into matmuls and lookups"),
    PASS("precision", OPTIONAL, assign_precision, "choose each tensor's width; without it all is fp32"),
    PASS("narrow-state", ALWAYS, narrow_states, "store a cache in the 16 bits that its readers take"),
    PASS("cache-attention", COMPILED_ONLY, attend_to_caches,
         "give a few queries over a cache to a kernel that stops at each row's length"),
    PASS("legalize", ALWAYS, legalize_contractions, "give loop kernels what no library takes"),
    PASS("epilogue", OPTIONAL, absorb_epilogues, "fuse bias, residual and activation into contractions"),
    PASS("merge", COMPILED_ONLY, merge_matmuls, "join matmuls that read the same tensor"),
    PASS("groups", COMPILED_ONLY, join_groups, "join narrow or odd groups to reach the tensor cores"),
    PASS("interleave", COMPILED_ONLY, interleave_gates, "put a gated MLP's gates beside their values"),
    PASS("pad", COMPILED_ONLY, pad_channels, "pad odd channel counts to reach the tensor cores"),
    PASS("prologue", COMPILED_ONLY, absorb_prologues,
         "fuse a batch norm and ReLU into the convolution after them"),
    PASS("shortcuts", COMPILED_ONLY, join_shortcuts,
         "join a projection shortcut to the convolution that adds it"),
    PASS("fp8", OPTIONAL, narrow_to_fp8, "give E4M3 factors to contractions, with `--precision fp8`"),
    PASS("fp8-residuals", COMPILED_ONLY, narrow_residuals,
         "let convolutions add the E4M3 copy of a residual"),
    PASS("wide-results", COMPILED_ONLY, widen_results, "let a last matmul write its FP32 output itself"),
    PASS("quantize", COMPILED_ONLY, quantize_weights, "store weights in 8 or 4 bits, with `--quantize`"),
    PASS("matvec", COMPILED_ONLY, choose_matvecs,
         "give a decoder's matmuls, and those with narrow weights, to matrix-vector kernels"),
    PASS("shadow", COMPILED_ONLY, keep_weight_copies, "let the optimizer write the 16-bit copies of weights"),
    PASS("guard", OPTIONAL, prove_bounds,
         "watch each run of `auto`, and repeat it in FP32 if it leaves FP16's range"),
    PASS("decompose", ALWAYS, decompose, "spell out norms, softmax and long scans"),
    PASS("channel-groups", COMPILED_ONLY, reduce_channels_first,
         "reduce a channels-last group norm channel by channel"),
    PASS("unpad", COMPILED_ONLY, unpad_rows, "with ranges, store live rows first so that kernels stop early"),
    PASS("layout", COMPILED_ONLY, assign_layout, "keep convolutions' tensors channels-last"),
    PASS("concat", COMPILED_ONLY, place_concats, "write the parts of a concatenation straight into it"),
    PASS("fuse", OPTIONAL, NULL, "put neighbouring nodes into one loop kernel"),
    PASS("batch", OPTIONAL, NULL, "update many parameters in one launch, beside the backward pass"),
    PASS("fuse-epilogue", COMPILED_ONLY, NULL,
         "run a loop kernel inside the tensor-core kernel whose result it reads"),
    PASS("schedule", COMPILED_ONLY, NULL, "run independent steps on parallel streams"),
    PASS("overlap", COMPILED_ONLY, NULL, "use programmatic dependent launch between kernels"),
    PASS("memory", OPTIONAL, NULL, "reuse the memory of tensors that are dead"),
};

const struct pass_info *pass_info(size_t index)
{
    return index < COUNT_OF(passes) ? &passes[index].info : NULL;
}

static const struct pass *find_pass(const char *name)
{
    for (const struct pass *pass = passes; pass < passes + COUNT_OF(passes); pass++)
        if (!strcmp(pass->info.name, name))
            return pass;
    return NULL;
}

static size_t pass_index(const char *name)
{
    const struct pass *pass = find_pass(name);
    assert(pass);
    return (size_t)(pass - passes);
}

bool pass_enabled(const struct pass_context *context, const char *name)
{
    size_t index = pass_index(name);
    const struct pass *pass = &passes[index];
    return !pass->info.optional ||
           (!(context->disabled >> index & 1) && (pass->in_eager || !context->eager) &&
            (!pass->info.part_of || pass_enabled(context, pass->info.part_of)));
}

bool pass_dumped(const struct pass_context *context, const char *name)
{
    return context->dump_stream && context->dumped >> pass_index(name) & 1;
}

bool pass_agree(const struct pass_context *context, const char *topic, int64_t a, int64_t b, bool choice)
{
    if (!context->agreed)
        return choice;
    struct arena *arena = &context->agreed->keys;
    const char *key = arena_format(arena, "%s %lld %lld", topic, (long long)a, (long long)b);
    void **slot = map_slot(context->agreed, key, strlen(key));
    if (!*slot)
        *slot = arena_copy(arena, &choice, sizeof choice);
    return *(const bool *)*slot;
}

static void dump(const struct graph *graph, const char *name, FILE *stream)
{
    struct text text = {0};
    graph_print(graph, &text);
    fprintf(stream, "# after %s\n%s", name, text_string(&text));
    text_release(&text);
}

/* Passes spell new weights as nodes over old ones, and leave the arithmetic to constant folding. The source
 * graph keeps its nodes, and once layouts are chosen a copy must stay a copy. */
static bool folds_after(const struct pass *pass)
{
    return pass > find_pass("fold") && pass < find_pass("unpad");
}

bool pipeline_run_pass(struct graph *graph, const char *name, const struct pass_context *context)
{
    const struct pass *pass = find_pass(name);
    if (!pass || !pass->run)
        return diag_error(context->diag, "there is no pass '%s' that rewrites the graph", name);
    /* These two also have duties that cannot be left out, and look at their switches themselves. */
    bool runs = pass_enabled(context, name) || pass->run == assign_precision || pass->run == assign_layout;
    if (runs && pass->run(graph, context) && !diag_failed(context->diag) && folds_after(pass) &&
        pass_enabled(context, "fold"))
        fold_constants(graph, context);
    if (diag_failed(context->diag))
        return false;
    if (graph->error[0])
        return diag_error_at(context->diag, graph->error_location, "in the %s pass: %s", name, graph->error);
    if (pass_dumped(context, name))
        dump(graph, name, context->dump_stream);
    return graph_verify(graph, name, context->diag);
}

static bool run_range(struct graph *graph, const struct pass *first, const struct pass *last,
                      const struct pass_context *context)
{
    for (const struct pass *pass = first; pass->run && (!last || pass <= last); pass++)
        if (!pipeline_run_pass(graph, pass->info.name, context))
            return false;
    return true;
}

bool pipeline_prepare(struct graph *graph, const struct pass_context *context)
{
    FOR_NODES (node, graph)
        if (node->op == OP_GRADIENT)
            return run_range(graph, passes, find_pass("autodiff"), context);
    if (graph->mode == GRAPH_EVALUATION) /* the later `merge` joins only constants */
        return run_range(graph, find_pass("merge-forward"), find_pass("merge-forward"), context) &&
               differentiate(graph, context->diag);
    return differentiate(graph, context->diag); /* which only drops `detach` */
}

bool pipeline_run(struct graph *graph, const char *after, const char *last,
                  const struct pass_context *context)
{
    graph_remove_dead(graph);
    return run_range(graph, after ? &passes[pass_index(after) + 1] : passes,
                     last ? &passes[pass_index(last)] : NULL, context);
}
