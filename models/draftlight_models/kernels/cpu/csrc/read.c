/* Reads memory and does next to nothing with it. No kernel can get through the same bytes faster. */
#include "kernel.h"
#include "simd.h"

enum { UNIT_BYTES = 32 << 10, STEP_BYTES = 512, CACHE_LINE = 64 };

typedef struct {
    int64_t *sums; /* [thread][8]: each thread adds what it reads to its first entry */
    const char *data;
    int64_t bytes, streams;
} Read;

static int64_t stream_bytes(const Read *op) { return ceil_div(op->bytes, op->streams * STEP_BYTES) * STEP_BYTES; }

/* As in matmul.c, a unit reads distant streams in step. One byte of a cache line brings all of it in. */
static void run_read(const void *arguments, Pass pass, int64_t unit, int thread) {
    const Read *op = arguments;
    int64_t apart = stream_bytes(op), first = unit * UNIT_BYTES, sum = 0;
    for (int64_t step = first; step < first + UNIT_BYTES && step < apart; step += STEP_BYTES)
        for (int64_t start = step; start < op->bytes; start += apart)
            for (int64_t at = start; at < start + STEP_BYTES && at < op->bytes; at += CACHE_LINE) {
                prefetch(op->data + at + PREFETCH_BYTES);
                sum += *(const uint8_t *)(op->data + at);
            }
    op->sums[8 * thread] += sum;
}

static Split split_read(const void *arguments, Pass pass) {
    return (Split){ceil_div(stream_bytes(arguments), UNIT_BYTES), 1, 32};
}

EXPORT const Kernel read_memory = {split_read, run_read};
