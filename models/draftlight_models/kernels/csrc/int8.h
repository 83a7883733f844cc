/* The int8 formats. tests/models/int8_reference.py holds the same arithmetic in PyTorch. */
#pragma once
#include "simd.h"

enum { PANEL = 16, GROUP = 32, BLOCK = 16 };

/* 32 inputs of 16 output channels. A matrix is [panel][group], so that a thread reads one sequential stream.
   A vector holds 4 inputs for each of 8 channels, so that no sum ever crosses lanes. */
typedef struct {
    f16x8 scales[2];                 /* [channel / 8] */
    uint8_t weights[8][2][8][4];     /* [input / 4][channel / 8][channel % 8][input % 4], plus 128 */
} WeightGroup;

/* 16 inputs of one row. Activations are [block][row]. */
typedef struct {
    int8_t values[BLOCK];
    uint32_t offsets; /* for each 16-bit lane, what cancels the weights' 128 */
    float scale;
} ActivationBlock;
