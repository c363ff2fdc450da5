// The types of activations and of the cache, chosen when the library is built. Arithmetic is in float32 with any.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

INLINE long least(long a, long b) { return a < b ? a : b; }

// a * b + c. The compiler fuses nothing by itself, since it might do so in one copy of a loop and not in another.
INLINE float fused(float a, float b, float c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

INLINE float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

INLINE float from_bfloat16(uint16_t upper_half) { return from_bits((uint32_t)upper_half << 16); }

// To the nearest, and a tie to the even one, as torch rounds.
INLINE uint16_t to_bfloat16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FC0;
}

#ifdef BFLOAT16
typedef uint16_t Element;
INLINE float widen(Element element) { return from_bfloat16(element); }
INLINE Element narrow(float value) { return to_bfloat16(value); }
#else
typedef float Element;
INLINE float widen(Element element) { return element; }
INLINE Element narrow(float value) { return value; }
#endif

#ifdef BFLOAT16_CACHE
typedef uint16_t Cached;
INLINE float from_cache(Cached cached) { return from_bfloat16(cached); }
INLINE Cached for_cache(float value) { return to_bfloat16(value); }
#else
typedef float Cached;
INLINE float from_cache(Cached cached) { return cached; }
INLINE Cached for_cache(float value) { return value; }
#endif

// `expf` would keep its loop from being vectorized. This is 2^n * e^r, with r so small that a short series is exact
// in float32. It stops at about 1e-38 and 1e38.
INLINE float exponential(float x) {
  x = x < -87 ? -87 : x > 88 ? 88 : x;
  const float n = rintf(x * 1.44269504f);
  const float r = fused(n, -0.00564718056f, fused(n, -0.6875f, x)); // ln 2 in two parts; the first multiplies exactly
  const float tail = fused(fused(fused(r, 1.f / 720, 1.f / 120), r, 1.f / 24), r, 1.f / 6);
  return fused(fused(fused(tail, r, 1.f / 2), r, 1), r, 1) * from_bits((uint32_t)((int32_t)n + 127) << 23);
}
