#include "runtime/library/cudnn/dnn.h"

#include "runtime/library/cudnn/forms.h"
#include "runtime/library/loader.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

/* Both leave room for what later versions of cuDNN add. */
enum { MAX_KNOBS = 24, MAX_NOTES = 32 };

struct recipe {
    int64_t architecture, form, engine, n_knobs;
    struct {
        int64_t type, value;
    } knobs[MAX_KNOBS];
};

static bool write_recipe(const struct recipe *recipe, char text[CHOICE_RECIPE_BYTES])
{
    int length = snprintf(text, CHOICE_RECIPE_BYTES, "sm_%" PRId64 " form %" PRId64 " engine %" PRId64,
                          recipe->architecture, recipe->form, recipe->engine);
    for (int i = 0; i < recipe->n_knobs && length < CHOICE_RECIPE_BYTES; i++)
        length += snprintf(text + length, CHOICE_RECIPE_BYTES - length, "%s %" PRId64 "=%" PRId64,
                           i ? "" : " knobs", recipe->knobs[i].type, recipe->knobs[i].value);
    return length < CHOICE_RECIPE_BYTES;
}

static bool read_recipe(const char *text, struct recipe *recipe)
{
    if (!library_read_number(&text, "sm_", 10, &recipe->architecture) ||
        !library_read_number(&text, " form ", 10, &recipe->form) ||
        !library_read_number(&text, " engine ", 10, &recipe->engine))
        return false;
    for (int64_t i = 0; *text && i < MAX_KNOBS; recipe->n_knobs = ++i)
        if (!library_read_number(&text, i ? " " : " knobs ", 10, &recipe->knobs[i].type) ||
            !library_read_number(&text, "=", 10, &recipe->knobs[i].value))
            return false;
    return !*text;
}

bool dnn_takes(const struct plan_step *step, uint32_t architecture)
{
    if (step->kind == STEP_CONV)
        return dnn_takes_conv(&step->conv);
    return step_is_attention(step) && dnn_takes_attention(step, architecture);
}

static int count_forms(const struct plan_step *step)
{
    return step_is_attention(step) ? dnn_attention_forms(step) : 1;
}

static dnn_descriptor build_form(struct dnn_graph *graph, const struct dnn_device *device,
                                 const struct plan_step *step, int64_t form)
{
    if (step_is_attention(step))
        dnn_add_attention(graph, step, (int)form);
    else
        dnn_add_conv(graph, &step->conv);
    return dnn_finish(graph, device);
}

/* Bit i is note i. */
static uint32_t read_notes(struct dnn_graph *graph, dnn_descriptor engine, cudnnBackendAttributeName_t name,
                           cudnnBackendAttributeType_t type)
{
    uint32_t notes[MAX_NOTES], bits = 0;
    int64_t count = dnn_get(graph, engine, name, type, MAX_NOTES, notes);
    for (int64_t i = 0; i < count; i++)
        bits |= notes[i] < MAX_NOTES ? 1u << notes[i] : 0;
    return bits;
}

/* Fills in what the engine's notes say. False when it breaks the numerical limits. */
static bool judge_engine(struct dnn_graph *graph, dnn_descriptor engine, const struct plan_step *step,
                         struct library_option *option)
{
    const struct contraction_math *math = step_math(step);
    bool is_gradient = step->kind == STEP_ATTENTION_BACKWARD ||
                       (step->kind == STEP_CONV && step->conv.direction == CONV_FILTER);
    uint32_t numerical =
        read_notes(graph, engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE);
    uint32_t behavior = read_notes(graph, engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE);
    uint32_t forbidden = 1u << CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS |
                         1u << CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION;
    uint32_t doubtful = 1u << CUDNN_NUMERICAL_NOTE_FFT;
    if (math->deterministic)
        forbidden |= 1u << CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
    if (!is_gradient) /* inference repeats its bits unasked, wherever it can */
        doubtful |= 1u << CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
    if (contraction_is_strict(math))
        forbidden |= 1u << CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
    if (math->dtype != MPC_F32) /* the transformed tiles are kept in 16 bits */
        doubtful |= 1u << CUDNN_NUMERICAL_NOTE_WINOGRAD;
    option->tensor_cores = numerical >> CUDNN_NUMERICAL_NOTE_TENSOR_CORE & 1;
    option->last_resort = numerical & doubtful;
    option->compiles = behavior >> CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION & 1;
    option->calls_cublaslt = behavior >> CUDNN_BEHAVIOR_NOTE_CUBLASLT_DEPENDENCY & 1;
    return !(numerical & forbidden);
}

static void read_knobs(struct dnn_graph *graph, dnn_descriptor config, struct recipe *recipe)
{
    dnn_descriptor knobs[MAX_KNOBS];
    for (int i = 0; i < MAX_KNOBS; i++)
        knobs[i] = dnn_create(graph, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR);
    recipe->n_knobs = dnn_get(graph, config, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                              MAX_KNOBS, knobs);
    for (int i = 0; i < recipe->n_knobs; i++) {
        cudnnBackendKnobType_t type = CUDNN_KNOB_TYPE_COUNTS;
        dnn_get(graph, knobs[i], CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, 1, &type);
        dnn_get(graph, knobs[i], CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, 1,
                &recipe->knobs[i].value);
        recipe->knobs[i].type = type;
    }
}

/* False for a configuration that the step must not use. `recipe` comes with its architecture and form. */
static bool describe_option(dnn_descriptor config, const struct plan_step *step, struct recipe recipe,
                            uint64_t scratch_bytes, struct library_option *option)
{
    struct dnn_graph scratch = {0};
    dnn_descriptor engine = dnn_create(&scratch, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    dnn_get(&scratch, config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &engine);
    bool usable = judge_engine(&scratch, engine, step, option);
    if (usable) {
        dnn_get(&scratch, engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &recipe.engine);
        dnn_get(&scratch, config, CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1,
                &option->workspace_bytes);
        option->workspace_bytes += scratch_bytes;
        read_knobs(&scratch, config, &recipe);
    }
    usable = usable && !scratch.failed && option->workspace_bytes <= step->workspace.size &&
             write_recipe(&recipe, option->recipe);
    dnn_release(&scratch);
    return usable;
}

/* Without a driver cuDNN tries to start cuBLASLt here, and leaks what the failed start had allocated. */
static int64_t read_ranking(struct dnn_graph *graph, dnn_descriptor heuristics, int64_t capacity,
                            dnn_descriptor *configs)
{
#ifdef __SANITIZE_ADDRESS__
    __lsan_disable();
#endif
    int64_t count = dnn_get(graph, heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                            capacity, configs);
#ifdef __SANITIZE_ADDRESS__
    __lsan_enable();
#endif
    return count;
}

static int64_t ask_heuristics(struct dnn_graph *graph, const struct dnn_device *device, dnn_descriptor whole,
                              enum library_search search, dnn_descriptor configs[LIBRARY_MAX_OPTIONS])
{
    static const cudnnBackendHeurMode_t modes[] = {[SEARCH_QUICK] = CUDNN_HEUR_MODE_A,
                                                   [SEARCH_THOROUGH] = CUDNN_HEUR_MODE_B,
                                                   [SEARCH_FALLBACK] = CUDNN_HEUR_MODE_FALLBACK};
    dnn_descriptor heuristics = dnn_create(graph, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    dnn_link(graph, heuristics, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, whole);
    dnn_set(graph, heuristics, CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &modes[search]);
    if (!device->handle)
        dnn_link(graph, heuristics, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, device->properties);
    dnn_finalize(graph, heuristics, "rank its engines");
    int64_t count =
        dnn_get(graph, heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, NULL);
    count = count < LIBRARY_MAX_OPTIONS ? count : LIBRARY_MAX_OPTIONS;
    for (int64_t i = 0; i < count; i++)
        configs[i] = dnn_create(graph, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    return count ? read_ranking(graph, heuristics, count, configs) : 0;
}

static bool list_form(const struct dnn_device *device, const struct plan_step *step, int form,
                      enum library_search search, struct library_options *options, char *message)
{
    /* Mode B is not safe on two threads at once. */
    static pthread_mutex_t thorough_lock = PTHREAD_MUTEX_INITIALIZER;
    struct dnn_graph graph = {0};
    dnn_descriptor configs[LIBRARY_MAX_OPTIONS], whole = build_form(&graph, device, step, form);
    if (search == SEARCH_THOROUGH)
        pthread_mutex_lock(&thorough_lock);
    int64_t count = ask_heuristics(&graph, device, whole, search, configs);
    if (search == SEARCH_THOROUGH)
        pthread_mutex_unlock(&thorough_lock);

    int kept = 0;
    for (int64_t i = 0; i < count; i++) {
        struct library_option option = {.library = LIBRARY_CUDNN, .rank = kept};
        if (describe_option(configs[i], step, (struct recipe){device->architecture, form},
                            graph.scratch_bytes, &option)) {
            library_add_option(options, &option);
            kept++;
        }
    }
    if (graph.failed)
        message_set(message, "%s", graph.message);
    else if (!count)
        dnn_check(CUDNN_STATUS_NOT_SUPPORTED, "find an engine", message);
    else if (!kept)
        message_set(message,
                    "none of cuDNN's %" PRId64 " engines keeps the numerical limits within %" PRIu64
                    " bytes of workspace",
                    count, step->workspace.size);
    dnn_release(&graph);
    return kept > 0;
}

bool dnn_list(const struct dnn_device *device, const struct plan_step *step, enum library_search search,
              struct library_options *options, char *message)
{
    if (!dnn_takes(step, device->architecture))
        return message_set(message, "cuDNN has no form for the step on sm_%" PRIu32, device->architecture);
    bool found = false;
    for (int i = 0, count = count_forms(step); i < count; i++) {
        int form =
            step->kind == STEP_ATTENTION_BACKWARD ? count - 1 - i : i; /* the atomic one needs less room */
        found |= list_form(device, step, form, search, options, message);
    }
    return found;
}

static dnn_descriptor start_plan(struct dnn_graph *graph, const struct dnn_device *device)
{
    dnn_descriptor plan = dnn_create(graph, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    if (device->handle)
        dnn_set(graph, plan, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, &device->handle);
    else
        dnn_link(graph, plan, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, device->properties);
    return plan;
}

/* NULL, leaving the graph usable, when the JSON does not load here. */
static dnn_descriptor plan_from_json(struct dnn_graph *graph, const struct dnn_device *device,
                                     struct plan_bytes json)
{
    char *text = json.size && !graph->failed ? strndup(json.data, json.size) : NULL;
    if (!text)
        return NULL;
    dnn_descriptor plan = start_plan(graph, device);
    dnn_set(graph, plan, CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
            (int64_t)strlen(text), text);
    dnn_finalize(graph, plan, "load a compiled plan");
    free(text);
    plan = graph->failed ? NULL : plan;
    graph->failed = false;
    return plan;
}

static dnn_descriptor plan_from_recipe(struct dnn_graph *graph, const struct dnn_device *device,
                                       dnn_descriptor whole, const struct recipe *recipe)
{
    dnn_descriptor engine = dnn_create(graph, CUDNN_BACKEND_ENGINE_DESCRIPTOR), knobs[MAX_KNOBS];
    dnn_link(graph, engine, CUDNN_ATTR_ENGINE_OPERATION_GRAPH, whole);
    dnn_set(graph, engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &recipe->engine);
    if (!device->handle)
        dnn_link(graph, engine, CUDNN_ATTR_ENGINE_DEVICEPROP, device->properties);
    dnn_finalize(graph, engine, "use the engine");
    for (int i = 0; i < recipe->n_knobs; i++) {
        cudnnBackendKnobType_t type = (cudnnBackendKnobType_t)recipe->knobs[i].type;
        knobs[i] = dnn_create(graph, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR);
        dnn_set(graph, knobs[i], CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, 1, &type);
        dnn_set(graph, knobs[i], CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, 1,
                &recipe->knobs[i].value);
        dnn_finalize(graph, knobs[i], "use a knob");
    }
    dnn_descriptor config = dnn_create(graph, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    dnn_link(graph, config, CUDNN_ATTR_ENGINECFG_ENGINE, engine);
    if (recipe->n_knobs)
        dnn_set(graph, config, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                recipe->n_knobs, knobs);
    dnn_finalize(graph, config, "configure the engine");
    dnn_descriptor plan = start_plan(graph, device);
    dnn_link(graph, plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config);
    return dnn_finalize(graph, plan, "build a plan");
}

bool dnn_load(const struct dnn_device *device, const struct plan_step *step, struct dnn_plan *plan,
              char *message)
{
    char text[CHOICE_RECIPE_BYTES];
    struct plan_bytes json;
    struct recipe recipe = {0};
    if (!choice_split(step->choice.data, text, &json) || !read_recipe(text, &recipe))
        return message_set(message, "the choice is no cuDNN recipe");
    if (recipe.architecture != device->architecture)
        return message_set(message, "the choice is for sm_%" PRId64 ", and this GPU is sm_%" PRIu32,
                           recipe.architecture, device->architecture);
    if (!dnn_takes(step, device->architecture) || recipe.form < 0 || recipe.form >= count_forms(step))
        return message_set(message, "cuDNN has no form %" PRId64 " for the step", recipe.form);

    struct dnn_graph *graph = &plan->graph;
    dnn_descriptor whole = build_form(graph, device, step, recipe.form);
    plan->execution = plan_from_json(graph, device, json);
    if (!plan->execution)
        plan->execution = plan_from_recipe(graph, device, whole, &recipe);
    dnn_get(graph, plan->execution, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1,
            &plan->workspace_bytes);
    plan->workspace_bytes += graph->scratch_bytes;
    return !graph->failed || message_set(message, "%s", graph->message);
}

char *dnn_plan_json(const struct dnn_plan *plan)
{
    struct dnn_graph scratch = {0};
    cudnnBackendAttributeName_t name = CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION;
    int64_t size = dnn_get(&scratch, plan->execution, name, CUDNN_TYPE_CHAR, 0, NULL);
    char *json = size > 0 ? calloc((size_t)size + 1, 1) : NULL;
    if (json && dnn_get(&scratch, plan->execution, name, CUDNN_TYPE_CHAR, size, json))
        return json;
    free(json);
    return NULL;
}

bool dnn_launch(cudnnHandle_t handle, struct dnn_plan *plan, void *const *operands, void *workspace,
                cudaStream_t stream, char *message)
{
    enum { MAX_TENSORS = LIBRARY_MAX_OPERANDS + DNN_MAX_SCALARS + DNN_MAX_SCRATCH };
    int64_t ids[MAX_TENSORS], count = 0;
    void *addresses[MAX_TENSORS];
    for (int i = 0; i < plan->graph.n_operands; i++, count++) {
        ids[count] = i + 1;
        addresses[count] = operands[i];
    }
    for (int i = 0; i < plan->graph.n_scalars; i++, count++) {
        ids[count] = LIBRARY_MAX_OPERANDS + i + 1;
        addresses[count] = &plan->graph.scalars[i];
    }
    for (int i = 0; i < plan->graph.n_scratch; i++, count++) {
        ids[count] = LIBRARY_MAX_OPERANDS + DNN_MAX_SCALARS + i + 1;
        addresses[count] = (char *)workspace + plan->graph.scratch_offsets[i];
    }
    uint64_t taken = plan->graph.scratch_bytes;
    workspace = plan->workspace_bytes > taken ? (char *)workspace + taken : NULL;

    struct dnn_graph scratch = {0};
    dnn_descriptor pack = dnn_create(&scratch, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    dnn_set(&scratch, pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, count, ids);
    dnn_set(&scratch, pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, count, addresses);
    dnn_set(&scratch, pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &workspace);
    dnn_finalize(&scratch, pack, "take the operands");
    bool launched = (!scratch.failed || message_set(message, "%s", scratch.message)) &&
                    dnn_check(cudnn.SetStream(handle, stream), "take the stream", message) &&
                    dnn_check(cudnn.BackendExecute(handle, plan->execution, pack), "launch a plan", message);
    dnn_release(&scratch);
    return launched;
}
