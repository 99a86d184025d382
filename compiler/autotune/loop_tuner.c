/* Each shape costs a run of NVRTC, so few are tried. The largest kernels are timed as they are, and only
 * those that then lose much of the plan's time over their floors get alternatives. The outcome is a record in
 * the tuning file, under a hash of the kernel's source. */
#include "compiler/autotune/loop_tuner.h"

#include "base/map.h"
#include "base/parallel.h"
#include "compiler/autotune/gpu_lock.h"
#include "compiler/autotune/loop_timing.h"
#include "compiler/autotune/tuning_file.h"
#include "compiler/codegen/nvrtc.h"
#include "passes/rewrite.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* A smaller kernel takes little more than its launch. */
enum { FEWEST_ELEMENTS = 1 << 18, MOST_SHAPES = 8 };

/* Shares are of the plan's estimated time. */
static const struct budget {
    size_t kernels;         /* the largest, which are timed */
    double least_share;     /* of a kernel's floor, over all its uses */
    double least_loss;      /* the share that it takes beyond that */
    size_t shapes_per_core; /* in all */
} budgets[] = {[TUNE_FAST] = {12, 0.005, 0.004, 2}, [TUNE_FULL] = {64, 0.001, 0.0005, 512}};

static const char *const level_names[] = {[TUNE_FAST] = "fast", [TUNE_FULL] = "full"};
static const char estimated_shape[] = "estimated";

/* A copy reaches this part of the peak bandwidth. Another shape must take less than the second of the time.
 */
static const double copy_efficiency = 0.88, clear_lead = 0.97;

/* The launches with one kernel. */
struct job {
    const struct launch *launch;
    const char *key;
    size_t n_uses, number;
    double bytes, loss;
    const struct launch_shape *chosen;
    bool is_stored;
    /* The first is the kernel as it is. */
    struct timed_kernel kernels[MOST_SHAPES];
    const struct launch_shape *shapes[MOST_SHAPES];
    size_t n_kernels, n_timed;
};

struct loop_tuner {
    const struct select_options *options;
    struct kernel_context context;
    struct arena arena;
    struct diag *diag;
    LIST(struct job *) jobs;
    struct job **of_launch;
    double plan_seconds;
    struct gpu_timer timer;
};

/* A kernel's source numbers its checks, so each gets a list of its own, for a key that others do not change.
 */
static struct kernel generate(struct loop_tuner *tuner, const struct launch *launch,
                              const struct launch_shape *shape)
{
    struct checks checks = {0};
    struct kernel_context context = tuner->context;
    context.checks = &checks;
    context.arena = &tuner->arena;
    context.shape = shape;
    struct kernel kernel = generate_kernel(launch, &context);
    free((void *)checks.messages.items);
    return kernel;
}

static double floor_seconds(const struct loop_tuner *tuner, double bytes, double bandwidth)
{
    return bytes / (copy_efficiency * bandwidth) +
           gpu_launch_seconds(tuner->options->target->architecture, true);
}

static struct job *find_job(struct loop_tuner *tuner, struct map *by_key, const struct launch *launch)
{
    struct kernel kernel = generate(tuner, launch, NULL);
    XXH128_hash_t hash = XXH3_128bits(kernel.text, strlen(kernel.text));
    const char *key = arena_format(&tuner->arena, "loop kernel sm_%" PRIu32 " %016" PRIx64 "%016" PRIx64,
                                   tuner->options->target->architecture, hash.high64, hash.low64);
    void **slot = map_slot(by_key, key, strlen(key));
    if (*slot)
        return *slot;
    struct job *job = *slot = arena_allocate(&tuner->arena, 1, sizeof *job);
    *job = (struct job){launch, key, .number = tuner->jobs.count, .kernels = {{kernel}}, .n_kernels = 1};
    for (size_t i = 0; i < kernel.n_operands; i++)
        job->bytes += (double)kernel.operands[i].bytes;
    LIST_PUSH(tuner->jobs, job);
    return job;
}

static void find_jobs(struct loop_tuner *tuner)
{
    const struct fusion *fusion = tuner->context.fusion;
    struct gpu_rates peak = gpu_peak_rates(tuner->options->target->architecture);
    struct map by_key = {0};
    for (size_t i = 0; i < fusion->launches.count; i++) {
        const struct launch *launch = &fusion->launches.items[i];
        const struct group *group = launch->groups.items[0];
        const struct node *first = group->members.items[0].node;
        double bytes = 2 * (double)type_bytes(&first->type);
        if (launch->groups.count == 1 && !runs_alone(first) && !has_decoding_kernel(first) &&
            type_count(first->op == OP_CONV_FILTER ? &first->inputs[1]->type : &group->space) >=
                FEWEST_ELEMENTS) {
            tuner->of_launch[i] = find_job(tuner, &by_key, launch);
            tuner->of_launch[i]->n_uses++;
            bytes = tuner->of_launch[i]->bytes;
        }
        tuner->plan_seconds +=
            MAX(floor_seconds(tuner, bytes, peak.bytes), node_flops(first) / peak.half_flops);
    }
    map_release(&by_key);
}

static int compare_amounts(double a, double b, const struct job *first, const struct job *second)
{
    return a != b ? (a < b) - (a > b) : (first->number > second->number) - (first->number < second->number);
}

static int by_falling_bytes(const void *left, const void *right)
{
    const struct job *a = *(struct job *const *)left, *b = *(struct job *const *)right;
    return compare_amounts(a->bytes * (double)a->n_uses, b->bytes * (double)b->n_uses, a, b);
}

static int by_falling_loss(const void *left, const void *right)
{
    const struct job *a = *(struct job *const *)left, *b = *(struct job *const *)right;
    return compare_amounts(a->loss, b->loss, a, b);
}

/* How many of the jobs, the largest first, a level tunes. That depends on the plan alone, so a second compile
 * finds a record for each. */
static size_t count_tuned(const struct loop_tuner *tuner, enum tune_level level)
{
    double bandwidth = gpu_peak_rates(tuner->options->target->architecture).bytes;
    size_t count = 0;
    for (; count < MIN(tuner->jobs.count, budgets[level].kernels); count++) {
        const struct job *job = tuner->jobs.items[count];
        if (job->bytes * (double)job->n_uses / bandwidth < budgets[level].least_share * tuner->plan_seconds)
            break;
    }
    return count;
}

static const char *record_key(struct loop_tuner *tuner, const struct job *job, enum tune_level level)
{
    return arena_format(&tuner->arena, "%s %s", job->key, level_names[level]);
}

/* A shape that this release does not know leaves the kernel as it is. */
static void read_records(struct loop_tuner *tuner, struct tuning_file *file)
{
    for (enum tune_level level = TUNE_FAST; level <= TUNE_FULL; level++)
        for (size_t i = 0, count = count_tuned(tuner, level); i < count; i++) {
            struct job *job = tuner->jobs.items[i];
            const char *name = json_string_value(
                json_object_get(tuning_file_find_record(file, record_key(tuner, job, level)), "shape"));
            job->is_stored |= name && level >= tuner->options->tune;
            if (name)
                job->chosen = launch_shape_named(name);
        }
}

static bool is_listed(const struct job *job, const struct kernel *kernel)
{
    for (size_t i = 0; i < job->n_kernels; i++) {
        const struct kernel *other = &job->kernels[i].kernel;
        if (other->threads == kernel->threads && !strcmp(other->text, kernel->text))
            return true;
    }
    return false;
}

static void add_shapes(struct loop_tuner *tuner, struct job *job, size_t *allowance)
{
    for (size_t i = 0; launch_shape_at(i) && *allowance && job->n_kernels < MOST_SHAPES; i++) {
        struct kernel kernel = generate(tuner, job->launch, launch_shape_at(i));
        if (is_listed(job, &kernel))
            continue;
        job->shapes[job->n_kernels] = launch_shape_at(i);
        job->kernels[job->n_kernels++].kernel = kernel;
        --*allowance;
    }
}

static bool compile_kernels(struct loop_tuner *tuner, struct job *const *jobs, size_t n_jobs)
{
    struct plan_module *modules = arena_allocate(&tuner->arena, n_jobs * MOST_SHAPES, sizeof *modules);
    size_t count = 0;
    for (size_t i = 0; i < n_jobs; i++)
        for (size_t j = jobs[i]->n_timed; j < jobs[i]->n_kernels; j++)
            modules[count++].source =
                kernel_definition(&jobs[i]->kernels[j].kernel, TIMED_KERNEL_NAME, &tuner->arena);
    if (!nvrtc_compile(modules, count, tuner->options->target, &tuner->arena, tuner->diag))
        return false;
    for (size_t i = 0; i < n_jobs; i++)
        for (size_t j = jobs[i]->n_timed; j < jobs[i]->n_kernels; j++)
            jobs[i]->kernels[j].cubin = modules++->cubin;
    return true;
}

/* A job with new kernels is timed whole, so that all meet the GPU in one state. */
static bool time_jobs(struct loop_tuner *tuner, struct job *const *jobs, size_t n_jobs)
{
    if (!compile_kernels(tuner, jobs, n_jobs))
        return false;
    char message[STEP_MESSAGE_BYTES];
    bool dependent =
        target_has(tuner->options->target, GPU_DEPENDENT_LAUNCH) && !tuner->options->no_dependent_launch;
    struct gpu_lock lock = gpu_lock_acquire();
    bool alive = true;
    for (size_t i = 0; alive && i < n_jobs; i++) {
        struct job *job = jobs[i];
        alive = job->n_timed == job->n_kernels ||
                time_loop_kernels(&tuner->timer, tuner->context.fusion, job->kernels, job->n_kernels,
                                  dependent, message);
        job->n_timed = job->n_kernels;
    }
    gpu_lock_release(lock);
    return alive || diag_error(tuner->diag, "cannot tune: %s", message);
}

static void record_winner(struct loop_tuner *tuner, const struct job *job, struct tuning_file *file)
{
    size_t best = 0;
    for (size_t i = 1; i < job->n_kernels; i++) {
        double seconds = job->kernels[i].seconds;
        if (seconds > 0 && seconds < clear_lead * job->kernels[0].seconds &&
            seconds < job->kernels[best].seconds)
            best = i;
    }
    if (job->kernels[best].seconds > 0)
        tuning_file_add_record(file, record_key(tuner, job, tuner->options->tune),
                               json_pack("{ss ss sI}", "shape",
                                         best ? job->shapes[best]->name : estimated_shape, "device",
                                         tuner->options->target->device, "nanoseconds",
                                         (json_int_t)(1e9 * job->kernels[best].seconds)));
}

static bool tune_jobs(struct loop_tuner *tuner, struct job **jobs, size_t n_jobs, struct tuning_file *file)
{
    const struct budget *budget = &budgets[tuner->options->tune];
    char message[STEP_MESSAGE_BYTES];
    double bandwidth = 0;
    if (!gpu_timer_start(&tuner->timer, message) || !gpu_bandwidth(&bandwidth, message))
        return diag_error(tuner->diag, "cannot tune: %s", message);
    if (!time_jobs(tuner, jobs, n_jobs))
        return false;
    for (size_t i = 0; i < n_jobs; i++)
        jobs[i]->loss = (jobs[i]->kernels[0].seconds - floor_seconds(tuner, jobs[i]->bytes, bandwidth)) *
                        (double)jobs[i]->n_uses;
    qsort((void *)jobs, n_jobs, sizeof(struct job *), by_falling_loss);
    size_t allowance = budget->shapes_per_core * (size_t)parallel_width();
    for (size_t i = 0; i < n_jobs && jobs[i]->loss >= budget->least_loss * tuner->plan_seconds; i++)
        add_shapes(tuner, jobs[i], &allowance);
    if (!time_jobs(tuner, jobs, n_jobs))
        return false;
    for (size_t i = 0; i < n_jobs; i++)
        record_winner(tuner, jobs[i], file);
    return tuning_file_save(file, tuner->diag);
}

static bool use_tuning_file(struct loop_tuner *tuner)
{
    const struct select_options *options = tuner->options;
    struct tuning_file *file = tuning_file_open(options->tuning_path, tuner->diag);
    if (!file)
        return false;
    read_records(tuner, file);
    size_t count =
        options->tune != TUNE_OFF && options->target->present ? count_tuned(tuner, options->tune) : 0;
    LIST(struct job *) missing = {0};
    for (size_t i = 0; i < count; i++)
        if (!tuner->jobs.items[i]->is_stored)
            LIST_PUSH(missing, tuner->jobs.items[i]);
    bool done = !missing.count || tune_jobs(tuner, missing.items, missing.count, file);
    if (missing.count) /* another process's record may have been saved first */
        read_records(tuner, file);
    free((void *)missing.items);
    tuning_file_close(file);
    return done;
}

static void log_job(const struct job *job, FILE *stream)
{
    const struct layer *layer = job->launch->groups.items[0]->members.items[0].node->layer;
    fprintf(stream, "tuning %s%s%s, %.1f MB, %zu times, %s\n  %s\n", layer->name, *layer->name ? ": " : "",
            layer->kind, 1e-6 * job->bytes, job->n_uses, job->kernels[0].kernel.schedule, job->key);
    for (size_t i = 0; i < job->n_timed; i++)
        fprintf(stream, "  %c %8.2f us  %s, %" PRIu32 " x %" PRIu32 " threads\n",
                job->shapes[i] == job->chosen ? '*' : ' ', 1e6 * job->kernels[i].seconds,
                i ? job->shapes[i]->name : estimated_shape, job->kernels[i].kernel.blocks,
                job->kernels[i].kernel.threads);
}

bool choose_launch_shapes(const struct kernel_context *context, const struct select_options *options,
                          const struct launch_shape **shapes, struct diag *diag)
{
    size_t n_launches = context->fusion->launches.count;
    struct loop_tuner tuner = {options, *context, .diag = diag};
    tuner.of_launch = arena_allocate(&tuner.arena, n_launches, sizeof(struct job *));
    find_jobs(&tuner);
    if (tuner.jobs.count)
        qsort((void *)tuner.jobs.items, tuner.jobs.count, sizeof(struct job *), by_falling_bytes);
    bool done = !tuner.jobs.count || use_tuning_file(&tuner);
    for (size_t i = 0; i < n_launches; i++)
        shapes[i] = tuner.of_launch[i] ? tuner.of_launch[i]->chosen : NULL;
    for (size_t i = 0; diag->stream && getenv("MPC_TUNE_LOG") && i < count_tuned(&tuner, TUNE_FULL); i++)
        log_job(tuner.jobs.items[i], diag->stream);
    gpu_timer_release(&tuner.timer);
    free((void *)tuner.jobs.items);
    arena_release(&tuner.arena);
    return done;
}
