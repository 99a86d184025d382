#include "base/file.h"

#include "base/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* A stream is held in memory, so one without an end must be stopped before the machine is. */
enum { MAX_STREAM_GIB = 4, MAX_LINKS = 40, WRITE_BYTES = 16 << 20 };

bool bytes_start_with(struct bytes bytes, const char *text)
{
    return bytes.size >= strlen(text) && !memcmp(bytes.data, text, strlen(text));
}

/* The static functions that return an int give 0 or an errno value. */

static int read_stream(int file, struct arena *arena, struct bytes *content)
{
    char *data = NULL;
    size_t size = 0, capacity = 0;
    int error = 0;
    for (ssize_t count = 1; count && !error;) {
        if (size == capacity) {
            capacity = capacity ? 2 * capacity : 65536;
            bool too_long = capacity > (uint64_t)MAX_STREAM_GIB << 30;
            char *larger = too_long ? NULL : realloc(data, capacity);
            if (!larger) {
                error = too_long ? EFBIG : ENOMEM;
                break;
            }
            data = larger;
        }
        count = read(file, data + size, capacity - size);
        if (count > 0)
            size += (size_t)count;
        else if (count < 0 && errno != EINTR)
            error = errno;
    }
    if (error) {
        free(data);
        return error;
    }
    arena_adopt(arena, data, free);
    *content = (struct bytes){data, size};
    return 0;
}

/* A file that shrinks meanwhile is left for its reader to refuse. */
static int read_regular(int file, size_t size, struct arena *arena, struct bytes *content)
{
    char *data = malloc(size);
    if (!data)
        return ENOMEM;
    arena_adopt(arena, data, free);
    size_t done = 0;
    for (ssize_t count = 1; count && done < size; done += count < 0 ? 0 : (size_t)count)
        if ((count = read(file, data + done, size - done)) < 0 && errno != EINTR)
            return errno;
    *content = (struct bytes){data, done};
    return 0;
}

static int read_content(int file, const char *path, bool may_map, struct arena *arena, struct bytes *content)
{
    struct stat status;
    if (fstat(file, &status))
        return errno;
    if (!S_ISREG(status.st_mode) || !status.st_size)
        return read_stream(file, arena, content);
    if (!may_map)
        return read_regular(file, (size_t)status.st_size, arena, content);
    const void *data = mapping_create(file, &status, path, arena);
    if (!data)
        return errno == ENODEV ? read_stream(file, arena, content) : errno;
    *content = (struct bytes){data, (size_t)status.st_size};
    return 0;
}

static bool open_content(const char *path, bool may_map, struct arena *arena, struct bytes *content,
                         struct diag *diag)
{
    *content = (struct bytes){0};
    diag_file_read(diag, path);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    int error = file < 0 ? errno : read_content(file, path, may_map, arena, content);
    if (file >= 0)
        close(file);
    if (error == EFBIG)
        return diag_error(diag, "cannot read %s: a stream must be shorter than %d GiB", path, MAX_STREAM_GIB);
    return !error || diag_error(diag, "cannot read %s: %s", path, strerror(error));
}

bool file_map(const char *path, struct arena *arena, struct bytes *content, struct diag *diag)
{
    return open_content(path, true, arena, content, diag);
}

bool file_read(const char *path, struct arena *arena, struct bytes *content, struct diag *diag)
{
    return open_content(path, false, arena, content, diag);
}

struct writing {
    const struct bytes *pieces;
    size_t n_pieces;
    bool durable;
    const struct stat *old;      /* of the file that is replaced, or NULL */
    const struct bytes *written; /* the piece that `started` has already, or NULL */
    int started;
};

static int write_bytes(int file, struct bytes bytes, bool durable)
{
    for (size_t done = 0; done < bytes.size;) {
        ssize_t count = write(file, (const char *)bytes.data + done, MIN(bytes.size - done, WRITE_BYTES));
        if (durable && count == WRITE_BYTES) /* the disk starts while the rest is copied */
            sync_file_range(file, 0, 0, SYNC_FILE_RANGE_WRITE);
        if (count > 0)
            done += (size_t)count;
        else if (!count || errno != EINTR)
            return count ? errno : EIO;
    }
    return 0;
}

static int write_content(int file, const struct writing *writing)
{
    if (writing->old)
        fchmod(file, writing->old->st_mode & 0777); /* some file systems have no modes */
    for (size_t i = 0; i < writing->n_pieces; i++) {
        struct bytes piece = writing->pieces[i];
        bool is_there = writing->written == &writing->pieces[i] && file == writing->started;
        if (is_there && lseek(file, (off_t)piece.size, SEEK_CUR) < 0)
            return errno;
        int error = is_there ? 0 : write_bytes(file, piece, writing->durable);
        if (error)
            return error;
    }
    return writing->durable && fsync(file) && errno != EINVAL ? errno : 0;
}

static int write_path(const char *path, int flags, const struct writing *writing)
{
    int file = open(path, O_WRONLY | O_CLOEXEC | flags, 0666);
    if (file < 0)
        return errno;
    int error = write_content(file, writing);
    return close(file) && !error ? errno : error;
}

static int write_and_link(int file, const char *path, const struct writing *writing)
{
    char link[64];
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    int error = lseek(file, 0, SEEK_SET) ? errno : write_content(file, writing);
    return !error && linkat(AT_FDCWD, link, AT_FDCWD, path, AT_SYMLINK_FOLLOW) ? ENOTSUP : error;
}

/* The file gets its name only when it is whole, so a kill leaves nothing behind. ENOTSUP where that cannot be
 * done. */
static int write_unnamed(const char *folder, const char *path, const struct writing *writing)
{
    if (writing->written)
        return write_and_link(writing->started, path, writing);
    int file = open(folder, O_WRONLY | O_CLOEXEC | O_TMPFILE, 0666);
    if (file < 0)
        return ENOTSUP;
    int error = write_and_link(file, path, writing);
    return close(file) && !error ? errno : error;
}

/* With its final slash. */
static const char *folder_of(const char *path, struct arena *arena)
{
    const char *slash = strrchr(path, '/');
    return slash ? arena_copy(arena, path, (size_t)(slash - path) + 1) : "./";
}

/* A symbolic link is written through, not replaced, even when its target does not exist yet. */
static const char *follow_links(const char *path, struct arena *arena)
{
    char target[PATH_MAX];
    for (int i = 0; i < MAX_LINKS; i++) {
        ssize_t length = readlink(path, target, sizeof target);
        if (length <= 0)
            break;
        path =
            arena_format(arena, "%s%.*s", *target == '/' ? "" : folder_of(path, arena), (int)length, target);
    }
    return path;
}

static void flush_folder(const char *folder)
{
    int file = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (file >= 0) {
        fsync(file);
        close(file);
    }
}

static int replace_file(const char *path, const struct writing *writing)
{
    static atomic_uint serial;
    struct arena arena = {0};
    path = follow_links(path, &arena);
    const char *folder = folder_of(path, &arena), *temporary;
    int error;
    do {
        temporary = arena_format(&arena, "%s.mpc-%d-%u.tmp", folder, getpid(), atomic_fetch_add(&serial, 1));
        error = write_unnamed(folder, temporary, writing);
        if (error == ENOTSUP)
            error = write_path(temporary, O_CREAT | O_EXCL, writing);
    } while (error == EEXIST);
    if (!error && rename(temporary, path))
        error = errno;
    if (error)
        unlink(temporary);
    else if (writing->durable)
        flush_folder(folder);
    arena_release(&arena);
    return error;
}

static bool report_writing(const char *path, int error, struct diag *diag)
{
    return !error || diag_error(diag, "cannot write %s: %s", path, strerror(error));
}

static bool write_file(const char *path, struct writing writing, struct diag *diag)
{
    struct stat old;
    int error;
    if (stat(path, &old)) {
        error = errno == ENOENT ? replace_file(path, &writing) : errno;
    } else if (!S_ISREG(old.st_mode)) {
        error = write_path(path, 0, &writing);
    } else {
        writing.old = &old;
        error = access(path, W_OK) && errno != ENOENT ? errno : replace_file(path, &writing);
    }
    return report_writing(path, error, diag);
}

bool file_write(const char *path, const struct bytes *pieces, size_t n_pieces, bool durable,
                struct diag *diag)
{
    return write_file(path, (struct writing){pieces, n_pieces, durable}, diag);
}

int file_start(const char *path)
{
    struct stat old;
    if (!stat(path, &old) && !S_ISREG(old.st_mode))
        return -1;
    struct arena arena = {0};
    int file = open(folder_of(follow_links(path, &arena), &arena), O_RDWR | O_CLOEXEC | O_TMPFILE, 0666);
    arena_release(&arena);
    return file;
}

bool file_write_at(int file, const char *path, size_t offset, struct bytes bytes, struct diag *diag)
{
    return report_writing(
        path, lseek(file, (off_t)offset, SEEK_SET) < 0 ? errno : write_bytes(file, bytes, true), diag);
}

bool file_finish(int file, const char *path, const struct bytes *pieces, size_t n_pieces,
                 const struct bytes *written, struct diag *diag)
{
    return write_file(path, (struct writing){pieces, n_pieces, true, NULL, written, file}, diag);
}

static int make_one_directory(const char *path, unsigned mode)
{
    if (!mkdir(path, mode))
        return 0;
    int error = errno;
    struct stat status;
    if (stat(path, &status))
        return error;
    return S_ISDIR(status.st_mode) ? 0 : ENOTDIR;
}

bool file_make_directory(const char *path, unsigned mode, struct diag *diag)
{
    int error = make_one_directory(path, mode);
    if (error == ENOENT && *path) {
        struct arena arena = {0};
        error = 0;
        for (const char *slash = path; !error && (slash = strchr(slash + 1, '/')) && slash[1];)
            error = make_one_directory(arena_copy(&arena, path, (size_t)(slash - path)), 0777);
        error = error ? error : make_one_directory(path, mode);
        arena_release(&arena);
    }
    return !error || diag_error(diag, "cannot create the folder %s: %s", path, strerror(error));
}
