// Intel's matrix unit: the few instructions that amx.c needs. A tile is one of eight registers, and is named by a
// digit.
//
// They are written in assembly, as GCC's intrinsics do not say which memory they read. The tests define PLAIN_AMX, and
// bring the same six in plain C.
#pragma once
#include <stdint.h>

#define AMX_ROWS 16

// The operand of LDTILECFG.
typedef struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} TileShapes;

#if !defined(PLAIN_AMX)
#define GET_SHAPES(shapes) __asm__ volatile("sttilecfg %0" : "=m"(*(shapes)))
#define SET_SHAPES(shapes) __asm__ volatile("ldtilecfg %0" ::"m"(*(shapes)))
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile ::)
#define TILE_LOAD(tile, from, pitch)                                                                                   \
  __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile ::"r"(from), "r"((uint64_t)(pitch)) : "memory")
#define TILE_STORE(tile, to, pitch)                                                                                    \
  __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"((uint64_t)(pitch)) : "memory")
// sums += x × weights, in float32. A row of x is 32 inputs, and a row of the weights has two inputs for each output.
#define TILE_MULTIPLY(sums, x, weights) __asm__ volatile("tdpbf16ps %%tmm" #weights ", %%tmm" #x ", %%tmm" #sums ::)
#endif
