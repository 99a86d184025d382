/* The order in which a persistent kernel's GRID blocks take their work items. A head has several, its parts.
 *
 * Heads come in sections, whose keys and values stay in L2: those of SECTION_GROUPS heads of keys. In causal
 * attention, parts differ in length. A section's longest come first, and every other wave is dealt backwards,
 * so that all blocks get about the same work. */

typedef struct {
    int head, rank; /* the longest part has rank 0 */
} head_part;

DEVICE unsigned place_in_wave(unsigned wave)
{
    return CAUSAL && wave % 2 ? GRID - 1 - BLOCK : BLOCK;
}

/* Of this block. */
DEVICE unsigned count_waves(unsigned items)
{
    return items / GRID + (place_in_wave(items / GRID) < items % GRID);
}

DEVICE head_part part_at(unsigned wave, unsigned heads, unsigned section_heads, unsigned parts)
{
    unsigned number = wave * GRID + place_in_wave(wave), within = number % (section_heads * parts);
    unsigned first = number / (section_heads * parts) * section_heads;
    unsigned last_heads = (heads - 1) % section_heads + 1;
    unsigned rank = first + section_heads > heads ? within / last_heads : within / section_heads;
    head_part found = {(int)(first + within - rank * least(heads - first, section_heads)), (int)rank};
    return found;
}
