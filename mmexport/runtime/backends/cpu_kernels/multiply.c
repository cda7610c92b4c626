// Multiplies rows by a packed matrix, and applies the bias, the activation and the residual.
#include <stdlib.h>

#include "linear.h"

enum {
    CHUNK_ROWS = 96,       // that share one reading of the weights from memory
    SLAB_BYTES = 24 << 10, // of a panel, which stay in the first cache for all of a chunk's tiles
    TASK_BYTES = 32 << 10, // of weights, at least
};

INLINE Ints four_inputs(const int8_t *levels) {
    int32_t four;
    memcpy(&four, levels, sizeof four);
    return splat_int(four);
}

INLINE void add_products(int rows, int type, const Ints *weights, const int8_t *levels,
                         int64_t depth, Ints dots[][2]) {
    prefetch(weights, AHEAD, 2);
    int halves = type == INT4 ? 2 : 1;
    UNROLLED for (int half = 0; half < halves; half++) {
        Ints own[2];
        UNROLLED for (int v = 0; v < 2; v++)
            own[v] = type == INT4 ? weights[v] >> 4 * half & 0x0f0f0f0f : weights[v];
        UNROLLED for (int row = 0; row < rows; row++) {
            Ints four = four_inputs(levels + row * depth + 4 * half);
            UNROLLED for (int v = 0; v < 2; v++)
                dots[row][v] = type == INT4 ? dot_unsigned(dots[row][v], own[v], four)
                                            : dot_bytes(dots[row][v], own[v], four);
        }
    }
}

// Adds to `sums` what a panel's inputs from `first` to `end` give some rows.
INLINE void integer_tile(int rows, int type, const Product *product, int64_t first_row,
                         int64_t panel, uint32_t first, uint32_t end, Floats *sums) {
    const Matrix *matrix = &product->linear->matrix;
    uint32_t size = matrix->input_block, weight_block = matrix->block;
    int64_t depth = matrix->depth, in_row = product->blocks_in_row;
    const Ints *weights = weights_of(matrix, panel, first);
    const int8_t *levels = product->levels + first_row * depth + first;
    const Block *blocks = product->blocks + first_row * in_row + first / size;
    bool has_zeros = matrix->has_zeros, has_blocks = matrix->block < depth;
    Floats own[INTEGER_TILE][2];
    EACH_SUM (rows, 2) own[row][v] = sums[2 * row + v];
    for (uint32_t at = first; at < end; at += size, blocks++) {
        Ints dots[INTEGER_TILE][2];
        EACH_SUM (rows, 2) dots[row][v] = splat_int(blocks[row * in_row].start);
        for (const int8_t *stop = levels + size; levels < stop; levels += inputs_in_lane(type)) {
            add_products(rows, type, weights, levels, depth, dots);
            weights += 2;
        }
        Floats terms[INTEGER_TILE][2];
        EACH_SUM (rows, 2) terms[row][v] = to_floats(dots[row][v]);
        if (has_blocks || has_zeros) {
            const Floats *scales = scales_of(matrix, panel, at / weight_block);
            prefetch(scales, AHEAD, 2);
            if (has_zeros)
                EACH_SUM (rows, 2) terms[row][v] -= scales[2 + v] * blocks[row * in_row].sum;
            if (has_blocks)
                EACH_SUM (rows, 2) terms[row][v] *= scales[v];
        }
        EACH_SUM (rows, 2)
            own[row][v] = fused(terms[row][v], splat(blocks[row * in_row].scale), own[row][v]);
    }
    EACH_SUM (rows, 2) sums[2 * row + v] = own[row][v];
}

static void multiply_tile(const Product *product, int64_t row, int rows, int64_t panel,
                          int64_t first, int64_t end, Floats *restrict sums) {
    const Matrix *matrix = &product->linear->matrix;
    if (matrix->type == INT8) {
        WITH_ROWS(rows, INTEGER_TILE, integer_tile, INT8, product, row, panel, first, end, sums);
    } else if (matrix->type == INT4) {
        WITH_ROWS(rows, INTEGER_TILE, integer_tile, INT4, product, row, panel, first, end, sums);
    } else {
        const float *x = product->prepared ? product->prepared : product->inputs[X];
        Strided a = {x + row * matrix->depth + first, matrix->depth, 1};
        const Floats *b = weights_of(matrix, panel, first);
        WITH_ROWS(rows, FLOAT_TILE, float_tile, 2, a, b, end - first, AHEAD, FROM_SUMS, sums);
    }
}

// With formula 7.1.26 of Abramowitz and Stegun for erf, which is within 1.5e-7.
INLINE Floats exact_gelu(Floats x) {
    Floats size = (Floats)((Ints)x & INT32_MAX) * 0.70710678f, series = {0};
    Floats t = 1 / fused(size, splat(0.3275911f), splat(1));
    const float terms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    UNROLLED for (int index = 0; index < 5; index++)
        series = (series + terms[index]) * t;
    Floats tail = 0.5f * series * power_of_two(size * size * -LOG2_E);
    return x * where(x < 0, tail, 1 - tail);
}

INLINE Floats activated(const Linear *linear, Floats x) {
    if (linear->is_exact_gelu) return exact_gelu(x);
    if (!linear->slope) return x;
    Floats inner = fused(x * x, splat(linear->cubic * -LOG2_E), splat(linear->slope * -LOG2_E));
    return x / (1 + power_of_two(inner * x));
}

// Finishes one of a panel's vectors, or with `is_gated` both together. `changes` are the adapters'.
INLINE void finish(const Product *product, int64_t first_row, int64_t rows, int64_t panel,
                   int vector, bool is_gated, const Floats *sums, const Floats *changes) {
    const Linear linear = *product->linear;
    const Matrix *matrix = &linear.matrix;
    const float *bias = product->inputs[BIAS], *residual = product->inputs[RESIDUAL];
    bool has_one_scale = matrix->type != FLOAT32 && matrix->block == matrix->depth;
    Floats biases[2], scales[2];
    for (int v = 0; v <= is_gated; v++) {
        Columns own = columns_of(matrix, panel, vector + v);
        biases[v] = bias ? load(bias + own.first, own.count) : splat(0);
        scales[v] = has_one_scale ? scales_of(matrix, panel, 0)[vector + v] : splat(1);
    }
    Columns columns = columns_of(matrix, panel, vector);
    int64_t step = results_of(matrix), at = first_row * step + columns.first;
    float *results = product->y;
    for (int64_t index = vector; index < 2 * rows; index += 2, at += step) {
        Floats linears[2];
        for (int v = 0; v <= is_gated; v++) {
            linears[v] = fused(sums[index + v], scales[v], biases[v]);
            if (changes) linears[v] += changes[index + v];
        }
        Floats y = activated(&linear, linears[0]);
        if (is_gated) y *= linears[1];
        if (residual) y += load(residual + at, columns.count);
        store(results + at, y, columns.count);
    }
}

// A row's results are far from the next row's, so the CPU would not ask for them in time.
static void prefetch_results(const Product *product, int64_t first_row, int64_t rows,
                             int64_t panel) {
    const Matrix *matrix = &product->linear->matrix;
    int64_t step = results_of(matrix), at = first_row * step + columns_of(matrix, panel, 0).first;
    for (; rows > 0; rows--, at += step) {
        prefetch(product->y + at, 0, 2);
        if (product->inputs[RESIDUAL]) prefetch(product->inputs[RESIDUAL] + at, 0, 2);
    }
}

static int tile_rows(const Matrix *matrix) {
    return matrix->type == FLOAT32 ? FLOAT_TILE : INTEGER_TILE;
}

// A task is a chunk of rows and a group of panels.
static void multiply_some(void *data, size_t task) {
    const Product *product = data;
    const Matrix *matrix = &product->linear->matrix;
    int64_t first_row = task / product->groups * product->chunk_rows, tile = tile_rows(matrix);
    int64_t rows = least(product->chunk_rows, product->rows - first_row);
    int64_t slab = SLAB_BYTES / (2 * sizeof(Floats)) * inputs_in_lane(matrix->type);
    slab = round_up(slab, most(matrix->input_block, 1));
    int64_t panel = task % product->groups * product->group_panels;
    for (int64_t stop = least(panel + product->group_panels, matrix->panels); panel < stop;
         panel++) {
        Floats sums[2 * CHUNK_ROWS];
        memset(sums, 0, 2 * rows * sizeof *sums);
        for (int64_t first = 0; first < matrix->depth; first += slab)
            for (int64_t row = 0; row < rows; row += tile) {
                int64_t count = least(tile, rows - row), end = least(first + slab, matrix->depth);
                if (!first) prefetch_results(product, first_row + row, count, panel);
                multiply_tile(product, first_row + row, count, panel, first, end, sums + 2 * row);
            }
        Floats adapted[2 * CHUNK_ROWS], *changes = product->low_rank ? adapted : NULL;
        if (changes) project_up(product, first_row, rows, panel, changes);
        if (matrix->is_gated) finish(product, first_row, rows, panel, 0, true, sums, changes);
        for (int v = 0; !matrix->is_gated && v < 2; v++)
            finish(product, first_row, rows, panel, v, false, sums, changes);
    }
}

void multiply(Call *call, Product *product) {
    const Matrix *matrix = &product->linear->matrix;
    prepare_rows(call, product);
    int64_t even_share = parts_of(product->rows, parts_of(product->rows, CHUNK_ROWS));
    product->chunk_rows = round_up(even_share, tile_rows(matrix));
    product->group_panels = parts_of(TASK_BYTES, matrix->panel_bytes);
    product->groups = parts_of(matrix->panels, product->group_panels);
    in_parallel(call, multiply_some, parts_of(product->rows, product->chunk_rows) * product->groups,
                product);
    free(product->levels);
    free(product->blocks);
    free(product->prepared);
}
