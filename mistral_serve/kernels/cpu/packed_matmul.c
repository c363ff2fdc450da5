// y = x @ W.T with W in NF4, read as 4 bits and multiplied as 8-bit integers.
//
// NF4's sixteen values are rounded to integers, and each row of x is rounded in pieces of 16 inputs, each with its own
// scale. A piece's dot product is then exact, so a row's result depends neither on the other rows nor on the threads.
// Only `unpack` and `dot` differ between CPUs, and they give the same integers on all.

#include "element.h"
#if defined(__AVX2__)
#include <immintrin.h>
#endif

enum {
  BLOCK = 64,    // inputs that share a weight's scale
  PIECE = 16,    // inputs that share an input's scale; with 32 or 64, outliers cost measurable perplexity
  WIDTH = 64,    // outputs in a tile
  MAX_ROWS = 64, // that one pass over a tile serves; their sums then fit the first-level cache
  WINDOW = 16,   // tiles that are fetched ahead together
  STREAMS = 4,   // parts of a window, which are fetched in turn
};

// One block of WIDTH outputs. A word is four of bitsandbytes' bytes, unchanged: eight inputs of one output, the even
// ones in the high halves. Outputs lie side by side, so a vector of words works on as many outputs as it has lanes.
typedef struct {
  uint32_t words[BLOCK / 8][WIDTH];
  uint16_t scales[WIDTH]; // bfloat16, which is exact for a model that was published in it
} Tile;

// 16 inputs of a row, in the order in which nibbles come out of words: 0 2 4 6, 1 3 5 7, 8 10 12 14, 9 11 13 15.
typedef struct {
  int8_t values[PIECE / 4][4];
  int32_t offset;     // what OFFSET adds to a dot product, negated
  int16_t offsets[2]; // the same, modulo 2^16, for the first and for the second pair of each four values
  float scale;
} Piece;

// Of all multiples of NF4's values that fit a byte, these lie nearest to integers: 0.5% off, where 127 gives 0.7%.
// OFFSET makes them unsigned, since the instructions multiply an unsigned byte by a signed one.
#define UNIT 124.1157f
enum { OFFSET = 124 };
static const uint8_t TABLE[16] = {0, 38, 59, 75, 89, 101, 113, 124, 134, 144, 155, 166, 179, 194, 214, 248};

#define ROLLED _Pragma("GCC unroll 1")
#if defined(__AVX2__)
#define UNROLLED _Pragma("GCC unroll 16")
#else
#define UNROLLED ROLLED // unrolled, the plain variant takes most of a minute to compile
#endif

INLINE int32_t word_at(const void *four_bytes) {
  int32_t word;
  memcpy(&word, four_bytes, 4);
  return word;
}

#if defined(__AVX512BW__)

enum { LANES = 16, GROUPS = 2 };
typedef __m512i Weights; // four inputs of each of LANES outputs
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

INLINE Weights unpack(const uint32_t *words, int shift) {
  __m512i codes = _mm512_and_si512(_mm512_srli_epi16(_mm512_loadu_si512(words), shift), _mm512_set1_epi8(15));
  return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)TABLE)), codes);
}

#if defined(__AVX512VNNI__)

const char *variant(void) { return "avx512-vnni"; }

INLINE Ints dot(const Weights *weights, const Piece *x) {
  __m512i sum = _mm512_set1_epi32(x->offset);
  UNROLLED for (int i = 0; i < PIECE / 4; i++)
    sum = _mm512_dpbusd_epi32(sum, weights[i], _mm512_set1_epi32(word_at(x->values[i])));
  return (Ints)sum;
}

#else

const char *variant(void) { return "avx512"; }

// AVX2's `dot` below, at twice the width.
INLINE Ints dot(const Weights *weights, const Piece *x) {
  __m512i sum = _mm512_set1_epi32(word_at(x->offsets));
  UNROLLED for (int i = 0; i < PIECE / 4; i++)
    sum = _mm512_add_epi16(sum, _mm512_maddubs_epi16(weights[i], _mm512_set1_epi32(word_at(x->values[i]))));
  return (Ints)_mm512_madd_epi16(sum, _mm512_set1_epi16(1));
}

#endif

#elif defined(__AVX2__)

const char *variant(void) { return "avx2"; }
enum { LANES = 8, GROUPS = 1 };
typedef __m256i Weights;
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

INLINE Weights unpack(const uint32_t *words, int shift) {
  __m256i bytes = _mm256_loadu_si256((const void *)words);
  __m256i codes = _mm256_and_si256(shift ? _mm256_srli_epi16(bytes, shift) : bytes, _mm256_set1_epi8(15));
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)TABLE)), codes);
}

// Widening to 32 bits costs as much as multiplying, so four products are added in 16 bits first. Such a sum may wrap
// on its way, but `round_piece` has seen to it that its final value fits.
INLINE Ints dot(const Weights *weights, const Piece *x) {
  __m256i sum = _mm256_set1_epi32(word_at(x->offsets));
  UNROLLED for (int i = 0; i < PIECE / 4; i++)
    sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(weights[i], _mm256_set1_epi32(word_at(x->values[i]))));
  return (Ints)_mm256_madd_epi16(sum, _mm256_set1_epi16(1));
}

#else

const char *variant(void) { return "plain"; }
enum { LANES = 8, GROUPS = 1 };
typedef struct {
  int16_t of[4][LANES];
} Weights;
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

INLINE Weights unpack(const uint32_t *words, int shift) {
  Weights weights;
  ROLLED for (int lane = 0; lane < LANES; lane++)
    for (int i = 0; i < 4; i++) weights.of[i][lane] = TABLE[((const uint8_t *)&words[lane])[i] >> shift & 15];
  return weights;
}

INLINE Ints dot(const Weights *weights, const Piece *x) {
  int32_t sums[LANES] = {0};
  for (int i = 0; i < PIECE; i++)
    for (int lane = 0; lane < LANES; lane++) sums[lane] += weights[i / 4].of[i % 4][lane] * x->values[i / 4][i % 4];
  Ints result;
  memcpy(&result, sums, sizeof result);
  return result + x->offset;
}

#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

static long least(long a, long b) { return a < b ? a : b; }
static float most(float a, float b) { return a > b ? a : b; }

// Take the finest scale at which nothing in AVX2's `dot` overflows, whatever the weights are. Each limit leaves room
// for the half that rounding may add to each value.
static void round_piece(const Element *x, Piece *piece) {
  float values[PIECE], largest = 0, largest_pair = 0, magnitudes[2] = {0};
  UNROLLED for (int i = 0; i < PIECE; i++) values[i] = widen(x[i / 8 * 8 + i % 4 * 2 + i / 4 % 2]);
  UNROLLED for (int pair = 0; pair < PIECE / 2; pair++) {
    float a = values[2 * pair], b = values[2 * pair + 1];
    largest = most(largest, most(fabsf(a), fabsf(b)));
    largest_pair = most(largest_pair, fabsf(a + b));
    magnitudes[pair % 2] += fabsf(a) + fabsf(b);
  }
  float scale = most(largest * (1.f / 127), 1e-30f);                      // a value is a byte
  scale = most(scale, largest_pair * (1.f / 131));                        // two products: 248 * 132 < 2^15
  scale = most(scale, most(magnitudes[0], magnitudes[1]) * (1.f / 260)); // a lane's eight: 124 * 264 < 2^15

  float inverse = 1 / scale;
  int32_t rounded[PIECE], sums[2] = {0};
  for (int i = 0; i < PIECE; i++) rounded[i] = (int32_t)rintf(values[i] * inverse);
  UNROLLED for (int i = 0; i < PIECE; i++) {
    piece->values[i / 4][i % 4] = (int8_t)rounded[i];
    sums[i / 2 % 2] += rounded[i];
  }
  piece->offset = -OFFSET * (sums[0] + sums[1]);
  for (int i = 0; i < 2; i++) piece->offsets[i] = (int16_t)(-OFFSET * sums[i]);
  // Integers would hide a NaN or an infinity, so the scale carries it.
  piece->scale = isfinite(magnitudes[0] + magnitudes[1]) ? scale * (1 / UNIT) : NAN;
}

INLINE Floats product(const Weights *weights, const Piece *x) {
  return __builtin_convertvector(dot(weights, x), Floats) * x->scale;
}

// The CPU's own prefetcher stops at each page's end, so we ask for the next window of tiles while working on this one.
// A Xeon core reads much faster from several pages in turn than from one, so the window is fetched as STREAMS parts.
// The work on each `group` of each tile asks for its share.
INLINE void fetch_ahead(const Tile *tiles, unsigned long index, int group) {
  enum { LINE = 64, LINES = LANES / 2 + 1 }; // of the cache; those that a group takes, rounded up
  const char *share = (const char *)&tiles[(index / WINDOW + 1) * WINDOW] + index % WINDOW * (sizeof(Tile) / STREAMS);
  UNROLLED for (int turn = group * LINES; turn < (group + 1) * LINES; turn++)
    __builtin_prefetch(share + turn % STREAMS * (WINDOW / STREAMS * sizeof(Tile)) + turn / STREAMS * LINE, 0, 2);
}

INLINE Floats scales_of(const Tile *tile, int group) {
  Halves halves;
  memcpy(&halves, &tile->scales[group * LANES], sizeof halves);
  return (Floats)(__builtin_convertvector(halves, Words) << 16);
}

// Add one tile's part to the sums of some rows. `x` is [rows][BLOCK / PIECE]. A group is LANES outputs. Half a block of
// GROUPS groups stays in registers for all rows, so those groups share each load of an input.
INLINE void add_tile(const Tile *tiles, long index, const Piece *x, long rows, Floats sums[][WIDTH / LANES]) {
  const Tile *tile = &tiles[index];
  UNROLLED for (int first = 0; first < WIDTH / LANES; first += GROUPS) {
    Floats scales[GROUPS];
    UNROLLED for (int g = 0; g < GROUPS; g++) scales[g] = scales_of(tile, first + g);
    UNROLLED for (int half = 0; half < 2; half++) {
      if (half < GROUPS) fetch_ahead(tiles, index, first + half);
      Weights weights[GROUPS][8];
      UNROLLED for (int g = 0; g < GROUPS; g++)
        UNROLLED for (int i = 0; i < 8; i++)
          weights[g][i] = unpack(&tile->words[4 * half + i / 2][(first + g) * LANES], i % 2 ? 0 : 4);
      const Piece *pieces = x + 2 * half;
      for (long row = 0; row < rows; row++, pieces += BLOCK / PIECE) {
        Floats parts[GROUPS]; // all before any store, after which the compiler would load the inputs again
        UNROLLED for (int g = 0; g < GROUPS; g++)
          parts[g] = product(weights[g], pieces) + product(weights[g] + 4, pieces + 1);
        UNROLLED for (int g = 0; g < GROUPS; g++) sums[row][first + g] += scales[g] * parts[g];
      }
    }
  }
}

INLINE void store(const Floats *sums, Element *y, long room) {
  float values[WIDTH];
  memcpy(values, sums, sizeof values);
  for (long i = 0; i < least(room, WIDTH); i++) y[i] = narrow(values[i]);
}

long tiles_bytes(long outputs, long inputs) { return (outputs + WIDTH - 1) / WIDTH * (inputs / BLOCK) * sizeof(Tile); }
long scratch_bytes(long rows, long inputs) { return rows * (inputs / PIECE) * sizeof(Piece); }

// From bitsandbytes' layout to tiles, [outputs / WIDTH][inputs / BLOCK]. The last output also fills any spare places.
void nf4_pack(const uint8_t *packed, const uint16_t *scales, Tile *tiles, long outputs, long inputs, int threads) {
  const long blocks = inputs / BLOCK;
#pragma omp parallel for num_threads(threads)
  for (long first = 0; first < outputs; first += WIDTH)
    for (long block = 0; block < blocks; block++) {
      Tile *tile = &tiles[first / WIDTH * blocks + block];
      for (int i = 0; i < WIDTH; i++) {
        long source = least(first + i, outputs - 1) * blocks + block;
        UNROLLED for (int word = 0; word < BLOCK / 8; word++)
          memcpy(&tile->words[word][i], packed + source * (BLOCK / 2) + 4 * word, 4);
        tile->scales[i] = scales[source];
      }
    }
}

// x is [rows][inputs], y is [rows][outputs], and `pieces` is scratch space, [inputs / BLOCK][rows][BLOCK / PIECE].
void nf4_matmul(const Tile *tiles, const Element *x, Element *y, Piece (*pieces)[BLOCK / PIECE], long rows,
                long outputs, long inputs, int threads) {
  const long blocks = inputs / BLOCK;
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (long block = 0; block < blocks; block++)
      for (long row = 0; row < rows; row++)
        for (int i = 0; i < BLOCK / PIECE; i++)
          round_piece(x + row * inputs + block * BLOCK + i * PIECE, &pieces[block * rows + row][i]);

    // Handed out as threads come free, since cores differ and are shared. A few rows wait for memory, so a thread
    // then takes a run of strips, and uses what it has fetched ahead.
    const long run = rows > 16 ? 1 : 1 + outputs / WIDTH / (16 * threads);
#pragma omp for schedule(dynamic, run) nowait
    for (long first = 0; first < outputs; first += WIDTH)
      for (long top = 0; top < rows; top += MAX_ROWS) {
        const long strip = first / WIDTH * blocks;
        const long count = least(rows - top, MAX_ROWS);
        Floats sums[MAX_ROWS][WIDTH / LANES];
        memset(sums, 0, count * sizeof sums[0]);
        for (long block = 0; block < blocks; block++)
          if (count == 1) // known to the compiler, which then drops the loop over rows
            add_tile(tiles, strip + block, pieces[block * rows + top], 1, sums);
          else
            add_tile(tiles, strip + block, pieces[block * rows + top], count, sums);
        for (long row = 0; row < count; row++) store(sums[row], y + (top + row) * outputs + first, outputs - first);
      }
  }
}
