/* The calls of the CUDA runtime that need a body. Device memory is host memory, and a launch only
   logs its kernel's name. As on a GPU, a wait or an allocation spoils a capture. */

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { OUT_OF_MEMORY = 2, NOT_WHILE_CAPTURING = 900, CAPTURE_SPOILT = 901 };
enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2, SHARED_BYTES = 99 << 10, PROCESSORS = 64 };
enum { PAGE = 4096, KERNELS = 1 << 17 };
typedef struct { unsigned x, y, z; } dim3;

/* Set and read from Python. */
int capability = 89;
size_t capacity = (size_t)64 << 30, held;

static FILE *log_file;
static char *log_text;
static size_t log_size;
static int is_capturing, is_spoilt;
static uintptr_t handles = 0x1000;

void note(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (log_file) vfprintf(log_file, format, arguments);
  va_end(arguments);
}

void start_log(void) {
  free(log_text);
  log_file = open_memstream(&log_text, &log_size);
}

const char *end_log(void) {
  fclose(log_file);
  log_file = NULL;
  return log_text;
}

static int blocking(const char *kind, size_t bytes) {
  note("%s %zu\n", kind, bytes);
  is_spoilt |= is_capturing;
  return is_capturing ? NOT_WHILE_CAPTURING : 0;
}

static int new_handle(uintptr_t *handle) { *handle = handles++; return 0; }

/* The device. Its structures are filled by offset, so that no CUDA headers are needed. */

#define SET(structure, offset, type, value) (*(type *)((char *)(structure) + (offset)) = (value))

static int describe(void *device, int processors, int threads, int shared, int shared_opt_in) {
  memset(device, 0, 1008);
  strcpy(device, "Stand-in GPU");
  SET(device, 288, size_t, capacity);
  SET(device, 296, size_t, 48 << 10); /* sharedMemPerBlock */
  SET(device, 308, int, 32);          /* warpSize */
  SET(device, 320, int, 1024);        /* maxThreadsPerBlock */
  SET(device, 324, dim3, ((dim3){1024, 1024, 64}));
  SET(device, 336, dim3, ((dim3){INT32_MAX, 65535, 65535}));
  SET(device, 360, int, capability / 10);
  SET(device, 364, int, capability % 10);
  SET(device, processors, int, PROCESSORS);
  SET(device, threads, int, 1536);
  SET(device, shared, size_t, SHARED_BYTES + 1024);
  SET(device, shared_opt_in, size_t, SHARED_BYTES);
  return 0;
}

int cudaGetDeviceProperties(void *device) { return describe(device, 384, 604, 624, 672); }
/* CUDA 12's, for older wheels. */
int cudaGetDeviceProperties_v2(void *device) { return describe(device, 388, 624, 640, 696); }

int cudaDeviceGetAttribute(int *value, int attribute) {
  const int values[] = {
      [1] = 1024, [5] = INT32_MAX, [6] = 65535, [7] = 65535, [8] = 48 << 10, [10] = 32,
      [16] = PROCESSORS, [38] = 48 << 20, [39] = 1536, [75] = capability / 10,
      [76] = capability % 10, [81] = SHARED_BYTES + 1024, [97] = SHARED_BYTES, [255] = 0};
  *value = values[attribute];
  return 0;
}

int cudaFuncGetAttributes(void *attributes) {
  memset(attributes, 0, 56);
  SET(attributes, 24, int, 1024);       /* maxThreadsPerBlock */
  SET(attributes, 32, int, capability); /* ptxVersion */
  SET(attributes, 36, int, capability); /* binaryVersion */
  return 0;
}

int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count) { *count = 2; return 0; }
const char *cudaGetErrorName(int error) { return "cudaError"; }
const char *cudaGetErrorString(int error) {
  return error == OUT_OF_MEMORY ? "out of memory" : "not permitted while capturing";
}

static int succeed(void) { return 0; }
int cudaGetDriverEntryPointByVersion(char *name, void **function, int version, long flags, int *status) {
  *function = succeed;
  if (status) *status = 0;
  return 0;
}

/* Memory. The page in front of an allocation holds its size. */

int cudaMalloc(char **address, size_t bytes) {
  if (blocking("allocate", bytes)) return NOT_WHILE_CAPTURING;
  if (held + bytes > capacity) return OUT_OF_MEMORY;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = mmap(NULL, PAGE + bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  held += *(size_t *)start = bytes;
  *address = start + PAGE;
  return 0;
}

int cudaFree(char *address) {
  if (!address) return 0;
  size_t bytes = *(size_t *)(address - PAGE);
  held -= bytes;
  munmap(address - PAGE, PAGE + bytes);
  return blocking("free", bytes);
}

int cudaMallocHost(void **address, size_t bytes) {
  *address = aligned_alloc(PAGE, (bytes / PAGE + 1) * PAGE);
  return blocking("pin", bytes);
}

int cudaHostAlloc(void **address, size_t bytes) { return cudaMallocHost(address, bytes); }
int cudaFreeHost(void *address) { free(address); return 0; }

int cudaMemGetInfo(size_t *unused, size_t *total) {
  *unused = (*total = capacity) - held;
  return 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, void *stream) {
  const char *name = kind == HOST_TO_DEVICE ? "upload" : kind == DEVICE_TO_HOST ? "download" : "copy";
  note("%s %zu\n", name, bytes);
  memmove(to, from, bytes);
  return 0;
}

int cudaMemcpy(void *to, const void *from, size_t bytes, int kind) {
  cudaMemcpyAsync(to, from, bytes, kind, NULL);
  return blocking("wait", 0);
}

/* The one symbol that is read holds the shared memory that the XQA attention kernel needs. */
int cudaMemcpyFromSymbol(unsigned *to) {
  *to = 64 << 10;
  return blocking("wait", 0);
}

/* Streams, events and graphs. */

int cudaStreamCreate(uintptr_t *stream) { return new_handle(stream); }
int cudaStreamCreateWithFlags(uintptr_t *stream) { return new_handle(stream); }
int cudaEventCreate(uintptr_t *event) { return new_handle(event); }
int cudaEventCreateWithFlags(uintptr_t *event) { return new_handle(event); }
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 1; return 0; }
int cudaStreamSynchronize(void) { return blocking("wait", 0); }
int cudaEventSynchronize(void) { return blocking("wait", 0); }
int cudaDeviceSynchronize(void) { return blocking("wait", 0); }
int cudaStreamIsCapturing(void *stream, int *status) { *status = is_capturing; return 0; }
int cudaGraphInstantiate(uintptr_t *executable) { return new_handle(executable); }
int cudaGraphLaunch(void) { note("replay\n"); return 0; }

int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
  note("callback\n");
  function(argument);
  return 0;
}

int cudaStreamBeginCapture(void) {
  note("begin\n");
  is_capturing = 1, is_spoilt = 0;
  return 0;
}

int cudaStreamEndCapture(void *stream, uintptr_t *graph) {
  note("end\n");
  is_capturing = 0;
  return is_spoilt ? CAPTURE_SPOILT : new_handle(graph);
}

/* Kernels, which a library registers by name as it is loaded. */

static struct { const void *function; const char *name; } kernels[KERNELS];
static struct { dim3 grid, block; size_t shared; void *stream; } configuration;

static size_t place_of(const void *function) {
  size_t place = (uintptr_t)function / 16 % KERNELS;
  while (kernels[place].function && kernels[place].function != function) place = (place + 1) % KERNELS;
  return place;
}

void __cudaRegisterFunction(void *module, const void *function, char *device_name, const char *name) {
  size_t place = place_of(function);
  kernels[place].function = function, kernels[place].name = name;
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
  configuration = (typeof(configuration)){grid, block, shared, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  *grid = configuration.grid, *block = configuration.block;
  *shared = configuration.shared, *stream = configuration.stream;
  return 0;
}

static int launch(const void *function, void *stream) {
  note("%s %s\n", stream ? "kernel" : "stray", kernels[place_of(function)].name);
  return 0;
}

int cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared, void *stream) {
  return launch(function, stream);
}

int __cudaGetKernel(const void **kernel, const void *function) { *kernel = function; return 0; }
int cudaLaunchKernelExC(void **settings, const void *function) { return launch(function, settings[4]); }
int __cudaLaunchKernel() __attribute__((alias("cudaLaunchKernel")));
int cudaLaunchCooperativeKernel() __attribute__((alias("cudaLaunchKernel")));
