"""The checks run on caches full of noise, since zeros would hide a wrong mask."""

from collections.abc import Iterable

import torch
from torch import Tensor

from draftlight_models.kernels.kv_cache import MOST_LEVEL, LayerCache


def randomised(tensor: Tensor, generator: torch.Generator) -> Tensor:
    if tensor.is_floating_point():
        return tensor.normal_(generator=generator)
    return tensor.random_(-MOST_LEVEL, MOST_LEVEL, generator=generator)


def level_scales(caches: Iterable[object]) -> None:
    """Gives the keys and values of an int8 cache about the size that noise has in any other."""
    for cache in caches:
        if isinstance(cache, LayerCache) and cache.scales is not None:
            cache.scales.abs_().mul_(2 / MOST_LEVEL)
