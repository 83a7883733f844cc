/* int8 or int4 weights times int8 activations. Each weight is loaded once and stays in a register for every row. */
#include "dot.h"
#include "kernel.h"

enum { MAX_ROWS = 64, PREFETCH_BYTES = 2048 };
enum { STORE, ADD, GATE };

typedef struct {
    float *out;
    const ActivationBlock *in;
    const float *units; /* [row] */
    const void *matrix;
    int64_t inputs, panels, bits, finish;
} Matmul;

INLINE void sum_panel(Line *sums, const Matmul *op, int64_t panel, int64_t rows, int bits) {
    int64_t groups = op->inputs / GROUP;
    const ActivationBlock *in = op->in;
    for (int64_t row = 0; row < rows; row++) sums[row] = (Line){0};
    for (int64_t g = 0; g < groups; g++) {
        const WeightGroup *group = group_at(op->matrix, panel * groups + g, bits);
        Line scales = line_from_half(group->scales);
        UNROLLED for (int b = 0; b < GROUP / BLOCK; b++, in += rows) {
            const uint8_t *levels = group->levels + b * block_bytes(bits);
            UNROLLED for (int at = 0; at < block_bytes(bits) + 64 * b; at += 64) __builtin_prefetch(levels + PREFETCH_BYTES + at);
            Block block = load_block(levels, bits);
            for (int64_t row = 0; row < rows; row++) {
                Line whole = dot(&block, in + row);
                UNROLLED for (int i = 0; i < PARTS; i++)
                    sums[row].parts[i] = part_multiply_add(whole.parts[i], scales.parts[i], sums[row].parts[i]);
            }
        }
    }
}

/* A constant number of rows keeps their sums in registers. The order of each sum is the same either way. */
INLINE void sum_rows(Line *sums, const Matmul *op, int64_t panel, int64_t rows, int bits) {
    Line only;
    if (rows > 1) return sum_panel(sums, op, panel, rows, bits);
    sum_panel(&only, op, panel, 1, bits);
    sums[0] = only;
}

static void run_matmul(const void *arguments, Pass pass, int64_t panel, int thread) {
    const Matmul *op = arguments;
    Line sums[MAX_ROWS] __attribute__((aligned(64)));
    if (op->bits == 8) sum_rows(sums, op, panel, pass.rows, 8);
    else sum_rows(sums, op, panel, pass.rows, 4);

    for (int64_t row = 0; row < pass.rows; row++) {
        f32x8 low = load((float *)&sums[row]) * op->units[row], high = load((float *)&sums[row] + 8) * op->units[row];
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
    int64_t bytes = op->inputs / GROUP * group_bytes(op->bits);
    return (Split){op->panels, ceil_div(24 << 10, bytes), ceil_div(1 << 20, bytes * ceil_div(pass.rows, 8))};
}

EXPORT const Kernel matmul = {split_matmul, run_matmul};
