/* Each function of the epilogue is one walk over the same expressions, so all meet the same loads in the same
 * order. A walk that loads leaves out the arithmetic, and puts each load into a field of a struct. The walk
 * that computes takes the fields in their place. */
#include "compiler/codegen/loops/epilogue.h"

#include "compiler/codegen/loops/epilogue_shape.h"
#include "compiler/codegen/loops/members.h"
#include "compiler/codegen/loops/narrowing.h"

#include <stdlib.h>

enum walk_kind { LOAD_COLUMN, PREFETCH_ROW, LOAD_ROW, FINISH_ROW };

/* A tensor-core kernel has about so many registers to spare, for a vector of 8. */
enum { MOST_ROW_REGISTERS = 40, MOST_COLUMN_REGISTERS = 56 };

struct writing {
    struct epilogue_shape shape;
    const struct kernel_context *context;
    struct generated_epilogue *epilogue;
    struct operands operands;
    int width;
    const char *refusal;
    struct text fields[2]; /* of the column's struct, and of a row's */
    struct text functions;
};

struct walk {
    struct emitter emitter; /* first, for fetch_in_epilogue */
    struct writing *writing;
    enum walk_kind kind;
    const struct index *row, *vector;
    int n_fields;
};

static void refuse(struct writing *writing, const char *reason)
{
    writing->refusal = writing->refusal ? writing->refusal : reason;
}

/* The point of the group's space with this number, counted in the order of memory. */
static struct position point_at(struct writer *writer, const struct group *group, const struct index *number)
{
    struct position point = {0};
    int64_t below = 1;
    for (int i = group->space.rank - 1; i >= 0; below *= group->space.dims[group->order[i--]])
        point.at[group->order[i]] =
            index_remainder(writer, index_divide(writer, number, below), group->space.dims[group->order[i]]);
    return point;
}

/* Memory is loaded as words. NVRTC would unpack narrower elements at once, and so wait for the load. */
static struct value unpacked(struct writer *writer, enum dtype dtype, const char *words, struct value needs)
{
    const char *array = fresh_name(writer, 'm');
    int bytes = writer->vector_width * (int)dtype_size(dtype);
    needs.per_element = false;
    statement(writer, needs, "ALIGNED %s %s[%d];", storage_type(dtype), array, writer->vector_width);
    for (int at = 0; at < bytes; at += 16)
        statement(writer, needs, "MOVE(%d, %s + %d, %s + %d);", MIN(bytes, 16), array,
                  at / (int)dtype_size(dtype), words, at / 4);
    return (struct value){FORMAT(writer, "%s[l]", array), needs.scope, true};
}

/* The result's row where the epilogue's begins: the corner of its window. */
static const struct index *first_row(struct walk *walk)
{
    struct writer *writer = &walk->emitter.writer;
    const int *window = walk->writing->epilogue->window;
    const int64_t *dims = walk->writing->shape.result->type.dims;
    if (window[0] * window[1] == 1)
        return walk->row;
    int64_t height = dims[2] / window[0], width = dims[3] / window[1];
    const struct index *line = index_divide(writer, walk->row, width);
    const struct index *row = index_affine(writer, index_remainder(writer, walk->row, width), window[1], 0);
    row = index_add(writer, row, index_remainder(writer, line, height), window[0] * dims[3]);
    return index_add(writer, row, index_divide(writer, line, height), dims[2] * dims[3]);
}

static bool is_below(const struct index *index, int64_t limit)
{
    return index->low >= 0 && index->high < limit;
}

/* Which of the vectors in `results` lies this far from the first, or NULL for none. */
static const struct index *find_vector(struct walk *walk, const struct index *offset)
{
    struct writer *writer = &walk->emitter.writer;
    const struct writing *writing = walk->writing;
    const int *window = writing->epilogue->window;
    bool pools = window[0] * window[1] > 1;
    int64_t step = pools ? writing->shape.row_stride : writing->width;
    if (offset->low < 0 || !is_below(index_remainder(writer, offset, step), 1))
        return NULL;
    const struct index *steps = index_divide(writer, offset, step);
    if (!pools)
        return !steps->n_terms && steps->constant < writing->epilogue->fan_in ? steps : NULL;
    int64_t line = writing->shape.result->type.dims[3];
    const struct index *down = index_divide(writer, steps, line),
                       *across = index_remainder(writer, steps, line);
    return is_below(down, window[0]) && is_below(across, window[1])
               ? index_add(writer, across, down, window[1])
               : NULL;
}

static struct value own_result(struct walk *walk, const struct place *place)
{
    struct writer *writer = &walk->emitter.writer;
    struct writing *writing = walk->writing;
    enum dtype dtype = writing->shape.result->type.dtype;
    const struct index *offset =
        index_add(writer, place->address, first_row(walk), -writing->shape.row_stride);
    offset = index_add(writer, offset, walk->vector, -(int64_t)writing->epilogue->fan_in * writing->width);
    const struct index *which = place->run > 1 ? find_vector(walk, offset) : NULL;
    if (!which)
        refuse(writing, "reads the result in another order than it is computed in");
    if (!which || walk->kind != FINISH_ROW)
        return (struct value){"0"};
    which = index_affine(writer, which, writing->width * (int64_t)dtype_size(dtype) / 4, 0);
    return unpacked(writer, dtype, FORMAT(writer, "results + %s", index_value(writer, which).text),
                    here(writer, false));
}

static void declare_field(struct writing *writing, enum dtype dtype, const struct place *place, int number,
                          bool of_row)
{
    int count = place->run > 1 || place->address->per_element ? writing->width : 1;
    int words = (int)divide_up(count * (int64_t)dtype_size(dtype), 4);
    if (place->run > 1)
        text_format(&writing->fields[of_row], "    ALIGNED unsigned m%d[%d];\n", number, words);
    else
        text_format(&writing->fields[of_row], "    %s m%d[%d];\n", storage_type(dtype), number, count);
    if (writing->width != EPILOGUE_WIDEST)
        return;
    *(of_row ? &writing->epilogue->row_registers : &writing->epilogue->column_registers) += words;
    if (of_row && count > 1) /* and an instruction to widen it */
        writing->epilogue->loaded_bytes += (double)dtype_size(dtype), writing->epilogue->instructions++;
}

static void load_field(struct writer *writer, enum dtype dtype, const struct place *place, const char *field,
                       struct value condition, struct value needs)
{
    if (place->run == 1) {
        const char *address = index_value(writer, place->address).text;
        statement(writer, needs, "%s[%s] = %s%s%s[%s]%s;", field, needs.per_element ? "l" : "0",
                  condition.text ? condition.text : "", condition.text ? " ? " : "", place->pointer, address,
                  condition.text ? " : 0" : "");
        return;
    }
    if (condition.text)
        statement(writer, (struct value){.scope = needs.scope},
                  "FOR_UNROLLED (i, (int)sizeof %s / 4) %s[i] = 0;", field, field);
    move_runs(writer, place, dtype, FORMAT(writer, "(%s *)%s", storage_type(dtype), field), needs, condition,
              false);
}

static struct value fetch_in_epilogue(struct emitter *emitter, const struct node *node,
                                      const struct place *place, struct value condition)
{
    struct walk *walk = (struct walk *)emitter;
    struct writer *writer = &emitter->writer;
    if (node == walk->writing->shape.result)
        return own_result(walk, place);
    struct value address = index_value(writer, place->address), needs = both(address, condition);
    bool of_row = needs.scope && needs.scope != writer->outermost;
    if (place->run == 1 && needs.per_element && (of_row || !address.per_element))
        refuse(walk->writing, "reads a tensor whose channels are not adjacent and aligned");
    if (of_row && needs.scope->outer != writer->outermost)
        refuse(walk->writing, "reads another tensor inside a window");
    int number = walk->n_fields++;
    const char *field = FORMAT(writer, "%s->m%d", of_row ? "loaded" : "column", number);
    if (walk->kind == FINISH_ROW) {
        declare_field(walk->writing, node->type.dtype, place, number, of_row);
        if (place->run > 1)
            return unpacked(writer, node->type.dtype, field, needs);
        needs.text = FORMAT(writer, "%s[%s]", field, needs.per_element ? "l" : "0");
    } else if (walk->kind == (of_row ? LOAD_ROW : LOAD_COLUMN)) {
        load_field(writer, node->type.dtype, place, field, condition, needs);
    } else if (walk->kind == PREFETCH_ROW && of_row && place->run > 1 && !condition.text) {
        statement(writer, needs, "prefetch_to_l2(%s + %s);", place->pointer, address.text);
    }
    return needs;
}

/* Stores must be as wide as the vector: a thread's rows are far apart. */
static void store_in_epilogue(struct walk *walk, const struct member *member, const struct position *point)
{
    struct emitter *emitter = &walk->emitter;
    struct writing *writing = walk->writing;
    struct value value = member_value(emitter, member, point);
    if (walk->kind != FINISH_ROW)
        return;
    store_member(emitter, member, point, value, (struct value){0});
    const struct index *address = emitter->traffic.items[emitter->traffic.count - 1].address;
    if (index_add(&emitter->writer, address, index_element(&emitter->writer), -1)->per_element)
        refuse(writing, "writes a tensor whose channels are not innermost");
    if (writing->width == EPILOGUE_WIDEST)
        writing->epilogue->stored_bytes += (double)dtype_size(member->node->type.dtype);
}

static void walk_members(struct walk *walk, const struct position *point)
{
    struct emitter *emitter = &walk->emitter;
    const struct group *group = emitter->group;
    int sum = 2 * walk->writing->epilogue->has_moments;
    for (const struct member *member = group->members.items;
         member < group->members.items + group->members.count; member++) {
        const struct node *distance;
        if (!member->kept_only && emitter->context->fusion->stored[member->node->id])
            store_in_epilogue(walk, member, point);
        if (!is_parallel_reduction(member->node))
            continue;
        if (moment_power(&walk->writing->shape, member->node, &distance)) {
            member_value(emitter, &(struct member){distance->inputs[0]}, point); /* for its place and guard */
            continue;
        }
        struct value summand = member_value(emitter, member, point);
        if (walk->kind == FINISH_ROW)
            statement(&emitter->writer, here(&emitter->writer, true), "sums[%d][l] += %s;", sum++,
                      summand.text);
    }
}

static void open_emitter(struct writing *writing, struct emitter *emitter, int width)
{
    emitter_open(emitter, writing->shape.group, writing->context, &writing->operands, width);
    emitter->operand_prefix = "operands->";
}

static void write_function(struct writing *writing, enum walk_kind kind, const char *header)
{
    const struct epilogue_shape *shape = &writing->shape;
    struct walk walk = {.writing = writing, .kind = kind};
    struct writer *writer = &walk.emitter.writer;
    open_emitter(writing, &walk.emitter, writing->width);
    walk.emitter.fetch = fetch_in_epilogue;
    writer->only_loads = kind != FINISH_ROW;
    walk.vector = index_variable(writer, (struct value){"vector"}, shape->columns / writing->width);
    open_block(writer, "if (row >= 0)");
    walk.row = index_variable(writer, (struct value){"row", writer->scope}, shape->rows);
    const struct index *column = index_add(writer, index_element(writer), walk.vector, writing->width);
    struct position point =
        point_at(writer, shape->group, index_add(writer, column, walk.row, shape->columns));
    if (kind == FINISH_ROW || writing->fields[kind != LOAD_COLUMN].length)
        walk_members(&walk, &point);
    if (kind == FINISH_ROW)
        report_watches(&walk.emitter);
    size_t column_bytes = writer->outermost->text.length;
    close_block(writer);
    text_format(&writing->functions, "\nDEVICE void %s\n{\n%.*s}\n", header,
                (int)(kind == LOAD_COLUMN ? column_bytes : writer->outermost->text.length),
                text_string(&writer->outermost->text));
    emitter_release(&walk.emitter);
}

/* The kernel's moments are around zero, and in FP64, where moving them to the origin loses nothing. */
static struct value total_of(struct writing *writing, struct emitter *emitter, const struct node *reduction,
                             const struct position *point, int *next_sum)
{
    const struct node *distance;
    struct writer *writer = &emitter->writer;
    int power = moment_power(&writing->shape, reduction, &distance);
    if (!power)
        return define(writer, "float", here(writer, false), "(float)totals[%d]", (*next_sum)++);
    const char *origin = member_value(emitter, &(struct member){distance->inputs[1], true}, point).text;
    long long count = writing->epilogue->segment_rows * writing->epilogue->group_columns;
    return power == 1
               ? define(writer, "float", here(writer, false), "(float)(totals[0] - %lld.0 * %s)", count,
                        origin)
               : define(writer, "float", here(writer, false),
                        "(float)(totals[1] - %s * (2 * totals[0] - %lld.0 * %s))", origin, count, origin);
}

/* What follows from the sums of one segment of rows and one group of columns. */
static void write_conclusion(struct writing *writing)
{
    const struct epilogue_shape *shape = &writing->shape;
    const struct group *group = shape->group;
    struct generated_epilogue *epilogue = writing->epilogue;
    struct emitter emitter;
    struct writer *writer = &emitter.writer;
    open_emitter(writing, &emitter, 1);
    const struct index *first = index_affine(
        writer, index_variable(writer, (struct value){"group"}, shape->columns / epilogue->group_columns),
        epilogue->group_columns, 0);
    first = index_add(writer, first,
                      index_variable(writer, (struct value){"segment"}, shape->rows / epilogue->segment_rows),
                      epilogue->segment_rows * shape->columns);
    struct position point = point_at(writer, group, first);
    struct value *values = arena_allocate(&writer->arena, group->members.count, sizeof *values);
    int next_sum = 2 * epilogue->has_moments;
    for (size_t i = 0; i < group->members.count; i++) {
        const struct member *member = &group->members.items[i];
        if (is_parallel_reduction(member->node)) {
            values[i] = total_of(writing, &emitter, member->node, &point, &next_sum);
            set_reduction_value(&emitter, member->node, values[i]);
        } else if (member->kept_only) {
            values[i] = member_value(&emitter, member, &point);
        }
    }
    for (size_t i = 0; i < group->members.count; i++)
        if (values[i].text)
            store_member(&emitter, &group->members.items[i], &point, values[i], (struct value){0});
    report_watches(&emitter);
    for (size_t i = 0; i < emitter.traffic.count; i++)
        epilogue->keeps_result |= emitter.traffic.items[i].node == shape->result;
    text_format(&writing->functions,
                "\nDEVICE void epilogue_conclude(const epilogue_operands *operands, int segment, int group,\n"
                "                              const double *totals)\n{\n%s}\n",
                text_string(&writer->outermost->text));
    emitter_release(&emitter);
}

static void declare_operands(const struct operands *operands, struct text *text)
{
    struct text parameters = {0}, values = {0};
    text_format(text, "\ntypedef struct {\n");
    for (size_t i = 0; i < operands->list.count; i++) {
        const struct kernel_operand *operand = &operands->list.items[i];
        const char *access = operand->written ? "" : "const ";
        const char *type =
            operand->role == OPERAND_TENSOR ? storage_type(operand->node->type.dtype) : "unsigned";
        text_format(text, "    %s%s *p%zu;\n", access, type, i);
        text_format(&parameters, ", %s%s *p%zu", access, type, i);
        text_format(&values, "%s p%zu", i ? "," : "", i);
    }
    text_format(text, "} epilogue_operands;\n#define EPILOGUE_PARAMETERS%s\n#define EPILOGUE_VALUES%s\n",
                text_string(&parameters), text_string(&values));
    text_release(&parameters);
    text_release(&values);
}

static const char *assemble(const struct writing *writing)
{
    const struct generated_epilogue *epilogue = writing->epilogue;
    struct text text = {0};
    text_format(&text,
                "#define EPILOGUE_KEEPS_RESULT %d\n#define EPILOGUE_FAN_IN %d\n#define EPILOGUE_SUMS %d\n"
                "#define EPILOGUE_HAS_MOMENTS %d\n#define EPILOGUE_WINDOW_HEIGHT %d\n"
                "#define EPILOGUE_WINDOW_WIDTH %d\n",
                epilogue->keeps_result, epilogue->fan_in, epilogue->sums, epilogue->has_moments,
                epilogue->window[0], epilogue->window[1]);
    declare_operands(&writing->operands, &text);
    for (int of_row = 0; of_row < 2; of_row++)
        text_format(&text, "\ntypedef struct {\n%s} epilogue_%s;\n",
                    writing->fields[of_row].length ? text_string(&writing->fields[of_row])
                                                   : "    int unused;\n",
                    of_row ? "row" : "column");
    text_format(&text, "\nDEVICE void prefetch_to_l2(const void *address);\n%s",
                text_string(&writing->functions));
    const char *source = arena_format(writing->context->arena, "%s", text_string(&text));
    text_release(&text);
    return source;
}

/* The walk that computes comes first, and declares the fields. */
static const char *write_source(struct writing *writing)
{
    write_function(writing, FINISH_ROW,
                   "epilogue_finish_row(const epilogue_column *column, const epilogue_row *loaded,\n"
                   "                                const epilogue_operands *operands, int row, int vector,\n"
                   "                                const unsigned *results, float (*sums)[8])");
    write_function(writing, LOAD_COLUMN,
                   "epilogue_load_column(epilogue_column *column, const epilogue_operands *operands, "
                   "int vector)");
    write_function(writing, PREFETCH_ROW,
                   "epilogue_prefetch_row(const epilogue_operands *operands, int row, int vector)");
    write_function(writing, LOAD_ROW,
                   "epilogue_load_row(epilogue_row *loaded, const epilogue_operands *operands, int row, "
                   "int vector)");
    if (writing->epilogue->sums && !writing->refusal)
        write_conclusion(writing);
    const char *source = writing->refusal ? NULL : assemble(writing);
    text_release(&writing->fields[0]);
    text_release(&writing->fields[1]);
    text_release(&writing->functions);
    return source;
}

const char *generate_epilogue(const struct group *group, const struct kernel *kernel,
                              const struct node *contraction, const struct kernel_context *context,
                              struct generated_epilogue *epilogue)
{
    struct writing writing = {{context->fusion, group, contraction}, context, epilogue};
    writing.refusal = shape_epilogue(&writing.shape, epilogue);
    if (writing.shape.columns % EPILOGUE_WIDEST)
        refuse(&writing, "has channels that are no multiple of 8");
    for (size_t i = 0; i < kernel->n_operands; i++) {
        LIST_PUSH(writing.operands.list, kernel->operands[i]);
        if (kernel->operands[i].role == OPERAND_STATUS)
            refuse(&writing, "checks its values");
    }
    int narrowest = epilogue->sums || epilogue_reads(epilogue) > 1 ? EPILOGUE_WIDEST : 2;
    for (writing.width = EPILOGUE_WIDEST; writing.width >= narrowest && !writing.refusal; writing.width /= 2)
        epilogue->sources[writing.width] = write_source(&writing);
    if (epilogue->row_registers > MOST_ROW_REGISTERS || epilogue->column_registers > MOST_COLUMN_REGISTERS ||
        writing.operands.list.count > kernel->n_operands)
        refuse(&writing, "has too many operands");
    if (!writing.refusal && !epilogue->keeps_result)
        epilogue->narrowing = find_narrowing(&writing.shape, kernel);
    free(writing.operands.list.items);
    return writing.refusal;
}
