/* Replays a recorded list of kernel calls on several threads.

   Threads claim units from the current call, and whoever finishes its last unit opens the next call. No
   thread ever waits for a particular other one to arrive, so one that is descheduled or asleep holds up only
   the units it has claimed. The threads themselves are Python's. */
#include "kernel.h"
#include "system.h"
#include <stdatomic.h>

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

enum { SPINS_BEFORE_NAPS = 10000, NAPS_BEFORE_LEAVING = 100 };

typedef struct {
    const Kernel *kernel;
    int64_t arguments[25];
} Call;

typedef struct {
    _Atomic int64_t unclaimed, unfinished, fewest, most, running;
    /* Stable while the reader holds a claim. */
    const Call *call, *end;
    Pass pass;
    int64_t units, threads;
} Pool;

EXPORT int64_t pool_bytes(void) { return sizeof(Pool); }
EXPORT void pool_init(Pool *pool, int64_t threads) { pool->threads = threads; }

static void open_call(Pool *pool, const Call *call) {
    Split split = {0, 0, 0};
    while (call != pool->end && !(split = call->kernel->split(call->arguments, pool->pass)).units) call++;
    if (call == pool->end) {
        atomic_store(&pool->running, 0);
        return;
    }
    pool->call = call;
    pool->units = split.units;
    atomic_store_explicit(&pool->fewest, split.fewest, memory_order_relaxed);
    atomic_store_explicit(&pool->most, split.most, memory_order_relaxed);
    atomic_store_explicit(&pool->unfinished, split.units, memory_order_relaxed);
    atomic_store_explicit(&pool->unclaimed, split.units, memory_order_release);
}

/* Claims and runs some units; false if there were none. Claims shrink as a call runs out, which keeps memory
   streams long at the start and the threads level at the end. */
static int work(Pool *pool, int thread) {
    int64_t left = atomic_load(&pool->unclaimed), count;
    do {
        if (left == 0) return 0;
        int64_t fewest = pool->fewest, most = pool->most;
        count = ceil_div(left, pool->threads + 1);
        if (count > most) count = most;
        if (count < fewest) count = fewest;
        if (count > left) count = left;
    } while (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - count));

    const Call *call = pool->call;
    Pass pass = pool->pass;
    int64_t first = pool->units - left;
    for (int64_t unit = first; unit < first + count; unit++) call->kernel->run(call->arguments, pass, unit, thread);
    if (atomic_fetch_sub(&pool->unfinished, count) == count) open_call(pool, call + 1);
    return 1;
}

static int64_t work_or_wait(Pool *pool, int thread, int64_t idle) {
    if (work(pool, thread)) return 0;
    if (idle < SPINS_BEFORE_NAPS) relax();
    else give_way();
    return idle + 1;
}

EXPORT void pool_run(Pool *pool, const Call *calls, int64_t count, int64_t rows, int64_t length) {
    pool->end = calls + count;
    pool->pass = (Pass){rows, length};
    atomic_store(&pool->running, 1);
    open_call(pool, calls);
    for (int64_t idle = 0; atomic_load(&pool->running);) idle = work_or_wait(pool, 0, idle);
}

/* Helps with whatever runs, and returns once the pool has been quiet for some milliseconds. */
EXPORT void pool_help(Pool *pool, int64_t thread) {
    for (int64_t idle = 0; idle < SPINS_BEFORE_NAPS + NAPS_BEFORE_LEAVING || atomic_load(&pool->running);)
        idle = work_or_wait(pool, (int)thread, idle);
}
