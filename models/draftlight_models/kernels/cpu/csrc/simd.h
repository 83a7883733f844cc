/* Vectors of 8 floats, in the extension that GCC and Clang share, with AVX2, NEON and portable forms of the
   few operations that it lacks. */
#pragma once
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

/* Alignment 1: every load and store may be unaligned. */
typedef float f32x8 __attribute__((vector_size(32), aligned(1)));
typedef int32_t i32x8 __attribute__((vector_size(32), aligned(1)));
typedef uint32_t u32x8 __attribute__((vector_size(32), aligned(1)));
typedef uint16_t f16x8 __attribute__((vector_size(16), aligned(1)));
typedef int8_t i8x8 __attribute__((vector_size(8), aligned(1)));

#ifdef __clang__
#define SHUFFLE(v, ...) __builtin_shufflevector(v, v, __VA_ARGS__)
#else
#define SHUFFLE(v, ...) __builtin_shuffle(v, (i32x8){__VA_ARGS__})
#endif

/* Weights are fetched a short way ahead into the first-level cache. Cores with AVX-512 VNNI also gain from fetching
   far ahead into the second, which can wait for many more lines at once. A Skylake loses a tenth or more by that. */
#if defined(FOR_ZEN3) /* AMD's cores read fewer streams, each further ahead */
enum { PREFETCH_BYTES = 864, FAR_PREFETCH_BYTES = 0, FAR_FOR_ONE_ROW = 0 };
#elif defined(FOR_ZEN4)
enum { PREFETCH_BYTES = 2304, FAR_PREFETCH_BYTES = 4608, FAR_FOR_ONE_ROW = 0 };
#else
enum { PREFETCH_BYTES = 576, FAR_PREFETCH_BYTES = 1728, FAR_FOR_ONE_ROW = 1 };
#endif
#if defined(USE_AVX512) && defined(USE_VNNI)
enum { FETCHES_FAR = 1 };
#else
enum { FETCHES_FAR = 0 };
#endif
INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 3); }
INLINE void prefetch_far(const void *address) {
    if (FETCHES_FAR) __builtin_prefetch(address, 0, 2);
}

INLINE f32x8 splat(float x) { return (f32x8){x, x, x, x, x, x, x, x}; }
INLINE f32x8 load(const float *from) { return *(const f32x8 *)from; }
INLINE void store(float *to, f32x8 v) { *(f32x8 *)to = v; }
INLINE f32x8 magnitude(f32x8 v) { return (f32x8)((u32x8)v & 0x7fffffff); }
/* Comparisons go through the sign bit, because GCC compares wider-than-native vectors one lane at a time. */
INLINE i32x8 is_negative(f32x8 v) { return (i32x8)v >> 31; }
INLINE f32x8 choose(i32x8 where, f32x8 yes, f32x8 no) {
    return (f32x8)((where & (i32x8)yes) | (~where & (i32x8)no));
}

#ifdef __AVX2__
#include <immintrin.h>

INLINE f32x8 multiply_add(f32x8 a, f32x8 b, f32x8 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE f32x8 larger(f32x8 a, f32x8 b) { return _mm256_max_ps(a, b); }
INLINE f32x8 from_half(f16x8 h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE f16x8 to_half_in_range(f32x8 v) { return (f16x8)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
INLINE i32x8 widen_bytes(const int8_t *from) {
    return (i32x8)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
}
INLINE void store_bytes(int8_t *to, i32x8 v) {
    __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    _mm_storel_epi64((__m128i *)to, _mm_packs_epi16(words, words));
}

#elif defined(USE_NEON)
#include <arm_neon.h>

typedef union {
    f32x8 whole;
    float32x4_t half[2];
} Halves;
#define HALF(v, i) (((Halves){v}).half[i])
#define JOINED(low, high) (((Halves){.half = {low, high}}).whole)

INLINE f32x8 multiply_add(f32x8 a, f32x8 b, f32x8 c) {
    return JOINED(vfmaq_f32(HALF(c, 0), HALF(a, 0), HALF(b, 0)), vfmaq_f32(HALF(c, 1), HALF(a, 1), HALF(b, 1)));
}
INLINE f32x8 larger(f32x8 a, f32x8 b) { return JOINED(vmaxq_f32(HALF(a, 0), HALF(b, 0)), vmaxq_f32(HALF(a, 1), HALF(b, 1))); }
INLINE f32x8 from_half(f16x8 h) { return JOINED(vcvt_f32_f16(vget_low_f16((float16x8_t)h)), vcvt_high_f32_f16((float16x8_t)h)); }
INLINE f16x8 to_half_in_range(f32x8 v) { return (f16x8)vcvt_high_f16_f32(vcvt_f16_f32(HALF(v, 0)), HALF(v, 1)); }

#else

INLINE f32x8 multiply_add(f32x8 a, f32x8 b, f32x8 c) { return a * b + c; }
INLINE f32x8 larger(f32x8 a, f32x8 b) { return choose(is_negative(a - b), b, a); }
INLINE f32x8 from_half(f16x8 h) {
    u32x8 bits = __builtin_convertvector(h, u32x8), body = (bits & 0x7fff) << 13;
    f32x8 normal = (f32x8)(body + (112u << 23));
    f32x8 subnormal = (f32x8)(body + (113u << 23)) - 0x1p-14f;
    f32x8 size = choose(((i32x8)body - (1 << 23)) >> 31, subnormal, normal);
    return (f32x8)((u32x8)size | (bits & 0x8000) << 16);
}
INLINE f16x8 to_half_in_range(f32x8 v) {
    u32x8 bits = (u32x8)magnitude(v);
    u32x8 normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    u32x8 subnormal = (u32x8)(magnitude(v) + 0.5f) - (126u << 23);
    u32x8 size = (u32x8)choose(is_negative(magnitude(v) - 0x1p-14f), (f32x8)subnormal, (f32x8)normal);
    return __builtin_convertvector(size | ((u32x8)v >> 16 & 0x8000), f16x8);
}

#endif

#ifndef __AVX2__
INLINE i32x8 widen_bytes(const int8_t *from) { return __builtin_convertvector(*(const i8x8 *)from, i32x8); }
INLINE void store_bytes(int8_t *to, i32x8 v) { *(i8x8 *)to = __builtin_convertvector(v, i8x8); }
#endif

INLINE f32x8 swap_1(f32x8 v) { return SHUFFLE(v, 1, 0, 3, 2, 5, 4, 7, 6); }
INLINE f32x8 swap_2(f32x8 v) { return SHUFFLE(v, 2, 3, 0, 1, 6, 7, 4, 5); }
INLINE f32x8 swap_4(f32x8 v) { return SHUFFLE(v, 4, 5, 6, 7, 0, 1, 2, 3); }

INLINE float sum_of(f32x8 v) {
    v += swap_4(v);
    v += swap_2(v);
    return (v + swap_1(v))[0];
}

INLINE float largest_of(f32x8 v) {
    v = larger(v, swap_4(v));
    v = larger(v, swap_2(v));
    return larger(v, swap_1(v))[0];
}

INLINE f32x8 clamp(f32x8 v, float limit) { return -larger(splat(-limit), -larger(splat(-limit), v)); }
INLINE f16x8 to_half(f32x8 v) { return to_half_in_range(clamp(v, 65504.0f)); }

#define ROUNDER 12582912.0f /* adding 1.5 * 2^23 leaves no bits for the fraction */
#define LEAST_SCALE 1e-25f  /* keeps a row of zeros clear of division by zero and of slow subnormals */

/* To the nearest integer, ties to even. */
INLINE f32x8 nearest(f32x8 v) { return (v + ROUNDER) - ROUNDER; }
INLINE i32x8 rounded(f32x8 v) { return __builtin_convertvector(nearest(v), i32x8); }
