// A weight matrix as the linear layer reads it: a header, then panels of two vectors' worth of outputs each.
//
// A panel is a run of chunks, and a chunk is STEPS steps. A step holds one input's weights for all of the panel's
// outputs, or in int8 two inputs'. An int8 chunk ends with a scale for each output. What is past an edge is zero.
#pragma once
#include "vector.h"

#define STEPS 32

// As in kernels.ts.
typedef enum { FLOAT32, FLOAT16, BFLOAT16, INT8 } Type;

typedef struct {
  uint32_t type, outputs, inputs;
  // The matrix has twice the rows: the gate of every output, then its value. A panel holds a vector of each.
  uint32_t gated;
  // It is a stack of this many matrices, such as one for each expert. Their rows follow each other, and so do their
  // panels.
  uint32_t members;
  uint32_t unused[11];
  char panels[];
} Matrix;

INLINE size_t step_bytes(Type type) { return (type == FLOAT32 ? 2 : 1) * sizeof(floats); }
INLINE size_t chunk_bytes(Type type) { return STEPS * step_bytes(type) + (type == INT8 ? 2 * sizeof(floats) : 0); }
INLINE size_t chunk_inputs(Type type) { return type == INT8 ? 2 * STEPS : STEPS; }
INLINE size_t chunk_count(const Matrix *matrix) { return pieces(matrix->inputs, chunk_inputs(matrix->type)); }
INLINE size_t panel_bytes(const Matrix *matrix) { return chunk_count(matrix) * chunk_bytes(matrix->type); }
INLINE size_t panel_count(const Matrix *matrix) { return pieces(matrix->outputs, matrix->gated ? LANES : 2 * LANES); }
INLINE const char *panel_of(const Matrix *matrix, size_t member, size_t panel) {
  return matrix->panels + (member * panel_count(matrix) + panel) * panel_bytes(matrix);
}

// Writes `count` rows from `first` on into zeroed memory. A 16-bit matrix takes only rows of its own type.
EXPORT void pack_rows(Matrix *matrix, size_t first, size_t count, Type stored, const void *rows);

// Whether the matrix unit multiplies this type. Its steps then come in pairs, as the unit reads them: each vector has
// the weights of two inputs, side by side.
INLINE bool on_amx(Type type) {
#if defined(AMX)
  return type == BFLOAT16;
#else
  return (void)type, false;
#endif
}

// The two vectors of a step, counted from the start of a chunk. In bfloat16 and int8 they are interleaved, so that
// shifts and masks widen them.
INLINE void load_step(Type type, const char *chunk, size_t index, floats *first, floats *second) {
  const char *step = chunk + index * step_bytes(type);
  if (on_amx(type)) {
    const char *pair = chunk + index / 2 * 2 * step_bytes(type);
    uint32_t shift = index % 2 * 16;
    *first = (floats)((words)load(pair) >> shift << 16);
    *second = (floats)((words)load(pair + sizeof(floats)) >> shift << 16);
  } else if (type == FLOAT32) {
    *first = load(step);
    *second = load(step + sizeof(floats));
  } else if (type == FLOAT16) {
    *first = load_float16(step);
    *second = load_float16(step + sizeof(floats) / 2);
  } else if (type == BFLOAT16) {
    *first = (floats)((words)load(step) << 16);
    *second = (floats)((words)load(step) & 0xffff0000);
  } else {
    *first = (floats)((shorts)((halves)load(step) << 8) >> 8);
    *second = (floats)((shorts)load(step) >> 8);
  }
}
