/* The dot product for CPUs with no instruction for it: AVX2, AVX-512 without VNNI, and portable. It sums in 16-bit
   lanes, which takes a third fewer instructions than widening every product. The sums may wrap on the way, and the
   activations' scales make them end in range. Only dot.h includes this. */
#pragma once

enum { TILE_ROWS = PARTS > 2 ? 2 : 4 };

/* Each half has a scale of its own. It is a whole number of the row's units, since the instruction that widens
   16-bit sums can multiply by that for free. */
typedef struct {
    int32_t quads[QUADS];
    uint32_t offsets[2];  /* for each 16-bit lane, what cancels a zero level of 128 */
    int16_t scales[2][2]; /* the same for both lanes */
    float sum, half_sums[2];
} __attribute__((aligned(LINE_BYTES))) Activations;

#define MOST_UNITS 16000.5f /* four 16-bit sums times this fit 32 bits; the half avoids a tie */

/* Element 0 gets the sum over the inputs that share the low 16-bit lane, and element 2 the high one. */
INLINE f32x8 lane_sums(f32x8 low, f32x8 high) {
    f32x8 v = low + high;
    v += swap_1(v);
    return v + swap_4(v);
}

/* The least scale at which the sums fit. After rounding, a pair of neighbours sums to at most 128 (times 255 does
   not saturate), and a lane's 8 magnitudes to at most 251 + 4 (times 128 fits). */
INLINE float least_scale(f32x8 low, f32x8 high) {
    f32x8 singles = larger(magnitude(low), magnitude(high));
    f32x8 pairs = larger(magnitude(low + swap_1(low)), magnitude(high + swap_1(high)));
    f32x8 lanes = lane_sums(magnitude(low), magnitude(high)) * (127.0f / 251);
    return largest_of(larger(larger(singles, pairs), lanes)) / 127.0f;
}

INLINE float round_row(Activations *out, int64_t stride, Row row) {
    enum { HALF = GROUP / 2 };
    float least[row.width / HALF], largest = LEAST_SCALE;
    for (int64_t i = 0; i < row.width; i += HALF) {
        float scale = least[i / HALF] = least_scale(gained(row, i), gained(row, i + 8));
        largest = scale > largest ? scale : largest;
    }
    float unit = largest / MOST_UNITS;
    for (int64_t group = 0; group < row.width / GROUP; group++, out += stride) {
        float sum = 0;
        UNROLLED for (int half = 0; half < 2; half++) {
            int64_t i = group * GROUP + half * HALF;
            int scale = (int)(least[i / HALF] / unit) + 1;
            float inverse = 1 / (scale * unit);
            f32x8 low = round_into(out->quads + half * HALF_QUADS, gained(row, i) * inverse);
            f32x8 high = round_into(out->quads + half * HALF_QUADS + 2, gained(row, i + 8) * inverse);
            i32x8 lanes = __builtin_convertvector(lane_sums(low, high), i32x8);
            out->offsets[half] = (uint16_t)(lanes[0] * -128) | (uint32_t)(lanes[2] * -128) << 16;
            out->scales[half][0] = out->scales[half][1] = scale;
            sum += out->half_sums[half] = (float)((lanes[0] + lanes[2]) * scale);
        }
        out->sum = sum;
    }
    return unit;
}

#if defined(USE_AVX512)

typedef Ints Widened;

INLINE Shorts add_pairs(Shorts lanes, Shorts levels, int32_t quad) {
    lanes += (Shorts)_mm512_maddubs_epi16((__m512i)levels, (__m512i)ints_splat(quad));
#ifdef __AVX512F__
    __asm__("" : "+v"(lanes)); /* as below; under emulation no register is this wide */
#endif
    return lanes;
}

INLINE Widened widen(Shorts lanes, const int16_t *scale) {
    return (Widened)_mm512_madd_epi16((__m512i)lanes, (__m512i)ints_splat(*(const int32_t *)scale));
}

#elif defined(__AVX2__)

typedef Ints Widened;

INLINE Shorts add_pairs(Shorts lanes, Shorts levels, int32_t quad) {
    lanes += (Shorts)_mm256_maddubs_epi16((__m256i)levels, _mm256_set1_epi32(quad));
    __asm__("" : "+x"(lanes)); /* reordered sums would need more registers than there are */
    return lanes;
}

INLINE Widened widen(Shorts lanes, const int16_t *scale) {
    return (Widened)_mm256_madd_epi16((__m256i)lanes, _mm256_set1_epi32(*(const int32_t *)scale));
}

#else

typedef Part Widened;

INLINE Shorts add_pairs(Shorts lanes, Shorts levels, int32_t quad) {
    Shorts x = (Shorts)ints_splat(quad);
    Shorts first = (Shorts)((SignedShorts)(x << 8) >> 8), second = (Shorts)((SignedShorts)x >> 8);
    return lanes + (levels & 0xff) * first + (levels >> 8) * second;
}

INLINE Widened widen(Shorts lanes, const int16_t *scale) {
    Ints whole = ((Ints)((UnsignedInts)lanes << 16) >> 16) + ((Ints)lanes >> 16);
    return __builtin_convertvector(whole, Part) * (float)*scale;
}

#endif

typedef struct {
    Shorts lanes;   /* of the half that is under way */
    Widened halves; /* of those that are done */
} Sum;

INLINE Sum add_quad(Sum sum, Shorts levels, const Activations *in, int quad, Format format) {
    int half = quad / HALF_QUADS;
    if (quad % HALF_QUADS == 0) sum.lanes = (Shorts)ints_splat(format.has_minimum ? 0 : in->offsets[half]);
    sum.lanes = add_pairs(sum.lanes, levels, in->quads[quad]);
    if (quad % HALF_QUADS == HALF_QUADS - 1) sum.halves += widen(sum.lanes, in->scales[half]);
    return sum;
}

INLINE Sum start_sum(const Activations *in, int first_quad, Format format) { return (Sum){0}; }
INLINE Part sum_as_float(Sum sum, const Activations *in) { return __builtin_convertvector(sum.halves, Part); }
