// y = x @ W.T with W in NF4 or int4, read as 4 bits and multiplied as 8-bit integers.
//
// NF4's sixteen values are rounded to integers, and each row of x is rounded in pieces of 16 inputs, each with its own
// scale. A piece's dot product is then exact, so a row's result depends neither on the other rows nor on the threads.
// Only `unpack` and `dot` differ between CPUs, and they give the same integers on all.
//
// int4 is a `uniform` grid: its codes are multiplied as they are, and the zero points are taken off afterwards. That
// argument is a constant wherever it matters, so each format gets code of its own.

#include <stdbool.h>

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

// An int4 tile ends after its words, whose even inputs are in the low halves. Each run of 32, 64 or 128 inputs has a
// float32 scale instead, with the zero point in its lowest four bits.
typedef uint32_t Run[WIDTH];

INLINE long tile_bytes(bool uniform) { return uniform ? BLOCK / 2 * WIDTH : sizeof(Tile); }

// 16 inputs of a row, in the order in which nibbles come out of words: 0 2 4 6, 1 3 5 7, 8 10 12 14, 9 11 13 15.
typedef struct {
  int8_t values[PIECE / 4][4];
  int32_t offset;     // what OFFSET adds to a dot product, negated
  int16_t offsets[2]; // the same, modulo 2^16, for the first and for the second pair of each four values
  float scale;
  float sum; // of this piece and the next, as rounded and scaled: what a zero point multiplies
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

INLINE Weights unpack(const uint32_t *words, int shift, bool uniform) {
  __m512i codes = _mm512_and_si512(_mm512_srli_epi16(_mm512_loadu_si512(words), shift), _mm512_set1_epi8(15));
  return uniform ? codes : _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)TABLE)), codes);
}

#if defined(__AVX512VNNI__)

const char *variant(void) { return "avx512-vnni"; }

INLINE Ints dot(const Weights *weights, const Piece *x, bool uniform) {
  __m512i sum = _mm512_set1_epi32(uniform ? 0 : x->offset);
  UNROLLED for (int i = 0; i < PIECE / 4; i++)
    sum = _mm512_dpbusd_epi32(sum, weights[i], _mm512_set1_epi32(word_at(x->values[i])));
  return (Ints)sum;
}

#else

const char *variant(void) { return "avx512"; }

// AVX2's `dot` below, at twice the width.
INLINE Ints dot(const Weights *weights, const Piece *x, bool uniform) {
  __m512i sum = _mm512_set1_epi32(uniform ? 0 : word_at(x->offsets));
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

INLINE Weights unpack(const uint32_t *words, int shift, bool uniform) {
  __m256i bytes = _mm256_loadu_si256((const void *)words);
  __m256i codes = _mm256_and_si256(shift ? _mm256_srli_epi16(bytes, shift) : bytes, _mm256_set1_epi8(15));
  if (uniform) return codes;
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)TABLE)), codes);
}

// Widening to 32 bits costs as much as multiplying, so four products are added in 16 bits first. Such a sum may wrap
// on its way, but `round_piece` has seen to it that its final value fits.
INLINE Ints dot(const Weights *weights, const Piece *x, bool uniform) {
  __m256i sum = _mm256_set1_epi32(uniform ? 0 : word_at(x->offsets));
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

INLINE Weights unpack(const uint32_t *words, int shift, bool uniform) {
  Weights weights;
  ROLLED for (int lane = 0; lane < LANES; lane++)
    for (int i = 0; i < 4; i++) {
      const int code = ((const uint8_t *)&words[lane])[i] >> shift & 15;
      weights.of[i][lane] = uniform ? code : TABLE[code];
    }
  return weights;
}

INLINE Ints dot(const Weights *weights, const Piece *x, bool uniform) {
  int32_t sums[LANES] = {0};
  for (int i = 0; i < PIECE; i++)
    for (int lane = 0; lane < LANES; lane++) sums[lane] += weights[i / 4].of[i % 4][lane] * x->values[i / 4][i % 4];
  Ints result;
  memcpy(&result, sums, sizeof result);
  return uniform ? result : result + x->offset;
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
  piece->sum = piece->scale * (sums[0] + sums[1]);
}

INLINE Floats product(const Weights *weights, const Piece *x, bool uniform) {
  return __builtin_convertvector(dot(weights, x, uniform), Floats) * x->scale;
}

// The CPU's own prefetcher stops at each page's end, so we ask for the next window of tiles while working on this one.
// A Xeon core reads much faster from several pages in turn than from one, so the window is fetched as STREAMS parts.
// The work on each `group` of each tile asks for its share.
INLINE void fetch_ahead(const char *tiles, unsigned long index, int group, bool uniform) {
  enum { LINE = 64 };
  const int lines = LANES / 2 + !uniform; // of the cache; those that a group takes, rounded up
  const long size = tile_bytes(uniform);
  const char *share = tiles + (index / WINDOW + 1) * WINDOW * size + index % WINDOW * (size / STREAMS);
  UNROLLED for (int turn = group * lines; turn < (group + 1) * lines; turn++)
    __builtin_prefetch(share + turn % STREAMS * (WINDOW / STREAMS * size) + turn / STREAMS * LINE, 0, 2);
}

INLINE Floats scales_of(const Tile *tile, int group) {
  Halves halves;
  memcpy(&halves, &tile->scales[group * LANES], sizeof halves);
  return (Floats)(__builtin_convertvector(halves, Words) << 16);
}

INLINE Words words_of(const Run *run, int group) {
  Words words;
  memcpy(&words, &(*run)[group * LANES], sizeof words);
  return words;
}

// Add one tile's part to the sums of some rows. `x` is [rows][BLOCK / PIECE]. A group is LANES outputs. Half a block of
// GROUPS groups stays in registers for all rows, so those groups share each load of an input. `runs` has each half's.
INLINE void add_tile(const char *tiles, long index, const Run *runs[2], const Piece *x, long rows,
                     Floats sums[][WIDTH / LANES], bool uniform) {
  const Tile *tile = (const Tile *)(tiles + index * tile_bytes(uniform));
  UNROLLED for (int first = 0; first < WIDTH / LANES; first += GROUPS) {
    Floats scales[GROUPS], zeros[GROUPS];
    if (!uniform) UNROLLED for (int g = 0; g < GROUPS; g++) scales[g] = scales_of(tile, first + g);
    UNROLLED for (int half = 0; half < 2; half++) {
      if (half < GROUPS) fetch_ahead(tiles, index, first + half, uniform);
      if (uniform) UNROLLED for (int g = 0; g < GROUPS; g++) {
        if (first * LANES % 16 == 0) __builtin_prefetch(&runs[half][WINDOW][(first + g) * LANES], 0, 2);
        scales[g] = (Floats)words_of(runs[half], first + g);
        zeros[g] = __builtin_convertvector((Ints)scales[g] & 15, Floats);
      }
      Weights weights[GROUPS][8];
      UNROLLED for (int g = 0; g < GROUPS; g++)
        UNROLLED for (int i = 0; i < 8; i++)
          weights[g][i] = unpack(&tile->words[4 * half + i / 2][(first + g) * LANES], i % 2 == uniform ? 4 : 0, uniform);
      const Piece *pieces = x + 2 * half;
      for (long row = 0; row < rows; row++, pieces += BLOCK / PIECE) {
        Floats parts[GROUPS]; // all before any store, after which the compiler would load the inputs again
        UNROLLED for (int g = 0; g < GROUPS; g++) {
          parts[g] = product(weights[g], pieces, uniform) + product(weights[g] + 4, pieces + 1, uniform);
          if (uniform) parts[g] -= zeros[g] * pieces->sum;
        }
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

static long strips(long outputs) { return (outputs + WIDTH - 1) / WIDTH; }
static long runs_in(long inputs, long run) { return (inputs + run - 1) / run; }

// Here and below, `run` is the length of int4's runs, and 0 for NF4. A matrix is its tiles, [outputs / WIDTH][inputs /
// BLOCK], and then its runs, [outputs / WIDTH][inputs / run].
long matrix_bytes(long outputs, long inputs, long run) {
  return strips(outputs) * (inputs / BLOCK * tile_bytes(run) + (run ? runs_in(inputs, run) * sizeof(Run) : 0));
}

long scratch_bytes(long rows, long inputs) { return rows * (inputs / PIECE) * sizeof(Piece); }

// From rows of codes. NF4's scales are bfloat16, and int4's float32. The last output also fills any spare places.
void pack(const uint8_t *packed, const void *scales, const uint8_t *zeros, char *tiles, long outputs, long inputs,
          long run, int threads) {
  const long blocks = inputs / BLOCK, count = run ? runs_in(inputs, run) : 0;
  Run *runs = (Run *)(tiles + strips(outputs) * blocks * tile_bytes(run));
#pragma omp parallel for num_threads(threads)
  for (long strip = 0; strip < strips(outputs); strip++) {
    for (long block = 0; block < blocks; block++) {
      Tile *tile = (Tile *)(tiles + (strip * blocks + block) * tile_bytes(run));
      for (int i = 0; i < WIDTH; i++) {
        long source = least(strip * WIDTH + i, outputs - 1) * blocks + block;
        UNROLLED for (int word = 0; word < BLOCK / 8; word++)
          memcpy(&tile->words[word][i], packed + source * (BLOCK / 2) + 4 * word, 4);
        if (!run) tile->scales[i] = ((const uint16_t *)scales)[source];
      }
    }
    for (long at = 0; at < count; at++)
      for (int i = 0; i < WIDTH; i++) {
        long source = least(strip * WIDTH + i, outputs - 1) * count + at;
        float scale = ((const float *)scales)[source] * UNIT; // which a piece's scale is divided by
        runs[strip * count + at][i] = (word_at(&scale) & ~15) | zeros[source];
      }
  }
}

// One strip of outputs for `count` rows, whose pieces lie `rows` apart for each block.
INLINE void add_strip(const char *tiles, long first_tile, const Run *runs, int run_bits, Piece (*pieces)[BLOCK / PIECE],
                      long blocks, long rows, long count, Floats sums[][WIDTH / LANES], bool uniform) {
  for (long block = 0; block < blocks; block++) {
    const Run *halves[2] = {runs + (block * BLOCK >> run_bits), runs + ((block * BLOCK + BLOCK / 2) >> run_bits)};
    if (count == 1) // known to the compiler, which then drops the loop over rows
      add_tile(tiles, first_tile + block, halves, pieces[block * rows], 1, sums, uniform);
    else
      add_tile(tiles, first_tile + block, halves, pieces[block * rows], count, sums, uniform);
  }
}

// x is [rows][inputs], y is [rows][outputs], and `pieces` is scratch space, [inputs / BLOCK][rows][BLOCK / PIECE].
void packed_matmul(const char *tiles, const Element *x, Element *y, Piece (*pieces)[BLOCK / PIECE], long rows,
                   long outputs, long inputs, long run, int threads) {
  const long blocks = inputs / BLOCK;
  const Run *runs = (const Run *)(tiles + strips(outputs) * blocks * tile_bytes(run));
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (long block = 0; block < blocks; block++)
      for (long row = 0; row < rows; row++) {
        Piece *own = pieces[block * rows + row];
        for (int i = 0; i < BLOCK / PIECE; i++) round_piece(x + row * inputs + block * BLOCK + i * PIECE, &own[i]);
        for (int i = 0; i < BLOCK / PIECE; i += 2) own[i].sum += own[i + 1].sum;
      }

    // Handed out as threads come free, since cores differ and are shared. A few rows wait for memory, so a thread
    // then takes several strips in a row, and uses what it has fetched ahead.
    const long together = rows > 16 ? 1 : 1 + outputs / WIDTH / (16 * threads);
#pragma omp for schedule(dynamic, together) nowait
    for (long strip = 0; strip < strips(outputs); strip++)
      for (long top = 0; top < rows; top += MAX_ROWS) {
        const long first = strip * WIDTH, count = least(rows - top, MAX_ROWS);
        Floats sums[MAX_ROWS][WIDTH / LANES];
        memset(sums, 0, count * sizeof sums[0]);
        if (run)
          add_strip(tiles, strip * blocks, runs + strip * runs_in(inputs, run), __builtin_ctzl(run), pieces + top,
                    blocks, rows, count, sums, true);
        else
          add_strip(tiles, strip * blocks, runs, 0, pieces + top, blocks, rows, count, sums, false);
        for (long row = 0; row < count; row++) store(sums[row], y + (top + row) * outputs + first, outputs - first);
      }
  }
}
