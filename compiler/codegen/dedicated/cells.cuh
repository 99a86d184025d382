/* One unit of one row of a recurrence. Follows recurrence.cuh.
 *
 * Given: `real`, which is float or double; MATH(name), the function for it; and TYPED(name), which makes a
 * name for it, so that a module can hold this file twice. */

/* What lasts from round to round. */
struct TYPED(cell) {
    real kept[2];
};

/* As they are loaded, so that nothing waits for them before they are used. */
struct TYPED(cell_inputs) {
    real x[MOST_CELL_INPUTS], mask;
};

DEVICE real TYPED(read_as)(const void *tensor, int type, int at)
{
    return type == TYPE_F64 ? (real)((const double *)tensor)[at] : read_float(tensor, type, at);
}

DEVICE real TYPED(activate)(struct cell_activation activation, real x)
{
    real alpha = (real)activation.alpha, beta = (real)activation.beta;
    switch (activation.function) {
    case FUNCTION_SIGMOID: return MATH(sigmoid)(x);
    case FUNCTION_TANH: return MATH(tanh)(x);
    case FUNCTION_RELU: return x < 0 ? 0 : x;
    case FUNCTION_AFFINE: return alpha * x + beta;
    case FUNCTION_LEAKY_RELU: return x < 0 ? alpha * x : x;
    case FUNCTION_THRESHOLDED_RELU: return x <= alpha ? 0 : x;
    case FUNCTION_SCALED_TANH: return alpha * MATH(tanh)(beta * x);
    case FUNCTION_HARD_SIGMOID: return MATH(minimum)(MATH(maximum)(alpha * x + beta, 0), 1);
    case FUNCTION_ELU: return x < 0 ? alpha * MATH(expm1)(x) : x;
    case FUNCTION_SOFTSIGN: return x / (1 + MATH(fabs)(x));
    default: return MATH(maximum)(x, 0) + MATH(log1p)(MATH(exp)(-MATH(fabs)(x)));
    }
}

DEVICE real TYPED(activate_clipped)(struct recurrence shape, struct cell_activation activation, real x)
{
    real clip = (real)shape.clip;
    return TYPED(activate)(activation, clip ? MATH(minimum)(MATH(maximum)(x, -clip), clip) : x);
}

DEVICE struct TYPED(cell) TYPED(start_cell)(struct recurrence shape, struct recurrent_tensors tensors,
                                            struct cell_place place, real *emitted)
{
    struct TYPED(cell) cell = {{0, 0}};
    FOR_UNROLLED (i, shape.states)
        if (shape.start_type >= 0)
            cell.kept[i] = TYPED(read_as)(
                tensors.start, shape.start_type,
                ((i * shape.rows + place.row) * shape.directions + place.direction) * shape.units +
                    place.unit);
    EACH (MOST_GATES)
        emitted[l] = cell.kept[0];
    return cell;
}

DEVICE int TYPED(holds_bits)(int type)
{
    return sizeof(real) == 4 && (type == TYPE_F16 || type == TYPE_BF16);
}

DEVICE struct TYPED(cell_inputs)
    TYPED(fetch_inputs)(struct recurrence shape, struct recurrent_tensors tensors, struct cell_place place,
                        int round)
{
    struct TYPED(cell_inputs) inputs;
    int line = step_of(shape, place.direction, round) * shape.rows + place.row;
    FOR_UNROLLED (i, shape.inputs) {
        int at = ((line * shape.directions + place.direction) * shape.inputs + i) * shape.units + place.unit;
        inputs.x[i] = TYPED(holds_bits)(shape.x_type) ? float_from_bits(((const f16 *)tensors.x)[at])
                                                      : TYPED(read_as)(tensors.x, shape.x_type, at);
    }
    inputs.mask = shape.mask_type >= 0 ? TYPED(read_as)(tensors.mask, shape.mask_type, line) : 1;
    return inputs;
}

/* An overflow in FP16 becomes NaN, which no activation hides from the guard. */
DEVICE real TYPED(input_value)(int type, real loaded)
{
    f16 bits = (f16)bits_from_float((float)loaded);
    real value = !TYPED(holds_bits)(type) ? loaded : type == TYPE_F16 ? from_f16(bits) : from_bf16(bits);
    return type == TYPE_F16 ? value + 0 * value : value;
}

#define GATE(i, extra) TYPED(activate_clipped)(shape, shape.gate, x[i] + sums[i] + (extra))
#define CANDIDATE(argument) TYPED(activate_clipped)(shape, shape.candidate, argument)

/* `p` are the unit's vectors. Returns what it emits. */
DEVICE real TYPED(step_forward)(struct recurrence shape, real *kept, const real *x, const real *sums,
                                const real *p, int is_second_round)
{
    int peeps = shape.vectors_type >= 0;
    if (shape.cell == CELL_RNN) {
        kept[0] = CANDIDATE(x[0] + sums[0]);
    } else if (shape.cell == CELL_LSTM) {
        real write = GATE(0, peeps ? p[0] * kept[1] : 0);
        real keep = shape.coupled ? 1 - write : GATE(1, peeps ? p[1] * kept[1] : 0);
        kept[1] = keep * kept[1] + write * CANDIDATE(x[2] + sums[2]);
        kept[0] = GATE(3, peeps ? p[2] * kept[1] : 0) * TYPED(activate)(shape.output, kept[1]);
    } else if (shape.cell == CELL_GRU) {
        real keep = GATE(1, 0);
        kept[0] = keep * kept[0] + (1 - keep) * CANDIDATE(x[2] + GATE(0, 0) * (sums[2] + p[0]));
    } else if (is_second_round) {
        kept[0] = kept[1] * kept[0] + (1 - kept[1]) * CANDIDATE(x[2] + sums[2]);
    } else {
        kept[1] = GATE(1, 0);
        return GATE(0, 0) * kept[0];
    }
    return kept[0];
}

/* `states` has the gradients that arrive, and `kept` the same. */
DEVICE void TYPED(step_backward)(struct recurrence shape, real *kept, const real *x, real *states,
                                 real *emitted, int is_second_round)
{
    real dh = states[0];
    if (shape.cell == CELL_RNN) {
        kept[0] = 0;
        emitted[0] = x[1] * dh;
    } else if (shape.cell == CELL_LSTM) {
        states[1] += x[2] * dh;
        kept[0] = 0;
        kept[1] = x[3] * states[1];
        EACH (4)
            emitted[l] = x[4 + l] * (l < 3 ? states[1] : dh);
    } else if (shape.cell == CELL_GRU) {
        kept[0] = x[1] * dh;
        EACH (3)
            emitted[l] = x[2 + l] * dh;
    } else if (is_second_round) {
        kept[0] = x[1] * dh + x[5] * states[1];
        emitted[0] = x[2] * states[1];
        emitted[1] = x[3] * dh;
    } else {
        emitted[2] = x[4] * dh;
    }
}

/* Gives the states for store_states, and the unit's entries of the next vector. */
DEVICE void TYPED(step_cell)(struct recurrence shape, struct recurrent_tensors tensors,
                             struct cell_place place, int round, struct TYPED(cell_inputs) inputs,
                             const real *sums, struct TYPED(cell) * cell, real *states, real *emitted)
{
    real x[MOST_CELL_INPUTS], p[3] = {0, 0, 0}, *kept = cell->kept;
    int is_second_round = round % shape.rounds;
    FOR_UNROLLED (i, shape.inputs)
        x[i] = TYPED(input_value)(shape.x_type, inputs.x[i]);
    if (shape.backward) {
        states[0] = kept[0] += is_second_round ? 0 : x[0] + sums[0];
        states[1] = kept[1] = shape.cell == CELL_LSTM ? kept[1] + x[1] : sums[0];
        EACH (MOST_GATES)
            emitted[l] = 0;
        if (inputs.mask != 0)
            TYPED(step_backward)(shape, kept, x, states, emitted, is_second_round);
        return;
    }
    FOR_UNROLLED (i, shape.vectors)
        if (shape.vectors_type >= 0)
            p[i] = TYPED(read_as)(tensors.vectors, shape.vectors_type,
                                  (place.direction * shape.vectors + i) * shape.units + place.unit);
    emitted[0] = inputs.mask != 0 ? TYPED(step_forward)(shape, kept, x, sums, p, is_second_round) : kept[0];
    states[0] = kept[0];
    states[1] = kept[1];
}

DEVICE void TYPED(store_states)(struct recurrence shape, struct recurrent_tensors tensors,
                                struct cell_place place, int round, const real *states)
{
    int step = step_of(shape, place.direction, round);
    FOR_UNROLLED (i, shape.states) {
        int at = (((i * shape.steps + step) * shape.rows + place.row) * shape.directions + place.direction) *
                     shape.units +
                 place.unit;
        if (round % shape.rounds < shape.rounds - 1)
            continue;
        if (shape.result_type == TYPE_F16 || shape.result_type == TYPE_BF16)
            ((f16 *)tensors.result)[at] = (f16)narrow_bits(shape.result_type, (float)states[i]);
        else
            ((real *)tensors.result)[at] = states[i];
    }
}
