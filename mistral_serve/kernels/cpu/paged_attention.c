// Decode attention, reading the cache in place through the block tables.

#include "vector.h"

enum { TOKENS = 16 }; // in a block of the cache

// A softmax that takes in one block at a time. The sums are relative to the highest score so far.
typedef struct {
  float peak, total;
} Softmax;

// Blocks lie anywhere, so the CPU cannot guess which comes next.
INLINE void fetch_head(const Element *head, long dim) {
  for (long i = 0; i < dim; i += 64 / sizeof(Element)) __builtin_prefetch(head + i, 0, 2);
}

// A head's `dim` numbers into `length` vectors, with zeros after them.
INLINE void widen_head(const Element *head, Vector *vectors, long dim, long length) {
  vectors[length - 1] = (Vector){0};
#pragma omp simd
  for (long i = 0; i < dim; i++) ((float *)vectors)[i] = widen(head[i]);
}

// One query over the first `count` tokens of a block. `keys` and `values` are [TOKENS][length].
INLINE void attend(const Vector *query, const Vector *keys, const Vector *values, long count, long length,
                   Softmax *softmax, Vector *weighted) {
  float scores[TOKENS] = {0}, peak = softmax->peak;
  for (long token = 0; token < count; token++) {
    Vector products = {0};
    for (long i = 0; i < length; i++) products += query[i] * keys[token * length + i];
    scores[token] = total(products);
    peak = scores[token] > peak ? scores[token] : peak;
  }
#pragma omp simd
  for (int token = 0; token < TOKENS; token++)
    scores[token] = token < (int)count ? exponential(scores[token] - peak) : 0;
  Vector sums = {0};
  EACH(i, TOKENS / LANES) sums += ((const Vector *)scores)[i];

  const float decay = exponential(softmax->peak - peak);
  *softmax = (Softmax){peak, softmax->total * decay + total(sums)};
  for (long i = 0; i < length; i++) {
    Vector sum = weighted[i] * decay;
    for (long token = 0; token < count; token++) sum += scores[token] * values[token * length + i];
    weighted[i] = sum;
  }
}

// `queries` and `output` are [rows][kv_heads][group][dim], `cache` is [blocks][TOKENS][2][kv_heads][dim], and
// `tables` is [rows][table_width].
void paged_attention(const Element *queries, const Element *cache, const int64_t *tables, const int64_t *positions,
                     Element *output, long rows, long table_width, long kv_heads, long group, long dim, int threads) {
  const long kv_width = kv_heads * dim, block_size = TOKENS * 2 * kv_width, length = (dim + LANES - 1) / LANES;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (long job = 0; job < rows * kv_heads; job++) {
    const long row = job / kv_heads, last = positions[row];
    const int64_t *table = tables + row * table_width;
    const Element *own_head = cache + job % kv_heads * dim;
    Vector scaled[group][length], keys[TOKENS * length], values[TOKENS * length], weighted[group][length];
    Softmax softmax[group];
    for (long member = 0; member < group; member++) {
      widen_head(queries + (job * group + member) * dim, scaled[member], dim, length);
      for (long i = 0; i < length; i++) {
        scaled[member][i] *= 1 / sqrtf(dim);
        weighted[member][i] = (Vector){0};
      }
      softmax[member] = (Softmax){-INFINITY, 0};
    }

    for (long block = 0; block <= last / TOKENS; block++) {
      const int more = block < last / TOKENS;
      const long count = more ? TOKENS : last % TOKENS + 1;
      const Element *key = own_head + table[block] * block_size, *next = own_head + table[block + more] * block_size;
      for (long token = 0; token < count; token++, key += 2 * kv_width, next += 2 * kv_width) {
        if (more) {
          fetch_head(next, dim);
          fetch_head(next + kv_width, dim);
        }
        widen_head(key, keys + token * length, dim, length);
        widen_head(key + kv_width, values + token * length, dim, length);
      }
      for (long member = 0; member < group; member++)
        attend(scaled[member], keys, values, count, length, &softmax[member], weighted[member]);
    }

    for (long member = 0; member < group; member++)
      for (long i = 0; i < dim; i++)
        output[(job * group + member) * dim + i] = narrow(((float *)weighted[member])[i] / softmax[member].total);
  }
}
