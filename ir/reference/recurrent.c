/* recurrent, as ir/recurrence.h defines it. Each task takes some rows of one direction through all steps. */
#include "base/parallel.h"
#include "ir/recurrence.h"
#include "ir/reference/evaluation.h"
#include "ir/reference/matrix.h"

#include <stdlib.h>

enum { TASK_ROWS = 32, MOST_OPERANDS = 5 };

struct job {
    const struct node *node;
    struct recurrence shape;
    const double *operands[MOST_OPERANDS];
    double *result;
};

/* One unit of one row, in one round. */
struct unit {
    double x[MOST_CELL_INPUTS], sums[MOST_GATES], vectors[3], emitted[MOST_GATES];
    double *kept; /* two values that last from round to round */
    double states[2];
    bool is_active, is_second_round;
};

static double activate(const struct cell_activation *activation, double x)
{
    double alpha = activation->alpha, beta = activation->beta;
    switch (activation->function) {
    case FUNCTION_SIGMOID: return 1 / (1 + exp(-x));
    case FUNCTION_TANH: return tanh(x);
    case FUNCTION_RELU: return x < 0 ? 0 : x;
    case FUNCTION_AFFINE: return alpha * x + beta;
    case FUNCTION_LEAKY_RELU: return x < 0 ? alpha * x : x;
    case FUNCTION_THRESHOLDED_RELU: return x <= alpha ? 0 : x;
    case FUNCTION_SCALED_TANH: return alpha * tanh(beta * x);
    case FUNCTION_HARD_SIGMOID: return float_minimum(float_maximum(alpha * x + beta, 0), 1);
    case FUNCTION_ELU: return x < 0 ? alpha * expm1(x) : x;
    case FUNCTION_SOFTSIGN: return x / (1 + fabs(x));
    default: return float_maximum(x, 0) + log1p(exp(-fabs(x)));
    }
}

static double clipped(const struct recurrent_attributes *cell, double x)
{
    return cell->clip ? float_minimum(float_maximum(x, -cell->clip), cell->clip) : x;
}

static double gate(const struct recurrent_attributes *cell, const struct unit *unit, int number, double extra)
{
    return activate(&cell->gate, clipped(cell, unit->x[number] + unit->sums[number] + extra));
}

static double candidate(const struct recurrent_attributes *cell, double x)
{
    return activate(&cell->candidate, clipped(cell, x));
}

static void step_lstm(const struct recurrent_attributes *cell, struct unit *unit)
{
    const double *p = unit->vectors;
    double c = unit->kept[1], write = gate(cell, unit, 0, cell->has_vectors ? p[0] * c : 0);
    double keep = cell->coupled ? 1 - write : gate(cell, unit, 1, cell->has_vectors ? p[1] * c : 0);
    unit->kept[1] = c = keep * c + write * candidate(cell, unit->x[2] + unit->sums[2]);
    unit->kept[0] = gate(cell, unit, 3, cell->has_vectors ? p[2] * c : 0) * activate(&cell->output, c);
}

static void step_forward(const struct recurrent_attributes *cell, struct unit *unit)
{
    double *h = &unit->kept[0], reset = 1;
    if (unit->is_active && cell->cell == CELL_RNN) {
        *h = candidate(cell, unit->x[0] + unit->sums[0]);
    } else if (unit->is_active && cell->cell == CELL_LSTM) {
        step_lstm(cell, unit);
    } else if (unit->is_active && cell->cell == CELL_GRU) {
        double z = gate(cell, unit, 1, 0), past = gate(cell, unit, 0, 0) * (unit->sums[2] + unit->vectors[0]);
        *h = z * *h + (1 - z) * candidate(cell, unit->x[2] + past);
    } else if (unit->is_active && !unit->is_second_round) {
        reset = gate(cell, unit, 0, 0);
        unit->kept[1] = gate(cell, unit, 1, 0);
    } else if (unit->is_active) {
        *h = unit->kept[1] * *h + (1 - unit->kept[1]) * candidate(cell, unit->x[2] + unit->sums[2]);
    }
    unit->emitted[0] = reset * *h;
    unit->states[0] = *h;
    unit->states[1] = unit->kept[1];
}

static void step_lstm_backward(struct unit *unit, double dh)
{
    const double *x = unit->x;
    double dc = unit->states[1] = x[1] + unit->kept[1] + (unit->is_active ? x[2] * dh : 0);
    unit->kept[1] = unit->is_active ? x[3] * dc : dc;
    for (int i = 0; unit->is_active && i < 4; i++)
        unit->emitted[i] = x[4 + i] * (i < 3 ? dc : dh);
}

static void step_backward(const struct recurrent_attributes *cell, struct unit *unit)
{
    const double *x = unit->x, sum = unit->sums[0];
    double dh = unit->states[0] = unit->kept[0] + (unit->is_second_round ? 0 : x[0] + sum);
    unit->states[1] = sum;
    unit->kept[0] = dh;
    if (cell->cell == CELL_LSTM)
        step_lstm_backward(unit, dh);
    if (!unit->is_active)
        return;
    if (cell->cell == CELL_RNN || cell->cell == CELL_LSTM) {
        unit->kept[0] = 0;
        if (cell->cell == CELL_RNN)
            unit->emitted[0] = x[1] * dh;
    } else if (cell->cell == CELL_GRU) {
        unit->kept[0] = x[1] * dh;
        for (int i = 0; i < 3; i++)
            unit->emitted[i] = x[2 + i] * dh;
    } else if (!unit->is_second_round) {
        unit->emitted[2] = x[4] * dh;
    } else {
        unit->kept[0] = x[1] * dh + x[5] * sum;
        unit->emitted[0] = x[2] * sum;
        unit->emitted[1] = x[3] * dh;
    }
}

/* The first two are [rows][so many for each unit][units], and `kept` is [rows][units][2]. */
struct task {
    double *vector, *sums, *kept;
    int64_t direction, first_row, rows;
};

static void start_task(const struct job *job, const struct task *task)
{
    const struct recurrence *shape = &job->shape;
    for (int state = 0; shape->start_at && state < shape->states; state++)
        for (int64_t row = 0; row < task->rows; row++) {
            int64_t line =
                (state * shape->rows + task->first_row + row) * shape->directions + task->direction;
            for (int64_t u = 0; u < shape->units; u++) {
                double value = job->operands[shape->start_at][line * shape->units + u];
                task->kept[(row * shape->units + u) * 2 + state] = value;
                if (!state)
                    task->vector[row * shape->units + u] = value;
            }
        }
}

static void step_row(const struct job *job, const struct task *task, int64_t step, int round, int64_t row)
{
    const struct recurrence *shape = &job->shape;
    const struct recurrent_attributes *cell = &job->node->attributes.recurrent;
    int64_t place = step * shape->rows + task->first_row + row, units = shape->units;
    int64_t line = place * shape->directions + task->direction;
    for (int64_t u = 0; u < units; u++) {
        struct unit unit = {.kept = task->kept + (row * units + u) * 2,
                            .is_active = !shape->mask_at || job->operands[shape->mask_at][place] != 0,
                            .is_second_round = round};
        for (int i = 0; i < shape->inputs; i++)
            unit.x[i] = job->operands[0][(line * shape->inputs + i) * units + u];
        for (int i = 0; i < shape->sums; i++)
            unit.sums[i] = task->sums[(row * shape->sums + i) * units + u];
        for (int i = 0; shape->vectors_at && i < shape->vectors; i++)
            unit.vectors[i] =
                job->operands[shape->vectors_at][(task->direction * shape->vectors + i) * units + u];
        (cell->backward ? step_backward : step_forward)(cell, &unit);
        for (int i = 0; i < shape->emitted; i++)
            task->vector[(row * shape->emitted + i) * units + u] = unit.emitted[i];
        for (int i = 0; i < shape->states; i++)
            job->result[(i * shape->steps * shape->rows * shape->directions + line) * units + u] =
                unit.states[i];
    }
}

/* No node stands for the vector, so a simulation of 16-bit arithmetic cannot round it from outside. */
static void round_vector(const struct tensor *vector, enum precision math, void *room)
{
    if (math != PRECISION_FP16 && math != PRECISION_BF16)
        return;
    struct type type = vector->type;
    type.dtype = math == PRECISION_FP16 ? DTYPE_F16 : DTYPE_BF16;
    struct tensor narrow = tensor_wrap(&type, room);
    tensor_copy(&narrow, vector);
    tensor_copy(vector, &narrow);
}

static void run_task(const struct job *job, struct task *task)
{
    const struct recurrence *shape = &job->shape;
    int64_t k = shape->emitted * shape->units, n = shape->sums * shape->units;
    task->vector = allocate((size_t)(task->rows * (k + n + 2 * shape->units)), sizeof(double));
    task->sums = task->vector + task->rows * k;
    task->kept = task->sums + task->rows * n;
    struct tensor vector = matrix_wrap(task->vector, task->rows, k, k);
    struct tensor sums = matrix_wrap(task->sums, task->rows, n, n);
    struct tensor matrix = matrix_wrap(job->operands[1] + task->direction * n * k, n, k, k);
    struct tensor transposed = matrix_transpose(&matrix);
    start_task(job, task);
    for (int64_t done = 0; done < shape->steps; done++)
        for (int round = 0; round < shape->rounds; round++) {
            round_vector(&vector, job->node->math, task->sums);
            matrix_multiply(&sums, &vector, &transposed, false);
            int64_t step =
                recurrence_is_reversed(job->node, task->direction) ? shape->steps - 1 - done : done;
            for (int64_t row = 0; row < task->rows; row++)
                step_row(job, task, step, round, row);
        }
    free(task->vector);
}

static void run_tasks(void *context, int64_t begin, int64_t end)
{
    const struct job *job = context;
    for (int64_t i = begin; i < end; i++) {
        int64_t first_row = i / job->shape.directions * TASK_ROWS;
        run_task(job, &(struct task){.direction = i % job->shape.directions,
                                     .first_row = first_row,
                                     .rows = MIN(TASK_ROWS, job->shape.rows - first_row)});
    }
}

bool evaluate_recurrent(const struct evaluation *evaluation)
{
    struct job job = {evaluation->node, recurrence_of(evaluation->node), .result = evaluation->result->data};
    struct widened wide[MOST_OPERANDS] = {0};
    bool ok = true;
    for (int i = 0; ok && i < job.node->n_inputs; i++) {
        ok = evaluation_widen(&evaluation->operands[i], &wide[i], evaluation->diag);
        job.operands[i] = wide[i].tensor.data;
    }
    if (ok)
        parallel_for(job.shape.directions * divide_up(job.shape.rows, TASK_ROWS), 1, run_tasks, &job);
    for (int i = 0; i < job.node->n_inputs; i++)
        free(wide[i].owned);
    return ok;
}
