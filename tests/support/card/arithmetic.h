/* Instructions in which each lane works alone. A function's name is the instruction's, with _ for each dot. */

#define LANEWISE(name, result) \
    INSTRUCTION(name) { \
        const Bits *as = OPERAND(1), *bs = OPERAND(2), *cs = OPERAND(3), *ds = OPERAND(4); \
        Register results; \
        EACH_LANE { \
            Bits a = as[lane], b = bs[lane], c = cs[lane], d = ds[lane]; \
            (void)a, (void)b, (void)c, (void)d; \
            results[lane] = (result); \
        } \
        set(warp, OPERAND(0), results); \
    }

#define COMPARISONS(T) \
    LANEWISE(setp_eq_##T, T(a) == T(b)) \
    LANEWISE(setp_ne_##T, T(a) < T(b) || T(a) > T(b)) \
    LANEWISE(setp_lt_##T, T(a) < T(b)) \
    LANEWISE(setp_le_##T, T(a) <= T(b)) \
    LANEWISE(setp_gt_##T, T(a) > T(b)) \
    LANEWISE(setp_ge_##T, T(a) >= T(b))

/* Bits */

LANEWISE(mov, a)
LANEWISE(selp, c & 1 ? a : b)
LANEWISE(and, a & b)
LANEWISE(or, a | b)
LANEWISE(xor, a ^ b)
LANEWISE(not, ~a)

static inline Bits chosen_byte(Bits bytes, unsigned selector) {
    Bits byte = bytes >> (selector & 7) * 8 & 255;
    return selector & 8 ? (byte >> 7) * 255 : byte;
}

static inline Bits permuted(Bits bytes, unsigned selectors) {
    return chosen_byte(bytes, selectors) | chosen_byte(bytes, selectors >> 4) << 8 |
           chosen_byte(bytes, selectors >> 8) << 16 | chosen_byte(bytes, selectors >> 12) << 24;
}

static inline Bits by_truth_table(Bits a, Bits b, Bits c, Bits table) {
    Bits result = 0;
    for (int row = 0; row < 8; row++)
        result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

LANEWISE(prmt_u32, permuted(u32(a) | b << 32, c))
LANEWISE(lop3_u32, by_truth_table(a, b, c, d))
LANEWISE(bfe_u32, (Bits)u32(a) >> u8(b) & ((1ull << u8(c)) - 1))
LANEWISE(bfe_s32, s64((Bits)((int64_t)s32(a) >> u8(b)) << (64 - u8(c))) >> (64 - u8(c)))
LANEWISE(shf_l_wrap_u32, (u32(a) | b << 32) << (c & 31) >> 32)
LANEWISE(shf_r_wrap_u32, (u32(a) | b << 32) >> (c & 31))
LANEWISE(pack_u32, u16(a) | b << 16)
LANEWISE(pack_u64, u32(a) | b << 32)

#define UNPACK(T, half_bits) \
    INSTRUCTION(unpack_##T) { \
        Register low, high; \
        EACH_LANE low[lane] = OPERAND(2)[lane], high[lane] = low[lane] >> half_bits; \
        set(warp, OPERAND(0), low); \
        set(warp, OPERAND(1), high); \
    }
UNPACK(u32, 16) UNPACK(u64, 32)

INSTRUCTION(unpack_bytes) {
    for (int byte = 0; byte < 4; byte++) {
        Register part;
        EACH_LANE part[lane] = OPERAND(4)[lane] >> 8 * byte;
        set(warp, OPERAND(byte), part);
    }
}

/* Integers */

#define INTEGER_ARITHMETIC(T) \
    COMPARISONS(T) \
    LANEWISE(add_##T, a + b) \
    LANEWISE(sub_##T, a - b) \
    LANEWISE(neg_##T, -a) \
    LANEWISE(mul_lo_##T, a * b) \
    LANEWISE(mad_lo_##T, a * b + c) \
    LANEWISE(div_##T, T(b) ? T(a) / T(b) : -1) \
    LANEWISE(rem_##T, T(b) ? T(a) % T(b) : -1) \
    LANEWISE(min_##T, T(a) < T(b) ? a : b) \
    LANEWISE(max_##T, T(a) > T(b) ? a : b) \
    LANEWISE(shl_##T, u32(b) < 64 ? a << u32(b) : 0) \
    LANEWISE(shr_##T, T(a) >> (u32(b) < 8 * sizeof T(a) ? u32(b) : 8 * sizeof T(a) - 1) >> (u32(b) >= 8 * sizeof T(a)))
INTEGER_ARITHMETIC(u16) INTEGER_ARITHMETIC(u32) INTEGER_ARITHMETIC(u64)
INTEGER_ARITHMETIC(s16) INTEGER_ARITHMETIC(s32) INTEGER_ARITHMETIC(s64)

#define WIDENING(T) \
    LANEWISE(mul_wide_##T, from_##T(a) * from_##T(b)) \
    LANEWISE(mad_wide_##T, from_##T(a) * from_##T(b) + c) \
    LANEWISE(mul_hi_##T, from_##T(a) * from_##T(b) >> 8 * sizeof T(a))
WIDENING(u16) WIDENING(u32) WIDENING(s16) WIDENING(s32)

/* Floats. The approximate functions are exact here, and subnormals are kept. */

#define FLOAT_ARITHMETIC(T) \
    COMPARISONS(T) \
    LANEWISE(setp_neu_##T, T(a) != T(b)) \
    LANEWISE(setp_leu_##T, !(T(a) > T(b))) \
    LANEWISE(setp_geu_##T, !(T(a) < T(b))) \
    LANEWISE(add_##T, from_##T(T(a) + T(b))) \
    LANEWISE(sub_##T, from_##T(T(a) - T(b))) \
    LANEWISE(mul_##T, from_##T(T(a) * T(b))) \
    LANEWISE(fma_##T, from_##T(fmaf(T(a), T(b), T(c)))) \
    LANEWISE(neg_##T, from_##T(-T(a)))
FLOAT_ARITHMETIC(f32) FLOAT_ARITHMETIC(f16) FLOAT_ARITHMETIC(bf16)

LANEWISE(abs_f32, from_f32(fabsf(f32(a))))
LANEWISE(min_f32, from_f32(fminf(f32(a), f32(b))))
LANEWISE(max_f32, from_f32(fmaxf(f32(a), f32(b))))
LANEWISE(div_f32, from_f32(f32(a) / f32(b)))
LANEWISE(ex2_f32, from_f32(exp2f(f32(a))))
LANEWISE(lg2_f32, from_f32(log2f(f32(a))))
LANEWISE(rsqrt_f32, from_f32(1 / sqrtf(f32(a))))

#define PAIRS(T) \
    static inline Bits T##_pair(float low, float high) { return from_##T(low) | from_##T(high) << 16; } \
    LANEWISE(add_##T##x2, T##_pair(T(a) + T(b), T(a >> 16) + T(b >> 16))) \
    LANEWISE(fma_##T##x2, T##_pair(fmaf(T(a), T(b), T(c)), fmaf(T(a >> 16), T(b >> 16), T(c >> 16)))) \
    LANEWISE(cvt_##T##x2_f32, T##_pair(f32(b), f32(a)))
PAIRS(f16) PAIRS(bf16)

/* Conversions */

#define CONVERT(TO, FROM) LANEWISE(cvt_##TO##_##FROM, from_##TO(FROM(a)))
#define FROM_INTEGERS(TO) \
    CONVERT(TO, u8) CONVERT(TO, u16) CONVERT(TO, u32) CONVERT(TO, u64) \
    CONVERT(TO, s8) CONVERT(TO, s16) CONVERT(TO, s32) CONVERT(TO, s64)
FROM_INTEGERS(u16) FROM_INTEGERS(u32) FROM_INTEGERS(u64)
FROM_INTEGERS(s8) FROM_INTEGERS(s16) FROM_INTEGERS(s32) FROM_INTEGERS(s64) FROM_INTEGERS(f32)
CONVERT(f32, f16) CONVERT(f32, bf16) CONVERT(f16, f32) CONVERT(bf16, f32)
LANEWISE(cvt_rzi_s16_f32, from_s16((int16_t)fminf(fmaxf(f32(a), -32768), 32767)))
