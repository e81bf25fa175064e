// Packs a checkpoint's rows into a matrix, and reads rows back for the embedding.
#include "matrix.h"
#include "kernel.h"

// Where a row lies: its panel's offset in bytes, which of the two vectors, and which lane.
typedef struct {
  size_t panel, half, lane;
} Place;

static Place place_of(const Matrix *matrix, size_t row) {
  size_t output = row % matrix->outputs, member = row / matrix->outputs / (matrix->gated ? 2 : 1);
  size_t panel = member * panel_count(matrix) + output / (matrix->gated ? LANES : 2 * LANES);
  size_t half = matrix->gated ? row / matrix->outputs % 2 : output / LANES % 2;
  return (Place){panel * panel_bytes(matrix), half, output % LANES};
}

// Which element of its panel is the row's weight for an input, for a floating-point type.
INLINE size_t index_of(Type type, Place place, size_t input) {
  if (on_amx(type)) return ((input / 2 * 2 + place.half) * LANES + place.lane) * 2 + input % 2;
  return input * 2 * LANES + (type == BFLOAT16 ? 2 * place.lane + place.half : place.half * LANES + place.lane);
}

INLINE float element(Type type, const void *from, size_t index) {
  if (type == FLOAT32) return ((const float *)from)[index];
  uint16_t half = ((const uint16_t *)from)[index];
  if (type == FLOAT16) return widen_float16(half);
  uint32_t bits = (uint32_t)half << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Each chunk's largest magnitude becomes 127.
static void quantize_row(char *chunk, Place place, const float *row, size_t inputs) {
  for (size_t start = 0; start < inputs; start += chunk_inputs(INT8), chunk += chunk_bytes(INT8)) {
    size_t count = least(inputs - start, chunk_inputs(INT8));
    floats peaks = splat(0x1p-100f);
    for (size_t at = 0; at < count; at += LANES) {
      floats part = load_some(row + start + at, count - at);
      peaks = larger(peaks, larger(part, -part));
    }
    float scale = largest_lane(peaks) / 127;
    ((float *)(chunk + STEPS * step_bytes(INT8)))[place.half * LANES + place.lane] = scale;
    int8_t *to = (int8_t *)chunk + 4 * place.lane + place.half;
    for (size_t at = 0; at < count; at += LANES) {
      ints rounded = (ints)(load_some(row + start + at, count - at) / scale + ROUNDER);
      UNROLL for (size_t lane = 0; lane < LANES; lane++) {
        to[(at + lane) / 2 * step_bytes(INT8) + lane % 2 * 2] = (int8_t)rounded[lane];
      }
    }
  }
}

EXPORT size_t matrix_bytes(const Matrix *matrix) {
  return sizeof *matrix + matrix->members * panel_count(matrix) * panel_bytes(matrix);
}

void pack_rows(Matrix *matrix, size_t first, size_t count, Type stored, const void *rows) {
  size_t inputs = matrix->inputs;
  float widened[inputs];
  for (size_t row = 0; row < count; row++) {
    Place place = place_of(matrix, first + row);
    char *panel = matrix->panels + place.panel;
    Type type = matrix->type;
    if (type == FLOAT16 || type == BFLOAT16) {
      const uint16_t *from = (const uint16_t *)rows + row * inputs;
      for (size_t at = 0; at < inputs; at++) ((uint16_t *)panel)[index_of(type, place, at)] = from[at];
      continue;
    }
    for (size_t at = 0; at < inputs; at++) widened[at] = element(stored, rows, row * inputs + at);
    if (type == INT8) quantize_row(panel, place, widened, inputs);
    else
      for (size_t at = 0; at < inputs; at++) ((float *)panel)[index_of(FLOAT32, place, at)] = widened[at];
  }
}

typedef struct {
  const Matrix *matrix;
  const int32_t *ids;
  float *y;
} Lookup;

static void look_up(void *job, size_t token) {
  const Lookup *lookup = job;
  const Matrix *matrix = lookup->matrix;
  Place place = place_of(matrix, (size_t)lookup->ids[token]);
  float *y = lookup->y + token * matrix->inputs;
  for (size_t at = 0; at < matrix->inputs; at++) {
    y[at] = element(matrix->type, matrix->panels + place.panel, index_of(matrix->type, place, at));
  }
}

// Inputs: token IDs, and a floating-point matrix, which a tied model shares with its last linear layer.
EXPORT Status embed(const Kernel *kernel, void *context) {
  Input ids = input(kernel, context, 0);
  Lookup lookup = {.matrix = input(kernel, context, 1).data, .ids = ids.data};
  Status error = output(kernel, context, 0, ids.length, lookup.matrix->inputs, &lookup.y);
  return error ? error : kernel->parallel(context, look_up, ids.length, 0, &lookup);
}
