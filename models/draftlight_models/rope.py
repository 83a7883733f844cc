"""Rotary position tables."""

import math

import torch
from torch import Tensor

from .config import ModelSpec


def rotation_table(spec: ModelSpec, positions: int) -> Tensor:
    """[position][cosines, sines][head_dim / 2], in float32."""
    frequencies = 1.0 / spec.rope_theta ** (torch.arange(0, spec.head_dim, 2).float() / spec.head_dim)
    if scaling := spec.rope_scaling:
        # Waves that turn often within the original context stay as they are; slow ones are stretched.
        turns = scaling.original_context * frequencies / (2 * math.pi)
        span = scaling.high_freq_factor - scaling.low_freq_factor
        kept = ((turns - scaling.low_freq_factor) / span).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1)
