// Reads a matrix from the weights file and packs it.
//
// A node gives offsets into that file, not tensors: ONNX Runtime would keep those beside our copy.
#include "matrix.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_SIZE = 1 << 24, ROWS_READ = 64 };
// A block's sum of products must fit 32 bits.
enum { MOST_INPUT_BLOCK = 1 << 16 };

static _Thread_local int weights_file = -1;

// The file for the sessions that this thread opens. ONNX Runtime creates kernels on that thread.
EXPORTED void use_weights_file(int descriptor) { weights_file = descriptor; }

// Reads `count` values from the `first` of the tensor at `offset`. Each nibble becomes a byte, and
// `target` needs a spare byte for them.
static bool read_values(Call *call, int type, int64_t offset, int64_t first, int64_t count,
                        void *target) {
    int64_t bits = 32 / inputs_in_lane(type), start = first * bits / 8;
    int64_t size = parts_of((first + count) * bits, 8) - start;
    uint8_t *bytes = type == INT4 ? allocate(call, size) : target;
    for (int64_t done = 0; !call->failure && done < size;) {
        ssize_t got = pread(weights_file, bytes + done, size - done, offset + start + done);
        require(call, got > 0, "a matrix cannot be read from the weights file");
        done += got;
    }
    if (type != INT4) return !call->failure;
    int8_t *values = target;
    for (int64_t index = 0; !call->failure && index < size; index++) {
        values[2 * index] = (int8_t)(bytes[index] << 4) >> 4;
        values[2 * index + 1] = (int8_t)bytes[index] >> 4;
    }
    if (first % 2) memmove(values, values + 1, count);
    free(bytes);
    return !call->failure;
}

INLINE Ints widened(const int8_t *source, int64_t count) {
    Bytes bytes = {0};
    if (count >= LANES) memcpy(&bytes, source, LANES);
    else if (count > 0) memcpy(&bytes, source, count);
    return __builtin_convertvector(bytes, Ints);
}

// Packs `rows` inputs' weights into every other vector of `target`. Rows are `step` values apart.
static void pack(int type, const void *values, int64_t step, int64_t rows, int64_t columns,
                 Ints *target) {
    int64_t in_lane = inputs_in_lane(type);
    for (int64_t row = 0; row < rows; row += in_lane, target += 2) {
        if (type == FLOAT32) {
            *target = (Ints)load((const float *)values + row * step, columns);
            continue;
        }
        Ints lanes = {0};
        for (int64_t index = 0; index < least(in_lane, rows - row); index++) {
            Ints levels = widened((const int8_t *)values + (row + index) * step, columns);
            levels = (levels + (type == INT4 ? NIBBLE_OFFSET : BYTE_OFFSET)) & 255;
            // The low nibbles are the first four inputs, and the high ones the next four.
            lanes |= (Ints)X86(slli_epi32)((Register)levels, index % 4 * 8 + index / 4 * 4);
        }
        *target = lanes;
    }
}

static int64_t value_bytes(int type) { return type == FLOAT32 ? sizeof(float) : 1; }

static void pack_rows(Matrix *matrix, int64_t first, int64_t rows, const uint8_t *values) {
    for (int64_t vector = 0; vector < 2 * matrix->panels; vector++) {
        Columns own = columns_of(matrix, vector / 2, vector % 2);
        Ints *target = (Ints *)weights_of(matrix, vector / 2, first) + vector % 2;
        const uint8_t *source = values + own.first * value_bytes(matrix->type);
        pack(matrix->type, source, matrix->outputs, rows, own.count, target);
    }
}

static void pack_by_inputs(Call *call, Matrix *matrix, int64_t offset) {
    int64_t outputs = matrix->outputs;
    uint8_t *values = allocate(call, ROWS_READ * outputs * value_bytes(matrix->type) + 2);
    for (int64_t first = 0; first < matrix->inputs; first += ROWS_READ) {
        int64_t rows = least(ROWS_READ, matrix->inputs - first);
        if (!read_values(call, matrix->type, offset, first * outputs, rows * outputs, values))
            break;
        pack_rows(matrix, first, rows, values);
    }
    free(values);
}

// For a matrix that is stored as [outputs, inputs], as the head's table is.
static void pack_by_outputs(Call *call, Matrix *matrix, int64_t offset) {
    int64_t size = value_bytes(matrix->type), inputs = matrix->inputs;
    uint8_t *values = allocate(call, LANES * inputs * size + 2);
    uint8_t *turned = allocate(call, LANES * inputs * size);
    for (int64_t vector = 0; vector < 2 * matrix->panels; vector++) {
        Columns own = columns_of(matrix, vector / 2, vector % 2);
        int64_t count = most(least(own.count, LANES), 0);
        if (!read_values(call, matrix->type, offset, own.first * inputs, count * inputs, values))
            break;
        for (int64_t row = 0; row < inputs; row++)
            for (int64_t lane = 0; lane < count; lane++) {
                int64_t from = lane * inputs + row, to = row * LANES + lane;
                if (size == 1) turned[to] = values[from];
                else
                    memcpy(turned + to * sizeof(float), values + from * sizeof(float),
                           sizeof(float));
            }
        Ints *target = (Ints *)weights_of(matrix, vector / 2, 0) + vector % 2;
        pack(matrix->type, turned, LANES, inputs, count, target);
    }
    free(values);
    free(turned);
}

static void pack_scales(Call *call, Matrix *matrix, int64_t scales_at, int64_t zeros_at) {
    int64_t outputs = matrix->outputs;
    float *scales = allocate(call, outputs * sizeof *scales);
    int8_t *zeros = allocate(call, outputs + 2);
    for (int64_t block = 0; block < matrix->depth / matrix->block; block++) {
        if (matrix->has_zeros)
            read_values(call, matrix->type, zeros_at, block * outputs, outputs, zeros);
        if (!read_values(call, FLOAT32, scales_at, block * outputs, outputs, scales)) break;
        for (int64_t vector = 0; vector < 2 * matrix->panels; vector++) {
            Columns own = columns_of(matrix, vector / 2, vector % 2);
            Floats *target = scales_of(matrix, vector / 2, block) + vector % 2;
            target[0] = load(scales + own.first, own.count);
            if (matrix->has_zeros) target[2] = to_floats(widened(zeros + own.first, own.count));
        }
    }
    free(scales);
    free(zeros);
}

static bool is_size(int64_t size) { return size > 0 && size <= MOST_SIZE; }

static bool read_form(Call *call, Matrix *matrix) {
    int type = int_attribute(call, "type");
    int64_t inputs = int_attribute(call, "input_width"),
            outputs = int_attribute(call, "output_width");
    int64_t block = int_attribute(call, "block"), input_block = int_attribute(call, "input_block");
    *matrix = (Matrix){.type = type, .inputs = inputs, .outputs = outputs, .depth = inputs};
    matrix->is_gated = int_attribute(call, "is_gated");
    require(call, type == FLOAT32 || type == INT8 || type == INT4, "unknown type of weights");
    require(call, !matrix->is_gated || outputs % 2 == 0, "gated outputs come in pairs");
    if (!require(call, is_size(inputs) && is_size(outputs), "a matrix has a bad size"))
        return false;
    if (type == FLOAT32) return true;
    bool is_whole = input_block > 0 && input_block <= MOST_INPUT_BLOCK;
    is_whole = is_whole && input_block % LEAST_BLOCK == 0 && block % input_block == 0;
    is_whole = is_whole && (!block || (is_size(block) && inputs % block == 0));
    if (!require(call, is_whole, "a matrix has bad blocks")) return false;
    matrix->has_zeros = int_attribute(call, "has_zeros");
    matrix->input_block = input_block;
    matrix->depth = round_up(inputs, input_block);
    matrix->block = block ? block : matrix->depth;
    int64_t vectors = matrix->depth / matrix->block * 2 * (1 + matrix->has_zeros);
    matrix->header_bytes = vectors * sizeof(Floats);
    return true;
}

static bool make_room(Call *call, Matrix *matrix) {
    int64_t vectors = matrix->depth / inputs_in_lane(matrix->type) * 2;
    matrix->panel_bytes = matrix->header_bytes + vectors * sizeof(Floats);
    matrix->panels = parts_of(results_of(matrix), matrix->is_gated ? LANES : 2 * LANES);
    // Mapped, so that it starts as zeros and goes back to the system when the session closes.
    int64_t bytes = matrix->panels * matrix->panel_bytes;
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!require(call, data != MAP_FAILED, "out of memory")) return false;
    madvise(data, bytes, MADV_HUGEPAGE);
    matrix->data = data;
    return true;
}

void copy_matrix(Call *call, Matrix *matrix, const Tensor *floats) {
    *matrix = (Matrix){
        .type = FLOAT32, .inputs = floats->rows, .outputs = floats->width, .depth = floats->rows};
    if (make_room(call, matrix)) pack_rows(matrix, 0, floats->rows, floats->data);
}

void load_matrix(Call *call, Matrix *matrix) {
    if (!read_form(call, matrix) || !make_room(call, matrix)) return;
    int64_t offset = int_attribute(call, "weights_at");
    (int_attribute(call, "is_transposed") ? pack_by_outputs : pack_by_inputs)(call, matrix, offset);
    if (matrix->type != FLOAT32)
        pack_scales(call, matrix, int_attribute(call, "scales_at"),
                    int_attribute(call, "zeros_at"));
}

void free_matrix(Matrix *matrix) {
    if (matrix->data) munmap(matrix->data, matrix->panels * matrix->panel_bytes);
}
