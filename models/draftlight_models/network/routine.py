"""A routine is a part of a network that runs as a whole, so that it can be recorded once and replayed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from draftlight_models.kernels.kv_cache import MaskSpec, Placement

# It takes the rows' tokens, their embeddings or hidden states, and a placement for each mask.
Function = Callable[[Tensor, Tensor, Sequence[Placement]], Sequence[Tensor]]


class Routine(NamedTuple):
    function: Function
    width: int  # of the embeddings
    row_counts: tuple[int, ...] = (1,)  # where shapes are fixed, the rows are padded to the next of these
    masks: Sequence[MaskSpec] = ()
    prefill: Function | None = None  # does less, and still fills the caches
    most_replayed: int | None = (
        None  # for recurrent layers: the most draft tokens before a pass of fixed shape
    )
    compiled: Function | None = None  # takes the place of `function` in the fixed shapes
    result_dtype: torch.dtype | None = None  # a fixed shape converts as it copies, which saves a launch
    only_writes: bool = False  # it fills the cache, and what its attention gives is not used
    only_reads: bool = False  # its row has no slot, and sees those before its position
    in_pytorch: bool = False  # it uses no kernels at all
