// y = x @ W.T with W in bfloat16 and the sums in float32, for a model that is not quantized.
//
// It reads the matrix as it is stored, so it needs no copy. A row's result does not depend on the other rows.

#include "vector.h"

// ROWS by OUTPUTS results are worked on at once, few enough for their sums to stay in registers.
#if defined(__AVX512BW__)
enum { ROWS = 4, OUTPUTS = 4 };
#else
enum { ROWS = 4, OUTPUTS = 2 };
#endif

enum {
  RUN = 2 * LANES, // weights in a vector
  PANEL = 4,       // outputs that all rows pass before the next; with more, memory rests during the later rows
  AHEAD = 8,       // outputs by which fetching leads
};

#if defined(BFLOAT16) && defined(__AVX512BF16__)

typedef Element Input;

INLINE void arrange(const Element *x, Input *run) { memcpy(run, x, RUN * sizeof *x); }

INLINE Vector add_products(Vector sums, Words weights, const Input *run) {
  return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh) * (const Words *)run);
}

#else

typedef float Input;

// A shift widens the even weights, and a mask the odd ones. So the even inputs go first, and then the odd.
INLINE void arrange(const Element *x, Input *run) {
  for (int i = 0; i < RUN; i++) run[i % 2 * LANES + i / 2] = widen(x[i]);
}

INLINE Vector add_products(Vector sums, Words weights, const Input *run) {
  const Vector *even = (const Vector *)run, *odd = even + 1;
  return fused_lanes((Vector)(weights & 0xFFFF0000), *odd, fused_lanes((Vector)(weights << 16), *even, sums));
}

#endif

// `rows` by `width` results, from the output `first` on. Outputs past the last are left out.
INLINE void multiply(const int rows, const int width, const uint16_t *matrix, const Input *x, Element *y, long first,
                     long outputs, long inputs) {
  const uint16_t *weights[PANEL];
  Vector sums[ROWS][PANEL];
  EACH(o, width) {
    weights[o] = matrix + (first + o < outputs ? first + o : outputs - 1) * inputs;
    EACH(r, rows) sums[r][o] = (Vector){0};
  }
  for (long at = 0; at < inputs; at += RUN)
    EACH(o, width) {
      // Ask for later weights, into the second-level cache. Several rows in turn arrive faster than one by one.
      __builtin_prefetch(weights[o] + AHEAD * inputs + at, 0, 2);
      EACH(r, rows) sums[r][o] = add_products(sums[r][o], *(const Words *)(weights[o] + at), x + r * inputs + at);
    }
  EACH(r, rows) EACH(o, width) if (first + o < outputs) y[r * outputs + first + o] = narrow(total(sums[r][o]));
}

// x is [rows][inputs], y is [rows][outputs], and `arranged` has room for x in float32. `inputs` is a multiple of 32.
void bfloat16_matmul(const uint16_t *matrix, const Element *x, Element *y, Input *arranged, long rows, long outputs,
                     long inputs, int threads) {
  for (long at = 0; at < rows * inputs; at += RUN) arrange(x + at, arranged + at);
#pragma omp parallel for schedule(dynamic, 128) num_threads(threads)
  for (long first = 0; first < outputs; first += PANEL) {
    long row = 0;
    for (; row + ROWS <= rows; row += ROWS)
      for (long part = first; part < first + PANEL; part += OUTPUTS)
        multiply(ROWS, OUTPUTS, matrix, arranged + row * inputs, y + row * outputs, part, outputs, inputs);
    for (; row < rows; row++)
      multiply(1, PANEL, matrix, arranged + row * inputs, y + row * outputs, first, outputs, inputs);
  }
}
