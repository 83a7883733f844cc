/* int8 or int4 weights times int8 activations. Each weight is loaded once and stays in a register for every row. */
#include "dot.h"
#include "kernel.h"

enum { MAX_ROWS = 64, MAX_STREAMS = 4, PREFETCH_BYTES = 544 };
enum { STORE, ADD, GATE };

typedef struct {
    float *out;
    const ActivationBlock *in;
    const float *units; /* [row] */
    const void *matrix;
    int64_t inputs, panels, streams, bits, finish;
} Matmul;

INLINE void add_group(Line *sums, const WeightGroup *group, const ActivationBlock *in, int64_t rows, int bits) {
    Line scales = line_from_half(group->scales);
    UNROLLED for (int at = 0; at < group_bytes(bits); at += 64) __builtin_prefetch((const char *)group + PREFETCH_BYTES + at);
    UNROLLED for (int b = 0; b < GROUP / BLOCK; b++, in += rows) {
        Block block = load_block(group->levels + b * block_bytes(bits), bits);
        for (int64_t row = 0; row < rows; row++) {
            Line whole = dot(&block, in + row);
            UNROLLED for (int i = 0; i < PARTS; i++)
                sums[row].parts[i] = part_multiply_add(whole.parts[i], scales.parts[i], sums[row].parts[i]);
        }
    }
}

INLINE void finish_panel(const Matmul *op, const Line *sums, int64_t panel, int64_t rows) {
    for (int64_t row = 0; row < rows; row++) {
        const float *line = (const float *)&sums[row];
        f32x8 low = load(line) * op->units[row], high = load(line + 8) * op->units[row];
        if (op->finish == GATE) { /* the panel holds 8 gate channels and their 8 up channels */
            store(op->out + (row * op->panels + panel) * 8, low / (1.0f + exponential(-low)) * high);
            continue;
        }
        float *out = op->out + (row * op->panels + panel) * PANEL;
        store(out, op->finish == ADD ? load(out) + low : low);
        store(out + 8, op->finish == ADD ? load(out + 8) + high : high);
    }
}

/* One unit is a few panels that lie far apart, read in step: a core gets a quarter more out of memory from four
   streams than from one. The next unit carries each stream on. */
INLINE void run_panels(const Matmul *op, int64_t first, int64_t rows, int bits) {
    int64_t groups = op->inputs / GROUP, apart = ceil_div(op->panels, op->streams);
    int64_t count = ceil_div(op->panels - first, apart);
    Line sums[MAX_STREAMS * MAX_ROWS] __attribute__((aligned(64)));
    for (int64_t i = 0; i < count * rows; i++) sums[i] = (Line){0};
    for (int64_t g = 0; g < groups; g++)
        for (int64_t s = 0; s < count; s++) {
            const WeightGroup *group = group_at(op->matrix, (first + s * apart) * groups + g, bits);
            add_group(sums + s * rows, group, op->in + g * (GROUP / BLOCK) * rows, rows, bits);
        }
    for (int64_t s = 0; s < count; s++) finish_panel(op, sums + s * rows, first + s * apart, rows);
}

static void run_matmul(const void *arguments, Pass pass, int64_t unit, int thread) {
    const Matmul *op = arguments;
    if (op->bits == 8) run_panels(op, unit, pass.rows, 8);
    else run_panels(op, unit, pass.rows, 4);
}

static Split split_matmul(const void *arguments, Pass pass) {
    const Matmul *op = arguments;
    int64_t bytes = op->streams * (op->inputs / GROUP) * group_bytes(op->bits);
    int64_t most = ceil_div(4 << 20, bytes * ceil_div(pass.rows, 4));
    return (Split){ceil_div(op->panels, op->streams), ceil_div(24 << 10, bytes), most};
}

EXPORT const Kernel matmul = {split_matmul, run_matmul};
