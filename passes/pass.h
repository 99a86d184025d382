/* The passes that rewrite the graph. Each says whether it changed anything, and reports a failure in the
 * context's diag. Each file opens with what its pass does. */
#ifndef PASSES_PASS_H
#define PASSES_PASS_H

#include "passes/context.h"

typedef bool graph_pass(struct graph *graph, const struct pass_context *context);

graph_pass simplify, eliminate_common_subexpressions, fold_constants, raise_layers, raise_forward_attention,
    fold_batch_norm, trim_unneeded, reshape_convolutions, assign_precision, legalize_contractions,
    absorb_epilogues, merge_matmuls, interleave_gates, pad_channels, decompose, assign_layout, place_concats,
    multiply_out_scatters, recompute_for_backward, commit_if_sound, postpone_totals, keep_weight_copies,
    absorb_prologues, widen_results, prove_bounds, reduce_channels_first, join_shortcuts;
graph_pass attend_to_caches, quantize_weights, choose_matvecs;
graph_pass keep_batch_first, sink_views, join_groups, multiply_quantized, narrow_to_fp8, narrow_residuals;
graph_pass settle_updates, narrow_states, unpad_rows;
/* These take a training step that is not yet differentiated. */
graph_pass keep_forward_batch_first, trim_forward_pass, join_projections, pool_before_relu;

/* Whether its kernels read channels 16 bytes at a time. Only the libraries' FP32 kernels do not. */
bool wants_whole_words(const struct node *contraction, const struct pass_context *context);
/* cuDNN's kernels without tensor cores are the only ones that want channels first. */
bool wants_channels_last(const struct node *contraction, const struct pass_context *context);
/* Whether a library takes this contraction in its preferred layout. */
bool library_accepts(const struct node *node, const struct pass_context *context);

#endif
