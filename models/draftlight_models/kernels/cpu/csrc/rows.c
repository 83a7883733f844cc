/* Small operations on whole rows, between the matrix products. */
#include "activation.h"
#include "kernel.h"

typedef struct {
    float *residual;
    const float *in, *gain, *scale; /* the scale may be null */
    int64_t width, group;           /* each group of channels is normed by itself */
    double epsilon;
} AddNormed;

static void run_add_normed(const void *arguments, Pass pass, int64_t row, int thread) {
    const AddNormed *op = arguments;
    for (int64_t first = row * op->width; first < (row + 1) * op->width; first += op->group) {
        float inverse = inverse_rms(op->in + first, op->group, op->epsilon);
        for (int64_t i = 0; i < op->group; i += 8) {
            f32x8 sum = load(op->residual + first + i) + load(op->in + first + i) * inverse * load(op->gain + i);
            store(op->residual + first + i, op->scale ? sum * load(op->scale + i) : sum);
        }
    }
}

EXPORT const Kernel add_normed = {split_by_row, run_add_normed};

typedef struct {
    float *out;
    const float *in;
    const int64_t *slots; /* if given, `out` is a ring of `capacity` rows, and these are the rows' slots in it */
    int64_t capacity, out_width, in_width, first_output, first_input, count;
} CopyChannels;

static void run_copy_channels(const void *arguments, Pass pass, int64_t row, int thread) {
    const CopyChannels *op = arguments;
    float *out = op->out + (op->slots ? op->slots[row] % op->capacity : row) * op->out_width + op->first_output;
    const float *in = op->in + row * op->in_width + op->first_input;
    int64_t i = 0;
    for (; i + 8 <= op->count; i += 8) store(out + i, load(in + i));
    for (; i < op->count; i++) ((volatile float *)out)[i] = in[i]; /* volatile, or it becomes a call of memmove */
}

EXPORT const Kernel copy_channels = {split_by_row, run_copy_channels};

typedef struct {
    float *out;
    const float *in, *base, *offsets; /* as kernels/interface.py describes them */
    int64_t width, offsets_width, taps, group, side;
} ConvolveRows;

static void run_convolve_rows(const void *arguments, Pass pass, int64_t row, int thread) {
    const ConvolveRows *op = arguments;
    for (int64_t at = 0; at < op->width; at += 8) {
        f32x8 sum = op->side ? load(op->out + row * op->width + at) : splat(0);
        for (int64_t tap = 0; tap < op->taps && tap <= row; tap++) {
            int64_t place = (op->side * op->taps + tap) * op->width + at;
            float offset = op->offsets[row * op->offsets_width + place / op->group];
            sum += (load(op->base + place) + offset) * load(op->in + (row - tap) * op->width + at);
        }
        store(op->out + row * op->width + at, sum);
    }
}

EXPORT const Kernel convolve_rows = {split_by_row, run_convolve_rows};
