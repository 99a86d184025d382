/* Blocks written in C. The prelude declares each one's parameters, as a block without a body. */
#ifndef FRONTEND_LANGUAGE_BUILTINS_H
#define FRONTEND_LANGUAGE_BUILTINS_H

#include "frontend/language/interpreter.h"

struct builtin {
    const char *name;
    builtin_function *function;
};

/* Each table ends with an empty row. */
extern const struct builtin value_builtins[], leaf_builtins[], graph_builtins[], selection_builtins[],
    recurrent_builtins[], size_builtins[], state_builtins[], config_builtins[];

/* Any elementwise op of ir/ops.def, by the name of the block that is running. */
builtin_function builtin_elementwise;

/* NULL when there is none. */
builtin_function *builtin_find(const char *name);

#endif
