/* What writes to the cache: new keys and values, after their biases, norms and rotation, and a tree's accepted slots. */
#include "activation.h"
#include "attention.h"

static void rotate(float *head, const float *rotation, int64_t half) {
    for (int64_t i = 0; i < half; i += 8) {
        f32x8 a = load(head + i), b = load(head + half + i);
        f32x8 cosine = load(rotation + i), sine = load(rotation + half + i);
        store(head + i, a * cosine - b * sine);
        store(head + half + i, b * cosine + a * sine);
    }
}

static float *biased_head(const Attention *op, int64_t row, int64_t head) {
    float *x = head_of(op, row, head);
    int64_t dim = op->cache.head_dim;
    if (op->bias)
        for (int64_t d = 0; d < dim; d += 8) store(x + d, load(x + d) + load(op->bias + head * dim + d));
    return x;
}

static void normalise(const Attention *op, float *head, const float *gain) {
    int64_t dim = op->cache.head_dim;
    float inverse = inverse_rms(head, dim, op->epsilon);
    for (int64_t d = 0; d < dim; d += 8) store(head + d, load(head + d) * inverse * (gain ? load(gain + d) : splat(1)));
}

/* Makes a query or key head ready for the product, in place. */
static float *rotated_head(const Attention *op, int64_t row, int64_t head) {
    float *x = biased_head(op, row, head);
    if (op->head_gains) normalise(op, x, op->head_gains + head * op->cache.head_dim);
    if (op->rotated) rotate(x, op->rotations + op->positions[row] * op->rotated, op->rotated / 2);
    return x;
}

static void write_halves(const KvCache *head, int64_t place, const float *key, const float *value) {
    uint16_t *keys = key_cells(head, place), *values = value_cells(head, place);
    for (int64_t d = 0; d < head->head_dim; d += 8) {
        f16x8 halves = to_half(load(key + d));
        for (int i = 0; i < 8; i++) keys[(d + i) * LINE] = halves[i];
        *(f16x8 *)(values + d / LINE * value_stride(head) + d % LINE) = to_half(load(value + d));
    }
}

/* Replaces the low or the high level of 8 cells. */
INLINE void put_levels(uint16_t *cells, f16x8 levels, int is_high) {
    f16x8 held = *(f16x8 *)cells;
    *(f16x8 *)cells = is_high ? (held & 0xff) | levels << 8 : (held & 0xff00) | (levels & 0xff);
}

static void write_levels(const KvCache *head, int64_t place, const float *key, const float *value) {
    uint16_t *keys = key_cells(head, place), *values = value_cells(head, place), pairs[4];
    float key_inverse = 1 / (*key_scale(head, place) = scale_for(key, head->head_dim, 127));
    float value_inverse = 1 / (*value_scale(head, place) = scale_for(value, head->head_dim, 127));
    for (int64_t d = 0; d < head->head_dim; d += 8) {
        store_bytes((int8_t *)pairs, rounded(load(key + d) * key_inverse));
        for (int i = 0; i < 4; i++) keys[(d / 2 + i) * LINE] = pairs[i];
        f16x8 levels = __builtin_convertvector(rounded(load(value + d) * value_inverse), f16x8);
        put_levels(values + d / LINE * value_stride(head) + d % LINE, levels, place % 2);
    }
}

/* One unit is a key head with its value head and query heads, for every row. */
static void run_write_cache(const void *arguments, Pass pass, int64_t kv_head, int thread) {
    const Attention *op = arguments;
    KvCache head = head_cache(&op->cache, kv_head);
    int64_t sharing = op->heads / op->cache.kv_heads;
    for (int64_t row = 0; row < pass.rows; row++) {
        for (int64_t i = 0; i < sharing; i++) rotated_head(op, row, kv_head * sharing + i);
        if (!op->has_own_keys) continue;
        float *key = rotated_head(op, row, op->heads + kv_head);
        float *value = biased_head(op, row, op->heads + op->cache.kv_heads + kv_head);
        if (op->has_value_norm) normalise(op, value, 0);
        (head.scales ? write_levels : write_halves)(&head, op->slots[row] % head.capacity, key, value);
    }
}

static Split split_by_kv_head(const void *arguments, Pass pass) { return (Split){((const KvCache *)arguments)->kv_heads, 4, 16}; }

EXPORT const Kernel write_cache = {split_by_kv_head, run_write_cache};

typedef struct {
    KvCache cache;
    const int64_t *sources; /* rising, and none before its destination; `pass.rows` counts them */
    int64_t start;
} Move;

static void move_slot(const KvCache *head, int64_t from, int64_t to) {
    for (int64_t cell = 0; cell < head->head_dim / per_cell(head); cell++)
        key_cells(head, to)[cell * LINE] = key_cells(head, from)[cell * LINE];
    for (int64_t d = 0; d < head->head_dim; d += 8) {
        int64_t at = d / LINE * value_stride(head) + d % LINE;
        f16x8 cells = *(f16x8 *)(value_cells(head, from) + at);
        if (head->scales) put_levels(value_cells(head, to) + at, from % 2 ? cells >> 8 : cells, to % 2);
        else *(f16x8 *)(value_cells(head, to) + at) = cells;
    }
    if (!head->scales) return;
    *key_scale(head, to) = *key_scale(head, from);
    *value_scale(head, to) = *value_scale(head, from);
}

static void run_move(const void *arguments, Pass pass, int64_t kv_head, int thread) {
    const Move *op = arguments;
    KvCache head = head_cache(&op->cache, kv_head);
    for (int64_t i = 0; i < pass.rows; i++)
        if (op->sources[i] != op->start + i) move_slot(&head, op->sources[i] % head.capacity, (op->start + i) % head.capacity);
}

EXPORT const Kernel move_slots = {split_by_kv_head, run_move};
