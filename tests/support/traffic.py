"""Counts the bytes and launches of work on meta tensors, which have a size but no values.

An operator is charged for each tensor that it reads or writes. A kernel that divides its rows into tiles is
charged for the weights, or the keys and values, once for each tile.
"""

from collections import Counter
from math import ceil, prod

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from draftlight_models.kernels.gpu.builtin import LEAST_TILED_ROWS

aten = torch.ops.aten
META = torch.device("meta")
ALLOCATING = {aten.empty, aten.empty_like, aten.new_empty, aten._unsafe_view}
GATHERING = {aten.embedding, aten.index}
SDPA_QUERY_TILE = 32
SM80_QUERY_TILE = 64  # from sm_80 on, for heads of up to 128 (PyTorch's cutlassF.h)
INT4_ROW_TILE = 16  # CUDA's
INT8_ROW_TILE = 32  # Metal's


def size(*values):
    """A broadcast dimension is read once."""
    tensors = [value for value in tree_leaves(values) if torch.is_tensor(value)]
    return sum(
        prod(n for n, stride in zip(t.shape, t.stride(), strict=True) if stride) * t.itemsize for t in tensors
    )


class ListUploads(TorchFunctionMode):
    """These never reach the dispatcher on meta tensors, though on a GPU each waits for its list."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.__name__ in ("tensor", "__getitem__", "__setitem__"):
            given = [part for each in args for part in (each if isinstance(each, tuple) else [each])]
            is_on_card = kwargs.get("device") == META or getattr(args[0], "is_meta", False)
            self.count += is_on_card and any(isinstance(each, list) for each in given)
        return function(*args, **kwargs)


class Traffic(TorchDispatchMode):
    def __init__(self, monkeypatch, query_tile=SDPA_QUERY_TILE):
        super().__init__()
        self.query_tile = query_tile
        self.bytes = 0
        self.launches = []  # each is a name, and a Triton kernel's grid
        self.parts = Counter()  # of the bytes: those that dividing the work among programs adds
        self.blocking_uploads = 0
        self.filled_slots = 0
        # These two are one kernel on a GPU, but would be taken apart on meta tensors.
        monkeypatch.setattr(F, "scaled_dot_product_attention", self._attention)
        monkeypatch.setattr(F, "rms_norm", self._norm)
        for module in triton_modules():
            for name in LAUNCHED & set(vars(module)):
                monkeypatch.setattr(module, name, _Launcher(name, self))

    def __enter__(self):
        self._lists = ListUploads().__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._lists.__exit__(*error)
        self.blocking_uploads += self._lists.count

    def add(self, name, count, grid=()):
        self.bytes += count
        self.launches.append((name, grid))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        kind = operator.overloadpacket
        if any(torch.is_tensor(each) and each.is_cpu and each.dim() for each in tree_leaves(args)):
            is_upload = kwargs.get("device") == META or any(getattr(each, "is_meta", False) for each in args)
            self.blocking_uploads += is_upload and not kwargs.get("non_blocking")
        if kind is aten._weight_int4pack_mm:  # its own rule for shapes takes only fake tensors
            result = args[0].new_empty(len(args[0]), args[3].shape[1])
        else:
            result = operator(*args, **kwargs)
        if operator.is_view or kind in ALLOCATING:
            return result
        count = size(args, {name: value for name, value in kwargs.items() if name != "out"}, result)
        if kind in GATHERING:
            count = 2 * size(result)
        elif kind is aten.index_put_:
            count = 2 * size(args[2])
        elif kind is aten._weight_int4pack_mm:
            count += (ceil(len(args[0]) / INT4_ROW_TILE) - 1) * size(args[1:])
        elif kind is aten._weight_int8pack_mm:
            rows = len(args[0])
            count += ((rows if rows < LEAST_TILED_ROWS else ceil(rows / INT8_ROW_TILE)) - 1) * size(args[1:])
        self.add(str(kind), count)
        return result

    def _attention(self, queries, keys, values, attn_mask, scale):
        tiles = ceil(queries.shape[2] / self.query_tile)
        self.add("attention", size(queries, queries, attn_mask) + tiles * size(keys, values))
        return torch.empty_like(queries)

    def _norm(self, x, *_, **__):
        self.add("norm", 2 * size(x))
        return torch.empty_like(x)


LAUNCHED = {
    "multiply_tiles",
    "dequantise_tiles",
    "move_channels",
    "attend_to_split",
    "merge_splits",
    "norm_row",
    "gate_tile",
    "rotate_head",
    "add_normed_group",
    "prepare_update",
    "scan_columns",
    "gate_and_log",
    "score_experts",
    "choose_experts",
    "multiply_experts",
    "sum_experts",
}


def triton_modules():
    from draftlight_models.kernels.gpu.triton import attention, delta_rule, experts, fused, matmul

    return attention, delta_rule, experts, fused, matmul


class _Launcher:
    """Stands in for a Triton kernel."""

    def __init__(self, name, traffic):
        self._name = name
        self._traffic = traffic

    def __getitem__(self, grid):
        return lambda *args, **_: self._traffic.add(self._name, self._bytes(grid, args), grid)

    def _bytes(self, grid, args):
        if self._name == "multiply_tiles":
            x, weights, out, partial_sums = args[:4]
            self._traffic.parts["partial results"] += 2 * size(partial_sums)
            return size(x, out, out, partial_sums, partial_sums) + grid[0] * size(weights)
        if self._name == "dequantise_tiles":
            return size(args[0]) * grid[1] // len(args[0][0]) + size(args[1])
        if self._name == "attend_to_split":
            qkv, keys, values, *rest = args
            rows, *_, window, _, _ = rest[-7:]
            filled = size(keys, values) * min(self._traffic.filled_slots, window + rows) // keys.shape[1]
            self._traffic.parts["keys read again"] += (grid[0] - 1) * filled
            self._traffic.parts["partial results"] += 2 * size(rest[4:6])
            return size(qkv, rest) + grid[0] * filled
        if self._name == "rotate_head":
            return 3 * size(args[0])
        if self._name == "prepare_update":  # as if the round before had been as long, and all accepted
            projected, _, convolution, *_, vectors, gates, rows = args[:10]
            return size(convolution) + 2 * (
                len(convolution) * size(projected) + rows * size(vectors[0], gates[0])
            )
        if self._name == "scan_columns":
            state, vectors, *_, results, rows = args[:8]
            return size(state, state, results) + 2 * rows * size(vectors[0])
        if self._name == "gate_and_log":
            return size(args[:4], args[1])
        if self._name == "add_normed_group":
            return size(args[0], args)
        return size(args)
