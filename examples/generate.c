/* Continues a prompt of token ids with a plan of models/llama.net, at batch 1: generate PLAN COUNT ID... */
#include <mpc.h>

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

static bool succeeded(mpc_status status)
{
    if (status != MPC_OK)
        fprintf(stderr, "generate: %s\n", mpc_last_error());
    return status == MPC_OK;
}

/* The logits have no buffer, so they stay on the GPU. */
static bool run(mpc_context *context, const char *entry, const int64_t *ids, int64_t count, int64_t *next)
{
    return succeeded(mpc_select_entry(context, entry)) &&
           succeeded(mpc_set_input_shape(context, "input_ids", (int64_t[]){1, count}, 2)) &&
           succeeded(mpc_set_input(context, "input_ids", ids, (size_t)count * sizeof *ids)) &&
           succeeded(mpc_set_output(context, "next_ids", next, sizeof *next)) && succeeded(mpc_run(context));
}

/* A prompt of any length goes in by chunks, and -1 fills the last. */
static bool prefill(const mpc_plan *plan, mpc_context *context, char **words, int n_words, int64_t *next)
{
    int64_t size = mpc_tensor_dims(mpc_plan_input(plan, 0, 0))[1];
    int64_t *chunk = calloc((size_t)size, sizeof *chunk);
    bool ok = chunk != NULL;
    for (int64_t first = 0; ok && first < n_words; first += size) {
        for (int64_t i = 0; i < size; i++)
            chunk[i] = first + i < n_words ? strtoll(words[first + i], NULL, 10) : -1;
        ok = run(context, "prefill", chunk, size, next);
    }
    free(chunk);
    return ok;
}

int main(int argc, char **argv)
{
    if (argc < 4) {
        fprintf(stderr, "usage: generate PLAN COUNT ID...\n");
        return 2;
    }
    mpc_plan *plan = NULL;
    mpc_context *context = NULL;
    int64_t token = 0;
    bool ok = succeeded(mpc_plan_load(argv[1], &plan)) &&
              succeeded(mpc_context_create(plan, MPC_CURRENT_DEVICE, &context)) &&
              prefill(plan, context, argv + 3, argc - 3, &token);
    for (long left = strtol(argv[2], NULL, 10); ok && left > 0; left--) {
        int64_t last = token;
        printf("%" PRId64 "%c", last, left > 1 ? ' ' : '\n');
        ok = left == 1 || run(context, "decode", &last, 1, &token);
    }
    mpc_context_free(context);
    mpc_plan_free(plan);
    return ok ? 0 : 1;
}
