#include "compiler/select/selection.h"

#include "compiler/codegen/family.h"
#include "compiler/select/operands.h"
#include "runtime/library/library.h"
#include "runtime/plan/step_kind.h"

#include <inttypes.h>
#include <string.h>

enum {
    /* Room for the few counters that another version's kernel may want, should the choice not load. */
    SPARE_WORKSPACE_BYTES = 512,
    ATTENTION_COUNTER_BYTES = 256 << 10,
    ATTENTION_TILE = 128,
    /* What cuBLASLt asks for on its largest GPUs. */
    USUAL_WORKSPACE_LIMIT = 32 << 20
};

static const char *const level_names[] = {[TUNE_OFF] = "off", [TUNE_FAST] = "fast", [TUNE_FULL] = "full"};

static int64_t word_at(struct plan_bytes bytes, size_t index)
{
    int64_t word;
    memcpy(&word, (const char *)bytes.data + index * sizeof word, sizeof word);
    return word;
}

const char *selection_key(const struct plan_step *step, const struct target *target, struct arena *arena)
{
    struct plan_bytes description = step_description(step);
    /* Without its final zeros a key stays the same when a description grows. */
    size_t n_words = description.size / sizeof(int64_t);
    while (n_words && !word_at(description, n_words - 1))
        n_words--;
    struct text text = {0};
    text_format(&text, "sm_%" PRIu32, target->architecture);
    if (!target->no_libraries)
        text_format(&text, " cudnn %" PRIu64 " cublaslt %" PRIu64, library_version(LIBRARY_CUDNN),
                    library_version(LIBRARY_CUBLASLT));
    text_format(&text, " kernels %d %s", TENSOR_KERNELS_REVISION, step_kind_name(step));
    for (size_t i = 0; i < n_words; i++)
        text_format(&text, "%c%" PRId64, i ? ',' : ' ', word_at(description, i));
    const char *key = arena_format(arena, "%s", text_string(&text));
    text_release(&text);
    return key;
}

uint64_t selection_workspace(uint64_t needed)
{
    return (uint64_t)round_up((int64_t)needed + SPARE_WORKSPACE_BYTES, PLAN_ALIGNMENT);
}

uint64_t selection_attention_workspace(const struct plan_step *step)
{
    const struct attention_description *attention = &step->attention;
    if (step->kind != STEP_ATTENTION_BACKWARD)
        return ATTENTION_COUNTER_BYTES;
    const int64_t *q = attention->q.dims;
    int64_t rows = q[0] * q[1] * round_up(q[2], ATTENTION_TILE);
    /* For each query: the gradient of its scores in 16 bits, or else its FP32 accumulators for dq, which
     * all GPUs but Hopper keep twice; and a few single values. */
    int64_t row_bytes = attention->math.deterministic ? 2 * round_up(attention->k.dims[2], ATTENTION_TILE)
                                                      : 8 * round_up(q[3], ATTENTION_TILE / 2);
    /* With grouped heads, also each query head's part of dk and dv. */
    const int64_t *v = attention->v.dims;
    int64_t parts = v[1] < q[1] ? 4 * q[0] * q[1] * round_up(v[2], ATTENTION_TILE) * (q[3] + v[3]) : 0;
    return (uint64_t)round_up(ATTENTION_COUNTER_BYTES + rows * (row_bytes + 16) + parts, PLAN_ALIGNMENT);
}

uint64_t selection_workspace_limit(const struct plan_step *step)
{
    struct contraction_operands operands = contraction_operands(step);
    uint64_t bytes = 0;
    for (int i = 0; i < operands.count; i++)
        bytes += contraction_operand_bytes(&operands, i);
    /* Engines that want another layout or more channels copy their operands there. */
    uint64_t limit = MAX(2 * bytes, USUAL_WORKSPACE_LIMIT);
    return step_is_attention(step) ? MAX(limit, selection_attention_workspace(step)) : limit;
}

json_t *selection_to_json(const struct selection *selection)
{
    return json_pack("{ss ss sI sb ss sI sI}", "library", library_name(selection->library), "choice",
                     selection->data, "workspace_bytes", (json_int_t)selection->workspace_bytes,
                     "tensor_cores", selection->tensor_cores, "tune", level_names[selection->level],
                     "nanoseconds", (json_int_t)selection->nanoseconds, "candidates",
                     (json_int_t)selection->n_timed);
}

bool selection_from_json(json_t *json, struct arena *arena, struct selection *selection)
{
    const char *library, *data, *level;
    json_int_t workspace_bytes, nanoseconds, n_timed;
    int tensor_cores;
    if (!json || json_unpack(json, "{ss ss sI sb ss sI sI}", "library", &library, "choice", &data,
                             "workspace_bytes", &workspace_bytes, "tensor_cores", &tensor_cores, "tune",
                             &level, "nanoseconds", &nanoseconds, "candidates", &n_timed))
        return false;
    *selection = (struct selection){.data = arena_format(arena, "%s", data),
                                    .workspace_bytes = (uint64_t)workspace_bytes,
                                    .tensor_cores = tensor_cores,
                                    .nanoseconds = nanoseconds,
                                    .n_timed = n_timed};
    for (enum step_library each = LIBRARY_CUDNN; each <= LIBRARY_GENERATED; each++)
        if (!strcmp(library, library_name(each)))
            selection->library = each;
    while (selection->level < TUNE_FULL && strcmp(level, level_names[selection->level]) != 0)
        selection->level++;
    /* No GPU has a terabyte to spare. */
    return selection->library != LIBRARY_DEFAULT && !strcmp(level, level_names[selection->level]) &&
           selection->workspace_bytes >> 40 == 0;
}
