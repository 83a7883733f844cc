/* For inner loops: a line of 16 floats or 64 bytes, in parts as wide as a register. GCC passes wider vectors
   through the stack. */
#pragma once
#include "simd.h"

#if defined(USE_AVX512)
#define PART_BYTES 64
#elif defined(__AVX2__)
#define PART_BYTES 32
#else
#define PART_BYTES 16
#endif

enum { LINE = 16, LINE_BYTES = 64, PARTS = LINE_BYTES / PART_BYTES, PART_LANES = LINE / PARTS };

typedef float Part __attribute__((vector_size(PART_BYTES), aligned(1)));
typedef int32_t Ints __attribute__((vector_size(PART_BYTES), aligned(1)));
typedef uint32_t UnsignedInts __attribute__((vector_size(PART_BYTES), aligned(1)));
typedef uint16_t Shorts __attribute__((vector_size(PART_BYTES), aligned(1)));
typedef int16_t SignedShorts __attribute__((vector_size(PART_BYTES), aligned(1)));
typedef uint8_t Bytes __attribute__((vector_size(PART_BYTES), aligned(1)));
typedef int8_t HalfBytes __attribute__((vector_size(PART_BYTES / 2), aligned(1)));
typedef int16_t HalfShorts __attribute__((vector_size(PART_BYTES / 2), aligned(1)));

INLINE Part part_splat(float x) { return x - (Part){0}; }
INLINE Ints ints_splat(int32_t x) { return x + (Ints){0}; }
INLINE Part part_load(const float *from) { return *(const Part *)from; }
INLINE void part_store(float *to, Part v) { *(Part *)to = v; }
INLINE Part part_choose(Ints where, Part yes, Part no) { return (Part)((where & (Ints)yes) | (~where & (Ints)no)); }
INLINE Part as_floats(Ints numbers) { return __builtin_convertvector(numbers, Part); }
INLINE void store_shorts(int16_t *to, Ints v) { *(HalfShorts *)to = __builtin_convertvector(v, HalfShorts); }

#if defined(USE_AVX512)

INLINE Part part_multiply_add(Part a, Part b, Part c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Part part_from_half(const uint16_t *from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from)); }
INLINE Ints ints_from_bytes(const int8_t *from) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from)); }
INLINE Shorts shorts_from_bytes(const int8_t *from) { return (Shorts)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from)); }
INLINE Part part_larger(Part a, Part b) { return _mm512_max_ps(a, b); }

#elif defined(__AVX2__)

INLINE Shorts shorts_from_bytes(const int8_t *from) { return (Shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from)); }
INLINE Part part_larger(Part a, Part b) { return larger(a, b); }
INLINE Part part_multiply_add(Part a, Part b, Part c) { return multiply_add(a, b, c); }
INLINE Part part_from_half(const uint16_t *from) { return from_half(*(const f16x8 *)from); }
INLINE Ints ints_from_bytes(const int8_t *from) { return widen_bytes(from); }

#elif defined(USE_NEON)

INLINE Shorts shorts_from_bytes(const int8_t *from) { return (Shorts)vmovl_s8(vld1_s8(from)); }
INLINE Part part_larger(Part a, Part b) { return vmaxq_f32(a, b); }
INLINE Part part_multiply_add(Part a, Part b, Part c) { return vfmaq_f32(c, a, b); }
INLINE Part part_from_half(const uint16_t *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE Ints ints_from_bytes(const int8_t *from) {
    return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(*(const int32_t *)from))));
}

#else

INLINE Shorts shorts_from_bytes(const int8_t *from) { return (Shorts)__builtin_convertvector(*(const HalfBytes *)from, SignedShorts); }
INLINE Part part_larger(Part a, Part b) { return part_choose(a > b, a, b); }
INLINE Part part_multiply_add(Part a, Part b, Part c) { return a * b + c; }
INLINE Part part_from_half(const uint16_t *from) {
    f32x8 floats = from_half((f16x8){from[0], from[1], from[2], from[3]});
    return *(Part *)&floats;
}
INLINE Ints ints_from_bytes(const int8_t *from) { return (Ints){from[0], from[1], from[2], from[3]}; }

#endif

/* Replaces each byte, which is below 16, by that entry of the table. */
INLINE Shorts looked_up(const uint8_t *table, Shorts indices) {
#if defined(USE_AVX512)
    return (Shorts)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table)), (__m512i)indices);
#elif defined(__AVX2__)
    return (Shorts)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table)), (__m256i)indices);
#elif defined(USE_NEON)
    return (Shorts)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
#else
    Bytes bytes = (Bytes)indices;
    for (int i = 0; i < PART_BYTES; i++) bytes[i] = table[bytes[i]];
    return (Shorts)bytes;
#endif
}

INLINE Ints gathered(const int32_t *table, Ints indices) {
#if defined(__AVX2__) && !defined(USE_AVX512)
    return (Ints)_mm256_i32gather_epi32(table, (__m256i)indices, 4);
#else
    for (int i = 0; i < PART_LANES; i++) indices[i] = table[indices[i]];
    return indices;
#endif
}

/* Adds to each sum the products of its two signed 16-bit halves in `a` and `b`. */
INLINE Ints add_pair_products(Ints sums, Shorts a, Shorts b) {
#if defined(__AVX512VNNI__)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b)); /* GCC 12 spills the intrinsic's sums */
    return sums;
#elif defined(USE_AVX512)
    return sums + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    return sums + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(USE_NEON)
    sums = vmlal_s16(sums, vmovn_s32((int32x4_t)a), vmovn_s32((int32x4_t)b));
    return vmlal_s16(sums, vshrn_n_s32((int32x4_t)a, 16), vshrn_n_s32((int32x4_t)b, 16));
#else
    for (int i = 0; i < PART_BYTES / 2; i++) sums[i / 2] += (int16_t)a[i] * (int16_t)b[i];
    return sums;
#endif
}
