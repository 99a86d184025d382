/* Bytes that are gathered for one part of a file. They stay in memory while base/bulk.h allows it. Beyond
 * that they go straight to their place in the file's next version, which has no name until file_finish. */
#ifndef BASE_SPOOL_H
#define BASE_SPOOL_H

#include "base/file.h"

/* It starts as zeros, but for the first two. */
struct spool {
    const char *path; /* NULL if there is to be no file */
    size_t offset;    /* of the bytes in it */

    size_t size, capacity;
    char *data; /* valid until the next spool_reserve */
    bool in_file;
    int file;
};

/* Makes room for so many bytes in all. */
bool spool_reserve(struct spool *spool, size_t capacity, struct diag *diag);
/* Into such room. Zeros follow, up to a multiple of `alignment`. */
bool spool_append(struct spool *spool, struct bytes bytes, size_t alignment, struct diag *diag);
/* As a durable file_write, where one of the pieces may be the spool's bytes. */
bool spool_finish(const struct spool *spool, const struct bytes *pieces, size_t n_pieces, struct diag *diag);
void spool_release(struct spool *spool);

#endif
