// RoPE on queries and keys, and the write of keys and values to the cache.

#include "element.h"

INLINE void turn(const Element *head, const Element *cos, const Element *sin, float scale, float *turned, long half) {
#pragma omp simd
  for (long i = 0; i < half; i++) {
    const float first = scale * widen(head[i]), second = scale * widen(head[half + i]);
    turned[i] = fused(first, widen(cos[i]), -second * widen(sin[i]));
    turned[half + i] = fused(second, widen(cos[i]), first * widen(sin[i]));
  }
}

// A token's part of `qkv` is its queries, keys and values. A slot of the cache is its keys and values.
// `scales` has a factor for each token's queries, or is null.
void rope_and_store(const Element *qkv, const Element *cos, const Element *sin, const int64_t *slots, Cached *cache,
                    const Element *scales, Element *queries, long tokens, long heads, long kv_heads, long dim,
                    int threads) {
  const long half = dim / 2, kv_width = kv_heads * dim;
#pragma omp parallel for num_threads(threads) if (tokens >= 8)
  for (long token = 0; token < tokens; token++) {
    const Element *own = qkv + token * (heads * dim + 2 * kv_width), *keys = own + heads * dim;
    const Element *own_cos = cos + token * half, *own_sin = sin + token * half;
    Cached *slot = cache + slots[token] * 2 * kv_width;
    const float scale = scales ? widen(scales[token]) : 1;
    float turned[dim];
    for (long head = 0; head < heads; head++) {
      turn(own + head * dim, own_cos, own_sin, scale, turned, half);
      for (long i = 0; i < dim; i++) queries[(token * heads + head) * dim + i] = narrow(turned[i]);
    }
    for (long head = 0; head < kv_heads; head++) {
      turn(keys + head * dim, own_cos, own_sin, 1, turned, half);
      for (long i = 0; i < dim; i++) slot[head * dim + i] = for_cache(turned[i]);
    }
    for (long i = kv_width; i < 2 * kv_width; i++) slot[i] = for_cache(widen(keys[i]));
  }
}
