"""This builds the tables of rotary position embeddings (RoPE)."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from draftlight_models.config.rope_scaling import (
    FactorScaling,
    Llama3Scaling,
    LongScaling,
    RopeSpec,
    YarnScaling,
)
from draftlight_models.config.spec import ModelSpec


def rotation_tables(
    spec: ModelSpec, positions: int, store: Callable[[Tensor], Tensor], context: int | None = None
) -> list[Tensor | None]:
    """Gives each layer's table. Layers with the same RoPE share one. `positions` may have some to spare."""
    ropes = {mixer.rope for mixer in spec.mixers}
    tables = {rope: store(rotation_table(rope, positions, context)) if rope else None for rope in ropes}
    return [tables[mixer.rope] for mixer in spec.mixers]


def places_around(
    grids: Sequence[tuple[int, int, int]], slots: int, sections: Sequence[int], waves: int
) -> Tensor:
    """Gives Qwen's [slot][wave] positions, where each grid is an image's first slot, rows and columns.

    The waves turn with time, height and width in rotation. An image moves the text on by its longer side.
    """
    places = torch.arange(slots).repeat(3, 1)
    for start, rows, columns in grids:
        end = start + rows * columns
        origin = int(places[0, start])
        places[:, start:end] = origin + torch.cartesian_prod(*map(torch.arange, (1, rows, columns))).T
        places[:, end:] -= rows * columns - max(rows, columns)
    return places[[wave % 3 if wave < 3 * sections[wave % 3] else 0 for wave in range(waves)]].T.contiguous()


def rotation_table(spec: RopeSpec, positions: int | Tensor, context: int | None = None) -> Tensor:
    """Returns a float32 table of [position][cosines, sines][dims / 2], for a count or for given positions."""
    places = positions if isinstance(positions, Tensor) else torch.arange(positions)[:, None]
    frequencies = 1.0 / spec.theta ** (torch.arange(0, spec.dims, 2).float() / spec.dims)
    length = 1.0
    scaling = spec.scaling
    if isinstance(scaling, FactorScaling):
        frequencies = frequencies / torch.tensor(scaling.factors)
    elif isinstance(scaling, LongScaling):
        # The context decides and not the chat's length, since keys in the cache cannot be turned again.
        is_long = (context or len(places)) > scaling.original_context
        frequencies = frequencies / torch.tensor(scaling.long_factors if is_long else scaling.short_factors)
        length = scaling.attention_factor
    elif scaling:
        # Waves that turn often within the original context stay as they are; slow ones are stretched.
        if isinstance(scaling, YarnScaling):
            kept = _kept_by_yarn(spec, scaling)
            length = scaling.attention_factor
        else:
            kept = _kept_by_llama3(frequencies, scaling)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    angles = places.float() * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1) * length


def _kept_by_llama3(frequencies: Tensor, scaling: Llama3Scaling) -> Tensor:
    """Says how much of each frequency stays unscaled, as a ramp over its number of turns."""
    turns = scaling.original_context * frequencies / (2 * math.pi)
    span = scaling.high_freq_factor - scaling.low_freq_factor
    return ((turns - scaling.low_freq_factor) / span).clamp(0, 1)


def _kept_by_yarn(spec: RopeSpec, scaling: YarnScaling) -> Tensor:
    """Says how much of each frequency stays unscaled, as a ramp over its index."""

    def wave_with(turns: float) -> float:
        return spec.dims / 2 * math.log(scaling.original_context / (2 * math.pi * turns), spec.theta)

    first = wave_with(scaling.beta_fast)
    last = wave_with(scaling.beta_slow)
    if scaling.truncate:
        first = float(math.floor(first))
        last = float(math.ceil(last))
    # The last wave is dims / 2 - 1, but this is the bound that models were tuned with.
    first = max(first, 0)
    last = min(last, spec.dims - 1)
    return 1 - ((torch.arange(spec.dims // 2) - first) / (last - first or 1e-3)).clamp(0, 1)
