/* Einsum, as batched matrix products of its operands from left to right. */
#include "frontend/einsum.h"

#include "frontend/compose.h"
#include "ir/extents/shapes.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* A label is a letter. The axes under an ellipsis have the labels from 1, counted from the last of them. */
enum { N_LABELS = 128 };

struct term {
    struct node *tensor;
    char labels[MAX_RANK + 1]; /* one for each axis, as a string */
};

struct equation {
    struct graph *graph;
    const struct extent *sizes[N_LABELS];
    int uses[N_LABELS]; /* in the operands not yet taken in, and in the result */
    int n_elided;
};

/* Reads up to the next comma or arrow. An ellipsis stands for `n_elided` axes. */
static bool parse_labels(const char **text, int n_elided, char *labels)
{
    int count = 0;
    bool elides = false;
    for (; **text && **text != ',' && **text != '-'; ++*text) {
        if (!strncmp(*text, "...", 3) && !elides && n_elided >= 0 && count + n_elided <= MAX_RANK) {
            for (int label = n_elided; label > 0; label--)
                labels[count++] = (char)label;
            elides = true;
            *text += 2;
        } else if (isascii(**text) && isalpha(**text) && count < MAX_RANK) {
            labels[count++] = **text;
        } else if (**text != ' ') {
            return false;
        }
    }
    labels[count] = 0;
    return true;
}

static bool parse_operand(struct equation *equation, const char **text, struct term *term)
{
    const char *start = *text;
    int rank = term->tensor->type.rank;
    if (!parse_labels(&start, 0, term->labels))
        return false;
    int n_elided = rank - (int)strlen(term->labels);
    if (!parse_labels(text, n_elided, term->labels) || (int)strlen(term->labels) != rank)
        return false;
    equation->n_elided = MAX(equation->n_elided, n_elided);
    for (int axis = 0; axis < rank; axis++) {
        int label = (unsigned char)term->labels[axis];
        const struct extent *size = extent_of(equation->graph, term->tensor, axis),
                            *one = extent_number(equation->graph, 1);
        if (!equation->uses[label]++ || equation->sizes[label] == one)
            equation->sizes[label] = size;
        if (size != one && !extent_always(equation->graph, size, IS_EQUAL, equation->sizes[label]))
            return false;
    }
    return true;
}

/* Without an arrow, the result has the elided axes and then the letters that appear once, in order. */
static bool parse_result(struct equation *equation, const char *text, char *labels)
{
    char implied[N_LABELS] = "->...";
    for (int label = 'A'; label < N_LABELS; label++)
        if (equation->uses[label] == 1)
            implied[strlen(implied)] = (char)label;
    text = *text ? text : implied;
    if (strncmp(text, "->", 2) != 0)
        return false;
    text += 2;
    if (!parse_labels(&text, equation->n_elided, labels) || *text)
        return false;
    for (const char *label = labels; *label; label++)
        if (!equation->uses[(int)*label]++ || strchr(label + 1, *label))
            return false;
    return true;
}

static void drop_axes(struct graph *graph, struct term *term, int64_t axes)
{
    term->tensor = compose_squeeze(graph, term->tensor, axes);
    int count = 0;
    for (int axis = 0; term->labels[axis]; axis++)
        if (!(axes >> axis & 1))
            term->labels[count++] = term->labels[axis];
    term->labels[count] = 0;
}

static void take_diagonal(struct graph *graph, struct term *term, int first, int second)
{
    struct node *on = build_binary(graph, OP_EQUAL, build_positions_in(graph, term->tensor, first),
                                   build_positions_in(graph, term->tensor, second));
    struct node *kept =
        build_where(graph, on, term->tensor, build_scalar(graph, term->tensor->type.dtype, 0));
    term->tensor = build_reduce(graph, OP_REDUCE_SUM, kept, 1 << second);
    drop_axes(graph, term, 1 << second);
}

/* Leaves each label once, and none on an axis of size 1, which is all that broadcasting needs. */
static void take_in(struct equation *equation, struct term *term)
{
    int64_t units = 0;
    for (int axis = 0; term->labels[axis]; axis++) {
        equation->uses[(int)term->labels[axis]]--;
        units |= (term->tensor->type.dims[axis] == 1) << axis;
    }
    drop_axes(equation->graph, term, units);
    for (int axis = 0; term->labels[axis]; axis++)
        for (const char *again;
             term->tensor && (again = strchr(term->labels + axis + 1, term->labels[axis]));)
            take_diagonal(equation->graph, term, axis, (int)(again - term->labels));
}

/* Sums over the labels that neither the other term nor anything later has. */
static void sum_private(const struct equation *equation, struct term *term, const char *other)
{
    int64_t axes = 0;
    for (int axis = 0; term->labels[axis]; axis++)
        axes |= (!equation->uses[(int)term->labels[axis]] && !strchr(other, term->labels[axis])) << axis;
    if (axes)
        term->tensor = build_reduce(equation->graph, OP_REDUCE_SUM, term->tensor, axes);
    drop_axes(equation->graph, term, axes);
}

/* The term's axes in the order of `wanted`, which may have more labels. */
static struct node *arranged(struct graph *graph, const struct term *term, const char *wanted)
{
    int64_t axes[MAX_RANK] = {0};
    for (int count = 0; *wanted; wanted++) {
        const char *found = strchr(term->labels, *wanted);
        if (found)
            axes[count++] = found - term->labels;
    }
    return build_transpose(graph, term->tensor, axes);
}

static struct sizes shape_of(const struct equation *equation, const char *labels)
{
    struct sizes shape = {0};
    for (; *labels; labels++)
        shape.at[shape.rank++] = equation->sizes[(int)*labels];
    return shape;
}

static struct node *as_matrices(const struct equation *equation, const struct term *term, const char *batch,
                                const char *rows, const char *columns)
{
    char order[3 * MAX_RANK + 1];
    snprintf(order, sizeof order, "%s%s%s", batch, rows, columns);
    struct sizes shape = shape_of(equation, batch), down = shape_of(equation, rows),
                 across = shape_of(equation, columns);
    if (shape.rank > MAX_RANK - 2)
        shape = (struct sizes){1, {sizes_product(equation->graph, &shape, -1)}};
    shape.at[shape.rank++] = sizes_product(equation->graph, &down, -1);
    shape.at[shape.rank++] = sizes_product(equation->graph, &across, -1);
    return build_sized_reshape(equation->graph, arranged(equation->graph, term, order), &shape);
}

static struct term contract(const struct equation *equation, struct term a, struct term b)
{
    sum_private(equation, &a, b.labels);
    sum_private(equation, &b, a.labels);
    char batch[MAX_RANK + 1] = "", rows[MAX_RANK + 1] = "", inner[MAX_RANK + 1] = "",
                          columns[MAX_RANK + 1] = "";
    for (const char *label = a.labels; *label; label++) {
        char *group = !strchr(b.labels, *label) ? rows : equation->uses[(int)*label] ? batch : inner;
        group[strlen(group)] = *label;
    }
    for (const char *label = b.labels; *label; label++)
        if (!strchr(a.labels, *label))
            columns[strlen(columns)] = *label;
    struct term product = {0};
    if (snprintf(product.labels, sizeof product.labels, "%s%s%s", batch, rows, columns) > MAX_RANK)
        return (struct term){graph_fail(equation->graph, "a product has more than %d axes", MAX_RANK)};
    struct node *left = as_matrices(equation, &a, batch, rows, inner);
    struct node *right = as_matrices(equation, &b, batch, inner, columns);
    struct node *matrices = *inner ? compose_matmul(equation->graph, left, right)
                                   : build_binary(equation->graph, OP_MUL, left, right);
    struct sizes shape = shape_of(equation, product.labels);
    product.tensor = build_sized_reshape(equation->graph, matrices, &shape);
    return product;
}

static struct node *evaluate_terms(struct graph *graph, const char *written, struct term *terms, int count)
{
    struct equation equation = {graph};
    const char *text = written;
    char result[MAX_RANK + 1];
    bool fits = count > 0;
    for (int i = 0; i < count && fits; i++)
        fits = (!i || *text++ == ',') && parse_operand(&equation, &text, &terms[i]);
    if (!fits || !parse_result(&equation, text, result))
        return graph_fail(graph, "the equation \"%s\" does not fit the inputs", written);
    for (int i = 0; i < count; i++) {
        take_in(&equation, &terms[i]);
        if (i)
            terms[0] = contract(&equation, terms[0], terms[i]);
    }
    sum_private(&equation, &terms[0], "");
    struct sizes shape = shape_of(&equation, result);
    return build_sized_reshape(graph, arranged(graph, &terms[0], result), &shape);
}

struct node *compose_einsum(struct graph *graph, const char *equation, struct node *const *operands,
                            int count)
{
    struct term *terms = allocate((size_t)count, sizeof *terms);
    for (int i = 0; i < count; i++)
        terms[i].tensor = operands[i];
    struct node *result = evaluate_terms(graph, equation, terms, count);
    free(terms);
    return result;
}
