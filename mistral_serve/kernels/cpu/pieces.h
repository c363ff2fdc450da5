// Inputs as 8-bit integers, and their dot products with 8-bit weights. Only these differ between CPUs, and they give
// the same integers on all.
#pragma once

#include "vector.h"

enum {
  PIECE = 16,   // inputs that share a scale; with 32 or 64, outliers cost measurable perplexity
  OFFSET = 124, // makes weights unsigned, since the instructions multiply an unsigned byte by a signed one
};

// 16 inputs of a row, in the order in which nibbles come out of words: 0 2 4 6, 1 3 5 7, 8 10 12 14, 9 11 13 15.
typedef struct {
  int8_t values[PIECE / 4][4];
  int32_t offset;     // what OFFSET adds to a dot product, negated
  int16_t offsets[2]; // the same, modulo 2^16, for the first and for the second pair of each four values
  float scale;
  float sum; // of this piece and the next, as rounded and scaled: what a zero point multiplies
} Piece;

INLINE int place_in_piece(int i) { return i / 8 * 8 + i % 4 * 2 + i / 4 % 2; }

INLINE int32_t word_at(const void *four_bytes) {
  int32_t word;
  memcpy(&word, four_bytes, 4);
  return word;
}

// Each variant has `Bytes`, which are four weights of each of LANES outputs, and `Dots`, their sums so far.
// It works on ROWS rows by GROUPS such vectors at once, which is as many as its registers hold.

#if defined(__AVX512BW__)

enum { ROWS = 3, GROUPS = 4 };
typedef __m512i Bytes, Dots;

INLINE Bytes nibbles(const uint32_t *words, int shift) {
  return _mm512_and_si512(_mm512_srli_epi16(_mm512_loadu_si512(words), shift), _mm512_set1_epi8(15));
}
INLINE Bytes looked_up(const uint8_t *table, Bytes codes) {
  return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), codes);
}
INLINE Dots no_dots(void) { return _mm512_setzero_si512(); }

#if defined(__AVX512VNNI__)

#define VARIANT "avx512-vnni"
INLINE Dots offset_of(const Piece *x) { return _mm512_set1_epi32(x->offset); }
INLINE Dots add_dots(Dots dots, Bytes weights, int32_t four) {
  return _mm512_dpbusd_epi32(dots, weights, _mm512_set1_epi32(four));
}
INLINE Ints finished(Dots dots) { return (Ints)dots; }

#else // as AVX2 below, at twice the width

#define VARIANT "avx512"
INLINE Dots offset_of(const Piece *x) { return _mm512_set1_epi32(word_at(x->offsets)); }
INLINE Dots add_dots(Dots dots, Bytes weights, int32_t four) {
  return _mm512_add_epi16(dots, _mm512_maddubs_epi16(weights, _mm512_set1_epi32(four)));
}
INLINE Ints finished(Dots dots) { return (Ints)_mm512_madd_epi16(dots, _mm512_set1_epi16(1)); }

#endif

#elif defined(__AVX2__)

#define VARIANT "avx2"
enum { ROWS = 3, GROUPS = 2 };
typedef __m256i Bytes, Dots;

INLINE Bytes nibbles(const uint32_t *words, int shift) {
  const __m256i bytes = _mm256_loadu_si256((const void *)words);
  return _mm256_and_si256(shift ? _mm256_srli_epi16(bytes, shift) : bytes, _mm256_set1_epi8(15));
}
INLINE Bytes looked_up(const uint8_t *table, Bytes codes) {
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), codes);
}

// Widening to 32 bits costs as much as multiplying, so a piece's products are added in 16 bits first. Such a sum may
// wrap on its way, but `round_piece` has seen to it that its final value fits.
INLINE Dots no_dots(void) { return _mm256_setzero_si256(); }
INLINE Dots offset_of(const Piece *x) { return _mm256_set1_epi32(word_at(x->offsets)); }
INLINE Dots add_dots(Dots dots, Bytes weights, int32_t four) {
  return _mm256_add_epi16(dots, _mm256_maddubs_epi16(weights, _mm256_set1_epi32(four)));
}
INLINE Ints finished(Dots dots) { return (Ints)_mm256_madd_epi16(dots, _mm256_set1_epi16(1)); }

#else

#define VARIANT "plain"
enum { ROWS = 3, GROUPS = 1 };
typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));
typedef Ints Dots;

INLINE Bytes nibbles(const uint32_t *words, int shift) {
  Bytes bytes;
  memcpy(&bytes, words, sizeof bytes);
  return bytes >> shift & 15;
}
INLINE Bytes looked_up(const uint8_t *table, Bytes codes) {
  for (int i = 0; i < 4 * LANES; i++) codes[i] = table[codes[i]];
  return codes;
}

// A weight times an input fits 16 bits, which every CPU's vectors can multiply.
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
INLINE Dots no_dots(void) { return (Dots){0}; }
INLINE Dots offset_of(const Piece *x) { return (Dots){0} + x->offset; }
INLINE Dots add_dots(Dots dots, Bytes weights, int32_t four) {
  const Words inputs = (Words){0} + (uint32_t)four;
  const Shorts even = ((Shorts)weights & 255) * ((Shorts)(inputs << 8) >> 8);
  const Shorts odd = ((Shorts)weights >> 8 & 255) * ((Shorts)inputs >> 8);
  const Words pairs = (Words)(even + odd);
  return dots + ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
}
INLINE Ints finished(Dots dots) { return dots; }

#endif

INLINE float most(float a, float b) { return a > b ? a : b; }

// Take the finest scale at which nothing in AVX2's dots overflows, whatever the weights are. Each limit leaves room
// for the half that rounding may add to each value. `unit` is what the weights count in.
static void round_piece(const Element *x, float unit, Piece *piece) {
  float values[PIECE], largest = 0, largest_pair = 0, magnitudes[2] = {0};
  EACH(i, PIECE) values[i] = widen(x[place_in_piece(i)]);
  EACH(pair, PIECE / 2) {
    float a = values[2 * pair], b = values[2 * pair + 1];
    largest = most(largest, most(fabsf(a), fabsf(b)));
    largest_pair = most(largest_pair, fabsf(a + b));
    magnitudes[pair % 2] += fabsf(a) + fabsf(b);
  }
  float scale = most(largest * (1.f / 127), 1e-30f);                     // a value is a byte
  scale = most(scale, largest_pair * (1.f / 131));                       // two products: 248 * 132 < 2^15
  scale = most(scale, most(magnitudes[0], magnitudes[1]) * (1.f / 260)); // a lane's eight: 124 * 264 < 2^15

  float inverse = 1 / scale;
  int32_t rounded[PIECE], sums[2] = {0};
  for (int i = 0; i < PIECE; i++) rounded[i] = (int32_t)rintf(values[i] * inverse);
  EACH(i, PIECE) {
    piece->values[i / 4][i % 4] = (int8_t)rounded[i];
    sums[i / 2 % 2] += rounded[i];
  }
  piece->offset = -OFFSET * (sums[0] + sums[1]);
  for (int i = 0; i < 2; i++) piece->offsets[i] = (int16_t)(-OFFSET * sums[i]);
  // Integers would hide a NaN or an infinity, so the scale carries it.
  piece->scale = isfinite(magnitudes[0] + magnitudes[1]) ? scale * unit : NAN;
  piece->sum = piece->scale * (sums[0] + sums[1]);
}
