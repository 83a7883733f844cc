/* The innermost product, for each instruction set: 16 inputs of one row times 16 channels.

   `load_block` brings the weights into registers, once for all rows. `dot` gives their sums, in the row's units. */
#pragma once
#include "formats.h"

#if defined(__AVX2__)

typedef struct {
    __m256i quads[4][2];
} Block;

INLINE Block load_block(const uint8_t *levels, int bits) {
    Block block;
    const __m256i *from = (const __m256i *)levels, nibble = _mm256_set1_epi8(15);
    UNROLLED for (int quad = 0; quad < 4; quad++) {
        __m256i first = _mm256_loadu_si256(from + quad * bits / 4);
        block.quads[quad][0] = bits == 8 ? first : _mm256_and_si256(first, nibble);
        block.quads[quad][1] =
            bits == 8 ? _mm256_loadu_si256(from + 2 * quad + 1) : _mm256_and_si256(_mm256_srli_epi16(first, 4), nibble);
    }
    return block;
}

/* Sums in 16-bit lanes, which takes a third fewer instructions than widening every product. They may wrap on
   the way; quantise.c makes them end in range. */
INLINE Line dot(const Block *block, const ActivationBlock *in) {
    __m256i low = _mm256_set1_epi32(in->offsets), high = low, scale = _mm256_set1_epi32(*(const int32_t *)in->scale);
    UNROLLED for (int quad = 0; quad < 4; quad++) {
        __m256i x = _mm256_set1_epi32(((const int32_t *)in->values)[quad]);
        low = _mm256_add_epi16(low, _mm256_maddubs_epi16(block->quads[quad][0], x));
        high = _mm256_add_epi16(high, _mm256_maddubs_epi16(block->quads[quad][1], x));
        __asm__("" : "+x"(low), "+x"(high)); /* reordered sums would need more registers than there are */
    }
    return (Line){{_mm256_cvtepi32_ps(_mm256_madd_epi16(low, scale)), _mm256_cvtepi32_ps(_mm256_madd_epi16(high, scale))}};
}

#elif defined(USE_NEON)

typedef struct {
    int8x16_t quads[4][4]; /* [input / 4][channel / 4], with the zero level taken off */
} Block;

INLINE Block load_block(const uint8_t *levels, int bits) {
    Block block;
    UNROLLED for (int quad = 0; quad < 4; quad++)
        UNROLLED for (int part = 0; part < 4; part++) {
            uint8x16_t bytes = vld1q_u8(levels + 16 * (bits == 8 ? 4 * quad + part : 2 * quad + part % 2));
            if (bits == 4) bytes = part < 2 ? vandq_u8(bytes, vdupq_n_u8(15)) : vshrq_n_u8(bytes, 4);
            block.quads[quad][part] = vreinterpretq_s8_u8(vsubq_u8(bytes, vdupq_n_u8(zero_level(bits))));
        }
    return block;
}

INLINE Line dot(const Block *block, const ActivationBlock *in) {
    Line line;
    int8x16_t x = vld1q_s8(in->values);
    UNROLLED for (int part = 0; part < 4; part++) {
        int32x4_t sum = vdotq_laneq_s32(vdupq_n_s32(0), block->quads[0][part], x, 0);
        sum = vdotq_laneq_s32(sum, block->quads[1][part], x, 1);
        sum = vdotq_laneq_s32(sum, block->quads[2][part], x, 2);
        sum = vdotq_laneq_s32(sum, block->quads[3][part], x, 3);
        line.parts[part] = vcvtq_f32_s32(vmulq_n_s32(sum, in->scale[0]));
    }
    return line;
}

#else

typedef int32_t i32x4 __attribute__((vector_size(16)));
typedef uint32_t u32x4 __attribute__((vector_size(16)));
typedef int16_t i16x8 __attribute__((vector_size(16)));
typedef uint16_t u16x8 __attribute__((vector_size(16), aligned(1)));

typedef struct {
    u16x8 first[4][4], second[4][4]; /* [input / 4][channel / 4]: each 16-bit lane's two levels, widened */
} Block;

INLINE Block load_block(const uint8_t *levels, int bits) {
    Block block;
    UNROLLED for (int quad = 0; quad < 4; quad++)
        UNROLLED for (int part = 0; part < 4; part++) {
            u16x8 pairs = ((const u16x8 *)levels)[bits == 8 ? 4 * quad + part : 2 * quad + part % 2];
            if (bits == 4) pairs = (part < 2 ? pairs : pairs >> 4) & 0x0f0f;
            block.first[quad][part] = pairs & 0xff;
            block.second[quad][part] = pairs >> 8;
        }
    return block;
}

INLINE u16x8 splat_word(uint32_t x) { return (u16x8)(u32x4){x, x, x, x}; }

INLINE Line dot(const Block *block, const ActivationBlock *in) {
    Line line;
    u16x8 offsets = splat_word(in->offsets), lanes[4] = {offsets, offsets, offsets, offsets};
    UNROLLED for (int quad = 0; quad < 4; quad++) {
        u16x8 x = splat_word(((const uint32_t *)in->values)[quad]);
        u16x8 x_first = (u16x8)((i16x8)(x << 8) >> 8), x_second = (u16x8)((i16x8)x >> 8);
        UNROLLED for (int part = 0; part < 4; part++)
            lanes[part] += block->first[quad][part] * x_first + block->second[quad][part] * x_second;
    }
    UNROLLED for (int part = 0; part < 4; part++) {
        i32x4 whole = ((i32x4)((u32x4)lanes[part] << 16) >> 16) + ((i32x4)lanes[part] >> 16);
        line.parts[part] = __builtin_convertvector(whole, Part) * (float)in->scale[0];
    }
    return line;
}

#endif
