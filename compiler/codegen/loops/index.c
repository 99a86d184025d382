#include "compiler/codegen/loops/index.h"

#include <stdlib.h>
#include <string.h>

enum atom_kind { ATOM_VARIABLE, ATOM_QUOTIENT, ATOM_REMAINDER };

/* An atom is never negative, and neither is its dividend. */
struct atom {
    enum atom_kind kind;
    const struct index *dividend;
    int64_t divisor, high;
    int id;
    struct value value; /* without a text until it is first needed */
};

struct sum {
    int64_t constant;
    LIST(struct term) terms;
};

static void sum_add_term(struct sum *sum, struct atom *atom, int64_t factor)
{
    size_t at = 0;
    while (at < sum->terms.count && sum->terms.items[at].atom->id < atom->id)
        at++;
    if (at < sum->terms.count && sum->terms.items[at].atom == atom) {
        sum->terms.items[at].factor += factor;
        return;
    }
    LIST_PUSH(sum->terms, (struct term){0});
    memmove(&sum->terms.items[at + 1], &sum->terms.items[at],
            (sum->terms.count - 1 - at) * sizeof(struct term));
    sum->terms.items[at] = (struct term){atom, factor};
}

static void sum_add(struct sum *sum, const struct index *index, int64_t factor)
{
    sum->constant += index->constant * factor;
    for (int i = 0; i < index->n_terms; i++)
        sum_add_term(sum, index->terms[i].atom, index->terms[i].factor * factor);
}

/* Releases the sum. */
static const struct index *intern(struct writer *writer, struct sum *sum)
{
    size_t size = sizeof(struct index) + sum->terms.count * sizeof(struct term);
    struct index *index = allocate(1, size);
    index->constant = index->low = index->high = sum->constant;
    for (size_t i = 0; i < sum->terms.count; i++) {
        struct term term = sum->terms.items[i];
        if (!term.factor)
            continue;
        index->terms[index->n_terms++] = term;
        *(term.factor < 0 ? &index->low : &index->high) += term.factor * term.atom->high;
        index->per_element |= term.atom->value.per_element;
    }
    size = sizeof *index + (size_t)index->n_terms * sizeof(struct term);
    void **slot = map_slot(&writer->interned, index, size);
    if (!*slot)
        *slot = arena_copy(&writer->arena, index, size);
    free(index);
    free(sum->terms.items);
    return *slot;
}

const struct index *index_constant(struct writer *writer, int64_t value)
{
    return intern(writer, &(struct sum){.constant = value});
}

static const struct index *index_of_atom(struct writer *writer, struct atom *atom)
{
    struct sum sum = {0};
    sum_add_term(&sum, atom, atom->high ? 1 : 0);
    return intern(writer, &sum);
}

static struct atom *new_atom(struct writer *writer, struct atom model)
{
    model.id = (int)writer->interned.count;
    return arena_copy(&writer->arena, &model, sizeof model);
}

const struct index *index_variable(struct writer *writer, struct value value, int64_t count)
{
    const char *key = FORMAT(writer, "%s < %lld", value.text, (long long)count);
    void **slot = map_slot(&writer->interned, key, strlen(key));
    if (!*slot)
        *slot = new_atom(writer, (struct atom){ATOM_VARIABLE, .high = count - 1, .value = value});
    return index_of_atom(writer, *slot);
}

const struct index *index_element(struct writer *writer)
{
    return index_variable(writer, (struct value){"l", NULL, true}, writer->vector_width);
}

const struct index *open_counted_loop(struct writer *writer, int64_t count)
{
    if (count == 1)
        return index_constant(writer, 0);
    const char *name = fresh_name(writer, 'j');
    open_block(writer, FORMAT(writer, "UNROLL_1 for (int %s = 0; %s < %lld; %s++)", name, name,
                              (long long)count, name));
    return index_variable(writer, (struct value){name, writer->scope}, count);
}

static const struct index *division(struct writer *writer, enum atom_kind kind, const struct index *dividend,
                                    int64_t divisor)
{
    int64_t key[] = {kind, (int64_t)(intptr_t)dividend, divisor};
    void **slot = map_slot(&writer->interned, key, sizeof key);
    int64_t high = kind == ATOM_QUOTIENT ? dividend->high / divisor : divisor - 1;
    if (!*slot)
        *slot = new_atom(
            writer, (struct atom){kind, dividend, divisor, high, .value.per_element = dividend->per_element});
    return index_of_atom(writer, *slot);
}

/* The atom that the index is, or NULL. */
static struct atom *sole_atom(const struct index *index)
{
    return index->n_terms == 1 && !index->constant && index->terms[0].factor == 1 ? index->terms[0].atom
                                                                                  : NULL;
}

/* x % c + c · (x / c) is x, and x % c + c · (x / c % d) is x % (c · d). */
static bool rejoin(struct writer *writer, struct sum *sum, size_t at)
{
    struct term low = sum->terms.items[at];
    if (low.atom->kind != ATOM_REMAINDER || !low.factor)
        return false;
    const struct index *x = low.atom->dividend, *quotient = NULL;
    for (size_t i = 0; i < sum->terms.count; i++) {
        struct term high = sum->terms.items[i];
        if (high.factor != low.factor * low.atom->divisor)
            continue;
        quotient = quotient ? quotient : index_divide(writer, x, low.atom->divisor);
        bool whole = sole_atom(quotient) == high.atom;
        if (!whole && (high.atom->kind != ATOM_REMAINDER || high.atom->dividend != quotient))
            continue;
        sum->terms.items[at].factor = sum->terms.items[i].factor = 0;
        sum_add(sum, whole ? x : index_remainder(writer, x, low.atom->divisor * high.atom->divisor),
                low.factor);
        return true;
    }
    return false;
}

const struct index *index_add(struct writer *writer, const struct index *a, const struct index *b,
                              int64_t factor)
{
    struct sum sum = {0};
    sum_add(&sum, a, 1);
    sum_add(&sum, b, factor);
    for (size_t at = 0; at < sum.terms.count;)
        at = rejoin(writer, &sum, at) ? 0 : at + 1;
    return intern(writer, &sum);
}

const struct index *index_affine(struct writer *writer, const struct index *a, int64_t factor, int64_t offset)
{
    struct sum sum = {.constant = offset};
    sum_add(&sum, a, factor);
    return intern(writer, &sum);
}

/* index = divisor · multiples + rest, where the least value of rest is in [0, divisor). */
struct parts {
    const struct index *multiples, *rest;
};

static struct parts split(struct writer *writer, const struct index *index, int64_t divisor)
{
    struct sum multiples = {0}, rest = {.constant = index->constant};
    int64_t low = index->constant;
    for (int i = 0; i < index->n_terms; i++) {
        struct term term = index->terms[i];
        bool divides = term.factor % divisor == 0;
        sum_add_term(divides ? &multiples : &rest, term.atom, divides ? term.factor / divisor : term.factor);
        low += !divides && term.factor < 0 ? term.factor * term.atom->high : 0;
    }
    multiples.constant = low / divisor - (low % divisor < 0);
    rest.constant -= multiples.constant * divisor;
    return (struct parts){intern(writer, &multiples), intern(writer, &rest)};
}

static int64_t common_divisor(int64_t a, int64_t b)
{
    return b ? common_divisor(b, a % b) : llabs(a);
}

/* The largest factor f of the divisor for which the index is f · a + b with b in [0, f); else 1. In 4 ·
 * vector + element it is 4, so that dividing by 8 gives vector / 2. */
static int64_t inner_factor(struct writer *writer, const struct index *index, int64_t divisor)
{
    int64_t best = 1;
    for (int i = 0; i < index->n_terms; i++) {
        int64_t factor = common_divisor(divisor, index->terms[i].factor);
        if (factor > best && split(writer, index, factor).rest->high < factor)
            best = factor;
    }
    return best;
}

const struct index *index_divide(struct writer *writer, const struct index *a, int64_t divisor)
{
    struct parts parts = split(writer, a, divisor);
    if (parts.rest->high < divisor)
        return parts.multiples;
    const struct atom *atom = sole_atom(parts.rest);
    int64_t factor = inner_factor(writer, parts.rest, divisor);
    const struct index *quotient;
    if (factor > 1)
        quotient = index_divide(writer, split(writer, parts.rest, factor).multiples, divisor / factor);
    else if (atom && atom->kind == ATOM_QUOTIENT)
        quotient = index_divide(writer, atom->dividend, atom->divisor * divisor);
    else if (atom && atom->kind == ATOM_REMAINDER && atom->divisor % divisor == 0)
        quotient =
            index_remainder(writer, index_divide(writer, atom->dividend, divisor), atom->divisor / divisor);
    else
        quotient = division(writer, ATOM_QUOTIENT, parts.rest, divisor);
    return index_add(writer, parts.multiples, quotient, 1);
}

const struct index *index_remainder(struct writer *writer, const struct index *a, int64_t divisor)
{
    const struct index *rest = split(writer, a, divisor).rest;
    if (rest->high < divisor)
        return rest;
    const struct atom *atom = sole_atom(rest);
    int64_t factor = inner_factor(writer, rest, divisor);
    if (factor > 1) {
        struct parts parts = split(writer, rest, factor);
        return index_add(writer, parts.rest, index_remainder(writer, parts.multiples, divisor / factor),
                         factor);
    }
    if (atom && atom->kind == ATOM_REMAINDER && atom->divisor % divisor == 0)
        return index_remainder(writer, atom->dividend, divisor);
    return division(writer, ATOM_REMAINDER, rest, divisor);
}

int64_t index_factor(const struct index *index, const struct index *variable)
{
    for (int i = 0; i < index->n_terms; i++)
        if (index->terms[i].atom == sole_atom(variable))
            return index->terms[i].factor;
    return 0;
}

bool index_depends_on(const struct index *index, const struct index *variable)
{
    for (int i = 0; i < index->n_terms; i++) {
        const struct atom *atom = index->terms[i].atom;
        if (atom->kind == ATOM_VARIABLE ? atom == sole_atom(variable)
                                        : index_depends_on(atom->dividend, variable))
            return true;
    }
    return false;
}

int64_t index_alignment(const struct index *index, int64_t limit)
{
    int64_t bits = index->constant | limit;
    for (int i = 0; i < index->n_terms; i++)
        bits |= index->terms[i].factor;
    return bits & -bits;
}

static struct value atom_value(struct writer *writer, struct atom *atom)
{
    if (!atom->value.text) {
        struct value dividend = index_value(writer, atom->dividend);
        atom->value = define(writer, "int", dividend, "(unsigned)%s %c %lldu", dividend.text,
                             atom->kind == ATOM_QUOTIENT ? '/' : '%', (long long)atom->divisor);
    }
    return atom->value;
}

struct value index_value(struct writer *writer, const struct index *index)
{
    struct value value = {0};
    struct text text = {0};
    /* A thread past the end of the largest tensors counts beyond what an int holds. */
    const char *suffix = index->low >= 0 && index->high > INT32_MAX ? "u" : "";
    for (int i = 0; i < index->n_terms; i++) {
        struct value atom = atom_value(writer, index->terms[i].atom);
        int64_t factor = index->terms[i].factor;
        value = both(value, atom);
        text_format(&text, "%s%s", factor < 0 ? " - " : i ? " + " : "", atom.text);
        if (llabs(factor) != 1)
            text_format(&text, " * %lld%s", llabs(factor), suffix);
    }
    if (index->constant || !index->n_terms)
        text_format(&text, "%s%lld",
                    index->constant < 0 ? " - "
                    : index->n_terms    ? " + "
                                        : "",
                    llabs(index->constant));
    bool bare = sole_atom(index) || (!index->n_terms && index->constant >= 0);
    value.text = FORMAT(writer, bare ? "%s" : "(%s)", text_string(&text));
    text_release(&text);
    return value;
}
