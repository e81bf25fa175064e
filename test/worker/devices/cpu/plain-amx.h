// The instructions of amx.h in plain C, after Intel's Software Developer's Manual. What would fault there aborts here.
#pragma once
#define PLAIN_AMX
#include "amx.h"
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

// Breaks the unit: 1 cuts its sums to 16 bits, and 2 errs by the last bit in a tile's later rows. Every file of the
// library gets this header, so both are weak.
__attribute__((weak)) int amx_fault;
__attribute__((weak, visibility("default"))) void break_amx(int fault) { amx_fault = fault; }

typedef union {
  uint16_t halves[32];
  float sums[16];
} TileRow;

static _Thread_local struct {
  TileShapes shapes;
  TileRow tiles[8][AMX_ROWS];
} unit;

static inline void require(bool condition) {
  if (!condition) abort();
}

static inline void plain_set_shapes(const TileShapes *shapes) {
  require(shapes->palette == 1 && shapes->start_row == 0);
  for (int at = 0; at < 14; at++) require(shapes->reserved[at] == 0);
  for (int tile = 0; tile < 16; tile++) {
    require(shapes->rows[tile] <= (tile < 8 ? AMX_ROWS : 0) && shapes->row_bytes[tile] <= sizeof(TileRow));
    require((shapes->rows[tile] == 0) == (shapes->row_bytes[tile] == 0));
  }
  memset(&unit, 0, sizeof unit);
  unit.shapes = *shapes;
}

static inline int rows_of(int tile) {
  require(unit.shapes.rows[tile] > 0 && unit.shapes.row_bytes[tile] % 4 == 0);
  return unit.shapes.rows[tile];
}

static inline void plain_load(int tile, const char *from, size_t pitch) {
  for (int row = 0; row < rows_of(tile); row++)
    memcpy(&unit.tiles[tile][row], from + row * pitch, unit.shapes.row_bytes[tile]);
}

static inline void plain_store(int tile, char *to, size_t pitch) {
  for (int row = 0; row < rows_of(tile); row++)
    memcpy(to + row * pitch, &unit.tiles[tile][row], unit.shapes.row_bytes[tile]);
}

typedef union {
  uint32_t bits;
  float value;
} Float;

// What rounds to a subnormal counts as zero, going in and coming out.
static inline float flushed(double x) { return (float)(__builtin_fabs(x) < 0x1.ffffffp-127 ? x * 0 : x); }
static inline double widened(uint16_t half) { return flushed((Float){(uint32_t)half << 16}.value); }

// Even and odd inputs have a chain of fused multiply-adds each, rounded to the nearest. The two are added, and then
// join the sum. A double holds a product exactly, and has so many bits that rounding twice changes nothing.
static inline void plain_multiply(int sums, int x, int weights) {
  const uint16_t *bytes = unit.shapes.row_bytes;
  require(sums != x && sums != weights && x != weights);
  require(rows_of(sums) == rows_of(x) && bytes[x] / 4 == rows_of(weights) && bytes[sums] == bytes[weights]);
  for (int row = 0; row < rows_of(sums); row++) {
    float chains[32] = {0};
    for (int pair = 0; pair < bytes[x] / 4; pair++) {
      const uint16_t *inputs = &unit.tiles[x][row].halves[2 * pair], *others = unit.tiles[weights][pair].halves;
      double both[] = {widened(inputs[0]), widened(inputs[1])};
      for (int at = 0; at < bytes[sums] / 2; at++)
        chains[at] = flushed(chains[at] + both[at % 2] * widened(others[at]));
    }
    for (int column = 0; column < bytes[sums] / 4; column++) {
      float *sum = &unit.tiles[sums][row].sums[column];
      double added = flushed((double)chains[2 * column] + chains[2 * column + 1]);
      Float result = {.value = flushed(flushed(*sum) + added)};
      if (amx_fault == 1) result.bits &= 0xffffff00;
      if (amx_fault == 2 && row > 7) result.bits &= ~1u;
      *sum = result.value;
    }
  }
}

#define GET_SHAPES(to) (*(to) = unit.shapes)
#define SET_SHAPES(shapes) plain_set_shapes(shapes)
#define TILE_ZERO(tile) memset(unit.tiles[tile], 0, rows_of(tile) * sizeof(TileRow))
#define TILE_LOAD(tile, from, pitch) plain_load(tile, (const char *)(from), pitch)
#define TILE_STORE(tile, to, pitch) plain_store(tile, (char *)(to), pitch)
#define TILE_MULTIPLY(sums, x, weights) plain_multiply(sums, x, weights)
