/* The dot product for CPUs with an instruction that adds four products of bytes to a 32-bit sum: AVX-512 VNNI,
   AVX-VNNI and NEON. Only dot.h includes this. */
#pragma once

enum { TILE_ROWS = 4 };

/* A sum starts at the bits of the float 1.5 * 2^23, whose last place is worth 1. It is then a float all along,
   and one multiply-add takes that start away and applies the scale, with no conversion. */
#define START 12582912.0f
enum { START_BITS = 0x4b400000 };

typedef struct {
    int32_t quads[QUADS];
    int32_t start, half_starts[2]; /* START_BITS, less what a zero level of 128 adds to the group or to a half */
    float scale, bias;             /* the bias is -START * scale */
    float sum, half_sums[2];
} __attribute__((aligned(LINE_BYTES))) Activations;

/* Clears the last two bits, so that the product with START is exact. */
INLINE float shortened(float scale) { return ((f32x8)((u32x8)splat(scale) & ~3u))[0]; }

INLINE float round_row(Activations *out, int64_t stride, Row row) {
    for (int64_t first = 0; first < row.width; first += GROUP, out += stride) {
        f32x8 values[4], peak = splat(LEAST_SCALE);
        UNROLLED for (int i = 0; i < 4; i++) {
            values[i] = gained(row, first + 8 * i);
            peak = larger(peak, magnitude(values[i]));
        }
        float scale = shortened(largest_of(peak) / 127.0f), inverse = 1 / scale;
        UNROLLED for (int i = 0; i < 4; i++) values[i] = round_into(out->quads + 2 * i, values[i] * inverse);
        int32_t low = (int32_t)sum_of(values[0] + values[1]), high = (int32_t)sum_of(values[2] + values[3]);
        out->start = START_BITS - 128 * (low + high);
        out->half_starts[0] = START_BITS - 128 * low;
        out->half_starts[1] = START_BITS - 128 * high;
        out->scale = scale;
        out->bias = -START * scale;
        out->sum = (low + high) * scale;
        out->half_sums[0] = low * scale;
        out->half_sums[1] = high * scale;
    }
    return 1;
}

typedef Ints Sum;

#ifdef USE_NEON

/* NEON multiplies signed bytes, so the zero level comes off the weights. */
INLINE Sum start_sum(const Activations *in, int first_quad, Format format) { return ints_splat(START_BITS); }

INLINE Sum add_quad(Sum sum, Shorts levels, const Activations *in, int quad, Format format) {
    return vdotq_s32(sum, (int8x16_t)(format.has_minimum ? levels : levels ^ 0x8080), (int8x16_t)ints_splat(in->quads[quad]));
}

#else

INLINE Sum start_sum(const Activations *in, int first_quad, Format format) {
    if (format.has_minimum) return ints_splat(START_BITS);
    return ints_splat(format.is_split ? in->half_starts[first_quad / HALF_QUADS] : in->start);
}

INLINE Sum add_quad(Sum sum, Shorts levels, const Activations *in, int quad, Format format) {
#if defined(__AVX512VNNI__)
    /* With the intrinsic, GCC 12 spills the sums and the weights although half the registers are free. */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(levels), "v"(ints_splat(in->quads[quad])));
    return sum;
#elif defined(USE_AVX512)
    return (Sum)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)levels, (__m512i)ints_splat(in->quads[quad]));
#else
    return (Sum)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)levels, (__m256i)ints_splat(in->quads[quad]));
#endif
}

#endif

INLINE Part sum_as_float(Sum sum, const Activations *in) {
    return part_multiply_add((Part)sum, part_splat(in->scale), part_splat(in->bias));
}
