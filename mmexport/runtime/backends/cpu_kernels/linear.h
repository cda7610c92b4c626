// What the parts of the Linear operator share.
#pragma once

#include "matrix.h"

enum { X, NORM_SCALE, NORM_BIAS, FACTORS, BIAS, RESIDUAL, DOWN, UP, MASK, INPUTS };

typedef struct {
    Matrix matrix;
    bool centres; // LayerNorm, and not RMSNorm
    float epsilon;
    // SiLU and the approximate GELUs are all x * sigmoid(slope * x + cubic * x ** 3).
    float slope, cubic;
    bool is_exact_gelu;
    struct Adapters *adapters; // made on the first run, for a node that takes them
} Linear;

// A block of rounded inputs. `start` cancels the offset that the packed weights have.
typedef struct {
    float scale, sum;
    int32_t start;
} Block;

// One run. A row is `width` floats of X.
typedef struct {
    const Linear *linear;
    const float *inputs[INPUTS];
    int64_t rows, width;
    float *y;
    // The rows as the matmul takes them: floats, or else rounded `levels` with their `blocks`.
    float *prepared;
    int8_t *levels;
    Block *blocks;
    int64_t blocks_in_row;
    float *low_rank; // [rows, rank]: X times DOWN, or 0 where a row has another adapter
    int64_t chunk_rows, group_panels, groups;
} Product;

// rows.c: normalises, scales and rounds the rows, into buffers for `free`.
void prepare_rows(Call *call, Product *product);

// multiply.c: fills `y`.
void multiply(Call *call, Product *product);

// adapters.c
void project_down(Call *call, Linear *linear, Product *product);
void project_up(const Product *product, int64_t first_row, int64_t rows, int64_t panel,
                Floats *sums);
void free_adapters(struct Adapters *adapters);
