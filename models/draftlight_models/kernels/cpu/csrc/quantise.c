/* Rows of floats to int8 activations, with an RMS norm on the way. */
#include "formats.h"
#include "kernel.h"

#define MOST_UNITS 32000.5f /* two 16-bit sums times this fit 32 bits; the half avoids a tie */

/* Lane 0 gets the sum over the inputs that share the low 16-bit lane in dot.h, lane 2 the high one. */
INLINE f32x8 lane_sums(f32x8 low, f32x8 high) {
    f32x8 v = low + high;
    v += swap_1(v);
    return v + swap_4(v);
}

/* The least scale at which dot.h can sum in 16 bits. After rounding, a pair of neighbours sums to at most 128
   (times 255 does not saturate), and a lane's 8 magnitudes to at most 258 (times 127 fits). */
INLINE float least_scale(f32x8 low, f32x8 high) {
    f32x8 singles = larger(magnitude(low), magnitude(high));
    f32x8 pairs = larger(magnitude(low + swap_1(low)), magnitude(high + swap_1(high)));
    f32x8 lanes = lane_sums(magnitude(low), magnitude(high)) * 0.5f;
    return largest_of(larger(larger(singles, pairs), lanes)) / 127.0f;
}

INLINE void round_block(ActivationBlock *block, f32x8 low, f32x8 high, float zero) {
    low = nearest(low);
    high = nearest(high);
    store_bytes(block->values, __builtin_convertvector(low, i32x8));
    store_bytes(block->values + 8, __builtin_convertvector(high, i32x8));
    u32x8 offsets = (u32x8)__builtin_convertvector(lane_sums(low, high) * -zero, i32x8);
    block->offsets = (offsets[0] & 0xffff) | offsets[2] << 16;
}

typedef struct {
    ActivationBlock *out;
    float *units;
    const float *in;
    const float *gain; /* of an RMS norm to apply first, or null */
    int64_t width, weight_bits;
    double epsilon;
} Quantise;

INLINE f32x8 gained(const Quantise *op, const float *in, int64_t i) {
    return op->gain ? load(in + i) * load(op->gain + i) : load(in + i);
}

static void run_quantise(const void *arguments, Pass pass, int64_t row, int thread) {
    const Quantise *op = arguments;
    const float *in = op->in + row * op->width;
    float least[op->width / BLOCK], largest = 1e-25f;
    f32x8 squares = splat(0);
    for (int64_t i = 0; i < op->width; i += BLOCK) {
        float scale = least[i / BLOCK] = least_scale(gained(op, in, i), gained(op, in, i + 8));
        largest = scale > largest ? scale : largest;
        squares += load(in + i) * load(in + i) + load(in + i + 8) * load(in + i + 8);
    }
    float unit = largest / MOST_UNITS;
    for (int64_t i = 0; i < op->width; i += BLOCK) {
        ActivationBlock *block = op->out + i / BLOCK * pass.rows + row;
        block->scale[0] = block->scale[1] = (int)(least[i / BLOCK] / unit) + 1;
        float inverse = 1 / (block->scale[0] * unit);
        round_block(block, gained(op, in, i) * inverse, gained(op, in, i + 8) * inverse, zero_level(op->weight_bits));
    }
    op->units[row] = op->gain ? unit / __builtin_sqrtf(sum_of(squares) / op->width + (float)op->epsilon) : unit;
}

/* Rows are interleaved in the output, so threads that took neighbouring rows would fight over cache lines. */
static Split split_quantise(const void *arguments, Pass pass) { return (Split){pass.rows, 8, 32}; }

EXPORT const Kernel quantise = {split_quantise, run_quantise};
