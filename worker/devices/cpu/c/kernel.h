// What an operator needs from onnxruntime. custom-operators.ts registers the operators, and hands them this table.
#pragma once
#include <stddef.h>
#include <stdint.h>

// NULL, or an error.
typedef void *Status;

typedef struct {
  Status (*input)(void *context, size_t index, void **value);
  Status (*output)(void *context, size_t index, const int64_t *shape, size_t rank, void **value);
  Status (*data)(void *value, void **data);
  Status (*bytes)(void *value, size_t *bytes);
  // Runs tasks on the session's threads, each of which starts on its own range of neighbours.
  Status (*parallel)(void *context, void (*task)(void *, size_t), size_t tasks, size_t batches, void *job);
  size_t threads;
} Kernel;

// Every input that is counted has elements of four bytes.
typedef struct {
  void *data;
  size_t length;
} Input;

static inline Input input(const Kernel *kernel, void *context, size_t index) {
  Input result = {0};
  void *value = NULL;
  kernel->input(context, index, &value);
  kernel->data(value, &result.data);
  kernel->bytes(value, &result.length);
  result.length /= 4;
  return result;
}

// An input's data, or NULL if the node leaves it out.
static inline void *optional(const Kernel *kernel, void *context, size_t index) {
  void *value = NULL;
  kernel->input(context, index, &value);
  return value ? input(kernel, context, index).data : NULL;
}

// Allocates a matrix of floats. An operator's second output is its scratch memory, which no node reads.
static inline Status output(const Kernel *kernel, void *context, size_t index, size_t rows, size_t width, void *data) {
  void *value = NULL;
  Status error = kernel->output(context, index, (int64_t[]){(int64_t)rows, (int64_t)width}, 2, &value);
  return error ? error : kernel->data(value, data);
}
