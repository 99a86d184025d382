#include "compiler/codegen/guard/prepare.h"

#include "compiler/codegen/nvrtc.h"
#include "prepare.cuh.h"
#include "watch.cuh.h"

enum { CHUNK_BYTES = 1 << 16 };

static const char *finish(struct text *source, const char *kernel, struct arena *arena)
{
    DEFINE(source, "OPERAND_CONTROL", PREPARE_CONTROL);
    DEFINE(source, "CONTROL_PENDING", CONTROL_PENDING);
    const char *text = arena_format(arena, "%s%s", text_string(source), kernel);
    text_release(source);
    return text;
}

const char *prepare_source(const struct fallback *stages, uint32_t blocks, size_t n_checks,
                           size_t n_assumptions, struct arena *arena)
{
    struct text source = {0};
    text_format(&source, RARELY_RUN);
    fallback_write_stages(stages, blocks, PREPARE_FIXED_OPERANDS, &source);
    DEFINE(&source, "PREPARE_BLOCKS", blocks);
    DEFINE(&source, "N_CHECKS", n_checks);
    DEFINE(&source, "N_ASSUMPTIONS", n_assumptions);
    DEFINE(&source, "ASSUMPTION_BYTES", ASSUMPTION_BYTES);
    DEFINE(&source, "OPERAND_BROKEN", PREPARE_BROKEN);
    DEFINE(&source, "OPERAND_REFUSED", PREPARE_REFUSED);
    DEFINE(&source, "OPERAND_FLAG", PREPARE_FLAG);
    DEFINE(&source, "CONTROL_FAILED_CHECK", CONTROL_FAILED_CHECK);
    DEFINE(&source, "CONTROL_VERDICT", CONTROL_VERDICT);
    DEFINE(&source, "CONTROL_BLOCKS_DONE", CONTROL_BLOCKS_DONE);
    DEFINE(&source, "CONTROL_COUNTERS", CONTROL_COUNTERS);
    return finish(&source, prepare_cuh, arena);
}

const char *watch_source(const struct plan_operand *weights, size_t n_weights, uint32_t *blocks,
                         struct arena *arena)
{
    struct text source = {0};
    text_format(&source, "struct chunk {\n    unsigned operand, number, size;\n};\n"
                         "TABLE struct chunk chunks[] = {\n");
    *blocks = 0;
    for (size_t i = 0; i < n_weights; i++)
        for (uint64_t start = 0; start < weights[i].size; start += CHUNK_BYTES, ++*blocks)
            text_format(&source, "    {%zu, %u, %u},\n", WATCH_FIXED_OPERANDS + i,
                        (unsigned)(start / CHUNK_BYTES), (unsigned)MIN(weights[i].size - start, CHUNK_BYTES));
    text_format(&source, "};\n");
    DEFINE(&source, "THREADS", STAGE_THREADS);
    DEFINE(&source, "CHUNK_BYTES", CHUNK_BYTES);
    DEFINE(&source, "OPERAND_HASHES", WATCH_HASHES);
    return finish(&source, watch_cuh, arena);
}
