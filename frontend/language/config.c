/* `config`: a value from the config.json that lies with a checkpoint, as in a Hugging Face folder. */
#include "base/file.h"
#include "frontend/language/builtins.h"

#include <jansson.h>
#include <string.h>
#include <sys/stat.h>

static void release_json(void *json)
{
    json_decref(json);
}

static const char *config_path(struct interpreter *in, const char *checkpoint)
{
    struct stat status;
    if (!stat(checkpoint, &status) && S_ISDIR(status.st_mode))
        return arena_format(&in->pool.arena, "%s/config.json", checkpoint);
    const char *slash = strrchr(checkpoint, '/');
    return arena_format(&in->pool.arena, "%.*sconfig.json", slash ? (int)(slash - checkpoint) + 1 : 0,
                        checkpoint);
}

/* Without a file, the configuration is empty. NULL after an error. */
static json_t *read_config(struct interpreter *in)
{
    const char *path = in->options->weights_path ? config_path(in, in->options->weights_path) : NULL;
    struct stat status;
    if (!path || lstat(path, &status))
        return json_object();
    struct bytes text;
    if (!file_read(path, &in->pool.arena, &text, in->diag))
        return NULL;
    json_error_t error;
    json_t *config = json_loadb(text.data, text.size, 0, &error);
    if (json_is_object(config))
        return config;
    diag_error(in->diag, "%s: is not a JSON object%s%s", path, config ? "" : ": ", config ? "" : error.text);
    json_decref(config);
    return NULL;
}

/* An object is the list of its keys. */
static struct value from_json(struct interpreter *in, json_t *json)
{
    struct value list = EMPTY_LIST;
    switch (json_typeof(json)) {
    case JSON_NULL: return NONE;
    case JSON_TRUE:
    case JSON_FALSE: return value_bool(json_is_true(json));
    case JSON_INTEGER: return value_integer(json_integer_value(json));
    case JSON_REAL: return value_real(json_real_value(json));
    case JSON_STRING: return value_string(arena_format(&in->graph->arena, "%s", json_string_value(json)));
    case JSON_ARRAY:
        for (size_t i = 0; list.kind && i < json_array_size(json); i++)
            list = list_append(in, list, from_json(in, json_array_get(json, i)));
        break;
    case JSON_OBJECT:
        for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at))
            list = list_append(in, list,
                               value_string(arena_format(&in->graph->arena, "%s", json_object_iter_key(at))));
        break;
    }
    return list;
}

/* (key, default). The value has the default's type, as a --set does. */
static struct value builtin_config(struct interpreter *in, const struct value *arguments)
{
    if (!in->config && (in->config = read_config(in)))
        arena_adopt(&in->pool.arena, in->config, release_json);
    json_t *json = in->config;
    if (!json)
        return ABSENT;
    for (const char *part = arguments[0].string; json && *part;) {
        size_t length = strcspn(part, ".");
        json = json_object_get(json, arena_copy(&in->pool.arena, part, length));
        part += length + (part[length] == '.');
    }
    struct value usual = arguments[1], value = json ? from_json(in, json) : NONE;
    if (value.kind == VALUE_NONE)
        return usual;
    if (usual.kind == VALUE_REAL && value.kind == VALUE_INTEGER)
        return value_real(value_number(value));
    if (!value.kind || value.kind == usual.kind || usual.kind == VALUE_NONE)
        return value;
    return fail(in, "config.json gives '%s' as %s, where the default is %s", arguments[0].string,
                value_describe(in, value), value_describe(in, usual));
}

const struct builtin config_builtins[] = {{"config", builtin_config}, {0}};
