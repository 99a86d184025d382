/* Blocks of bytes that are computed whenever they are read, and so take no room in between. The address of
 * one cannot be dereferenced. It serves for offsets and as an identity, and deferred_hold turns it into real
 * memory. Threads may share a block. */
#ifndef BASE_DEFERRED_H
#define BASE_DEFERRED_H

#include "base/memory.h"

#include <stdbool.h>

/* Writes all of a block's bytes, the same each time. It may read other blocks. */
typedef void deferred_fill(const void *context, void *bytes);

/* The block lasts until the arena is released, and so must the context and all that `fill` reads. */
void *deferred_create(size_t size, deferred_fill *fill, const void *context, struct arena *arena);

/* No process has memory at an address with this bit. */
enum { DEFERRED_BIT = 54 };

static inline bool is_deferred(const void *address)
{
    return (uintptr_t)address >> DEFERRED_BIT == 1;
}

/* Where the byte at this address can be read, with all of its block, until deferred_release gets the same
 * address. Any other address stays as it is. */
void *deferred_hold(const void *address);
void deferred_release(const void *address);

#endif
