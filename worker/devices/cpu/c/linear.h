// One linear layer's work on some rows, in three stages of tasks that may run side by side. linear.c has them.
#pragma once
#include "matrix.h"

// A band of rows stays in the second-level cache while the panels pass.
#define BAND_ROWS 96

// Adds B A x to the product. Both are NULL for an adapter that leaves this layer alone.
typedef struct {
  const Matrix *a, *b;
} Adapter;

typedef struct {
  const Matrix *matrix;
  // Which of the stack's matrices, and of its adapters'.
  size_t member;
  // The panel that is needed after the last one, or NULL.
  const char *next;
  // y = residual + scale × (W norm(x) + bias)
  const float *x, *gain, *bias, *residual;
  float epsilon, scale;
  // A gated matrix has GELU in place of SiLU.
  bool gelu;
  float *y;
  size_t rows;
  // Where in x each row is, or NULL if they are in order.
  const int32_t *sources;
  // Each row's index among the adapters, or NULL if the layer takes none.
  const int32_t *slots;
  const Adapter *adapters;
  // As `rank_chunks` gives it, or more.
  size_t middle_chunks;

  // The rest is set by `prepare`.
  size_t tiles, bands;
  // The rows as tiles read them: [tile][chunk][row of the tile][STEPS]. For int8 each word is two 16-bit integers.
  float *packed;
  // A x, packed as the rows are.
  float *middle;
  // For int8, the size of each row's unit.
  float *units;
} Linear;

// How many chunks the highest rank among these slots' adapters takes.
size_t rank_chunks(const Adapter *adapters, const int32_t *slots, size_t count);

// How many floats of scratch memory a row needs. It is a whole number of cache lines.
INLINE size_t scratch_width(const Linear *job) { return (chunk_count(job->matrix) + job->middle_chunks) * STEPS + 16; }
void prepare(Linear *job, float *scratch);

// The stages, in their order. The first has a task for each row.
void pack_row(void *context, size_t row);
INLINE size_t adapter_tasks(const Linear *job) { return job->tiles * job->middle_chunks * STEPS / (2 * LANES); }
void apply_a(void *context, size_t task);
INLINE size_t product_tasks(const Linear *job) { return job->bands * panel_count(job->matrix); }
void multiply_band(void *context, size_t task);
