/* int8 weights times int8 activations. Each weight is loaded once and stays in a register for every row. */
#include "int8.h"
#include "kernel.h"

enum { MAX_ROWS = 64, PREFETCH_BYTES = 2048 };
enum { STORE, ADD, GATE };

typedef struct {
    float *out;
    const ActivationBlock *in;
    const WeightGroup *matrix;
    int64_t inputs, panels, finish;
} Matmul;

/* add_block adds 16 inputs' worth to each row's 16 sums. It sums in 16-bit lanes, which takes a third fewer
   instructions than widening every product. They may wrap on the way; quantise.c makes them end in range. */
#ifdef __AVX2__

INLINE void add_block(f32x8 (*sums)[2], const uint8_t *weights, const f32x8 *scales, const ActivationBlock *in,
                      int64_t rows) {
    __m256i w[8], ones = _mm256_set1_epi16(1);
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) w[i] = _mm256_loadu_si256((const __m256i *)weights + i);
    for (int64_t row = 0; row < rows; row++) {
        __m256i low = _mm256_set1_epi32(in[row].offsets), high = low;
#pragma GCC unroll 4
        for (int quad = 0; quad < 4; quad++) {
            __m256i x = _mm256_set1_epi32(((const int32_t *)in[row].values)[quad]);
            low = _mm256_add_epi16(low, _mm256_maddubs_epi16(w[2 * quad], x));
            high = _mm256_add_epi16(high, _mm256_maddubs_epi16(w[2 * quad + 1], x));
            __asm__("" : "+x"(low), "+x"(high)); /* reordered sums would need more registers than there are */
        }
        f32x8 scale = splat(in[row].scale);
        sums[row][0] = multiply_add(_mm256_cvtepi32_ps(_mm256_madd_epi16(low, ones)) * scale, scales[0], sums[row][0]);
        sums[row][1] = multiply_add(_mm256_cvtepi32_ps(_mm256_madd_epi16(high, ones)) * scale, scales[1], sums[row][1]);
    }
}

#else

/* 128 bits, which every 64-bit CPU has. GCC would pass wider vectors through the stack. */
typedef float f32x4 __attribute__((vector_size(16), aligned(1)));
typedef int32_t i32x4 __attribute__((vector_size(16)));
typedef uint32_t u32x4 __attribute__((vector_size(16)));
typedef int16_t i16x8 __attribute__((vector_size(16)));
typedef uint16_t u16x8 __attribute__((vector_size(16), aligned(1)));

INLINE u16x8 splat_word(uint32_t x) { return (u16x8)(u32x4){x, x, x, x}; }

INLINE void add_block(f32x8 (*sums)[2], const uint8_t *weights, const f32x8 *scales, const ActivationBlock *in,
                      int64_t rows) {
    u16x8 first[4][4], second[4][4]; /* [quad][channel / 4]: each lane's two bytes, widened once for all rows */
    for (int i = 0; i < 16; i++) {
        first[i / 4][i % 4] = ((const u16x8 *)weights)[i] & 0xff;
        second[i / 4][i % 4] = ((const u16x8 *)weights)[i] >> 8;
    }
    for (int64_t row = 0; row < rows; row++) {
        u16x8 offsets = splat_word(in[row].offsets), lanes[4] = {offsets, offsets, offsets, offsets};
#pragma GCC unroll 4
        for (int quad = 0; quad < 4; quad++) {
            u16x8 x = splat_word(((const uint32_t *)in[row].values)[quad]);
            u16x8 x_first = (u16x8)((i16x8)(x << 8) >> 8), x_second = (u16x8)((i16x8)x >> 8);
#pragma GCC unroll 4
            for (int c = 0; c < 4; c++) lanes[c] += first[quad][c] * x_first + second[quad][c] * x_second;
        }
#pragma GCC unroll 4
        for (int c = 0; c < 4; c++) {
            i32x4 whole = ((i32x4)((u32x4)lanes[c] << 16) >> 16) + ((i32x4)lanes[c] >> 16);
            ((f32x4 *)sums[row])[c] += __builtin_convertvector(whole, f32x4) * in[row].scale * ((const f32x4 *)scales)[c];
        }
    }
}

#endif

static void run_matmul(const void *arguments, Pass pass, int64_t panel, int thread) {
    const Matmul *op = arguments;
    int64_t groups = op->inputs / GROUP, rows = pass.rows;
    f32x8 sums[MAX_ROWS][2] __attribute__((aligned(64)));
    for (int64_t row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);

    const WeightGroup *group = op->matrix + panel * groups;
    const ActivationBlock *in = op->in;
    for (int64_t g = 0; g < groups; g++, group++) {
        f32x8 scales[2] = {from_half(group->scales[0]), from_half(group->scales[1])};
        for (int block = 0; block < 2; block++, in += rows) {
            const uint8_t *weights = (const uint8_t *)group->weights[4 * block];
#pragma GCC unroll 5
            for (int line = 0; line < 5; line++) __builtin_prefetch(weights + PREFETCH_BYTES + 64 * line);
            add_block(sums, weights, scales, in, rows);
        }
    }

    for (int64_t row = 0; row < rows; row++) {
        f32x8 low = sums[row][0], high = sums[row][1];
        if (op->finish == GATE) { /* the panel holds 8 gate channels and their 8 up channels */
            store(op->out + (row * op->panels + panel) * 8, low / (1.0f + exponential(-low)) * high);
            continue;
        }
        float *out = op->out + (row * op->panels + panel) * PANEL;
        store(out, op->finish == ADD ? load(out) + low : low);
        store(out + 8, op->finish == ADD ? load(out + 8) + high : high);
    }
}

static Split split_matmul(const void *arguments, Pass pass) {
    const Matmul *op = arguments;
    int64_t bytes = op->inputs / GROUP * sizeof(WeightGroup);
    return (Split){op->panels, ceil_div(24 << 10, bytes), ceil_div(1 << 20, bytes * ceil_div(pass.rows, 8))};
}

EXPORT const Kernel matmul = {split_matmul, run_matmul};
