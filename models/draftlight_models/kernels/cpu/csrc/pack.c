/* Floats to packed weights, and an embedding's rows back to floats. Every variant packs the same bytes. */
#include "formats.h"
#include "kernel.h"

typedef struct {
    void *packed;
    const float *matrix;
    int64_t inputs, bits;
} Pack;

/* In this file a vector is one input of 8 channels. */

INLINE f32x8 inverse_or_zero(f32x8 v) { return choose(is_negative(0.0f - magnitude(v)), 1.0f / v, splat(0)); }

INLINE f32x8 level_of(f32x8 scaled, int64_t bits) {
    return nearest(bits == 8 ? clamp(scaled, 127.0f) : larger(splat(-8), -larger(splat(-7), -scaled)));
}

static f32x8 int8_scale(const f32x8 *weights) {
    f32x8 peak = splat(0);
    for (int i = 0; i < GROUP; i++) peak = larger(peak, magnitude(weights[i]));
    return peak / 127.0f;
}

/* Puts the largest weight, of either sign, at several places near level -8, and keeps the closest fit. */
static f32x8 int4_scale(const f32x8 *weights) {
    f32x8 peak = splat(0), best_scale = splat(0), best_fit = splat(0);
    for (int i = 0; i < GROUP; i++) peak = choose(is_negative(magnitude(peak) - magnitude(weights[i])), weights[i], peak);
    for (float reach = 7; reach < 9; reach += 0.375f) {
        f32x8 inverse = inverse_or_zero(peak) * -reach, products = splat(0), squares = splat(0);
        for (int i = 0; i < GROUP; i++) {
            f32x8 level = level_of(weights[i] * inverse, 4);
            products += level * weights[i];
            squares += level * level;
        }
        f32x8 scale = products * inverse_or_zero(squares); /* least squares, for these levels */
        i32x8 closer = is_negative(best_fit - scale * products);
        best_fit = choose(closer, scale * products, best_fit);
        best_scale = choose(closer, scale, best_scale);
    }
    return best_scale;
}

INLINE void pack_half(WeightGroup *group, int half, const float *first, int64_t inputs, int64_t bits) {
    f32x8 weights[GROUP];
    for (int c = 0; c < 8; c++)
        for (int i = 0; i < GROUP; i++) ((float *)weights)[i * 8 + c] = first[c * inputs + i];
    f16x8 scale = to_half(bits == 8 ? int8_scale(weights) : int4_scale(weights));
    ((f16x8 *)group->scales)[half] = scale;
    f32x8 inverse = inverse_or_zero(from_half(scale));
    u32x8 *quads = (u32x8 *)group->levels;
    for (int quad = 0; quad < GROUP / 4; quad++) {
        u32x8 word = {0};
        for (int i = 0; i < 4; i++) {
            i32x8 level = __builtin_convertvector(level_of(weights[4 * quad + i] * inverse, bits), i32x8);
            word |= (u32x8)(level + zero_level(bits)) << 8 * i;
        }
        if (bits == 8) quads[2 * quad + half] = word;
        else quads[quad] = half ? quads[quad] | word << 4 : word;
    }
}

/* One unit packs a panel; `pass.rows` counts panels. */
static void run_pack(const void *arguments, Pass pass, int64_t panel, int thread) {
    const Pack *op = arguments;
    int64_t groups = op->inputs / GROUP;
    for (int64_t g = 0; g < groups; g++)
        for (int half = 0; half < 2; half++) {
            WeightGroup *group = group_at(op->packed, panel * groups + g, op->bits);
            const float *first = op->matrix + (panel * PANEL + half * 8) * op->inputs + g * GROUP;
            if (op->bits == 8) pack_half(group, half, first, op->inputs, 8);
            else pack_half(group, half, first, op->inputs, 4);
        }
}

static Split split_by_row(const void *arguments, Pass pass) { return (Split){pass.rows, 1, 4}; }

EXPORT const Kernel pack = {split_by_row, run_pack};

typedef struct {
    float *out;
    const void *table; /* int8 */
    const int64_t *tokens;
    int64_t width;
} Embed;

static void run_embed(const void *arguments, Pass pass, int64_t row, int thread) {
    const Embed *op = arguments;
    int64_t token = op->tokens[row], groups = op->width / GROUP, channel = token % PANEL;
    for (int64_t g = 0; g < groups; g++) {
        const WeightGroup *group = group_at(op->table, token / PANEL * groups + g, 8);
        float scale = from_half(((const f16x8 *)group->scales)[channel / 8])[channel % 8];
        for (int i = 0; i < GROUP; i++)
            op->out[row * op->width + g * GROUP + i] = scale * (group->levels[(i / 4 * PANEL + channel) * 4 + i % 4] - 128);
    }
}

EXPORT const Kernel embed = {split_by_row, run_embed};
