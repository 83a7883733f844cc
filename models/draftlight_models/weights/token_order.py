"""A Gemma assistant stores one tensor of token ids, where all other weights are floats."""

import torch
from safetensors import safe_open
from torch import Tensor

from draftlight_models.errors import DraftlightError
from draftlight_models.files import weight_files

from .checkpoint import Checkpoint, Weights


def read_token_order(weights: Weights, name: str, size: int) -> Tensor:
    """Random weights keep the ids in their own order."""
    if not isinstance(weights, Checkpoint):
        return torch.arange(size)
    for file_name in weight_files(weights.folder):
        with safe_open(weights.folder / file_name, framework="pt") as file:
            if name in file.keys():  # noqa: SIM118 - no mapping
                order: Tensor = file.get_tensor(name).to(torch.int64, copy=True)
                if order.shape == (size,) and order.min() >= 0 and order.max() < size:
                    return order
    raise DraftlightError(f"The weights in {weights.folder} have no {name} with {size} token ids.")
