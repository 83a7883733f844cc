"""A vision tower turns an image into the rows that the language model reads in place of tokens' embeddings.

It runs once for an image, on PyTorch's own operators. Each layer's weights are read from their file, used for
the whole image and dropped, so a tower takes no memory between images. Tensors have llama.cpp's names.
"""

import math
from collections.abc import Callable, Generator
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftlight_models.config.vision import MLP_ROWS, Layout, VisionSpec
from draftlight_models.errors import DraftlightError

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

TowerWeights = Callable[[str], Tensor | None]
ROPE_THETA = {"qwen": 1e4, "gemma4": 100.0}


class Tower:
    def __init__(
        self, spec: VisionSpec, weights: TowerWeights, device: torch.device, dtype: torch.dtype
    ) -> None:
        """Products take `dtype`. The residual stream and the norms stay in float32."""
        self._spec = spec
        self._weights = weights
        self._device = device
        self._dtype = dtype
        self._find = cache(self._load)

    def encode(self, pixels: "Pixels", layout: Layout) -> Generator[float, None, Tensor]:
        """Yields the share that is done. Gives [token][channel], with any deepstack rows side by side."""
        spec = self._spec
        tiles = [self._embedded(each) for each in _tiles(spec, pixels, layout)]
        rows, columns = (side * spec.merge for side in layout.grid)
        angles = self._angles(rows, columns) if spec.kind in ROPE_THETA else None
        further = []
        for layer in range(spec.layers):
            self._find.cache_clear()
            name = f"v.blk.{layer}."
            for index, x in enumerate(tiles):
                yield (layer + index / len(tiles)) / spec.layers
                x += self._attention(name, x, angles)
                for part in x.split(MLP_ROWS):
                    part += self._mlp(name, part)
            if layer in spec.deepstack:
                name = f"v.deepstack.{layer}."
                merged = self._norm(f"{name}norm", self._merged(tiles[0], layout).flatten(1))
                further.append(self._linear(f"{name}fc2", F.gelu(self._linear(f"{name}fc1", merged))))
        self._find.cache_clear()
        return torch.cat([torch.cat([self._projected(x, layout) for x in tiles]), *further], dim=1).cpu()

    def _embedded(self, tile: Tensor) -> Tensor:
        spec = self._spec
        side = spec.patch * (spec.merge if spec.kind == "gemma4_unified" else 1)
        rows, columns = tile.shape[0] // side, tile.shape[1] // side
        patches = tile.to(self._device).view(rows, side, columns, side, 3).permute(0, 2, 4, 1, 3).flatten(2)
        table = self._need("v.position_embd.weight")
        if spec.kind == "gemma4_unified":
            patches = self._norm("v.patch_norm.1", patches, 1e-5)
        x = self._linear("v.patch_embd", patches).float()
        if spec.kind == "gemma4_unified":
            x = self._norm("v.patch_norm.2", x, 1e-5)
        if spec.kind.startswith("gemma4"):
            x = x + table[0, None, :columns] + table[1, :rows, None]
        elif spec.kind == "qwen":
            square = table.float().T.reshape(1, spec.width, math.isqrt(len(table)), -1)
            x = x + F.interpolate(square, (rows, columns), mode="bilinear", align_corners=True)[0].permute(
                1, 2, 0
            )
        else:
            x = x + table.view(rows, columns, -1)
        return x.flatten(0, 1).contiguous()

    def _angles(self, rows: int, columns: int) -> Tensor:
        """Gives [patch][row, column][wave]."""
        half = self._spec.head_dim // 2
        waves = 1 / ROPE_THETA[self._spec.kind] ** (torch.arange(0, half, 2) / half)
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
        return (places[:, :, None] * waves).to(self._device)

    def _attention(self, name: str, x: Tensor, angles: Tensor | None) -> Tensor:
        spec = self._spec
        normed = self._norm(f"{name}ln1", x).to(self._dtype)
        if spec.kind == "qwen":
            parts = list(self._linear(f"{name}attn_qkv", normed).chunk(3, dim=1))
        else:
            parts = [self._linear(f"{name}attn_{part}", normed) for part in "qkv"]
        q, k, v = (part.unflatten(1, (-1, spec.head_dim)) for part in parts)
        if spec.kind == "gemma4":  # it turns one half of a head by the column, and the other by the row
            assert angles is not None
            q, k, v = (
                self._norm(f"{name}attn_{part}_norm", each)
                for part, each in zip("qkv", (q, k, v), strict=True)
            )
            q, k = (
                _rotated(each.unflatten(2, (2, -1)), angles.flip(1)[:, None]).flatten(2) for each in (q, k)
            )
        elif angles is not None:
            q, k = (_rotated(each, angles.flatten(1)[:, None]) for each in (q, k))
        dtype = torch.float32 if x.is_cpu else self._dtype  # PyTorch's CPU attention is slower in bfloat16
        q, k, v = (each.to(dtype).transpose(0, 1)[None] for each in (q, k, v))
        scale = 1.0 if spec.kind == "gemma4" else None
        attended = F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=q.shape != k.shape)
        out = self._linear(f"{name}attn_out", attended[0].transpose(0, 1).flatten(1))
        return self._norm(f"{name}attn_post_norm", out) if spec.kind == "gemma4" else out

    def _mlp(self, name: str, x: Tensor) -> Tensor:
        normed = self._norm(f"{name}ln2", x).to(self._dtype)
        inner = self._linear(f"{name}ffn_up", normed)
        if self._spec.kind != "gemma4":
            return self._linear(f"{name}ffn_down", F.gelu(inner, approximate="tanh"))
        gated = inner * F.gelu(self._linear(f"{name}ffn_gate", normed), approximate="tanh")
        return self._norm(f"{name}ffn_post_norm", self._linear(f"{name}ffn_down", gated))

    def _merged(self, x: Tensor, layout: Layout) -> Tensor:
        """Gives [token][patch of the token][channel]."""
        (rows, columns), merge = layout.grid, self._spec.merge
        return x.view(rows, merge, columns, merge, -1).transpose(1, 2).reshape(rows * columns, merge**2, -1)

    def _projected(self, x: Tensor, layout: Layout) -> Tensor:
        spec = self._spec
        if spec.kind == "gemma4_unified":
            x = self._norm("v.patch_norm.3", x, 1e-5)
        elif spec.kind == "gemma4":
            x = self._merged(x, layout).mean(1) * spec.width**0.5
            if (bias := self._find("v.std_bias")) is not None:
                x = (x - bias) * self._need("v.std_scale")
        else:
            x = self._merged(self._norm("v.post_ln", x), layout)
        if spec.kind == "smolvlm":
            return self._linear("mm.model.fc", x.flatten(1))
        if spec.kind == "qwen":
            return self._linear("mm.2", F.gelu(self._linear("mm.0", x.flatten(1))))
        if spec.kind == "gemma3":
            normed = self._norm("mm.soft_emb_norm", x.mean(1))
            return normed.to(self._dtype) @ self._need("mm.input_projection.weight")
        return self._linear("mm.input_projection", F.rms_norm(x, x.shape[-1:], eps=spec.epsilon))

    def _norm(self, name: str, x: Tensor, epsilon: float | None = None) -> Tensor:
        """One with a bias is a layer norm, and any other an RMS norm."""
        weight = None if name.endswith("attn_v_norm") else self._need(f"{name}.weight")
        epsilon = epsilon or self._spec.epsilon
        if (bias := self._find(f"{name}.bias")) is None:
            return F.rms_norm(x.float(), x.shape[-1:], weight, epsilon)
        return F.layer_norm(x.float(), x.shape[-1:], weight, bias, epsilon)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        bias = self._find(f"{name}.bias")
        x = self._clipped(f"{name}.input", x.to(self._dtype))
        out = _product(x, self._need(f"{name}.weight").flatten(1), None if bias is None else bias.to(x.dtype))
        return self._clipped(f"{name}.output", out)

    def _clipped(self, name: str, x: Tensor) -> Tensor:
        """Gemma 4's smaller towers were trained with bounds on each product."""
        if (low := self._find(f"{name}_min")) is None:
            return x
        return x.clamp(low.to(x.dtype), self._need(f"{name}_max").to(x.dtype))

    def _need(self, name: str) -> Tensor:
        if (tensor := self._find(name)) is None:
            raise DraftlightError(f"The model's vision tower has no tensor for {name}.")
        return tensor

    def _load(self, name: str) -> Tensor | None:
        tensor = self._weights(name)
        return (
            None
            if tensor is None
            else tensor.to(self._device, self._dtype if tensor.ndim > 1 else torch.float32)
        )


def _tiles(spec: VisionSpec, pixels: "Pixels", layout: Layout) -> Generator[Tensor, None, None]:
    """Gives each as [row][column][colour]. The whole image comes last."""
    for size in layout.sizes:
        pixels = pixels.resize(size, spec.resampling)
    side = spec.tile
    corners = [
        (column * side, row * side) for row in range(layout.tiles[0]) for column in range(layout.tiles[1])
    ]
    tiles = [pixels.crop((left, top, left + side, top + side)) for left, top in corners]
    for tile in (*tiles, pixels.resize((side, side), spec.resampling) if tiles else pixels):
        yield (torch.from_numpy(np.array(tile)) / 255 - torch.tensor(spec.mean)) / torch.tensor(
            spec.deviation
        )


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In float32 a convolution goes to oneDNN, and `linear` to MKL, which has half its speed on AMD."""
    if not (x.is_cpu and x.dtype == torch.float32):
        return F.linear(x, weight, bias)
    channels_last = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    out = F.conv2d(channels_last, weight[:, :, None, None], bias)
    return out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    cosines, sines = angles.cos(), angles.sin()
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], dim=-1)
