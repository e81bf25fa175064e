// One linear layer's work on a band of rows, in three stages of tasks that may run side by side.
#pragma once
#include "matrix.h"

// A band of rows stays in the second-level cache while the panels pass.
#if defined(AMX)
#define BAND_ROWS 64
#else
#define BAND_ROWS 96
#endif
// How many bfloat16 a float32 is split into, for the matrix unit.
#define PARTS 3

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
  size_t tiles;
  // The rows as tiles read them: [tile][chunk][row of the tile][STEPS]. For int8 each word is two 16-bit integers.
  float *packed;
  // The rows as the matrix unit reads them. Then only adapters need `packed`.
  uint16_t *parts;
  // A x, packed as the rows are.
  float *middle;
  // For int8, the size of each row's unit.
  float *units;
} Linear;

// How many chunks the highest rank among these slots' adapters takes.
size_t rank_chunks(const Adapter *adapters, const int32_t *slots, size_t count);

INLINE size_t parts_width(const Matrix *matrix) {
  return on_amx(matrix->type) ? chunk_count(matrix) * PARTS * STEPS / 2 : 0;
}

// How many floats of scratch memory a row needs. It is a whole number of cache lines.
INLINE size_t scratch_width(const Linear *job) {
  return (chunk_count(job->matrix) + job->middle_chunks) * STEPS + parts_width(job->matrix) + 16;
}
// The job has no more rows than a band.
void prepare(Linear *job, float *scratch);

// The stages, in their order. The first has a task for each row, and the last for each panel.
void pack_row(void *context, size_t row);
INLINE size_t adapter_tasks(const Linear *job) { return job->tiles * job->middle_chunks * STEPS / (2 * LANES); }
void apply_a(void *context, size_t task);
void multiply_band(void *context, size_t panel);

#if defined(AMX)
// amx.c has these. `x` is whole chunks. `sums` gets every row's, while the panel at `ahead` is fetched.
void split_row(const Linear *job, size_t row, const float *x);
void multiply_parts(const Linear *job, const char *panel, const char *ahead, floats sums[][2]);
#endif
