"""On the CPU kernels, a draft's output head can skip most of the vocabulary."""

from collections.abc import Collection
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from draftlight_models.kernels.cpu.formats import PANEL
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.network.transformer import Transformer

Network = TypeVar("Network", bound=Transformer)


class HeadFilter:
    """The kernels read a head in panels of 16 ids, and compute only the panels that this lists."""

    def __init__(self, network: Transformer) -> None:
        self.is_possible = isinstance(network.kernels, NativeKernels) and network.head is not None
        panels = len(network.head[0].panels) if self.is_possible else 0
        self._chosen = np.append(panels, np.arange(panels))  # a count, and that many panels
        self._ceiling = np.full((panels, PANEL), np.inf, np.float32)

    def installed(self, network: Network) -> Network:
        if not self.is_possible:
            return network
        return replace(network, head=(network.head[0]._replace(chosen=torch.from_numpy(self._chosen)),))

    def restrict(self, count: int, extra_ids: Collection[int] = ()) -> None:
        """From now on only the ids below `count`, `extra_ids` and the rest of their panels are scored."""
        is_chosen = np.zeros(len(self._ceiling), np.bool_)
        is_chosen[: -(-max(count, 1) // PANEL)] = True
        extra = np.fromiter(extra_ids, np.int64, len(extra_ids)) // PANEL
        is_chosen[extra[extra < len(is_chosen)]] = True  # a draft may lack some of the target's tokens
        panels = np.flatnonzero(is_chosen)
        self._chosen[: 1 + len(panels)] = np.append(len(panels), panels)
        self._ceiling[is_chosen != (self._ceiling[:, 0] > 0)] *= -1

    def finish(self, logits: Tensor) -> Tensor:
        """Gives float32 logits, in which every token that was not scored has minus infinity."""
        if self._chosen[0] < len(self._ceiling):
            values = logits.numpy()
            np.minimum(values, self._ceiling.ravel()[: values.shape[1]], out=values)
        return logits.float()
