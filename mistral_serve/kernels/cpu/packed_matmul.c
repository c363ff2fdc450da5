// y = x @ W.T with W in NF4, int4 or int8, multiplied as 8-bit integers.
//
// NF4's sixteen values are rounded to integers, and each row of x is rounded in pieces of 16 inputs, each with its own
// scale. A piece's dot product is then exact, and the pieces are added in their order. So a row's result depends
// neither on the other rows nor on the threads.
//
// int4's codes are multiplied as they are, and the zero points are taken off afterwards. The argument `has_zeros` is a
// constant wherever it matters, so that format gets code of its own.

#include <stdbool.h>

#include "tiles.h"

enum {
  PIECES = BLOCK / PIECE,
  VECTORS = WIDTH / LANES, // across a tile
  MAX_ROWS = 22 * ROWS,    // that one pass over a tile serves; their sums then fit the first-level cache
  WINDOW = 16,             // tiles that are fetched ahead together
  STREAMS = 4,             // parts of a window, which are fetched in turn
  LINE = 64,               // of the cache, in bytes
};

// A tile as it is multiplied. Unpacking it once serves all rows.
typedef struct {
  Bytes weights[BLOCK / 4][VECTORS];
  Vector scales[2][VECTORS], zeros[2][VECTORS]; // int4 has them for each half of the block
} Panel;

const char *variant(void) { return VARIANT; }

long scratch_bytes(long rows, long inputs) { return rows * (inputs / PIECE) * sizeof(Piece); }

// Add GROUPS vectors of a panel's outputs, from `first` on, to the sums of some rows.
INLINE void add_products(const int rows, const bool has_zeros, const Panel *panel, int first, const Piece (*x)[PIECES],
                         Vector (*sums)[VECTORS]) {
  Vector parts[ROWS][GROUPS];
  EACH(piece, PIECES) {
    Dots dots[ROWS][GROUPS];
    EACH(i, PIECE / 4) {
      Bytes weights[GROUPS];
      EACH(g, GROUPS) {
        weights[g] = panel->weights[piece * PIECE / 4 + i][first + g];
        PIN(weights[g]);
      }
      EACH(r, rows) EACH(g, GROUPS) {
        const Dots before = i ? dots[r][g] : has_zeros ? no_dots() : offset_of(&x[r][piece]);
        dots[r][g] = add_dots(before, weights[g], word_at(x[r][piece].values[i]));
        PIN(dots[r][g]);
      }
    }
    const int span = has_zeros ? PIECES / 2 : PIECES, half = piece / span; // pieces that share a weight's scale
    EACH(r, rows) EACH(g, GROUPS) {
      const Vector dot = __builtin_convertvector(finished(dots[r][g]), Vector), scale = spread(x[r][piece].scale);
      if (piece % span)
        parts[r][g] = fused_lanes(dot, scale, parts[r][g]);
      else
        parts[r][g] = dot * scale;
      PIN(parts[r][g]);
    }
    if (piece % span == span - 1) EACH(r, rows) EACH(g, GROUPS) {
        Vector part = parts[r][g];
        if (has_zeros) part = fused_lanes(panel->zeros[half][first + g], spread(x[r][piece - 1].sum), part);
        sums[r][first + g] = fused_lanes(panel->scales[half][first + g], part, sums[r][first + g]);
      }
  }
}

INLINE void add_rows(const int rows, const bool has_zeros, const Panel *panel, const Piece (*x)[PIECES],
                     Vector (*sums)[VECTORS]) {
#pragma GCC unroll 1
  for (int first = 0; first < VECTORS; first += GROUPS) {
    __asm__ volatile("" : "+r"(x)); // or the compiler would spread all inputs first, into memory
    add_products(rows, has_zeros, panel, first, x, sums);
  }
}

INLINE void add_panel(const bool has_zeros, const Panel *panel, const Piece (*x)[PIECES], long rows,
                      Vector (*sums)[VECTORS]) {
  for (; rows >= ROWS && rows != ROWS + 1; rows -= ROWS, x += ROWS, sums += ROWS)
    add_rows(ROWS, has_zeros, panel, x, sums);
  for (; rows >= 2; rows -= 2, x += 2, sums += 2) add_rows(2, has_zeros, panel, x, sums);
  if (rows) add_rows(1, has_zeros, panel, x, sums);
}

// The CPU's own prefetcher stops at each page's end, so we ask for the next window of tiles while working on this one.
// A Xeon core reads much faster from several pages in turn than from one, so the window is fetched as STREAMS parts.
// Each `turn` of each tile asks for a line of each part.
INLINE void fetch_ahead(const char *tiles, unsigned long index, long size, int turn) {
  const char *share = tiles + (index / WINDOW + 1) * WINDOW * size + index % WINDOW * (size / STREAMS);
  EACH(part, STREAMS) __builtin_prefetch(share + part * (WINDOW / STREAMS * size) + turn * LINE, 0, 2);
}

INLINE void unpack_nibbles(const bool has_zeros, const char *tiles, long index, Panel *panel) {
  const long size = tile_bytes(has_zeros ? BLOCK : NF4);
  const Tile *tile = (const Tile *)(tiles + index * size);
  for (int word = 0; word < BLOCK / 8; word++) {
    fetch_ahead(tiles, index, size, word);
    EACH(v, VECTORS) EACH(odd, 2) {
      const Bytes codes = nibbles(&tile->words[word][v * LANES], odd == has_zeros ? 4 : 0);
      panel->weights[2 * word + odd][v] = has_zeros ? codes : looked_up(NF4_BYTES, codes);
    }
  }
}

INLINE void unpack_nf4(const Tile *tiles, long index, Panel *panel) {
  unpack_nibbles(false, (const char *)tiles, index, panel);
  fetch_ahead((const char *)tiles, index, sizeof *tiles, BLOCK / 8);
  for (int i = 0; i < WIDTH; i++) ((float *)panel->scales)[i] = from_bfloat16(tiles[index].scales[i]);
}

// `runs` are the strip's, and `start` is the tile's first input.
INLINE void unpack_int4(const char *tiles, long index, const Run *runs, long length, long start, Panel *panel) {
  unpack_nibbles(true, tiles, index, panel);
  EACH(half, 2) {
    const Run *run = runs + ((start + half * BLOCK / 2) >> __builtin_ctzl(length));
    EACH(v, VECTORS) {
      if (v * sizeof(Vector) % LINE == 0) __builtin_prefetch(&run[WINDOW][v * LANES], 0, 2);
      panel->scales[half][v] = ((const Vector *)run)[v];
      panel->zeros[half][v] = -__builtin_convertvector(((const Ints *)run)[v] & 15, Vector);
    }
  }
}

// The copy spaces out the requests to memory, of which a burst would be dropped.
INLINE void unpack_int8(const ByteTile *tiles, long index, Panel *panel) {
  for (int four = 0; four < BLOCK / 4; four++) {
    fetch_ahead((const char *)tiles, index, sizeof *tiles, four);
    EACH(v, VECTORS) panel->weights[four][v] = ((const Bytes *)tiles[index].weights[four])[v];
  }
  fetch_ahead((const char *)tiles, index, sizeof *tiles, BLOCK / 4);
  for (int i = 0; i < WIDTH; i++) ((float *)panel->scales)[i] = from_bfloat16(tiles[index].scales[i]);
}

// One strip of outputs for `count` rows, whose pieces lie `rows` apart for each block.
static void add_strip(const char *tiles, const Run *runs, long format, long strip, long blocks,
                      const Piece (*pieces)[PIECES], long rows, long count, Vector (*sums)[VECTORS]) {
  _Alignas(LINE) Panel panel;
  for (long block = 0, index = strip * blocks; block < blocks; block++, index++, pieces += rows) {
    if (format == NF4)
      unpack_nf4((const Tile *)tiles, index, &panel);
    else if (format == INT8)
      unpack_int8((const ByteTile *)tiles, index, &panel);
    else
      unpack_int4(tiles, index, runs, format, block * BLOCK, &panel);

    if (format == NF4 || format == INT8)
      add_panel(false, &panel, pieces, count, sums);
    else
      add_panel(true, &panel, pieces, count, sums);
  }
}

// x is [rows][inputs], y is [rows][outputs], and `pieces` is scratch space, [inputs / BLOCK][rows][PIECES].
void packed_matmul(const char *tiles, const Element *x, Element *y, Piece (*pieces)[PIECES], long rows, long outputs,
                   long inputs, long format, int threads) {
  const long blocks = inputs / BLOCK;
  const Run *runs = (const Run *)(tiles + strips(outputs) * blocks * tile_bytes(format));
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (long block = 0; block < blocks; block++)
      for (long row = 0; row < rows; row++) {
        Piece *own = pieces[block * rows + row];
        for (int i = 0; i < PIECES; i++)
          round_piece(x + row * inputs + block * BLOCK + i * PIECE, format == NF4 ? NF4_UNIT : 1, &own[i]);
        for (int i = 0; i < PIECES; i += 2) own[i].sum += own[i + 1].sum;
      }

    // Handed out as threads come free, since cores differ and are shared. A few rows wait for memory, so a thread
    // then takes several strips in a row, and uses what it has fetched ahead.
    const long together = rows > 16 ? 1 : 1 + outputs / WIDTH / (16 * threads);
#pragma omp for schedule(dynamic, together) nowait
    for (long strip = 0; strip < strips(outputs); strip++)
      for (long top = 0; top < rows; top += MAX_ROWS) {
        const long first = strip * WIDTH, count = least(rows - top, MAX_ROWS), width = least(outputs - first, WIDTH);
        _Alignas(LINE) Vector sums[MAX_ROWS][VECTORS];
        memset(sums, 0, count * sizeof sums[0]);
        const Run *own = runs + strip * runs_in(inputs, format);
        add_strip(tiles, own, format, strip, blocks, pieces + top, rows, count, sums);
        for (long row = 0; row < count; row++)
          for (long i = 0; i < width; i++) y[(top + row) * outputs + first + i] = narrow(((float *)sums[row])[i]);
      }
  }
}
