/* A GGUF file's blocks to packed weights. Bits only move, so no weight changes.

   A block is one span of one channel. Its scale and any minimum come first or last, and the rest is its
   body. A panel's 16 bodies are transposed in words of 4 bytes, so that each function below reads one quad's
   levels, a byte each, for every channel at once. */
#include "formats.h"
#include "kernel.h"

enum { HALF_SIGN = 0x8000, HALF_EXPONENT = 0x7c00, LONGEST_BODY = 52 /* words */ };

typedef struct {
    char *packed;
    _Atomic int64_t *are_finite; /* cleared on finding a scale or minimum that is not */
    const uint8_t *blocks;       /* [output][span] */
    int64_t format, inputs, outputs, block_bytes, scale_at;
} Repack;

typedef uint32_t Word __attribute__((aligned(1)));
typedef uint32_t Words __attribute__((vector_size(PART_BYTES), aligned(1)));
typedef uint32_t Body[LONGEST_BODY][PANEL];

/* `width` bits of each byte of a word, from bit `from` up, for the channels of one part. */
INLINE Words bits_of(Body body, int word, int part, int from, int width) {
    return ((Words *)body[word])[part] >> from & ((1u << width) - 1) * 0x01010101;
}

/* Takes a bit for each input, in order, and sends those of one quad to a byte each. */
#define QUAD_BITS(bits, quad) (((bits) >> 4 * (quad) & 15) * 0x00204081 & 0x01010101)

/* The fifth bits come first. */
INLINE Words read_5_bits(Body body, int quad, int part) {
    return bits_of(body, 1 + quad % 4, part, quad / 4 * 4, 4) | QUAD_BITS(((Words *)body[0])[part], quad) << 4;
}

/* 12 bytes hold 6-bit multipliers. Then come 32 bytes of fifth bits, if any, and the nibbles of two groups in each 32. */
INLINE Words read_k_with_minimums(Body body, int g, int quad, int part, int bits) {
    Words low = bits_of(body, 3 + (bits - 4 + g / 2) * QUADS + quad, part, g % 2 * 4, 4);
    return bits == 5 ? low | bits_of(body, 3 + quad, part, g, 1) << 4 : low;
}

/* 128 bytes of nibbles and 64 of the two high bits, both in runs of four groups; then the signed multipliers. */
INLINE Words read_6_bits(Body body, int g, int quad, int part) {
    return bits_of(body, (g / 4 * 2 + g % 2) * QUADS + quad, part, g % 4 / 2 * 4, 4) |
           bits_of(body, 32 + g / 4 * QUADS + quad, part, g % 4 * 2, 2) << 4;
}

/* Q2_K has 16 bytes of multipliers, and Q3_K 32 of third bits. Then come the low bits, of four groups in each 32. */
INLINE Words read_2_or_3_bits(Body body, int g, int quad, int part, int bits) {
    Words low = bits_of(body, (bits == 2 ? 4 : QUADS) + g / 4 * QUADS + quad, part, g % 4 * 2, 2);
    return bits == 2 ? low : low | bits_of(body, quad, part, g, 1) << 2;
}

INLINE Words read_levels(Body body, int g, int quad, int part, Format format) {
    if (format.bits == 8) return bits_of(body, quad, part, 0, 8) ^ 0x80808080;
    if (format.bits == 6) return read_6_bits(body, g, quad, part);
    if (format.bits < 4) return read_2_or_3_bits(body, g, quad, part, format.bits);
    if (format.multipliers == 2) return read_k_with_minimums(body, g, quad, part, format.bits);
    if (format.bits == 5) return read_5_bits(body, quad, part);
    return bits_of(body, (format.multipliers ? 2 + 4 * g : 0) + quad % 4, part, quad / 4 * 4, 4);
}

INLINE uint32_t byte_of(Body body, int index, int channel) { return body[index / 4][channel] >> index % 4 * 8 & 255; }

/* The indices come first. IQ3_XXS then has a word for each group: 7 signs for each 8 inputs, whose eighth makes the
   negative ones even, and a multiplier. IQ3_S has 8 bytes of ninth bits, the signs, and the multipliers. */
static void repack_grid(Group group, Body body, int g, int is_xxs) {
    uint32_t *lines = (uint32_t *)group.levels;
    for (int c = 0; c < PANEL; c++) {
        uint32_t word = body[(is_xxs ? 16 : 18) + g][c], signs = is_xxs ? 0 : word, by_quad = 0;
        for (int octet = 0; octet < 4 && is_xxs; octet++) {
            uint32_t seven = word >> 7 * octet & 127;
            signs |= (seven | (uint32_t)__builtin_parity(seven) << 7) << 8 * octet;
        }
        for (int quad = 0; quad < QUADS; quad++) by_quad |= QUAD_BITS(signs, quad) << quad;
        lines[c] = body[2 * g][c];
        lines[PANEL + c] = body[2 * g + 1][c];
        lines[2 * PANEL + c] = by_quad;
        group.multipliers[c] = 1 + 2 * (is_xxs ? word >> 28 : byte_of(body, 104 + g / 2, c) >> g % 2 * 4 & 15);
        if (!is_xxs) group.multipliers[PANEL + c] = (int8_t)byte_of(body, 64 + g, c);
    }
}

/* `which` is 0 or 1, as in formats.h. */
INLINE uint32_t read_multiplier(Body body, int g, int which, int c, Format format) {
    int i = 2 * g + which;
    if (format.bits == 6) return byte_of(body, 192 + i, c);
    if (format.bits == 2) return byte_of(body, i, c);
    if (format.bits == 3)
        return ((byte_of(body, 96 + i % 8, c) >> i / 8 * 4 & 15) | (byte_of(body, 104 + i % 4, c) >> i / 4 * 2 & 3) << 4) - 32;
    if (format.has_table) return ((body[1][c] >> 4 * g & 15) | (body[0][c] >> (16 + 2 * g) & 3) << 4) - 32;
    uint32_t shared = byte_of(body, 4 * which + g % 4, c);
    return g < 4 ? shared & 63 : (byte_of(body, 4 + g, c) >> 4 * which & 15) | shared >> 6 << 4;
}

/* Says whether the numbers are finite. A K type subtracts its minimum. */
INLINE int copy_scales(void *header, const uint8_t *from, int c, Format format) {
    if (format.has_exponent) return (((uint8_t *)header)[c] = *from) != 255;
    int are_finite = 1;
    for (int i = 0; i <= format.has_minimum; i++) {
        uint16_t half = from[2 * i] | from[2 * i + 1] << 8;
        ((uint16_t *)header)[i * PANEL + c] = i && format.multipliers ? half ^ HALF_SIGN : half;
        are_finite &= (half & HALF_EXPONENT) != HALF_EXPONENT;
    }
    return are_finite;
}

/* One unit repacks a panel; `pass.rows` counts panels. Channels past the last output repeat it. */
static void run_repack(const void *arguments, Pass pass, int64_t panel, int thread) {
    const Repack op = *(const Repack *)arguments;
    Format format = FORMATS[op.format];
    int64_t spans = op.inputs / GROUP / span_groups(format), last = op.outputs - 1 - panel * PANEL;
    int64_t words = ceil_div(op.block_bytes - header_bytes(format) / PANEL, 4); /* IQ4_XS's first has the scale too */
    for (int64_t span = 0; span < spans; span++) {
        char *into = op.packed + (panel * spans + span) * span_bytes(format);
        Body body;
        for (int c = 0; c < PANEL; c++) {
            const uint8_t *block = op.blocks + ((panel * PANEL + (c < last ? c : last)) * spans + span) * op.block_bytes;
            const Word *from = (const Word *)(op.scale_at ? block : block + op.block_bytes - 4 * words);
            if (!copy_scales(into, block + op.scale_at, c, format)) *op.are_finite = 0;
            for (int i = 0; i < words; i++) body[i][c] = from[i];
        }
        for (int g = 0; g < span_groups(format); g++) {
            Group group = group_at(into, g, format);
            if (format.has_grid) {
                repack_grid(group, body, g, op.format == IQ3_XXS);
                continue;
            }
            uint32_t quads[QUADS][PANEL];
            for (int quad = 0; quad < QUADS; quad++)
                for (int part = 0; part < PARTS; part++) ((Words *)quads[quad])[part] = read_levels(body, g, quad, part, format);
            store_levels(group.levels, quads, format);
            int8_t multipliers[2][PANEL] = {0};
            for (int which = 0; which < format.multipliers; which++)
                for (int c = 0; c < PANEL; c++) multipliers[which][c] = (int8_t)read_multiplier(body, g, which, c, format);
            if (format.multipliers) __builtin_memcpy(group.multipliers, multipliers[0], PANEL);
            if (format.multipliers == 2) __builtin_memcpy(group.multipliers + PANEL, multipliers[1], PANEL);
        }
    }
}

EXPORT const Kernel repack = {split_by_row, run_repack};
