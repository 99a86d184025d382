/* Arithmetic on extents. Whole ones are kept as sorted polynomials, so that most equal ones are one object,
 * however many sizes the bucket has. */
#include "ir/extents/table.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TERMS = 12, MOST_ATOMS = 6 };

struct term {
    double coefficient;
    int n_atoms;
    const struct extent *atoms[MOST_ATOMS]; /* by id */
};

struct polynomial {
    int n_terms;
    struct term terms[MOST_TERMS]; /* by compare_atoms */
};

static const struct extent *spelled(struct graph *graph, enum formula_op op, const struct extent *a,
                                    const struct extent *b)
{
    return intern_extent(graph, (struct extent){op, a, b});
}

static int compare_atoms(const struct term *a, const struct term *b)
{
    int order = b->n_atoms - a->n_atoms;
    for (int i = 0; !order && i < a->n_atoms; i++)
        order = a->atoms[i]->id - b->atoms[i]->id;
    return order;
}

static bool add_term(struct polynomial *sum, const struct term *term)
{
    int at = 0;
    while (at < sum->n_terms && compare_atoms(&sum->terms[at], term) < 0)
        at++;
    if (at < sum->n_terms && !compare_atoms(&sum->terms[at], term)) {
        sum->terms[at].coefficient += term->coefficient;
        return true;
    }
    if (sum->n_terms == MOST_TERMS)
        return false;
    memmove(sum->terms + at + 1, sum->terms + at, (size_t)(sum->n_terms++ - at) * sizeof *term);
    sum->terms[at] = *term;
    return true;
}

static bool add_product(struct polynomial *sum, struct term product, const struct term *other)
{
    if (product.n_atoms + other->n_atoms > MOST_ATOMS)
        return false;
    product.coefficient *= other->coefficient;
    for (int i = 0; i < other->n_atoms; i++) {
        int at = product.n_atoms++;
        for (; at && product.atoms[at - 1]->id > other->atoms[i]->id; at--)
            product.atoms[at] = product.atoms[at - 1];
        product.atoms[at] = other->atoms[i];
    }
    return add_term(sum, &product);
}

static struct polynomial polynomial_of(const struct extent *extent);

/* False unless it is a sum or a product of whole extents, and has room. */
static bool combine(enum formula_op op, const struct extent *a, const struct extent *b,
                    struct polynomial *result)
{
    if ((op != FORMULA_ADD && op != FORMULA_MULTIPLY) || !a->is_whole || !b->is_whole)
        return false;
    struct polynomial left = polynomial_of(a), right = polynomial_of(b);
    *result = op == FORMULA_ADD ? left : (struct polynomial){0};
    bool fits = true;
    for (int j = 0; fits && j < right.n_terms; j++) {
        fits = op != FORMULA_ADD || add_term(result, &right.terms[j]);
        for (int i = 0; fits && op == FORMULA_MULTIPLY && i < left.n_terms; i++)
            fits = add_product(result, left.terms[i], &right.terms[j]);
    }
    return fits;
}

static struct polynomial polynomial_of(const struct extent *extent)
{
    struct polynomial result;
    if (!extent_varies(extent))
        return (struct polynomial){1, {{extent->number}}};
    return !extent->is_atom && combine(extent->op, extent->a, extent->b, &result)
               ? result
               : (struct polynomial){1, {{1, 1, {extent}}}};
}

static const struct extent *spell_term(struct graph *graph, const struct term *term)
{
    const struct extent *product = term->atoms[0], *coefficient = extent_number(graph, term->coefficient);
    for (int i = 1; i < term->n_atoms; i++)
        product = spelled(graph, FORMULA_MULTIPLY, product, term->atoms[i]);
    return !term->n_atoms           ? coefficient
           : term->coefficient == 1 ? product
                                    : spelled(graph, FORMULA_MULTIPLY, product, coefficient);
}

static const struct extent *spell(struct graph *graph, const struct polynomial *polynomial)
{
    const struct extent *sum = NULL;
    for (const struct term *term = polynomial->terms; term < polynomial->terms + polynomial->n_terms; term++)
        if (term->coefficient != 0)
            sum = sum ? spelled(graph, FORMULA_ADD, sum, spell_term(graph, term)) : spell_term(graph, term);
    return sum ? sum : extent_number(graph, 0);
}

static bool divide_term(struct term *term, const struct term *divisor)
{
    int kept = 0, matched = 0;
    for (int i = 0; i < term->n_atoms; i++)
        if (matched < divisor->n_atoms && term->atoms[i] == divisor->atoms[matched])
            matched++;
        else
            term->atoms[kept++] = term->atoms[i];
    term->n_atoms = kept;
    term->coefficient /= divisor->coefficient;
    return matched == divisor->n_atoms && term->coefficient == floor(term->coefficient);
}

/* floor(a / b) of whole extents. What the divisor goes into exactly moves out of the rounding. */
static const struct extent *divide_whole(struct graph *graph, const struct extent *a, const struct extent *b)
{
    struct polynomial rest = polynomial_of(a), divisor = polynomial_of(b), quotient = {0};
    for (int i = 0; divisor.n_terms == 1 && i < rest.n_terms; i++) {
        struct term term = rest.terms[i];
        if (divide_term(&term, divisor.terms) && add_term(&quotient, &term))
            rest.terms[i].coefficient = 0;
    }
    struct term *last = &rest.terms[rest.n_terms - 1];
    if (!last->n_atoms && !extent_varies(b) &&
        add_term(&quotient, &(struct term){floor(last->coefficient / b->number)}))
        last->coefficient -= floor(last->coefficient / b->number) * b->number;
    const struct extent *left = spell(graph, &rest), *ratio = spelled(graph, FORMULA_DIVIDE, left, b);
    if (!extent_varies(left) && left->number == 0)
        return spell(graph, &quotient);
    return extent_apply(graph, FORMULA_ADD, spell(graph, &quotient),
                        spelled(graph, FORMULA_FLOOR, ratio, ratio));
}

static const struct extent *round_extent(struct graph *graph, enum formula_op op, const struct extent *x)
{
    if (x->is_whole)
        return x;
    if (x->op != FORMULA_DIVIDE || !x->a->is_whole || !x->b->is_whole || x->b->least <= 0)
        return spelled(graph, op, x, x);
    const struct extent *almost = extent_with(graph, FORMULA_ADD, x->b, -1);
    return divide_whole(graph, op == FORMULA_CEIL ? extent_apply(graph, FORMULA_ADD, x->a, almost) : x->a,
                        x->b);
}

const struct extent *extent_apply(struct graph *graph, enum formula_op op, const struct extent *a,
                                  const struct extent *b)
{
    b = op >= FORMULA_FLOOR ? a : b;
    if (!a || !b)
        return NULL;
    if (!extent_varies(a) && !extent_varies(b))
        return extent_number(graph, formula_apply(op, a->number, b->number));
    if (op == FORMULA_FLOOR || op == FORMULA_CEIL)
        return round_extent(graph, op, a);
    if (op == FORMULA_TO_F32 && a->is_whole && fmax(-a->least, a->most) <= 0x1p24)
        return a;
    if (op == FORMULA_MINIMUM || op == FORMULA_MAXIMUM) {
        if (extent_always(graph, a, IS_AT_MOST, b))
            return op == FORMULA_MINIMUM ? a : b;
        if (extent_always(graph, b, IS_AT_MOST, a))
            return op == FORMULA_MINIMUM ? b : a;
    }
    struct polynomial result;
    if (combine(op, a, b, &result))
        return spell(graph, &result);
    bool swaps = op != FORMULA_DIVIDE && op != FORMULA_POWER && !extent_varies(a);
    return intern_extent(graph, (struct extent){op, swaps ? b : a, swaps ? a : b, .is_atom = true});
}

const struct extent *extent_with(struct graph *graph, enum formula_op op, const struct extent *a, double b)
{
    return extent_apply(graph, op, a, extent_number(graph, b));
}

const struct extent *extent_subtract(struct graph *graph, const struct extent *a, const struct extent *b)
{
    return extent_apply(graph, FORMULA_ADD, a, extent_with(graph, FORMULA_MULTIPLY, b, -1));
}

const struct extent *extent_floor_divide(struct graph *graph, const struct extent *a, const struct extent *b)
{
    if (a && b && a->is_whole && b->is_whole)
        return a == b ? extent_number(graph, 1) : divide_whole(graph, a, b);
    return extent_apply(graph, FORMULA_FLOOR, extent_apply(graph, FORMULA_DIVIDE, a, b), NULL);
}

const struct extent *extent_remainder(struct graph *graph, const struct extent *a, const struct extent *b)
{
    return extent_subtract(graph, a,
                           extent_apply(graph, FORMULA_MULTIPLY, b, extent_floor_divide(graph, a, b)));
}
