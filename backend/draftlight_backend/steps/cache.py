"""A cache holds what every layer of one network remembers, and knows how far back it can be rewound.

Full attention keeps every slot. A ring or a recurrent state keeps only the recent past, so going further back
takes a checkpoint.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from draftlight_models.config.layers import AttentionSpec
from draftlight_models.kernels.kv_cache import MOST_UNSETTLED, DeltaCache, LayerCache, MaskSpec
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


class StageCache:
    """This holds the caches of one stage's layers, in the layout of its kernels."""

    def __init__(self, network: Transformer, capacity: int, max_rows: int, int8: bool) -> None:
        self.capacity = capacity
        self.kernels = network.kernels
        self.layers: list[MixerCache] = []  # a layer that shares another's keys has that one's entry
        self.masks: list[MaskSpec] = []
        self.whole: list[LayerCache] = []
        self.rings: list[tuple[MaskSpec, LayerCache]] = []
        self.recurrent: list[tuple[int, DeltaCache]] = []  # each with the taps of its convolution
        for layer in network.layer_specs.values():
            mixer = layer.mixer
            slots = mixer.slots_kept(capacity, MOST_UNSETTLED + max_rows)
            mask = MaskSpec(mixer.window, slots if mixer.window and slots < capacity else None)
            self.masks.append(mask)
            if mixer.kv_source is not None:
                if mixer.kv_source < network.first_layer:
                    raise ValueError("layers that share keys must be in one stage")
                self.layers.append(self.layers[mixer.kv_source - network.first_layer])
            elif isinstance(mixer, AttentionSpec):
                self.layers.append(keys := self.kernels.new_cache(mixer, slots, int8))
                if mask.ring:
                    self.rings.append((mask, keys))
                else:
                    self.whole.append(keys)
            else:
                self.layers.append(state := self.kernels.new_delta_cache(mixer, slots))
                self.recurrent.append((mixer.taps, state))

    def bytes_read(self, length: int) -> int:
        """Counts what a pass reads after this many tokens. A state is also written back."""
        total = 0
        for cache, mask in zip(self.layers, self.masks, strict=True):
            if isinstance(cache, DeltaCache):
                total += 2 * cache.state.nbytes
            else:
                slots = cache.keys.shape[1] * self.kernels.slots_per_line
                slot_bytes = sum(tensor.nbytes for tensor in cache.slotted()) // slots
                total += slot_bytes * min(length, mask.window or length)
        return total

    @property
    def own(self) -> list[MixerCache]:
        """Lists each cache once, however many layers share it."""
        return [*self.whole, *(cache for _, cache in self.rings), *(cache for _, cache in self.recurrent)]


class Cache:
    """The stages' caches hold the same tokens, so this keeps one account of them all."""

    def __init__(self, stages: Sequence[StageCache]) -> None:
        self.layers = [cache for stage in stages for cache in stage.layers]
        self.masks = [mask for stage in stages for mask in stage.masks]
        self.num_settled = 0  # slots that the recurrent states have absorbed
        self._stages = stages
        self._rings = {(mask.window or 0, mask.ring) for mask in self.masks if mask.ring}
        self._recurrent = [each for stage in stages for each in stage.recurrent]
        self._earliest = 0  # the shortest length whose windows the rings still hold

    @property
    def is_recurrent(self) -> bool:
        return bool(self._recurrent)

    @property
    def needs_checkpoints(self) -> bool:
        return bool(self._rings or self._recurrent)

    @property
    def earliest_start(self) -> int:
        """A pass can start here or later, or else at 0. One that starts in between gives nonsense."""
        return max(self._earliest, self.num_settled)

    def tensors(self) -> list[Tensor]:
        slotted = [tensor for stage in self._stages for cache in stage.own for tensor in cache.slotted()]
        return slotted + [cache.state for _, cache in self._recurrent]

    def bytes_read(self, length: int) -> int:
        return sum(stage.bytes_read(length) for stage in self._stages)

    def backlog_of(self, start: int, num_final: int | None) -> tuple[int, int]:
        """Gives the bounds of the slots that this pass lets the recurrent states absorb."""
        if not self._recurrent:
            return start, start
        # A timed or checked pass may start beyond the log. Its results are not used, so it absorbs nothing.
        in_reach = 0 <= start - self.num_settled < self._recurrent[0][1].log.shape[1]
        first = self.num_settled if in_reach else start
        final = start if num_final is None else min(num_final, start)
        return first, max(first, final, start - MOST_UNSETTLED)

    def begin_pass(self, start: int, backlog: tuple[int, int], rows: int) -> None:
        """Takes note of a pass that writes `rows` slots, padding included."""
        if not start:
            self._earliest = 0
            for _, cache in self._recurrent:
                cache.state.zero_()
        self.num_settled = backlog[1] if self._recurrent else 0
        for window, ring in self._rings:
            if (overwritten := start + rows - ring) > 0:
                self._earliest = max(self._earliest, overwritten + window - 1)

    def clear(self) -> None:
        """A NaN from a faulty pass would get through the mask, since 0 times NaN is NaN."""
        for tensor in self.tensors():
            tensor.zero_()

    def segment_bytes(self, first: int, end: int) -> int:
        return sum(view.nbytes for view in self._segment_views(first, end))

    def save_segment(self, first: int, end: int) -> SavedSlots:
        return SavedSlots(first, end, copied(self._segment_views(first, end)))

    def restore_segment(self, segment: SavedSlots) -> None:
        fill(self._segment_views(segment.first, segment.end), segment.tensors)

    def save_checkpoint(self, length: int) -> StateCheckpoint:
        earliest = min(max(self.earliest_start, length - MOST_UNSETTLED), length)
        views = self._checkpoint_views(earliest, length, self.num_settled)
        return StateCheckpoint(earliest, length, self.num_settled, length, copied(views))

    def restore_checkpoint(self, checkpoint: StateCheckpoint) -> None:
        self._earliest = checkpoint.earliest
        self.num_settled = checkpoint.num_settled
        fill(
            self._checkpoint_views(checkpoint.earliest, checkpoint.end, self.num_settled), checkpoint.tensors
        )

    def _segment_views(self, first: int, end: int) -> Iterator[Tensor]:
        for stage in self._stages:
            for tensor in (tensor for cache in stage.whole for tensor in cache.slotted()):
                yield from slots_of(tensor, first, end, stage.kernels.slots_per_line)

    def _checkpoint_views(self, earliest: int, length: int, num_settled: int) -> Iterator[Tensor]:
        for stage in self._stages:
            for mask, keys in stage.rings:
                first = earliest - (mask.window or 0) + 1
                for tensor in keys.slotted():
                    yield from slots_of(tensor, first, length, stage.kernels.slots_per_line)
        for taps, cache in self._recurrent:
            yield cache.state
            yield from slots_of(cache.log, num_settled - taps + 1, length, 1)


def slots_of(tensor: Tensor, first: int, end: int, slots_per_line: int) -> Iterator[Tensor]:
    """Yields the lines that hold these slots: in two pieces if they wrap round a ring."""
    line = max(first, 0) // slots_per_line
    last = -(-end // slots_per_line)
    while line < last:
        piece = tensor[:, line % tensor.shape[1] :][:, : last - line]
        yield piece
        line += piece.shape[1]


def copied(views: Iterable[Tensor]) -> list[Tensor]:
    return [view.to("cpu", copy=True) for view in views]


def fill(views: Iterable[Tensor], saved: list[Tensor]) -> None:
    for view, tensor in zip(views, saved, strict=True):
        view.copy_(tensor)
