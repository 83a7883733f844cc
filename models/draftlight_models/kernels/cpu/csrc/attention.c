/* Attention over the cache that attention.h describes.

   A node of a tree finds its ancestors in other slots than plain decoding would, among slots that it must not see.
   So each sum is either taken in the order of the slots, with exact zeros for the masked ones, or in integers. */
#include "activation.h"
#include "attention.h"
#include "runs.h"

enum { MAX_TREE_ROWS = 32, SCALE_PREFETCH_SLOTS = 384 };
/* A weight leaves room for its rounding in an int16, and so many of its products with levels fit 32 bits. */
enum { MOST_WEIGHT = INT16_MAX - 1, SLOTS_IN_32_BITS = 512 };

/* What one query sees: the slots from `first`, which starts a line, up to `end`. */
typedef struct {
    const int8_t *mask;
    int64_t first, end, position;
    const uint16_t *upcoming; /* values to fetch during the softmax, which would otherwise leave the memory idle */
} View;

typedef struct {
    float top, widest; /* the highest score, and the largest scale of a value */
} Peaks;

INLINE float peak_of(Part v) {
    float peak = v[0];
    for (int lane = 1; lane < PART_LANES; lane++) peak = v[lane] > peak ? v[lane] : peak;
    return peak;
}

INLINE int64_t next_place(const KvCache *head, int64_t place) {
    return place + PART_LANES == head->capacity ? 0 : place + PART_LANES;
}

/* With levels, it also turns the integer scores into floats. */
INLINE Peaks find_peaks(float *scores, View view, const KvCache *head, int has_levels) {
    Part top = part_splat(-1e30f), widest = part_splat(LEAST_SCALE);
    int64_t place = view.first % head->capacity;
    for (int64_t slot = view.first; slot < view.end; slot += PART_LANES, scores += PART_LANES, place = next_place(head, place)) {
        Ints is_seen = ints_from_bytes(view.mask + slot) != 0;
        Part score = part_load(scores);
        if (has_levels) {
            prefetch(key_scale(head, place + SCALE_PREFETCH_SLOTS));
            prefetch(value_scale(head, place + SCALE_PREFETCH_SLOTS));
            part_store(scores, score = as_floats((Ints)score) * part_load(key_scale(head, place)));
            widest = part_larger(widest, part_choose(is_seen, part_load(value_scale(head, place)), part_splat(0)));
        }
        top = part_larger(top, part_choose(is_seen, score, part_splat(-1e30f)));
    }
    return (Peaks){peak_of(top), peak_of(widest)};
}

/* Turns scores into weights, and returns what the weighted sum of the values must be divided by.

   With levels, a weight takes in its value's scale and becomes an int16. A long chat has many that would each round
   to zero, so the rounding is dithered by the slot. It is not for the latest slots, which a tree may have elsewhere. */
INLINE float softmax(float *scores, View view, const KvCache *head, float scale, const float *sink, int has_levels) {
    enum { GOLDEN = 20251 }; /* 2^15 over the golden ratio, which spreads the dither most evenly */
    Peaks peaks = find_peaks(scores, view, head, has_levels);
    float to_fixed = MOST_WEIGHT * 0x1p15f / peaks.widest;
    Ints high = {0}, low = {0}, lanes; /* the total has 15 bits in each, which leaves room for a quarter million slots */
    for (int lane = 0; lane < PART_LANES; lane++) lanes[lane] = lane;
    Ints dither = (lanes + (int32_t)(view.first & 0x7fff)) * GOLDEN & 0x7fff;
    int64_t place = view.first % head->capacity;
    for (int64_t i = 0; i < view.end - view.first; i += PART_LANES, place = next_place(head, place)) {
        prefetch_far(view.upcoming + 2 * i);
        Ints is_seen = ints_from_bytes(view.mask + view.first + i) != 0;
        Part exponent = part_larger(part_splat(-80), (part_load(scores + i) - peaks.top) * (scale * LOG2_E));
        Part weight = part_choose(is_seen, power_of_two(exponent, has_levels ? 4 : 6), part_splat(0));
        Ints fixed = __builtin_convertvector(part_multiply_add(weight, part_splat(0x1p30f), part_splat(0.5f)), Ints);
        high += fixed >> 15;
        low += fixed & 0x7fff;
        if (!has_levels) {
            part_store(scores + i, weight);
            continue;
        }
        Part scaled = part_choose(is_seen, weight * part_load(value_scale(head, place)) * to_fixed, part_splat(0));
        Ints is_old = lanes < (int32_t)(view.position - MAX_TREE_ROWS - view.first - i);
        store_shorts((int16_t *)scores + i, (__builtin_convertvector(scaled, Ints) + (dither & is_old)) >> 15);
        dither = (dither + PART_LANES * GOLDEN) & 0x7fff;
    }
    int64_t sum = 0;
    for (int lane = 0; lane < PART_LANES; lane++) sum += (int64_t)high[lane] * 0x8000 + low[lane];
    float total = sum * 0x1p-30f + (sink ? exponential(part_splat(*sink - peaks.top * scale))[0] : 0);
    return has_levels ? total * MOST_WEIGHT / peaks.widest : total;
}

/* Rounds a query to int16, or to less where a product with a key could overflow. Returns its scale. */
static float round_query(int16_t *out, const float *query, int64_t dim) {
    int levels = INT32_MAX / 127 / dim < INT16_MAX ? (int)(INT32_MAX / 127 / dim) : INT16_MAX;
    float scale = scale_for(query, dim, levels), inverse = 1 / scale;
    for (int64_t d = 0; d < dim; d += 8) *(f16x8 *)(out + d) = __builtin_convertvector(rounded(load(query + d) * inverse), f16x8);
    return scale;
}

/* Counts the slots from `first` on that lie one after another in the ring. */
static int64_t unwrapped(const KvCache *head, int64_t first, int64_t end) {
    int64_t room = head->capacity - first % head->capacity;
    return end - first < room ? end - first : room;
}

static void score_keys(int count, float *const *scores, float *const *queries, const KvCache *head, int64_t first, int64_t end) {
    float *piece[TILE];
    int64_t cells = head->head_dim / per_cell(head);
    for (int64_t slot = first, length; (length = unwrapped(head, slot, end)); slot += length) {
        for (int q = 0; q < count; q++) piece[q] = scores[q] + slot - first;
        Runs runs = {key_cells(head, slot % head->capacity), ceil_div(length, LINE), cells, cells * LINE, 0};
        sum_runs_for(count, piece, queries, runs, !!head->scales);
    }
}

/* Sums of levels leave their 32 bits for doubles, which hold them exactly, before they can overflow. */
static void sum_values(int count, float *const *out, float *const *weights, const KvCache *head, int64_t first, int64_t end) {
    int64_t dim = head->head_dim, has_levels = !!head->scales;
    float *piece[TILE];
    double totals[count][dim];
    for (int64_t slot = first, length; (length = unwrapped(head, slot, end)); slot += length) {
        if (has_levels && length > SLOTS_IN_32_BITS) length = SLOTS_IN_32_BITS;
        for (int q = 0; q < count; q++) piece[q] = weights[q] + (slot - first) / per_cell(head);
        Runs runs = {value_cells(head, slot % head->capacity), dim / LINE, ceil_div(length, per_cell(head)), value_stride(head),
                     !has_levels && slot > first};
        sum_runs_for(count, out, piece, runs, has_levels);
        for (int q = 0; q < count * has_levels; q++)
            for (int64_t d = 0; d < dim; d++) {
                totals[q][d] = (slot > first ? totals[q][d] : 0) + ((int32_t *)out[q])[d];
                out[q][d] = (float)totals[q][d];
            }
    }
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

static int64_t queries_per_kv_head(const Attention *op, Pass pass) { return pass.rows * (op->heads / op->cache.kv_heads); }

/* A model with few key heads gets more tiles, so that every thread has one. */
static int64_t tile_size(const Attention *op, Pass pass) {
    int64_t all = queries_per_kv_head(op, pass), tiles = ceil_div(all, TILE), least = ceil_div(op->threads, op->cache.kv_heads);
    return ceil_div(all, tiles > least ? tiles : least);
}

/* One unit is a tile of queries, from any rows, that share a key head. */
static void run_attend(const void *arguments, Pass pass, int64_t unit, int thread) {
    const Attention *op = arguments;
    int64_t dim = op->cache.head_dim, sharing = op->heads / op->cache.kv_heads, all = queries_per_kv_head(op, pass);
    int64_t size = tile_size(op, pass), tiles = ceil_div(all, size), kv_head = unit / tiles, first = unit % tiles * size;
    int count = (int)(all - first < size ? all - first : size);
    KvCache head = head_cache(&op->cache, kv_head);
    float *queries[TILE], *factors[TILE], *scores[TILE], *out[TILE], scales[TILE], divisors[TILE];
    int16_t levels[count][dim];
    /* Lines that a sliding window has left behind are not read. They would add only zeros. */
    int64_t skipped = pass.length;
    for (int q = 0; q < count; q++) {
        int64_t row = (first + q) / sharing, own = kv_head * sharing + (first + q) % sharing;
        skipped = first_line_seen(op->mask + row * op->mask_width, skipped);
        queries[q] = head_of(op, row, own);
        factors[q] = head.scales ? (float *)levels[q] : queries[q];
        scales[q] = (float)op->scale * (head.scales ? round_query(levels[q], queries[q], dim) : 1);
        scores[q] = op->scores + (thread * TILE + q) * op->mask_width;
        out[q] = op->out + (row * op->heads + own) * dim;
    }

    score_keys(count, scores, factors, &head, skipped, pass.length);
    for (int q = 0; q < count; q++) {
        int64_t row = (first + q) / sharing;
        const uint16_t *upcoming = value_cells(&head, skipped % head.capacity) + q % 2 * value_stride(&head);
        upcoming += q / 2 * 2 * (pass.length - skipped);
        View view = {op->mask + row * op->mask_width, skipped, pass.length, op->positions[row], upcoming};
        const float *sink = op->sinks ? op->sinks + kv_head * sharing + (first + q) % sharing : 0;
        divisors[q] = head.scales ? softmax(scores[q], view, &head, scales[q], sink, 1)
                                  : softmax(scores[q], view, &head, scales[q], sink, 0);
    }
    sum_values(count, out, scores, &head, skipped, pass.length);
    for (int q = 0; q < count; q++)
        for (int64_t d = 0; d < dim; d += PART_LANES) {
            Part result = part_load(out[q] + d) / divisors[q];
            part_store(out[q] + d, op->has_gates ? result * sigmoid(part_load(queries[q] + first_gate(op) * dim + d)) : result);
        }
}

static Split split_attend(const void *arguments, Pass pass) {
    const Attention *op = arguments;
    int64_t tiles = ceil_div(queries_per_kv_head(op, pass), tile_size(op, pass));
    /* A head's tiles go to one thread, which then finds the head in its own cache. */
    return (Split){op->cache.kv_heads * tiles, 1, tiles};
}

EXPORT const Kernel attend = {split_attend, run_attend};
