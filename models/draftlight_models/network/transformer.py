"""The transformer is defined once, for every family and every set of kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from draftlight_models.config.spec import ModelSpec
from draftlight_models.kernels.interface import Kernels, Matrix
from draftlight_models.kernels.kv_cache import LayerCache, Placement


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Matrix
    qkv_bias: Tensor | None
    head_gains: Tensor | None  # [query heads, key heads][head_dim]
    attention_out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


def run_layer(
    kernels: Kernels, layer: Layer, x: Tensor, placement: Placement, rotations: Tensor, cache: LayerCache
) -> Tensor:
    qkv = kernels.norm_linear(x, layer.attention_norm, layer.qkv)
    attended = kernels.attend(qkv, layer.qkv_bias, layer.head_gains, rotations, cache, placement)
    x = kernels.add_linear(x, attended, layer.attention_out)
    return kernels.add_linear(x, kernels.norm_gated(x, layer.mlp_norm, layer.gate_up), layer.down)


@dataclass(frozen=True)
class Transformer:
    spec: ModelSpec
    kernels: Kernels
    embedding: Matrix
    layers: list[Layer]
    final_norm: Tensor
    head: Matrix

    def hidden_states(
        self,
        tokens: Tensor,
        placement: Placement,
        rotations: Tensor,
        cache: list[LayerCache],
        layer_function: Callable[..., Tensor] = run_layer,
    ) -> Tensor:
        x = self.kernels.embed(tokens, self.embedding)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x = layer_function(self.kernels, layer, x, placement, rotations, layer_cache)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.norm_linear(hidden, self.final_norm, self.head)[:, : self.spec.vocab_rows]

    def keep_path(self, cache: list[LayerCache], start: int, path: Sequence[int]) -> None:
        """Moves the slots at these offsets from `start` together. A chain's are in place already."""
        if list(path) != list(range(len(path))):
            for layer_cache in cache:
                self.kernels.move_slots(layer_cache, [start + offset for offset in path], start)

    def tensors_read_each_pass(self) -> list[Tensor]:
        return _tensors_in((*self.layers, self.final_norm, self.head))

    def bytes_read_each_pass(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors_read_each_pass())


def _tensors_in(part: object) -> list[Tensor]:
    if isinstance(part, tuple):
        return [tensor for each in part for tensor in _tensors_in(each)]
    return [part] if isinstance(part, Tensor) else []
