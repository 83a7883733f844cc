/* Moves a tree's accepted slots together, in the cache that attention.c describes. */
#include "kernel.h"
#include "line.h"

typedef struct {
    uint16_t *keys, *values;
    const int64_t *sources; /* rising, and none before its destination; `pass.rows` counts them */
    int64_t start, kv_heads, head_dim, capacity;
} Move;

static void run_move(const void *arguments, Pass pass, int64_t kv_head, int thread) {
    const Move *op = arguments;
    int64_t dim = op->head_dim;
    uint16_t *keys = op->keys + kv_head * op->capacity * dim, *values = op->values + kv_head * op->capacity * dim;
    for (int64_t i = 0; i < pass.rows; i++) {
        int64_t from = op->sources[i] % op->capacity, to = (op->start + i) % op->capacity;
        for (int64_t d = 0; d < dim && from != to; d++) {
            keys[(to / LINE * dim + d) * LINE + to % LINE] = keys[(from / LINE * dim + d) * LINE + from % LINE];
            uint16_t *column = values + d / LINE * op->capacity * LINE + d % LINE;
            column[to * LINE] = column[from * LINE];
        }
    }
}

static Split split_move(const void *arguments, Pass pass) { return (Split){((const Move *)arguments)->kv_heads, 8, 32}; }

EXPORT const Kernel move_slots = {split_move, run_move};
