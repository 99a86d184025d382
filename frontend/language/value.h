/* The values of the language. All are immutable and known at compile time; a tensor is a node of the graph.
 */
#ifndef FRONTEND_LANGUAGE_VALUE_H
#define FRONTEND_LANGUAGE_VALUE_H

#include "frontend/language/syntax.h"
#include "ir/graph.h"

enum value_kind {
    VALUE_ABSENT, /* an unset variable, or the result after an error */
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INTEGER,
    VALUE_REAL,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TENSOR,
    VALUE_BLOCK,
    VALUE_SIZE, /* an integer or a float that follows from a range; see sizes.h */
    VALUE_REAL_SIZE
};

struct value {
    enum value_kind kind;
    int count; /* of a list's items */
    union {
        int64_t integer; /* also a bool */
        double real;
        const char *string;
        struct list_store *list;
        struct node *node;
        const struct block *block;
        const struct extent *extent;
    };
};

/* Lists are prefixes of a store. The longest one grows in place, so appending in a loop takes linear time. */
struct list_store {
    int used, capacity, depth;
    int first_size; /* counting from 1, the first item that holds a size; 0 for none */
    struct value items[];
};

struct interpreter;
/* Takes one value for each parameter that the prelude declares, already checked against its type. */
typedef struct value builtin_function(struct interpreter *in, const struct value *arguments);

enum realm { REALM_USER, REALM_PRELUDE };

struct block {
    const struct syntax *syntax;
    enum realm realm;
    builtin_function *builtin; /* for one without a body */
};

#define ABSENT ((struct value){VALUE_ABSENT})
#define NONE ((struct value){VALUE_NONE})
#define EMPTY_LIST ((struct value){VALUE_LIST})

static inline struct value value_bool(bool truth)
{
    return (struct value){VALUE_BOOL, .integer = truth};
}

static inline struct value value_integer(int64_t integer)
{
    return (struct value){VALUE_INTEGER, .integer = integer};
}

static inline struct value value_real(double real)
{
    return (struct value){VALUE_REAL, .real = real};
}

static inline struct value value_string(const char *string)
{
    return (struct value){VALUE_STRING, .string = string};
}

static inline bool value_is_number(struct value value)
{
    return value.kind == VALUE_INTEGER || value.kind == VALUE_REAL;
}

static inline bool value_is_size(struct value value)
{
    return value.kind == VALUE_SIZE || value.kind == VALUE_REAL_SIZE;
}

/* Of a number or a bool. */
static inline double value_number(struct value value)
{
    return value.kind == VALUE_REAL ? value.real : (double)value.integer;
}

static inline struct value list_item(struct value list, int64_t index)
{
    return list.list->items[index];
}

/* ABSENT in gives ABSENT out, so a loop of calls needs one check. */
struct value list_append(struct interpreter *in, struct value list, struct value item);
struct value list_extend(struct interpreter *in, struct value list, struct value more);
struct value list_of_integers(struct interpreter *in, const int64_t *integers, int count);
/* Takes an integer or a list of at most MAX_RANK; lists inside it are spliced in. `what` is for the error. */
bool value_to_integers(struct interpreter *in, struct value value, const char *what, int64_t *integers,
                       int *count);
bool value_to_dtype(struct interpreter *in, struct value value, enum dtype *dtype);
bool value_to_type(struct interpreter *in, struct value dtype, struct value shape, struct type *type);
/* A string of the values one after another, as `str` makes it. */
struct value value_join(struct interpreter *in, const struct value *values, int count);

/* A bool, or ABSENT past the limit on work. */
struct value value_equal(struct interpreter *in, struct value a, struct value b);
/* For messages: `the integer 3`, `a tensor f32[2, 3]`. Lives as long as the interpreter. */
const char *value_describe(struct interpreter *in, struct value value);

#endif
