// Prepares a matmul's rows: the norm, the smoothing factors, and for quantised weights, rounding to
// 8 bits in blocks.
#include <math.h>

#include "linear.h"

enum { TASK_ROWS = 16 };

typedef struct {
    const float *x;
    float mean, factor;
} Row;

static Row measured(const Product *product, int64_t index) {
    int64_t width = product->width;
    Row row = {product->inputs[X] + index * width, 0, 1};
    if (!product->inputs[NORM_SCALE]) return row;
    Floats sums = {0}, squares = {0};
    for (int64_t at = 0; product->linear->centres && at < width; at += LANES)
        sums += load(row.x + at, width - at);
    row.mean = sum_of(sums) / width;
    for (int64_t at = 0; at < width; at += LANES) {
        Floats x = load(row.x + at, width - at) - row.mean;
        if (width - at < LANES) x = where(first_lanes(width - at), x, splat(0));
        squares = fused(x, x, squares);
    }
    row.factor = 1 / sqrtf(sum_of(squares) / width + product->linear->epsilon);
    return row;
}

// A vector of a row as the matmul takes it. Past the row's end it is 0.
INLINE Floats prepared_at(const Product *product, Row row, int64_t at) {
    const float *const *inputs = product->inputs;
    int64_t left = product->width - at;
    Floats x = load(row.x + at, left);
    if (inputs[NORM_SCALE]) x = (x - row.mean) * row.factor * load(inputs[NORM_SCALE] + at, left);
    if (inputs[NORM_BIAS]) x += load(inputs[NORM_BIAS] + at, left);
    return inputs[FACTORS] ? x * load(inputs[FACTORS] + at, left) : x;
}

INLINE Block round_block(const Product *product, Row row, int64_t first, int8_t *levels) {
    const Matrix *matrix = &product->linear->matrix;
    int64_t end = first + matrix->input_block;
    // Compared as integers, NaN is the greatest of all. So it reaches the scale, and the results.
    Ints peaks = (Ints)splat(1e-30f), sums = {0};
    for (int64_t at = first; at < end; at += LANES) {
        Ints sizes = (Ints)prepared_at(product, row, at) & INT32_MAX;
        peaks = (Ints)X86(max_epi32)((Register)peaks, (Register)sizes);
    }
    Floats peak = (Floats)splat_int(greatest_of(peaks)), factor = 127 / peak;
    for (int64_t at = first; at < end; at += LANES) {
        Floats scaled = greater(prepared_at(product, row, at) * factor, splat(-127));
        Ints own = (Ints)X86(cvtps_epi32)(scaled);
        store_as_bytes(levels + at, own);
        sums += own;
    }
    int32_t sum = sum_of_ints(sums), offset = matrix->type == INT4 ? NIBBLE_OFFSET : BYTE_OFFSET;
    return (Block){peak[0] / 127, sum, -sum * offset};
}

static void prepare_some(void *data, size_t task) {
    const Product copy = *(Product *)data, *product = &copy; // which the stores below cannot change
    const Matrix *matrix = &product->linear->matrix;
    int64_t first = task * TASK_ROWS, depth = matrix->depth, size = matrix->input_block;
    for (int64_t index = first; index < least(first + TASK_ROWS, product->rows); index++) {
        Row row = measured(product, index);
        for (int64_t at = 0; product->prepared && at < depth; at += LANES)
            store(product->prepared + index * depth + at, prepared_at(product, row, at),
                  depth - at);
        for (int64_t block = 0; block < product->blocks_in_row; block++)
            product->blocks[index * product->blocks_in_row + block] =
                round_block(product, row, block * size, product->levels + index * depth);
    }
}

void prepare_rows(Call *call, Product *product) {
    const Matrix *matrix = &product->linear->matrix;
    const float *const *inputs = product->inputs;
    int64_t depth = matrix->depth;
    if (matrix->type != FLOAT32) {
        product->blocks_in_row = depth / matrix->input_block;
        product->levels = allocate(call, product->rows * depth);
        product->blocks = allocate(call, product->rows * product->blocks_in_row * sizeof(Block));
    } else if (inputs[NORM_SCALE] || inputs[NORM_BIAS] || inputs[FACTORS] ||
               product->width < depth) {
        product->prepared = allocate(call, product->rows * depth * sizeof(float));
    } else {
        return;
    }
    in_parallel(call, prepare_some, parts_of(product->rows, TASK_ROWS), product);
}
