// y = x @ W.T with W in NF4, int4 or int8, multiplied as 8-bit integers.
//
// NF4's sixteen values are rounded to integers, and each row of x is rounded in pieces of 16 inputs, each with its own
// scale. A piece's dot product is then exact, and the pieces are added in their order. So a row's result depends
// neither on the other rows nor on the threads.
//
// int4's codes are multiplied as they are, and the zero points are taken off afterwards. Formats and kinds are
// constants wherever it matters, so each gets code of its own.

#include "tiles.h"

enum {
  PIECES = BLOCK / PIECE,
  VECTORS = WIDTH / LANES, // across a tile
  MAX_GROUPS = 4,          // vectors that a lone row takes at once
  MAX_ROWS = 22 * ROWS,    // that one pass over a tile serves; their sums then fit the first-level cache
  WINDOW = 16,             // tiles that are fetched ahead together
  STREAMS = 4,             // parts of a window, which are fetched in turn
};

// A tile as it is multiplied. Unpacking it once serves all rows.
typedef struct {
  Bytes weights[BLOCK / 4][VECTORS];
  Vector scales[2][VECTORS], zeros[2][VECTORS]; // int4 has them for each half of the block
  const char *tiles;                            // of the whole matrix, and which of them this is
  long index;
} Panel;

// Where a panel's weights are. A lone row would read them only once, so it takes NF4 straight from the tile.
typedef enum { UNPACKED, WITH_ZEROS, STILL_NF4 } Kind;

const char *variant(void) { return VARIANT; }

long scratch_bytes(long rows, long inputs) { return rows * (inputs / PIECE) * sizeof(Piece); }

// The CPU's own prefetcher stops at each page's end, so we ask for the next window of tiles while working on this one.
// A Xeon core reads much faster from several pages in turn than from one, so the window is fetched as STREAMS parts.
// Each `turn` of each tile asks for a line of each part. The turns are spaced out, since a burst would be dropped.
INLINE void fetch_ahead(const Panel *panel, long format, int turn) {
  const unsigned long index = panel->index, size = tile_bytes(format);
  const char *share = panel->tiles + (index / WINDOW + 1) * WINDOW * size + index % WINDOW * (size / STREAMS);
  EACH(part, STREAMS) __builtin_prefetch(share + part * (WINDOW / STREAMS * size) + turn * LINE, 0, 2);
}

INLINE const void *tile_of(const Panel *panel, long format) { return panel->tiles + panel->index * tile_bytes(format); }

// Inputs 4 * `four` and on, of one vector of outputs.
INLINE Bytes unpacked(const Tile *tile, long format, int four, int vector) {
  const uint32_t *words = &tile->words[four / 2][vector * LANES];
  return format == NF4 ? looked_up(NF4_BYTES, nibbles(words, four % 2 ? 0 : 4)) : nibbles(words, four % 2 ? 4 : 0);
}

// Add `groups` vectors of a panel's outputs, from `first` on, to the sums of some rows.
INLINE void add_products(const Kind kind, const int rows, const int groups, const Panel *panel, int first,
                         const Piece (*x)[PIECES], Vector (*sums)[VECTORS]) {
  Vector parts[ROWS][MAX_GROUPS];
  EACH(piece, PIECES) {
    Dots dots[ROWS][MAX_GROUPS];
    EACH(i, PIECE / 4) {
      const int four = piece * PIECE / 4 + i, every = 2 * VECTORS / groups;
      if (kind == STILL_NF4 && four % every == 0) fetch_ahead(panel, NF4, (first / groups * BLOCK / 4 + four) / every);
      Bytes weights[MAX_GROUPS];
      const int loaded = kind == STILL_NF4 ? 0 : groups;
      EACH(g, loaded) {
        weights[g] = panel->weights[four][first + g];
        PIN(weights[g]);
      }
      EACH(r, rows) EACH(g, groups) {
        if (kind == STILL_NF4) weights[g] = unpacked(tile_of(panel, NF4), NF4, four, first + g);
        const Dots before = i ? dots[r][g] : kind == WITH_ZEROS ? no_dots() : offset_of(&x[r][piece]);
        dots[r][g] = add_dots(before, weights[g], word_at(x[r][piece].values[i]));
        PIN(dots[r][g]);
      }
    }
    const int span = kind == WITH_ZEROS ? PIECES / 2 : PIECES, half = piece / span; // pieces that share a scale
    EACH(r, rows) EACH(g, groups) {
      const Vector dot = __builtin_convertvector(finished(dots[r][g]), Vector), scale = spread(x[r][piece].scale);
      if (piece % span)
        parts[r][g] = fused_lanes(dot, scale, parts[r][g]);
      else
        parts[r][g] = dot * scale;
      PIN(parts[r][g]);
    }
    if (piece % span < span - 1) continue;
    EACH(r, rows) EACH(g, groups) {
      Vector part = parts[r][g];
      if (kind == WITH_ZEROS) part = fused_lanes(panel->zeros[half][first + g], spread(x[r][piece - 1].sum), part);
      sums[r][first + g] = fused_lanes(panel->scales[half][first + g], part, sums[r][first + g]);
    }
  }
}

INLINE void add_rows(const Kind kind, const int rows, const Panel *panel, const Piece (*x)[PIECES],
                     Vector (*sums)[VECTORS]) {
  const int groups = rows == 1 ? MAX_GROUPS : GROUPS;
#pragma GCC unroll 1
  for (int first = 0; first < VECTORS; first += groups) {
    __asm__ volatile("" : "+r"(x)); // or the compiler would spread all inputs first, into memory
    add_products(kind, rows, groups, panel, first, x, sums);
  }
}

INLINE void add_panel(const Kind kind, const Panel *panel, const Piece (*x)[PIECES], long rows,
                      Vector (*sums)[VECTORS]) {
  for (; rows >= ROWS && rows != ROWS + 1; rows -= ROWS, x += ROWS, sums += ROWS) add_rows(kind, ROWS, panel, x, sums);
  for (; rows >= 2; rows -= 2, x += 2, sums += 2) add_rows(kind, 2, panel, x, sums);
  if (rows) add_rows(kind, 1, panel, x, sums);
}

INLINE void unpack_nibbles(Panel *panel, long format) {
  const Tile *tile = tile_of(panel, format);
  for (int word = 0; word < BLOCK / 8; word++) {
    fetch_ahead(panel, format, word);
    EACH(v, VECTORS) EACH(i, 2) panel->weights[2 * word + i][v] = unpacked(tile, format, 2 * word + i, v);
  }
}

INLINE void copy_bytes(Panel *panel) {
  const ByteTile *tile = tile_of(panel, INT8);
  for (int four = 0; four < BLOCK / 4; four++) {
    fetch_ahead(panel, INT8, four);
    EACH(v, VECTORS) panel->weights[four][v] = ((const Bytes *)tile->weights[four])[v];
  }
}

// They are a tile's last bytes.
INLINE void widen_scales(Panel *panel, long format) {
  const uint16_t *scales = (const uint16_t *)((const char *)tile_of(panel, format) + tile_bytes(format)) - WIDTH;
  fetch_ahead(panel, format, tile_bytes(format) / (STREAMS * LINE));
  for (int i = 0; i < WIDTH; i++) ((float *)panel->scales)[i] = from_bfloat16(scales[i]);
}

// `runs` are the strip's, and `start` is the tile's first input.
INLINE void take_runs(Panel *panel, const Run *runs, long length, long start) {
  EACH(half, 2) {
    const Run *run = runs + ((start + half * BLOCK / 2) >> __builtin_ctzl(length));
    EACH(v, VECTORS) {
      if (v * sizeof(Vector) % LINE == 0) __builtin_prefetch(&run[WINDOW][v * LANES], 0, 2);
      panel->scales[half][v] = ((const Vector *)run)[v];
      panel->zeros[half][v] = -__builtin_convertvector(((const Ints *)run)[v] & 15, Vector);
    }
  }
}

// One strip of outputs for `count` rows, whose pieces lie `rows` apart for each block.
static void add_strip(const char *tiles, const Run *runs, long format, long strip, long blocks,
                      const Piece (*pieces)[PIECES], long rows, long count, Vector (*sums)[VECTORS]) {
  _Alignas(LINE) Panel panel;
  panel.tiles = tiles;
  for (long block = 0; block < blocks; block++, pieces += rows) {
    panel.index = strip * blocks + block;
    if (format == NF4 && count == 1) {
      widen_scales(&panel, NF4);
      add_rows(STILL_NF4, 1, &panel, pieces, sums);
    } else if (format == NF4 || format == INT8) {
      format == NF4 ? unpack_nibbles(&panel, NF4) : copy_bytes(&panel);
      widen_scales(&panel, format);
      add_panel(UNPACKED, &panel, pieces, count, sums);
    } else {
      unpack_nibbles(&panel, INT4);
      take_runs(&panel, runs, format, block * BLOCK);
      add_panel(WITH_ZEROS, &panel, pieces, count, sums);
    }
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
