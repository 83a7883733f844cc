/* Activation functions and norms, on 8 floats at a time. */
#pragma once
#include "simd.h"

INLINE f32x8 sigmoid(f32x8 x) { return 1.0f / (1.0f + exponential(-x)); }
INLINE f32x8 silu(f32x8 x) { return x / (1.0f + exponential(-x)); }

/* The tanh form, in which (1 + tanh(y)) / 2 is the sigmoid of 2y. */
INLINE f32x8 gelu(f32x8 x) { return x / (1.0f + exponential(x * (-1.59576912f - 0.0713548163f * x * x))); }

/* This is gpt-oss's; config/layers.py names its numbers. */
INLINE f32x8 clamped_gate(f32x8 gate, f32x8 up) {
    gate = -larger(splat(-7), -gate);
    return (clamp(up, 7) + 1.0f) * gate * sigmoid(1.702f * gate);
}

INLINE f32x8 soft_cap(f32x8 x, float cap) { return cap - 2 * cap * sigmoid(x * (-2 / cap)); }

/* max(x, 0) + log(1 + y) with y = e^-|x|. The logarithm is 2 atanh(y / (2 + y)), whose series is short. */
INLINE f32x8 softplus(f32x8 x) {
    f32x8 y = exponential(larger(-magnitude(x), splat(-40))), ratio = y / (2.0f + y), series = splat(0);
    UNROLLED for (int power = 15; power > 0; power -= 2) series = series * ratio * ratio + 2.0f / power;
    return larger(x, splat(0)) + series * ratio;
}

INLINE float sum_of_squares(const float *x, int64_t count) {
    f32x8 squares = splat(0);
    for (int64_t i = 0; i < count; i += 8) squares += load(x + i) * load(x + i);
    return sum_of(squares);
}

INLINE float inverse_rms(const float *x, int64_t count, double epsilon) {
    return 1 / __builtin_sqrtf(sum_of_squares(x, count) / count + (float)epsilon);
}
