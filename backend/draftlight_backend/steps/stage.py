"""A stage is a run of a model's layers on one backend, with their caches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from draftlight_backend.machine.graphs import Capture, Replayer, upload, working_on
from draftlight_backend.requests import MAX_K
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.kv_cache import MAX_TREE_ROWS, MOST_UNSETTLED, Placement
from draftlight_models.network.routine import Routine
from draftlight_models.network.transformer import Transformer, run_layer

from .cache import StageCache
from .images import SingleLayer, single_layers
from .interface import Executor, NewExecutor


class Shapes(NamedTuple):
    row_counts: tuple[int, ...] = ()  # a pass is padded to the next of these
    most_pieces: int = 1  # a longer chain may be run as this many passes of the largest count
    most_replayed: int = 0  # draft tokens before a pass, which a recurrent state may not absorb yet


NO_SHAPES = Shapes()
# Each pair is for the target, then for the draft, which reads two tokens after a fully accepted round.
# A draft that has sat out some rounds catches up in pieces, since launching its kernels singly takes longer.
GPU_SHAPES = (
    Shapes((1, 4, 8, 16, MAX_TREE_ROWS)),
    Shapes((1, 2, MAX_TREE_ROWS), most_pieces=4, most_replayed=MOST_UNSETTLED),
)
CPU_SHAPES = (Shapes((1, 5, 9, MAX_K + 1)), Shapes((1, 2), most_replayed=MOST_UNSETTLED))


@dataclass(frozen=True)
class Stage:
    """A copy with other shapes or kernels shares the weights and the cache, and has executors of its own."""

    network: Transformer
    cache: StageCache
    rotations: Sequence[Tensor | None]
    device: torch.device
    max_rows: int
    new_executor: NewExecutor
    taps: Sequence[int] = ()  # the model's layers whose outputs a drafter reads
    shapes: Shapes = NO_SHAPES
    capture: Capture | None = None
    layer_function: Callable[..., Tensor] = run_layer

    @property
    def is_native(self) -> bool:
        return isinstance(self.network.kernels, NativeKernels)

    @cached_property
    def from_tokens(self) -> Executor:
        return self._layers(embeds=True)

    @cached_property
    def from_embeddings(self) -> Executor:
        return self._layers(embeds=False)

    @cached_property
    def from_image(self) -> Executor:
        return self._layers(embeds=False, is_image=True) if self.network.per_layer else self.from_embeddings

    @cached_property
    def single_layers(self) -> list[SingleLayer]:
        return single_layers(self.network, self.cache, self.rotations, self._unpadded_executor)

    def _unpadded_executor(self, routine: Routine) -> Executor:
        return self.new_executor(
            routine._replace(row_counts=()), self.network.kernels, self.cache.capacity, None
        )

    def keep_path(self, start: int, path: Sequence[int]) -> None:
        """Moves the slots at these offsets from `start` together. Padding moves slots onto themselves."""
        offsets = [[*path, *range(len(path), MAX_TREE_ROWS)], range(MAX_TREE_ROWS)]
        with working_on(self.device):
            moves, move = self._mover
            moves.copy_(upload([[start + offset for offset in row] for row in offsets], self.device))
            move()

    @cached_property
    def _mover(self) -> tuple[Tensor, Callable[[], None]]:
        """It is captured while it moves nothing, since a capture runs its work twice."""
        moves = torch.arange(MAX_TREE_ROWS, device=self.device).repeat(2, 1)
        work = partial(self.network.kernels.move_slots, self.cache.own, moves)
        replayer = Replayer(None if self.is_native else self.capture)
        replayer.prepare("move", work)
        return moves, partial(replayer.run, "move", work)

    def executor_of(self, routine: Routine) -> Executor:
        routine = routine._replace(row_counts=self.shapes.row_counts)
        return self.new_executor(routine, self.network.kernels, self.cache.capacity, self.capture)

    def _layers(self, embeds: bool, is_image: bool = False) -> Executor:
        network = self.network
        taps = self.taps
        rotations = self.rotations
        caches = self.cache.layers

        def run(
            layer: Callable[..., Tensor],
            depth: int | None,
            tokens: Tensor,
            rows: Tensor,
            placements: Sequence[Placement],
        ) -> list[Tensor]:
            x = network.embed(tokens) if embeds else network.kernels.concat(rows)  # the layers overwrite it
            return network.run_layers(tokens, x, placements, rotations, caches[:depth], taps, layer, is_image)

        # A prefill needs no layer past the last one that caches or is tapped.
        needed = [
            index in taps or spec.mixer.kv_source is None for index, spec in network.layer_specs.items()
        ]
        depth = max((place + 1 for place, is_needed in enumerate(needed) if is_needed), default=0)
        routine = Routine(
            partial(run, run_layer, None),
            width=0 if embeds else network.spec.hidden,
            masks=self.cache.masks,
            prefill=partial(run, run_layer, depth),
            most_replayed=self.shapes.most_replayed if self.cache.recurrent else None,
            compiled=partial(run, self.layer_function, None),
        )
        return self.executor_of(routine)
