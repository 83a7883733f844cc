/* Packed weights times int8 activations. Each weight comes from memory once, for all rows. */
#include "activation.h"
#include "kernel.h"
#include "routes.h"
#include "tile.h"

enum { MAX_STREAMS = 4 };
/* How a product reaches `out`. With a gate, the product is scaled by the activation of what was there. With
   GELU_TIMES it is the other way round. */
enum { STORE, ADD, SILU_GATE, GELU_GATE, CLAMPED_GATE, GELU_TIMES, SOFT_CAP };

typedef struct {
    float *out; /* [row][out_width]; the matrix's channels begin at `first_output` */
    const Activations *in;
    const float *units; /* [row] */
    const char *matrix;
    const void *codebook; /* the format's table or grid, or null */
    const int64_t *chosen; /* a count and that many panels, which alone are computed; or null for all */
    const float *bias;     /* or null */
    const Routes *routes;  /* if given, the matrix and the bias hold many experts, and `panels` counts one's */
    int64_t format, inputs, panels, streams, out_width, first_output, finish;
    double cap;
} Matmul;

static int64_t panel_count(const Matmul *op) { return op->chosen ? op->chosen[0] : op->panels; }

/* One unit is a few panels that lie far apart, read in step: a core gets more out of memory from several streams
   than from one. The next unit carries each stream on. */
static int64_t unit_count(const Matmul *op) {
    return ceil_div(panel_count(op), ceil_div(op->streams, TILE_PANELS) * TILE_PANELS);
}

INLINE void add_panels(Totals *totals, const char *const *panels, int64_t tiles, const Matmul *op, int64_t rows,
                       Format format) {
    const Activations *in = op->in;
    const void *codebook = op->codebook;
    int64_t groups = op->inputs / GROUP;
    for (int64_t g = 0; g < groups; g++, in += rows)
        for (int64_t tile = 0; tile < tiles; tile++) {
            Group group[TILE_PANELS];
            UNROLLED for (int i = 0; i < TILE_PANELS; i++) {
                group[i] = group_at(panels[tile * TILE_PANELS + i], g, format);
                UNROLLED for (int at = 0; at < group_bytes(format) + header_bytes(format); at += LINE_BYTES)
                    prefetch(group[i].multipliers + PREFETCH_BYTES + at);
            }
            add_groups(totals + tile * rows, group, codebook, in, rows, format);
        }
}

#define FORMAT_FUNCTION(name, ...) \
    static void add_##name(Totals *totals, const char *const *panels, int64_t tiles, const Matmul *op, int64_t rows) { \
        add_panels(totals, panels, tiles, op, rows, FORMATS[name]); \
    }
#define FORMAT_POINTER(name, ...) add_##name,
EACH_FORMAT(FORMAT_FUNCTION)
static __typeof__(add_Q8_0) *const ADD_PANELS[] = {EACH_FORMAT(FORMAT_POINTER)};

INLINE float *panel_out(const Matmul *op, int64_t row, int64_t panel) {
    return op->out + row * op->out_width + op->first_output + panel * PANEL;
}

static void finish_panel(const Matmul *restrict op, const Totals *totals, int place_in_tile, int64_t panel, int64_t rows) {
    for (int64_t row = 0; row < rows; row++) {
        float unit = op->units[row] * level_unit(FORMATS[op->format]);
        for (int part = 0; part < PARTS; part++) {
            float *out = panel_out(op, row, panel) + part * PART_LANES;
            Part product = totals[row].parts[place_in_tile * PARTS + part] * unit;
            if (op->bias) product += part_load(op->bias + op->first_output + panel * PANEL + part * PART_LANES);
            if (op->finish == ADD) product += part_load(out);
            if (op->finish == SILU_GATE) product *= silu(part_load(out));
            if (op->finish == GELU_GATE) product *= gelu(part_load(out));
            if (op->finish == CLAMPED_GATE) product = clamped_gate(part_load(out), product);
            if (op->finish == GELU_TIMES) product = gelu(product) * part_load(out);
            if (op->finish == SOFT_CAP) product = soft_cap(product, (float)op->cap);
            part_store(out, product);
        }
    }
}

static void multiply(const Matmul *op, int64_t rows, int64_t unit) {
    int64_t indices[MAX_STREAMS], count = 0, apart = unit_count(op);
    const char *panels[MAX_STREAMS] = {0};
    for (int64_t i = unit; i < panel_count(op); i += apart, count++) {
        indices[count] = op->chosen ? op->chosen[1 + i] : i;
        panels[count] = op->matrix + indices[count] * panel_bytes(FORMATS[op->format], op->inputs);
    }
    if (count % TILE_PANELS) panels[count] = panels[count - 1]; /* fills the tile; its results are dropped */

    Totals totals[MAX_STREAMS / TILE_PANELS * MAX_ROWS] __attribute__((aligned(LINE_BYTES)));
    int64_t tiles = ceil_div(count, TILE_PANELS);
    for (int64_t i = 0; i < tiles * rows; i++) totals[i] = (Totals){0};
    for (int64_t i = 0; i < count; i++)
        for (int64_t row = 0; row < rows; row++) prefetch_far(panel_out(op, row, indices[i]));
    ADD_PANELS[op->format](totals, panels, tiles, op, rows);
    for (int64_t i = 0; i < count; i++) finish_panel(op, totals + i / TILE_PANELS * rows, i % TILE_PANELS, indices[i], rows);
}

static void run_matmul(const void *arguments, Pass pass, int64_t unit, int thread) {
    Matmul op = *(const Matmul *)arguments;
    Batch batch = op.routes ? op.routes->batches[unit / unit_count(&op)] : (Batch){0, 0, (int32_t)pass.rows};
    op.matrix += batch.expert * op.panels * panel_bytes(FORMATS[op.format], op.inputs);
    if (op.bias) op.bias += batch.expert * op.panels * PANEL;
    op.in += batch.first_pick * (op.inputs / GROUP);
    op.units += batch.first_pick;
    op.out += batch.first_pick * op.out_width;
    multiply(&op, batch.picks, unit % unit_count(&op));
}

static Split split_matmul(const void *arguments, Pass pass) {
    const Matmul *op = arguments;
    int64_t batches = op->routes ? op->routes->num_batches : 1;
    if (!batches) return (Split){0, 1, 1};
    int64_t rows = op->routes ? ceil_div(op->routes->num_picks, batches) : pass.rows;
    int64_t bytes = op->streams * panel_bytes(FORMATS[op->format], op->inputs);
    int64_t most = ceil_div(4 << 20, bytes * ceil_div(rows, 4));
    return (Split){batches * unit_count(op), ceil_div(24 << 10, bytes), most};
}

EXPORT const Kernel matmul = {split_matmul, run_matmul};
