"""These functions read the weights of a tile, or of some octets of it. An octet is eight inputs.

`TYPE` is what `described` gives, and `matrix` what `pointers` gives.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..formats import GROUP
from ..tiles import PANEL, TILE_TYPES, Tiles, grid_words
from .dequantising import dequantising, level_masks

CHANNELS = tl.constexpr(PANEL)
INPUTS = tl.constexpr(GROUP)
TILE_OCTETS = tl.constexpr(GROUP // 8)
# These are places in TYPE. The table is last, as four words of bytes in which zero is 128.
BITS, LOW_BITS, SPAN, HAS_MINIMUM, IS_SPLIT, FACTOR_BYTES, GRID_BITS, UNIT_SHIFT, HAS_EXPONENT, TABLE = map(
    tl.constexpr, range(10)
)


def described(name: str) -> tuple[int, ...]:
    kind = TILE_TYPES[name]
    table = bytes(entry + 128 for entry in kind.table).ljust(16, b"\0")
    return (
        *(kind.bits, kind.low_bits, kind.span, kind.has_minimum, kind.is_split, kind.factor_bytes),
        *(kind.grid_bits, kind.unit_shift, kind.has_exponent),
        *(int.from_bytes(table[at : at + 4], "little", signed=True) for at in range(0, 16, 4)),
    )


def pointers(matrix: Tiles) -> tuple[Tensor, ...]:
    has_grid = TILE_TYPES[matrix.type].grid_bits
    return (*matrix.tensors, grid_words(matrix.type, matrix.levels.device)) if has_grid else matrix.tensors


@triton.jit
def float_weights(
    matrix: tl.tensor, group: tl.tensor, first_octet: tl.tensor, OCTETS: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Gives [channel][input] in float32, on any card."""
    low, high = _level_pairs(matrix, group, first_octet, OCTETS, TYPE, False)
    scale, minimum = _scale_and_minimum(matrix, group, first_octet, OCTETS, TYPE)
    HAS_SIGNS: tl.constexpr = TYPE[GRID_BITS] or (TYPE[TABLE] and TYPE[BITS] == 3)
    pairs = low & (0xFF00FF if TYPE[GRID_BITS] else level_masks(TYPE[BITS])[0])
    if not HAS_SIGNS:
        pairs |= high & level_masks(TYPE[BITS])[1]
    levels = tl.join(pairs & 255, pairs >> 16)
    if TYPE[TABLE]:
        word = tl.where(levels < 4, TYPE[TABLE], TYPE[TABLE + 1])
        word = tl.where(levels < 8, word, tl.where(levels < 12, TYPE[TABLE + 2], TYPE[TABLE + 3]))
        levels = word >> (levels & 3) * 8 & 255
    if HAS_SIGNS:
        levels = 128 + tl.where(tl.join(high << 16, high) < 0, -(levels & 127), levels & 127)
    ZERO: tl.constexpr = 128 if HAS_SIGNS or TYPE[TABLE] else 0 if TYPE[HAS_MINIMUM] else 1 << TYPE[BITS] - 1
    # Converting an integer is slow, so its bits go into the mantissa of 2^23.
    values = (levels | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
    weights = values * scale[:, :, None, None]
    if TYPE[HAS_MINIMUM]:
        weights += minimum[:, :, None, None]
    return tl.reshape(weights, (CHANNELS, 8 * OCTETS))


@triton.jit
def paired_weights(matrix: tl.tensor, group: tl.tensor, dtype: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Gives a tile in 16 bits and in `paired_order`, two weights to an instruction, from sm_80 on."""
    if TYPE[TABLE] and TYPE[BITS] == 4:  # a whole word is looked up at once, and a pair is picked from it
        low = _words(matrix[0], group, 0, TILE_OCTETS, 4)[:, :, None]
        high = 0x400 + 0x101 * tl.arange(0, 4)[None, None, :]
    else:
        low, high = _level_pairs(matrix, group, 0, TILE_OCTETS, TYPE, True)
    scale, minimum = _scale_and_minimum(matrix, group, 0, TILE_OCTETS, TYPE)
    # Levels are centred before they are scaled, or the rounding of the scale would count for twice as much.
    middle = minimum + (1 << TYPE[BITS] - 1) * scale if TYPE[HAS_MINIMUM] else tl.zeros_like(scale)
    first, second = tl.inline_asm_elementwise(
        dequantising(
            dtype == tl.bfloat16,
            TYPE[BITS],
            TYPE[GRID_BITS],
            TYPE[TABLE],
            TYPE[TABLE + 1],
            TYPE[TABLE + 2],
            TYPE[TABLE + 3],
        ),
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


@triton.jit
def _twice(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    code: tl.constexpr = (
        "cvt.rn.bf16x2.f32 $0, $1, $1;" if dtype == tl.bfloat16 else "cvt.rn.f16x2.f32 $0, $1, $1;"
    )
    return tl.inline_asm_elementwise(code, "=r,r", [value], tl.int32, is_pure=True, pack=1)


@triton.jit
def panel_of(matrix: tl.tensor, panel: tl.tensor, groups: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Gives the addresses at which one panel begins. Within a panel, offsets fit in 32 bits."""
    first = panel.to(tl.int64) * CHANNELS
    scale_words = (groups * INPUTS // TYPE[SPAN] * (1 + TYPE[HAS_MINIMUM]) + 1) // 2
    return (
        matrix[0] + first * groups * 2 * TYPE[LOW_BITS],
        matrix[1] + first * groups * 2 * (TYPE[BITS] - TYPE[LOW_BITS]),
        matrix[2] + first * scale_words,
        matrix[3] + first * (groups * TYPE[FACTOR_BYTES] >> 1),
        matrix[len(matrix) - 1],
    )


@triton.jit
def _level_pairs(
    panel: tl.tensor,
    group: tl.tensor,
    first_octet: tl.tensor,
    OCTETS: tl.constexpr,
    TYPE: tl.constexpr,
    IN_PTX: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Gives the levels' low and high bits as [channel][octet][pair], shifted into place but not masked.

    With a grid, the low bits are the values' sizes. High bits that are signs lie at the top of each half.
    """
    LOW: tl.constexpr = TYPE[LOW_BITS]
    HIGH: tl.constexpr = TYPE[BITS] - LOW
    words = _words(panel[0], group, first_octet, OCTETS, LOW)
    octet = first_octet + tl.arange(0, OCTETS)[None, :]
    pair = tl.arange(0, 4)[None, None, :]
    if TYPE[GRID_BITS]:
        quad = tl.arange(0, 2)[None, None, :]
        indices = (_for_each_octet(words, OCTETS) >> octet % 2 * 16)[:, :, None] >> 8 * quad & 255
        if TYPE[GRID_BITS] > 8:
            ninths = _factor_word(panel, group, TYPE) >> octet // 4 * 16 + octet % 4 * 2
            indices |= ninths[:, :, None] >> quad & 256
        if IN_PTX:  # a load would go through shared memory, and keep the others from being fetched ahead
            addresses = panel[4] + indices.to(tl.uint32)
            sizes = tl.inline_asm_elementwise(
                "ld.global.nc.u32 $0, [$1];", "=r,l", [addresses], tl.int32, True, 1
            )
        else:
            sizes = tl.load(panel[4] + indices)
        low = sizes[:, :, :, None] >> 8 * tl.arange(0, 2)[None, None, None, :]
    else:
        low = words[:, :, None] >> tl.arange(0, 16 // LOW)[None, None, :] * LOW
    low = tl.reshape(low, (CHANNELS, OCTETS, 4))
    high = low
    if HIGH:
        high = _for_each_octet(_words(panel[1], group, first_octet, OCTETS, HIGH), OCTETS)
        high = high >> octet * 4 * HIGH % 16
        if TYPE[GRID_BITS] or TYPE[TABLE]:
            high = high[:, :, None] << 15 - pair
        else:
            high = (high << LOW)[:, :, None] >> pair * HIGH
    return low, high


@triton.jit
def _factor_word(panel: tl.tensor, group: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Gives [channel][1], with this tile's factors from the lowest byte up."""
    if TYPE[FACTOR_BYTES] == 2:
        return tl.load(panel[3] + group * CHANNELS + tl.arange(0, CHANNELS))[:, None]
    else:
        return (
            tl.load(panel[3] + (group >> 1) * CHANNELS + tl.arange(0, CHANNELS))[:, None] >> (group & 1) * 16
        )


@triton.jit
def _words(
    words: tl.tensor, group: tl.tensor, first_octet: tl.tensor, OCTETS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Loads each channel's words that hold these octets, at WIDTH bits to an input."""
    place = first_octet * WIDTH // 4 + tl.arange(0, (OCTETS * WIDTH + 3) // 4)[None, :]
    return tl.load(
        words + group * CHANNELS * 2 * WIDTH + (tl.arange(0, CHANNELS)[:, None] * 2 * WIDTH + place)
    )


@triton.jit
def _for_each_octet(words: tl.tensor, OCTETS: tl.constexpr) -> tl.tensor:
    COUNT: tl.constexpr = words.shape[1]
    return tl.reshape(
        tl.broadcast_to(words[:, :, None], (CHANNELS, COUNT, OCTETS // COUNT)), (CHANNELS, OCTETS)
    )


@triton.jit
def _scale_and_minimum(
    panel: tl.tensor, group: tl.tensor, first_octet: tl.tensor, OCTETS: tl.constexpr, TYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Gives float32 [channel][octet]. The minimum means nothing in a type that has none."""
    WEIGHTS: tl.constexpr = TYPE[SPAN]
    channel = tl.arange(0, CHANNELS)
    octet = first_octet + tl.arange(0, OCTETS)[None, :]
    # Shifts spare the loop the instructions that a signed division takes.
    block = 2 * group + (first_octet >> 2) if WEIGHTS < INPUTS else group if WEIGHTS == INPUTS else group >> 2
    word = tl.load(panel[2] + (block if TYPE[HAS_MINIMUM] else block >> 1) * CHANNELS + channel)[:, None]
    if TYPE[HAS_MINIMUM] and 8 * OCTETS > WEIGHTS:
        word = tl.where(octet < 4, word, tl.load(panel[2] + (block + 1) * CHANNELS + channel)[:, None])
    elif not TYPE[HAS_MINIMUM]:
        word = word >> (octet // 4 if WEIGHTS < INPUTS else block & 1) * 16
    if TYPE[HAS_EXPONENT]:
        scale = (word << 16).to(tl.float32, bitcast=True)
    else:
        scale = word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    minimum = (word >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    if TYPE[FACTOR_BYTES]:
        place = octet // 2 if TYPE[IS_SPLIT] else octet // 4 * TYPE[FACTOR_BYTES]
        factors = _factor_word(panel, group, TYPE) >> place * 8
        if TYPE[IS_SPLIT] and TYPE[HAS_MINIMUM]:
            scale = scale * (factors & 15).to(tl.float32)
            minimum = minimum * (factors >> 4 & 15).to(tl.float32)
        else:
            scale = scale * factors.to(tl.int8).to(tl.float32)
            minimum = minimum * (factors >> 8).to(tl.int8).to(tl.float32)
    if TYPE[UNIT_SHIFT]:
        scale = scale * (1.0 / (1 << TYPE[UNIT_SHIFT]))
    return scale, minimum
