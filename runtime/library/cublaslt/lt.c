/* cuBLASLt's epilogues need a column-major result, and a row-major matrix is the column-major form of its
 * transpose. So d = a b runs as dᵀ = bᵀ aᵀ: the library's first matrix is our b. */
#include "runtime/library/cublaslt/lt.h"

#include "runtime/library/loader.h"

#include <inttypes.h>
#include <stdio.h>

enum { QUICK_ALGORITHMS = 16, THOROUGH_ALGORITHMS = 64, ALGORITHM_WORDS = 8 };

static bool check(cublasStatus_t status, const char *action, char *message)
{
    return status == CUBLAS_STATUS_SUCCESS ||
           message_set(message, "cuBLASLt could not %s: %s", action, cublaslt.GetStatusName(status));
}

static cudaDataType matrix_type(const struct gemm *gemm, const struct gemm_matrix *matrix)
{
    int64_t result = gemm->f32_result ? MPC_F32 : gemm->math.dtype;
    int64_t factor = gemm->factors.dtypes[1] ? gemm->factors.dtypes[1] : gemm->math.dtype;
    switch (matrix == &gemm->d ? result : factor) {
    case MPC_F16: return CUDA_R_16F;
    case MPC_BF16: return CUDA_R_16BF;
    case MPC_E4M3: return CUDA_R_8F_E4M3;
    case MPC_I8: return CUDA_R_8I;
    case MPC_I32: return CUDA_R_32I;
    default: return CUDA_R_32F;
    }
}

static bool create_layout(const struct gemm *gemm, const struct gemm_matrix *matrix,
                          cublasLtMatrixLayout_t *layout, char *message)
{
    cudaDataType type = matrix_type(gemm, matrix);
    int64_t inner = matrix->transposed ? matrix->rows : matrix->columns;
    int64_t outer = matrix->transposed ? matrix->columns : matrix->rows;
    int32_t batch = (int32_t)gemm->batch;
    cublasStatus_t status = cublaslt.MatrixLayoutCreate(layout, type, inner, outer, matrix->leading);
    if (!status && batch > 1)
        status = cublaslt.MatrixLayoutSetAttribute(*layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch,
                                                   sizeof batch);
    if (!status && batch > 1)
        status = cublaslt.MatrixLayoutSetAttribute(*layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                                   &matrix->batch_stride, sizeof matrix->batch_stride);
    return check(status, "describe a matrix", message);
}

static uint32_t epilogue_code(const struct contraction_epilogue *epilogue)
{
    switch (epilogue->activation) {
    case CONTRACTION_RELU: return epilogue->has_bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
    case CONTRACTION_GELU_TANH:
        return epilogue->has_bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
    default: return epilogue->has_bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
    }
}

/* What the start of every matrix of the batch is a multiple of. */
static uint32_t alignment_of(const struct gemm *gemm, int64_t batch_stride)
{
    int64_t element = contraction_element_bytes(&gemm->math);
    int64_t offsets = (gemm->math.alignment > element ? gemm->math.alignment : element) |
                      batch_stride * element | PLAN_ALIGNMENT;
    return (uint32_t)(offsets & -offsets);
}

static bool set_bias(struct lt_plan *plan, uintptr_t address, char *message)
{
    return check(cublaslt.MatmulDescSetAttribute(plan->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &address,
                                                 sizeof address),
                 "take the bias", message);
}

/* The product of both scales goes in as that of the library's first matrix. */
static bool set_scale(struct lt_plan *plan, uintptr_t address, char *message)
{
    return check(cublaslt.MatmulDescSetAttribute(plan->operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
                                                 &address, sizeof address),
                 "take the scale", message);
}

static bool create_operation(struct lt_plan *plan, char *message)
{
    const struct gemm *gemm = &plan->gemm;
    bool tf32 = gemm->math.dtype == MPC_F32 && gemm->math.allow_tf32, integers = gemm->math.dtype == MPC_I32;
    const struct {
        cublasLtMatmulDescAttributes_t name;
        uint32_t value;
    } settings[] = {
        {CUBLASLT_MATMUL_DESC_TRANSA, gemm->b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N},
        {CUBLASLT_MATMUL_DESC_TRANSB, gemm->a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N},
        {CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_code(&gemm->epilogue)},
    };
    cublasStatus_t status = cublaslt.MatmulDescCreate(&plan->operation,
                                                      integers ? CUBLAS_COMPUTE_32I
                                                      : tf32   ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                               : CUBLAS_COMPUTE_32F,
                                                      integers ? CUDA_R_32I : CUDA_R_32F);
    for (size_t i = 0; !status && i < sizeof settings / sizeof *settings; i++)
        status = cublaslt.MatmulDescSetAttribute(plan->operation, settings[i].name, &settings[i].value,
                                                 sizeof settings[i].value);
    /* The heuristics read the bias's alignment off its address, and never follow it. */
    return check(status, "describe a GEMM", message) &&
           (!gemm->epilogue.has_bias || set_bias(plan, alignment_of(gemm, 0), message)) &&
           (!gemm->factors.has_rescale || set_scale(plan, alignment_of(gemm, 0), message));
}

static bool describe(const struct plan_step *step, struct lt_plan *plan, char *message)
{
    const struct gemm *gemm = &plan->gemm;
    if (!gemm_of_step(step, &plan->gemm))
        return message_set(message, "the step is no GEMM that cuBLASLt runs");
    return create_operation(plan, message) && create_layout(gemm, &gemm->a, &plan->a, message) &&
           create_layout(gemm, &gemm->b, &plan->b, message) &&
           create_layout(gemm, &gemm->d, &plan->d, message);
}

void lt_release(struct lt_plan *plan)
{
    cublasLtMatrixLayout_t layouts[] = {plan->a, plan->b, plan->d};
    for (int i = 0; i < 3; i++)
        if (layouts[i])
            cublaslt.MatrixLayoutDestroy(layouts[i]);
    if (plan->operation)
        cublaslt.MatmulDescDestroy(plan->operation);
    *plan = (struct lt_plan){0};
}

static cublasStatus_t set_preferences(cublasLtMatmulPreference_t preference, const struct gemm *gemm,
                                      uint64_t workspace_bytes)
{
    /* The other schemes keep split-K's accumulators in the result's type. */
    uint32_t reductions =
        gemm->math.dtype == MPC_F32 ? CUBLASLT_REDUCTION_SCHEME_MASK : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    const struct {
        cublasLtMatmulPreferenceAttributes_t name;
        uint32_t value;
    } settings[] = {
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reductions},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(gemm, gemm->b.batch_stride)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(gemm, gemm->a.batch_stride)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(gemm, gemm->d.batch_stride)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(gemm, gemm->d.batch_stride)},
    };
    cublasStatus_t status = cublaslt.MatmulPreferenceSetAttribute(
        preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace_bytes, sizeof workspace_bytes);
    for (size_t i = 0; !status && i < sizeof settings / sizeof *settings; i++)
        status = cublaslt.MatmulPreferenceSetAttribute(preference, settings[i].name, &settings[i].value,
                                                       sizeof settings[i].value);
    return status;
}

/* False for an algorithm that breaks the numerical limits. */
static bool describe_option(const struct gemm *gemm, const cublasLtMatmulHeuristicResult_t *result,
                            struct library_option *option)
{
    uint64_t flags = 0;
    size_t written;
    if (result->state != CUBLAS_STATUS_SUCCESS)
        return false;
    /* Without the flags the compute type still holds; this is a second guard. */
    if (cublaslt.MatmulAlgoCapGetAttribute(&result->algo, CUBLASLT_ALGO_CAP_NUMERICAL_IMPL_FLAGS, &flags,
                                           sizeof flags, &written))
        flags = 0;
    option->tensor_cores = flags & CUBLASLT_NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK;
    option->workspace_bytes = result->workspaceSize;
    int length = snprintf(option->recipe, sizeof option->recipe, "algorithm");
    for (int i = 0; i < ALGORITHM_WORDS; i++)
        length += snprintf(option->recipe + length, sizeof option->recipe - length, " %" PRIx64,
                           result->algo.data[i]);
    return !(option->tensor_cores && contraction_is_strict(&gemm->math) && !gemm->factors.dtypes[1]);
}

bool lt_list(cublasLtHandle_t handle, const struct plan_step *step, enum library_search search,
             struct library_options *options, char *message)
{
    struct lt_plan plan = {0};
    cublasLtMatmulPreference_t preference = NULL;
    cublasLtMatmulHeuristicResult_t results[THOROUGH_ALGORITHMS];
    int wanted = search == SEARCH_QUICK ? QUICK_ALGORITHMS : THOROUGH_ALGORITHMS, found = 0, kept = 0;
    bool asked =
        describe(step, &plan, message) &&
        check(cublaslt.MatmulPreferenceCreate(&preference), "make a preference", message) &&
        check(set_preferences(preference, &plan.gemm, step->workspace.size), "take a preference", message) &&
        check(cublaslt.MatmulAlgoGetHeuristic(handle, plan.operation, plan.b, plan.a, plan.d, plan.d,
                                              preference, wanted, results, &found),
              "find an algorithm", message);
    for (int i = 0; asked && i < found; i++) {
        struct library_option option = {.library = LIBRARY_CUBLASLT, .rank = kept};
        if (describe_option(&plan.gemm, &results[i], &option)) {
            library_add_option(options, &option);
            kept++;
        }
    }
    if (preference)
        cublaslt.MatmulPreferenceDestroy(preference);
    lt_release(&plan);
    return asked &&
           (kept || message_set(message, "none of cuBLASLt's %d algorithms keeps the limits", found));
}

static bool read_algorithm(struct plan_bytes data, cublasLtMatmulAlgo_t *algorithm)
{
    char recipe[CHOICE_RECIPE_BYTES];
    const char *cursor = recipe;
    struct plan_bytes rest;
    if (!choice_split(data, recipe, &rest))
        return false;
    for (int i = 0; i < ALGORITHM_WORDS; i++) {
        int64_t word;
        if (!library_read_number(&cursor, i ? " " : "algorithm ", 16, &word))
            return false;
        algorithm->data[i] = (uint64_t)word;
    }
    return !*cursor;
}

bool lt_load(cublasLtHandle_t handle, const struct plan_step *step, struct lt_plan *plan, char *message)
{
    cublasLtMatmulHeuristicResult_t result = {0};
    if (!read_algorithm(step->choice.data, &plan->algorithm))
        return message_set(message, "the choice is no cuBLASLt algorithm");
    if (!describe(step, plan, message) ||
        !check(cublaslt.MatmulAlgoCheck(handle, plan->operation, plan->b, plan->a, plan->d, plan->d,
                                        &plan->algorithm, &result),
               "use the algorithm", message))
        return false;
    plan->workspace_bytes = result.workspaceSize;
    plan->offered_bytes = step->workspace.size;
    return true;
}

bool lt_launch(cublasLtHandle_t handle, struct lt_plan *plan, float alpha, void *const *operands,
               void *workspace, cudaStream_t stream, char *message)
{
    const struct gemm *gemm = &plan->gemm;
    void *a = operands[gemm->swapped], *b = operands[!gemm->swapped];
    struct fused_operands at =
        with_rescale(fused_operands(&gemm->epilogue, false), gemm->factors.has_rescale);
    if ((at.bias && !set_bias(plan, (uintptr_t)operands[at.bias], message)) ||
        (at.rescale && !set_scale(plan, (uintptr_t)operands[at.rescale], message)))
        return false;
    void *residual = at.residual ? operands[at.residual] : NULL, *d = operands[at.n_inputs];
    float beta = residual ? 1 : 0;
    const int32_t one = 1; /* for integers, whose beta of 0 has the bits of the float's */
    const void *factor = gemm->math.dtype == MPC_I32 ? (const void *)&one : &alpha;
    return check(cublaslt.Matmul(handle, plan->operation, factor, b, plan->b, a, plan->a, &beta,
                                 residual ? residual : d, plan->d, d, plan->d, &plan->algorithm,
                                 plan->offered_bytes ? workspace : NULL, plan->offered_bytes, stream),
                 "launch a GEMM", message);
}
