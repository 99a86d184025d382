/* A file is the header's length in eight bytes, a JSON header, and the data:
 *     {"fc.bias": {"dtype": "F32", "shape": [10], "data_offsets": [0, 40]}, "__metadata__": {...}}
 * An index is plain JSON: {"weight_map": {"fc.bias": "model-00001-of-00002.safetensors"}} */
#include "frontend/files/safetensors.h"

#include "base/map.h"
#include "frontend/files/stored.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 100000000, KEYS_NAMED = 4 };

/* The first row of an element type is the one that is written. */
static const struct stored_element elements[] = {
    {"F32", DTYPE_F32, 4},       {"F16", DTYPE_F16, 2},       {"BF16", DTYPE_BF16, 2},
    {"F64", DTYPE_F64, 8},       {"I64", DTYPE_I64, 8},       {"I32", DTYPE_I32, 4},
    {"I16", DTYPE_I16, 2},       {"I8", DTYPE_I8, 1},         {"U8", DTYPE_U8, 1, true},
    {"BOOL", DTYPE_BOOL, 1},     {"U16", DTYPE_I32, 2, true}, {"U32", DTYPE_I64, 4, true},
    {"U64", DTYPE_I64, 8, true}, {"F8_E4M3", DTYPE_E4M3, 1},  {"F8_E5M2", DTYPE_E5M2, 1},
};

struct reader {
    struct arena *arena; /* the caller's */
    struct arena scratch;
    struct diag *diag;
};

struct entry {
    const char *name;
    const char *what;                     /* "FILE: tensor 'NAME'" */
    const struct stored_element *element; /* NULL for one that mpc lacks */
    const char *spelling;
    struct type type;
    uint64_t begin, end;
};

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const struct named_tensor *)a)->name, ((const struct named_tensor *)b)->name);
}

void tensor_set_sort(struct tensor_set *set)
{
    qsort(set->tensors, set->count, sizeof *set->tensors, compare_names);
}

static int compare_offsets(const void *a, const void *b)
{
    const struct entry *first = a, *second = b;
    if (first->begin != second->begin)
        return first->begin < second->begin ? -1 : 1;
    return (first->end > second->end) - (first->end < second->end);
}

static void release_json(void *json)
{
    json_decref(json);
}

static json_t *parse_json(struct reader *reader, const char *path, const char *part, struct bytes text)
{
    json_error_t error;
    json_t *json = json_loadb(text.data, text.size, JSON_REJECT_DUPLICATES, &error);
    if (json)
        arena_adopt(&reader->scratch, json, release_json);
    else
        diag_error(reader->diag, "%s: the %s is not valid JSON: %s", path, part, error.text);
    return json;
}

/* Negative unless the array has a natural number there. */
static int64_t natural_at(const json_t *array, size_t index)
{
    const json_t *value = json_array_get(array, index);
    return json_is_integer(value) ? json_integer_value(value) : -1;
}

static bool parse_type(const json_t *json, struct entry *entry, struct diag *diag)
{
    const char *spelling = json_string_value(json_object_get(json, "dtype"));
    const json_t *shape = json_object_get(json, "shape");
    if (!spelling || !json_is_array(shape))
        return diag_error(diag, "%s needs a \"dtype\" and a \"shape\"", entry->what);
    for (size_t i = 0; i < COUNT_OF(elements); i++)
        if (!strcmp(spelling, elements[i].spelling))
            entry->element = &elements[i];
    entry->spelling = spelling;
    if (!entry->element)
        return true;
    if (json_array_size(shape) > MAX_RANK)
        return diag_error(diag, "%s has rank %zu, past the limit of %d", entry->what, json_array_size(shape),
                          MAX_RANK);
    entry->type = (struct type){entry->element->dtype, (int)json_array_size(shape)};
    for (int axis = 0; axis < entry->type.rank; axis++) {
        entry->type.dims[axis] = natural_at(shape, (size_t)axis);
        if (entry->type.dims[axis] < 0)
            return diag_error(diag, "%s has a dimension that is negative or not an integer", entry->what);
    }
    return type_is_valid(&entry->type) ||
           diag_error(diag, "%s is %s, past the limit of %d elements in a tensor", entry->what,
                      type_name(&entry->type).text, MAX_ELEMENTS);
}

static bool parse_offsets(const json_t *json, size_t data_bytes, struct entry *entry, struct diag *diag)
{
    const json_t *offsets = json_object_get(json, "data_offsets");
    int64_t begin = natural_at(offsets, 0), end = natural_at(offsets, 1);
    if (json_array_size(offsets) != 2 || begin < 0 || end < begin)
        return diag_error(diag, "%s needs \"data_offsets\" of two ascending natural numbers", entry->what);
    int64_t expected =
        entry->element ? type_count(&entry->type) * (int64_t)entry->element->size : end - begin;
    if (end - begin != expected)
        return diag_error(diag, "%s has %" PRId64 " bytes; expected %" PRId64 " for %s", entry->what,
                          end - begin, expected, type_name(&entry->type).text);
    if ((uint64_t)end > data_bytes)
        return diag_error(diag,
                          "%s ends at byte %" PRId64 " of the data, which has %zu: the file is cut short",
                          entry->what, end, data_bytes);
    entry->begin = (uint64_t)begin;
    entry->end = (uint64_t)end;
    return true;
}

/* Keeps an unreadable tensor without its data, so that only a model that uses it is refused. */
static void set_aside(const struct entry *entry, struct arena *arena, struct named_tensor *tensor)
{
    tensor->value = tensor_wrap(&(struct type){DTYPE_U8, .rank = 1}, "");
    tensor->problem = arena_format(
        arena, "%s has type %.32s; expected F64, F32, F16, BF16, F8_E4M3, F8_E5M2, an integer type or BOOL",
        entry->what, entry->spelling);
}

/* Overlaps are refused before anything is copied: they would let a small file ask for any amount of memory.
 */
static bool decode_entries(struct reader *reader, struct entry *entries, size_t count, const char *data,
                           struct tensor_set *set)
{
    qsort(entries, count, sizeof *entries, compare_offsets);
    for (size_t i = 1; i < count; i++)
        if (entries[i].begin < entries[i - 1].end)
            return diag_error(reader->diag, "%s overlaps '%s'", entries[i].what, entries[i - 1].name);
    *set = (struct tensor_set){arena_allocate(reader->arena, count, sizeof *set->tensors), count};
    for (size_t i = 0; i < count; i++) {
        const struct entry *entry = &entries[i];
        set->tensors[i].name = arena_copy(reader->arena, entry->name, strlen(entry->name));
        if (!entry->element)
            set_aside(entry, reader->arena, &set->tensors[i]);
        else if (!stored_decode(data + entry->begin, entry->element, false, &entry->type, entry->what,
                                reader->arena, &set->tensors[i].value, reader->diag))
            return false;
    }
    tensor_set_sort(set);
    return true;
}

static bool refuse_other_format(const char *path, struct bytes file, struct diag *diag)
{
    const unsigned char *bytes = file.data;
    bool pickled = file.size >= 2 && bytes[0] == 0x80 && bytes[1] >= 2 && bytes[1] <= 5;
    if (pickled || stored_is_zip(file))
        return diag_error(
            diag,
            "%s: is a pickled PyTorch checkpoint, not a safetensors file. Convert it in Python:\n"
            "  import safetensors.torch, torch\n"
            "  state = torch.load(\"%s\", map_location=\"cpu\", weights_only=True)\n"
            "  state = {key: value.clone().contiguous() for key, value in state.items()}\n"
            "  safetensors.torch.save_file(state, \"model.safetensors\")",
            path, path);
    static const char pointer[] = "version https://git-lfs";
    if (file.size >= strlen(pointer) && !memcmp(bytes, pointer, strlen(pointer)))
        return diag_error(diag, "%s: is a Git LFS pointer; fetch the weights with `git lfs pull`", path);
    return diag_error(diag, "%s: is not a safetensors file%s", path, file.size ? "" : ": it is empty");
}

/* A length within the limit ends in zero bytes, which text does not hold. */
bool is_safetensors(struct bytes content)
{
    const char *bytes = content.data;
    return content.size > LENGTH_BYTES && bytes[LENGTH_BYTES - 1] == '\0' && bytes[LENGTH_BYTES] == '{';
}

static bool read_single(struct reader *reader, const char *path, struct bytes file, struct tensor_set *set)
{
    const char *bytes = file.data;
    if (file.size <= LENGTH_BYTES || bytes[LENGTH_BYTES] != '{')
        return refuse_other_format(path, file, reader->diag);
    uint64_t length;
    memcpy(&length, bytes, sizeof length);
    if (length > MAX_HEADER_BYTES)
        return diag_error(reader->diag, "%s: the header claims %" PRIu64 " bytes, past the limit of 100 MB",
                          path, length);
    if (length > file.size - LENGTH_BYTES)
        return diag_error(reader->diag, "%s: is cut short: it ends inside its header", path);
    json_t *header = parse_json(reader, path, "header", (struct bytes){bytes + LENGTH_BYTES, length});
    if (!header)
        return false;
    json_object_del(header, "__metadata__");

    struct entry *entries = arena_allocate(&reader->scratch, json_object_size(header), sizeof *entries);
    size_t count = 0, data_start = LENGTH_BYTES + length;
    const char *name;
    json_t *json;
    json_object_foreach (header, name, json) {
        struct entry *entry = &entries[count++];
        entry->name = name;
        entry->what = arena_format(&reader->scratch, "%s: tensor '%s'", path, name);
        if (!parse_type(json, entry, reader->diag) ||
            !parse_offsets(json, file.size - data_start, entry, reader->diag))
            return false;
    }
    return decode_entries(reader, entries, count, bytes + data_start, set);
}

/* Checks only the spelling of the path, since download caches make every shard a symbolic link to another
 * folder. */
static bool stays_inside_folder(const char *name)
{
    if (name[0] == '/' || name[0] == '\0')
        return false;
    while (*name) {
        size_t length = strcspn(name, "/");
        if (length == 2 && !strncmp(name, "..", 2))
            return false;
        name += length + strspn(name + length, "/");
    }
    return true;
}

static void name_shard_keys(json_t *weight_map, const char *shard, struct text *out)
{
    size_t count = 0;
    const char *key;
    json_t *value;
    json_object_foreach (weight_map, key, value)
        if (json_is_string(value) && !strcmp(json_string_value(value), shard) && count++ < KEYS_NAMED)
            text_format(out, "%s'%s'", count > 1 ? ", " : "", key);
    if (count > KEYS_NAMED)
        text_format(out, " and %zu more", count - KEYS_NAMED);
}

static struct tensor_set *read_shard(struct reader *reader, const char *index_path, json_t *weight_map,
                                     const char *shard)
{
    const char *slash = strrchr(index_path, '/');
    const char *path = arena_format(&reader->scratch, "%.*s%s", slash ? (int)(slash + 1 - index_path) : 0,
                                    index_path, shard);
    struct bytes file;
    if (!file_map(path, reader->arena, &file, reader->diag)) {
        text_format(&reader->diag->error, "; %s expects this shard to hold ", index_path);
        name_shard_keys(weight_map, shard, &reader->diag->error);
        return NULL;
    }
    struct tensor_set *set = arena_allocate(&reader->scratch, 1, sizeof *set);
    return read_single(reader, path, file, set) ? set : NULL;
}

static bool read_shards(struct reader *reader, const char *path, json_t *weight_map, struct map *shards,
                        struct tensor_set *set)
{
    set->tensors = arena_allocate(reader->arena, json_object_size(weight_map), sizeof *set->tensors);
    const char *name;
    json_t *value;
    json_object_foreach (weight_map, name, value) {
        const char *shard = json_string_value(value);
        if (!shard || !stays_inside_folder(shard))
            return diag_error(reader->diag, "%s: the shard of '%s' must be a file in the index's folder",
                              path, name);
        void **slot = map_slot(shards, shard, strlen(shard));
        if (!*slot)
            *slot = read_shard(reader, path, weight_map, shard);
        const struct tensor_set *held = *slot;
        if (!held)
            return false;
        const struct named_tensor *found = bsearch(&(struct named_tensor){.name = name}, held->tensors,
                                                   held->count, sizeof *found, compare_names);
        if (!found)
            return diag_error(reader->diag, "%s: places '%s' in %s, which does not hold it", path, name,
                              shard);
        set->tensors[set->count++] = *found;
    }
    tensor_set_sort(set);
    return true;
}

static bool read_index(struct reader *reader, const char *path, struct bytes file, struct tensor_set *set)
{
    if (file.size > MAX_HEADER_BYTES)
        return diag_error(reader->diag, "%s: the shard index is past the limit of 100 MB", path);
    json_t *weight_map = json_object_get(parse_json(reader, path, "shard index", file), "weight_map");
    if (!json_is_object(weight_map))
        return diag_error(reader->diag, "%s: is JSON, but not a shard index: it has no \"weight_map\"", path);
    struct map shards = {0};
    bool read = read_shards(reader, path, weight_map, &shards, set);
    map_release(&shards);
    return read;
}

/* A header's length can start with the byte '{' too, but always holds a zero byte, which JSON cannot. */
static bool is_index(struct bytes file)
{
    const char *next = file.data, *end = next + file.size;
    if (!file.size || memchr(next, '\0', MIN(file.size, (size_t)LENGTH_BYTES)))
        return false;
    while (next < end && (*next == ' ' || *next == '\n' || *next == '\r' || *next == '\t'))
        next++;
    return next < end && *next == '{';
}

bool safetensors_decode(const char *path, struct bytes file, struct arena *arena, struct tensor_set *set,
                        struct diag *diag)
{
    *set = (struct tensor_set){0};
    struct reader reader = {.arena = arena, .diag = diag};
    bool read = is_index(file) ? read_index(&reader, path, file, set) : read_single(&reader, path, file, set);
    arena_release(&reader.scratch);
    if (!read)
        *set = (struct tensor_set){0};
    return read;
}

bool safetensors_read(const char *path, struct arena *arena, struct tensor_set *set, struct diag *diag)
{
    *set = (struct tensor_set){0};
    struct bytes file;
    return file_map(path, arena, &file, diag) && safetensors_decode(path, file, arena, set, diag);
}

static json_t *describe_tensor(const struct type *type, size_t offset)
{
    const struct stored_element *element = elements;
    while (element->dtype != type->dtype)
        element++;
    json_t *shape = json_array();
    for (int axis = 0; axis < type->rank; axis++)
        json_array_append_new(shape, json_integer(type->dims[axis]));
    size_t end = offset + type_bytes(type);
    return json_pack("{s:s, s:o, s:[I, I]}", "dtype", element->spelling, "shape", shape, "data_offsets",
                     (json_int_t)offset, (json_int_t)end);
}

/* Wide elements go first: the format allows no gaps, and this order aligns every tensor without them. */
static bool lay_out(const struct named_tensor *tensors, size_t count, json_t *header, struct bytes *pieces,
                    struct arena *arena, struct diag *diag)
{
    size_t offset = 0;
    for (size_t size = sizeof(int64_t); size; size /= 2)
        for (size_t i = 0; i < count; i++) {
            const struct tensor *value = &tensors[i].value;
            if (dtype_size(value->type.dtype) != size)
                continue;
            if (json_object_get(header, tensors[i].name) ||
                json_object_set_new(header, tensors[i].name, describe_tensor(&value->type, offset)))
                return diag_error(diag, "cannot save '%s': the name is taken or is not UTF-8",
                                  tensors[i].name);
            if (!stored_encode(value, value->type.dtype, arena, pieces++, diag))
                return false;
            offset += type_bytes(&value->type);
        }
    return true;
}

static int append_json(const char *bytes, size_t size, void *text)
{
    text_append(text, bytes, size);
    return 0;
}

bool safetensors_write(const char *path, const struct named_tensor *tensors, size_t count, struct diag *diag)
{
    struct arena arena = {0};
    struct text text = {0};
    json_t *header = json_pack("{s:{s:s}}", "__metadata__", "format", "pt");
    struct bytes *pieces = arena_allocate(&arena, count + 2, sizeof *pieces);
    bool written = lay_out(tensors, count, header, pieces + 2, &arena, diag);
    if (written && json_dump_callback(header, append_json, &text, JSON_COMPACT))
        written = diag_error(diag, "%s: out of memory for the header", path);
    if (written) {
        uint64_t length = (uint64_t)round_up((int64_t)text.length, LENGTH_BYTES);
        text_format(&text, "%*s", (int)(length - text.length), "");
        pieces[0] = (struct bytes){&length, sizeof length};
        pieces[1] = (struct bytes){text.bytes, text.length};
        written = file_write(path, pieces, count + 2, true, diag);
    }
    json_decref(header);
    text_release(&text);
    arena_release(&arena);
    return written;
}
