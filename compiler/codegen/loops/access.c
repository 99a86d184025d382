/* Loads and stores: one wide access where a vector's elements are adjacent in memory, else one for each. */
#include "compiler/codegen/loops/emitter.h"
#include "ir/quantize.h"

const char *storage_type(enum dtype dtype)
{
    return dtype_table[dtype].kernel_type;
}

const char *operand_name(struct emitter *emitter, struct kernel_operand operand)
{
    size_t at = 0;
    while (at < emitter->operands->list.count && (emitter->operands->list.items[at].role != operand.role ||
                                                  emitter->operands->list.items[at].node != operand.node))
        at++;
    if (at == emitter->operands->list.count)
        LIST_PUSH(emitter->operands->list, operand);
    emitter->operands->list.items[at].written |= operand.written;
    return FORMAT(&emitter->writer, "%sp%zu", emitter->operand_prefix ? emitter->operand_prefix : "", at);
}

static struct place locate(struct emitter *emitter, const struct node *node, const struct position *position,
                           bool written)
{
    struct writer *writer = &emitter->writer;
    const struct placement *home = &emitter->context->fusion->homes[node->id];
    /* A pointwise kernel that looks up rows touches no more of a table than its own size. */
    int64_t elements = type_count(&node->type), walked = type_count(&emitter->group->space);
    uint64_t touched =
        node_bytes(node, writer->scope != writer->outermost ? elements : MIN(elements, walked));
    struct place place = {
        operand_name(emitter, (struct kernel_operand){OPERAND_TENSOR, node, written, touched}),
        index_constant(writer, 0), 1, true};
    for (int axis = 0; axis < node->type.rank; axis++) {
        const struct index *index = position->at[axis];
        if (node->type.dims[axis] == 1)
            continue;
        place.address = index_add(writer, place.address, index, home->strides[axis]);
        place.inside &= index->low >= 0 && index->high < node->type.dims[axis];
    }
    LIST_PUSH(emitter->traffic, (struct traffic){node, place.address, emitter->repeats});
    const struct index *first = index_add(writer, place.address, index_element(writer), -1);
    bool elements_differ = emitter->guard && emitter->guard->holds.per_element && !place.inside;
    if (place.address->per_element && !first->per_element && !elements_differ) {
        int64_t widest = MIN(writer->vector_width, 16 / (int64_t)dtype_size(node->type.dtype));
        place.run = (int)index_alignment(index_affine(writer, first, 1, home->offset), widest);
        place.address = place.run > 1 ? first : place.address;
    }
    return place;
}

static const char *conditional(struct writer *writer, struct value condition)
{
    return condition.text ? FORMAT(writer, "if (%s) ", condition.text) : "";
}

static const char *converted(struct writer *writer, const char *direction, enum dtype dtype, const char *text)
{
    return dtype_is_half(dtype) || dtype_is_fp8(dtype)
               ? FORMAT(writer, "%s_%s(%s)", direction, dtype_name(dtype), text)
               : text;
}

void move_runs(struct writer *writer, const struct place *place, enum dtype dtype, const char *array,
               struct value needs, struct value condition, bool storing)
{
    for (int element = 0; element < writer->vector_width; element += place->run) {
        struct value address = index_value(writer, index_affine(writer, place->address, 1, element));
        const char *memory = FORMAT(writer, "%s + %s", place->pointer, address.text);
        const char *registers = element ? FORMAT(writer, "%s + %d", array, element) : array;
        statement(writer, (struct value){.scope = needs.scope}, "%sMOVE(%d, %s, %s);",
                  conditional(writer, condition), place->run * (int)dtype_size(dtype),
                  storing ? memory : registers, storing ? registers : memory);
    }
}

static struct value fetch(struct emitter *emitter, const struct node *node, const struct place *place,
                          struct value condition)
{
    struct writer *writer = &emitter->writer;
    enum dtype dtype = node->type.dtype;
    struct value address = index_value(writer, place->address), element = both(address, condition);
    element.text = FORMAT(writer, "%s[%s]", place->pointer, address.text);
    if (place->run > 1) {
        const char *array = fresh_name(writer, 'm');
        statement(writer, element, "ALIGNED %s %s[%d]%s;", storage_type(dtype), array, writer->vector_width,
                  condition.text ? " = {0}" : "");
        move_runs(writer, place, dtype, array, element, condition, false);
        element.text = FORMAT(writer, "%s[l]", array);
        element.per_element = true;
    } else if (condition.text) {
        element.text = FORMAT(writer, "%s ? %s : 0", condition.text, element.text);
    }
    return element;
}

/* A vector of 16-bit values is held as words where NVRTC would spend instructions on splitting it: if it may
 * be skipped, or is BF16. */
static struct value load_pairs(struct writer *writer, const struct place *place, enum dtype dtype,
                               struct value condition)
{
    struct value needs = both(index_value(writer, place->address), condition);
    const char *array = fresh_name(writer, 'm');
    statement(writer, needs, "ALIGNED unsigned %s[%d]%s;", array, writer->vector_width / 2,
              condition.text ? " = {0}" : "");
    move_runs(writer, place, dtype, array, needs, condition, false);
    needs.per_element = true;
    return define(writer, "float", needs, "from_%s_pair(%s[l / 2], l %% 2)", dtype_name(dtype), array);
}

/* One predicated load, at a constant distance from a pointer that neighbouring loads share. */
static struct value load_predicated(struct writer *writer, const struct place *place, enum dtype dtype,
                                    struct value condition)
{
    enum { FARTHEST = 1 << 20 };
    int offset = (int)(place->address->constant % FARTHEST), size = (int)dtype_size(dtype);
    struct value base = index_value(writer, index_affine(writer, place->address, 1, -offset));
    struct value needs = both(base, condition);
    const char *words = fresh_name(writer, 'm'), *element = place->run > 1 ? "l" : "0";
    statement(writer, needs, "ALIGNED unsigned %s[%d] = {0}; LOAD_IF(%d, %s, %s + %s, %d, %s);", words,
              MAX(place->run * size / 4, 1), place->run * size, words, place->pointer, base.text,
              offset * size, condition.text);
    needs.per_element = place->run > 1;
    return dtype == DTYPE_F32 ? define(writer, "float", needs, "float_from_bits(%s[%s])", words, element)
                              : define(writer, "float", needs, "from_%s_pair(%s[%s / 2], %s %% 2)",
                                       dtype_name(dtype), words, element, element);
}

/* Of 4-bit elements: a whole vector's bytes at once, or else each element's own. */
static struct value load_packed(struct emitter *emitter, const struct node *node, struct place place,
                                struct value condition)
{
    struct writer *writer = &emitter->writer;
    const char *name = dtype_name(node->type.dtype);
    if (!emitter->fetch && place.run > 1 && place.run == writer->vector_width) {
        struct value address = index_value(writer, index_divide(writer, place.address, 2));
        struct value needs = both(address, condition);
        const char *array = fresh_name(writer, 'm');
        statement(writer, needs, "ALIGNED unsigned char %s[%d] = {0}; %sMOVE(%d, %s, %s + %s);", array,
                  place.run / 2, conditional(writer, condition), place.run / 2, array, place.pointer,
                  address.text);
        needs.per_element = true;
        return define(writer, "int", needs, "from_%s_pair(%s[l / 2], l %% 2)", name, array);
    }
    const struct index *number = index_add(writer, place.address, index_element(writer), place.run > 1);
    place.address = index_divide(writer, number, 2);
    place.run = 1;
    struct value pair = (emitter->fetch ? emitter->fetch : fetch)(emitter, node, &place, condition);
    if (writer->only_loads)
        return (struct value){"1"};
    struct value second = index_value(writer, index_remainder(writer, number, 2));
    return define(writer, "int", both(pair, second), "from_%s_pair(%s, %s)", name, pair.text, second.text);
}

struct value load(struct emitter *emitter, const struct node *node, const struct position *position)
{
    struct writer *writer = &emitter->writer;
    enum dtype dtype = node->type.dtype;
    struct place place = locate(emitter, node, position, false);
    struct value condition = emitter->guard && !place.inside ? emitter->guard->holds : (struct value){0};
    if (node_is_packed(node))
        return load_packed(emitter, node, place, condition);
    bool is_whole = !emitter->fetch && place.run == writer->vector_width;
    bool predicates =
        emitter->predicates_loads && condition.text && (dtype == DTYPE_F32 || dtype_is_half(dtype));
    if (is_whole &&
        (predicates || (place.run > 1 && (dtype == DTYPE_BF16 || (dtype == DTYPE_F16 && condition.text))))) {
        struct value value = (predicates ? load_predicated : load_pairs)(writer, &place, dtype, condition);
        watch_load(emitter, node, position, value);
        return value;
    }
    struct value element = (emitter->fetch ? emitter->fetch : fetch)(emitter, node, &place, condition);
    if (writer->only_loads)
        return (struct value){"1"};
    if (dtype == DTYPE_BOOL) /* any byte but zero is true */
        element.text = FORMAT(writer, "(%s) != 0", element.text);
    struct value value =
        define(writer, compute_type(dtype), element, "%s", converted(writer, "from", dtype, element.text));
    watch_load(emitter, node, position, value);
    return value;
}

void store(struct emitter *emitter, const struct node *node, const struct position *position,
           struct value value, struct value condition)
{
    struct writer *writer = &emitter->writer;
    enum dtype dtype = node->type.dtype;
    struct place place = locate(emitter, node, position, true);
    struct value address = index_value(writer, place.address);
    const char *element = converted(writer, "to", dtype, value.text);
    watch_store(emitter, node, position, value, condition);
    if (place.run == 1) {
        statement(writer, here(writer, address.per_element), "%s%s[%s] = %s;", conditional(writer, condition),
                  place.pointer, address.text, element);
        return;
    }
    const char *array = fresh_name(writer, 'm');
    int width = writer->vector_width;
    if (dtype == DTYPE_E4M3 && width % 4 == 0) { /* one by one, each code would be masked and shifted */
        const char *wide = fresh_name(writer, 'v');
        statement(writer, here(writer, false), "float %s[%d]; EACH(%d) %s[l] = %s;", wide, width, width, wide,
                  value.text);
        statement(writer, here(writer, false),
                  "ALIGNED unsigned %s[%d]; EACH(%d) %s[l] = to_e4m3_quad(%s + 4 * l, 0);", array, width / 4,
                  width / 4, array, wide);
        array = FORMAT(writer, "(unsigned char *)%s", array);
    } else {
        statement(writer, here(writer, false), "ALIGNED %s %s[%d]; EACH(%d) %s[l] = %s;", storage_type(dtype),
                  array, width, width, array, element);
    }
    move_runs(writer, &place, dtype, array, here(writer, false), condition, true);
}
