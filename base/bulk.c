#include "base/bulk.h"

#include <fcntl.h>
#include <limits.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

/* A process may have only so many mappings, so small blocks get none. */
enum { DEFAULT_MEMORY_MB = 2048, SMALLEST_FILE = 256 << 10 };

struct block {
    size_t size; /* with this header */
    bool in_file;
    alignas(max_align_t) char data[];
};

static atomic_size_t bytes_in_memory, largest_file;

static struct block *block_of(void *data)
{
    return (struct block *)((char *)data - offsetof(struct block, data));
}

double bulk_memory_limit(void)
{
    const char *text = getenv("MPC_WEIGHTS_MEMORY_MB");
    char *end = NULL;
    double given = text ? strtod(text, &end) : 0;
    return (text && end != text && !*end ? given : DEFAULT_MEMORY_MB) * 0x1p20;
}

bool bulk_fits(size_t size)
{
    return size < SMALLEST_FILE || (double)bytes_in_memory + (double)size <= bulk_memory_limit();
}

/* The plan may have to go to the same disk, and its weights are one of these files. */
static bool leaves_room(int file, size_t size)
{
    struct statvfs disk;
    return !fstatvfs(file, &disk) && (double)disk.f_bavail * (double)disk.f_frsize >=
                                         (double)size + (double)(size > largest_file ? size : largest_file);
}

/* /tmp is often memory itself. The blocks are reserved now, since a full disk would be a SIGBUS later. */
static struct block *map_new_file(size_t size)
{
    const char *folder = getenv("TMPDIR");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/mpc-XXXXXX", folder && *folder ? folder : "/var/tmp");
    int file = mkostemp(path, O_CLOEXEC);
    if (file < 0)
        return NULL;
    unlink(path);
    void *data = leaves_room(file, size) && !posix_fallocate(file, 0, (off_t)size)
                     ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                     : MAP_FAILED;
    close(file);
    return data == MAP_FAILED ? NULL : data;
}

void *bulk_allocate(size_t size)
{
    if (size > SIZE_MAX / 4)
        return NULL;
    size += sizeof(struct block);
    struct block *mapped = bulk_fits(size) ? NULL : map_new_file(size),
                 *block = mapped ? mapped : calloc(1, size);
    if (!block)
        return NULL;
    block->size = size;
    block->in_file = mapped != NULL;
    if (!mapped)
        atomic_fetch_add(&bytes_in_memory, size);
    else if (size > largest_file)
        largest_file = size;
    return block->data;
}

void *bulk_grow(void *data, size_t size)
{
    void *larger = bulk_allocate(size);
    if (larger && data) {
        memcpy(larger, data, block_of(data)->size - sizeof(struct block));
        bulk_free(data);
    }
    return larger;
}

void bulk_free(void *data)
{
    if (!data)
        return;
    struct block *block = block_of(data);
    if (block->in_file) {
        munmap(block, block->size);
        return;
    }
    atomic_fetch_sub(&bytes_in_memory, block->size);
    free(block);
}
