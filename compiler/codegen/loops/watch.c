/* What a loop kernel does for the guard (passes/precision/guard.h). Each thread keeps a few running values in
 * registers, at one or two instructions for each element, and raises its flags once, as it ends. */
#include "compiler/codegen/loops/live.h"

#include <float.h>
#include <math.h>

static const struct node_watch *watch_of(const struct emitter *emitter, const struct node *node)
{
    static const struct node_watch none;
    return emitter->context->watches ? &emitter->context->watches[node->id] : &none;
}

static const char *new_register(struct writer *writer)
{
    const char *name = fresh_name(writer, 'g');
    statement(writer, (struct value){0}, "float %s = 0;", name);
    return name;
}

/* x * 0 is NaN unless x is finite, and fmaxf passes over a NaN. So a mask's -inf is no overflow. */
static void raise_peak(struct writer *writer, const char *peak, struct value value, struct value needs,
                       struct value condition)
{
    statement(writer, needs, "%s%s = fmaxf(%s, (float)%s * 0 + fabsf((float)%s));",
              condition.text ? FORMAT(writer, "if (%s) ", condition.text) : "", peak, peak, value.text,
              value.text);
}

static const char *input_peak(struct emitter *emitter, const struct node *input)
{
    for (size_t i = 0; i < emitter->watched.inputs.count; i++)
        if (emitter->watched.inputs.items[i].node == input)
            return emitter->watched.inputs.items[i].peak;
    const char *peak = new_register(&emitter->writer);
    LIST_PUSH(emitter->watched.inputs, (struct input_peak){input, peak});
    return peak;
}

void watch_load(struct emitter *emitter, const struct node *node, const struct position *position,
                struct value value)
{
    struct writer *writer = &emitter->writer;
    const struct node_watch *watch = watch_of(emitter, node);
    if (!(watch->range.high > 0) && !watch->loads)
        return;
    struct value counts = in_live_row(emitter, node, position, (struct value){0}),
                 needs = both(value, counts);
    if (watch->range.high > 0)
        raise_peak(writer, input_peak(emitter, node), value, needs, counts);
    if (!watch->loads)
        return;
    if (!emitter->watched.poison)
        emitter->watched.poison = new_register(writer);
    statement(writer, needs, "%s%s += %s * 0;", counts.text ? FORMAT(writer, "if (%s) ", counts.text) : "",
              emitter->watched.poison, value.text);
}

void watch_store(struct emitter *emitter, const struct node *node, const struct position *position,
                 struct value value, struct value condition)
{
    if (!watch_of(emitter, node)->stores)
        return;
    if (node->live.rows) {
        condition = in_live_row(emitter, node, position, condition);
        value.per_element |= condition.per_element;
    }
    if (!emitter->watched.peak)
        emitter->watched.peak = new_register(&emitter->writer);
    if (dtype_is_fp8(node->type.dtype)) /* on FP16's scale; FP8 would saturate an infinity too */
        statement(&emitter->writer, here(&emitter->writer, value.per_element),
                  "if (%s) %s = fmaxf(%s, fabsf(%s) * %.6ff);", condition.text ? condition.text : "1",
                  emitter->watched.peak, emitter->watched.peak, value.text,
                  LARGEST_FP16 / dtype_table[node->type.dtype].highest);
    else
        raise_peak(&emitter->writer, emitter->watched.peak, value, here(&emitter->writer, value.per_element),
                   condition);
}

static void raise_flag(struct emitter *emitter, int flag, int byte, const char *condition)
{
    const char *flags =
        operand_name(emitter, (struct kernel_operand){OPERAND_FLAGS, NULL, true, FLAG_SLOT_BYTES});
    statement(&emitter->writer, here(&emitter->writer, false), "if (%s) ((unsigned char *)%s)[%d] = 1;",
              condition, flags, 4 * flag + byte);
}

void report_watches(struct emitter *emitter)
{
    struct writer *writer = &emitter->writer;
    const struct watched *watched = &emitter->watched;
    if (watched->poison)
        raise_flag(emitter, FLAG_RANGE, 0, FORMAT(writer, "%s != 0", watched->poison));
    if (watched->peak)
        raise_flag(emitter, FLAG_RANGE, 0, FORMAT(writer, "%s > %d", watched->peak, LARGEST_FP16));
    for (size_t i = 0; i < watched->inputs.count; i++) {
        const char *peak = watched->inputs.items[i].peak;
        const struct node_watch *watch = watch_of(emitter, watched->inputs.items[i].node);
        raise_flag(emitter, FLAG_RANGE, 0,
                   FORMAT(writer, "%s > (float)%a", peak, fmin(watch->range.high, FLT_MAX)));
        if (watch->range.mean_square > 0) /* only the guard can tell its contrast, and needs a flag to run */
            raise_flag(emitter, FLAG_TINY, watch->number % 4, FORMAT(writer, "%s > 0", peak));
        else if (watch->range.low > 0)
            raise_flag(emitter, FLAG_TINY, watch->number % 4,
                       FORMAT(writer, "%s > 0 && %s < (float)%a", peak, peak, watch->range.low));
    }
}
