"""A cache holds what every layer of one network remembers, and knows how far back it can be rewound.

Full attention keeps every slot. A ring or a recurrent state keeps only the recent past, so going further back
takes a checkpoint.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from draftlight_models.config.layers import AttentionSpec
from draftlight_models.kernels.kv_cache import MOST_UNSETTLED, DeltaCache, LayerCache, slots_kept
from draftlight_models.kernels.pytorch import move_in_ring
from draftlight_models.network.transformer import MixerCache, Transformer


class SavedSlots(NamedTuple):
    """This is a copy, in main memory, of a run of slots of the layers that keep them all."""

    first: int
    end: int
    tensors: list[Tensor]


class StateCheckpoint(NamedTuple):
    """This is a copy of the rings and states. It serves any length from `earliest` to `length`."""

    earliest: int
    length: int
    num_settled: int
    end: int  # of the slots in the copy; a chat that is cut short has less than that as its `length`
    tensors: list[Tensor]


class Cache:
    def __init__(self, network: Transformer, capacity: int, max_rows: int, slots_per_line: int = 1) -> None:
        """Along axis 1, the kernels' keys and values count lines of `slots_per_line` slots."""
        self.layers: list[MixerCache] = []  # a layer that shares another's keys has that one's entry
        self.rings: dict[int | None, int] = {}  # the capacity for each window that has a ring
        self.num_settled = 0  # slots that the recurrent states have absorbed
        self._kernels = network.kernels
        self._slots_per_line = slots_per_line
        self._whole: list[LayerCache] = []
        self._windowed: list[tuple[int, LayerCache]] = []
        self._recurrent: list[tuple[int, DeltaCache]] = []
        self._earliest = 0  # the shortest length whose windows the rings still hold
        for mixer in network.spec.mixers:
            slots = slots_kept(mixer, capacity, max_rows)
            if mixer.kv_source is not None:
                self.layers.append(self.layers[mixer.kv_source])
            elif isinstance(mixer, AttentionSpec):
                self.layers.append(keys := network.kernels.new_cache(mixer, slots))
                if mixer.window and slots < capacity:
                    self.rings[mixer.window] = slots
                    self._windowed.append((mixer.window, keys))
                else:
                    self._whole.append(keys)
            else:
                self.layers.append(state := network.kernels.new_delta_cache(mixer, slots))
                self._recurrent.append((mixer.taps, state))

    @property
    def is_recurrent(self) -> bool:
        return bool(self._recurrent)

    @property
    def needs_checkpoints(self) -> bool:
        return bool(self._windowed or self._recurrent)

    @property
    def earliest_start(self) -> int:
        """A pass can start here or later, or else at 0. One that starts in between gives nonsense."""
        return max(self._earliest, self.num_settled)

    def tensors(self) -> list[Tensor]:
        partial = (cache for _, cache in (*self._windowed, *self._recurrent))
        return [tensor for cache in (*self._whole, *partial) for tensor in cache]

    def bytes_read(self, length: int) -> int:
        """Counts what a pass reads after this many tokens. A state is also written back."""
        windows = {id(cache): window for window, cache in self._windowed}
        total = 0
        for cache in self.layers:
            if isinstance(cache, DeltaCache):
                total += 2 * cache.state.nbytes
            else:
                slots = cache.keys.shape[1] * self._slots_per_line
                total += 2 * cache.keys.nbytes // slots * min(length, windows.get(id(cache), length))
        return total

    def backlog_of(self, start: int, num_final: int | None) -> tuple[int, int]:
        """Gives the bounds of the slots that this pass lets the recurrent states absorb."""
        if not self._recurrent:
            return start, start
        # Timing and checking start passes anywhere. They get nonsense, but it takes the usual time.
        in_reach = 0 <= start - self.num_settled < self._recurrent[0][1].log.shape[1]
        first = self.num_settled if in_reach else start
        final = start if num_final is None else min(num_final, start)
        return first, max(first, final, start - MOST_UNSETTLED)

    def begin_pass(self, start: int, num_final: int | None, rows: int) -> tuple[int, int]:
        """Takes note of a pass that writes `rows` slots, padding included, and gives its backlog's bounds."""
        bounds = self.backlog_of(start, num_final)
        if not start:
            self._earliest = 0
            for _, cache in self._recurrent:
                cache.state.zero_()
        self.num_settled = bounds[1] if self._recurrent else 0
        for window, ring in self.rings.items():
            if window and (overwritten := start + rows - ring) > 0:
                self._earliest = max(self._earliest, overwritten + window - 1)
        return bounds

    def keep_path(self, start: int, path: Sequence[int]) -> None:
        """Moves the slots at these offsets from `start` together. A chain's are in place already."""
        if list(path) == list(range(len(path))):
            return
        sources = [start + offset for offset in path]
        for keys in (*self._whole, *(cache for _, cache in self._windowed)):
            self._kernels.move_slots(keys, sources, start)
        for _, cache in self._recurrent:
            move_in_ring(cache.log, sources, start)

    def clear(self) -> None:
        """A NaN from a faulty pass would get through the mask, since 0 times NaN is NaN."""
        for tensor in self.tensors():
            tensor.zero_()

    def segment_bytes(self, first: int, end: int) -> int:
        return sum(view.nbytes for view in self._segment_views(first, end))

    def save_segment(self, first: int, end: int) -> SavedSlots:
        return SavedSlots(first, end, _copied(self._segment_views(first, end)))

    def restore_segment(self, segment: SavedSlots) -> None:
        _fill(self._segment_views(segment.first, segment.end), segment.tensors)

    def save_checkpoint(self, length: int) -> StateCheckpoint:
        earliest = min(max(self.earliest_start, length - MOST_UNSETTLED), length)
        views = self._checkpoint_views(earliest, length, self.num_settled)
        return StateCheckpoint(earliest, length, self.num_settled, length, _copied(views))

    def restore_checkpoint(self, checkpoint: StateCheckpoint) -> None:
        self._earliest = checkpoint.earliest
        self.num_settled = checkpoint.num_settled
        _fill(
            self._checkpoint_views(checkpoint.earliest, checkpoint.end, self.num_settled), checkpoint.tensors
        )

    def _segment_views(self, first: int, end: int) -> Iterator[Tensor]:
        for cache in self._whole:
            for tensor in cache:
                yield from _slots_of(tensor, first, end, self._slots_per_line)

    def _checkpoint_views(self, earliest: int, length: int, num_settled: int) -> Iterator[Tensor]:
        for window, keys in self._windowed:
            for tensor in keys:
                yield from _slots_of(tensor, earliest - window + 1, length, self._slots_per_line)
        for taps, cache in self._recurrent:
            yield cache.state
            yield from _slots_of(cache.log, num_settled - taps + 1, length, 1)


def _slots_of(tensor: Tensor, first: int, end: int, slots_per_line: int) -> Iterator[Tensor]:
    """Yields the lines that hold these slots: in two pieces if they wrap round a ring."""
    line = max(first, 0) // slots_per_line
    last = -(-end // slots_per_line)
    while line < last:
        piece = tensor[:, line % tensor.shape[1] :][:, : last - line]
        yield piece
        line += piece.shape[1]


def _copied(views: Iterator[Tensor]) -> list[Tensor]:
    return [view.to("cpu", copy=True) for view in views]


def _fill(views: Iterator[Tensor], saved: list[Tensor]) -> None:
    for view, tensor in zip(views, saved, strict=True):
        view.copy_(tensor)
