#include "compiler/codegen/template.h"

#include "async_copy.cuh.h"
#include "attention_backward_kernel.cuh.h"
#include "attention_backward_loads.cuh.h"
#include "attention_backward_mma.cuh.h"
#include "attention_backward_wgmma.cuh.h"
#include "attention_kernel.cuh.h"
#include "attention_mma_kernel.cuh.h"
#include "attention_order.cuh.h"
#include "attention_producers.cuh.h"
#include "attention_softmax.cuh.h"
#include "attention_step.cuh.h"
#include "attention_tiles.cuh.h"
#include "attention_two_pass_kernel.cuh.h"
#include "attention_two_pass_scores.cuh.h"
#include "cluster.cuh.h"
#include "column_sums.cuh.h"
#include "gemm_types.cuh.h"
#include "global_memory.cuh.h"
#include "math.cuh.h"
#include "mbarrier.cuh.h"
#include "mma.cuh.h"
#include "mma_epilogue.cuh.h"
#include "mma_kernel.cuh.h"
#include "mma_loads.cuh.h"
#include "multistage_axes.cuh.h"
#include "multistage_copies.cuh.h"
#include "multistage_epilogue.cuh.h"
#include "multistage_kernel.cuh.h"
#include "multistage_products.cuh.h"
#include "pipeline.cuh.h"
#include "shared_memory.cuh.h"
#include "tma.cuh.h"
#include "types.cuh.h"
#include "warp.cuh.h"
#include "wgmma.cuh.h"
#include "wgmma_epilogue.cuh.h"
#include "wgmma_filter.cuh.h"
#include "wgmma_generated_epilogue.cuh.h"
#include "wgmma_im2col.cuh.h"
#include "wgmma_kernel.cuh.h"
#include "wgmma_main_loop.cuh.h"
#include "wgmma_narrowing.cuh.h"
#include "wgmma_producers.cuh.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

static const struct {
    const char *path, *text;
} files[] = {
    {"attention/attention_backward_kernel.cuh", attention_backward_kernel_cuh},
    {"attention/attention_backward_loads.cuh", attention_backward_loads_cuh},
    {"attention/attention_backward_mma.cuh", attention_backward_mma_cuh},
    {"attention/attention_backward_wgmma.cuh", attention_backward_wgmma_cuh},
    {"attention/attention_kernel.cuh", attention_kernel_cuh},
    {"attention/attention_mma_kernel.cuh", attention_mma_kernel_cuh},
    {"attention/attention_order.cuh", attention_order_cuh},
    {"attention/attention_producers.cuh", attention_producers_cuh},
    {"attention/attention_softmax.cuh", attention_softmax_cuh},
    {"attention/attention_step.cuh", attention_step_cuh},
    {"attention/attention_tiles.cuh", attention_tiles_cuh},
    {"attention/attention_two_pass_kernel.cuh", attention_two_pass_kernel_cuh},
    {"attention/attention_two_pass_scores.cuh", attention_two_pass_scores_cuh},
    {"device/async_copy.cuh", async_copy_cuh},
    {"device/cluster.cuh", cluster_cuh},
    {"device/column_sums.cuh", column_sums_cuh},
    {"device/gemm_types.cuh", gemm_types_cuh},
    {"device/global_memory.cuh", global_memory_cuh},
    {"device/math.cuh", math_cuh},
    {"device/mbarrier.cuh", mbarrier_cuh},
    {"device/mma.cuh", mma_cuh},
    {"device/pipeline.cuh", pipeline_cuh},
    {"device/shared_memory.cuh", shared_memory_cuh},
    {"device/tma.cuh", tma_cuh},
    {"device/types.cuh", types_cuh},
    {"device/warp.cuh", warp_cuh},
    {"device/wgmma.cuh", wgmma_cuh},
    {"mma/mma_epilogue.cuh", mma_epilogue_cuh},
    {"mma/mma_kernel.cuh", mma_kernel_cuh},
    {"mma/mma_loads.cuh", mma_loads_cuh},
    {"multistage/multistage_axes.cuh", multistage_axes_cuh},
    {"multistage/multistage_copies.cuh", multistage_copies_cuh},
    {"multistage/multistage_epilogue.cuh", multistage_epilogue_cuh},
    {"multistage/multistage_kernel.cuh", multistage_kernel_cuh},
    {"multistage/multistage_products.cuh", multistage_products_cuh},
    {"wgmma/wgmma_epilogue.cuh", wgmma_epilogue_cuh},
    {"wgmma/wgmma_filter.cuh", wgmma_filter_cuh},
    {"wgmma/wgmma_generated_epilogue.cuh", wgmma_generated_epilogue_cuh},
    {"wgmma/wgmma_im2col.cuh", wgmma_im2col_cuh},
    {"wgmma/wgmma_kernel.cuh", wgmma_kernel_cuh},
    {"wgmma/wgmma_main_loop.cuh", wgmma_main_loop_cuh},
    {"wgmma/wgmma_narrowing.cuh", wgmma_narrowing_cuh},
    {"wgmma/wgmma_producers.cuh", wgmma_producers_cuh},
};

void define_all(struct text *text, const struct definition *definitions, size_t count)
{
    for (size_t i = 0; i < count; i++)
        text_format(text, "#define %s %" PRId64 "\n", definitions[i].name, definitions[i].value);
}

void define_epilogue(struct text *text, const struct contraction_epilogue *epilogue)
{
    const struct definition definitions[] = {
        {"HAS_BIAS", epilogue->has_bias != 0},
        {"HAS_RESIDUAL", epilogue->has_residual != 0},
        {"HAS_RELU", epilogue->activation == CONTRACTION_RELU},
        {"HAS_GELU", epilogue->activation == CONTRACTION_GELU_TANH},
    };
    define_all(text, definitions, COUNT_OF(definitions));
}

void define_generated_epilogue(struct text *text, const struct generated_epilogue *epilogue, int width)
{
    text_format(text, "#define HAS_GENERATED_EPILOGUE %d\n%s", epilogue != NULL,
                epilogue ? epilogue->sources[width]
                         : "#define EPILOGUE_PARAMETERS\n#define EPILOGUE_KEEPS_RESULT 1\n"
                           "#define EPILOGUE_SUMS 0\n");
}

void define_operands(struct text *text, const struct template_operand *operands, size_t count)
{
    define_live_operands(text, operands, count, &(struct live_count){0});
}

void define_live_operands(struct text *text, const struct template_operand *operands, size_t count,
                          const struct live_count *live)
{
    if (live->word)
        text_format(text, "#define LIVE_PART(total) ((total) - (total) / %lld * sizes[%lld])\n",
                    (long long)live->capacity, (long long)live->word - 1);
    else
        text_format(text, "#define LIVE_PART(total) (total)\n");
    text_format(text, "#define STOPS_EARLY %d\n", live->word != 0);
    assert(operands[0].present);
    text_format(text, "#define OPERAND_PARAMETERS");
    for (size_t i = 0; i < count; i++)
        if (operands[i].present)
            text_format(text, "%s %s *%s", i ? "," : "", operands[i].type, operands[i].name);
    text_format(text, "%s\n#define OPERAND_VALUES", live->word ? ", const int *sizes" : "");
    for (size_t i = 0; i < count; i++)
        text_format(text, "%s %s", i ? "," : "", operands[i].present ? operands[i].name : "0");
    text_format(text, "\n");
}

const char *keep_text(struct text *text, struct arena *arena)
{
    const char *kept = arena_format(arena, "%s", text_string(text));
    text_release(text);
    return kept;
}

static size_t find_file(const char *path, size_t length)
{
    size_t index = 0;
    while (index < COUNT_OF(files) &&
           (strncmp(files[index].path, path, length) != 0 || files[index].path[length]))
        index++;
    assert(index < COUNT_OF(files));
    return index;
}

static void append_file(struct text *text, size_t index, bool appended[COUNT_OF(files)])
{
    static const char directive[] = "#include \"compiler/codegen/";
    if (appended[index])
        return;
    appended[index] = true;
    const char *rest = files[index].text;
    for (const char *line; (line = strstr(rest, directive));) {
        const char *path = line + strlen(directive);
        size_t length = strcspn(path, "\"");
        text_append(text, rest, (size_t)(line - rest));
        append_file(text, find_file(path, length), appended);
        rest = path + length + 1;
    }
    text_append(text, rest, strlen(rest));
}

void append_template(struct text *text, const char *path)
{
    bool appended[COUNT_OF(files)] = {0};
    append_file(text, find_file(path, strlen(path)), appended);
}
