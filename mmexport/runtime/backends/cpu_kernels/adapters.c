// LoRA adapters beside a matmul: (X DOWN, where MASK is set) UP.
//
// DOWN and UP hold every loaded adapter side by side. They are inputs, but never change, so the
// first run packs them. A session's runs must take turns.
#include <stdlib.h>

#include "linear.h"

typedef struct Adapters {
    const void *down_given, *up_given;
    int64_t rank;
    Linear down;
    // Where a matmul joins several of the source model's, most of UP is zeros. So each vector of
    // outputs keeps only its other rows, which are those from its start to the next vector's.
    int64_t *starts;
    int32_t *ranks;
    Floats *rows;
} Adapters;

// Counts the rows to keep, and copies them once there is room for them.
static int64_t keep_rows(Adapters *adapters, const Matrix *matrix, const Tensor *up) {
    int64_t count = 0;
    for (int64_t vector = 0; vector < 2 * matrix->panels; vector++) {
        Columns own = columns_of(matrix, vector / 2, vector % 2);
        for (int64_t rank = 0; rank < up->rows; rank++) {
            Floats row = load((float *)up->data + rank * up->width + own.first, own.count);
            if (!any_lane(row != 0)) continue;
            if (adapters->rows) adapters->ranks[count] = rank, adapters->rows[count] = row;
            count++;
        }
        adapters->starts[vector + 1] = count;
    }
    return count;
}

static Adapters *packed(Call *call, const Linear *linear, const Tensor *down, const Tensor *up) {
    Adapters *adapters = allocate(call, sizeof *adapters);
    if (!adapters) return NULL;
    *adapters = (Adapters){down->data, up->data, up->rows};
    adapters->down = (Linear){.centres = linear->centres, .epsilon = linear->epsilon};
    copy_matrix(call, &adapters->down.matrix, down);
    adapters->starts = allocate(call, (2 * linear->matrix.panels + 1) * sizeof(int64_t));
    if (!call->failure) {
        adapters->starts[0] = 0;
        int64_t count = most(keep_rows(adapters, &linear->matrix, up), 1);
        adapters->ranks = allocate(call, count * sizeof(int32_t));
        adapters->rows = allocate(call, count * sizeof(Floats));
    }
    if (call->failure) {
        free_adapters(adapters);
        return NULL;
    }
    keep_rows(adapters, &linear->matrix, up);
    return adapters;
}

void free_adapters(Adapters *adapters) {
    if (!adapters) return;
    free_matrix(&adapters->down.matrix);
    free(adapters->starts);
    free(adapters->ranks);
    free(adapters->rows);
    free(adapters);
}

// Fills `low_rank`, unless no row has an adapter here. MASK has a row for each sequence.
void project_down(Call *call, Linear *linear, Product *product) {
    Tensor mask = input(call, MASK);
    const float *chosen = mask.data;
    bool is_used = false;
    for (int64_t at = 0; at < mask.count; at++) is_used |= chosen[at] != 0;
    if (!is_used) return;
    Tensor down = input(call, DOWN), up = input(call, UP);
    int64_t rank = mask.width;
    bool fits = down.rows == product->width && down.width == rank && product->rows % mask.rows == 0;
    fits = fits && up.rows == rank && up.width == linear->matrix.outputs;
    if (!require(call, fits, "the adapters do not fit the matrix")) return;
    if (!linear->adapters && !(linear->adapters = packed(call, linear, &down, &up))) return;
    Adapters *own = linear->adapters;
    bool is_same = own->down_given == down.data && own->up_given == up.data && own->rank == rank;
    if (!require(call, is_same && own->down.matrix.inputs == down.rows,
                 "the adapters have changed"))
        return;

    const float *const *inputs = product->inputs;
    Product low = {&own->down,
                   {inputs[X], inputs[NORM_SCALE], inputs[NORM_BIAS]},
                   product->rows,
                   product->width};
    product->low_rank = low.y = allocate(call, low.rows * rank * sizeof(float));
    multiply(call, &low);
    for (int64_t row = 0; !call->failure && row < low.rows; row++) {
        const float *keeps = chosen + row / (low.rows / mask.rows) * rank;
        for (int64_t at = 0; at < rank; at++)
            low.y[row * rank + at] = keeps[at] ? low.y[row * rank + at] : 0;
    }
}

INLINE void up_tile(int rows, const Adapters *adapters, int64_t vector, const float *low_rank,
                    Floats *sums) {
    Floats own[FLOAT_TILE];
    EACH_SUM (rows, 1) own[row] = splat(0);
    for (int64_t at = adapters->starts[vector]; at < adapters->starts[vector + 1]; at++) {
        prefetch(adapters->rows + at, AHEAD, 1);
        const float *column = low_rank + adapters->ranks[at];
        EACH_SUM (rows, 1)
            own[row] = fused(splat(column[row * adapters->rank]), adapters->rows[at], own[row]);
    }
    EACH_SUM (rows, 1) sums[2 * row] = own[row];
}

// Fills `sums` with what the adapters add to a panel's outputs.
void project_up(const Product *product, int64_t first_row, int64_t rows, int64_t panel,
                Floats *sums) {
    const Adapters *adapters = product->linear->adapters;
    for (int64_t row = 0; row < rows; row += FLOAT_TILE)
        for (int v = 0; v < 2; v++) {
            const float *low_rank = product->low_rank + (first_row + row) * adapters->rank;
            WITH_ROWS(least(FLOAT_TILE, rows - row), FLOAT_TILE, up_tile, adapters, 2 * panel + v,
                      low_rank, sums + 2 * row + v);
        }
}
