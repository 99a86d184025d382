#include "compiler/codegen/wgmma/wgmma_source.h"

struct tensor_map wgmma_matrix_map(const struct wgmma_problem *problem, const struct wgmma_image *image)
{
    return (struct tensor_map){.rank = 2,
                               .dims = {image->channels, problem->images * image->size[0] * image->size[1]},
                               .stride_bytes = {0, 2 * image->strides[1]}};
}

struct tensor_map wgmma_image_map(const struct wgmma_problem *problem, const struct wgmma_image *image)
{
    return (struct tensor_map){
        .rank = 4,
        .dims = {image->channels, image->size[1], image->size[0], problem->images},
        .stride_bytes = {0, 2 * image->strides[1], 2 * image->strides[0], 2 * image->image_stride}};
}

struct tensor_map wgmma_with_box(struct tensor_map map, int64_t channels, int64_t second, int64_t third)
{
    const int64_t box[] = {channels, second, third, 1};
    for (int i = 0; i < (map.im2col ? 2 : map.rank); i++)
        map.box[i] = box[i];
    map.element_bytes = 2;
    map.swizzle_bytes = channels > 8 ? 2 * channels : 0;
    map.promotion_bytes = 128;
    return map;
}

struct tensor_map wgmma_run_map(const struct wgmma_problem *problem, int64_t pixels)
{
    if (problem->plain)
        return wgmma_with_box(wgmma_matrix_map(problem, &problem->in), WGMMA_STEP_K, pixels, 0);
    struct tensor_map map = wgmma_image_map(problem, &problem->in);
    map.im2col = true;
    for (int i = 0; i < 2; i++) {
        map.lower_corner[1 - i] = -problem->before[i];
        map.upper_corner[1 - i] = problem->after[i] - wgmma_reach(problem, i);
        map.steps[2 - i] = problem->stride[i];
    }
    return wgmma_with_box(map, WGMMA_STEP_K, pixels, 0);
}

void define_geometry(struct text *text, const struct wgmma_problem *problem, enum wgmma_input input)
{
    const struct definition definitions[] = {
        {"BF16", problem->bf16},
        {"IN_CHANNELS", problem->in.channels},
        {"OUT_CHANNELS", problem->out.channels},
        {"GROUPS", problem->groups},
        {"OUT_HEIGHT", problem->out.size[0]},
        {"OUT_WIDTH", problem->out.size[1]},
        {"FILTER_HEIGHT", problem->filter[0]},
        {"FILTER_WIDTH", problem->filter[1]},
        {"STRIDE_Y", problem->stride[0]},
        {"STRIDE_X", problem->stride[1]},
        {"DILATION_Y", problem->dilation[0]},
        {"DILATION_X", problem->dilation[1]},
        {"PAD_TOP", problem->before[0]},
        {"PAD_LEFT", problem->before[1]},
        {"USES_IM2COL", input == INPUT_IM2COL},
        {"USES_PATCH", input == INPUT_PATCH},
    };
    define_all(text, definitions, COUNT_OF(definitions));
}

/* The asm's operands are the accumulators, then `accumulates`, b and a. */
void define_wgmma(struct text *text, struct wgmma_instruction instruction)
{
    int count = (int)instruction.n / 2, b = count + 1, a = count + 2;
    text_format(text,
                "#define %s(d, a, b, accumulates) WGMMA_%s(d, a, b, accumulates, %d, %d, %d, \"%%%d\", \"{",
                instruction.name, instruction.a_in_registers ? "RS" : "SS", (int)instruction.n,
                instruction.a_transposed, instruction.b_transposed, count);
    for (int i = 0; i < count; i++)
        text_format(text, "%s%%%d", i ? ", " : "", i);
    if (instruction.a_in_registers)
        text_format(text, "}, {%%%d, %%%d, %%%d, %%%d}, %%%d\"", a, a + 1, a + 2, a + 3, b);
    else
        text_format(text, "}, %%%d, %%%d\"", a, b);
    for (int i = 0; i < count; i++)
        text_format(text, ", \"+f\"((d)[%d])", i);
    text_format(text, ")\n");
}
