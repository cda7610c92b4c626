// A weight matrix, packed so that a thread reads it as one stream.
//
// It is cut into panels, two vectors of outputs wide. A panel holds its scales, any zero points and
// then its weights, in the order of the inputs. A lane holds one float, or the 4 bytes or 8 nibbles
// of consecutive inputs.
#pragma once

#include "operator.h"
#include "simd.h"

// Inputs are rounded a whole vector at a time, and AVX-512's has this many lanes.
enum { LEAST_BLOCK = 16 };
// How many bytes ahead of its use a weight is asked for.
enum { AHEAD = 4096 };

typedef struct {
    int type;
    int64_t inputs, outputs; // as stored
    bool is_gated;           // the first half of the outputs gates the second
    bool has_zeros;
    int64_t depth;       // the inputs, padded to whole blocks
    int64_t block;       // inputs that share a weight's scale
    int64_t input_block; // inputs that share a scale when they are rounded to 8 bits
    int64_t panels, panel_bytes, header_bytes;
    uint8_t *data;
} Matrix;

// Reads the matrix that a node's attributes describe from the weights file.
void load_matrix(Call *call, Matrix *matrix);
// Packs floats that are in memory, as [inputs, outputs].
void copy_matrix(Call *call, Matrix *matrix, const Tensor *floats);
void free_matrix(Matrix *matrix);

INLINE int64_t inputs_in_lane(int type) { return type == INT4 ? 8 : type == INT8 ? 4 : 1; }

INLINE int64_t results_of(const Matrix *matrix) { return matrix->outputs / (1 + matrix->is_gated); }

// The outputs in one of a panel's vectors. A gated panel has its gates, and then what they gate.
typedef struct {
    int64_t first, count; // the count may pass LANES, or be negative
} Columns;

INLINE Columns columns_of(const Matrix *matrix, int64_t panel, int vector) {
    int64_t results = results_of(matrix);
    if (matrix->is_gated)
        return (Columns){vector * results + panel * LANES, results - panel * LANES};
    int64_t first = (2 * panel + vector) * LANES;
    return (Columns){first, results - first};
}

// For each block of inputs, two vectors of scales, and two of zero points if there are any.
INLINE Floats *scales_of(const Matrix *matrix, int64_t panel, int64_t block) {
    return (Floats *)(matrix->data + panel * matrix->panel_bytes) +
           block * 2 * (1 + matrix->has_zeros);
}

INLINE void *weights_of(const Matrix *matrix, int64_t panel, int64_t first_input) {
    uint8_t *start = matrix->data + panel * matrix->panel_bytes + matrix->header_bytes;
    return start + first_input / inputs_in_lane(matrix->type) * 2 * sizeof(Floats);
}
