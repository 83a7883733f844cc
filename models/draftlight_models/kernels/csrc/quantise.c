/* Floats to the int8 formats and back. */
#include "int8.h"
#include "kernel.h"

static Split split_by_row(const void *arguments, Pass pass) { return (Split){pass.rows, 1, 4}; }

typedef struct {
    WeightGroup *packed;
    const float *matrix;
    int64_t inputs;
} Pack;

/* One unit packs a panel; `pass.rows` counts panels. */
static void run_pack(const void *arguments, Pass pass, int64_t panel, int thread) {
    const Pack *op = arguments;
    for (int64_t g = 0; g < op->inputs / GROUP; g++) {
        WeightGroup *group = op->packed + panel * (op->inputs / GROUP) + g;
        for (int half = 0; half < 2; half++) {
            const float *first = op->matrix + (panel * PANEL + half * 8) * op->inputs + g * GROUP;
            float peaks[8], scales[8];
            for (int c = 0; c < 8; c++) {
                f32x8 peak = splat(0);
                for (int i = 0; i < GROUP; i += 8) peak = larger(peak, magnitude(load(first + c * op->inputs + i)));
                peaks[c] = largest_of(peak);
            }
            group->scales[half] = to_half(load(peaks) / 127.0f);
            store(scales, from_half(group->scales[half]));
            for (int c = 0; c < 8; c++) {
                float inverse = scales[c] > 0 ? 1 / scales[c] : 0;
                int8_t bytes[GROUP];
                for (int i = 0; i < GROUP; i += 8) {
                    f32x8 level = nearest(clamp(load(first + c * op->inputs + i) * inverse, 127.0f));
                    store_bytes(bytes + i, __builtin_convertvector(level, i32x8));
                }
                for (int quad = 0; quad < 8; quad++)
                    *(uint32_t *)group->weights[quad][half][c] = ((uint32_t *)bytes)[quad] ^ 0x80808080;
            }
        }
    }
}

EXPORT const Kernel pack = {split_by_row, run_pack};

typedef struct {
    float *out;
    const WeightGroup *table;
    const int64_t *tokens;
    int64_t width;
} Embed;

static void run_embed(const void *arguments, Pass pass, int64_t row, int thread) {
    const Embed *op = arguments;
    int64_t token = op->tokens[row], groups = op->width / GROUP, half = token / 8 % 2, c = token % 8;
    for (int64_t g = 0; g < groups; g++) {
        const WeightGroup *group = op->table + token / PANEL * groups + g;
        float scale = from_half(group->scales[half])[c];
        for (int i = 0; i < GROUP; i++)
            op->out[row * op->width + g * GROUP + i] = scale * (group->weights[i / 4][half][c][i % 4] - 128);
    }
}

EXPORT const Kernel embed = {split_by_row, run_embed};

/* Lane 0 gets the sum over the inputs that share the low 16-bit lane in matmul.c, lane 2 the high one. */
INLINE f32x8 lane_sums(f32x8 low, f32x8 high) {
    f32x8 v = low + high;
    v += swap_1(v);
    return v + swap_4(v);
}

/* The scale is chosen so that matmul.c can sum in 16 bits. After rounding, a pair of neighbours sums to at
   most 128 (times 255 does not saturate), and a lane's 8 magnitudes to at most 258 (times 127 fits). */
INLINE void quantise_block(ActivationBlock *block, f32x8 low, f32x8 high) {
    f32x8 singles = larger(magnitude(low), magnitude(high));
    f32x8 pairs = larger(magnitude(low + swap_1(low)), magnitude(high + swap_1(high)));
    f32x8 lanes = lane_sums(magnitude(low), magnitude(high)) * 0.5f;
    float bound = largest_of(larger(larger(singles, pairs), lanes));
    float inverse = bound > 1e-30f ? 127.0f / bound : 0;
    low = nearest(low * inverse);
    high = nearest(high * inverse);
    store_bytes(block->values, __builtin_convertvector(low, i32x8));
    store_bytes(block->values + 8, __builtin_convertvector(high, i32x8));
    u32x8 offsets = (u32x8)__builtin_convertvector(lane_sums(low, high) * -128.0f, i32x8);
    block->offsets = (offsets[0] & 0xffff) | offsets[2] << 16;
    block->scale = bound / 127.0f;
}

typedef struct {
    ActivationBlock *out;
    const float *in;
    const float *gain; /* of an RMS norm to apply first, or null */
    int64_t width;
    double epsilon;
} Quantise;

static void run_quantise(const void *arguments, Pass pass, int64_t row, int thread) {
    const Quantise *op = arguments;
    const float *in = op->in + row * op->width;
    float inverse_rms = 1;
    if (op->gain) {
        f32x8 squares = splat(0);
        for (int64_t i = 0; i < op->width; i += 8) squares = multiply_add(load(in + i), load(in + i), squares);
        inverse_rms = 1 / __builtin_sqrtf(sum_of(squares) / op->width + (float)op->epsilon);
    }
    for (int64_t i = 0; i < op->width; i += BLOCK) {
        f32x8 low = load(in + i), high = load(in + i + 8);
        if (op->gain) {
            low = low * inverse_rms * load(op->gain + i);
            high = high * inverse_rms * load(op->gain + i + 8);
        }
        quantise_block(op->out + i / BLOCK * pass.rows + row, low, high);
    }
}

/* Rows are interleaved in the output, so threads that took neighbouring rows would fight over cache lines. */
static Split split_quantise(const void *arguments, Pass pass) { return (Split){pass.rows, 8, 32}; }

EXPORT const Kernel quantise = {split_quantise, run_quantise};
