/* Runs a tensor-core kernel on the CPU, in a cmocka test. emulated_device.cuh stands in for the GPU. */
#ifndef TESTS_SUPPORT_EMULATION_H
#define TESTS_SUPPORT_EMULATION_H

#include "compiler/codegen/family.h"
#include "compiler/codegen/template.h"
#include "compiler/execute/host/block.h"
#include "compiler/execute/host/modules.h"
#include "emulated_cluster.h.h"
#include "emulated_device.cuh.h"
#include "launch.h.h"
#include "tests/support/emulated_cluster.h"
#include "tests/support/tensor_cases.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

/* The blocks take turns, each until all of its warps wait. A round in which no wait ends is a deadlock. */
static inline void run_cluster(struct block_runner **runners, const struct plan_step *launch,
                               const struct host_kernel *kernel, void **operands, int first)
{
    struct emulated_cluster *cluster = dlsym(kernel->library, "emulated_cluster");
    *cluster = (struct emulated_cluster){(int)launch->kernel.cluster, (int)launch->kernel.threads,
                                         (int)launch->kernel.shared_bytes};
    for (int i = 0; i < cluster->blocks; i++)
        cluster->shared[i] =
            memset(allocate(MAX(launch->kernel.shared_bytes, 1), 1), 0xFF, launch->kernel.shared_bytes);
    struct diag diag = {0};
    for (int round = 0, running = cluster->blocks; running; round++) {
        long progress = cluster->progress;
        for (int i = 0; i < cluster->blocks; i++) {
            if (!cluster->shared[i])
                continue;
            bool ran = round ? block_resume(runners[i])
                             : block_run(runners[i], launch, kernel->entry, operands, first + i, &diag);
            if (!ran || cluster->broken_rule)
                fail_msg("%s: %s", launch->label,
                         cluster->broken_rule ? cluster->broken_rule : text_string(&diag.error));
            if (!block_awaits_cluster(runners[i])) {
                free(cluster->shared[i]);
                cluster->shared[i] = NULL;
                running--;
            }
        }
        if (round && progress == cluster->progress)
            fail_msg("%s: deadlock in the cluster of block %d", launch->label, first);
    }
}

static inline void run_grid(const struct plan_step *launch, const struct host_kernel *kernel, void **operands)
{
    struct block_runner *runners[EMULATED_MOST_BLOCKS] = {0};
    int cluster = (int)launch->kernel.cluster;
    for (int i = 0; i < cluster; i++)
        runners[i] = block_runner_create();
    for (int first = (int)launch->kernel.blocks - cluster; first >= 0; first -= cluster)
        run_cluster(runners, launch, kernel, operands, first);
    for (int i = 0; i < cluster; i++)
        block_runner_destroy(runners[i]);
}

static inline const char *emulated_source(const struct tensor_kernel *kernel, struct arena *arena)
{
    struct text text = {0};
    text_format(&text, "%s%s%s%s", launch_h, emulated_cluster_h, kernel->definitions, emulated_device_cuh);
    append_template(&text, kernel->template_path);
    return keep_text(&text, arena);
}

/* What cuTensorMapEncodeTiled documents. A load also faults if the map's address is outside an allocation. */
static inline void assert_map_is_valid(const struct tensor_map *map)
{
    assert_true(map->offset_bytes >= 0 && map->offset_bytes % 16 == 0);
    for (int axis = 0; axis < map->rank; axis++) {
        assert_in_range(map->dims[axis], 1, 1LL << 32);
        assert_in_range(map->stride_bytes[axis], 0, (1LL << 40) - 1);
        assert_true(!axis || map->stride_bytes[axis] % 16 == 0);
        assert_in_range(map->steps[axis], 0, 8);
        assert_true(map->im2col || (map->box[axis] >= 1 && map->box[axis] <= 256));
    }
}

/* `source` is from emulated_source. */
static inline void emulate_source(const char *name, const char *source, const struct generated_launch *shape,
                                  void *const *given, int count, struct arena *arena)
{
    struct plan_step launches[2] = {
        {.kernel = {GENERATED_ENTRY, 0, shape->blocks, shape->threads, shape->shared_bytes,
                    MAX(shape->cluster, 1), true},
         .n_operands = count + 1 + shape->n_maps,
         .label = name},
        {.kernel = {GENERATED_FINISH, 0, shape->finish_blocks,
                    shape->finish_threads ? shape->finish_threads : shape->threads,
                    shape->finish_threads ? 0 : shape->shared_bytes, 1, true},
         .n_operands = count + 1 + shape->n_maps,
         .label = name},
    };
    struct plan_program program = {.steps = launches, .n_steps = shape->finish_blocks ? 2 : 1};
    struct plan_module module = {source};
    struct diag diag = {0};
    struct host_kernel *loaded =
        host_load_kernels(&(struct plan){.modules = &module, .n_modules = 1}, &program, arena, &diag);
    if (!loaded)
        fail_msg("%s", text_string(&diag.error));

    void *operands[GENERATED_MAX_OPERANDS + 1 + GENERATED_MAX_MAPS] = {0};
    for (int i = 0; i < count; i++)
        operands[i] = given[i];
    size_t workspace_bytes = (size_t)shape->workspace_bytes;
    operands[count] = memset(allocate(MAX(workspace_bytes, 1), 1), 0xFF, workspace_bytes);
    struct tensor_map maps[GENERATED_MAX_MAPS];
    for (int i = 0; i < shape->n_maps; i++) {
        maps[i] = shape->maps[i];
        assert_map_is_valid(&maps[i]);
        maps[i].offset_bytes += (intptr_t)operands[maps[i].operand];
        operands[count + 1 + i] = &maps[i];
    }
    for (uint32_t i = 0; loaded && i < program.n_steps; i++)
        run_grid(&launches[i], &loaded[i], operands);
    free(operands[count]);
}

static inline void emulate(const struct tensor_kernel *kernel, const struct contraction_values *values,
                           struct arena *arena)
{
    void *operands[CONTRACTION_MAX_OPERANDS];
    for (int i = 0; i < values->shapes.count; i++)
        operands[i] = values->tensors[i].data;
    emulate_source(kernel->name, emulated_source(kernel, arena), &kernel->launch, operands,
                   values->shapes.count, arena);
}

#endif
