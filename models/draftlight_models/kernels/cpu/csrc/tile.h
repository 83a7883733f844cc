/* The tile loop: one group of weights times every row. formats.h unpacks the weights, and dot.h multiplies. */
#pragma once
#include "dot.h"

enum { TILE_PARTS = TILE_PANELS * PARTS };

/* One row's running results, for the channels of a tile. */
typedef struct {
    Part parts[TILE_PARTS];
} Totals;

/* The same group of each of a tile's panels. A single tile of rows unpacks the levels as it goes. */
typedef struct {
    const uint8_t *levels[TILE_PANELS], *far_ahead[TILE_PANELS];
    const void *codebook;
    Factors factors[TILE_PARTS];
    Shorts (*unpacked)[TILE_PARTS]; /* for each quad, or null */
} Weights;

/* Each quad asks for its share of a later group. Asked for all at once, the lines would hold up the arithmetic. */
INLINE void prefetch_share(const Weights *weights, int quad, Format format) {
    UNROLLED for (int at = quad * LINE_BYTES; at < group_bytes(format) + header_bytes(format); at += QUADS * LINE_BYTES)
        UNROLLED for (int panel = 0; panel < TILE_PANELS; panel++) prefetch_far(weights->far_ahead[panel] + at);
}

/* `rows` is a constant, so that the sums stay in registers. */
INLINE void add_tile(Totals *totals, const Weights *weights, const Activations *in, int rows, int is_first, Format format) {
    const uint8_t *levels[TILE_PANELS];
    UNROLLED for (int panel = 0; panel < TILE_PANELS; panel++) {
        levels[panel] = weights->levels[panel];
        if (!weights->unpacked) __asm__ volatile("" : "+r"(levels[panel])); /* or tiles share their loads, by way of the stack */
    }
    int quads = format.is_split ? HALF_QUADS : QUADS;
    UNROLLED for (int first = 0; first < QUADS; first += quads) {
        Sum sums[TILE_ROWS][TILE_PARTS];
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int i = 0; i < TILE_PARTS; i++) sums[row][i] = start_sum(in + row, first, format);

        UNROLLED for (int quad = first; quad < first + quads; quad++) {
            if (is_first) prefetch_share(weights, quad, format);
            Shorts line[TILE_PARTS];
            UNROLLED for (int i = 0; i < TILE_PARTS; i++)
                line[i] = weights->unpacked ? weights->unpacked[quad][i]
                                            : unpack_levels(levels[i / PARTS], weights->codebook, quad, i % PARTS, format);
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

INLINE void add_few_rows(Totals *totals, const Weights *weights, const Activations *in, int64_t rows, int is_first, Format format) {
    if (rows == 1) add_tile(totals, weights, in, 1, is_first && FAR_FOR_ONE_ROW, format);
    else if (rows == 2 && TILE_ROWS > 2) add_tile(totals, weights, in, 2, is_first, format);
    else if (rows == 3 && TILE_ROWS > 3) add_tile(totals, weights, in, 3, is_first, format);
}

INLINE void add_many_rows(Totals *totals, const Weights *weights, const Activations *in, int64_t rows, Format format) {
    int64_t done = FETCHES_FAR * TILE_ROWS;
    if (FETCHES_FAR) add_tile(totals, weights, in, TILE_ROWS, 1, format);
    for (; rows - done >= TILE_ROWS; done += TILE_ROWS) add_tile(totals + done, weights, in + done, TILE_ROWS, 0, format);
    add_few_rows(totals + done, weights, in + done, rows - done, 0, format);
}

/* Adds the products of one group from each of the tile's panels, for every row. */
INLINE void add_groups(Totals *totals, const Group *groups, const void *codebook, const Activations *in, int64_t rows,
                       Format format) {
    Weights weights;
    weights.codebook = codebook;
    weights.unpacked = 0;
    UNROLLED for (int i = 0; i < TILE_PARTS; i++) {
        weights.levels[i / PARTS] = groups[i / PARTS].levels;
        weights.far_ahead[i / PARTS] = groups[i / PARTS].levels + FAR_PREFETCH_BYTES;
        weights.factors[i] = unpack_factors(groups[i / PARTS], i % PARTS, format);
    }
    /* AVX-512 has registers for a whole group. Elsewhere it goes by way of the stack, which pays only for levels in
       two fields. */
    int shares_unpacking = PARTS == 1 || format.bits & (format.bits - 1);
    if (rows < TILE_ROWS) {
        add_few_rows(totals, &weights, in, rows, 1, format);
    } else if (!shares_unpacking) {
        add_many_rows(totals, &weights, in, rows, format);
    } else if (rows == TILE_ROWS) {
        add_tile(totals, &weights, in, TILE_ROWS, 1, format);
    } else {
        Shorts unpacked[QUADS][TILE_PARTS] __attribute__((aligned(LINE_BYTES)));
        UNROLLED for (int quad = 0; quad < QUADS; quad++)
            UNROLLED for (int i = 0; i < TILE_PARTS; i++)
                unpacked[quad][i] = unpack_levels(weights.levels[i / PARTS], codebook, quad, i % PARTS, format);
        weights.unpacked = unpacked;
        add_many_rows(totals, &weights, in, rows, format);
    }
}
