/* The inner loop of attention: weighted sums of a cache's lines, for a tile of queries. */
#pragma once
#include "line.h"

/* A tile is the queries that share a reading of the cache. native.py leaves room for the larger tile. */
enum { TILE = PARTS == 1 ? 12 : 6, REGISTER_LINES = PARTS == 1 ? 24 : 6 };
enum { PREFETCH_LINES = 48, PREFETCH_RUNS = 4 };

/* Several runs of lines, each of which gives one line of each query's output. */
typedef struct {
    const uint16_t *first;
    int64_t count, length, apart; /* the runs, the lines in each, and the cells from one's start to the next's */
    int resumes;                  /* whether the sums go on from what `out` holds */
} Runs;

/* With levels, a factor's bits are two int16, and a sum's are an int32. */
INLINE Part part_from_cells(const uint16_t *cells, int has_levels) {
    return has_levels ? (Part)shorts_from_bytes((const int8_t *)cells) : part_from_half(cells);
}

INLINE Part add_weighted(Part sum, Part cells, const float *factor, int has_levels) {
    if (has_levels) return (Part)add_pair_products((Ints)sum, (Shorts)cells, (Shorts)ints_splat(*(const int32_t *)factor));
    return part_multiply_add(part_splat(*factor), cells, sum);
}

/* out[q][16 * r ..] = the sum over i of factors[q][i] * line i of run r. One query's sum is a chain of dependent
   additions, so as many runs go in step as the registers hold. That changes no sum's order. */
INLINE void sum_runs(int queries, float *const *out, float *const *factors, Runs runs, int has_levels) {
    int in_step = 4 * queries <= REGISTER_LINES ? 4 : 2 * queries <= REGISTER_LINES ? 2 : 1;
    /* Short runs follow one another, so what comes next is a later step's. */
    int64_t ahead = runs.apart == runs.length * LINE ? PREFETCH_RUNS * runs.apart : PREFETCH_LINES * LINE;
    for (int64_t first = 0; first < runs.count; first += in_step) {
        Part sums[TILE][4 * PARTS], lines[4 * PARTS];
        int64_t run[4];
        UNROLLED for (int i = 0; i < in_step * PARTS; i++) {
            run[i / PARTS] = first + i / PARTS < runs.count ? first + i / PARTS : first; /* one past the end repeats the first */
            UNROLLED for (int q = 0; q < queries; q++)
                sums[q][i] = runs.resumes ? ((Part *)out[q])[run[i / PARTS] * PARTS + i % PARTS] : (Part){0};
        }
        for (int64_t at = 0; at < runs.length; at++) {
            UNROLLED for (int i = 0; i < in_step * PARTS; i++) {
                const uint16_t *line = runs.first + run[i / PARTS] * runs.apart + at * LINE;
                if (i % PARTS == 0) prefetch(line + ahead);
                lines[i] = part_from_cells(line + i % PARTS * PART_LANES, has_levels);
            }
            UNROLLED for (int q = 0; q < queries; q++)
                UNROLLED for (int i = 0; i < in_step * PARTS; i++)
                    sums[q][i] = add_weighted(sums[q][i], lines[i], factors[q] + at, has_levels);
        }
        UNROLLED for (int q = 0; q < queries; q++)
            UNROLLED for (int i = 0; i < in_step * PARTS; i++) ((Part *)out[q])[run[i / PARTS] * PARTS + i % PARTS] = sums[q][i];
    }
}

/* Constants let the compiler keep the sums in registers. */
static __attribute__((noinline)) void sum_runs_for(int queries, float *const *out, float *const *factors, Runs runs, int has_levels) {
#define CASE(n) \
    if (queries == n && n <= TILE) has_levels ? sum_runs(n, out, factors, runs, 1) : sum_runs(n, out, factors, runs, 0);
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
}
