/* The packed formats. tests/models/kernels/cpu/native_reference.py holds the same arithmetic in PyTorch. */
#pragma once
#include "simd.h"

enum { PANEL = 16, GROUP = 32, BLOCK = 16 };

/* 32 inputs of 16 output channels. A matrix is [panel][group], so that neighbouring panels are one sequential stream.
   A vector holds 4 inputs for each of 8 channels, so that no sum ever crosses lanes.

   int8 levels are [input / 4][channel / 8][channel % 8][input % 4], plus 128.
   int4 levels are [input / 4][channel % 8][input % 4], plus 8, with channels 8 to 15 in the high nibbles. */
typedef struct {
    uint16_t scales[PANEL]; /* float16 */
    uint8_t levels[];
} WeightGroup;

INLINE int64_t block_bytes(int64_t bits) { return PANEL * BLOCK * bits / 8; }
INLINE int64_t group_bytes(int64_t bits) { return sizeof(WeightGroup) + GROUP / BLOCK * block_bytes(bits); }
INLINE int zero_level(int64_t bits) { return 1 << (bits - 1); }
INLINE WeightGroup *group_at(const void *matrix, int64_t index, int64_t bits) {
    return (WeightGroup *)((char *)matrix + index * group_bytes(bits));
}

/* 16 inputs of one row. Activations are [block][row], and each row has a float unit besides. A block's scale
   is a whole number of units, since the instruction that widens 16-bit sums can multiply by that for free. */
typedef struct {
    int8_t values[BLOCK];
    uint32_t offsets; /* for each 16-bit lane, what cancels the weights' zero level */
    int16_t scale[2]; /* the same for both lanes */
} ActivationBlock;
