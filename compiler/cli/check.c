/* mpc check MODEL|PLAN */
#include "compiler/cli/check.h"
#include "compiler/analysis/report/locate.h"
#include "compiler/analysis/report/print.h"
#include "compiler/cli/commands.h"
#include "compiler/cli/sizes.h"
#include "runtime/plan/query.h"

enum { HELD_BYTES = 256 << 20 };

static const double tolerances[] = {
    [PRECISION_AUTO] = 1e-2, [PRECISION_FP32] = 1e-4,     [PRECISION_TF32] = 5e-3, [PRECISION_FP16] = 1e-2,
    [PRECISION_BF16] = 5e-2, [PRECISION_FP8] = FP8_BOUND, [PRECISION_INT8] = 0};

enum precision check_precision(const struct session *session)
{
    const struct plan *plan = session->plan;
    enum precision asked = PRECISION_AUTO;
    precision_parse(plan->precision, &asked);
    if (asked == PRECISION_AUTO && session->shapes && session->shapes->evaluates &&
        gpu_has(plan->architecture, GPU_BF16))
        return PRECISION_BF16;
    if (!plan->training || asked != PRECISION_AUTO)
        return asked;
    return gpu_has(plan->architecture, GPU_BF16) ? PRECISION_BF16 : PRECISION_FP16;
}

/* An output that is declared with 16 bits, or a model with a pinned layer, cannot be closer than that
 * precision promises. */
double check_tolerance(const struct session *session, enum dtype dtype)
{
    if (session->options->tolerance.given)
        return session->options->tolerance.value;
    if (!dtype_is_float(dtype))
        return 0;
    enum precision asked = check_precision(session);
    enum precision stored = dtype == DTYPE_F16    ? PRECISION_FP16
                            : dtype == DTYPE_BF16 ? PRECISION_BF16
                                                  : asked;
    double tolerance = MAX(tolerances[asked], tolerances[stored]);
    if (session->graph)
        FOR_NODES (node, session->graph)
            if (node->layer->pinned != PRECISION_AUTO)
                tolerance = MAX(tolerance, tolerances[node->layer->pinned]);
    return tolerance;
}

int64_t check_count_differences(const struct tensor *value, const struct tensor *expected)
{
    int64_t different = 0;
    for (int64_t i = 0, count = type_count(&value->type); i < count; i++)
        different += tensor_integer_at(value, i) != tensor_integer_at(expected, i);
    return different;
}

static double share_that_differs(const struct tensor *value, const struct tensor *expected)
{
    return (double)check_count_differences(value, expected) / (double)MAX(type_count(&value->type), 1);
}

/* Prints a line for each output that has an expected value. Returns the first one that is off, or NULL. */
static const char *compare_outputs(const struct session *session, const struct ports *expected)
{
    const char *first_off = NULL;
    for (size_t i = 0; i < expected->count; i++) {
        const struct tensor *value = &session->outputs.values[i];
        if (!expected->values[i].data)
            continue;
        bool is_float = dtype_is_float(value->type.dtype);
        double tolerance = check_tolerance(session, value->type.dtype);
        double error = (is_float ? tensor_relative_error : share_that_differs)(value, &expected->values[i]);
        bool within = error <= tolerance;
        printf("  %s %s: %s %.3g, tolerance %g: %s\n", expected->names[i], type_name(&value->type).text,
               is_float ? "relative error" : "share of elements that differ", error, tolerance,
               within ? "ok" : "FAILED");
        if (!within && !first_off)
            first_off = expected->names[i];
    }
    return first_off;
}

const char *check_describe_node(const struct node *node, struct arena *arena)
{
    if (node_class(node) == CLASS_LEAF && node->name)
        return arena_format(arena, "%s '%s'", node->op == OP_INPUT ? "input" : "weight", node->name);
    const struct layer *layer = node->layer;
    const char *kind = layer->kind && layer->kind[0] ? layer->kind : op_table[node->op].name;
    return layer_description(layer, kind, arena);
}

static void print_first_off(struct session *session, const struct comparison *off)
{
    const struct tensor_range *compiled = &off->compiled, *reference = &off->reference;
    bool non_finite =
        (compiled->has_nan && !reference->has_nan) || (compiled->has_infinity && !reference->has_infinity);
    printf("first layer that is %s: %s\n", non_finite ? "non-finite" : "off",
           check_describe_node(off->node, &session->arena));
    if (non_finite)
        printf("  holds %s where the reference reaches %.3g\n", compiled->has_nan ? "NaN" : "infinity",
               reference->largest);
    else
        printf("  relative error %.3g; the reference reaches %.3g\n", off->error, reference->largest);
    printf("  stored by launch %u, which may fuse earlier layers: %s\n", off->step,
           plan_step_label(&session_program(session)->steps[off->step]));
    enum precision asked = session->options->precision;
    if ((non_finite || reference->largest > LARGEST_FP16) &&
        (asked == PRECISION_FP16 || asked == PRECISION_AUTO))
        puts("  FP16 ends at 65504: pin this layer to a wider precision, let --calibrate do so, or use "
             "--precision bf16");
}

static struct subject subject_of(const struct session *session)
{
    return (struct subject){session->graph, session->inputs.values, session->compilation, session->executor,
                            session->diag};
}

static bool explain_failure(struct session *session, const char *output)
{
    fflush(stdout);
    struct divergence divergence;
    struct subject subject = subject_of(session);
    if (!locate_divergence(&subject, check_tolerance(session, DTYPE_F32), HELD_BYTES, &divergence))
        return false;
    if (divergence.first_off.node)
        print_first_off(session, &divergence.first_off);
    else if (session->options->expected.count)
        puts("every stored layer agrees with the reference: the expected values come from another model, "
             "other "
             "weights or other inputs");
    else
        printf(
            "every stored layer is within the tolerance: the difference arises in the last layers of '%s'\n",
            output);
    if (divergence.last_good.node)
        printf("last layer within the tolerance: %s, relative error %.3g\n",
               check_describe_node(divergence.last_good.node, &session->arena), divergence.last_good.error);
    return true;
}

/* NaNs that both sides have agree, so without this a model that computes nothing else would pass in silence.
 */
static bool warn_of_non_finite_reference(struct session *session, const struct ports *reference)
{
    for (size_t i = 0; i < reference->count; i++) {
        struct tensor_range range = tensor_range(&reference->values[i]);
        if (!range.has_nan && !range.has_infinity)
            continue;
        const struct node *node;
        struct subject subject = subject_of(session);
        if (!locate_non_finite(&subject, range.has_nan, &node))
            return false;
        diag_warning(session->diag, "output '%s' holds %s in the float64 reference too, first in %s",
                     reference->names[i], range.has_nan ? "NaN" : "infinity",
                     node ? check_describe_node(node, &session->arena) : "the output itself");
        break;
    }
    return true;
}

bool command_check(struct session *session)
{
    const struct options *options = session->options;
    if (!session_open(session))
        return false;
    bool from_files = options->expected.count > 0;
    if (!from_files && session_is_training(session))
        return check_training(session);
    struct ports expected = ports_like(&session->outputs, &session->arena);
    if (from_files)
        session_cut_rows(session, &expected);
    if (from_files &&
        !(ports_read(&expected, &options->expected, READ_EXPECTED, &session->arena, session->diag) &&
          ports_require(&session->inputs, session->diag)))
        return false;
    if (!session_choose_target(session, true) || !session_run_once(session))
        return false;
    if (!from_files &&
        !(session_reference(session, &expected) && warn_of_non_finite_reference(session, &expected)))
        return false;

    printf("%s, %s in %s on %s, against %s\n", session->plan->model,
           session->plan->eager ? "eager" : "compiled", session->plan->precision, session_device(session),
           from_files ? "the expected files" : "the float64 reference");
    struct ports whole = session->outputs;
    if (session_has_ranges(session)) /* whose further runs have all of the padding */
        session->outputs.values =
            arena_copy(&session->arena, whole.values, whole.count * sizeof *whole.values);
    session_cut_rows(session, &expected);
    session_cut_rows(session, &session->outputs);
    const char *failed = compare_outputs(session, &expected);
    session->outputs = whole;
    if (!failed && !from_files && session->outputs.count && !check_other_inputs(session, &failed))
        return false;
    if (!failed)
        return true;
    if (session->graph && !explain_failure(session, failed))
        return false;
    return diag_error(session->diag, "the check failed: output '%s' is outside the tolerance", failed);
}
