/* The fallback's GEMMs, convolutions and transposed convolutions, all as one implicit GEMM: rows are the
 * result's pixels, columns its channels, and K runs over taps and input channels. A matmul is the case of one
 * pixel and one tap. Follows fallback_tile.cuh. Given: GEMM_DTYPES, those of any operand. */

/* Operands are positions in the stage's list, and -1 where absent. Strides count elements. */
struct gemm {
    int batch, images, height, width, columns; /* of the result; a batch entry is a group or a matrix */
    int channels, taps_down, taps_across;      /* K is their product */
    int input_height, input_width;
    int stride[2], dilation[2], before[2],
        divisor[2]; /* input = (output * stride + tap * dilation - before) / divisor */
    int x_strides[5], w_strides[5], y_strides[5]; /* batch, then image or filter, channel, row and column */
    int joined, joined_stride;  /* that many groups lie along the diagonal of one block of weights */
    int block[2], zero_taps[2]; /* as in struct conv_attributes */
    int bias, residual, scale, shift, rescale, result, bias_stride, activation;
    int dtypes[7];
};

/* -1 for padding, and for the gaps of a transposed convolution. */
DEVICE int input_coordinate(const struct gemm *gemm, int axis, int output, int tap, int size)
{
    int at = output * gemm->stride[axis] + tap * gemm->dilation[axis] - gemm->before[axis];
    if (gemm->divisor[axis] > 1)
        at = at % gemm->divisor[axis] ? -1 : at / gemm->divisor[axis];
    return at < size ? at : -1;
}

struct pixel {
    int image, row, column;
};

DEVICE struct pixel pixel_of(const struct gemm *gemm, int index)
{
    struct pixel pixel = {index / (gemm->height * gemm->width), index / gemm->width % gemm->height,
                          index % gemm->width};
    return pixel;
}

DEVICE float input_element(const struct gemm *gemm, void **operands, int entry, struct pixel output,
                           struct pixel tap)
{
    int row = input_coordinate(gemm, 0, output.row, tap.row, gemm->input_height);
    int column = input_coordinate(gemm, 1, output.column, tap.column, gemm->input_width);
    if (output.image >= gemm->images || tap.image >= gemm->channels || row < 0 || column < 0)
        return 0;
    const int *strides = gemm->x_strides;
    float x = load_element(operands[0], GEMM_DTYPES, gemm->dtypes[0],
                           entry * strides[0] + output.image * strides[1] + tap.image * strides[2] +
                               row * strides[3] + column * strides[4]);
    if (gemm->scale < 0)
        return x;
    int channel = entry * gemm->channels + tap.image;
    x = x * ((const float *)operands[gemm->scale])[channel] + ((const float *)operands[gemm->shift])[channel];
    return x < 0 ? 0 : x;
}

DEVICE float weight_element(const struct gemm *gemm, void **operands, int entry, int filter, struct pixel tap)
{
    const int *strides = gemm->w_strides;
    return filter >= gemm->columns || tap.image >= gemm->channels
               ? 0
               : load_element(operands[1], GEMM_DTYPES, gemm->dtypes[1],
                              entry * strides[0] + entry % gemm->joined * gemm->joined_stride +
                                  filter * strides[1] + tap.image * strides[2] + tap.row * strides[3] +
                                  tap.column * strides[4]);
}

DEVICE int is_zero_tap(const struct gemm *gemm, struct pixel tap)
{
    const int *block = gemm->block;
    return block[0] &&
           ((tap.row == gemm->taps_down - 1 &&
             tap.image / block[1] % block[0] >= block[0] - gemm->zero_taps[0]) ||
            (tap.column == gemm->taps_across - 1 && tap.image % block[1] >= block[1] - gemm->zero_taps[1]));
}

/* The input channel, in `image`, and the tap of step k. Past the end of K, and for a tap that is padding, the
 * channel is out of range. */
DEVICE struct pixel tap_of(const struct gemm *gemm, int k)
{
    int tap = k / gemm->channels;
    struct pixel found = {k % gemm->channels, tap / gemm->taps_across, tap % gemm->taps_across};
    if (found.row >= gemm->taps_down || is_zero_tap(gemm, found))
        found.image = gemm->channels;
    return found;
}

DEVICE void finish_element(const struct gemm *gemm, void **operands, int entry, struct pixel pixel,
                           int column, float sum)
{
    const int *strides = gemm->y_strides;
    int at = entry * strides[0] + pixel.image * strides[1] + column * strides[2] + pixel.row * strides[3] +
             pixel.column * strides[4];
    if (gemm->rescale >= 0)
        sum *= *(const float *)operands[gemm->rescale];
    if (gemm->bias >= 0)
        sum += load_element(operands[gemm->bias], GEMM_DTYPES, gemm->dtypes[gemm->bias],
                            entry * gemm->bias_stride + column);
    if (gemm->residual >= 0)
        sum += load_element(operands[gemm->residual], GEMM_DTYPES, gemm->dtypes[gemm->residual], at);
    if (gemm->activation)
        sum = gemm->activation == CONTRACTION_RELU ? (sum < 0 ? 0 : sum) : gelu_tanhf(sum);
    store_element(operands[gemm->result], GEMM_DTYPES, gemm->dtypes[gemm->result], at, sum);
}

NOINLINE void run_gemm(const struct gemm *gemm, void **operands, int block)
{
    int rows = gemm->images * gemm->height * gemm->width,
        k_size = gemm->channels * gemm->taps_down * gemm->taps_across;
    int tiles_across = (gemm->columns + TILE - 1) / TILE, tiles_down = (rows + TILE - 1) / TILE;
    int first_column = block % tiles_across * TILE, first_row = block / tiles_across % tiles_down * TILE;
    int entry = block / tiles_across / tiles_down;
    struct pixel pixels[OWN];
    EACH (OWN)
        pixels[l] = pixel_of(gemm, first_row + FILLED_ROW(l));
    float accumulators[OWN][OWN] = {{0}};
    for (int k = 0; k < k_size; k += TILE_K) {
        struct pixel tap = tap_of(gemm, k + FILLED_K);
        float x[OWN], w[OWN];
        EACH (OWN)
            x[l] = input_element(gemm, operands, entry, pixels[l], tap);
        EACH (OWN)
            w[l] = weight_element(gemm, operands, entry, first_column + FILLED_ROW(l), tap);
        EACH (OWN)
            TILE_A[FILLED_K * TILE_STRIDE + FILLED_ROW(l)] = x[l];
        EACH (OWN)
            TILE_B[FILLED_K * TILE_STRIDE + FILLED_ROW(l)] = w[l];
        multiply_tiles(accumulators);
    }
    for (int i = 0; i < OWN && first_row + OWN_ROW + i < rows; i++) {
        struct pixel pixel = pixel_of(gemm, first_row + OWN_ROW + i);
        for (int j = 0; j < OWN && first_column + OWN_COLUMN + j < gemm->columns; j++)
            finish_element(gemm, operands, entry, pixel, first_column + OWN_COLUMN + j, accumulators[i][j]);
    }
}
