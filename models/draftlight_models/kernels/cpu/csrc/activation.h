/* Activation functions and norms. */
#pragma once
#include "line.h"

INLINE Part part_clamp(Part v, float limit) { return -part_larger(part_splat(-limit), -part_larger(part_splat(-limit), v)); }

#define LOG2_E 1.44269504f

/* 2^x as 2^n * 2^r with |r| <= 1/2. The series is right to 4e-5 at degree 4, and to a float's last bits at 6. */
INLINE Part power_of_two(Part x, int degree) {
    static const float TERMS[] = {1, 0.693147181f, 0.240226507f, 5.55041087e-2f, 9.61812911e-3f, 1.33335581e-3f, 1.54035304e-4f};
    Part shifted = x + ROUNDER, r = x - (shifted - ROUNDER), series = part_splat(TERMS[degree]);
    UNROLLED for (int power = degree - 1; power >= 0; power--) series = part_multiply_add(series, r, part_splat(TERMS[power]));
    return (Part)((UnsignedInts)series + ((UnsignedInts)shifted << 23));
}

/* The clamp keeps products of the result clear of slow subnormals. */
INLINE Part exponential(Part x) { return power_of_two(part_clamp(x, 60.0f) * LOG2_E, 6); }
INLINE Part sigmoid(Part x) { return 1.0f / (1.0f + exponential(-x)); }
INLINE Part silu(Part x) { return x / (1.0f + exponential(-x)); }

/* The tanh form, in which (1 + tanh(y)) / 2 is the sigmoid of 2y. */
INLINE Part gelu(Part x) { return x / (1.0f + exponential(x * (-1.59576912f - 0.0713548163f * x * x))); }

/* This is gpt-oss's; config/layers.py names its numbers. */
INLINE Part clamped_gate(Part gate, Part up) {
    gate = -part_larger(part_splat(-7), -gate);
    return (part_clamp(up, 7) + 1.0f) * gate * sigmoid(1.702f * gate);
}

INLINE Part soft_cap(Part x, float cap) { return cap - 2 * cap * sigmoid(x * (-2 / cap)); }

/* max(x, 0) + log(1 + y) with y = e^-|x|. The logarithm is 2 atanh(y / (2 + y)), whose series is short. */
INLINE Part softplus(Part x) {
    Part y = exponential(part_larger(-part_larger(x, -x), part_splat(-40))), ratio = y / (2.0f + y), series = {0};
    UNROLLED for (int power = 15; power > 0; power -= 2) series = series * ratio * ratio + 2.0f / power;
    return part_larger(x, part_splat(0)) + series * ratio;
}

INLINE float sum_of_squares(const float *x, int64_t count) {
    f32x8 squares = splat(0);
    for (int64_t i = 0; i < count; i += 8) squares += load(x + i) * load(x + i);
    return sum_of(squares);
}

INLINE float inverse_rms(const float *x, int64_t count, double epsilon) {
    return 1 / __builtin_sqrtf(sum_of_squares(x, count) / count + (float)epsilon);
}
