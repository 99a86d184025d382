/* Index arithmetic, simplified as it is built. An index is a constant plus multiples of atoms: variables, and
 * quotients and remainders of other indices. Every atom has a known range, which is what lets a reshape and
 * its inverse cancel, and shows which accesses are contiguous. Equal indices are one object. */
#ifndef COMPILER_CODEGEN_LOOPS_INDEX_H
#define COMPILER_CODEGEN_LOOPS_INDEX_H

#include "compiler/codegen/loops/writer.h"

struct term {
    struct atom *atom;
    int64_t factor;
};

struct index {
    int64_t constant, low, high; /* both bounds are included */
    bool per_element;
    int n_terms;
    struct term terms[];
};

const struct index *index_constant(struct writer *writer, int64_t value);
/* An int in [0, count). */
const struct index *index_variable(struct writer *writer, struct value value, int64_t count);
/* The element's number within a thread's vector; 0 where the vector width is 1. */
const struct index *index_element(struct writer *writer);

/* Opens a loop over [0, count) and returns its counter. A count of 1 opens no block. */
const struct index *open_counted_loop(struct writer *writer, int64_t count);

/* a + b · factor */
const struct index *index_add(struct writer *writer, const struct index *a, const struct index *b,
                              int64_t factor);
/* a · factor + offset */
const struct index *index_affine(struct writer *writer, const struct index *a, int64_t factor,
                                 int64_t offset);
/* Rounding down, for a positive divisor. */
const struct index *index_divide(struct writer *writer, const struct index *a, int64_t divisor);
const struct index *index_remainder(struct writer *writer, const struct index *a, int64_t divisor);

/* The factor of a variable in an index; 0 where it is not one of the terms. */
int64_t index_factor(const struct index *index, const struct index *variable);
/* Whether the variable is a term, or part of a quotient or remainder that is one. */
bool index_depends_on(const struct index *index, const struct index *variable);
/* The largest power of two, up to `limit`, that always divides the index. */
int64_t index_alignment(const struct index *index, int64_t limit);
/* The index as an int expression. Defines the atoms that it needs. */
struct value index_value(struct writer *writer, const struct index *index);

#endif
