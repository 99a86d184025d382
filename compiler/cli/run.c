/* mpc run PLAN|MODEL */
#include "base/file.h"
#include "base/mapping.h"
#include "compiler/cli/commands.h"
#include "compiler/cli/outputs.h"
#include "frontend/files/npy.h"

#include <string.h>

/* An output's name is the model's to choose, so '/' is escaped as in a URL: the file stays in the folder, and
 * different names keep different files. */
static const char *output_path(struct session *session, const char *name)
{
    const char *folder = session->options->output_dir;
    struct text path = {0};
    if (folder)
        text_format(&path, "%s%s", folder, path_ends_with(folder, "/") ? "" : "/");
    for (size_t length; *name; name += length) {
        uint32_t code;
        length = utf8_decode(name, SIZE_MAX, &code);
        if (!length || is_control_character(code) || code == '/' || code == '%') {
            text_format(&path, "%%%02X", (unsigned char)*name);
            length = 1;
        } else {
            text_append(&path, name, length);
        }
    }
    const char *kept = arena_format(&session->arena, "%s.npy", text_string(&path));
    text_release(&path);
    return kept;
}

static bool is_finite(const struct tensor *tensor)
{
    if (!dtype_is_float(tensor->type.dtype))
        return true;
    struct tensor_range range = tensor_range(tensor);
    return !range.has_nan && !range.has_infinity;
}

static const char *find_remedy(struct session *session)
{
    const struct ports *inputs = &session->inputs;
    for (size_t i = 0; i < inputs->count; i++)
        if (!is_finite(&inputs->values[i]))
            return arena_format(&session->arena, "so does input '%s'", inputs->names[i]);
    const char *precision = session->plan ? session->plan->precision : "";
    if (!strcmp(precision, "fp16"))
        return "if values passed FP16's range, compile with --precision auto. `mpc check MODEL --input ...` "
               "names the "
               "first such layer";
    return "`mpc check MODEL --input ...` names the first such layer";
}

/* The model chooses the name, so an output `y` may meet the user's own y.npy. */
static bool keep_foreign_array(struct session *session, const char *path)
{
    return npy_was_written_here(path) || outputs_keep(session, &(struct kept_file){path, ""}, 1);
}

/* The output that gives the true shape of this one, or NULL. */
static const struct tensor *counts_of(struct session *session, const struct ports *outputs, size_t index)
{
    const char *name = arena_format(&session->arena, "%s.counts", outputs->names[index]);
    struct type shape = {DTYPE_I64, 1, {outputs->values[index].type.rank}};
    for (size_t i = index; i < outputs->count; i++)
        if (!strcmp(outputs->names[i], name) && outputs->values[i].type.dtype == DTYPE_I64 &&
            type_same_shape(&outputs->values[i].type, &shape))
            return &outputs->values[i];
    return NULL;
}

/* Drops the padding of the outputs whose shapes depend on the data. Their files need no counts. */
static void cut_to_counts(struct session *session, struct ports *outputs, bool *is_counts)
{
    for (size_t i = 0; i < outputs->count; i++) {
        const struct tensor *counts = counts_of(session, outputs, i);
        int64_t *dims = outputs->values[i].type.dims;
        for (int axis = 0; counts && axis < outputs->values[i].type.rank; axis++)
            dims[axis] = MAX(MIN(dims[axis], tensor_integer_at(counts, axis)), 0);
        if (counts)
            is_counts[counts - outputs->values] = true;
    }
}

static bool write_outputs(struct session *session, struct ports *outputs)
{
    bool *is_counts = arena_allocate(&session->arena, outputs->count, sizeof *is_counts);
    session_cut_rows(session, outputs);
    cut_to_counts(session, outputs, is_counts);
    const char *folder = session->options->output_dir;
    if (!mappings_check_all(session->diag) || (folder && !file_make_directory(folder, 0777, session->diag)))
        return false;
    for (size_t i = 0; i < outputs->count; i++) {
        if (is_counts[i])
            continue;
        const struct tensor *value = &outputs->values[i];
        const char *path = output_path(session, outputs->names[i]);
        if (!keep_foreign_array(session, path) || !npy_write(path, value, session->diag))
            return false;
        printf("%s: %s\n", path, type_name(&value->type).text);
        if (!is_finite(value))
            diag_warning(session->diag, "output '%s' holds non-finite values (%s); %s", outputs->names[i],
                         tensor_range(value).has_nan ? "NaN" : "infinity", find_remedy(session));
    }
    return true;
}

bool command_run(struct session *session)
{
    if (!session_open_noting_files(session) || !ports_require(&session->inputs, session->diag))
        return false;
    for (size_t i = 0; i < session->outputs.count; i++)
        if (!output_check_content(session, output_path(session, session->outputs.names[i]), OUTPUT_ARRAY))
            return false;
    if (session->options->reference) {
        struct ports reference;
        return session_reference(session, &reference) && write_outputs(session, &reference);
    }
    if (!session_choose_target(session, true) || !session_run_once(session))
        return false;
    session_report_fallbacks(session);
    return write_outputs(session, &session->outputs);
}
