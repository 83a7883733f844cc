/* Biases, head norms, rotary embedding, cache writes and attention over a float16 cache.

   Keys are [head][slot / 16][dimension][slot % 16] and values [head][dimension / 16][slot][dimension % 16].
   Both products then have one form, a weighted sum of 16-wide lines read in order.

   A windowed layer's cache is a ring. It is read in the order of the slots, so no bit depends on where it wraps. */
#include "activation.h"
#include "kernel.h"
#include "line.h"

/* A tile is the queries that share a reading of the cache. native.py leaves room for the larger tile. */
enum { TILE = PARTS == 1 ? 12 : 6, REGISTER_LINES = PARTS == 1 ? 24 : 6, CACHE_PREFETCH_LINES = 48 };

typedef struct {
    float *out;  /* [row][head][dimension] */
    float *qkv;  /* [row][query heads, key heads, value heads, gates][dimension] */
    const float *bias;       /* like a row of qkv, or null */
    const float *head_gains; /* [query heads, key heads][dimension], or null for no norm */
    const float *sinks;      /* [query head], or null */
    uint16_t *keys, *values;
    const float *rotations; /* [position][cosines, sines][rotated / 2] */
    const int64_t *positions, *slots;
    const int8_t *mask; /* [row][mask_width], 1 where the row may look */
    float *scores;      /* [thread][TILE][mask_width] */
    int64_t heads, kv_heads, head_dim, rotated, capacity, mask_width, threads;
    int64_t has_own_keys, has_value_norm, has_gates;
    double scale, epsilon;
} Attention;

static int64_t first_gate(const Attention *op) { return op->heads + 2 * op->kv_heads * op->has_own_keys; }

static float *head_of(const Attention *op, int64_t row, int64_t head) {
    return op->qkv + (row * (first_gate(op) + op->heads * op->has_gates) + head) * op->head_dim;
}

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
    if (op->bias)
        for (int64_t d = 0; d < op->head_dim; d += 8) store(x + d, load(x + d) + load(op->bias + head * op->head_dim + d));
    return x;
}

static void normalise(const Attention *op, float *head, const float *gain) {
    float inverse = inverse_rms(head, op->head_dim, op->epsilon);
    for (int64_t d = 0; d < op->head_dim; d += 8) store(head + d, load(head + d) * inverse * (gain ? load(gain + d) : splat(1)));
}

/* Makes a query or key head ready for the product, in place. */
static float *rotated_head(const Attention *op, int64_t row, int64_t head) {
    float *x = biased_head(op, row, head);
    if (op->head_gains) normalise(op, x, op->head_gains + head * op->head_dim);
    if (op->rotated) rotate(x, op->rotations + op->positions[row] * op->rotated, op->rotated / 2);
    return x;
}

/* One unit is a key head with its value head and query heads, for every row. */
static void run_write_cache(const void *arguments, Pass pass, int64_t kv_head, int thread) {
    const Attention *op = arguments;
    int64_t dim = op->head_dim, sharing = op->heads / op->kv_heads;
    uint16_t *keys = op->keys + kv_head * op->capacity * dim, *values = op->values + kv_head * op->capacity * dim;
    for (int64_t row = 0; row < pass.rows; row++) {
        for (int64_t i = 0; i < sharing; i++) rotated_head(op, row, kv_head * sharing + i);
        if (!op->has_own_keys) continue;
        float *key = rotated_head(op, row, op->heads + kv_head);
        float *value = biased_head(op, row, op->heads + op->kv_heads + kv_head);
        if (op->has_value_norm) normalise(op, value, 0);
        int64_t slot = op->slots[row] % op->capacity;
        for (int64_t d = 0; d < dim; d += 8) {
            f16x8 halves = to_half(load(key + d));
            for (int i = 0; i < 8; i++) keys[(slot / LINE * dim + d + i) * LINE + slot % LINE] = halves[i];
            *(f16x8 *)(values + (d / LINE * op->capacity + slot) * LINE + d % LINE) = to_half(load(value + d));
        }
    }
}

static Split split_write_cache(const void *arguments, Pass pass) {
    return (Split){((const Attention *)arguments)->kv_heads, 4, 16};
}

EXPORT const Kernel write_cache = {split_write_cache, run_write_cache};

/* Several runs of lines, each of which gives one line of each query's output. */
typedef struct {
    const uint16_t *first;
    int64_t count, length, apart; /* the runs, the lines in each, and the numbers from one's start to the next's */
    int resumes;                  /* whether the sums go on from what `out` holds */
} Runs;

/* out[q][16 * r ..] = the sum over i of factors[q][i] * line i of run r. One query's sum is a chain of dependent
   additions, so as many runs go in step as the registers hold. That changes no sum's order. */
INLINE void sum_runs(int queries, float *const *out, float *const *factors, Runs runs) {
    int in_step = 4 * queries <= REGISTER_LINES ? 4 : 2 * queries <= REGISTER_LINES ? 2 : 1;
    /* Short runs follow one another, so what comes next is the next step's. */
    int64_t ahead = runs.apart == runs.length * LINE ? in_step * runs.apart : CACHE_PREFETCH_LINES * LINE;
    for (int64_t first = 0; first < runs.count; first += in_step) {
        Line sums[TILE][4], lines[4];
        int64_t run[4];
        UNROLLED for (int r = 0; r < in_step; r++) {
            run[r] = first + r < runs.count ? first + r : first; /* one past the end repeats the first */
            UNROLLED for (int q = 0; q < queries; q++)
                UNROLLED for (int part = 0; part < PARTS; part++)
                    sums[q][r].parts[part] = runs.resumes ? ((Part *)out[q])[run[r] * PARTS + part] : (Part){0};
        }
        for (int64_t i = 0; i < runs.length; i++) {
            UNROLLED for (int r = 0; r < in_step; r++) {
                const uint16_t *line = runs.first + run[r] * runs.apart + i * LINE;
                prefetch(line + ahead);
                lines[r] = line_from_half(line);
            }
            UNROLLED for (int q = 0; q < queries; q++)
                UNROLLED for (int r = 0; r < in_step; r++) sums[q][r] = add_scaled(sums[q][r], lines[r], factors[q][i]);
        }
        UNROLLED for (int q = 0; q < queries; q++)
            UNROLLED for (int r = 0; r < in_step; r++)
                UNROLLED for (int part = 0; part < PARTS; part++) ((Part *)out[q])[run[r] * PARTS + part] = sums[q][r].parts[part];
    }
}

/* A constant count lets the compiler keep the sums in registers. */
static __attribute__((noinline)) void sum_runs_for(int queries, float *const *out, float *const *factors, Runs runs) {
#define CASE(n) \
    if (queries == n && n <= TILE) sum_runs(n, out, factors, runs);
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
}

/* Turns scores into unnormalised weights and returns their sum. Masked slots get exactly zero, so the slots
   that other rows fill change no bit. The sum is taken in fixed point, where order does not matter: a node of a
   tree finds its ancestors in other lanes than plain decoding would. */
static float masked_softmax(float *scores, const int8_t *mask, int64_t length, float scale, const float *sink) {
    f32x8 peak = splat(-1e30f);
    for (int64_t i = 0; i < length; i += 8) peak = larger(peak, choose(-widen_bytes(mask + i), load(scores + i), peak));
    float top = largest_of(peak);
    i32x8 high = {0}, low = {0}; /* 15 bits each, which leaves room for half a million slots */
    for (int64_t i = 0; i < length; i += 8) {
        f32x8 weight = choose(-widen_bytes(mask + i), exponential((load(scores + i) - top) * scale), splat(0));
        store(scores + i, weight);
        i32x8 fixed = __builtin_convertvector(weight * 0x1p30f + 0.5f, i32x8);
        high += fixed >> 15;
        low += fixed & 0x7fff;
    }
    int64_t total = 0;
    for (int lane = 0; lane < 8; lane++) total += (int64_t)high[lane] * 0x8000 + low[lane];
    return total * 0x1p-30f + (sink ? exponential(splat(*sink - top * scale))[0] : 0);
}

/* The start of the first line before `limit` in which the mask shows a slot, or else `limit`. */
static int64_t first_line_seen(const int8_t *mask, int64_t limit) {
    for (int64_t slot = 0; slot < limit; slot += LINE) {
        uint64_t halves[2];
        __builtin_memcpy(halves, mask + slot, LINE);
        if (halves[0] | halves[1]) return slot;
    }
    return limit;
}

static int64_t queries_per_kv_head(const Attention *op, Pass pass) { return pass.rows * (op->heads / op->kv_heads); }

/* A model with few key heads gets smaller tiles, so that every thread has one. */
static int64_t tile_size(const Attention *op, Pass pass) {
    int64_t size = ceil_div(queries_per_kv_head(op, pass), ceil_div(op->threads, op->kv_heads));
    return size < TILE ? size : TILE;
}

/* Counts the slots from `first` on that lie one after another in the ring. */
static int64_t unwrapped(const Attention *op, int64_t first, int64_t end) {
    int64_t room = op->capacity - first % op->capacity;
    return end - first < room ? end - first : room;
}

/* One unit is a tile of queries, from any rows, that share a key head. */
static void run_attend(const void *arguments, Pass pass, int64_t unit, int thread) {
    const Attention *op = arguments;
    int64_t dim = op->head_dim, sharing = op->heads / op->kv_heads, all = queries_per_kv_head(op, pass);
    int64_t size = tile_size(op, pass), tiles = ceil_div(all, size), kv_head = unit / tiles, first = unit % tiles * size;
    int count = (int)(all - first < size ? all - first : size);
    float *queries[TILE], *scores[TILE], *piece[TILE], *out[TILE], totals[TILE];
    /* Lines that a sliding window has left behind are not read. They would add only zeros, and skipping whole
       lines keeps each slot in its lane, so no bit depends on which rows share the tile. */
    int64_t skipped = pass.length;
    for (int q = 0; q < count; q++) {
        int64_t row = (first + q) / sharing, head = kv_head * sharing + (first + q) % sharing;
        skipped = first_line_seen(op->mask + row * op->mask_width, skipped);
        queries[q] = head_of(op, row, head);
        scores[q] = op->scores + (thread * TILE + q) * op->mask_width;
        out[q] = op->out + (row * op->heads + head) * dim;
    }

    const uint16_t *keys = op->keys + kv_head * op->capacity * dim, *values = op->values + kv_head * op->capacity * dim;
    for (int64_t slot = skipped, length; (length = unwrapped(op, slot, pass.length)); slot += length) {
        for (int q = 0; q < count; q++) piece[q] = scores[q] + slot - skipped;
        sum_runs_for(count, piece, queries, (Runs){keys + slot % op->capacity * dim, ceil_div(length, LINE), dim, dim * LINE, 0});
    }
    for (int q = 0; q < count; q++) {
        const int8_t *mask = op->mask + (first + q) / sharing * op->mask_width;
        const float *sink = op->sinks ? op->sinks + kv_head * sharing + (first + q) % sharing : 0;
        totals[q] = masked_softmax(scores[q], mask + skipped, pass.length - skipped, (float)op->scale, sink);
    }
    for (int64_t slot = skipped, length; (length = unwrapped(op, slot, pass.length)); slot += length) {
        for (int q = 0; q < count; q++) piece[q] = scores[q] + slot - skipped;
        Runs runs = {values + slot % op->capacity * LINE, dim / LINE, length, op->capacity * LINE, slot > skipped};
        sum_runs_for(count, out, piece, runs);
    }
    for (int q = 0; q < count; q++)
        for (int64_t d = 0; d < dim; d += 8) {
            f32x8 result = load(out[q] + d) / totals[q];
            store(out[q] + d, op->has_gates ? result * sigmoid(load(queries[q] + first_gate(op) * dim + d)) : result);
        }
}

static Split split_attend(const void *arguments, Pass pass) {
    const Attention *op = arguments;
    int64_t tiles = ceil_div(queries_per_kv_head(op, pass), tile_size(op, pass));
    /* A head's tiles go to one thread, which then finds the head in its own cache. */
    return (Split){op->kv_heads * tiles, 1, tiles};
}

EXPORT const Kernel attend = {split_attend, run_attend};
