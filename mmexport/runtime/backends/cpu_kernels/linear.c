// Linear: a matmul with stored weights, and optionally a norm and smoothing factors before it, LoRA
// adapters beside it, and a bias, an activation, a gate and a residual after it.
#include <stdlib.h>

#include "linear.h"

static void run(Call *call, void *kernel) {
    Linear *linear = kernel;
    const Matrix *matrix = &linear->matrix;
    Tensor x = input(call, X);
    Product product = {.linear = linear, .inputs = {x.data}, .rows = x.rows, .width = x.width};
    int64_t results = results_of(matrix);
    int64_t counts[] = {0, x.width, x.width, x.width, matrix->outputs, x.rows * results};
    for (int index = NORM_SCALE; index <= RESIDUAL; index++) {
        Tensor own = input(call, index);
        require(call, !own.rank || own.count == counts[index], "an input has the wrong size");
        product.inputs[index] = own.data;
    }
    require(call, x.width > 0 && x.width <= matrix->inputs, "the rows do not fit the matrix");
    product.y = output(call, 0, &x, results);
    if (call->failure || !x.rows) return;
    project_down(call, linear, &product);
    multiply(call, &product);
    free(product.low_rank);
}

static void *create(Call *call) {
    Linear *linear = allocate(call, sizeof *linear);
    if (!linear) return NULL;
    *linear = (Linear){
        .centres = int_attribute(call, "centres"),
        .epsilon = float_attribute(call, "epsilon"),
        .slope = float_attribute(call, "slope"),
        .cubic = float_attribute(call, "cubic"),
        .is_exact_gelu = int_attribute(call, "is_exact_gelu"),
    };
    load_matrix(call, &linear->matrix);
    return linear;
}

static void destroy(void *kernel) {
    Linear *linear = kernel;
    free_matrix(&linear->matrix);
    free_adapters(linear->adapters);
    free(linear);
}

const Operator LINEAR = {"Linear", 1, INPUTS, 1, create, run, destroy};
