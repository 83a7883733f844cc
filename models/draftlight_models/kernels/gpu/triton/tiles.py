"""These functions read the weights of a tile, or of some octets of it. An octet is eight inputs.

`TYPE` holds a `BlockType`'s bits, span and has_minimum.
"""

import triton
import triton.language as tl

from ..formats import GROUP
from ..tiles import PANEL

CHANNELS = tl.constexpr(PANEL)
INPUTS = tl.constexpr(GROUP)
TILE_OCTETS = tl.constexpr(GROUP // 8)


@triton.jit
def float_weights(
    matrix: tl.tensor, group: tl.tensor, first_octet: tl.tensor, OCTETS: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Gives [channel][input] in float32, on any card."""
    low, high = _level_pairs(matrix, group, first_octet, OCTETS, TYPE[0])
    pairs = low & _masks(TYPE[0])[0] | high & _masks(TYPE[0])[1]
    scale, minimum = _scale_and_minimum(matrix, group, first_octet, OCTETS, TYPE[1], TYPE[2])
    # Converting an integer is slow, so its bits go into the mantissa of 2^23.
    biased = (tl.join(pairs & 255, pairs >> 16) | 0x4B000000).to(tl.float32, bitcast=True)
    levels = biased - (8388608.0 + (0 if TYPE[2] else 1 << TYPE[0] - 1))
    weights = levels * scale[:, :, None, None]
    if TYPE[2]:
        weights += minimum[:, :, None, None]
    return tl.reshape(weights, (CHANNELS, 8 * OCTETS))


@triton.jit
def paired_weights(matrix: tl.tensor, group: tl.tensor, dtype: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Gives a tile in 16 bits and in `paired_order`, two weights to an instruction, from sm_80 on."""
    low, high = _level_pairs(matrix, group, 0, TILE_OCTETS, TYPE[0])
    scale, minimum = _scale_and_minimum(matrix, group, 0, TILE_OCTETS, TYPE[1], TYPE[2])
    # Levels are centred before they are scaled, or the rounding of the scale would count for twice as much.
    middle = minimum + (1 << TYPE[0] - 1) * scale if TYPE[2] else tl.zeros_like(scale)
    first, second = tl.inline_asm_elementwise(
        _dequantising(TYPE[0], dtype == tl.bfloat16),
        "=h,=h,r,r,r,r",
        [low, high, _twice(scale, dtype)[:, :, None], _twice(middle, dtype)[:, :, None]],
        (tl.int16, tl.int16),
        is_pure=True,
        pack=1,
    )
    fours = tl.permute(tl.reshape(tl.join(first, second), (CHANNELS, 4, 4, 4)), (0, 2, 1, 3))
    return tl.reshape(fours, (CHANNELS, INPUTS)).to(dtype, bitcast=True)


@triton.jit
def paired_order() -> tl.tensor:
    """Lists a tile's inputs so that each thread gets 16 neighbours, which share their words and their scale.

    The dot deals its inputs out to four threads, four at a time.
    """
    place = tl.arange(0, INPUTS)
    return place // 4 % 4 * 16 + place // 16 * 4 + place % 4


@triton.constexpr_function
def _masks(bits: int) -> tuple[int, int]:
    """Says which bits of `_level_pairs`' two words count."""
    low = 255 if bits == 8 else 15
    return low * 0x10001, ((1 << bits) - 1 - low) * 0x10001


@triton.constexpr_function
def _dequantising(bits: int, is_bfloat16: bool) -> str:
    """Gives PTX for (level - middle) * $4 + $5, where $2 and $3 hold the level's low and high bits.

    The level goes into the mantissa of a float that counts in ones, 128 or 1024. A bfloat16 has room there
    for seven bits, so an eighth goes into the number that is subtracted.
    """
    pair, bias = ("bf16x2", 0x4300) if is_bfloat16 else ("f16x2", 0x6400)
    one = 0x3F80 if is_bfloat16 else 0x3C00
    low, high = _masks(bits)
    minus_middle = (0x8000 | bias | 1 << bits - 1) * 0x10001
    and_or, and_xor = "0xEA", "0x6A"  # truth tables
    with_high_bits = f"lop3.b32 value, $3, {high}, value, {and_or};" if high else ""
    with_eighth_bit = f"lop3.b32 offset, $2, 0x800080, offset, {and_xor};" if bits == 8 else ""
    return f"""{{ .reg .b32 value, offset, one;
        lop3.b32 value, $2, {low & 0x7F007F}, {bias * 0x10001}, {and_or};
        {with_high_bits}
        mov.b32 offset, {minus_middle};
        {with_eighth_bit}
        mov.b32 one, {one * 0x10001};
        fma.rn.{pair} value, value, one, offset;
        fma.rn.{pair} value, value, $4, $5;
        mov.b32 {{$0, $1}}, value; }}"""


@triton.jit
def _twice(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    code: tl.constexpr = (
        "cvt.rn.bf16x2.f32 $0, $1, $1;" if dtype == tl.bfloat16 else "cvt.rn.f16x2.f32 $0, $1, $1;"
    )
    return tl.inline_asm_elementwise(code, "=r,r", [value], tl.int32, is_pure=True, pack=1)


@triton.jit
def panel_of(matrix: tl.tensor, panel: tl.tensor, groups: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Gives the addresses at which one panel begins. Within a panel, offsets fit in 32 bits."""
    LOW_BITS: tl.constexpr = 8 if TYPE[0] == 8 else 4
    first = panel.to(tl.int64) * CHANNELS
    scale_words = (groups * INPUTS // TYPE[1] * (1 + TYPE[2]) + 1) // 2
    return (
        matrix[0] + first * groups * 2 * LOW_BITS,
        matrix[1] + first * groups * 2 * (TYPE[0] - LOW_BITS),
        matrix[2] + first * scale_words,
        matrix[3] + first * groups,
    )


@triton.jit
def _level_pairs(
    panel: tl.tensor, group: tl.tensor, first_octet: tl.tensor, OCTETS: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Gives the levels' low and high bits as [channel][octet][pair], shifted into place but not masked."""
    LOW_BITS: tl.constexpr = 8 if BITS == 8 else 4
    HIGH_BITS: tl.constexpr = BITS - LOW_BITS
    words = _words(panel[0], group, first_octet, OCTETS, LOW_BITS)
    low = words[:, :, None] >> tl.arange(0, 16 // LOW_BITS)[None, None, :] * LOW_BITS
    low = tl.reshape(low, (CHANNELS, OCTETS, 4))
    high = low
    if HIGH_BITS:
        high = _for_each_octet(_words(panel[1], group, first_octet, OCTETS, HIGH_BITS), OCTETS)
        high = high >> (first_octet + tl.arange(0, OCTETS)[None, :]) * 4 * HIGH_BITS % 16 << 4
        high = high[:, :, None] >> tl.arange(0, 4)[None, None, :] * HIGH_BITS
    return low, high


@triton.jit
def _words(
    words: tl.tensor, group: tl.tensor, first_octet: tl.tensor, OCTETS: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Loads each channel's words that hold these octets, at BITS to an input."""
    place = first_octet * BITS // 4 + tl.arange(0, (OCTETS * BITS + 3) // 4)[None, :]
    return tl.load(words + group * CHANNELS * 2 * BITS + (tl.arange(0, CHANNELS)[:, None] * 2 * BITS + place))


@triton.jit
def _for_each_octet(words: tl.tensor, OCTETS: tl.constexpr) -> tl.tensor:
    COUNT: tl.constexpr = words.shape[1]
    return tl.reshape(
        tl.broadcast_to(words[:, :, None], (CHANNELS, COUNT, OCTETS // COUNT)), (CHANNELS, OCTETS)
    )


@triton.jit
def _scale_and_minimum(
    panel: tl.tensor,
    group: tl.tensor,
    first_octet: tl.tensor,
    OCTETS: tl.constexpr,
    SPAN: tl.constexpr,
    HAS_MINIMUM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Gives float32 [channel][octet]. The minimum means nothing in a type that has none."""
    channel = tl.arange(0, CHANNELS)
    octet = first_octet + tl.arange(0, OCTETS)[None, :]
    # Shifts spare the loop the instructions that a signed division takes.
    block = 2 * group + (first_octet >> 2) if SPAN < INPUTS else group if SPAN == INPUTS else group >> 2
    word = tl.load(panel[2] + (block if HAS_MINIMUM else block >> 1) * CHANNELS + channel)[:, None]
    if HAS_MINIMUM and 8 * OCTETS > SPAN:
        word = tl.where(octet < 4, word, tl.load(panel[2] + (block + 1) * CHANNELS + channel)[:, None])
    elif not HAS_MINIMUM:
        word = word >> (octet // 4 if SPAN < INPUTS else block & 1) * 16
    scale = word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    minimum = (word >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    if SPAN > INPUTS:
        factors = tl.load(panel[3] + group * CHANNELS + channel)[:, None]
        factors = factors >> (octet // 4 * 16 if HAS_MINIMUM else octet // 2 * 8)
        scale = scale * factors.to(tl.int8).to(tl.float32)
        minimum = minimum * (factors >> 8).to(tl.int8).to(tl.float32)
    return scale, minimum
