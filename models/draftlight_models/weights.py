"""safetensors files, or random numbers, to a Transformer, one tensor at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .config import ModelSpec
from .errors import DraftlightError
from .files import weight_files
from .kernels.interface import Kernels, Matrix
from .transformer import Layer, Transformer

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Weights(Protocol):
    def read(self, name: str, *shape: int) -> Tensor: ...


class RandomWeights:
    """Scaled so that activations keep their size from layer to layer. The same on every run."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def read(self, name: str, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16, device=self._generator.device)
        limit = (3 / shape[-1]) ** 0.5
        return values.uniform_(-limit, limit, generator=self._generator) if shape[1:] else values.fill_(1)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file_of: dict[str, Path] = {}
        for name in weight_files(folder):
            with _open(folder / name) as file:
                self._file_of.update(dict.fromkeys(file.keys(), folder / name))

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self._file_of:
            raise DraftlightError(f"The weights in {self.folder} have no tensor {name}.")
        # Opened for each tensor, so that the pages read so far do not pile up in this process's memory.
        with _open(self._file_of[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.dtype not in FLOAT_TYPES:
            raise DraftlightError(f"{name} is {tensor.dtype}; pre-quantised checkpoints are not supported.")
        if tensor.shape != shape:
            raise DraftlightError(
                f"{name} in {self.folder} has the shape {tuple(tensor.shape)}, "
                f"but config.json implies {shape}."
            )
        return tensor


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except FileNotFoundError as error:
        raise DraftlightError(f"{path} is missing.") from error
    except (SafetensorError, OSError) as error:
        raise DraftlightError(f"{path} is damaged or cut short ({error}). Download it again.") from error


def load_transformer(
    weights: Weights, spec: ModelSpec, kernels: Kernels, on_layer: Callable[[int], None] = lambda done: None
) -> Transformer:
    def vocabulary_matrix(name: str) -> Matrix:
        return kernels.store_vocabulary(weights.read(name, spec.vocab_rows, spec.hidden))

    embedding = vocabulary_matrix("model.embed_tokens.weight")
    layers = []
    for index in range(spec.layers):
        on_layer(index)
        layers.append(_load_layer(weights, index, spec, kernels))
    final_norm = kernels.store_vector(weights.read("model.norm.weight", spec.hidden))
    head = embedding if spec.tied_head else vocabulary_matrix("lm_head.weight")
    on_layer(spec.layers)
    return Transformer(spec, kernels, embedding, layers, final_norm, head)


def _load_layer(weights: Weights, index: int, spec: ModelSpec, kernels: Kernels) -> Layer:
    def read(name: str, *shape: int) -> Tensor:
        return weights.read(f"model.layers.{index}.{name}.weight", *shape)

    hidden, inner = spec.hidden, spec.intermediate
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    qkv_rows = {"q": queries, "k": keys, "v": keys}
    qkv = [read(f"self_attn.{part}_proj", rows, hidden) for part, rows in qkv_rows.items()]
    return Layer(
        attention_norm=kernels.store_vector(read("input_layernorm", hidden)),
        qkv=kernels.store_matrix(*qkv),
        attention_out=kernels.store_matrix(read("self_attn.o_proj", hidden, queries)),
        mlp_norm=kernels.store_vector(read("post_attention_layernorm", hidden)),
        gate_up=kernels.store_gated(read("mlp.gate_proj", inner, hidden), read("mlp.up_proj", inner, hidden)),
        down=kernels.store_matrix(read("mlp.down_proj", hidden, inner)),
    )
