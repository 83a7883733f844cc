/* Gated DeltaNet, one token at a time. kernels/delta_rule.py gives the rule.

   Settling a token, replaying it and scoring it all go through `advance`, so a state has the same bits whichever
   passes its tokens came in. */
#include "activation.h"
#include "kernel.h"
#include "line.h"

enum { LARGEST_DIM = 256, MOST_TAPS = 8, DELTA_ROWS = 64, PARTS_IN_STEP = 4 };

typedef struct {
    float *out;             /* [row][value head][value channel] */
    const float *projected; /* [row][queries, keys, values, strengths, steps, gates]; each starts on a line */
    const float *convolution, *decay, *gain;
    const float *log; /* [slot % capacity][the projected channels before the gates] */
    float *state;
    const int64_t *slots, *bounds;
    const int8_t *mask; /* [row][mask_width] */
    float *branches;    /* [thread][DELTA_ROWS + 1] states of one head */
    int64_t key_heads, value_heads, key_dim, value_dim, taps, tiled_heads, logged, capacity, mask_width;
    double epsilon;
} Delta;

/* What one token brings to one head. */
typedef struct {
    float query[LARGEST_DIM], key[LARGEST_DIM], value[LARGEST_DIM], strength, decay;
} Update;

static int64_t convolved_channels(const Delta *op) {
    return 2 * op->key_heads * op->key_dim + op->value_heads * op->value_dim;
}

/* Null stands for the zeros before the first token. */
static const float *inputs_of(const Delta *op, int64_t slot) {
    if (slot >= op->slots[0]) return op->projected + (slot - op->slots[0]) * (op->logged + op->value_heads * op->value_dim);
    return slot < 0 ? 0 : op->log + slot % op->capacity * op->logged;
}

/* A row's parent is the last slot before its own that it may look at. */
static int64_t parent_of(const Delta *op, int64_t slot) {
    int64_t start = op->slots[0], parent = slot - 1;
    while (parent >= start && !op->mask[(slot - start) * op->mask_width + parent]) parent--;
    return parent;
}

static void convolve(const Delta *op, float *out, const float *const *taps, int64_t first, int64_t count) {
    const float *weights = op->convolution + first;
    int64_t apart = convolved_channels(op);
    for (int64_t i = 0; i < count; i += PART_LANES) {
        Part sum = {0};
        for (int64_t tap = 0; tap < op->taps; tap++)
            if (taps[tap]) sum = part_multiply_add(part_load(taps[tap] + first + i), part_load(weights + tap * apart + i), sum);
        part_store(out + i, silu(sum));
    }
}

static void scale_to_length(float *x, int64_t count, float length) {
    float factor = length / __builtin_sqrtf(sum_of_squares(x, count) + 1e-6f);
    for (int64_t i = 0; i < count; i += 8) store(x + i, load(x + i) * factor);
}

static void read_update(const Delta *op, Update *update, int64_t head, int64_t slot, int with_query) {
    const float *taps[MOST_TAPS], *own = inputs_of(op, slot);
    for (int64_t tap = op->taps - 1; tap >= 0; tap--, slot = parent_of(op, slot)) taps[tap] = inputs_of(op, slot);
    int64_t dim = op->key_dim, keys = op->key_heads * dim;
    int64_t key_head = op->tiled_heads ? head % op->key_heads : head / (op->value_heads / op->key_heads);
    if (with_query) {
        convolve(op, update->query, taps, key_head * dim, dim);
        scale_to_length(update->query, dim, 1 / __builtin_sqrtf(dim));
    }
    convolve(op, update->key, taps, keys + key_head * dim, dim);
    scale_to_length(update->key, dim, 1);
    convolve(op, update->value, taps, 2 * keys + head * op->value_dim, op->value_dim);

    const float *strengths = own + convolved_channels(op), *steps = strengths + ceil_div(op->value_heads, LINE) * LINE;
    update->strength = sigmoid(part_splat(strengths[head]))[0];
    update->decay = exponential(-op->decay[head] * softplus(part_splat(steps[head] + op->decay[op->value_heads + head])))[0];
}

/* Columns do not meet, so several registers of them go in step to hide the latency of their sums. */
INLINE void advance_columns(const Delta *op, float *to, const float *from, const Update *update, float *result,
                            int64_t first, int parts) {
    int64_t rows = op->key_dim, width = op->value_dim;
    Part sums[PARTS_IN_STEP], corrections[PARTS_IN_STEP];
    UNROLLED for (int p = 0; p < parts; p++) sums[p] = (Part){0};
    for (int64_t i = 0; i < rows; i++)
        UNROLLED for (int p = 0; p < parts; p++)
            sums[p] = part_multiply_add(part_splat(update->key[i]), ((const Part *)(from + i * width + first))[p], sums[p]);
    UNROLLED for (int p = 0; p < parts; p++) {
        corrections[p] = (((const Part *)(update->value + first))[p] - sums[p] * update->decay) * update->strength;
        sums[p] = (Part){0};
    }
    Part decay = part_splat(update->decay);
    for (int64_t i = 0; i < rows; i++) {
        Part key = part_splat(update->key[i]), query = part_splat(result ? update->query[i] : 0);
        UNROLLED for (int p = 0; p < parts; p++) {
            Part cells = part_multiply_add(key, corrections[p], ((const Part *)(from + i * width + first))[p] * decay);
            ((Part *)(to + i * width + first))[p] = cells;
            sums[p] = part_multiply_add(query, cells, sums[p]);
        }
    }
    if (result) UNROLLED for (int p = 0; p < parts; p++) ((Part *)(result + first))[p] = sums[p];
}

/* Takes a head's state one token on. `to` may be `from`, and `result` may be null. */
static void advance(const Delta *op, float *to, const float *from, int64_t head, int64_t slot, float *result) {
    Update update;
    read_update(op, &update, head, slot, result != 0);
    int64_t first = 0;
    for (; first + PARTS_IN_STEP * PART_LANES <= op->value_dim; first += PARTS_IN_STEP * PART_LANES)
        advance_columns(op, to, from, &update, result, first, PARTS_IN_STEP);
    for (; first < op->value_dim; first += PART_LANES) advance_columns(op, to, from, &update, result, first, 1);
}

/* One unit is a value head, for every row. */
static void run_delta_rule(const void *arguments, Pass pass, int64_t head, int thread) {
    const Delta *op = arguments;
    int64_t start = op->slots[0], dim = op->value_dim, size = op->key_dim * dim;
    float *settled = op->state + head * size, *unused = op->branches + thread * (DELTA_ROWS + 1) * size;
    /* The first sum reads the state by columns, which is no order for a prefetcher to follow. */
    for (int64_t i = 0; i < size; i += LINE) __builtin_prefetch(settled + i, 1, 2);
    for (int64_t slot = op->bounds[0]; slot < op->bounds[1]; slot++) advance(op, settled, settled, head, slot, 0);

    /* The state before the pass comes first, and then each row's. A last child takes over its parent's. */
    float *states[1 + DELTA_ROWS];
    int64_t last_child[1 + DELTA_ROWS];
    states[0] = settled;
    for (int64_t slot = op->bounds[1]; slot < start; slot++) {
        advance(op, unused, states[0], head, slot, 0);
        states[0] = unused;
    }
    for (int64_t row = 0; row < pass.rows; row++) last_child[1 + parent_of(op, start + row) - start] = row;
    for (int64_t row = 0; row < pass.rows; row++) {
        int64_t parent = 1 + parent_of(op, start + row) - start;
        states[1 + row] = last_child[parent] == row && states[parent] != settled ? states[parent] : (unused += size);
        float *out = op->out + (row * op->value_heads + head) * dim;
        advance(op, states[1 + row], states[parent], head, start + row, out);

        const float *gate = inputs_of(op, start + row) + op->logged + head * dim;
        float inverse = inverse_rms(out, dim, op->epsilon);
        for (int64_t i = 0; i < dim; i += PART_LANES)
            part_store(out + i, part_load(out + i) * inverse * part_load(op->gain + i) * silu(part_load(gate + i)));
    }
}

static Split split_delta_rule(const void *arguments, Pass pass) {
    return (Split){((const Delta *)arguments)->value_heads, 1, 4};
}

EXPORT const Kernel delta_rule = {split_delta_rule, run_delta_rule};
