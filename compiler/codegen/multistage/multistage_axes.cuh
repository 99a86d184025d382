/* What the axes of multistage_kernel.cuh stand for.
 *
 *     WINDOWS             rows of a          rows of b           K
 *     0, none             a matrix's         a matrix's
 *     1, forward          pixels of y        filters             taps and channels of x
 *     2, data gradient    pixels of x        channels of x       taps and channels of y
 *     3, filter gradient  filters            taps and channels   pixels of y
 *
 * One operand, the image, is then read through windows. With a stride, a data gradient's pixels fall into
 * PHASES_H x PHASES_W phases by their remainders. Only every stride-th tap reaches a phase, so each is a
 * smaller convolution of its own, without a stride.
 *
 * Given
 *     IMAGE_H, IMAGE_W, IMAGE_STRIDE, LINE_STRIDE, PIXEL_STRIDE, CHANNELS    the image, and a tap's part of K
 *     GRID_H, GRID_W, STEP_H, STEP_W        the windows in an image or a phase, and how far apart they are
 *     WINDOW_H, WINDOW_W, TAP_H, TAP_W      the filter, and how far apart its taps read; negative to flip it
 *     PAD_H, PAD_W
 *     RESULT_H, RESULT_W, FILTER_LINE, FILTER_TAP    of a data gradient: its size, and the filter's strides
 */

enum { NO_WINDOWS, FORWARD, DATA_GRADIENT, FILTER_GRADIENT };

enum {
    PHASES = PHASES_H * PHASES_W,
    MOST_TAPS_ACROSS = (WINDOW_W + PHASES_W - 1) / PHASES_W,
    FEWER_TAPS_ACROSS = MOST_TAPS_ACROSS > 1 ? MOST_TAPS_ACROSS - 1 : 1,
    OUTSIDE = -(1 << 30)
};

typedef struct {
    int k;
    int y, x;                     /* its first pixel in the result */
    int top, left;                /* where that pixel's first tap reads the image */
    int first_r, first_s, across; /* that tap, and the taps in a line of the filter */
} phase;

DEVICE phase phase_of(unsigned index)
{
    phase of = {K, 0, 0, -PAD_H, -PAD_W, 0, 0, WINDOW_W};
    if (WINDOWS != DATA_GRADIENT)
        return of;
    of.y = index / PHASES_W, of.x = index % PHASES_W;
    of.top = (of.y + PAD_H) / PHASES_H, of.first_r = (of.y + PAD_H) % PHASES_H;
    of.left = (of.x + PAD_W) / PHASES_W, of.first_s = (of.x + PAD_W) % PHASES_W;
    of.across = (WINDOW_W - of.first_s + PHASES_W - 1) / PHASES_W;
    of.k = (WINDOW_H - of.first_r + PHASES_H - 1) / PHASES_H * of.across * CHANNELS;
    return of;
}

/* What an index along one axis adds to an element's offset, and to its place in the image. Past the axis's
 * end y is OUTSIDE. Offsets wrap around, which only those of elements that do not exist can notice. */
typedef struct {
    unsigned offset;
    int y, x;
} part;

DEVICE part image_part(unsigned offset, int y, int x)
{
    part made = {offset + (unsigned)y * LINE_STRIDE + (unsigned)x * PIXEL_STRIDE, y, x};
    return made;
}

DEVICE part window_part(unsigned index, const phase *of)
{
    return image_part(index / (GRID_H * GRID_W) * IMAGE_STRIDE,
                      (int)(index / GRID_W % GRID_H) * STEP_H + of->top,
                      (int)(index % GRID_W) * STEP_W + of->left);
}

/* Its channel, and its tap as y and x. Where a tile never spans two taps, its threads share the divisions. */
DEVICE part split_taps(unsigned first, unsigned within, int tile, const phase *of)
{
    const unsigned index = CHANNELS % tile ? first + within : first, tap = index / CHANNELS;
    const unsigned r = of->across == MOST_TAPS_ACROSS ? tap / MOST_TAPS_ACROSS : tap / FEWER_TAPS_ACROSS;
    part made = {index % CHANNELS + (CHANNELS % tile ? 0 : within), (int)r, (int)(tap - r * of->across)};
    return made;
}

DEVICE part tap_part(unsigned first, unsigned within, int tile, const phase *of)
{
    const part tap = split_taps(first, within, tile, of);
    return image_part(tap.offset, tap.y * TAP_H, tap.x * TAP_W);
}

DEVICE part filter_part(unsigned first, unsigned within, const phase *of)
{
    const part tap = split_taps(first, within, TILE_K, of);
    part made = {tap.offset * B_K + (unsigned)(of->first_r + tap.y * PHASES_H) * FILTER_LINE +
                 (unsigned)(of->first_s + tap.x * PHASES_W) * FILTER_TAP};
    return made;
}

DEVICE int is_image(int operand)
{
    return WINDOWS != NO_WINDOWS && operand == (WINDOWS == FILTER_GRADIENT ? B : A);
}

/* `first` is the tile's. */
DEVICE part row_part(int operand, unsigned first, unsigned within, const phase *of)
{
    const unsigned index = first + within, count = operand == A ? ROWS : COLUMNS;
    part made = {index * (operand == A ? A_ROW : B_ROW)};
    if (is_image(operand))
        made = operand == A ? window_part(index, of) : tap_part(first, within, TILE_COLUMNS, of);
    if (count % (operand == A ? TILE_ROWS : TILE_COLUMNS) && index >= count)
        made.y = OUTSIDE;
    return made;
}

DEVICE part k_part(int operand, unsigned first, unsigned within, const phase *of)
{
    part made = {(first + within) * (operand == A ? A_K : B_K)};
    if (is_image(operand))
        made = operand == A ? tap_part(first, within, TILE_K, of) : window_part(first + within, of);
    else if (WINDOWS == DATA_GRADIENT)
        made = filter_part(first, within, of);
    if ((PHASES > 1 ? CHANNELS : K) % TILE_K && (int)(first + within) >= of->k)
        made.y = OUTSIDE;
    return made;
}

/* False in the padding, and past an axis's end. */
DEVICE int exists(int operand, part row, part k)
{
    return is_image(operand) ? (unsigned)(row.y + k.y) < IMAGE_H && (unsigned)(row.x + k.x) < IMAGE_W
                             : (row.y | k.y) == 0;
}

/* The row of y that a row of a gives, or -1. */
DEVICE int result_row(unsigned row, const phase *of)
{
    if (ROWS % TILE_ROWS && row >= ROWS)
        return -1;
    if (PHASES == 1)
        return row;
    const unsigned y = row / GRID_W % GRID_H * PHASES_H + of->y, x = row % GRID_W * PHASES_W + of->x;
    return y < RESULT_H && x < RESULT_W ? (int)((row / (GRID_H * GRID_W) * RESULT_H + y) * RESULT_W + x) : -1;
}
