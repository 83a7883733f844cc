/* Runs a decoded kernel's blocks, one after another. It models no timing, and global memory is coherent at once. */
#include "warp.h"

#include "arithmetic.h"
#include "memory.h"
#include "collective.h"

INSTRUCTION(bra) {
    int target = OPERAND(0)[0];
    if (warp->on == warp->active) {
        warp->line = target;
    } else {
        EACH_LANE_ON warp->resume[lane] = target;
        warp->active &= ~warp->on;
    }
}

INSTRUCTION(ret) { warp->live &= ~warp->on, warp->active &= ~warp->on; }
INSTRUCTION(bar) { need_every_lane(warp), warp->is_waiting = 1; }
INSTRUCTION(bar_warp) { need_every_lane(warp); }

/* Lanes that have parted meet again, since those at the earliest line always go first. */
static void choose_lanes(Warp *warp) {
    int earliest = INT32_MAX;
    EACH_LANE {
        if (warp->active >> lane & 1) warp->resume[lane] = warp->line;
        if (warp->live >> lane & 1 && warp->resume[lane] < earliest) earliest = warp->resume[lane];
    }
    warp->line = earliest;
    warp->active = 0;
    EACH_LANE warp->active |= warp->live & (uint32_t)(warp->resume[lane] == earliest) << lane;
}

static void run_to_barrier(Warp *warp, const Instruction *code) {
    for (warp->is_waiting = 0; warp->live && !warp->is_waiting;) {
        if (warp->active != warp->live) choose_lanes(warp);
        const Instruction *instruction = &code[warp->line++];
        warp->on = warp->active;
        if (instruction->guard != SINK) {
            uint32_t is_set = 0;
            EACH_LANE is_set |= (warp->registers[instruction->guard][lane] & 1) << lane;
            warp->on &= instruction->guard_value ? is_set : ~is_set;
        }
        if (warp->on) instruction->run(warp, instruction);
    }
}

static void run_block(Launch *launch, const Instruction *code, Warp *warps, int num_warps) {
    memset(launch->shared, 0xFF, launch->shared_size); /* NaN in every float type */
    memset(launch->copiers, 0, launch->shared_size);
    for (Warp *warp = warps; warp < warps + num_warps; warp++) {
        warp->live = warp->active = ~0u;
        warp->line = warp->groups_committed = warp->num_copies = 0;
    }
    for (uint32_t live = 1; live;) {
        memset(launch->readers, 0, launch->shared_size);
        memset(launch->writers, 0, launch->shared_size);
        live = 0;
        for (Warp *warp = warps; warp < warps + num_warps; warp++) run_to_barrier(warp, code), live |= warp->live;
    }
}

/* `blocks` holds each block's x, y and z. Returns what went wrong and sets `faulty_line`, or else returns NULL. */
const char *run_grid(const Instruction *code, const Bits *initial, int64_t num_registers, const int64_t *blocks,
                     int64_t num_blocks, int64_t num_warps, int64_t shared_size, Range *tensors,
                     int64_t num_tensors, int64_t *faulty_line) {
    static Warp warps[MOST_WARPS];
    static Launch launch;
    if (num_warps > MOST_WARPS) return "more warps than the emulator holds";
    Register *registers = aligned_alloc(sizeof(Register), num_warps * num_registers * sizeof(Register));
    uint8_t *shared = malloc(4 * shared_size);
    launch = (Launch){tensors, num_tensors, shared_size,
                      shared, shared + shared_size, shared + 2 * shared_size, shared + 3 * shared_size};
    for (int index = 0; index < num_warps; index++) {
        Warp *warp = &warps[index];
        warp->launch = &launch;
        warp->bit = 1 << index;
        warp->registers = registers + index * num_registers;
        for (int64_t number = 0; number < num_registers; number++) EACH_LANE warp->registers[number][lane] = initial[number];
        EACH_LANE warp->registers[THREAD][lane] = index * LANES + lane, warp->registers[LANE][lane] = lane;
    }
    if (!setjmp(launch.on_fault)) {
        for (const int64_t *block = blocks; block < blocks + 3 * num_blocks; block += 3) {
            for (Warp *warp = warps; warp < warps + num_warps; warp++)
                for (int axis = 0; axis < 3; axis++) EACH_LANE warp->registers[BLOCK + axis][lane] = block[axis];
            run_block(&launch, code, warps, num_warps);
        }
    }
    free(registers), free(shared);
    *faulty_line = launch.faulty_line;
    return launch.fault;
}
