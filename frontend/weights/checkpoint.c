/* Binding a model's weights to the tensors of a checkpoint, by key and without copying. */
#include "frontend/files/state_dict.h"
#include "frontend/weights/weights.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_NAMES_SHOWN = 12 };

struct checkpoint {
    const char *path;
    struct tensor_set set;
    struct map by_key;
    bool *used;
    bool keeps_fp8;
    struct arena *arena;
};

struct name_list {
    struct text text;
    size_t count;
};

static void list_name(struct name_list *list, const char *name)
{
    if (list->count < MAX_NAMES_SHOWN)
        text_format(&list->text, "%s%s", list->count ? ", " : "", name);
    else if (list->count == MAX_NAMES_SHOWN)
        text_format(&list->text, ", ...");
    list->count++;
}

static void add_key(struct checkpoint *checkpoint, const char *key, struct named_tensor *tensor)
{
    void **slot = map_slot(&checkpoint->by_key, key, strlen(key));
    if (!*slot)
        *slot = tensor;
}

/* torch.compile puts `_orig_mod.` before whatever part it compiled, and DataParallel `module.` before all. */
static void add_unwrapped_keys(struct checkpoint *checkpoint, struct named_tensor *tensor)
{
    static const char compiled[] = "_orig_mod.", parallel[] = "module.";
    struct text bare = {0};
    for (const char *part = tensor->name; *part;) {
        size_t length = strcspn(part, ".");
        length += part[length] == '.';
        if (strncmp(part, compiled, strlen(compiled)) != 0)
            text_append(&bare, part, length);
        part += length;
    }
    const char *key = text_string(&bare);
    add_key(checkpoint, key, tensor);
    for (int wrappers = 0; wrappers < 2 && !strncmp(key, parallel, strlen(parallel)); wrappers++) {
        key += strlen(parallel);
        add_key(checkpoint, key, tensor);
    }
    text_release(&bare);
}

static bool bind_weight(const struct checkpoint *checkpoint, const struct weight *weight,
                        const struct tensor *stored, struct diag *diag)
{
    struct node *node = weight->owner->node;
    struct tensor *value = &node->attributes.constant.value;
    if (!type_same_shape(&stored->type, &node->type) ||
        dtype_is_float(stored->type.dtype) != dtype_is_float(node->type.dtype))
        return diag_error_at(diag, weight->location, "the weight '%s' is %s in the model, but %s in %s",
                             weight->name, type_name(&node->type).text, type_name(&stored->type).text,
                             checkpoint->path);
    if (value->data && weight->tied && tensor_relative_error(stored, value) != 0)
        return diag_error_at(diag, weight->location,
                             "the weight '%s' is tied, but %s holds other values for it", weight->name,
                             checkpoint->path);
    *value = *stored;
    return true;
}

/* A scale's key is the weight's with a suffix; `_scale_inv` multiplies too. ComfyUI has `LAYER.scale_weight`.
 */
static const struct named_tensor *find_scales(const struct checkpoint *checkpoint, const char *name)
{
    const char *dot = strrchr(name, '.'), *last = dot ? dot + 1 : name;
    const char *keys[] = {arena_format(checkpoint->arena, "%s_scale", name),
                          arena_format(checkpoint->arena, "%s_scale_inv", name),
                          arena_format(checkpoint->arena, "%.*sscale_%s", (int)(last - name), name, last)};
    const struct named_tensor *scales = NULL;
    for (size_t i = 0; !scales && i < COUNT_OF(keys); i++)
        scales = map_get(&checkpoint->by_key, keys[i], strlen(keys[i]));
    return scales;
}

static bool bind_scales(struct checkpoint *checkpoint, const struct weight *weight, struct diag *diag)
{
    const struct named_tensor *scales = find_scales(checkpoint, weight->name);
    if (!scales)
        return true;
    checkpoint->used[scales - checkpoint->set.tensors] = true;
    if (scales->problem)
        return diag_error(diag, "%s", scales->problem);
    const struct type *type = &weight->owner->node->type;
    weight->owner->scales = scales->value;
    return scales_fit(&scales->value.type, type) ||
           diag_error_at(diag, weight->location,
                         "%s has '%s' as %s, but the weight is %s; scales must be floats, for the whole of "
                         "it, for each row, or for equal blocks",
                         checkpoint->path, scales->name, type_name(&scales->value.type).text,
                         type_name(type).text);
}

/* A counter that was converted with the rest of a checkpoint is not worth an error. */
static bool is_ignored(const struct weight *weight, const struct tensor *stored)
{
    return weight->owner->optional && !dtype_is_float(weight->owner->node->type.dtype) &&
           dtype_is_float(stored->type.dtype);
}

static bool bind_all(struct checkpoint *checkpoint, const struct weights *weights, struct diag *diag)
{
    for (size_t i = 0; i < weights->all.count; i++) {
        const struct weight *weight = weights->all.items[i];
        const struct named_tensor *stored = map_get(&checkpoint->by_key, weight->name, strlen(weight->name));
        if (!stored)
            continue;
        checkpoint->used[stored - checkpoint->set.tensors] = true;
        if (weight->owner->fresh)
            continue;
        if (stored->problem)
            return diag_error(diag, "%s", stored->problem);
        if (!is_ignored(weight, &stored->value) && !bind_weight(checkpoint, weight, &stored->value, diag))
            return false;
        if (dtype_is_fp8(stored->value.type.dtype) && dtype_is_public(weight->owner->node->type.dtype) &&
            !bind_scales(checkpoint, weight, diag))
            return false;
    }
    for (size_t i = 0; i < weights->all.count; i++) {
        const struct node *node = weights->all.items[i]->node;
        if (node && dtype_is_fp8(node->attributes.constant.value.type.dtype) &&
            dtype_is_public(node->type.dtype) && !(checkpoint->keeps_fp8 && node->op == OP_CONSTANT) &&
            !weight_widen(weights->all.items[i], checkpoint->arena, diag))
            return false;
    }
    return true;
}

/* A checkpoint may also give training's own states their first values, as optimizer/NAME. */
static bool bind_internal_states(struct checkpoint *checkpoint, struct graph *graph, struct diag *diag)
{
    struct weights states = {0};
    for (size_t i = 0; i < graph->states.count; i++) {
        struct node *node = graph->states.items[i].node;
        if (node->attributes.constant.role != ROLE_INTERNAL)
            continue;
        struct weight *weight =
            weights_entry(&states, arena_format(&graph->arena, "optimizer/%s", node->name));
        weight->node = node;
        weight->location = node->layer->location;
    }
    bool bound = bind_all(checkpoint, &states, diag);
    weights_release(&states);
    return bound;
}

/* The weights that an argument of a standard layer leaves out. */
static const struct omission {
    const char *kinds, *weight, *remedy;
} omissions[] = {
    {"linear", "bias", "bias = true"},
    {"conv*", "bias", "bias = true"},
    {"multi*attention", "in_proj_bias", "bias = true"},
    {"multi*attention", "out_proj.bias", "bias = true"},
    {"layer_norm", "weight", "elementwise_affine = true"},
    {"layer_norm", "bias", "bias = true"},
    {"rms_norm", "weight", "elementwise_affine = true"},
    {"[bgi]*_norm", "weight", "affine = true"},
    {"[bi]*_norm", "running_mean", "track_running_stats = true"},
};

static bool is_unused(const struct checkpoint *checkpoint, const char *key)
{
    const struct named_tensor *stored = map_get(&checkpoint->by_key, key, strlen(key));
    return stored && !checkpoint->used[stored - checkpoint->set.tensors];
}

static const char *qualified(const char *layer, const char *name, struct arena *arena)
{
    return arena_format(arena, "%s%s%s", layer, *layer ? "." : "", name);
}

static bool is_fresh(const struct weights *weights, const char *name)
{
    const struct weight *weight = map_get(&weights->by_name, name, strlen(name));
    return weight && weight->owner->fresh;
}

/* The model would run without a part of a layer that was trained with it, and give other results. */
static bool check_layer(const struct checkpoint *checkpoint, const struct layer *layer,
                        const struct weights *weights, struct arena *arena, struct diag *diag)
{
    for (const struct omission *each = omissions; each < omissions + COUNT_OF(omissions); each++) {
        if (fnmatch(each->kinds, layer->kind, 0) != 0)
            continue;
        const char *key = qualified(layer->name, each->weight, arena);
        if (is_unused(checkpoint, key) && !is_fresh(weights, qualified(layer->name, "weight", arena)))
            return diag_error_at(
                diag, layer->location,
                "%s has '%s', which this %s leaves out; give it %s, or remove the key from the file",
                checkpoint->path, key, layer->kind, each->remedy);
    }
    return true;
}

/* The same for a layer of any other kind: an rms_norm where a layer_norm was trained, or the model's own. */
static bool check_bias(const struct checkpoint *checkpoint, const struct weight *weight, struct arena *arena,
                       struct diag *diag)
{
    const char *dot = strrchr(weight->name, '.'), *last = dot ? dot + 1 : weight->name;
    if (strcmp(last, "weight") != 0 || weight->owner->fresh)
        return true;
    const char *key = arena_format(arena, "%.*sbias", (int)(last - weight->name), weight->name);
    return !is_unused(checkpoint, key) || diag_error_at(diag, weight->location,
                                                        "%s has '%s', but the model has only '%s'; give the "
                                                        "layer its bias, or remove the key from the file",
                                                        checkpoint->path, key, weight->name);
}

/* FP8 codes mean nothing without their scales. The scales of activations are not needed. */
static bool check_scales(const struct checkpoint *checkpoint, const struct weight *weight, struct diag *diag)
{
    const struct named_tensor *stored = map_get(&checkpoint->by_key, weight->name, strlen(weight->name));
    if (!stored || !dtype_is_fp8(stored->value.type.dtype) || weight->owner->fresh ||
        weight->owner->scales.data)
        return true;
    const char *dot = strrchr(stored->name, '.');
    size_t layer = dot ? (size_t)(dot + 1 - stored->name) : 0;
    for (size_t i = 0; i < checkpoint->set.count; i++) {
        const char *key = checkpoint->set.tensors[i].name;
        if (!checkpoint->used[i] && !strncmp(key, stored->name, layer) && strstr(key + layer, "scale") &&
            !strstr(key + layer, "input") && !strstr(key + layer, "output"))
            return diag_error_at(diag, weight->location,
                                 "%s has '%s' in FP8, and '%s' beside it; rename that to '%s_scale' if it "
                                 "multiplies the weight, or else remove it",
                                 checkpoint->path, stored->name, key, stored->name);
    }
    return true;
}

static bool check_omissions(const struct checkpoint *checkpoint, const struct weights *weights,
                            const struct graph *graph, struct diag *diag)
{
    struct arena arena = {0};
    const struct layer *checked = NULL;
    bool ok = true;
    FOR_NODES (node, graph) {
        ok = ok && (node->layer == checked || check_layer(checkpoint, node->layer, weights, &arena, diag));
        checked = node->layer;
    }
    for (size_t i = 0; ok && i < weights->all.count; i++)
        ok = check_bias(checkpoint, weights->all.items[i], &arena, diag) &&
             check_scales(checkpoint, weights->all.items[i], diag);
    arena_release(&arena);
    return ok;
}

/* Exporters rename and merge weights, which leaves values of the checkpoint's without a place. */
static bool has_unused_floats(const struct checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->set.count; i++)
        if (!checkpoint->used[i] && dtype_is_float(checkpoint->set.tensors[i].value.type.dtype))
            return true;
    return false;
}

static bool report_differences(const struct checkpoint *checkpoint, const struct weights *weights,
                               struct diag *diag)
{
    struct name_list missing = {0}, kept = {0}, unused = {0};
    struct name_list *not_found = has_unused_floats(checkpoint) ? &missing : &kept;
    for (size_t i = 0; i < weights->all.count; i++) {
        const char *name = weights->all.items[i]->name;
        const struct weight *owner = weights->all.items[i]->owner;
        if (!owner->node->attributes.constant.value.data && !owner->optional && !owner->fresh)
            list_name(&missing, name);
        else if (owner->expected && !map_get(&checkpoint->by_key, name, strlen(name)))
            list_name(not_found, name);
    }
    for (size_t i = 0; i < checkpoint->set.count; i++)
        if (!checkpoint->used[i])
            list_name(&unused, checkpoint->set.tensors[i].name);
    if (kept.count)
        diag_warning(diag, "%s lacks %zu of the model's weights, which keep their values: %s",
                     checkpoint->path, kept.count, text_string(&kept.text));
    if (missing.count)
        diag_error(diag, "%s lacks %zu of the model's weights: %s%s%s", checkpoint->path, missing.count,
                   text_string(&missing.text), unused.count ? "; its unused keys are: " : "",
                   text_string(&unused.text));
    else if (unused.count)
        diag_note(diag, "%s has %zu unused key%s: %s", checkpoint->path, unused.count,
                  unused.count == 1 ? "" : "s", text_string(&unused.text));
    text_release(&missing.text);
    text_release(&kept.text);
    text_release(&unused.text);
    return !missing.count;
}

bool weights_load(const struct weights *weights, const char *path, bool keeps_fp8, struct graph *graph,
                  struct diag *diag)
{
    struct checkpoint checkpoint = {.path = path, .keeps_fp8 = keeps_fp8, .arena = &graph->arena};
    if (!state_dict_read(path, &graph->arena, &checkpoint.set, diag))
        return false;
    checkpoint.used = allocate(checkpoint.set.count, sizeof *checkpoint.used);
    for (size_t i = 0; i < checkpoint.set.count; i++) /* an exact key comes before an unwrapped one */
        add_key(&checkpoint, checkpoint.set.tensors[i].name, &checkpoint.set.tensors[i]);
    for (size_t i = 0; i < checkpoint.set.count; i++)
        add_unwrapped_keys(&checkpoint, &checkpoint.set.tensors[i]);
    bool bound = bind_all(&checkpoint, weights, diag) && bind_internal_states(&checkpoint, graph, diag) &&
                 check_omissions(&checkpoint, weights, graph, diag) &&
                 report_differences(&checkpoint, weights, diag);
    if (bound && keeps_fp8)
        weights_dequantize(weights, graph);
    free(checkpoint.used);
    map_release(&checkpoint.by_key);
    return bound;
}

/* A mask may hold infinities on purpose, so only a declared parameter is blamed for one. */
void weights_warn_of_non_finite(const struct graph *graph, struct diag *diag)
{
    struct name_list names = {0};
    FOR_NODES (node, graph) {
        if (node->op != OP_CONSTANT && node->op != OP_STATE)
            continue;
        const char *name = node->name                                 ? node->name
                           : strcmp(node->layer->kind, "initialiser") ? NULL
                                                                      : node->layer->name;
        const struct tensor *value = &node->attributes.constant.value;
        if (!name || !value->data || !dtype_is_float(value->type.dtype))
            continue;
        struct tensor_range range = tensor_range(value);
        bool is_declared_parameter =
            node->attributes.constant.role == ROLE_PARAMETER && node->layer->location.line;
        if (range.has_nan || (range.has_infinity && is_declared_parameter))
            list_name(&names, name);
    }
    if (names.count)
        diag_warning(diag, "%zu of the model's weights hold%s NaN or infinity: %s", names.count,
                     names.count == 1 ? "s" : "", text_string(&names.text));
    text_release(&names.text);
}
