/* The sizes that one program serves, and the formulas that say what follows from them. Graphs and plans share
 * this. Every field is a 64-bit word, so the arrays are also a plan file's bytes. */
#ifndef RUNTIME_PLAN_BUCKET_H
#define RUNTIME_PLAN_BUCKET_H

#include <stdint.h>

enum { MOST_RANGES = 8, MOST_FORMULAS = 2048, RANGE_NAME_BYTES = 64 };

/* The last input of a program with a bucket, i32[n_formulas]: the value of each formula. */
#define SIZES_INPUT "mpc.sizes"

/* least, least + step, ..., most */
struct size_range {
    char name[RANGE_NAME_BYTES];
    int64_t least, most, step;
};

enum formula_op {
    FORMULA_NUMBER,
    FORMULA_SIZE, /* `number` says of which range */
    FORMULA_ADD,
    FORMULA_MULTIPLY,
    FORMULA_DIVIDE,
    FORMULA_POWER,
    FORMULA_MINIMUM,
    FORMULA_MAXIMUM,
    FORMULA_FLOOR, /* these three have one operand, twice */
    FORMULA_CEIL,
    FORMULA_TO_F32,
    FORMULA_OP_COUNT
};

struct formula {
    uint64_t op, a, b; /* the operands are earlier formulas */
    double number;
};

/* A count that is known only at run time. A step that has one takes SIZES_INPUT as a further operand, after
 * its results. No step writes that, so a kernel may read it before its producers end. */
struct live_count {
    int64_t word;     /* 0 for none. Else 1 + the place of the i32 that holds capacity - count. */
    int64_t capacity; /* the count is from 1 to this */
    int64_t mean;     /* over the program's sizes, for estimates and tuning */
};

/* All zeros for a program with fixed shapes. */
struct bucket {
    const struct size_range *ranges;
    const struct formula *formulas;
    uint32_t n_ranges, n_formulas;
};

/* Nearly every file includes this one, and clang-tidy is slow to read <math.h>. */
static inline double formula_apply(enum formula_op op, double a, double b)
{
    switch (op) {
    case FORMULA_ADD: return a + b;
    case FORMULA_MULTIPLY: return a * b;
    case FORMULA_DIVIDE: return a / b;
    case FORMULA_POWER: return __builtin_pow(a, b);
    case FORMULA_MINIMUM: return a < b ? a : b;
    case FORMULA_MAXIMUM: return a > b ? a : b;
    case FORMULA_FLOOR: return __builtin_floor(a);
    case FORMULA_CEIL: return __builtin_ceil(a);
    default: return (float)a;
    }
}

/* The first `count` formulas at one size for each range. A word that an i32 cannot hold is -1. */
static inline void bucket_evaluate(const struct bucket *bucket, const int64_t *sizes, uint32_t count,
                                   int32_t *words)
{
    double values[MOST_FORMULAS];
    for (uint32_t i = 0; i < count; i++) {
        const struct formula *formula = &bucket->formulas[i];
        values[i] = formula->op == FORMULA_NUMBER ? formula->number
                    : formula->op == FORMULA_SIZE
                        ? (double)sizes[(int)formula->number]
                        : formula_apply((enum formula_op)formula->op, values[formula->a], values[formula->b]);
        words[i] = __builtin_fabs(values[i]) <= INT32_MAX ? (int32_t)values[i] : -1;
    }
}

static inline void bucket_largest_sizes(const struct bucket *bucket, int64_t *sizes)
{
    for (uint32_t i = 0; i < bucket->n_ranges; i++)
        sizes[i] = bucket->ranges[i].most;
}

#endif
