/* Which rows of a pass go to which experts. A row's choice of one expert is a pick. Picks are sorted by expert, so that
   each expert's weights are read once, for all of its rows. */
#pragma once
#include <stdint.h>

enum { MAX_ROWS = 64, MAX_ACTIVE = 16, MAX_EXPERTS = 1024, MAX_PICKS = MAX_ROWS * MAX_ACTIVE };

/* An expert that some rows have picked. */
typedef struct {
    int32_t expert, first_pick, picks;
} Batch;

typedef struct {
    int32_t num_batches, num_picks;
    Batch batches[MAX_PICKS];
    int32_t row_of[MAX_PICKS], batch_of[MAX_PICKS]; /* by pick */
    int32_t picks[MAX_ROWS][MAX_ACTIVE];            /* each row's, likeliest first; -1 if its expert is not held */
    float shares[MAX_ROWS][MAX_ACTIVE];
} Routes;

_Static_assert(sizeof(Routes) <= 32 << 10, "native.py allocates this much");
