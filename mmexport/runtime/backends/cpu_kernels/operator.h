// What a kernel needs of ONNX Runtime: attributes, tensors, threads, and a way to fail.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

enum { FLOAT32 = 1, INT8 = 3, INT32 = 6, BOOL = 9, INT4 = 22 }; // ONNX's numbers for types
enum { MOST_AXES = 8, MOST_PORTS = 9 };

// One call from ONNX Runtime, to create a kernel or to run it. It keeps the first failure.
typedef struct {
    void *handle, *failure;
} Call;

// `data` is NULL for an input that was left out. `count` values make `rows` of `width`.
typedef struct {
    void *data;
    size_t rank;
    int64_t shape[MOST_AXES], count, rows, width;
} Tensor;

typedef struct {
    const char *name;
    size_t required_inputs, inputs, outputs;
    void *(*create)(Call *); // NULL if it has no attributes
    void (*run)(Call *, void *kernel);
    void (*destroy)(void *kernel);
    int input_types[MOST_PORTS], output_types[MOST_PORTS]; // 0 stands for FLOAT32
} Operator;

extern const Operator LINEAR, ATTENTION, COS_SIN, SCORES;

// Fails the call with `message` unless `condition` holds. Returns whether all is still well.
bool require(Call *call, bool condition, const char *message);

// Attributes that are left out are 0.
int64_t int_attribute(Call *call, const char *name);
float float_attribute(Call *call, const char *name);

Tensor input(Call *call, size_t index);
void *output(Call *call, size_t index, const Tensor *like, int64_t width);

// Aligned memory, for `free`.
void *allocate(Call *call, int64_t bytes);

// Runs tasks 0 to count - 1 on the session's threads. Neighbouring tasks tend to share a thread.
void in_parallel(Call *call, void (*task)(void *, size_t), int64_t count, void *work);
