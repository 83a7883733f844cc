/* Rows of a packed embedding, back to floats. */
#include "formats.h"
#include "kernel.h"

typedef struct {
    float *out;
    const char *table;
    const void *codebook;
    const int64_t *tokens;
    int64_t format, width;
    double scale;
} Embed;

static void run_embed(const void *arguments, Pass pass, int64_t row, int thread) {
    const Embed *op = arguments;
    Format format = FORMATS[op->format];
    const char *panel = op->table + op->tokens[row] / PANEL * panel_bytes(format, op->width);
    int part = op->tokens[row] % PANEL / PART_LANES, lane = op->tokens[row] % PART_LANES;
    float *out = op->out + row * op->width, unit = level_unit(format);
    for (int64_t g = 0; g < op->width / GROUP; g++) {
        Group group = group_at(panel, g, format);
        Factors factors = unpack_factors(group, part, format);
        for (int quad = 0; quad < QUADS; quad++) {
            uint32_t levels = ((Ints)unpack_levels(group.levels, op->codebook, quad, part, format))[lane];
            int half = format.is_split ? quad / HALF_QUADS : 0;
            float scale = factors.scale[half][lane], minimum = factors.minimum[half][lane];
            for (int i = 0; i < 4; i++) {
                int level = levels >> 8 * i & 255;
                float weight = format.has_minimum ? scale * level + minimum : scale * ((level - 128) * unit);
                *out++ = weight * (float)op->scale;
            }
        }
    }
}

EXPORT const Kernel embed = {split_by_row, run_embed};
