"""Some models read an image a layer at a time, and not a chunk of rows at a time.

In Gemma, a row attends to the image's later rows, so their keys must be in that layer's cache first. Qwen3-VL
adds further rows of its tower between its first layers.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from draftlight_models.kernels.kv_cache import Placement
from draftlight_models.network.routine import Routine
from draftlight_models.network.transformer import Transformer, add_feed_forward, add_mixer

from .cache import StageCache
from .interface import Executor, Pass


class SingleLayer(NamedTuple):
    number: int
    mixer: Executor
    feed_forward: Executor
    looks_ahead: bool

    def mix(self, x: Tensor, start: int, most_rows: int | None) -> Tensor:
        """Kernels that take only so many rows first write every chunk's keys, and then attend."""
        size = most_rows or len(x)
        passes = [Pass(None, start + at, embeddings=x[at : at + size]) for at in range(0, len(x), size)]
        if self.looks_ahead:
            for forward in passes[1:]:
                self.mixer(forward, prefill=True)
            end = start + len(x)
            passes = [replace(each, rows_ahead=end - each.start - each.rows) for each in passes]
        return torch.cat([self.mixer(forward)[0] for forward in passes])


def single_layers(
    network: Transformer,
    cache: StageCache,
    rotations: Sequence[Tensor | None],
    executor_of: Callable[[Routine], Executor],
) -> list[SingleLayer]:
    kernels, vision = network.kernels, network.spec.vision
    assert vision
    specs = list(network.layer_specs.values())

    def mixer(place: int, tokens: Tensor, rows: Tensor, placements: Sequence[Placement]) -> list[Tensor]:
        context = placements[0], rotations[place], cache.layers[place]
        return [add_mixer(kernels, specs[place], network.layers[place], kernels.concat(rows), *context)]

    def feed_forward(place: int, tokens: Tensor, rows: Tensor, _: Sequence[Placement]) -> list[Tensor]:
        return [add_feed_forward(kernels, specs[place], network.layers[place], kernels.concat(rows))]

    layers = []
    for place, (number, mask) in enumerate(zip(network.layer_specs, cache.masks, strict=True)):
        looks_ahead = vision.looks_ahead == "always" or (
            vision.looks_ahead == "in_windows" and bool(mask.window)
        )
        masks = [mask._replace(causal=not looks_ahead)]
        mixing = executor_of(Routine(partial(mixer, place), network.spec.hidden, masks=masks))
        feeding = executor_of(Routine(partial(feed_forward, place), network.spec.hidden))
        layers.append(SingleLayer(number, mixing, feeding, looks_ahead))
    return layers
