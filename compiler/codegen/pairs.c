#include "compiler/codegen/pairs.h"

#include "compiler/codegen/template.h"
#include "runtime/include/mpc.h"
#include "runtime/plan/step_kind.h"

enum { WORD_BYTES = 16 };

/* Halves every stride but K's. */
static bool pair_up(int rank, const int64_t *dims, int64_t *strides, int k_axis)
{
    bool aligned = strides[k_axis] == 1 && dims[k_axis] % WORD_BYTES == 0;
    for (int axis = 0; axis < rank; axis++) {
        aligned &= axis == k_axis || dims[axis] == 1 || strides[axis] % WORD_BYTES == 0;
        strides[axis] /= axis == k_axis ? 1 : 2;
    }
    return aligned;
}

static bool pair_conv(struct conv_description *conv)
{
    bool paired = conv->direction == CONV_FORWARD && conv->groups == 1 && !conv->has_prologue &&
                  pair_up(4, conv->x.dims, conv->x.strides, 1) &&
                  pair_up(4, conv->w.dims, conv->w.strides, 1);
    conv->x.dims[1] /= 2;
    conv->w.dims[1] /= 2;
    conv->factors = (struct contraction_factors){0};
    return paired;
}

static bool pair_matmul(struct matmul_description *matmul)
{
    bool paired = pair_up(3, (int64_t[]){matmul->batch, matmul->m, matmul->k}, matmul->a_strides, 2) &&
                  pair_up(3, (int64_t[]){matmul->batch, matmul->k, matmul->n}, matmul->b_strides, 1);
    matmul->k /= 2;
    matmul->factors = (struct contraction_factors){0};
    return paired;
}

bool step_in_pairs(const struct plan_step *step, struct plan_step *paired)
{
    *paired = *step;
    if (!step_has_8_bits(step))
        return true;
    bool is_conv = step->kind == STEP_CONV;
    struct contraction_math *math = is_conv ? &paired->conv.math : &paired->matmul.math;
    math->dtype = math->dtype == MPC_BF16 ? MPC_BF16 : MPC_F16;
    return math->alignment >= WORD_BYTES &&
           (is_conv ? pair_conv(&paired->conv) : pair_matmul(&paired->matmul));
}

void define_factors(struct text *text, const struct contraction_factors *factors)
{
    const struct definition definitions[] = {
        {"E4M3", factors->dtypes[1] == MPC_E4M3},
        {"INT8", factors->dtypes[1] == MPC_I8},
        {"X_UNSIGNED", factors->dtypes[0] == MPC_U8},
        {"HAS_RESCALE", factors->has_rescale},
    };
    define_all(text, definitions, COUNT_OF(definitions));
}
