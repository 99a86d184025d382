#include "frontend/source.h"

#include <errno.h>
#include <string.h>

enum { MAX_SOURCE_MIB = 64, PIECE_BYTES = 16384 };

/* In pieces, so that a pipe works, and so that an endless or binary file is refused early. */
static bool read_text(FILE *stream, struct location where, struct text *text, size_t *total_bytes,
                      struct diag *diag)
{
    char piece[PIECE_BYTES];
    while (!feof(stream)) {
        size_t size = fread(piece, 1, sizeof piece, stream);
        if (ferror(stream))
            return diag_error(diag, "cannot read %s: %s", where.file->path, strerror(errno));
        if (memchr(piece, 0, size))
            return diag_error_at(diag, where,
                                 "expected a model as UTF-8 text, but the file is binary; an ONNX model's "
                                 "name must end in .onnx");
        *total_bytes += size;
        if (*total_bytes > (size_t)MAX_SOURCE_MIB << 20)
            return diag_error_at(diag, where, "the source is larger than %d MiB, which is the limit",
                                 MAX_SOURCE_MIB);
        text_append(text, piece, size);
    }
    for (size_t i = 0; i < text->length; i++) /* a lone CR ends a line too */
        if (text->bytes[i] == '\r' && (i + 1 == text->length || text->bytes[i + 1] != '\n'))
            text->bytes[i] = '\n';
    return true;
}

const struct source_file *source_read(const char *path, struct arena *arena, size_t *total_bytes,
                                      struct diag *diag)
{
    FILE *stream = fopen(path, "rbe");
    if (!stream) {
        diag_error(diag, "cannot read %s: %s", path, strerror(errno));
        return NULL;
    }
    diag_file_read(diag, path);
    struct source_file *file = arena_allocate(arena, 1, sizeof *file);
    file->path = arena_format(arena, "%s", path);
    struct text text = {0};
    if (read_text(stream, (struct location){file}, &text, total_bytes, diag)) {
        size_t mark = strncmp(text_string(&text), "\xEF\xBB\xBF", 3) ? 0 : 3;
        file->text = arena_copy(arena, text_string(&text) + mark, text.length - mark);
    }
    fclose(stream);
    text_release(&text);
    return file->text ? file : NULL;
}
