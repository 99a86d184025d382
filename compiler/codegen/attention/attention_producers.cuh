/* The producer warps of attention_kernel.cuh. One lane of each runs these. */

DEVICE void load_tile(stage to, map_handle map, int panels, int panel_bytes, map_place at)
{
    mbarrier_wait(to.empty, to.parity ^ 1);
    mbarrier_arrive_expecting(to.full, panels * panel_bytes);
    FOR_UNROLLED (panel, panels)
        tma_load_4d(to.data + panel * panel_bytes, map, to.full, 0, 64 * panel, at.row, at.head, at.entry);
}

DEVICE void produce_keys_and_values(const context *given, map_handle keys, map_handle values)
{
#pragma unroll 1
    for (unsigned wave = 0, uses = 0; wave < count_items(given); wave++) {
        work_item item = item_at(given, wave);
#pragma unroll 1
        for (int tile = 0; tile < item.key_tiles; tile++, uses++) {
            load_tile(key_stage(uses), keys, KEY_PANELS, KEY_PANEL,
                      PLACE_IN_MAP(given, K, tile * KEYS, item.head));
            load_tile(value_stage(uses), values, VALUE_PANELS, VALUE_PANEL,
                      PLACE_IN_MAP(given, V, tile * KEYS, item.head));
        }
    }
}

DEVICE void produce_queries(const context *given, map_handle queries)
{
#pragma unroll 1
    for (unsigned uses = 0; uses < count_items(given) * QUERY_TILES; uses++) {
        work_item item = item_at(given, uses / QUERY_TILES);
        int tile = item.first_tile + uses % QUERY_TILES, rows = QUERY_COUNT - 64 * tile;
        load_tile(query_stage(uses), queries, KEY_PANELS, QUERY_PANEL,
                  PLACE_IN_MAP(given, Q, first_query(tile, uses / QUERY_TILES), item.head));
        if (PREFETCHES_KEEP && rows > 0)
            tma_prefetch_to_l2(HEAD_OF(given->keep, KEEP, item.head) + (i64)tile * 64 * KEY_COUNT,
                               (rows < 64 ? rows : 64) * KEY_COUNT * 2);
    }
}
