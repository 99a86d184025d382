#include "compiler/codegen/loops/writer.h"

void writer_open(struct writer *writer, int vector_width)
{
    *writer = (struct writer){.vector_width = vector_width};
    writer->outermost = writer->scope = arena_allocate(&writer->arena, 1, sizeof(struct scope));
    writer->scope->depth = 1;
}

void writer_release(struct writer *writer)
{
    text_release(&writer->outermost->text);
    map_release(&writer->interned);
    arena_release(&writer->arena);
}

const char *fresh_name(struct writer *writer, char letter)
{
    return FORMAT(writer, "%c%d", letter, writer->n_names++);
}

struct value both(struct value a, struct value b)
{
    if (!a.scope || (b.scope && b.scope->depth > a.scope->depth))
        a.scope = b.scope;
    a.per_element |= b.per_element;
    return a;
}

struct value here(const struct writer *writer, bool per_element)
{
    return (struct value){NULL, writer->scope, per_element};
}

static struct text *start_line(struct writer *writer, struct scope *scope)
{
    scope = scope ? scope : writer->outermost;
    text_format(&scope->text, "%*s", 4 * scope->depth, "");
    return &scope->text;
}

void statement(struct writer *writer, struct value needs, const char *format, ...)
{
    struct text *line = start_line(writer, needs.scope);
    if (needs.per_element)
        text_format(line, "EACH(%d) ", writer->vector_width);
    va_list arguments;
    va_start(arguments, format);
    text_vformat(line, format, arguments);
    va_end(arguments);
    text_format(line, "\n");
}

static struct value declare(struct writer *writer, const char *type, struct value needs,
                            const char *expression)
{
    const char *name = fresh_name(writer, 'v');
    struct text *line = start_line(writer, needs.scope);
    needs.text = needs.per_element ? FORMAT(writer, "%s[l]", name) : name;
    if (needs.per_element)
        text_format(line, "%s %s[%d]; EACH(%d) ", type, name, writer->vector_width, writer->vector_width);
    else
        text_format(line, "%s ", type);
    text_format(line, "%s = %s;\n", needs.text, expression);
    return needs;
}

struct value define(struct writer *writer, const char *type, struct value needs, const char *format, ...)
{
    struct text expression = {0};
    va_list arguments;
    va_start(arguments, format);
    text_vformat(&expression, format, arguments);
    va_end(arguments);
    struct value value = declare(writer, type, needs, text_string(&expression));
    text_release(&expression);
    return value;
}

struct value define_variable(struct writer *writer, const char *type, bool per_element, const char *start)
{
    return declare(writer, type, here(writer, per_element), start);
}

void define_shared(struct writer *writer, const char *type, const char *name, int length,
                   size_t element_bytes)
{
    if (!writer->has_pool) {
        statement(writer, here(writer, false), "SHARED ALIGNED %s %s[%d];", type, name, length);
        return;
    }
    statement(writer, here(writer, false), "%s *%s = (%s *)(pool + %d);", type, name, type,
              writer->pool_bytes);
    writer->pool_bytes += (int)round_up(length * (int64_t)element_bytes, 16);
}

void open_block(struct writer *writer, const char *header)
{
    struct scope *scope = arena_allocate(&writer->arena, 1, sizeof *scope);
    *scope = (struct scope){.outer = writer->scope, .depth = writer->scope->depth + 1};
    text_format(&scope->text, "%*s%s {\n", 4 * writer->scope->depth, "", header);
    writer->scope = scope;
}

void close_block(struct writer *writer)
{
    struct scope *scope = writer->scope;
    writer->scope = scope->outer;
    text_format(&scope->outer->text, "%s%*s}\n", text_string(&scope->text), 4 * scope->outer->depth, "");
    text_release(&scope->text);
    scope->closed = true;
}

void close_blocks_in(struct writer *writer, const struct scope *outer)
{
    while (writer->scope != outer)
        close_block(writer);
}
