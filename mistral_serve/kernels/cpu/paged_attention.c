// Attention that reads the cache in place, through the block tables.
//
// Prompts and answers share one routine. A query has a lane of its own, sums run in the order of the keys, and the
// keys are cut into tiles by position alone. So a query's bits are the same whichever others come with it.

#include "vector.h"

enum {
  TOKENS = 16, // in a block of the cache
  TILE = 32,   // keys and values that are widened at a time
  SUMS = 8,    // that are worked on at once, so that none waits for itself
  PART = 32,   // of a run's tokens, those that one thread takes
};

typedef struct {
  long kv_heads, group, dim; // group is the number of query heads that share a KV head
} Heads;

// A softmax for each lane, which takes in one tile at a time. The sums are relative to the highest score so far.
typedef struct {
  Vector peaks, totals;
  Ints positions;
} Softmax;

INLINE const Cached *key_at(const Cached *head, const int64_t *table, long position, Heads heads) {
  return head + (table[position / TOKENS] * TOKENS + position % TOKENS) * 2 * heads.kv_heads * heads.dim;
}

// Into `padded` numbers, with zeros at the end. Blocks lie anywhere, so the CPU is told which head comes `later`.
INLINE void widen_head(const Cached *head, const Cached *later, float *wide, long dim, long padded) {
  for (long i = 0; i < dim; i += LINE / sizeof *head) __builtin_prefetch(later + i, 0, 2);
#pragma omp simd
  for (long i = 0; i < dim; i++) wide[i] = from_cache(head[i]);
  for (long i = dim; i < padded; i++) wide[i] = 0;
}

// `queries` is [vectors][dim], and `keys` is [count][padded], with zeros up to a multiple of SUMS.
INLINE void score(const int vectors, const Vector *queries, const float *keys, long count, long dim, long padded,
                  Vector (*scores)[TILE + 1]) {
  for (long first = 0; first < count; first += SUMS / vectors) {
    Vector sums[2][SUMS] = {0}, own[2];
    for (long i = 0; i < dim; i++) {
      EACH(v, vectors) {
        own[v] = queries[v * dim + i];
        PIN(own[v]);
      }
      EACH(k, SUMS / vectors) {
        const Vector key = spread(keys[(first + k) * padded + i]);
        EACH(v, vectors) sums[v][k] = fused_lanes(own[v], key, sums[v][k]);
      }
    }
    EACH(v, vectors) EACH(k, SUMS / vectors) scores[v][first + k] = sums[v][k];
  }
}

INLINE Vector chosen(Ints where, Vector yes, Vector no) { return (Vector)((where & (Ints)yes) | (~where & (Ints)no)); }

// Turn a tile's scores into weights, and return the factor by which earlier weights shrink. A key that lies past a
// query's position gets exactly 0, and a tile of such keys a factor of exactly 1.
INLINE Vector weigh(Vector *scores, int start, long count, Softmax *softmax) {
  Vector peaks = softmax->peaks;
  for (int k = 0; k < count; k++)
    peaks = chosen((start + k <= softmax->positions) & (scores[k] > peaks), scores[k], peaks);
  for (int k = 0; k < count; k++) scores[k] -= peaks;
  scores[count] = softmax->peaks - peaks;
#pragma omp simd
  for (long i = 0; i < (count + 1) * LANES; i++) ((float *)scores)[i] = exponential(((float *)scores)[i]);

  Vector totals = softmax->totals * scores[count];
  for (int k = 0; k < count; k++) totals += scores[k] = chosen(start + k <= softmax->positions, scores[k], spread(0));
  softmax->peaks = peaks, softmax->totals = totals;
  return scores[count];
}

// Add the values to the sums of four queries, [4][length]. `weights` is [count][LANES], from their first lane on.
INLINE void add_values(const float *weights, const float *decays, const Vector *values, long count, long length,
                       Vector *weighted) {
  for (long i = 0; i < length; i += 2) {
    Vector sums[4][2];
    EACH(q, 4) EACH(v, 2) sums[q][v] = weighted[q * length + i + v] * decays[q];
    for (long k = 0; k < count; k++) {
      Vector own[2] = {values[k * length + i], values[k * length + i + 1]};
      EACH(v, 2) PIN(own[v]);
      EACH(q, 4) EACH(v, 2) sums[q][v] = fused_lanes(spread(weights[k * LANES + q]), own[v], sums[q][v]);
    }
    EACH(q, 4) EACH(v, 2) weighted[q * length + i + v] = sums[q][v];
  }
}

// The queries of one KV head, for the tokens from `start` to `end`. All three pointers are at that head.
static void attend(const Element *queries, const Cached *cache, const int64_t *table, Element *output, long start,
                   long end, Heads heads) {
  const long dim = heads.dim, length = (dim + 2 * LANES - 1) / (2 * LANES) * 2, padded = length * LANES;
  const long count = (end - start) * heads.group, vectors = (count + LANES - 1) / LANES;
  const long kv_width = heads.kv_heads * dim;
  _Alignas(LINE) Vector scaled[vectors][dim], weighted[vectors * LANES][length];
  _Alignas(LINE) Vector keys[TILE][length], values[TILE][length];
  Softmax softmax[vectors];
  long places[vectors * LANES]; // spare lanes repeat the last query

  memset(weighted, 0, sizeof weighted);
  for (long lane = 0; lane < vectors * LANES; lane++) {
    const long token = least(lane, count - 1) / heads.group, member = least(lane, count - 1) % heads.group;
    const float scale = 1 / sqrtf(dim);
    places[lane] = token * heads.group * kv_width + member * dim;
    for (long i = 0; i < dim; i++) scaled[lane / LANES][i][lane % LANES] = widen(queries[places[lane] + i]) * scale;
    Softmax *own = &softmax[lane / LANES];
    own->peaks[lane % LANES] = -INFINITY, own->totals[lane % LANES] = 0, own->positions[lane % LANES] = start + token;
  }

  for (long first = 0; first < end; first += TILE) {
    const long tokens = least(end - first, TILE);
    for (long k = 0; k < tokens; k++) {
      const Cached *key = key_at(cache, table, first + k, heads);
      const Cached *later = key_at(cache, table, least(first + k + TILE, end - 1), heads);
      widen_head(key, later, (float *)keys[k], dim, padded);
      widen_head(key + kv_width, later + kv_width, (float *)values[k], dim, padded);
    }
    memset(keys + tokens, 0, (TILE - tokens) % SUMS * sizeof *keys);

    for (long v = 0; v < vectors; v += 2) {
      const long pair = least(vectors - v, 2);
      const long seen = least(softmax[v + pair - 1].positions[LANES - 1] + 1 - first, tokens);
      _Alignas(LINE) Vector weights[2][TILE + 1];
      if (pair == 2)
        score(2, scaled[v], (float *)keys, seen, dim, padded, weights);
      else
        score(1, scaled[v], (float *)keys, seen, dim, padded, weights);
      for (long i = 0; i < pair && seen > 0; i++) {
        const Vector decays = weigh(weights[i], first, seen, &softmax[v + i]);
        const long base = (v + i) * LANES;
        for (long lane = 0; lane < least(count - base, LANES); lane += 4)
          add_values((float *)weights[i] + lane, (float *)&decays + lane, *values, seen, length, weighted[base + lane]);
      }
    }
  }

  for (long lane = 0; lane < count; lane++) {
    const float total = softmax[lane / LANES].totals[lane % LANES];
    for (long i = 0; i < dim; i++) output[places[lane] + i] = narrow(((float *)weighted[lane])[i] / total);
  }
}

// `queries` and `output` are [rows][kv_heads][group][dim], `cache` is [blocks][TOKENS][2][kv_heads][dim], and
// `tables` is [rows][table_width].
void decode_attention(const Element *queries, const Cached *cache, const int64_t *tables, const int64_t *positions,
                      Element *output, long rows, long table_width, long kv_heads, long group, long dim, int threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (long job = 0; job < rows * kv_heads; job++) {
    const long row = job / kv_heads, at = job * group * dim;
    attend(queries + at, cache + job % kv_heads * dim, tables + row * table_width, output + at, positions[row],
           positions[row] + 1, (Heads){kv_heads, group, dim});
  }
}

// `runs` is [count][4]: each one's table, its first query, and the positions at which it starts and ends.
void prompt_attention(const Element *queries, const Cached *cache, const int64_t *tables, const int64_t (*runs)[4],
                      Element *output, long count, long longest, long table_width, long kv_heads, long group, long dim,
                      int threads) {
#pragma omp parallel for collapse(3) schedule(dynamic) num_threads(threads)
  for (long index = 0; index < count; index++)
    for (long head = 0; head < kv_heads; head++)
      for (long token = 0; token < longest; token += PART) {
        const int64_t *run = runs[index];
        const long at = ((run[1] + token) * kv_heads + head) * group * dim, start = run[2] + token;
        if (start < run[3])
          attend(queries + at, cache + head * dim, tables + run[0] * table_width, output + at, start,
                 least(start + PART, run[3]), (Heads){kv_heads, group, dim});
      }
}
