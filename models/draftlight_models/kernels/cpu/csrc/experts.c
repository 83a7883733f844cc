/* The router of a mixture of experts, and the sum of their results. quantise.c and matmul.c follow its routes. */
#include "activation.h"
#include "kernel.h"
#include "line.h"
#include "routes.h"

enum { SCORED_TOGETHER = 4 };

/* The router stays in float32, since an error there would send a row to another expert. */
typedef struct {
    float *logits;                   /* [row][output] */
    const float *in, *router, *bias; /* the router holds the norm's gain; the bias may be null */
    int64_t width, outputs;
    double epsilon;
} Score;

INLINE float sum_of_lanes(Part v) {
    float sum = 0;
    for (int lane = 0; lane < PART_LANES; lane++) sum += v[lane];
    return sum;
}

static void run_score(const void *arguments, Pass pass, int64_t unit, int thread) {
    const Score *op = arguments;
    int64_t first = unit * SCORED_TOGETHER, last = op->outputs - 1;
    const Part *weights[SCORED_TOGETHER];
    for (int i = 0; i < SCORED_TOGETHER; i++)
        weights[i] = (const Part *)(op->router + (first + i < last ? first + i : last) * op->width);
    for (int64_t row = 0; row < pass.rows; row++) {
        const Part *in = (const Part *)(op->in + row * op->width);
        Part sums[SCORED_TOGETHER] = {0}, squares = {0};
        for (int64_t at = 0; at < op->width / PART_LANES; at++) {
            squares = part_multiply_add(in[at], in[at], squares);
            UNROLLED for (int i = 0; i < SCORED_TOGETHER; i++) sums[i] = part_multiply_add(in[at], weights[i][at], sums[i]);
        }
        float inverse = 1 / __builtin_sqrtf(sum_of_lanes(squares) / op->width + (float)op->epsilon);
        for (int i = 0; i < SCORED_TOGETHER && first + i <= last; i++)
            op->logits[row * op->outputs + first + i] = sum_of_lanes(sums[i]) * inverse + (op->bias ? op->bias[first + i] : 0);
    }
}

static Split split_score(const void *arguments, Pass pass) {
    return (Split){ceil_div(((const Score *)arguments)->outputs, SCORED_TOGETHER), 1, 8};
}

EXPORT const Kernel score_experts = {split_score, run_score};

typedef struct {
    Routes *routes;
    const float *logits, *scales; /* the scales multiply each expert's share, and may be null */
    const int32_t *places;        /* as ExpertWeights has them, or null */
    int64_t *uses;                /* counts each expert's picks, or is null */
    int64_t outputs, experts, active;
} Route;

/* Of equal logits the earlier wins. Whatever they are, NaN included, the experts are different and in range. */
static void choose_likeliest(int32_t *chosen, const float *logits, int64_t experts, int64_t active) {
    for (int64_t expert = 0; expert < experts; expert++) {
        int64_t place = expert < active ? expert : active;
        for (; place > 0 && logits[expert] > logits[chosen[place - 1]]; place--)
            if (place < active) chosen[place] = chosen[place - 1];
        if (place < active) chosen[place] = (int32_t)expert;
    }
}

static void share_out(float *shares, const int32_t *chosen, const float *logits, const Route *op) {
    float total = 0;
    for (int64_t i = 0; i < op->active; i++) total += shares[i] = exponential(part_splat(logits[chosen[i]] - logits[chosen[0]]))[0];
    for (int64_t i = 0; i < op->active; i++) shares[i] = shares[i] / total * (op->scales ? op->scales[chosen[i]] : 1);
}

/* It is one unit, since sorting the picks takes less time than a hand-over between threads. */
static void run_route(const void *arguments, Pass pass, int64_t unit, int thread) {
    const Route *op = arguments;
    Routes *routes = op->routes;
    int32_t counts[MAX_EXPERTS], batch_of[MAX_EXPERTS];
    for (int64_t expert = 0; expert < op->experts; expert++) counts[expert] = 0;
    for (int64_t row = 0; row < pass.rows; row++) {
        const float *logits = op->logits + row * op->outputs;
        choose_likeliest(routes->picks[row], logits, op->experts, op->active);
        share_out(routes->shares[row], routes->picks[row], logits, op);
        for (int64_t i = 0; i < op->active; i++) counts[routes->picks[row][i]]++;
    }
    routes->num_batches = routes->num_picks = 0;
    for (int32_t expert = 0; expert < op->experts; expert++) {
        if (!counts[expert]) continue;
        if (op->uses) op->uses[expert] += counts[expert];
        int32_t place = op->places ? op->places[expert] : expert;
        batch_of[expert] = place < 0 ? -1 : routes->num_batches++;
        if (place < 0) continue;
        routes->batches[batch_of[expert]] = (Batch){place, routes->num_picks, 0};
        routes->num_picks += counts[expert];
    }
    for (int32_t row = 0; row < pass.rows; row++)
        for (int64_t i = 0; i < op->active; i++) {
            int32_t index = batch_of[routes->picks[row][i]];
            routes->picks[row][i] = -1;
            if (index < 0) continue;
            int32_t pick = routes->picks[row][i] = routes->batches[index].first_pick + routes->batches[index].picks++;
            routes->row_of[pick] = row;
            routes->batch_of[pick] = index;
        }
}

static Split split_route(const void *arguments, Pass pass) { return (Split){1, 1, 1}; }

EXPORT const Kernel route = {split_route, run_route};

typedef struct {
    float *out;
    const Routes *routes;
    const float *results;         /* [pick][channel] */
    const float *elsewhere;       /* [row][rank][channel], for the experts that are not held */
    const float *shared, *logits; /* a shared expert's result or null; its gate is each row's last logit */
    int64_t width, outputs, active, adds;
} SumExperts;

/* A row's experts are summed in the order of its own choice, so no bit depends on another row. */
static void run_sum_experts(const void *arguments, Pass pass, int64_t row, int thread) {
    const SumExperts *op = arguments;
    float *out = op->out + row * op->width;
    float gate = sigmoid(part_splat(op->logits[(row + 1) * op->outputs - 1]))[0];
    const float *results[MAX_ACTIVE];
    for (int64_t i = 0; i < op->active; i++) {
        int64_t pick = op->routes->picks[row][i];
        results[i] = pick < 0 ? op->elsewhere + (row * op->active + i) * op->width : op->results + pick * op->width;
    }
    for (int64_t at = 0; at < op->width; at += 8) {
        f32x8 sum = op->shared ? gate * load(op->shared + row * op->width + at) : splat(0);
        for (int64_t i = 0; i < op->active; i++) sum += op->routes->shares[row][i] * load(results[i] + at);
        store(out + at, op->adds ? load(out + at) + sum : sum);
    }
}

EXPORT const Kernel sum_experts = {split_by_row, run_sum_experts};

typedef struct {
    float *out; /* [row][rank][channel]; zeros for an expert that is not held */
    const Routes *routes;
    const float *results;
    int64_t width, active;
} UnsortPicks;

static void run_unsort_picks(const void *arguments, Pass pass, int64_t row, int thread) {
    const UnsortPicks *op = arguments;
    for (int64_t i = 0; i < op->active; i++) {
        int64_t pick = op->routes->picks[row][i];
        float *out = op->out + (row * op->active + i) * op->width;
        for (int64_t at = 0; at < op->width; at += 8) store(out + at, pick < 0 ? splat(0) : load(op->results + pick * op->width + at));
    }
}

EXPORT const Kernel unsort_picks = {split_by_row, run_unsort_picks};
