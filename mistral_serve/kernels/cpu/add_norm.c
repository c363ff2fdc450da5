// The residual add and the RMSNorm after it.

#include "vector.h"

// `weight` is [width], and the others are [rows][width].
void add_norm(const Element *stream, const Element *update, const Element *weight, Element *added, Element *normed,
              float eps, long rows, long width, int threads) {
#pragma omp parallel for num_threads(threads) if (rows >= 8)
  for (long row = 0; row < rows; row++) {
    const long first = row * width;
#pragma omp simd
    for (long at = first; at < first + width; at++) added[at] = narrow(widen(stream[at]) + widen(update[at]));
    Vector squares = {0}; // by the place in the row, and not by the address, where a compiler may start its vectors
    for (long at = 0; at < width; at += LANES) {
      Vector values = {0};
      if (at + LANES <= width)
        EACH(i, LANES) values[i] = widen(added[first + at + i]);
      else
        for (int i = 0; at + i < width; i++) values[i] = widen(added[first + at + i]);
      squares = fused_lanes(values, values, squares);
    }
    const float scale = 1 / sqrtf(total(squares) / width + eps);
#pragma omp simd
    for (long i = 0; i < width; i++) normed[first + i] = narrow(widen(added[first + i]) * scale * widen(weight[i]));
  }
}
