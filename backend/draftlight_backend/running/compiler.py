"""This runs torch.compile on the decode steps, for unquantised weights on a CPU.

It compiles one layer, which every layer of a pass reuses. A whole pass takes ten times as long.
"""

import types
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from draftlight_models.config.layers import MixerSpec
from draftlight_models.kernels.interface import Kernels
from draftlight_models.kernels.kv_cache import Placement
from draftlight_models.network.transformer import Layer, run_layer


def compile_layer() -> Callable[..., Tensor]:
    @cache
    def compiled_for(spec: MixerSpec) -> Callable[..., Tensor]:
        # Dynamo limits the shapes of each code object, so every kind of layer compiles a copy of its own.
        own_copy = types.FunctionType(run_layer.__code__.replace(), run_layer.__globals__)
        return torch.compile(own_copy, fullgraph=True, dynamic=False)

    def layer(
        kernels: Kernels, spec: MixerSpec, weights: Layer, x: Tensor, placement: Placement, *rest: Any
    ) -> Tensor:
        torch._dynamo.maybe_mark_dynamic(placement.mask, 1)  # one compilation serves every length of chat
        return compiled_for(spec)(kernels, spec, weights, x, placement, *rest)

    return layer
