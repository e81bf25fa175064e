// Stands in for NVIDIA's libraries under onnxruntime's real CUDA provider, as an H100 with 80 GiB.
//
// Memory and copies are real, kernels and graphs do nothing, and everything is counted. So it shows where nodes are
// placed, what they allocate and what crosses the bus. It proves no result. install.js adds the functions that need
// only succeed.
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { SUCCESS = 0, NO_MEMORY = 2, BAD_CONFIGURATION = 9, BAD_DEVICE = 101, IN_CAPTURE = 900 };
enum { TO_DEVICE = 1, TO_HOST = 2, ON_DEVICE = 3 };
enum { DEVICES = 2, PAGE = 4096 };
static const size_t capacity = (size_t)80 << 30;

// As `counterNames` in stand-ins.js. `devices` has a bit for each one that was opened.
static struct {
  _Atomic int64_t allocated, bytes_to_device, bytes_to_host, bytes_on_device, launches, waits, captures, graph_launches,
      captured_host_copies, plans, devices;
} count;
static _Atomic size_t taken_by_others, largest_copy = SIZE_MAX, handles;
static _Thread_local int device, last_error;
static _Thread_local bool capturing;

void stand_in_counts(void *to) { memcpy(to, &count, sizeof count); }

// Another process takes all but so many bytes of what is free.
void stand_in_leave_free(size_t bytes) {
  size_t left = capacity - (size_t)count.allocated;
  taken_by_others = bytes < left ? left - bytes : 0;
}

// Larger copies are only counted, so that the device's weights take none of the host's memory.
void stand_in_skip_copies_over(size_t bytes) { largest_copy = bytes; }

int stand_in_launch(void) {
  count.launches++;
  return SUCCESS;
}

int stand_in_handle(void **handle) {
  count.devices |= 1 << device;
  static char unused[1 << 24];
  *handle = unused + ++handles * 16 % sizeof unused;
  return SUCCESS;
}

static int fail(int error) { return last_error = error; }
int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
  int error = last_error;
  last_error = SUCCESS;
  return error;
}

const char *cudaGetErrorString(int error) { return error == NO_MEMORY ? "out of memory" : "not permitted"; }
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

// Each fact's number as a cudaDeviceAttr, and its offset in CUDA 13's cudaDeviceProp.
static const struct {
  int attribute, offset, value;
} facts[] = {
    {1, 320, 1024},       // threads in a block
    {2, 324, 1024},       // a block's x
    {3, 328, 1024},       // y
    {4, 332, 64},         // z
    {5, 336, INT32_MAX},  // a grid's x
    {6, 340, 65535},      // y
    {7, 344, 65535},      // z
    {8, 296, 48 << 10},   // a block's shared memory
    {10, 308, 32},        // threads in a warp
    {12, 304, 65536},     // a block's registers
    {16, 384, 132},       // multiprocessors
    {38, 596, 50 << 20},  // second-level cache
    {39, 604, 2048},      // a multiprocessor's threads
    {75, 360, 9},         // major compute capability
    {81, 624, 228 << 10}, // a multiprocessor's shared memory
    {82, 632, 65536},     // its registers
    {95, 668, 1},         // cooperative launches
    {97, 672, 227 << 10}, // a block's shared memory, on request
    {106, 688, 32},       // a multiprocessor's blocks
    {111, 696, 1024},     // shared memory that a block has reserved
};
enum { FACTS = sizeof facts / sizeof facts[0], PROPERTY_BYTES = 1008, TOTAL_MEMORY_OFFSET = 288 };

static int answer(int *to, int value) {
  *to = value;
  return SUCCESS;
}

int cudaDeviceGetAttribute(int *value, int attribute) {
  for (int at = 0; at < FACTS; at++) {
    if (facts[at].attribute == attribute) return answer(value, facts[at].value);
  }
  return answer(value, 0);
}

int cudaGetDeviceProperties(char *properties) {
  memset(properties, 0, PROPERTY_BYTES);
  memcpy(properties + TOTAL_MEMORY_OFFSET, &capacity, sizeof capacity);
  for (int at = 0; at < FACTS; at++) memcpy(properties + facts[at].offset, &facts[at].value, sizeof(int));
  return SUCCESS;
}

int cudaDriverGetVersion(int *version) { return answer(version, 13000); }
int cudaRuntimeGetVersion(int *version) { return answer(version, 13000); }
int cudaGetDeviceCount(int *devices) { return answer(devices, DEVICES); }
int cudaGetDevice(int *chosen) { return answer(chosen, device); }

int cudaSetDevice(int chosen) {
  if (chosen < 0 || chosen >= DEVICES) return fail(BAD_DEVICE);
  device = chosen;
  count.devices |= 1 << device;
  return SUCCESS;
}

static size_t free_bytes(void) { return capacity - (size_t)count.allocated - taken_by_others; }

int cudaMemGetInfo(size_t *left, size_t *total) {
  *left = free_bytes();
  *total = capacity;
  return SUCCESS;
}

// A page costs nothing until it is written. One more in front holds the size.
int cudaMalloc(void **address, size_t bytes) {
  if (capturing) return fail(IN_CAPTURE);
  if (bytes > free_bytes()) return fail(NO_MEMORY);
  size_t *header = mmap(NULL, bytes + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (header == MAP_FAILED) return fail(NO_MEMORY);
  madvise(header, bytes + PAGE, MADV_NOHUGEPAGE);
  *header = bytes;
  *address = (char *)header + PAGE;
  count.allocated += (int64_t)bytes;
  count.devices |= 1 << device;
  return SUCCESS;
}

int cudaFree(char *address) {
  if (!address) return SUCCESS;
  size_t *header = (size_t *)(address - PAGE);
  count.allocated -= (int64_t)*header;
  return munmap(header, *header + PAGE);
}

int cudaMallocHost(void **address, size_t bytes) { return posix_memalign(address, PAGE, bytes); }
int cudaHostAlloc(void **address, size_t bytes) { return cudaMallocHost(address, bytes); }

int cudaFreeHost(void *address) {
  free(address);
  return SUCCESS;
}

// Whole pages of zeros are dropped, not written.
int cudaMemset(char *to, int value, size_t bytes) {
  size_t dropped = value == 0 && (uintptr_t)to % PAGE == 0 ? bytes - (bytes % PAGE) : 0;
  madvise(to, dropped, MADV_DONTNEED);
  if (bytes - dropped <= largest_copy) memset(to + dropped, value, bytes - dropped);
  return SUCCESS;
}

int cudaMemsetAsync(char *to, int value, size_t bytes) { return cudaMemset(to, value, bytes); }

static void count_copy(int kind, size_t bytes) {
  if (kind == TO_DEVICE) count.bytes_to_device += (int64_t)bytes;
  else if (kind == TO_HOST) count.bytes_to_host += (int64_t)bytes;
  else count.bytes_on_device += (int64_t)bytes;
  count.captured_host_copies += capturing && kind != ON_DEVICE;
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind) {
  count_copy(kind, bytes);
  if (bytes <= largest_copy) memmove(to, from, bytes);
  return SUCCESS;
}

int cudaMemcpy(void *to, const void *from, size_t bytes, int kind) {
  return capturing ? fail(IN_CAPTURE) : cudaMemcpyAsync(to, from, bytes, kind);
}

int cudaMemcpy2DAsync(char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t width, size_t height,
                      int kind) {
  for (size_t row = 0; row < height; row++) cudaMemcpyAsync(to + row * to_pitch, from + row * from_pitch, width, kind);
  return SUCCESS;
}

// Only the shared memory that a decode kernel needs is read in this way.
int cudaMemcpyFromSymbol(int *to) { return capturing ? fail(IN_CAPTURE) : answer(to, 64 << 10); }

int cudaStreamSynchronize(void) {
  if (capturing) return fail(IN_CAPTURE);
  count.waits++;
  return SUCCESS;
}

int cudaDeviceSynchronize(void) { return cudaStreamSynchronize(); }
int cudaEventSynchronize(void) { return cudaStreamSynchronize(); }

int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
  (void)stream;
  function(data);
  return SUCCESS;
}

int cudaStreamBeginCapture(void) {
  capturing = true;
  count.captures++;
  return SUCCESS;
}

int cudaStreamIsCapturing(void *stream, int *status) {
  (void)stream;
  return answer(status, capturing);
}

int cudaStreamEndCapture(void *stream, void **graph) {
  (void)stream;
  capturing = false;
  return stand_in_handle(graph);
}

int cudaGraphLaunch(void) {
  count.graph_launches++;
  return SUCCESS;
}

typedef struct {
  unsigned x, y, z;
} Extent;

typedef struct {
  Extent grid, block;
} Launch;

static _Thread_local Launch pushed;

// As a GPU does, it refuses an empty or oversized launch.
int cudaLaunchKernel(void *kernel, Extent grid, Extent block) {
  (void)kernel;
  size_t threads = (size_t)block.x * block.y * block.z;
  bool empty = grid.x == 0 || grid.y == 0 || grid.z == 0 || threads == 0;
  return empty || grid.y > 65535 || grid.z > 65535 || threads > 1024 ? fail(BAD_CONFIGURATION) : stand_in_launch();
}

int cudaLaunchKernelExC(const Launch *launch, void *kernel) {
  return cudaLaunchKernel(kernel, launch->grid, launch->block);
}

// NOLINTBEGIN(bugprone-reserved-identifier): these are the names that the provider links to.
int __cudaLaunchKernel(void *kernel, Extent grid, Extent block) { return cudaLaunchKernel(kernel, grid, block); }

int __cudaGetKernel(void **kernel, void *function) {
  *kernel = function;
  return SUCCESS;
}

int __cudaPushCallConfiguration(Extent grid, Extent block) {
  pushed = (Launch){grid, block};
  return SUCCESS;
}

int __cudaPopCallConfiguration(Extent *grid, Extent *block) {
  *grid = pushed.grid;
  *block = pushed.block;
  return SUCCESS;
}
// NOLINTEND(bugprone-reserved-identifier)

int cudaFuncGetAttributes(void *to) {
  struct {
    size_t shared, constant, local;
    int threads, registers, ptx_version, binary_version;
  } attributes = {.threads = 1024, .registers = 32, .ptx_version = 90, .binary_version = 90};
  memcpy(memset(to, 0, 144), &attributes, sizeof attributes);
  return SUCCESS;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return answer(blocks, 2); }

// The experts' kernels look up the driver's function that describes a tensor to Hopper's copy engine.
static int succeed(void) { return SUCCESS; }

int cudaGetDriverEntryPointByVersion(const char *name, int (**function)(void), unsigned version,
                                     unsigned long long flags, int *status) {
  (void)name, (void)version, (void)flags;
  *function = succeed;
  return status ? answer(status, SUCCESS) : SUCCESS;
}

// They are also timed against each other.
int cudaEventElapsedTime(float *milliseconds) {
  *milliseconds = 1;
  return SUCCESS;
}

// cuDNN has an engine for every graph, so it gets all the attention that onnxruntime would give a real one.
enum { EXECUTION_PLAN = 5, INT64 = 3, KNOB = 23, HEURISTICS_RESULTS = 202, CONFIGURED_ENGINE = 300 };

size_t cudnnGetVersion(void) { return 91500; }

int cudnnBackendCreateDescriptor(int kind, void **descriptor) {
  count.plans += kind == EXECUTION_PLAN;
  return stand_in_handle(descriptor);
}

int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t room, int64_t *found, void *values) {
  (void)descriptor;
  bool number = type == INT64 || type == KNOB;
  if (found) *found = number || name == HEURISTICS_RESULTS || name == CONFIGURED_ENGINE;
  if (number && values && room > 0) memset(values, 0, type == INT64 ? 8 : 4);
  return SUCCESS;
}
