/* What the infer*.c files share. */
#ifndef IR_INFER_RULE_H
#define IR_INFER_RULE_H

#include "ir/graph.h"

struct rule {
    const struct node *node;
    struct type *result;
    char *reason;
    size_t reason_size;
};

/* Gives the reason, after the operation's name. Returns false. */
bool rule_refuse(const struct rule *rule, const char *format, ...) __attribute__((format(printf, 2, 3)));

static inline const struct type *rule_operand(const struct rule *rule, int index)
{
    return &rule->node->inputs[index]->type;
}

/* Takes the shape that the node was given as the result's. */
bool rule_given_shape(const struct rule *rule);

/* How a window moves along one axis. */
struct sweep {
    int64_t size, stride, dilation, before, after;
};

/* The number of places that the window takes along an axis of `input`. */
bool rule_sweep(const struct rule *rule, const struct type *input, int axis, struct sweep sweep,
                int64_t *places);

/* The shape that the node's indices gather from `table`. */
bool rule_gathered_shape(const struct rule *rule, const struct type *table);
/* The shape that the node's window makes of `input`, whose rank the result has already. */
bool rule_window_shape(const struct rule *rule, const struct type *input);

bool rule_contraction_shape(const struct rule *rule);
bool rule_put_shape(const struct rule *rule);
bool rule_search_type(const struct rule *rule);
bool rule_scatter_shape(const struct rule *rule);
bool rule_dedicated_type(const struct rule *rule);
/* The shape, and where it is not the operands' the element type, of the operations that training adds. */
bool rule_training_type(const struct rule *rule);

#endif
