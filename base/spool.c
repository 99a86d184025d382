#include "base/spool.h"

#include "base/bulk.h"

#include <assert.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static bool refuse_size(size_t size, struct diag *diag)
{
    return diag_error(diag, "out of memory: the plan's weights need %zu bytes", size);
}

static void release_data(const struct spool *spool)
{
    if (spool->in_file)
        munmap(spool->data - spool->offset, spool->offset + spool->capacity);
    else
        bulk_free(spool->data);
}

/* The mapping is for reading only, since a full disk would make a store into it a SIGBUS. */
static bool map_file(struct spool *spool, int file, size_t capacity, struct diag *diag)
{
    char *start = mmap(NULL, spool->offset + capacity, PROT_READ, MAP_SHARED, file, 0);
    if (start == MAP_FAILED)
        return refuse_size(capacity, diag);
    release_data(spool);
    *spool =
        (struct spool){spool->path, spool->offset, spool->size, capacity, start + spool->offset, true, file};
    return true;
}

bool spool_reserve(struct spool *spool, size_t capacity, struct diag *diag)
{
    if (capacity <= spool->capacity)
        return true;
    if (spool->in_file)
        return map_file(spool, spool->file, capacity, diag);
    int file = spool->path && !bulk_fits(capacity) ? file_start(spool->path) : -1;
    if (file >= 0) {
        if (file_write_at(file, spool->path, spool->offset, (struct bytes){spool->data, spool->size}, diag) &&
            map_file(spool, file, capacity, diag))
            return true;
        close(file);
        return false;
    }
    char *larger = bulk_grow(spool->data, capacity);
    if (!larger)
        return refuse_size(capacity, diag);
    spool->data = larger;
    spool->capacity = capacity;
    return true;
}

bool spool_append(struct spool *spool, struct bytes bytes, size_t alignment, struct diag *diag)
{
    size_t start = spool->size, end = start + bytes.size;
    spool->size = (size_t)round_up((int64_t)end, (int64_t)alignment);
    assert(spool->size <= spool->capacity);
    if (!spool->in_file) {
        if (bytes.size)
            memcpy(spool->data + start, bytes.data, bytes.size);
        return true;
    }
    struct bytes last_zero = {"", spool->size > end};
    return file_write_at(spool->file, spool->path, spool->offset + start, bytes, diag) &&
           file_write_at(spool->file, spool->path, spool->offset + spool->size - 1, last_zero, diag);
}

bool spool_finish(const struct spool *spool, const struct bytes *pieces, size_t n_pieces, struct diag *diag)
{
    for (size_t i = 0, offset = 0; spool->in_file && i < n_pieces; offset += pieces[i++].size)
        if (offset == spool->offset && pieces[i].data == spool->data && pieces[i].size == spool->size)
            return file_finish(spool->file, spool->path, pieces, n_pieces, &pieces[i], diag);
    return file_write(spool->path, pieces, n_pieces, true, diag);
}

void spool_release(struct spool *spool)
{
    release_data(spool);
    if (spool->in_file)
        close(spool->file);
}
