"""These are the types of quantised blocks that the kernels run with a file's own numbers."""

from typing import NamedTuple

GROUP = 32  # weights in the smallest block
K_SPAN = 256


class BlockType(NamedTuple):
    """A weight is level * scale + minimum or, in a type with no minimum, a signed value * scale.

    That value is the level less the middle one, or else comes from a table or a grid. In a K type, each group
    multiplies its block's scale and minimum by whole numbers of its own, its factors.
    """

    bits: int
    span: int  # weights in a block
    block_bytes: int  # in a file
    scale_at: int = 0  # the byte at which a block's scale starts; any minimum follows it
    has_minimum: bool = False
    is_split: bool = False  # each half of a group has its own factors
    table: tuple[int, ...] = ()  # the value of each level; at 3 bits, the high bit must be its sign
    grid_bits: int = 0  # of the index that gives the sizes of four values; each has a bit for its sign
    unit_shift: int = 0  # values count in units of 2 ** -unit_shift
    has_exponent: bool = False  # the scale is a byte that gives a power of two, and not a float16

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def low_bits(self) -> int:
        """A level is stored as a field of 2, 4 or 8 bits, and another with the rest."""
        return 1 << self.bits.bit_length() - 1

    @property
    def high_bits(self) -> int:
        return self.bits - self.low_bits

    @property
    def factor_bytes(self) -> int:
        """Counts those of a group, once unpacked. The ninth bits of its grid indices count as a factor."""
        if self.span < K_SPAN:
            return 0
        return 2 if self.has_minimum or self.is_split or self.grid_bits > 8 else 1


IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_TABLE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_Q3_K = BlockType(3, K_SPAN, 110, scale_at=108, is_split=True)

BLOCK_TYPES = {  # in the order of kernels/cpu/csrc/formats.h
    "Q8_0": BlockType(8, GROUP, 34),
    "Q4_0": BlockType(4, GROUP, 18),
    "Q4_1": BlockType(4, GROUP, 20, has_minimum=True),
    "Q5_0": BlockType(5, GROUP, 22),
    "Q5_1": BlockType(5, GROUP, 24, has_minimum=True),
    "Q2_K": BlockType(2, K_SPAN, 84, scale_at=80, has_minimum=True, is_split=True),
    "Q3_K": _Q3_K,
    "Q4_K": BlockType(4, K_SPAN, 144, has_minimum=True),
    "Q5_K": BlockType(5, K_SPAN, 176, has_minimum=True),
    "Q6_K": BlockType(6, K_SPAN, 210, scale_at=208, is_split=True),
    "IQ4_NL": BlockType(4, GROUP, 18, table=IQ4_TABLE),
    "IQ4_XS": BlockType(4, K_SPAN, 136, table=IQ4_TABLE),
    "MXFP4": BlockType(4, GROUP, 17, table=FP4_TABLE, unit_shift=1, has_exponent=True),
    "IQ3_S": BlockType(3, K_SPAN, 110, grid_bits=9),
    "IQ3_XXS": BlockType(3, K_SPAN, 98, grid_bits=8, unit_shift=2),
    # No file has these two. They are Q3_K's blocks with a table, which hold the rarer types' values.
    "IQ2": _Q3_K._replace(table=(0, 8, 25, 43, 0, -8, -25, -43), unit_shift=3),
    "IQ1": _Q3_K._replace(table=(0, 1, 7, 9, 0, -1, -7, -9), unit_shift=3),
}
# A rarer type loads as the narrowest one that holds its values exactly. Any other is rounded to int8.
HELD_EXACTLY_BY = {
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S"), "IQ2"),
    **dict.fromkeys(("IQ1_S", "IQ1_M"), "IQ1"),
    **dict.fromkeys(("TQ1_0", "TQ2_0"), "Q2_K"),
}
INT8_TYPE = "Q8_0"


def loaded_type(name: str) -> str:
    return name if name in BLOCK_TYPES else HELD_EXACTLY_BY.get(name, INT8_TYPE)
