#include "frontend/language/sizes.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_STRING_BYTES = 4096, DESCRIPTION_BYTES = 120 };

static struct list_store *copy_store(struct interpreter *in, struct value list)
{
    int capacity = MAX(4, 2 * list.count);
    if (!spend_steps(in, capacity))
        return NULL;
    struct list_store *store =
        arena_allocate(&in->pool.arena, 1, sizeof *store + (size_t)capacity * sizeof(struct value));
    *store = (struct list_store){list.count, capacity, list.list ? list.list->depth : 0,
                                 holds_size(list) ? list.list->first_size : 0};
    if (list.list)
        memcpy(store->items, list.list->items, (size_t)list.count * sizeof(struct value));
    return store;
}

struct value list_append(struct interpreter *in, struct value list, struct value item)
{
    if (!list.kind || !item.kind)
        return ABSENT;
    if (list.count == MAX_LIST_ITEMS)
        return fail(in, "a list has more than %d items, which is the limit", MAX_LIST_ITEMS);
    int depth = item.kind == VALUE_LIST && item.count ? item.list->depth + 1 : 0;
    if (depth >= MAX_NESTING)
        return fail(in, "lists are nested deeper than %d, which is the limit", MAX_NESTING);
    if (!list.list || list.list->used != list.count || list.count == list.list->capacity)
        list.list = copy_store(in, list);
    if (!list.list)
        return ABSENT;
    list.list->depth = MAX(list.list->depth, depth);
    list.list->items[list.count] = item;
    list.list->used = ++list.count;
    if (!list.list->first_size && holds_size(item))
        list.list->first_size = list.count;
    return list;
}

struct value list_extend(struct interpreter *in, struct value list, struct value more)
{
    for (int i = 0; list.kind && i < more.count; i++)
        list = list_append(in, list, list_item(more, i));
    return list;
}

struct value list_of_integers(struct interpreter *in, const int64_t *integers, int count)
{
    struct value list = EMPTY_LIST;
    for (int i = 0; i < count; i++)
        list = list_append(in, list, value_integer(integers[i]));
    return list;
}

static bool collect_integers(struct interpreter *in, struct value value, const char *what, int64_t *integers,
                             int *count)
{
    if (value.kind == VALUE_LIST) {
        for (int i = 0; i < value.count; i++)
            if (!spend_steps(in, 1) || !collect_integers(in, list_item(value, i), what, integers, count))
                return false;
        return true;
    }
    if (value.kind != VALUE_INTEGER)
        return reject(in, "%s must hold integers, not %s%s", what, value_describe(in, value),
                      value.kind == VALUE_REAL || value.kind == VALUE_REAL_SIZE ? "; '//' divides integers"
                                                                                : "");
    if (*count == MAX_RANK)
        return reject(in, "%s has more than %d entries, which is the limit on rank", what, MAX_RANK);
    integers[(*count)++] = value.integer;
    return true;
}

bool value_to_integers(struct interpreter *in, struct value value, const char *what, int64_t *integers,
                       int *count)
{
    *count = 0;
    return value.kind && collect_integers(in, value, what, integers, count);
}

bool value_to_dtype(struct interpreter *in, struct value value, enum dtype *dtype)
{
    if (value.kind == VALUE_STRING && dtype_parse(value.string, dtype) && dtype_is_public(*dtype))
        return true;
    return reject(in, "expected an element type (f32, f16, bf16, f64, i64, i32, i16, i8, u8 or bool), not %s",
                  value_describe(in, value));
}

bool value_to_type(struct interpreter *in, struct value dtype, struct value shape, struct type *type)
{
    *type = (struct type){0};
    if (!value_to_dtype(in, dtype, &type->dtype) ||
        !value_to_integers(in, shape, "a shape", type->dims, &type->rank))
        return false;
    for (int axis = 0; axis < type->rank; axis++)
        if (type->dims[axis] < 0)
            return reject(in, "%s has a negative dimension", type_name(type).text);
    return type_is_valid(type) ||
           reject(in, "%s has more than %d elements, which is the limit", type_name(type).text, MAX_ELEMENTS);
}

static void print_value(struct text *out, struct value value, bool quoted, size_t limit);

static void print_real(struct text *out, double real)
{
    size_t start = out->length;
    text_format(out, "%.15g", real);
    if (!strpbrk(out->bytes + start, ".en")) /* so that it does not pass for an integer */
        text_format(out, ".0");
}

static void print_type(struct text *out, const struct node *x)
{
    text_format(out, "%s[", dtype_name(x->type.dtype));
    for (int axis = 0; axis < x->type.rank; axis++)
        if (axis_varies(x, axis))
            text_format(out, "%s%.0f..%.0f", axis ? ", " : "", x->extents[axis]->least,
                        x->extents[axis]->most);
        else
            text_format(out, "%s%" PRId64, axis ? ", " : "", x->type.dims[axis]);
    text_format(out, "]");
}

static void print_list(struct text *out, struct value list, size_t limit)
{
    text_format(out, "[");
    for (int i = 0; i < list.count; i++) {
        text_format(out, "%s", i ? ", " : "");
        if (out->length > limit) {
            text_format(out, "...");
            break;
        }
        print_value(out, list_item(list, i), true, limit);
    }
    text_format(out, "]");
}

static void print_value(struct text *out, struct value value, bool quoted, size_t limit)
{
    switch (value.kind) {
    case VALUE_ABSENT:
    case VALUE_NONE: text_format(out, "none"); break;
    case VALUE_BOOL: text_format(out, "%s", value.integer ? "true" : "false"); break;
    case VALUE_INTEGER: text_format(out, "%" PRId64, value.integer); break;
    case VALUE_REAL: print_real(out, value.real); break;
    case VALUE_STRING: text_format(out, quoted ? "\"%.*s\"" : "%.*s", (int)limit + 1, value.string); break;
    case VALUE_LIST: print_list(out, value, limit); break;
    case VALUE_TENSOR: print_type(out, value.node); break;
    case VALUE_SIZE:
    case VALUE_REAL_SIZE: text_format(out, "%.15g..%.15g", value.extent->least, value.extent->most); break;
    case VALUE_BLOCK: text_format(out, "%s", value.block->syntax->name->text); break;
    }
}

struct value value_join(struct interpreter *in, const struct value *values, int count)
{
    struct text text = {0};
    for (int i = 0; i < count && text.length <= MAX_STRING_BYTES; i++)
        print_value(&text, values[i], false, MAX_STRING_BYTES);
    struct value result = ABSENT;
    if (text.length > MAX_STRING_BYTES)
        fail(in, "a string is longer than %d bytes, which is the limit", MAX_STRING_BYTES);
    else if (spend_steps(in, count + (int64_t)text.length / 8))
        result = value_string(arena_copy(&in->pool.arena, text.bytes, text.length));
    text_release(&text);
    return result;
}

static struct value lists_equal(struct interpreter *in, struct value a, struct value b)
{
    struct value same = value_bool(a.count == b.count);
    for (int i = 0; same.integer && i < a.count; i++)
        same = value_equal(in, list_item(a, i), list_item(b, i));
    return same;
}

struct value value_equal(struct interpreter *in, struct value a, struct value b)
{
    if (!spend_steps(in, 1))
        return ABSENT;
    if (value_is_size(a) || value_is_size(b))
        return (value_is_size(a) || value_is_number(a)) && (value_is_size(b) || value_is_number(b))
                   ? apply_to_sizes(in, OPERATOR_EQUAL, a, b)
                   : value_bool(false);
    if (a.kind != b.kind)
        return value_bool(value_is_number(a) && value_is_number(b) && value_number(a) == value_number(b));
    switch (a.kind) {
    case VALUE_BOOL:
    case VALUE_INTEGER: return value_bool(a.integer == b.integer);
    case VALUE_REAL: return value_bool(a.real == b.real);
    case VALUE_STRING: return value_bool(!strcmp(a.string, b.string));
    case VALUE_LIST: return lists_equal(in, a, b);
    case VALUE_TENSOR: return value_bool(a.node == b.node);
    case VALUE_BLOCK: return value_bool(a.block == b.block);
    default: return value_bool(true);
    }
}

const char *value_describe(struct interpreter *in, struct value value)
{
    static const char *const articles[] = {
        "",          "",          "",           "the integer ", "the float ", "the string ",
        "the list ", "a tensor ", "the block ", "the integer ", "the float "};
    struct text text = {0};
    text_format(&text, "%s", articles[value.kind]);
    print_value(&text, value, true, DESCRIPTION_BYTES);
    const char *description = arena_copy(&in->pool.arena, text.bytes, text.length);
    text_release(&text);
    return description;
}
