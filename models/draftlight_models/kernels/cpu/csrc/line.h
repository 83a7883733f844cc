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
typedef uint16_t Shorts __attribute__((vector_size(PART_BYTES), aligned(1)));
typedef uint8_t Bytes __attribute__((vector_size(PART_BYTES), aligned(1)));

typedef struct {
    Part parts[PARTS];
} Line;

INLINE Part part_splat(float x) { return x - (Part){0}; }
INLINE Ints ints_splat(int32_t x) { return x + (Ints){0}; }

#if defined(USE_AVX512)

INLINE Part part_multiply_add(Part a, Part b, Part c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Part part_from_half(const uint16_t *from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from)); }
INLINE Ints ints_from_bytes(const int8_t *from) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from)); }

#elif defined(__AVX2__)

INLINE Part part_multiply_add(Part a, Part b, Part c) { return multiply_add(a, b, c); }
INLINE Part part_from_half(const uint16_t *from) { return from_half(*(const f16x8 *)from); }
INLINE Ints ints_from_bytes(const int8_t *from) { return widen_bytes(from); }

#elif defined(USE_NEON)

INLINE Part part_multiply_add(Part a, Part b, Part c) { return vfmaq_f32(c, a, b); }
INLINE Part part_from_half(const uint16_t *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE Ints ints_from_bytes(const int8_t *from) {
    return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(*(const int32_t *)from))));
}

#else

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

INLINE Line line_from_half(const uint16_t *from) {
    Line line;
    UNROLLED for (int part = 0; part < PARTS; part++) line.parts[part] = part_from_half(from + part * PART_LANES);
    return line;
}

INLINE Line add_scaled(Line sum, Line line, float factor) {
    UNROLLED for (int part = 0; part < PARTS; part++)
        sum.parts[part] = part_multiply_add(part_splat(factor), line.parts[part], sum.parts[part]);
    return sum;
}
