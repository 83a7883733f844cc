"""A trained drafter also norms and joins activations between the operations that a transformer needs."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .cpu.native import NativeKernels


class Glue(Protocol):
    """No later operation of the same pass overwrites a result, unless it is given that as its residual."""

    def norm(self, x: Tensor, gain: Tensor) -> Tensor: ...

    def join(self, *parts: Tensor) -> Tensor:
        """Puts the parts' channels side by side. It copies even a single part."""


class TorchGlue:
    def __init__(self, epsilon: float) -> None:
        self._epsilon = epsilon

    def norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x, gain.shape, gain, self._epsilon)

    def join(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=1)


class GluedKernels(NativeKernels):
    """These are the CPU kernels with the glue, which is recorded into the same program."""

    def norm(self, x: Tensor, gain: Tensor) -> Tensor:
        out = self.join(torch.zeros_like(x))
        self._program.add(
            "add_normed", out, x, gain, None, len(gain), len(gain), float(self.spec.norm_epsilon)
        )
        return out

    def join(self, *parts: Tensor) -> Tensor:
        out = parts[0].new_zeros(len(parts[0]), sum(part.shape[1] for part in parts))
        first_channel = 0
        for part in parts:
            self.copy_into(out, first_channel, part)
            first_channel += part.shape[1]
        return out
