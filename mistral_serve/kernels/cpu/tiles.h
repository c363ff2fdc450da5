// How a matrix lies in memory for `packed_matmul`: its tiles, [outputs / WIDTH][inputs / BLOCK], and for int4 then its
// runs, [outputs / WIDTH][inputs / run].
#pragma once

#include "pieces.h"

enum {
  BLOCK = 64, // inputs in a tile, which share a weight's scale
  WIDTH = 64, // outputs in a tile
};

// A format is one of these. int4's is the length of its runs, and so may also be 64 or 128.
enum { NF4 = 0, INT8 = 8, INT4 = 32 };

// A word is four of bitsandbytes' bytes, unchanged: eight inputs of one output, the even ones in the high halves.
// Outputs lie side by side, so a vector of words works on as many outputs as it has lanes.
typedef struct {
  uint32_t words[BLOCK / 8][WIDTH];
  uint16_t scales[WIDTH]; // bfloat16, which is exact for a model that was published in it
} Tile;

// An int4 tile ends after its words, whose even inputs are in the low halves. Each run has a float32 scale instead,
// with the zero point in its lowest four bits.
typedef uint32_t Run[WIDTH];

// A byte for each weight, with OFFSET added, and the inputs in the order of pieces.
typedef struct {
  uint8_t weights[BLOCK / 4][WIDTH][4];
  uint16_t scales[WIDTH];
} ByteTile;

// Of all multiples of NF4's values that fit a byte, these lie nearest to integers: 0.5% off, where 127 gives 0.7%.
#define NF4_UNIT (1 / 124.1157f)
static const uint8_t NF4_BYTES[16] = {0, 38, 59, 75, 89, 101, 113, 124, 134, 144, 155, 166, 179, 194, 214, 248};

INLINE long tile_bytes(long format) {
  return format == NF4 ? sizeof(Tile) : format == INT8 ? sizeof(ByteTile) : BLOCK / 2 * WIDTH;
}
INLINE long strips(long outputs) { return (outputs + WIDTH - 1) / WIDTH; }
INLINE long runs_in(long inputs, long format) { return format >= INT4 ? (inputs + format - 1) / format : 0; }
