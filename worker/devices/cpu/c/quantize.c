// Makes the int8 form of a packed matrix, with the values that `pack_rows` would give it.
#include "matrix.h"

// `steps` of a panel, which are a chunk's worth unless they are its last.
static void quantize_chunk(char *chunk, Type type, const char *from, size_t steps) {
  floats weights[2 * STEPS][2] = {{{0}}}, scales[2] = {splat(0x1p-100f), splat(0x1p-100f)};
  for (size_t step = 0; step < steps; step++) {
    floats *pair = weights[step];
    load_step(type, from, step, &pair[0], &pair[1]);
    UNROLL for (int half = 0; half < 2; half++) scales[half] = larger(scales[half], larger(pair[half], -pair[half]));
  }
  UNROLL for (size_t half = 0; half < 2; half++) {
    scales[half] /= 127;
    store(chunk + STEPS * step_bytes(INT8) + half * sizeof(floats), scales[half]);
  }
  for (size_t step = 0; step < STEPS; step++) {
    words bytes = {0};
    UNROLL for (size_t at = 0; at < 4; at++) {
      bytes |= ((words)(weights[2 * step + at / 2][at % 2] / scales[at % 2] + ROUNDER) & 0xff) << (uint32_t)(8 * at);
    }
    store(chunk + step * step_bytes(INT8), (floats)bytes);
  }
}

EXPORT size_t quantized_bytes(const Matrix *from) {
  Matrix to = *from;
  to.type = INT8;
  return sizeof to + to.members * panel_count(&to) * panel_bytes(&to);
}

// `from` has a floating-point type.
EXPORT void quantize_matrix(const Matrix *from, Matrix *to) {
  *to = *from;
  to->type = INT8;
  size_t steps = chunk_count(from) * STEPS;
  char *chunk = to->panels;
  for (size_t panel = 0; panel < from->members * panel_count(from); panel++) {
    for (size_t first = 0; first < steps; first += chunk_inputs(INT8), chunk += chunk_bytes(INT8)) {
      const char *source = from->panels + panel * panel_bytes(from) + first * step_bytes(from->type);
      quantize_chunk(chunk, from->type, source, least(steps - first, chunk_inputs(INT8)));
    }
  }
}
