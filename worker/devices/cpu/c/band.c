// A linear layer on one band of rows, with the norm before it, each row's adapter beside it, and the bias, gate and
// residual after it.
//
// An output is the sum of a few chains of multiply-adds, over its inputs in their order. Tiles and threads decide only
// which chains run side by side, so a row's result does not depend on the other rows.
#include "band.h"

// Two sums a row, and four registers left for the operands.
#define TILE_ROWS (REGISTERS == 32 ? 12 : 6)
// A chain's rounding error grows with its length. In int8 a chain is one chunk.
#define CHAIN_CHUNKS 6
// How far ahead a lone tile fetches. It waits for memory anyway, and a whole panel past a thread's last would be
// wasted.
#define LEAD_BYTES 6144

size_t rank_chunks(const Adapter *adapters, const int32_t *slots, size_t count) {
  size_t most = 0;
  for (size_t row = 0; slots && adapters && row < count; row++) {
    const Matrix *b = adapters[slots[row]].b;
    if (b && chunk_count(b) > most) most = chunk_count(b);
  }
  return most;
}

void prepare(Linear *job, float *scratch) {
  job->tiles = pieces(job->rows, TILE_ROWS);
  job->parts = (uint16_t *)scratch;
  job->packed = scratch + job->rows * parts_width(job->matrix);
  job->middle = job->packed + job->rows * chunk_count(job->matrix) * STEPS;
  job->units = job->middle + job->rows * job->middle_chunks * STEPS;
}

// Tiles are as even as they can be, since one with few rows is slow.
INLINE size_t first_row(const Linear *job, size_t tile) { return tile * job->rows / job->tiles; }

// Turns a row into 16-bit integers, in place, and returns their unit. That is NaN unless the row is finite.
static float quantize(float *row, size_t width) {
  floats peaks = splat(0x1p-100f), poison = {0};
  for (size_t at = 0; at < width; at += LANES) {
    peaks = larger(peaks, larger(load(row + at), -load(row + at)));
    poison += load(row + at) * 0;
  }
  float scale = largest_lane(peaks) / INT16_MAX;
  for (size_t at = 0; at < width; at += LANES) {
    typedef int16_t narrow __attribute__((vector_size(2 * LANES)));
    narrow integers = __builtin_convertvector((ints)(load(row + at) / scale + ROUNDER), narrow);
    memcpy((int16_t *)row + at, &integers, sizeof integers);
  }
  for (int lane = 0; lane < LANES; lane++) scale += poison[lane];
  return scale;
}

void pack_row(void *context, size_t row) {
  const Linear *job = context;
  size_t inputs = job->matrix->inputs, chunks = chunk_count(job->matrix);
  size_t width = chunks * chunk_inputs(job->matrix->type);
  bool integer = job->matrix->type == INT8;
  const float *x = job->x + (job->sources ? (size_t)job->sources[row] : row) * inputs;
  float buffer[width];
  if (job->gain || integer || width > inputs) {
    if (job->gain) normalize(buffer, x, job->gain, inputs, job->epsilon);
    else memcpy(buffer, x, inputs * sizeof(float));
    memset(buffer + inputs, 0, (width - inputs) * sizeof(float));
    if (integer) job->units[row] = quantize(buffer, width);
    x = buffer;
  }
#if defined(AMX)
  if (on_amx(job->matrix->type)) split_row(job, row, x);
  if (on_amx(job->matrix->type) && !job->middle_chunks) return;
#endif
  size_t tile = ((row + 1) * job->tiles - 1) / job->rows;
  size_t first = first_row(job, tile), rows = first_row(job, tile + 1) - first;
  float *to = job->packed + (first * chunks + row - first) * STEPS;
  // Another core may have been the last to use this memory, so a row's share of the next tile is asked for now.
  const float *ahead = tile + 1 < job->tiles ? job->packed + (row + rows) * chunks * STEPS : to;
  for (size_t chunk = 0; chunk < chunks; chunk++, to += rows * STEPS, x += STEPS) {
    UNROLL for (size_t at = 0; at < STEPS; at += 16) __builtin_prefetch(ahead + chunk * STEPS + at, 1);
    UNROLL for (size_t at = 0; at < STEPS; at += LANES) store(to + at, load(x + at));
  }
}

// One tile of rows times one panel. Meanwhile the memory from `ahead` on is fetched, `stride` bytes a step.
typedef struct {
  const float *x;
  const char *weights, *ahead;
  size_t chunks, stride;
  floats sums[TILE_ROWS][2];
} Tile;

INLINE void multiply_rows(Type type, int rows, Tile *tile) {
  const float *x = tile->x;
  const char *weights = tile->weights, *ahead = tile->ahead;
  size_t stride = tile->stride;
  floats sums[TILE_ROWS][2];
  UNROLL for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);
  UNROLL for (int row = 0; row < rows; row++) tile->sums[row][0] = tile->sums[row][1] = splat(0);
  for (size_t chunk = tile->chunks; chunk > 0; chunk--, x += (rows - 1) * STEPS) {
    UNROLL_TWICE for (size_t step = 0; step < STEPS; step++, x++, ahead += stride) {
      __builtin_prefetch(ahead, 0, 2);
      if (step_bytes(type) > 64) __builtin_prefetch(ahead + 64, 0, 2);
      floats weight[2];
      load_step(type, weights, step, &weight[0], &weight[1]);
      UNROLL for (int row = 0; row < rows; row++) {
        floats value = splat(x[row * STEPS]);
        UNROLL for (int half = 0; half < 2; half++) {
          floats *sum = &sums[row][half];
          if (type == INT8) *sum = multiply_add_pairs(value, weight[half], *sum);
          else *sum = multiply_add(value, weight[half], *sum);
        }
      }
    }
    weights += STEPS * step_bytes(type);
    if (type != INT8 && (chunk - 1) % CHAIN_CHUNKS != 0) continue;
    // Otherwise the compiler holds the totals in registers too, and spills.
    __asm__("" ::: "memory");
    UNROLL for (int half = 0; half < 2; half++, weights += type == INT8 ? sizeof(floats) : 0) {
      UNROLL for (int row = 0; row < rows; row++) {
        floats sum = sums[row][half], *total = &tile->sums[row][half];
        if (type == INT8) *total = multiply_add(__builtin_convertvector((ints)sum, floats), load(weights), *total);
        else *total += sum;
        sums[row][half] = splat(0);
      }
    }
  }
}

// The compiler makes a copy of the loop above for each type and number of rows.
INLINE void multiply_type(Type type, size_t rows, Tile *tile) {
  UNROLL for (int count = 1; count <= TILE_ROWS; count++) {
    if (rows == (size_t)count) multiply_rows(type, count, tile);
  }
}

static __attribute__((noinline)) void multiply(Type type, size_t rows, Tile *tile) {
  switch (type) {
  case FLOAT32: multiply_type(FLOAT32, rows, tile); break;
  case FLOAT16: multiply_type(FLOAT16, rows, tile); break;
  case BFLOAT16: multiply_type(BFLOAT16, rows, tile); break;
  case INT8: multiply_type(INT8, rows, tile); break;
  }
}

// The adapter of a tile's row, unless it has none or an earlier row of the tile has the same.
INLINE const Adapter *new_adapter(const Linear *job, size_t first, size_t at) {
  const int32_t *slots = job->slots + first;
  for (size_t earlier = at; earlier > 0; earlier--) {
    if (slots[earlier - 1] == slots[at]) return NULL;
  }
  return job->adapters[slots[at]].a ? &job->adapters[slots[at]] : NULL;
}

INLINE void multiply_panel(const Matrix *matrix, size_t member, size_t panel, const float *x, size_t rows, Tile *tile) {
  tile->x = x;
  tile->weights = panel_of(matrix, member, panel);
  tile->ahead = tile->weights + chunk_bytes(FLOAT32);
  tile->chunks = chunk_count(matrix);
  tile->stride = step_bytes(matrix->type);
  multiply(matrix->type, rows, tile);
}

// One tile times one panel of each A that its rows have. The whole tile is multiplied, and each row keeps its own.
void apply_a(void *context, size_t task) {
  const Linear *job = context;
  size_t panel = task / job->tiles, first = first_row(job, task % job->tiles);
  size_t rows = first_row(job, task % job->tiles + 1) - first, column = panel * 2 * LANES;
  float *to = job->middle + (first * job->middle_chunks + column / STEPS * rows) * STEPS + column % STEPS;
  for (size_t at = 0; at < rows * 2; at++) store(to + at / 2 * STEPS + at % 2 * LANES, splat(0));
  for (size_t at = 0; at < rows; at++) {
    const Adapter *adapter = new_adapter(job, first, at);
    if (!adapter || panel >= panel_count(adapter->a)) continue;
    Tile tile;
    multiply_panel(adapter->a, job->member, panel, job->packed + first * chunk_count(adapter->a) * STEPS, rows, &tile);
    for (size_t row = at; row < rows; row++) {
      if (job->slots[first + row] != job->slots[first + at]) continue;
      float unit = adapter->a->type == INT8 ? job->units[first + row] : 1;
      UNROLL for (size_t half = 0; half < 2; half++)
          store(to + row * STEPS + half * LANES, tile.sums[row][half] * unit);
    }
  }
}

// Adds one panel of B times the middle to the sums of the tile's rows.
static void apply_b(const Linear *job, size_t first, size_t rows, size_t panel, floats sums[][2]) {
  for (size_t at = 0; at < rows; at++) {
    const Adapter *adapter = new_adapter(job, first, at);
    if (!adapter) continue;
    Tile tile;
    multiply_panel(adapter->b, job->member, panel, job->middle + first * job->middle_chunks * STEPS, rows, &tile);
    for (size_t row = at; row < rows; row++) {
      if (job->slots[first + row] != job->slots[first + at]) continue;
      UNROLL for (size_t half = 0; half < 2; half++) sums[row][half] += tile.sums[row][half];
    }
  }
}

// The approximation with tanh, as (1 + tanh(u)) / 2 is the sigmoid of 2u.
INLINE floats gelu(floats x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }

INLINE void write_row(const Linear *job, size_t row, size_t panel, const floats sums[2]) {
  size_t outputs = job->matrix->outputs;
  bool gated = job->matrix->gated;
  floats gate = {0};
  UNROLL for (size_t half = 0; half < 2; half++) {
    size_t column = (gated ? panel : 2 * panel + half) * LANES;
    if (column >= outputs) return;
    size_t count = outputs - column, at = row * outputs + column;
    floats y = sums[half];
    if (job->bias) y += load_some(job->bias + (gated ? half * outputs : 0) + column, count);
    if (gated && half == 0) {
      gate = job->gelu ? gelu(y) : silu(y);
      continue;
    }
    if (gated) y *= gate;
    y *= job->scale;
    if (job->residual) y += load_some(job->residual + at, count);
    store_some(job->y + at, y, count);
  }
}

// Another core was often the last to use these lines, and the product hides the wait for them.
INLINE void fetch_outputs(const Linear *job, size_t row, size_t panel) {
  size_t width = job->matrix->gated ? LANES : 2 * LANES, first = row * job->matrix->outputs + panel * width;
  for (size_t at = first; at < first + width; at += 16) {
    __builtin_prefetch(job->y + at, 1);
    if (job->residual) __builtin_prefetch(job->residual + at);
  }
}

#if defined(AMX)
static void multiply_on_amx(const Linear *job, size_t panel, const char *weights, const char *next) {
  floats sums[BAND_ROWS][2] __attribute__((aligned(64)));
  for (size_t row = 0; row < job->rows; row++) fetch_outputs(job, row, panel);
  multiply_parts(job, weights, next, sums);
  for (size_t tile = 0; tile < job->tiles && job->middle_chunks; tile++) {
    size_t row = first_row(job, tile);
    apply_b(job, row, first_row(job, tile + 1) - row, panel, sums + row);
  }
  for (size_t row = 0; row < job->rows; row++) write_row(job, row, panel, sums[row]);
}
#endif

// The band's tiles share the fetching of the next panel, so that memory is never waited for.
void multiply_band(void *context, size_t panel) {
  const Linear *job = context;
  const Matrix *matrix = job->matrix;
  size_t bytes = panel_bytes(matrix);
  Tile tile;
  tile.weights = panel_of(matrix, job->member, panel);
  const char *next = job->next && panel + 1 == panel_count(matrix) ? job->next : tile.weights + bytes;
#if defined(AMX)
  if (on_amx(matrix->type)) {
    multiply_on_amx(job, panel, tile.weights, next);
    return;
  }
#endif
  tile.chunks = chunk_count(matrix);
  tile.stride = pieces(bytes, job->tiles * tile.chunks * STEPS);
  for (size_t index = 0; index < job->tiles; index++) {
    size_t row = first_row(job, index), rows = first_row(job, index + 1) - row;
    tile.x = job->packed + row * tile.chunks * STEPS;
    tile.ahead = job->tiles == 1 && next != job->next ? tile.weights + LEAD_BYTES : next + index * bytes / job->tiles;
    for (size_t at = 0; at < rows; at++) fetch_outputs(job, row + at, panel);
    multiply(matrix->type, rows, &tile);
    for (size_t at = 0; at < rows * 2 && matrix->type == INT8; at++)
      tile.sums[at / 2][at % 2] *= job->units[row + at / 2];
    if (job->middle_chunks) apply_b(job, row, rows, panel, tile.sums);
    for (size_t at = 0; at < rows; at++) write_row(job, row + at, panel, tile.sums[at]);
  }
}
