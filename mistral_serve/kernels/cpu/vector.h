// Float32 in the CPU's widest vectors. Left to itself, a compiler adds up a vector's lanes one by one.
#pragma once

#include "element.h"

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX2__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define EACH(i, count) _Pragma("GCC unroll 4") for (int i = 0; i < (count); i++)

INLINE float total(Vector sums) {
  float __attribute__((vector_size(16))) fours[LANES / 4];
  memcpy(fours, &sums, sizeof sums);
  EACH(i, LANES / 4 - 1) fours[0] += fours[i + 1];
  return (fours[0][0] + fours[0][2]) + (fours[0][1] + fours[0][3]);
}
