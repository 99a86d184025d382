/* An address has the block's number above its offset. A block that nobody holds keeps its bytes until another
 * needs the room, and then hands over its pages, since new ones cost more than most blocks take to fill. */
#include "base/deferred.h"

#include "base/bulk.h"

#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { OFFSET_BITS = 35, MOST_BLOCKS = 1 << (DEFERRED_BIT - OFFSET_BITS) };

struct pages {
    char *bytes;
    size_t size;
};

struct block {
    size_t number, size;
    deferred_fill *fill;
    const void *context;

    /* Under the lock. */
    struct pages pages;
    bool is_filled;
    int n_holders;
    uint64_t last_use;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t block_filled = PTHREAD_COND_INITIALIZER;
static LIST(struct block *) blocks; /* by number; NULL where that is free */
static size_t first_free;
static uint64_t n_uses;

static void unmap(struct pages pages)
{
    if (pages.bytes)
        munmap(pages.bytes, pages.size);
}

static void destroy(void *object)
{
    struct block *block = object;
    pthread_mutex_lock(&lock);
    assert(!block->n_holders);
    blocks.items[block->number] = NULL;
    first_free = MIN(first_free, block->number);
    pthread_mutex_unlock(&lock);
    unmap(block->pages);
}

void *deferred_create(size_t size, deferred_fill *fill, const void *context, struct arena *arena)
{
    struct block *block = arena_allocate(arena, 1, sizeof *block);
    pthread_mutex_lock(&lock);
    while (first_free < blocks.count && blocks.items[first_free])
        first_free++;
    if (first_free == MOST_BLOCKS || size >> OFFSET_BITS)
        out_of_memory();
    if (first_free == blocks.count)
        LIST_PUSH(blocks, NULL);
    *block = (struct block){first_free, MAX(size, 1), fill, context};
    blocks.items[block->number] = block;
    pthread_mutex_unlock(&lock);
    arena_adopt(arena, block, destroy);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return (void *)((uintptr_t)1 << DEFERRED_BIT | block->number << OFFSET_BITS);
}

static struct block *block_at(const void *address)
{
    return blocks.items[(uintptr_t)address >> OFFSET_BITS & (MOST_BLOCKS - 1)];
}

static struct pages take_pages(struct block *block)
{
    struct pages pages = block->pages;
    block->pages = (struct pages){0};
    block->is_filled = false;
    return pages;
}

static struct block *older(struct block *a, struct block *b)
{
    return a && a->last_use < b->last_use ? a : b;
}

/* The idle blocks and the new one stay within half of what weights may keep in memory. */
static struct pages find_pages(size_t size)
{
    for (;;) {
        struct block *oldest = NULL, *fitting = NULL;
        size_t idle = 0;
        for (size_t i = 0; i < blocks.count; i++) {
            struct block *block = blocks.items[i];
            if (!block || block->n_holders || !block->pages.bytes)
                continue;
            idle += block->pages.size;
            oldest = older(oldest, block);
            if (block->pages.size >= size && block->pages.size / 2 <= size)
                fitting = older(fitting, block);
        }
        if (!oldest || (double)(idle + size) <= bulk_memory_limit() / 2)
            break;
        if (fitting)
            return take_pages(fitting);
        unmap(take_pages(oldest));
    }
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        out_of_memory();
    madvise(bytes, size, MADV_HUGEPAGE);
    return (struct pages){bytes, size};
}

void *deferred_hold(const void *address)
{
    if (!is_deferred(address))
        return (void *)address;
    pthread_mutex_lock(&lock);
    struct block *block = block_at(address);
    block->n_holders++;
    if (!block->pages.bytes) {
        block->pages = find_pages(block->size);
        pthread_mutex_unlock(&lock);
        block->fill(block->context, block->pages.bytes);
        pthread_mutex_lock(&lock);
        block->is_filled = true;
        pthread_cond_broadcast(&block_filled);
    }
    while (!block->is_filled)
        pthread_cond_wait(&block_filled, &lock);
    pthread_mutex_unlock(&lock);
    return block->pages.bytes + ((uintptr_t)address & (((uintptr_t)1 << OFFSET_BITS) - 1));
}

void deferred_release(const void *address)
{
    if (!is_deferred(address))
        return;
    pthread_mutex_lock(&lock);
    struct block *block = block_at(address);
    block->n_holders--;
    block->last_use = ++n_uses;
    pthread_mutex_unlock(&lock);
}
