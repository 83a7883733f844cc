/* The state of one launch. A block's warps take turns from barrier to barrier, and a warp's lanes run together. */
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { LANES = 32, MOST_WARPS = 8, MOST_OPERANDS = 16, MOST_COPIES = 1 << 14 };
enum { SINK, THREAD, LANE, BLOCK, GRID = BLOCK + 3 }; /* the first registers, as ptx.py numbers them */

/* Every register has 64 bits, and an instruction reads as many of them as its type has. */
typedef uint64_t Bits;
typedef Bits Register[LANES];
typedef struct Warp Warp;

typedef struct Instruction {
    void (*run)(Warp *, const struct Instruction *);
    int64_t guard, guard_value; /* a lane takes part if this predicate has this value; SINK for no guard */
    int64_t count;              /* of the operands, with those in braces counted singly */
    int64_t offsets[2];         /* added to its addresses */
    int64_t operands[MOST_OPERANDS];
} Instruction;

typedef struct { uint64_t start, end, bytes_touched; } Range;
typedef struct { uint32_t address, size, group; } Copy;

typedef struct {
    Range *tensors;
    int64_t num_tensors, shared_size;
    uint8_t *shared;
    /* For each byte of shared memory, a bit for each warp: who has read it and who has written it since the last
       barrier, and whose cp.async has yet to land there. */
    uint8_t *readers, *writers, *copiers;
    const char *fault;
    int64_t faulty_line;
    jmp_buf on_fault;
} Launch;

struct Warp {
    Launch *launch;
    Register *registers;
    uint8_t bit;
    int line, is_waiting;
    uint32_t live, active, on; /* lanes: not yet returned, at this line, and there with their guard true */
    int resume[LANES];         /* the line of each lane that is not active */
    uint32_t groups_committed, num_copies;
    Copy copies[MOST_COPIES]; /* in flight, the oldest first */
};

#define INSTRUCTION(name) void name(Warp *warp, const Instruction *instruction)
#define OPERAND(index) (warp->registers[instruction->operands[index]])
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)
#define EACH_LANE_ON EACH_LANE if (warp->on >> lane & 1)

static _Noreturn void fail(Warp *warp, const char *fault) {
    warp->launch->fault = fault;
    warp->launch->faulty_line = warp->line - 1;
    longjmp(warp->launch->on_fault, 1);
}

static inline void set(Warp *warp, Bits *target, const Register values) {
    if (warp->on == ~0u)
        memcpy(target, values, sizeof(Register));
    else
        EACH_LANE_ON target[lane] = values[lane];
}

static inline void need_every_lane(Warp *warp) {
    if (warp->on != ~0u) fail(warp, "some lanes of the warp are elsewhere");
}

/* f32(bits) reads a register as that type, and from_f32(value) gives the bits to store. */
#define INTEGER(name, type) \
    static inline type name(Bits bits) { return (type)bits; } \
    static inline Bits from_##name(type value) { return (Bits)value; }
INTEGER(u8, uint8_t) INTEGER(u16, uint16_t) INTEGER(u32, uint32_t) INTEGER(u64, uint64_t)
INTEGER(s8, int8_t) INTEGER(s16, int16_t) INTEGER(s32, int32_t) INTEGER(s64, int64_t)

typedef union { uint32_t bits; float value; } Single;

static inline float f32(Bits bits) { return (Single){.bits = bits}.value; }
static inline Bits from_f32(float value) { return (Single){.value = value}.bits; }
static inline float bf16(Bits bits) { return f32(bits << 16); }

static inline Bits from_bf16(float value) {
    uint32_t bits = from_f32(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

/* Multiplying by 2^112 moves the exponent from float16's bias to float32's, subnormals included. */
static inline float f16(Bits bits) {
    uint32_t magnitude = (bits & 0x7FFF) << 13, sign = (bits & 0x8000) << 16;
    return f32(sign | (magnitude >= 0x7C00 << 13 ? magnitude | 0x7F800000 : from_f32(f32(magnitude) * 0x1p112f)));
}

static inline Bits from_f16(float value) {
    uint32_t bits = from_f32(fabsf(value)), sign = from_f32(value) >> 16 & 0x8000;
    if (value != value) return 0x7FFF;
    if (fabsf(value) >= 65520) return sign | 0x7C00;
    if (fabsf(value) < 0x1p-14f) return sign | (uint32_t)rintf(fabsf(value) * 0x1p24f);
    return sign | (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
}
