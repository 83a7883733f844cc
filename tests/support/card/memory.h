/* Loads and stores. Each is checked for its bounds and alignment, and in shared memory for a missing barrier. */

static inline uint8_t *global_at(Warp *warp, uint64_t address, int size) {
    const Launch *launch = warp->launch;
    if (address % size) fail(warp, "a misaligned address");
    for (Range *tensor = launch->tensors; tensor < launch->tensors + launch->num_tensors; tensor++) {
        if (tensor->start <= address && address < tensor->end && size <= tensor->end - address) {
            tensor->bytes_touched += size;
            return (uint8_t *)address;
        }
    }
    fail(warp, "an address outside every tensor");
}

static inline void check_shared(Warp *warp, uint32_t address, int size) {
    if (address % size) fail(warp, "a misaligned address");
    if (address > warp->launch->shared_size - size) fail(warp, "an address outside shared memory");
}

static inline uint8_t any_of(const uint8_t *warps, int size) {
    uint8_t all = 0;
    for (int byte = 0; byte < size; byte++) all |= warps[byte];
    return all;
}

static inline const uint8_t *read_shared(Warp *warp, uint32_t address, int size) {
    Launch *launch = warp->launch;
    check_shared(warp, address, size);
    uint8_t *readers = launch->readers + address, bit = warp->bit;
    if (any_of(launch->copiers + address, size)) fail(warp, "a read of shared memory before its cp.async was awaited");
    if (any_of(launch->writers + address, size) & ~bit)
        fail(warp, "a read of shared memory that another warp wrote, with no barrier between");
    for (int byte = 0; byte < size; byte++) readers[byte] |= bit;
    return launch->shared + address;
}

/* Warps that hold the same values all store them, which is harmless in any order. */
static inline void write_shared(Warp *warp, uint32_t address, const uint8_t *bytes, int size, uint8_t *marks) {
    Launch *launch = warp->launch;
    check_shared(warp, address, size);
    uint8_t bit = warp->bit, others = any_of(launch->readers + address, size);
    others |= any_of(launch->writers + address, size) | any_of(launch->copiers + address, size);
    if (others & ~bit && memcmp(launch->shared + address, bytes, size))
        fail(warp, "a write to shared memory that another warp uses, with no barrier between");
    memcpy(launch->shared + address, bytes, size);
    for (int byte = 0; byte < size; byte++) marks[address + byte] |= bit;
}

static inline void write_global(Warp *warp, uint64_t address, const uint8_t *bytes, int size) {
    memcpy(global_at(warp, address, size), bytes, size);
}

#define STORE_IN_SHARED(warp, address, bytes, size) write_shared(warp, address, bytes, size, warp->launch->writers)

/* A load's address is its last operand, and a store's its first. */
#define ACCESSES(SPACE, T, type, read, write) \
    INSTRUCTION(ld_##SPACE##_##T) { \
        int count = instruction->count - 1; \
        EACH_LANE_ON { \
            const type *values = (type *)read(warp, OPERAND(count)[lane] + instruction->offsets[0], count * sizeof(type)); \
            for (int index = 0; index < count; index++) OPERAND(index)[lane] = values[index]; \
        } \
    } \
    INSTRUCTION(st_##SPACE##_##T) { \
        int count = instruction->count - 1; \
        type values[4]; \
        EACH_LANE_ON { \
            for (int index = 0; index < count; index++) values[index] = OPERAND(1 + index)[lane]; \
            write(warp, OPERAND(0)[lane] + instruction->offsets[0], (uint8_t *)values, count * sizeof(type)); \
        } \
    }
#define BOTH_SPACES(T, type) \
    ACCESSES(global, T, type, global_at, write_global) ACCESSES(shared, T, type, read_shared, STORE_IN_SHARED)
BOTH_SPACES(u8, uint8_t) BOTH_SPACES(u16, uint16_t) BOTH_SPACES(u32, uint32_t) BOTH_SPACES(u64, uint64_t)
BOTH_SPACES(s8, int8_t) BOTH_SPACES(s16, int16_t) BOTH_SPACES(s32, int32_t)

INSTRUCTION(atom_global_add_u32) {
    EACH_LANE_ON {
        uint32_t *counter = (uint32_t *)global_at(warp, OPERAND(1)[lane] + instruction->offsets[0], 4), old = *counter;
        *counter += OPERAND(2)[lane];
        OPERAND(0)[lane] = old;
    }
}

/* A copy lands at some time before its group is awaited. Until then, nobody may read its place. */
INSTRUCTION(cp_async_shared_global) {
    int size = OPERAND(2)[0];
    EACH_LANE_ON {
        uint8_t bytes[16] = {0};
        uint32_t address = OPERAND(0)[lane] + instruction->offsets[0];
        uint32_t real = instruction->count > 3 ? u32(OPERAND(3)[lane]) : size;
        if (real) memcpy(bytes, global_at(warp, OPERAND(1)[lane] + instruction->offsets[1], size), real);
        write_shared(warp, address, bytes, size, warp->launch->copiers);
        if (warp->num_copies == MOST_COPIES) fail(warp, "more copies in flight than the emulator holds");
        warp->copies[warp->num_copies++] = (Copy){address, size, warp->groups_committed};
    }
}

INSTRUCTION(cp_async_commit_group) { warp->groups_committed++; }

INSTRUCTION(cp_async_wait_group) {
    uint8_t *copiers = warp->launch->copiers, *writers = warp->launch->writers, bit = warp->bit;
    uint32_t landed = 0;
    for (; landed < warp->num_copies; landed++) {
        Copy copy = warp->copies[landed];
        if (copy.group + OPERAND(0)[0] >= warp->groups_committed) break;
        for (uint32_t at = copy.address; at < copy.address + copy.size; at++) copiers[at] &= ~bit, writers[at] |= bit;
    }
    warp->num_copies -= landed;
    memmove(warp->copies, warp->copies + landed, warp->num_copies * sizeof(Copy));
}
