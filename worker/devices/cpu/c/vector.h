// One register of floats, and all that differs between instruction sets.
//
// A lane never sees its neighbours, and a sum across lanes always goes through SUM_LANES partial sums. So every build
// that has a fused multiply-add gives the same bits, whatever its width.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512BW__)
#define LANES 16
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
#define LANES 8
#define X86(name) _mm256_##name
#else
#define LANES 4
#endif

#if defined(X86)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if LANES == 16 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#define SUM_LANES 16
#define SUM_VECTORS (SUM_LANES / LANES)
#define LOG2_E 1.44269504088896341

// A tile's sums stay in registers only if its sizes are constants, and its loops are unrolled.
#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#define UNROLL_TWICE _Pragma("clang loop unroll_count(2)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_TWICE _Pragma("GCC unroll 2")
#endif
#define EXPORT __attribute__((visibility("default")))

#define VECTOR __attribute__((vector_size(4 * LANES), aligned(2), may_alias))
typedef float floats VECTOR;
typedef int32_t ints VECTOR;
typedef uint32_t words VECTOR;
typedef int16_t shorts VECTOR;
typedef uint16_t halves VECTOR;

INLINE size_t least(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t pieces(size_t length, size_t piece) { return (length + piece - 1) / piece; }

INLINE floats load(const void *from) { return *(const floats *)from; }
INLINE void store(void *to, floats x) { *(floats *)to = x; }
INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats choose(ints condition, floats yes, floats no) {
  return (floats)((condition & (ints)yes) | (~condition & (ints)no));
}

// The first `count` lanes, or all if there are no more. The others are zero.
INLINE floats load_some(const float *from, size_t count) {
  if (count >= LANES) return load(from);
  floats x = {0};
  memcpy(&x, from, count * sizeof(float));
  return x;
}

INLINE void store_some(float *to, floats x, size_t count) {
  if (count >= LANES) store(to, x);
  else memcpy(to, &x, count * sizeof(float));
}

INLINE floats multiply_add(floats a, floats b, floats sum) {
#if defined(X86)
  return X86(fmadd_ps)(a, b, sum);
#elif defined(__aarch64__)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

// Adds the products of each lane's two 16-bit integers to its 32-bit one.
INLINE floats multiply_add_pairs(floats a, floats b, floats sum) {
#if defined(__AVX512VNNI__)
  // With the intrinsic, GCC copies every sum to another register and back.
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif defined(X86)
  floats products;
  __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
  return sum;
#else
  ints low = ((ints)((words)a << 16) >> 16) * ((ints)((words)b << 16) >> 16);
  return (floats)((ints)sum + low + ((ints)a >> 16) * ((ints)b >> 16));
#endif
}

// Gives `b` if either is NaN.
INLINE floats larger(floats a, floats b) {
#if defined(X86)
  return X86(max_ps)(a, b);
#else
  return choose(a > b, a, b);
#endif
}

INLINE bool any_above(floats x, float bound) {
#if LANES == 16
  return _mm512_cmp_ps_mask(x, splat(bound), _CMP_GT_OQ);
#elif LANES == 8
  return _mm256_movemask_ps((floats)(x > bound));
#else
  return x[0] > bound || x[1] > bound || x[2] > bound || x[3] > bound;
#endif
}

INLINE float largest_lane(floats x) {
#if LANES == 16
  return _mm512_reduce_max_ps(x);
#else
  float result = x[0];
  for (int lane = 1; lane < LANES; lane++) result = x[lane] > result ? x[lane] : result;
  return result;
#endif
}

INLINE float total(const floats sums[SUM_VECTORS]) {
  float part[SUM_LANES];
  memcpy(part, sums, sizeof part);
  UNROLL for (int width = SUM_LANES / 2; width > 0; width /= 2) {
    for (int lane = 0; lane < width; lane++) part[lane] += part[lane + width];
  }
  return part[0];
}

// Exact for every finite float16: its bits are moved into a float32's, and the exponent's bias is then corrected.
INLINE float widen_float16(uint16_t half) {
  uint32_t bits = (uint32_t)(half & 0x8000) << 16 | (uint32_t)(half & 0x7fff) << 13;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value * 0x1p112f;
}

INLINE floats load_float16(const void *from) {
#if LANES == 16
  return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#elif LANES == 8
  return _mm256_cvtph_ps(_mm_loadu_si128(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
  const uint16_t *half = from;
  return (floats){widen_float16(half[0]), widen_float16(half[1]), widen_float16(half[2]), widen_float16(half[3])};
#endif
}

// Adding this leaves a float's nearest integer in its low bits.
#define ROUNDER 0x1.8p23f

// 2^x for x up to 127. It stops at 2^-64, far above the subnormals that slow processors down. The polynomial is a
// least-squares fit from -0.5 to 0.5, with a relative error of 2e-9.
INLINE floats power_of_two(floats x) {
  static const float terms[] = {1.33998483e-3f, 9.61837325e-3f, 5.55032904e-2f, 0.240226485f, 0.693147206f, 1};
  x = larger(splat(-64), x);
  floats exponent = x + (ROUNDER + 127);
  floats fraction = x - (exponent - (ROUNDER + 127));
  floats sum = splat(1.53707048e-4f);
  UNROLL for (int term = 0; term < 6; term++) sum = multiply_add(sum, fraction, splat(terms[term]));
  return sum * (floats)((words)exponent << 23);
}

INLINE floats exp_of_minus(floats x) { return power_of_two(-larger(splat(-64), x * (float)LOG2_E)); }
INLINE floats sigmoid(floats x) { return 1 / (1 + exp_of_minus(x)); }
INLINE floats silu(floats x) { return x / (1 + exp_of_minus(x)); }

// RMS normalization. `to` may be `x`.
static inline void normalize(float *to, const float *x, const float *gain, size_t width, float epsilon) {
  floats squares[SUM_VECTORS] = {{0}};
  for (size_t at = 0; at < width;) {
    UNROLL for (size_t sum = 0; sum < SUM_VECTORS; sum++, at += LANES) {
      floats part = at < width ? load_some(x + at, width - at) : splat(0);
      squares[sum] = multiply_add(part, part, squares[sum]);
    }
  }
  float factor = 1 / __builtin_sqrtf(total(squares) / (float)width + epsilon);
  for (size_t at = 0; at < width; at++) to[at] = x[at] * factor * gain[at];
}
