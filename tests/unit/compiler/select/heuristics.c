/* cuDNN's heuristics for GPUs that are not here. tools/test-cudnn runs this on other versions of cuDNN. */
#include "compiler/select/heuristics.h"
#include "compiler/autotune/choices.h"
#include "compiler/nvrtc_library.h"
#include "runtime/library/loader.h"
#include "tests/support/contraction_steps.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

static cudnnBackendAttributeName_t refused_attribute;
static struct arena arena;

static __typeof__(cudnnBackendSetAttribute) *real_set_attribute;

static cudnnStatus_t set_attribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                   cudnnBackendAttributeType_t type, int64_t count, const void *values)
{
    return name == refused_attribute ? CUDNN_STATUS_BAD_PARAM
                                     : real_set_attribute(descriptor, name, type, count, values);
}

static struct target absent(uint32_t architecture)
{
    return (struct target){architecture, .multiprocessors = gpu_of(architecture)->multiprocessors};
}

static struct plan_step convolution(int64_t batch)
{
    return conv_step((struct conv_shape){batch, 64, 64, 56, 3, 1, 1}, CONV_FORWARD, MATH_FP16, BIAS_RELU);
}

/* For three targets cuDNN may name no tensor-core engine without their GPU, and the plan then asks it there.
 */
static void every_target_gets_an_engine(void **state)
{
    (void)state;
    int count = 0;
    assert_true(nvrtc_load(NULL));
    nvrtc.GetNumSupportedArchs(&count);
    assert_true(count > 0);
    int *architectures = arena_allocate(&arena, (size_t)count, sizeof *architectures);
    nvrtc.GetSupportedArchs(architectures);
    for (int i = 0; i < count; i++) {
        struct target target = absent((uint32_t)architectures[i]);
        struct plan_step step = convolution(16);
        const struct selection *selection = heuristics_select(&target, &step);
        bool needs_gpu = architectures[i] == 88 || architectures[i] == 103 || architectures[i] == 110;
        if (!selection || selection->library != LIBRARY_CUDNN ||
            !(selection->tensor_cores || (needs_gpu && !*selection->data)))
            fail_msg("cuDNN %zu offers no fast engine on sm_%d", cudnn.GetVersion(), architectures[i]);
    }
}

/* As much as cuDNN 9.19 needs for ViT-B/16 at 448 pixels on sm_120. */
static void attention_has_the_workspace_of_later_gpus(void **state)
{
    (void)state;
    struct target target = absent(90);
    struct plan_step step =
        training_attention_step((struct attention_shape){2, 12, 785, 785, 64}, MATH_BF16, false, true);
    struct diag diag = {0};
    assert_true(select_choices(&step, 1, &(struct select_options){&target}, &arena, &diag));
    assert_int_equal(step.choice.library, LIBRARY_CUDNN);
    assert_true(step.workspace.size >= 9800000);
}

/* The passes answer a refusal with loops, so the selection never sees the step itself. */
static void a_failed_query_is_an_error(void **state)
{
    (void)state;
    real_set_attribute = cudnn.BackendSetAttribute;
    cudnn.BackendSetAttribute = set_attribute;
    const cudnnBackendAttributeName_t faults[] = {CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                                  CUDNN_ATTR_ENGINEHEUR_MODE};
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        struct target target = absent(86);
        struct plan_step step = convolution((int64_t)i + 1);
        struct diag diag = {0};
        refused_attribute = faults[i];
        assert_false(select_supports(&target, &step));
        assert_false(select_choices(NULL, 0, &(struct select_options){&target}, &arena, &diag));
        assert_non_null(strstr(text_string(&diag.error), "cannot plan for sm_86"));
        assert_non_null(
            strstr(text_string(&diag.error), arena_format(&arena, "attribute %d", (int)faults[i])));
        diag_clear(&diag);
    }
}

int main(void)
{
    /* Neither a cached answer nor a tensor-core kernel may stand in for cuDNN. */
    if (setenv("MPC_CACHE_DIR", "/dev/null/none", 1) || setenv("MPC_FAMILIES", "", 1))
        return 1;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_target_gets_an_engine),
        cmocka_unit_test(attention_has_the_workspace_of_later_gpus),
        cmocka_unit_test(a_failed_query_is_an_error), /* last, since the process remembers it */
    };
    int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    arena_release(&arena);
    return n_failed;
}
