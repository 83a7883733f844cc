/* The cache of keys and values, and the arguments that the kernels which fill and read it share.

   A cell is 16 bits: a float16, or two int8 levels that one instruction multiplies and adds. A line is 16 cells.

       keys     [head][slot / 16][cell of dimensions][slot % 16]
       values   [head][dimension / 16][cell of slots][dimension % 16]
       scales   [head][slot / 16][of the key, of the value][slot % 16], for levels

   Both products of attention then have one form, a weighted sum of lines read in order.
   A windowed layer's cache is a ring. */
#pragma once
#include "kernel.h"
#include "line.h"

typedef struct {
    uint16_t *keys, *values;
    float *scales; /* null in a cache of float16 */
    int64_t kv_heads, head_dim, capacity;
} KvCache;

INLINE int per_cell(const KvCache *cache) { return cache->scales ? 2 : 1; }

/* Gives the part of the cache that one head has. */
INLINE KvCache head_cache(const KvCache *cache, int64_t head) {
    int64_t cells = head * cache->capacity * cache->head_dim / per_cell(cache);
    float *scales = cache->scales ? cache->scales + head * cache->capacity * 2 : 0;
    return (KvCache){cache->keys + cells, cache->values + cells, scales, 1, cache->head_dim, cache->capacity};
}

/* These take a place in the ring. A key's cells lie LINE apart, and a value's lines `value_stride` apart. */
INLINE uint16_t *key_cells(const KvCache *head, int64_t place) {
    return head->keys + place / LINE * head->head_dim / per_cell(head) * LINE + place % LINE;
}
INLINE uint16_t *value_cells(const KvCache *head, int64_t place) { return head->values + place / per_cell(head) * LINE; }
INLINE int64_t value_stride(const KvCache *head) { return head->capacity / per_cell(head) * LINE; }
INLINE float *key_scale(const KvCache *head, uint64_t place) { return head->scales + place / LINE * 2 * LINE + place % LINE; }
INLINE float *value_scale(const KvCache *head, uint64_t place) { return key_scale(head, place) + LINE; }

typedef struct {
    KvCache cache;
    float *out;  /* [row][head][dimension] */
    float *qkv;  /* [row][query heads, key heads, value heads, gates][dimension] */
    const float *bias;       /* like a row of qkv, or null */
    const float *head_gains; /* [query heads, key heads][dimension], or null for no norm */
    const float *sinks;      /* [query head], or null */
    const float *rotations;  /* [position][cosines, sines][rotated / 2] */
    const int64_t *positions, *slots;
    const int8_t *mask; /* [row][mask_width], 1 where the row may look */
    float *scores;      /* [thread][TILE][mask_width] */
    int64_t heads, rotated, mask_width, threads;
    int64_t has_own_keys, has_value_norm, has_gates;
    double scale, epsilon;
} Attention;

INLINE int64_t first_gate(const Attention *op) { return op->heads + 2 * op->cache.kv_heads * op->has_own_keys; }

INLINE float *head_of(const Attention *op, int64_t row, int64_t head) {
    return op->qkv + (row * (first_gate(op) + op->heads * op->has_gates) + head) * op->cache.head_dim;
}

/* Gives the scale at which the largest of these floats becomes `levels`. */
INLINE float scale_for(const float *x, int64_t count, int levels) {
    f32x8 peak = splat(LEAST_SCALE);
    for (int64_t i = 0; i < count; i += 8) peak = larger(peak, magnitude(load(x + i)));
    return largest_of(peak) / levels;
}
