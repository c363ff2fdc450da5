// Laying a matrix out in tiles. Its last output also fills any spare places.

#include "tiles.h"

long matrix_bytes(long outputs, long inputs, long format) {
  return strips(outputs) * (inputs / BLOCK * tile_bytes(format) + runs_in(inputs, format) * sizeof(Run));
}

// From rows of 4-bit codes. NF4's scales are bfloat16, and int4's float32.
void pack(const uint8_t *packed, const void *scales, const uint8_t *zeros, char *tiles, long outputs, long inputs,
          long format, int threads) {
  const long blocks = inputs / BLOCK, count = runs_in(inputs, format);
  Run *runs = (Run *)(tiles + strips(outputs) * blocks * tile_bytes(format));
#pragma omp parallel for num_threads(threads)
  for (long strip = 0; strip < strips(outputs); strip++) {
    for (long block = 0; block < blocks; block++) {
      Tile *tile = (Tile *)(tiles + (strip * blocks + block) * tile_bytes(format));
      for (int i = 0; i < WIDTH; i++) {
        const long source = least(strip * WIDTH + i, outputs - 1) * blocks + block;
        EACH(word, BLOCK / 8) memcpy(&tile->words[word][i], packed + source * (BLOCK / 2) + 4 * word, 4);
        if (format == NF4) tile->scales[i] = ((const uint16_t *)scales)[source];
      }
    }
    for (long at = 0; at < count; at++)
      for (int i = 0; i < WIDTH; i++) {
        const long source = least(strip * WIDTH + i, outputs - 1) * count + at;
        runs[strip * count + at][i] = (word_at((const float *)scales + source) & ~15) | zeros[source];
      }
  }
}

INLINE uint8_t *byte_of(ByteTile *tile, int output, int i) { return &tile->weights[i / 4][output][i % 4]; }

// Round float32 rows to 8 bits.
void pack_bytes(const float *values, ByteTile *tiles, long outputs, long inputs, int threads) {
  const long blocks = inputs / BLOCK;
#pragma omp parallel for num_threads(threads)
  for (long index = 0; index < strips(outputs) * blocks; index++)
    for (int output = 0; output < WIDTH; output++) {
      const float *own = values + least(index / blocks * WIDTH + output, outputs - 1) * inputs + index % blocks * BLOCK;
      int32_t largest = 0, codes[BLOCK]; // As integers, magnitudes keep their order, and a NaN is the largest.
      for (int i = 0; i < BLOCK; i++) {
        const int32_t magnitude = word_at(own + i) & INT32_MAX;
        largest = magnitude > largest ? magnitude : largest;
      }
      // Rounding the scale moves the largest code by less than a half.
      const uint16_t scale = tiles[index].scales[output] = to_bfloat16(from_bits(largest) / OFFSET);
      const int usable = isnormal(from_bfloat16(scale));
      const float inverse = 1 / from_bfloat16(scale);
      for (int i = 0; i < BLOCK; i++) codes[i] = OFFSET + (usable ? (int32_t)rintf(own[i] * inverse) : 0);
      for (int first = 0; first < BLOCK; first += PIECE)
        EACH(i, PIECE) *byte_of(tiles + index, output, first + i) = codes[first + place_in_piece(i)];
    }
}

// Some rows of such a matrix, as embeddings are read.
void rows_of_bytes(ByteTile *tiles, const int64_t *ids, Element *rows, long count, long inputs, int threads) {
#pragma omp parallel for num_threads(threads) if (count >= 8)
  for (long row = 0; row < count; row++)
    for (long first = 0; first < inputs; first += PIECE) {
      ByteTile *tile = tiles + ids[row] / WIDTH * (inputs / BLOCK) + first / BLOCK;
      const float scale = from_bfloat16(tile->scales[ids[row] % WIDTH]);
      EACH(i, PIECE) {
        const int code = *byte_of(tile, ids[row] % WIDTH, first % BLOCK + i);
        rows[row * inputs + first + place_in_piece(i)] = narrow((code - OFFSET) * scale);
      }
    }
}
