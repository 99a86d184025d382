#ifndef FRONTEND_ONNX_INNER_OPERATOR_H
#define FRONTEND_ONNX_INNER_OPERATOR_H

#include "frontend/language/builtins.h"

/* They take the interpreter's `host` for the struct call of the node that is being imported. */
extern const struct builtin operator_builtins[];

#endif
