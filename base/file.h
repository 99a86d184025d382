/* Whole files: mapped for reading, and written completely or not at all. */
#ifndef BASE_FILE_H
#define BASE_FILE_H

#include "base/diag.h"
#include "base/memory.h"

struct bytes {
    const void *data;
    size_t size;
};

bool bytes_start_with(struct bytes bytes, const char *text);

/* The file's content, valid until the arena is released. Regular files are mapped; pipes are read. */
bool file_map(const char *path, struct arena *arena, struct bytes *content, struct diag *diag);
/* The same as a copy, which nothing that later happens to the file can change. */
bool file_read(const char *path, struct arena *arena, struct bytes *content, struct diag *diag);

/* Writes the pieces to a temporary file beside `path` and renames it, so that a failure or a kill leaves the
 * old file as it was. `durable` also flushes to the disk first. Devices and pipes are written in place. */
bool file_write(const char *path, const struct bytes *pieces, size_t n_pieces, bool durable,
                struct diag *diag);

/* A durable file_write in steps, for a piece that is too large to hold. file_start opens a file without a
 * name beside `path`, which the caller closes, or gives -1 where there can be none. file_finish adds all the
 * pieces but `written`, which is in its place by then, and is read only if the file cannot be given a name.
 */
int file_start(const char *path);
bool file_write_at(int file, const char *path, size_t offset, struct bytes bytes, struct diag *diag);
bool file_finish(int file, const char *path, const struct bytes *pieces, size_t n_pieces,
                 const struct bytes *written, struct diag *diag);

/* Like mkdir -p. The last folder, if it is new, gets `mode` less the umask. */
bool file_make_directory(const char *path, unsigned mode, struct diag *diag);

#endif
