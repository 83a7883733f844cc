/* A variant's side of the matrix product: its format of activations, and its dot product. Either header gives

       Activations    one group of 32 inputs of one row, with `quads` of int8 values and their `sum` and `half_sums`
       round_row      which fills a row's groups, and returns the unit that its sums are counted in
       TILE_ROWS      the rows whose sums fit in the registers
       start_sum, add_quad and sum_as_float, which take an integer sum from its first quad to its last

   tests/models/kernels/cpu/native_reference.py holds the same arithmetic in PyTorch. */
#pragma once
#include "formats.h"

/* Where one register holds a whole line, a tile takes two panels, or loading the activations would bound it. */
enum { TILE_PANELS = PARTS == 1 ? 2 : 1 };

/* A row of floats, with the gain of an RMS norm or null. */
typedef struct {
    const float *values, *gain;
    int64_t width;
} Row;

INLINE f32x8 gained(Row row, int64_t i) {
    return row.gain ? load(row.values + i) * load(row.gain + i) : load(row.values + i);
}

/* Rounds 8 values into two quads, and returns them as rounded. */
INLINE f32x8 round_into(int32_t *quads, f32x8 values) {
    values = nearest(values);
    store_bytes((int8_t *)quads, __builtin_convertvector(values, i32x8));
    return values;
}

#if defined(USE_VNNI) || defined(USE_NEON)
#include "dot32.h"
#else
#include "dot16.h"
#endif

/* Rows are interleaved, so with less than a cache line each the threads that round them would fight over lines. */
_Static_assert(sizeof(Activations) == LINE_BYTES, "native.py allocates this much");
