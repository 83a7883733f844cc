/* The tile loop: one group of weights times every row. formats.h unpacks the weights, and dot.h multiplies. */
#pragma once
#include "dot.h"

enum { TILE_PARTS = TILE_PANELS * PARTS };

/* One row's running results, for the channels of a tile. */
typedef struct {
    Part parts[TILE_PARTS];
} Totals;

/* The same group of each of a tile's panels. */
typedef struct {
    const uint8_t *levels[TILE_PANELS], *far_ahead[TILE_PANELS];
    const void *codebook;
    Factors factors[TILE_PARTS];
} Weights;

/* Each quad asks for its share of a later group. Asked for all at once, the lines would hold up the arithmetic. */
INLINE void prefetch_share(const Weights *weights, int quad, Format format) {
    UNROLLED for (int at = quad * LINE_BYTES; at < group_bytes(format) + header_bytes(format); at += QUADS * LINE_BYTES)
        UNROLLED for (int panel = 0; panel < TILE_PANELS; panel++) prefetch_far(weights->far_ahead[panel] + at);
}

/* `rows` is a constant, so that the sums stay in registers. `layout` is the format that the levels are in. */
INLINE void add_tile(Totals *totals, const Weights *weights, const Activations *in, int rows, Format format,
                     Format layout) {
    const uint8_t *levels[TILE_PANELS];
    UNROLLED for (int panel = 0; panel < TILE_PANELS; panel++) {
        levels[panel] = weights->levels[panel];
        __asm__ volatile("" : "+r"(levels[panel])); /* or tiles share their loads, by way of the stack */
    }
    int quads = format.is_split ? HALF_QUADS : QUADS;
    UNROLLED for (int first = 0; first < QUADS; first += quads) {
        Sum sums[TILE_ROWS][TILE_PARTS];
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int i = 0; i < TILE_PARTS; i++) sums[row][i] = start_sum(in + row, first, format);

        UNROLLED for (int quad = first; quad < first + quads; quad++) {
            prefetch_share(weights, quad, format);
            Shorts line[TILE_PARTS];
            UNROLLED for (int i = 0; i < TILE_PARTS; i++)
                line[i] = unpack_levels(levels[i / PARTS], weights->codebook, quad, i % PARTS, layout);
            UNROLLED for (int row = 0; row < rows; row++)
                UNROLLED for (int i = 0; i < TILE_PARTS; i++) sums[row][i] = add_quad(sums[row][i], line[i], in + row, quad, format);
        }

        UNROLLED for (int row = 0; row < rows; row++) {
            Part results[TILE_PARTS];
            UNROLLED for (int i = 0; i < TILE_PARTS; i++) {
                const Factors *factors = &weights->factors[i];
                int half = first / HALF_QUADS;
                float sum = format.is_split ? in[row].half_sums[half] : in[row].sum;
                Part total = totals[row].parts[i];
                if (format.has_minimum) total = part_multiply_add(part_splat(sum), factors->minimum[half], total);
                results[i] = part_multiply_add(sum_as_float(sums[row][i], in + row), factors->scale[half], total);
            }
            UNROLLED for (int i = 0; i < TILE_PARTS; i++) totals[row].parts[i] = results[i];
        }
    }
}

INLINE void add_rows(Totals *totals, const Weights *weights, const Activations *in, int64_t rows, Format format,
                     Format layout) {
    for (; rows >= TILE_ROWS; rows -= TILE_ROWS, totals += TILE_ROWS, in += TILE_ROWS)
        add_tile(totals, weights, in, TILE_ROWS, format, layout);
    if (rows == 1) add_tile(totals, weights, in, 1, format, layout);
    else if (rows == 2 && TILE_ROWS > 2) add_tile(totals, weights, in, 2, format, layout);
    else if (rows == 3 && TILE_ROWS > 3) add_tile(totals, weights, in, 3, format, layout);
}

/* Adds the products of one group from each of the tile's panels, for every row. */
INLINE void add_groups(Totals *totals, const Group *groups, const void *codebook, const Activations *in, int64_t rows,
                       Format format) {
    Weights weights;
    weights.codebook = codebook;
    UNROLLED for (int i = 0; i < TILE_PARTS; i++) {
        weights.levels[i / PARTS] = groups[i / PARTS].levels;
        weights.far_ahead[i / PARTS] = groups[i / PARTS].levels + FAR_PREFETCH_BYTES;
        weights.factors[i] = unpack_factors(groups[i / PARTS], i % PARTS, format);
    }
    /* Levels in two fields cost enough to unpack that several tiles had better share the work. */
    if (format.bits & (format.bits - 1) && rows > TILE_ROWS) {
        Shorts bytes[TILE_PANELS][QUADS][PARTS] __attribute__((aligned(LINE_BYTES)));
        Weights unpacked = weights;
        UNROLLED for (int i = 0; i < TILE_PARTS; i++) {
            UNROLLED for (int quad = 0; quad < QUADS; quad++)
                bytes[i / PARTS][quad][i % PARTS] = unpack_levels(weights.levels[i / PARTS], codebook, quad, i % PARTS, format);
            unpacked.levels[i / PARTS] = (const uint8_t *)bytes[i / PARTS];
        }
        add_rows(totals, &unpacked, in, rows, format, FORMATS[Q8_0]);
    } else {
        add_rows(totals, &weights, in, rows, format, format);
    }
}
