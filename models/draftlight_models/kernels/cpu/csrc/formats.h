/* The packed formats of weights. Each holds the very numbers of the GGUF type that it is named after, laid out
   for the dot products. The layout is the same in every variant. formats.py mirrors the sizes.

   A matrix is [panel][span], so that neighbouring panels are one sequential stream. A panel is 16 output
   channels. A span is the inputs that share float16 scales: one group of 32, or 8 groups in a K format.

       span   scales[16] and, in a format with minimums, minimums[16]; then its groups
       group  in a K format, multipliers[1 or 2][16], int8; then the levels

   A quad is 4 inputs. A line of levels holds a quad for each of the 16 channels, so that no sum crosses lanes.
   8-bit levels take a line for each quad. Otherwise the low 4 or 2 bits come first, with two or four quads in
   each line, and the higher bits follow, with 8 or 4 quads in each line.

   A grid format has the same three lines as any of 3 bits. The high bits are the signs. The first two lines hold
   a byte for each quad, its index in the grid, and a second row of multipliers holds any ninth bits. */
#pragma once
#include "line.h"

enum { PANEL = LINE, GROUP = 32, QUADS = GROUP / 4, HALF_QUADS = QUADS / 2, K_GROUPS = 8 };

/* This mirrors BlockType in config/block_types.py. Two multipliers apply to the scale and the minimum or, in a split
   format, to a group's two halves. With both, each is a nibble for the scale and one for the minimum. */
typedef struct {
    int bits, multipliers, has_minimum, is_split, has_table, has_grid, unit_shift, has_exponent;
} Format;

#define EACH_FORMAT(X) \
    X(Q8_0, 8) X(Q4_0, 4) X(Q4_1, 4, .has_minimum = 1) X(Q5_0, 5) X(Q5_1, 5, .has_minimum = 1) \
    X(Q2_K, 2, .multipliers = 2, .has_minimum = 1, .is_split = 1) \
    X(Q3_K, 3, .multipliers = 2, .is_split = 1) \
    X(Q4_K, 4, .multipliers = 2, .has_minimum = 1) \
    X(Q5_K, 5, .multipliers = 2, .has_minimum = 1) \
    X(Q6_K, 6, .multipliers = 2, .is_split = 1) \
    X(IQ4_NL, 4, .has_table = 1) \
    X(IQ4_XS, 4, .multipliers = 1, .has_table = 1) \
    X(MXFP4, 4, .has_table = 1, .unit_shift = 1, .has_exponent = 1) \
    X(IQ3_S, 3, .multipliers = 2, .has_grid = 1) \
    X(IQ3_XXS, 3, .multipliers = 1, .has_grid = 1, .unit_shift = 2) \
    X(IQ2, 3, .multipliers = 2, .is_split = 1, .has_table = 1, .unit_shift = 3)

#define FORMAT_NAME(name, ...) name,
#define FORMAT_ENTRY(name, ...) {.bits = __VA_ARGS__},
enum { EACH_FORMAT(FORMAT_NAME) };
static const Format FORMATS[] = {EACH_FORMAT(FORMAT_ENTRY)};

INLINE int low_bits(Format format) { return format.bits < 4 ? 2 : 4; }
INLINE int64_t span_groups(Format format) { return format.multipliers ? K_GROUPS : 1; }
INLINE int64_t header_bytes(Format format) { return PANEL * (format.has_exponent ? 1 : format.has_minimum ? 4 : 2); }
INLINE int64_t multiplier_bytes(Format format) { return format.multipliers * PANEL; }
INLINE int64_t group_bytes(Format format) { return multiplier_bytes(format) + format.bits * LINE_BYTES; }
INLINE int64_t span_bytes(Format format) { return header_bytes(format) + span_groups(format) * group_bytes(format); }
INLINE int64_t panel_bytes(Format format, int64_t inputs) {
    return inputs / GROUP / span_groups(format) * span_bytes(format);
}

typedef struct {
    uint16_t *header;
    int8_t *multipliers;
    uint8_t *levels;
} Group;

INLINE Group group_at(const void *panel, uint64_t index, Format format) {
    uint8_t *span = (uint8_t *)panel + index / span_groups(format) * span_bytes(format);
    uint8_t *group = span + header_bytes(format) + index % span_groups(format) * group_bytes(format);
    return (Group){(uint16_t *)span, (int8_t *)group, group + multiplier_bytes(format)};
}

/* Without a minimum, zero is 128 once a level is unpacked. Codebooks hold such bytes, and any other level goes to the
   top of its byte. That multiplies the weight by a power of two, which the caller takes out again. */
INLINE int level_shift(Format format) { return format.has_minimum || format.has_table || format.has_grid ? 0 : 8 - format.bits; }
INLINE float level_unit(Format format) { return 1.0f / (1 << (level_shift(format) + format.unit_shift)); }

/* Moves a field of each byte from one bit to another, and clears the rest. */
INLINE Shorts field(Shorts bytes, int from, int width, int to) {
    return (to > from ? bytes << (to - from) : bytes >> (from - to)) & (uint16_t)(((1 << width) - 1) * 0x0101 << to);
}

#ifdef USE_AVX512
/* A gather takes several times as long as all this. The grid is followed by a copy with a nibble for each value, which
   permutes can look up for two quads at once, and by the values of the nibbles. */
INLINE Ints grid_entries(const uint8_t *levels, const int32_t *grid, int quad, int part, Format format) {
    int size = format.multipliers == 2 ? 512 : 256, first = quad & 5;
    const Shorts *codes = (const Shorts *)(grid + size);
    __m512i indices = (__m512i)(((const Shorts *)levels)[quad / 4] >> quad % 2 * 8), found[8];
    UNROLLED for (int i = 0; i < size / 64; i++)
        found[i] = _mm512_permutex2var_epi16((__m512i)codes[2 * i], indices, (__m512i)codes[2 * i + 1]);
    if (size == 512) {
        Ints bits = ints_from_bytes((const int8_t *)levels - PANEL) & 255;
        __mmask32 ninth = _mm512_test_epi16_mask((__m512i)(bits | bits << 14), (__m512i)ints_splat(0x10001 << first));
        UNROLLED for (int i = 0; i < 4; i++) found[i] = _mm512_mask_blend_epi16(ninth, found[i], found[i + 4]);
    }
    __mmask32 eighth = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(128));
    __mmask32 seventh = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64));
    UNROLLED for (int i = 0; i < 2; i++) found[i] = _mm512_mask_blend_epi16(eighth, found[i], found[i + 2]);
    Ints code = (Ints)_mm512_mask_blend_epi16(seventh, found[0], found[1]);
    code = (quad & 2 ? code >> 16 : code) & 0xffff;
    code |= code << 12;
    return (Ints)looked_up((const uint8_t *)(codes + size / 32), (Shorts)(code & 0x0f0f0f0f));
}
#else
INLINE Ints grid_entries(const uint8_t *levels, const int32_t *grid, int quad, int part, Format format) {
    Ints indices = ((const Ints *)levels)[quad / 4 * PARTS + part] >> quad % 4 * 8 & 255;
    if (format.multipliers == 2)
        indices |= ints_from_bytes((const int8_t *)levels - PANEL + part * PART_LANES) << (8 - quad) & 256;
    return gathered(grid, indices);
}
#endif

INLINE Shorts unpack_grid(const uint8_t *levels, const int32_t *grid, int quad, int part, Format format) {
    Bytes are_negative = (((const Bytes *)levels)[2 * PARTS + part] & (uint8_t)(1 << quad)) != 0;
    return (Shorts)(((Bytes)grid_entries(levels, grid, quad, part, format) ^ are_negative) - are_negative);
}

/* A byte for each level of this quad, for the channels of one part. */
INLINE Shorts unpack_levels(const uint8_t *levels, const void *codebook, int quad, int part, Format format) {
    const Shorts *lines = (const Shorts *)levels + part;
    if (format.bits == 8) return lines[quad * PARTS];
    if (format.has_grid) return unpack_grid(levels, codebook, quad, part, format);
    int shift = level_shift(format), low = low_bits(format), high = format.bits - low;
    Shorts whole = field(lines[quad * low / 8 * PARTS], quad * low % 8, low, shift);
    if (high) whole |= field(lines[(low + quad * high / 8) * PARTS], quad * high % 8, high, shift + low);
    return format.has_table ? looked_up(codebook, whole) : whole;
}

/* The field at bit 0 is written first, and clears the others. */
INLINE void add_field(Shorts *into, Shorts bytes, int from, int width, int to) {
    *into = to ? *into | field(bytes, from, width, to) : field(bytes, from, width, 0);
}

/* The reverse of `unpack_levels`, from levels that count up from 0. */
INLINE void store_levels(uint8_t *levels, uint32_t quads[QUADS][PANEL], Format format) {
    int low = low_bits(format), high = format.bits - low;
    for (int part = 0; part < PARTS; part++) {
        Shorts *lines = (Shorts *)levels + part;
        for (int quad = 0; quad < QUADS; quad++) {
            Shorts whole = ((const Shorts *)quads[quad])[part];
            if (format.bits == 8) {
                lines[quad * PARTS] = whole;
                continue;
            }
            add_field(lines + quad * low / 8 * PARTS, whole, 0, low, quad * low % 8);
            if (high) add_field(lines + (low + quad * high / 8) * PARTS, whole, low, high, quad * high % 8);
        }
    }
}

/* The factors of a group's two halves, for the channels of one part. Only a split format has the second. */
typedef struct {
    Part scale[2], minimum[2];
} Factors;

INLINE Factors unpack_factors(Group group, int part, Format format) {
    int first = part * PART_LANES;
    Part scale = format.has_exponent ? (Part)((ints_from_bytes((int8_t *)group.header + first) & 255) << 23)
                                     : part_from_half(group.header + first);
    Part minimum = format.has_minimum ? part_from_half(group.header + PANEL + first) : scale;
    Factors factors = {{scale, scale}, {minimum, minimum}};
    UNROLLED for (int which = 0; which < format.multipliers; which++) {
        Ints multiplier = ints_from_bytes(group.multipliers + which * PANEL + first);
        if (format.is_split && format.has_minimum) {
            factors.scale[which] *= as_floats(multiplier & 15);
            factors.minimum[which] *= as_floats(multiplier >> 4 & 15);
        } else if (format.has_minimum && which) {
            factors.minimum[0] *= as_floats(multiplier);
        } else {
            factors.scale[which] *= as_floats(multiplier);
        }
    }
    return factors;
}
