// The product of float32 rows and a bfloat16 matrix on the matrix unit, which takes only bfloat16.
//
// A float32 is the sum of three bfloat16 parts, and the product of two bfloat16 is exact in float32. So only the sums
// round, as they do on vectors. One row takes the same instructions as many, and so has the same bits in any batch.
#if defined(AMX)
#include "amx.h"
#include "band.h"

typedef uint16_t narrow __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

// Parts lie as [chunk][part][row][STEPS], so that any run of rows is a tile.
void split_row(const Linear *job, size_t row, const float *x) {
  size_t pitch = job->rows * STEPS, chunks = chunk_count(job->matrix);
  uint16_t *to = job->parts + row * STEPS;
  for (size_t chunk = 0; chunk < chunks; chunk++, x += STEPS, to += PARTS * pitch) {
    UNROLL for (size_t at = 0; at < STEPS; at += LANES) {
      floats rest = load(x + at);
      UNROLL for (size_t part = 0; part < PARTS; part++) {
        *(narrow *)(to + part * pitch + at) = __builtin_convertvector((words)rest >> 16, narrow);
        rest -= (floats)((words)rest & 0xffff0000);
      }
    }
  }
}

// Tiles 0 to 3 are sums, 4 and 5 are parts of rows, and 6 and 7 are a chunk's two vectors' worth of outputs. Shapes
// belong to the thread, and reading them takes a tenth as long as setting them.
static void shape_tiles(size_t rows) {
  TileShapes wanted = {.palette = 1}, current;
  UNROLL for (int tile = 0; tile < 8; tile++) {
    wanted.rows[tile] = (uint8_t)(tile < 6 ? rows : STEPS / 2);
    wanted.row_bytes[tile] = tile == 4 || tile == 5 ? STEPS * sizeof(uint16_t) : sizeof(floats);
  }
  GET_SHAPES(&current);
  if (memcmp(&current, &wanted, sizeof wanted) != 0) SET_SHAPES(&wanted);
}

#define ADD_PART(first, second, tile, from)                                                                            \
  TILE_LOAD(tile, from, STEPS * sizeof(uint16_t));                                                                     \
  TILE_MULTIPLY(first, tile, 6);                                                                                       \
  TILE_MULTIPLY(second, tile, 7)

// A pass over the panel takes two runs of rows. All runs have one length, as tiles have one shape, so the last run may
// overlap the one before it.
void multiply_parts(const Linear *job, const char *panel, const char *ahead, floats sums[][2]) {
  size_t rows = job->rows, runs = pieces(rows, AMX_ROWS), length = pieces(rows, runs);
  size_t chunks = chunk_count(job->matrix), pitch = rows * STEPS, share = chunk_bytes(BFLOAT16) / pieces(runs, 2);
  shape_tiles(length);
  for (size_t run = 0; run < runs; run += 2) {
    size_t upper = least(run * length, rows - length), lower = least(upper + length, rows - length);
    bool both = run + 1 < runs;
    const uint16_t *parts = job->parts;
    const char *weights = panel;
    TILE_ZERO(0);
    TILE_ZERO(1);
    TILE_ZERO(2);
    TILE_ZERO(3);
    for (size_t chunk = 0; chunk < chunks; chunk++, weights += chunk_bytes(BFLOAT16), ahead += share) {
      for (size_t at = 0; at < share; at += 64) __builtin_prefetch(ahead + at, 0, 2);
      TILE_LOAD(6, weights, 2 * sizeof(floats));
      TILE_LOAD(7, weights + sizeof(floats), 2 * sizeof(floats));
      UNROLL for (int part = 0; part < PARTS; part++, parts += pitch) {
        // A load waits for the products that read its tile, so the two tiles take turns.
        if (both || part != 1) {
          ADD_PART(0, 1, 4, parts + upper * STEPS);
        } else {
          ADD_PART(0, 1, 5, parts + upper * STEPS);
        }
        if (!both) continue;
        ADD_PART(2, 3, 5, parts + lower * STEPS);
      }
    }
    TILE_STORE(0, &sums[upper][0], sizeof *sums);
    TILE_STORE(1, &sums[upper][1], sizeof *sums);
    if (!both) continue;
    TILE_STORE(2, &sums[lower][0], sizeof *sums);
    TILE_STORE(3, &sums[lower][1], sizeof *sums);
  }
}
#endif
