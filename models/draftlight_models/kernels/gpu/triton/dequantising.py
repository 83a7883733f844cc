"""This writes the PTX that turns two levels into two 16-bit weights at once.

$2 and $3 hold the levels' low and high bits, $4 the scale, and $5 the weight of the middle level. With a
grid or a table of 3 bits, $3 holds the signs.
"""

import triton


@triton.constexpr_function
def level_masks(bits: int) -> tuple[int, int]:
    """Says which bits of $2 and $3 count."""
    low = (1 << (1 << bits.bit_length() - 1)) - 1
    return low * 0x10001, ((1 << bits) - 1 - low) * 0x10001


@triton.constexpr_function
def _looking_up(table: tuple[int, ...]) -> str:
    """Here $2 is a whole word of levels, and $3 picks the pair. The assembler shares the rest between pairs.

    One prmt picks four of eight bytes, by a nibble each.
    """
    first, second, third, fourth = (word & 0xFFFFFFFF for word in table)
    halves = [
        f"""prmt.b32 lower, {first}, {second}, picks;
            prmt.b32 upper, {third}, {fourth}, picks;
            prmt.b32 {name}, lower, upper, sides;"""
        for name in ("evens", "odds")
    ]
    return f"""and.b32 picks, $2, 0x77777777;
        shr.u32 sides, $2, 1;
        lop3.b32 sides, sides, 0x44444444, 0x32103210, 0xEA;
        {halves[0]}
        shr.u32 picks, picks, 16;
        shr.u32 sides, sides, 16;
        {halves[1]}
        prmt.b32 level, evens, odds, $3;"""


@triton.constexpr_function
def dequantising(is_bfloat16: bool, bits: int, grid_bits: int, *table: int) -> str:
    """The level goes into the mantissa of a float that counts in ones, 128 or 1024.

    A bfloat16 has room there for seven bits, so an eighth goes into the number that is subtracted.
    """
    pair, bias = ("bf16x2", 0x4300) if is_bfloat16 else ("f16x2", 0x6400)
    one = 0x3F80 if is_bfloat16 else 0x3C00
    and_or, and_xor = "0xEA", "0x6A"  # truth tables
    has_signs = grid_bits or (table[0] and bits == 3)
    middle = 0 if has_signs else 128 if table[0] else 1 << bits - 1
    low, high = (0x7F007F, 0) if has_signs or table[0] else level_masks(bits)
    steps = [
        _looking_up(table) if table[0] and bits == 4 else "mov.b32 level, $2;",
        f"lop3.b32 value, level, {low & 0x7F007F}, {bias * 0x10001}, {and_or};",
    ]
    if table[0] and bits == 3:  # the four sizes and the bias are picked as bytes
        steps = [
            f"prmt.b32 picks, $2, 0, 0x20; lop3.b32 picks, picks, 0x303, 0x4040, {and_or};",
            f"prmt.b32 value, {table[0] & 0x7F7F7F7F}, {bias >> 8}, picks;",
        ]
    steps += [f"lop3.b32 value, $3, {high}, value, {and_or};"] * bool(high)
    steps += [f"mov.b32 offset, {(0x8000 | bias | middle) * 0x10001}; mov.b32 one, {one * 0x10001};"]
    steps += [f"lop3.b32 offset, level, 0x800080, offset, {and_xor};"] * (middle == 128)
    steps += [f"fma.rn.{pair} value, value, one, offset;"]
    steps += [f"lop3.b32 value, $3, 0x80008000, value, {and_xor};"] * bool(has_signs)
    return f"""{{ .reg .b32 level, value, offset, one, picks, sides, lower, upper, evens, odds;
        {" ".join(steps)}
        fma.rn.{pair} value, value, $4, $5;
        mov.b32 {{$0, $1}}, value; }}"""
