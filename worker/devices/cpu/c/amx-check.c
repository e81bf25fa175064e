// What the matrix unit must get right before it serves: a product to float32's precision, and the same bits for a row
// in any batch.
#if defined(AMX)
#include "band.h"

// No size is a multiple of a tile's.
enum { ROWS = 41, INPUTS = 75, OUTPUTS = 45, CHUNKS = (INPUTS + STEPS - 1) / STEPS };

// Between 0.5 and 1, with all of its bits in use. Where no terms cancel, a lost part shows in every sum.
static float fraction(uint32_t *state) {
  *state = *state * 1664525 + 1013904223;
  return (float)(*state >> 9 | 1 << 23) * 0x1p-24f;
}

static void multiply_all(const Matrix *matrix, const float *x, size_t rows, float *y) {
  Linear job = {.matrix = matrix, .x = x, .y = y, .rows = rows, .scale = 1};
  float scratch[rows * scratch_width(&job)] __attribute__((aligned(64)));
  prepare(&job, scratch);
  for (size_t row = 0; row < rows; row++) pack_row(&job, row);
  for (size_t panel = 0; panel < panel_count(matrix); panel++) multiply_band(&job, panel);
}

EXPORT bool amx_agrees(void) {
  float x[ROWS][INPUTS], weights[OUTPUTS][INPUTS], together[ROWS][OUTPUTS], alone[OUTPUTS];
  uint16_t stored[OUTPUTS][INPUTS];
  uint32_t state = 1;
  for (int at = 0; at < INPUTS; at++) {
    for (int row = 0; row < ROWS; row++) x[row][at] = fraction(&state) * (float)(row - 20);
    for (int output = 0; output < OUTPUTS; output++) {
      words bits = (words)splat(output % 3 ? fraction(&state) : -fraction(&state)) & 0xffff0000;
      weights[output][at] = ((floats)bits)[0];
      stored[output][at] = (uint16_t)(bits[0] >> 16);
    }
  }
  union {
    Matrix matrix;
    uint16_t room[sizeof(Matrix) / 2 + (size_t)(OUTPUTS + 2 * LANES) * CHUNKS * STEPS];
  } packed = {.room = {0}};
  packed.matrix = (Matrix){.type = BFLOAT16, .outputs = OUTPUTS, .inputs = INPUTS, .members = 1};
  pack_rows(&packed.matrix, 0, OUTPUTS, BFLOAT16, stored);

  multiply_all(&packed.matrix, (const float *)x, ROWS, (float *)together);
  for (int row = 0; row < ROWS; row++) {
    multiply_all(&packed.matrix, x[row], 1, alone);
    for (int output = 0; output < OUTPUTS; output++) {
      double exact = 0, found = alone[output];
      for (int at = 0; at < INPUTS; at++) exact += (double)x[row][at] * weights[output][at];
      bool close = __builtin_fabs(found - exact) <= __builtin_fabs(exact) * 0x1p-19;
      if (!close || found != together[row][output]) return false;
    }
  }
  return true;
}
#endif
