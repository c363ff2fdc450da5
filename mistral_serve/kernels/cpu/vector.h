// Float32 in the CPU's widest vectors. Left to itself, a compiler adds up a vector's lanes one by one.
#pragma once

#include "element.h"
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__AVX512BW__)
enum { LANES = 16 };
#elif defined(__AVX2__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

enum { LINE = 64 }; // of the CPU's cache, in bytes

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(2), may_alias));

#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

// Have a value in a register here. Or the compiler loads it for each use, and finishes one sum before the next.
#if defined(__AVX2__) && !defined(SIMDE_ENABLE_NATIVE_ALIASES)
#define PIN(vector) __asm__ volatile("" : "+v"(vector))
#else
#define PIN(vector)
#endif

INLINE Vector spread(float value) { return value - (Vector){0}; }

// `fused` for each lane.
INLINE Vector fused_lanes(Vector a, Vector b, Vector c) {
#if defined(__AVX512BW__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#else
  EACH(i, LANES) c[i] = fused(a[i], b[i], c[i]);
  return c;
#endif
}

INLINE float total(Vector sums) {
  float __attribute__((vector_size(16))) fours[LANES / 4];
  memcpy(fours, &sums, sizeof sums);
  EACH(i, LANES / 4 - 1) fours[0] += fours[i + 1];
  return (fours[0][0] + fours[0][2]) + (fours[0][1] + fours[0][3]);
}
