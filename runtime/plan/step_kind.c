#include "runtime/plan/step_kind.h"

#include "runtime/plan/format.h"

#include <string.h>

static void put(struct contraction_views *views, int index, enum view_role role, int64_t dtype,
                struct contraction_tensor view)
{
    views->items[index] = view;
    views->dtypes[index] = (int)dtype;
    views->roles[index] = role;
    views->count++;
}

static void add(struct contraction_views *views, enum view_role role, struct contraction_tensor view)
{
    put(views, views->count, role, views->math.dtype, view);
}

static struct contraction_tensor along(int axis, const struct contraction_tensor *tensor)
{
    struct contraction_tensor vector = {{1, 1, 1, 1}};
    vector.dims[axis] = tensor->dims[axis];
    vector.strides[axis] = 1;
    return vector;
}

static void add_factors(struct contraction_views *views, const struct contraction_factors *factors,
                        struct contraction_tensor first, struct contraction_tensor second)
{
    for (int i = 0; i < 2; i++)
        put(views, i, VIEW_FACTOR, factors->dtypes[1] ? factors->dtypes[i] : views->math.dtype,
            i ? second : first);
}

static bool has_valid_factors(const struct plan_step *step)
{
    struct contraction_factors factors = step_factors(step);
    struct contraction_epilogue epilogue = step_epilogue(step);
    int64_t result = step_math(step)->dtype;
    if (factors.dtypes[1] == MPC_I8)
        return (factors.dtypes[0] == MPC_I8 || factors.dtypes[0] == MPC_U8) && result == MPC_I32 &&
               !(factors.has_rescale || epilogue.has_bias || epilogue.has_residual || epilogue.activation);
    return factors.dtypes[0] == factors.dtypes[1] &&
           (factors.dtypes[1] == MPC_E4M3 || (!factors.dtypes[1] && !factors.has_rescale));
}

/* What follows the two factors. */
static void add_fused(struct contraction_views *views, struct fused_operands at,
                      struct contraction_tensor result, int channel_axis, int64_t dtype)
{
    if (at.bias)
        put(views, at.bias, VIEW_BIAS, dtype, along(channel_axis, &result));
    if (at.residual)
        put(views, at.residual, VIEW_RESIDUAL, dtype, result);
    if (at.scale) {
        put(views, at.scale, VIEW_SCALE, MPC_F32, along(channel_axis, views->items));
        put(views, at.shift, VIEW_SHIFT, MPC_F32, along(channel_axis, views->items));
    }
    if (at.rescale)
        put(views, at.rescale, VIEW_RESCALE, MPC_F32, (struct contraction_tensor){{1, 1, 1, 1}});
    put(views, at.n_inputs, VIEW_RESULT, dtype, result);
}

static bool same_dims(const struct contraction_tensor *a, const struct contraction_tensor *b)
{
    return memcmp(a->dims, b->dims, sizeof a->dims) == 0;
}

static bool divides(const struct live_count *live, int64_t total)
{
    return !live->word || (live->word > 0 && live->capacity > 0 && total % live->capacity == 0);
}

/* ---- Convolution ---- */

static void add_conv_views(struct contraction_views *views, const struct plan_step *step)
{
    const struct conv_description *conv = &step->conv;
    bool data = conv->direction == CONV_DATA, filter = conv->direction == CONV_FILTER;
    add_factors(views, &conv->factors, data ? conv->y : conv->x, filter ? conv->y : conv->w);
    add_fused(views,
              with_rescale(fused_operands(&conv->epilogue, conv->has_prologue), conv->factors.has_rescale),
              data     ? conv->x
              : filter ? conv->w
                       : conv->y,
              1, conv->math.dtype);
}

static bool conv_is_consistent(const struct plan_step *step)
{
    const struct conv_description *conv = &step->conv;
    if (!has_valid_factors(step) ||
        (step_has_8_bits(step) && (conv->direction != CONV_FORWARD || conv->has_prologue)))
        return false;
    return conv->direction >= CONV_FORWARD && conv->direction <= CONV_FILTER && conv->groups >= 1 &&
           divides(&conv->live, conv->y.dims[0]) && (!conv->live.word || conv->direction == CONV_FORWARD) &&
           conv->x.dims[0] == conv->y.dims[0] && conv->w.dims[0] == conv->y.dims[1] &&
           conv->x.dims[1] % conv->groups == 0 && conv->x.dims[1] / conv->groups == conv->w.dims[1];
}

static int64_t conv_depth(const struct plan_step *step)
{
    const struct conv_description *conv = &step->conv;
    const int64_t *w = conv->w.dims, *y = conv->y.dims;
    if (conv->direction == CONV_FILTER)
        return y[0] * y[2] * y[3];
    return (conv->direction == CONV_DATA ? w[0] / conv->groups : w[1]) * w[2] * w[3];
}

/* ---- Matmul ---- */

static struct contraction_tensor matrices(int64_t batch, int64_t rows, int64_t columns,
                                          const int64_t strides[3])
{
    return (struct contraction_tensor){{1, batch, rows, columns}, {0, strides[0], strides[1], strides[2]}};
}

static void add_matmul_views(struct contraction_views *views, const struct plan_step *step)
{
    const struct matmul_description *matmul = &step->matmul;
    add_factors(views, &matmul->factors, matrices(matmul->batch, matmul->m, matmul->k, matmul->a_strides),
                matrices(matmul->batch, matmul->k, matmul->n, matmul->b_strides));
    add_fused(views, with_rescale(fused_operands(&matmul->epilogue, false), matmul->factors.has_rescale),
              matrices(matmul->batch, matmul->m, matmul->n, matmul->d_strides), 3,
              matmul->f32_result ? MPC_F32 : matmul->math.dtype);
}

/* Each size is stated only once. */
static bool matmul_is_consistent(const struct plan_step *step)
{
    const struct matmul_description *matmul = &step->matmul;
    return has_valid_factors(step) && !(step_has_8_bits(step) && matmul->f32_result) &&
           divides(&matmul->live, matmul->m) && (!matmul->live.word || matmul->batch == 1);
}

static int64_t matmul_depth(const struct plan_step *step)
{
    return step->matmul.k;
}

/* ---- Attention ---- */

static void add_attention_inputs(struct contraction_views *views,
                                 const struct attention_description *attention, bool backward)
{
    add(views, VIEW_FACTOR, attention->q);
    add(views, VIEW_FACTOR, attention->k);
    add(views, VIEW_FACTOR, attention->v);
    if (backward) {
        add(views, VIEW_OUTPUT, attention->o);
        add(views, VIEW_OUTPUT_GRADIENT, attention->d_o);
        put(views, views->count, VIEW_LOG_SUM, MPC_F32, contraction_statistics(attention));
    }
    if (attention->has_bias)
        add(views, VIEW_BIAS, attention->bias);
    if (attention->has_offset)
        put(views, views->count, VIEW_OFFSET, MPC_F32, attention->offset);
    if (attention->has_keep)
        add(views, VIEW_KEEP, attention->keep);
}

static void add_attention_views(struct contraction_views *views, const struct plan_step *step)
{
    add_attention_inputs(views, &step->attention, false);
    add(views, VIEW_RESULT, step->attention.o);
    if (step->attention.has_stats)
        put(views, views->count, VIEW_RESULT, MPC_F32, contraction_statistics(&step->attention));
}

static void add_attention_backward_views(struct contraction_views *views, const struct plan_step *step)
{
    add_attention_inputs(views, &step->attention, true);
    add(views, VIEW_RESULT, step->attention.dq);
    add(views, VIEW_RESULT, step->attention.dk);
    add(views, VIEW_RESULT, step->attention.dv);
    if (step->attention.has_bias_gradient)
        add(views, VIEW_RESULT, step->attention.d_bias);
}

static bool has_valid_counts(const struct attention_description *attention)
{
    const struct live_count *live = &attention->live, *length = &attention->length;
    const int64_t *q = attention->q.dims;
    if (!length->word)
        return divides(live, q[0]);
    return live->word > 0 && length->word > 0 && q[2] > 0 && length->capacity == q[2] &&
           attention->k.dims[2] == q[2] && live->capacity % q[2] == 0 && live->capacity / q[2] == q[0];
}

static bool attention_is_consistent(const struct plan_step *step)
{
    const struct attention_description *attention = &step->attention;
    const int64_t *q = attention->q.dims, *k = attention->k.dims, *v = attention->v.dims,
                  *o = attention->o.dims;
    struct contraction_tensor scores = {{q[0], q[1], q[2], k[2]}};
    return q[3] == k[3] && k[2] == v[2] && q[2] == o[2] && v[3] == o[3] &&
           (!attention->has_keep || same_dims(&attention->keep, &scores)) &&
           (!attention->has_bias_gradient || same_dims(&attention->d_bias, &scores)) && k[1] > 0 &&
           q[1] % k[1] == 0 && has_valid_counts(attention);
}

static bool attention_backward_is_consistent(const struct plan_step *step)
{
    const struct attention_description *attention = &step->attention;
    return attention_is_consistent(step) && same_dims(&attention->d_o, &attention->o) &&
           same_dims(&attention->dq, &attention->q) && same_dims(&attention->dk, &attention->k) &&
           same_dims(&attention->dv, &attention->v);
}

static int64_t attention_depth(const struct plan_step *step)
{
    return step->attention.k.dims[2] * step->attention.k.dims[3];
}

/* ---- The table ---- */

#define FUSES(member)                                                                                        \
    offsetof(struct plan_step, member.epilogue), offsetof(struct plan_step, member.constant_weights),        \
        offsetof(struct plan_step, member.factors), offsetof(struct plan_step, member.live)

static const struct step_kind_info kinds[] = {
    [STEP_KERNEL] = {"kernel", sizeof(struct kernel_record)},
    [STEP_CONV] = {"conv", sizeof(struct conv_description), FUSES(conv), add_conv_views, conv_is_consistent,
                   conv_depth},
    [STEP_MATMUL] = {"matmul", sizeof(struct matmul_description), FUSES(matmul), add_matmul_views,
                     matmul_is_consistent, matmul_depth},
    [STEP_ATTENTION] = {"attention", sizeof(struct attention_description), 0, 0, 0,
                        offsetof(struct plan_step, attention.live), add_attention_views,
                        attention_is_consistent, attention_depth},
    [STEP_ATTENTION_BACKWARD] = {"attention_backward", sizeof(struct attention_description), 0, 0, 0, 0,
                                 add_attention_backward_views, attention_backward_is_consistent,
                                 attention_depth},
};

const struct step_kind_info *step_kind_info(uint64_t kind)
{
    return kind < sizeof kinds / sizeof *kinds ? &kinds[kind] : NULL;
}

const char *step_kind_name(const struct plan_step *step)
{
    return kinds[step->kind].name;
}

/* The descriptions share one address, and each begins with its math. */
struct plan_bytes step_description(const struct plan_step *step)
{
    return (struct plan_bytes){(const char *)step + offsetof(struct plan_step, conv),
                               kinds[step->kind].description_bytes};
}

const struct contraction_math *step_math(const struct plan_step *step)
{
    return step_description(step).data;
}

struct contraction_epilogue step_epilogue(const struct plan_step *step)
{
    size_t at = kinds[step->kind].epilogue_at;
    return at ? *(const struct contraction_epilogue *)((const char *)step + at)
              : (struct contraction_epilogue){0};
}

void step_drop_activation(struct plan_step *step)
{
    size_t at = kinds[step->kind].epilogue_at;
    if (at)
        ((struct contraction_epilogue *)((char *)step + at))->activation = CONTRACTION_NO_ACTIVATION;
}

struct contraction_factors step_factors(const struct plan_step *step)
{
    size_t at = kinds[step->kind].factors_at;
    return at ? *(const struct contraction_factors *)((const char *)step + at)
              : (struct contraction_factors){0};
}

struct live_count step_live(const struct plan_step *step)
{
    size_t at = kinds[step->kind].live_at;
    return at ? *(const struct live_count *)((const char *)step + at) : (struct live_count){0};
}

int step_count_operands(const struct plan_step *step)
{
    return contraction_views(step).count + (step_live(step).word != 0);
}

bool step_has_constant_weights(const struct plan_step *step)
{
    size_t at = kinds[step->kind].constant_weights_at;
    return at && *(const int64_t *)((const char *)step + at);
}
