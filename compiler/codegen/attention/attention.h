/* The families for attention's forward step, and the tilings of the one on wgmma. */
#ifndef COMPILER_CODEGEN_ATTENTION_ATTENTION_H
#define COMPILER_CODEGEN_ATTENTION_ATTENTION_H

#include "compiler/codegen/attention/attention_source.h"
#include "compiler/codegen/family.h"

extern const struct kernel_family attention_family, attention_mma_family;

enum { ATTENTION_TILE_QUERIES = 64, ATTENTION_MOST_TILINGS = 12 };

struct attention_tiling {
    int64_t warpgroups;  /* the consumers */
    int64_t keys;        /* in a tile */
    int64_t query_tiles; /* the tiles of queries that one load of the keys serves */

    /* What follows from those. */
    int64_t key_tiles, parts; /* of a head; a part is one work item */
    int64_t stages;           /* of keys and values */
    int64_t queries_ahead;    /* stages of queries for each warpgroup */
    int64_t registers, producer_registers, blocks, shared_bytes;
    double seconds;
};

/* Returns how many there are. */
int attention_tilings(const struct attention_description *attention, const struct target *target,
                      struct attention_tiling tilings[ATTENTION_MOST_TILINGS]);
double attention_estimate_tiling(const struct attention_description *attention,
                                 const struct attention_tiling *tiling, const struct kernel_costs *costs);

#endif
