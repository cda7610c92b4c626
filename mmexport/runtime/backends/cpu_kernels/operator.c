// Registers our operators through ONNX Runtime's C interface.
//
// Its wheels have no headers. The interface is a table of functions that only ever grows at its
// end, so those that we use are declared here by their places in it.
#include "operator.h"

#include <stdlib.h>

enum { API_VERSION = 17, INVALID_ARGUMENT = 2, ALIGNMENT = 64 };

typedef void (*Function)(void);
typedef struct CustomOp CustomOp;

static const Function *table;

// Most return a status, which is NULL for success.
#define API(place, ...) ((void *(*)(__VA_ARGS__))table[place])
#define CreateStatus API(0, int, const char *)
#define CreateCustomOpDomain API(26, const char *, void **)
#define CustomOpDomain_Add API(27, void *, const CustomOp *)
#define AddCustomOpDomain API(28, void *, void *)
#define GetTensorMutableData API(51, void *, void **)
#define GetDimensionsCount API(61, void *, size_t *)
#define GetDimensions API(62, void *, int64_t *, size_t)
#define GetTensorTypeAndShape API(65, void *, void **)
#define KernelInfoGetAttribute_float API(85, void *, const char *, float *)
#define KernelInfoGetAttribute_int64 API(86, void *, const char *, int64_t *)
#define KernelContext_GetInputCount API(88, void *, size_t *)
#define KernelContext_GetInput API(90, void *, size_t, void **)
#define KernelContext_GetOutput API(91, void *, size_t, const int64_t *, size_t, void **)
#define ReleaseStatus ((void (*)(void *))table[93])
#define ReleaseTensorTypeAndShapeInfo ((void (*)(void *))table[99])
#define KernelContext_ParallelFor API(274, void *, void (*)(void *, size_t), size_t, size_t, void *)

// OrtCustomOp as of API_VERSION, followed by a field of our own.
struct CustomOp {
    uint32_t version;
    Function create_without_status;
    const char *(*name)(const CustomOp *);
    const char *(*provider)(const CustomOp *);
    int (*input_type)(const CustomOp *, size_t);
    size_t (*input_count)(const CustomOp *);
    int (*output_type)(const CustomOp *, size_t);
    size_t (*output_count)(const CustomOp *);
    Function run_without_status;
    void (*destroy)(void *);
    int (*is_input_optional)(const CustomOp *, size_t);
    int (*is_output_optional)(const CustomOp *, size_t);
    int (*input_memory)(const CustomOp *, size_t);
    Function for_variadic_ports[4];
    void *(*create)(const CustomOp *, const void *api, void *info, void **kernel);
    void *(*run)(void *kernel, void *context);
    Function infer_shapes, first_opset, last_opset;
    const Operator *ours;
};

typedef struct {
    const Operator *ours;
    void *kernel;
} Instance;

static bool succeeded(Call *call, void *status) {
    if (status && call->failure) ReleaseStatus(status);
    else if (status) call->failure = status;
    return !call->failure;
}

bool require(Call *call, bool condition, const char *message) {
    return succeeded(call, condition ? NULL : CreateStatus(INVALID_ARGUMENT, message));
}

int64_t int_attribute(Call *call, const char *name) {
    int64_t value = 0;
    ReleaseStatus(KernelInfoGetAttribute_int64(call->handle, name, &value));
    return value;
}

float float_attribute(Call *call, const char *name) {
    float value = 0;
    ReleaseStatus(KernelInfoGetAttribute_float(call->handle, name, &value));
    return value;
}

Tensor input(Call *call, size_t index) {
    Tensor tensor = {0};
    size_t count = 0;
    void *value = NULL, *form = NULL;
    if (succeeded(call, KernelContext_GetInputCount(call->handle, &count)) && index < count)
        succeeded(call, KernelContext_GetInput(call->handle, index, &value));
    if (!value || !succeeded(call, GetTensorTypeAndShape(value, &form))) return tensor;
    if (succeeded(call, GetDimensionsCount(form, &tensor.rank)) &&
        require(call, tensor.rank >= 1 && tensor.rank <= MOST_AXES, "an input needs 1 to 8 axes") &&
        succeeded(call, GetDimensions(form, tensor.shape, tensor.rank)) &&
        succeeded(call, GetTensorMutableData(value, &tensor.data))) {
        tensor.rows = 1;
        for (size_t axis = 0; axis + 1 < tensor.rank; axis++) tensor.rows *= tensor.shape[axis];
        tensor.width = tensor.shape[tensor.rank - 1];
        tensor.count = tensor.rows * tensor.width;
    }
    ReleaseTensorTypeAndShapeInfo(form);
    return tensor;
}

void *output(Call *call, size_t index, const Tensor *like, int64_t width) {
    if (call->failure) return NULL;
    Tensor own = *like;
    own.shape[own.rank - 1] = width;
    void *value = NULL, *data = NULL;
    succeeded(call, KernelContext_GetOutput(call->handle, index, own.shape, own.rank, &value));
    if (require(call, value, "an output is missing"))
        succeeded(call, GetTensorMutableData(value, &data));
    return data;
}

void *allocate(Call *call, int64_t bytes) {
    void *memory = NULL;
    require(call, posix_memalign(&memory, ALIGNMENT, bytes) == 0, "out of memory");
    return memory;
}

void in_parallel(Call *call, void (*task)(void *, size_t), int64_t count, void *work) {
    if (call->failure) return;
    if (count == 1) task(work, 0);
    if (count > 1) succeeded(call, KernelContext_ParallelFor(call->handle, task, count, 0, work));
}

static const char *name_of(const CustomOp *op) { return op->ours->name; }
static const char *provider_of(const CustomOp *op) { return "CPUExecutionProvider"; }
static size_t inputs_of(const CustomOp *op) { return op->ours->inputs; }
static size_t outputs_of(const CustomOp *op) { return op->ours->outputs; }
static int output_type(const CustomOp *op, size_t index) {
    return op->ours->output_types[index] ?: FLOAT32;
}
static int is_output_optional(const CustomOp *op, size_t index) { return index > 0; }
static int default_memory(const CustomOp *op, size_t index) { return 0; }

static int input_type(const CustomOp *op, size_t index) {
    return op->ours->input_types[index] ?: FLOAT32;
}

static int is_input_optional(const CustomOp *op, size_t index) {
    return index >= op->ours->required_inputs;
}

static void destroy(void *created) {
    Instance *instance = created;
    if (instance && instance->kernel) instance->ours->destroy(instance->kernel);
    free(instance);
}

static void *create(const CustomOp *op, const void *api, void *info, void **created) {
    Call call = {info, NULL};
    Instance *instance = allocate(&call, sizeof *instance);
    if (instance)
        *instance = (Instance){op->ours, op->ours->create ? op->ours->create(&call) : NULL};
    if (call.failure) destroy(instance);
    *created = call.failure ? NULL : instance;
    return call.failure;
}

static void *run(void *created, void *context) {
    Instance *instance = created;
    Call call = {context, NULL};
    instance->ours->run(&call, instance->kernel);
    return call.failure;
}

#define CUSTOM_OP(operator)                                                                        \
    {.version = API_VERSION,                                                                       \
     .name = name_of,                                                                              \
     .provider = provider_of,                                                                      \
     .input_type = input_type,                                                                     \
     .input_count = inputs_of,                                                                     \
     .output_type = output_type,                                                                   \
     .output_count = outputs_of,                                                                   \
     .destroy = destroy,                                                                           \
     .is_input_optional = is_input_optional,                                                       \
     .is_output_optional = is_output_optional,                                                     \
     .input_memory = default_memory,                                                               \
     .create = create,                                                                             \
     .run = run,                                                                                   \
     .ours = &operator}

static const CustomOp OPS[] = {CUSTOM_OP(LINEAR), CUSTOM_OP(ATTENTION), CUSTOM_OP(COS_SIN),
                               CUSTOM_OP(SCORES)};

// ONNX Runtime calls this for each session's options, with Python's lock held.
EXPORTED void *RegisterCustomOps(void *options, const Function *(*const *get_table)(uint32_t)) {
    static void *domain; // every session refers to it, so it is never released
    Call call = {NULL, NULL};
    if (!domain) {
        table = (*get_table)(API_VERSION);
        succeeded(&call, CreateCustomOpDomain("mmexport.cpu", &domain));
        for (size_t index = 0; domain && index < sizeof OPS / sizeof *OPS; index++)
            succeeded(&call, CustomOpDomain_Add(domain, &OPS[index]));
    }
    return call.failure ? call.failure : AddCustomOpDomain(options, domain);
}
