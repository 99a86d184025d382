/* Entry points. A model runs once for each, and only the chosen entry's body is part of that run. */
#include "frontend/language/interpreter.h"
#include "frontend/language/program.h"
#include "frontend/source.h"

#include <string.h>
#include <sys/stat.h>

/* A pipe can be read only once. Errors are left to the run that builds the model. */
void program_list_entries(const char *path, struct arena *arena, entry_list *entries)
{
    struct stat status;
    if (stat(path, &status) || !S_ISREG(status.st_mode))
        return;
    struct diag quiet = {0};
    struct syntax_pool pool = {0};
    size_t bytes = 0;
    const struct source_file *file = source_read(path, &pool.arena, &bytes, &quiet);
    const struct syntax *body =
        file && strstr(file->text, "entry") ? syntax_parse(file, &pool, &quiet) : NULL;
    FOR_EACH (statement, body ? body->items : (struct sequence){0})
        if (statement->kind == SYNTAX_ENTRY)
            LIST_PUSH(*entries, arena_format(arena, "%s", statement->name->text));
    syntax_pool_release(&pool);
    diag_clear(&quiet);
}

bool declare_entry(struct interpreter *in, const struct syntax *statement)
{
    const char *name = statement->name->text, *chosen = in->options->entry;
    struct meaning *meaning = meaning_of(in, statement->name);
    if (!in->model_path || strcmp(statement->location.file->path, in->model_path) != 0)
        return reject(in, "'entry' must be in the model's own file, not in one that it includes");
    if (!is_inference(in))
        return reject(in,
                      "a model with entry points is for inference; write the one to train without 'entry'");
    if (meaning->is_entry)
        return reject(in, "the entry '%s' is declared twice", name);
    meaning->is_entry = true;
    if (!chosen && in->graph->entry)
        return reject(in,
                      "a model with several entry points must be a regular file, which can be read for each");
    if (chosen && strcmp(name, chosen) != 0)
        return true;
    in->graph->entry = arena_format(&in->graph->arena, "%s", name);
    return execute(in, statement->body);
}

void note_read_settings(struct interpreter *in)
{
    for (size_t i = 0; in->options->is_read && i < in->options->n_settings; i++) {
        const char *name = in->options->settings[i].name;
        in->options->is_read[i] |= meaning_of(in, symbol_intern(&in->pool, name, strlen(name)))->is_read;
    }
}
