/* Rows of floats to int8 activations, with an RMS norm on the way. */
#include "dot.h"
#include "kernel.h"
#include "routes.h"

typedef struct {
    Activations *out; /* [group][row] */
    float *units;     /* [row] */
    const float *in;
    const float *gain; /* of an RMS norm to apply first, or null */
    const Routes *routes; /* if given, `out` has each batch's picks in turn */
    int64_t width, reads_picks; /* whether `in` has a row for each pick too */
    double epsilon;
} Quantise;

static float mean_square(const float *in, int64_t width) {
    f32x8 squares = splat(0);
    for (int64_t i = 0; i < width; i += 16) squares += load(in + i) * load(in + i) + load(in + i + 8) * load(in + i + 8);
    return sum_of(squares) / width;
}

static void run_quantise(const void *arguments, Pass pass, int64_t row, int thread) {
    const Quantise *op = arguments;
    const Routes *routes = op->routes;
    const float *in = op->in + (routes && !op->reads_picks ? routes->row_of[row] : row) * op->width;
    Batch batch = routes ? routes->batches[routes->batch_of[row]] : (Batch){0, 0, (int32_t)pass.rows};
    Activations *out = op->out + batch.first_pick * (op->width / GROUP) + row - batch.first_pick;
    float unit = round_row(out, batch.picks, (Row){in, op->gain, op->width});
    op->units[row] = op->gain ? unit / __builtin_sqrtf(mean_square(in, op->width) + (float)op->epsilon) : unit;
}

static Split split_quantise(const void *arguments, Pass pass) {
    const Quantise *op = arguments;
    return (Split){op->routes ? op->routes->num_picks : pass.rows, ceil_div(4096, op->width), 32};
}

EXPORT const Kernel quantise = {split_quantise, run_quantise};
