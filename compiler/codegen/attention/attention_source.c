#include "compiler/codegen/attention/attention_source.h"

#include "compiler/codegen/wgmma/wgmma_source.h"
#include "runtime/plan/contraction_views.h"

#include <math.h>

enum { LONGEST = 1 << 24, MOST_TILES = 1 << 28, TILE_ROWS = 64, SECTION_BYTES = 16 << 20 };

static bool suits_kernels(const struct contraction_tensor *matrices, int64_t widest_head)
{
    for (int axis = 0; axis < 4; axis++)
        if (matrices->dims[axis] < 1 || matrices->dims[axis] > LONGEST ||
            (matrices->dims[axis] > 1 && matrices->strides[axis] < 1))
            return false;
    return matrices->dims[3] <= widest_head && rows_start_at_multiples(matrices, 8) &&
           matrices->dims[0] * matrices->dims[1] < MOST_TILES / divide_up(matrices->dims[2], TILE_ROWS);
}

bool attention_suits_kernels(const struct plan_step *step, int64_t widest_head)
{
    const struct attention_description *attention = &step->attention;
    const struct contraction_tensor *tensors[] = {&attention->q,  &attention->k,   &attention->v,
                                                  &attention->o,  &attention->d_o, &attention->dq,
                                                  &attention->dk, &attention->dv};
    for (size_t i = 0; i < (step->kind == STEP_ATTENTION ? 4 : COUNT_OF(tensors)); i++)
        if (!suits_kernels(tensors[i], widest_head))
            return false;
    /* The tiles that a causal step skips would leave parts of the bias's gradient unwritten. */
    return (element_words(attention) == 1 || attention->math.allow_tf32) && attention->math.alignment >= 16 &&
           isnormal((float)attention->scale) && fabs(attention->scale) < LONGEST &&
           !(attention->causal && attention->has_bias_gradient);
}

bool attention_has_small_heads(const struct plan_step *step)
{
    struct contraction_views views = contraction_views(step);
    for (int i = 0; i < views.count; i++) {
        const struct contraction_tensor *view = &views.items[i];
        if (view->dims[2] * MAX(stride_of(view, 2), 1) + view->dims[3] * stride_of(view, 3) >
            INT32_MAX / 2 / element_words(&step->attention))
            return false;
    }
    return true;
}

struct tensor_map attention_map(const struct contraction_tensor *tensor, int64_t operand, int64_t rows)
{
    struct tensor_map map = {.operand = operand, .rank = 4};
    for (int i = 0; i < 4; i++) {
        map.dims[i] = tensor->dims[3 - i];
        map.stride_bytes[i] = i ? 2 * MAX(stride_of(tensor, 3 - i), 8) : 0;
    }
    return wgmma_with_box(map, ATTENTION_PANEL_COLUMNS, rows, 1);
}

static void define_step_operands(struct text *text, const struct plan_step *step)
{
    const struct attention_description *attention = &step->attention;
    bool backward = step->kind == STEP_ATTENTION_BACKWARD;
    const struct template_operand operands[] = {
        {"const f16", "q", true},
        {"const f16", "k", true},
        {"const f16", "v", true},
        {"const f16", "given_o", backward},
        {"const f16", "d_o", backward},
        {"const float", "lse", backward},
        {"const f16", "bias", attention->has_bias},
        {"const float", "offsets", attention->has_offset},
        {"const f16", "keep", attention->has_keep},
        {"f16", "o", !backward},
        {"float", "statistics", !backward && attention->has_stats},
        {"f16", "dq", backward},
        {"f16", "dk", backward},
        {"f16", "dv", backward},
        {"f16", "d_bias", attention->has_bias_gradient},
    };
    define_live_operands(text, operands, COUNT_OF(operands), &attention->live);
    if (attention->length.word)
        text_format(text, "#define LIVE_LENGTH (QUERY_COUNT - sizes[%lld])\n",
                    (long long)attention->length.word - 1);
    else
        text_format(text, "#define LIVE_LENGTH 0\n");
}

static void define_strides(struct text *text, const struct attention_description *attention)
{
    static const char *const axes[] = {"BATCH", "HEAD", "ROW", "COLUMN"};
    const struct {
        const char *name;
        const struct contraction_tensor *tensor;
    } tensors[] = {
        {"Q", &attention->q},       {"K", &attention->k},           {"V", &attention->v},
        {"O", &attention->o},       {"D_O", &attention->d_o},       {"DQ", &attention->dq},
        {"DK", &attention->dk},     {"DV", &attention->dv},         {"BIAS", &attention->bias},
        {"KEEP", &attention->keep}, {"OFFSET", &attention->offset}, {"D_BIAS", &attention->d_bias}};
    for (size_t i = 0; i < COUNT_OF(tensors); i++) {
        const char *name = tensors[i].name;
        const struct contraction_tensor *tensor = tensors[i].tensor;
        int64_t unit = tensor == &attention->offset ? 1 : element_words(attention);
        for (int axis = 0; axis < 4; axis++)
            text_format(text, "#define %s_%s %lld\n", name, axes[axis],
                        (long long)unit * stride_of(tensor, axis));
        text_format(text, "#define %s_PERIOD %lld\n#define %s_GROUP %lld\n#define %s_PAIRED %d\n", name,
                    (long long)MAX(tensor->dims[0], 1), name,
                    (long long)(attention->q.dims[1] / MAX(tensor->dims[1], 1)), name,
                    rows_start_at_multiples(tensor, 2));
    }
}

static bool has_small_operands(const struct plan_step *step)
{
    struct contraction_views views = contraction_views(step);
    for (int i = 0; i < views.count; i++) {
        int64_t last = 0;
        for (int axis = 0; axis < 4; axis++)
            last += (views.items[i].dims[axis] - 1) * views.items[i].strides[axis];
        if (last > INT32_MAX)
            return false;
    }
    return true;
}

/* Sections of equal size, whose keys and values stay in L2. */
static int64_t section_heads(const struct attention_description *attention)
{
    const int64_t *k = attention->k.dims, *v = attention->v.dims;
    int64_t heads = k[0] * k[1], fitting = MAX(SECTION_BYTES / (2 * k[2] * (k[3] + v[3])), 1);
    return attention->causal ? divide_up(heads, divide_up(heads, fitting)) : 1;
}

void define_attention_step(struct text *text, const struct plan_step *step)
{
    const struct attention_description *attention = &step->attention;
    const int64_t *q = attention->q.dims, *v = attention->v.dims;
    const struct definition definitions[] = {
        {"BF16", attention->math.dtype == MPC_BF16},
        {"TF32", attention->math.dtype == MPC_F32},
        {"HEADS", q[1]},
        {"ALL_HEADS", q[0] * q[1]},
        {"GROUP", q[1] / v[1]},
        {"QUERY_COUNT", q[2]},
        {"KEY_COUNT", v[2]},
        {"DEPTH", q[3]},
        {"VALUE_DEPTH", v[3]},
        {"UNPADDED", attention->length.word != 0},
        {"CAUSAL", attention->causal != 0},
        {"HAS_BIAS", attention->has_bias != 0},
        {"HAS_OFFSET", attention->has_offset != 0},
        {"HAS_KEEP", attention->has_keep != 0},
        {"HAS_STATISTICS", attention->has_stats != 0},
        {"HAS_BIAS_GRADIENT", attention->has_bias_gradient != 0},
        {"SECTION_GROUPS", section_heads(attention)},
    };
    define_step_operands(text, step);
    define_all(text, definitions, COUNT_OF(definitions));
    define_strides(text, attention);
    text_format(text, "#define SCALE %.9ef\n#define INDEX %s\n", attention->scale,
                has_small_operands(step) ? "unsigned" : "u64");
}
