"""A download can give a file its full length first, and fill it later. This finds the zeros that it leaves.

Finished files have zeros too, as padding rows or as whole tensors. Those begin where a row or a tensor does,
while a download stops anywhere.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

from draftlight_models.errors import DamagedFile, DraftlightError

SAMPLES = 64  # places that are read in each file, however large it is
SAMPLE_BYTES = 512
CHANCE_ZEROS = 16  # a row that was written may end in fewer zero bytes than this
MOST_ZERO_MATRICES = 3  # at a file's end: an MLP that was switched off

IsZero = Callable[[int, int], bool]  # for the bytes from one offset to another


class Extent(NamedTuple):
    """This is a tensor's place in its file."""

    start: int
    end: int
    shape: tuple[int, ...]

    @property
    def rows(self) -> int:
        return self.shape[0] if len(self.shape) == 2 else 1


def refuse_unwritten(path: Path, label: str, tensors: Iterable[Extent]) -> None:
    extents = sorted(each for each in tensors if each.start < each.end)
    try:
        with path.open("rb", buffering=0) as file:

            def is_zero(start: int, end: int) -> bool:
                file.seek(start)
                return not any(file.read(min(end - start, SAMPLE_BYTES)))

            if extents and any(_is_unwritten(each, extents, is_zero) for each in _zeros(extents, is_zero)):
                raise DamagedFile(
                    f"{label} is incomplete: some of its weights are only zeros, as an unfinished download "
                    "leaves them. Let that finish, or download it again."
                )
    except OSError as error:
        raise DraftlightError(f"Cannot read {label}: {error.strerror}.") from error


def _zeros(tensors: Sequence[Extent], is_zero: IsZero) -> Iterable[int]:
    """Gives the offset at which each stretch of zeros begins, if a sample falls into it."""

    def is_blank(offset: int) -> bool:
        return is_zero(offset, offset + SAMPLE_BYTES)

    first = tensors[0].start
    span = max(tensors[-1].end - SAMPLE_BYTES - first, 0)
    offsets = [first + span * index // (SAMPLES - 1) for index in range(SAMPLES)]
    blank = {offset for offset in offsets if is_blank(offset)}
    if first in blank:
        yield first
    for before, after in pairwise(offsets):
        if after in blank and before not in blank:
            yield before + bisect_left(range(before, after), True, key=is_blank)


def _is_unwritten(start: int, tensors: Sequence[Extent], is_zero: IsZero) -> bool:
    """Judges the zeros that begin at this offset."""

    def is_blank(tensor: Extent) -> bool:
        places = (tensor.start, (tensor.start + tensor.end) // 2, tensor.end - SAMPLE_BYTES)
        return all(is_zero(max(place, tensor.start), tensor.end) for place in places)

    later = [each for each in tensors if each.start >= start]
    blank = list(takewhile(is_blank, later))
    matrices = sum(each.rows > 1 for each in blank)
    if len(blank) == len(later) and matrices > MOST_ZERO_MATRICES:
        return True
    within = next((each for each in tensors if each.start < start < each.end), None)
    if not within or within.rows < 2:
        return False
    row = max((within.end - within.start) // within.rows, 1)
    rest_of_row = (within.start - start) % row
    if start + rest_of_row == within.end:  # no whole row of it is zero
        return False
    # Columns of padding end every row alike.
    is_torn = rest_of_row >= CHANCE_ZEROS and not is_zero(max(start - row, 0), start - row + rest_of_row)
    return is_torn or matrices > 0
