"""A checkpoint may stack, interleave or transpose the matrices that a layer's spec names. This finds them.

All of a layer's experts count as one matrix, with one expert's rows after another's.
"""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Protocol

import torch
from torch import Tensor

from draftlight_models.config.block_types import GROUP
from draftlight_models.config.layers import EXPERTS, MatrixShape, MatrixStack
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.blocks import BlockMatrix, LazyMatrix, StoredMatrix

OUR_NAMES = {  # for the parts of other families' names
    r"^language_model\.|(?<=^model\.)(language|text)_model\.": "",  # in a model that also sees or hears
    r"block_sparse_moe\.input_linear\.weight": f"{EXPERTS}gate_up_proj",
    r"block_sparse_moe\.output_linear\.weight": f"{EXPERTS}down_proj",
    r"block_sparse_moe\.router\.layer\.|(?<=\d\.)router\.(proj\.)?|mlp\.gate\.": "mlp.router.",
    r"block_sparse_moe\.": "mlp.",
    r"(?<=\d\.)experts\.": EXPERTS,
    r"mlp\.shared_expert\.": "mlp.",
    r"_codebook\.weight": "_codebook",
}
FUSED_NAMES = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj"}  # by a stack's first matrix
MXFP4_BYTES = GROUP // 2


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def shape_of(self, name: str) -> tuple[int, ...]: ...

    def rows_of(self, name: str, *shape: int, of_bytes: bool = False) -> LazyMatrix:
        """Checks the tensor's shape, and takes all dimensions but the last as rows."""


Reader = Callable[[], StoredMatrix]


def our_name(stored: str) -> str:
    for pattern, ours in OUR_NAMES.items():
        stored = re.sub(pattern, ours, stored)
    return stored


def find_stack(tensors: Tensors, prefix: str, stack: MatrixStack) -> list[Reader]:
    """Checks the shapes of the tensors that hold these matrices, and reads nothing yet."""
    first = stack[0]
    if first.name.startswith(EXPERTS):
        return [_find_experts(tensors, prefix, each) for each in stack]
    fused = prefix + re.sub(r"\w+_proj", lambda part: FUSED_NAMES.get(part[0], ""), first.name)
    if prefix + first.name in tensors or fused not in tensors:
        return [partial(_part, tensors.rows_of(prefix + each.name, *each[1:3]), 0, each) for each in stack]
    whole = tensors.rows_of(fused, sum(each.outputs for each in stack), first.inputs)
    starts = (sum(each.outputs for each in stack[:index]) for index in range(len(stack)))
    return [partial(_part, whole, start, each) for start, each in zip(starts, stack, strict=True)]


def _part(whole: LazyMatrix, first: int, shape: MatrixShape) -> LazyMatrix:
    return LazyMatrix(shape[1:3], lambda rows: whole[first + rows.start : first + rows.stop])


def _find_experts(tensors: Tensors, prefix: str, shape: MatrixShape) -> Reader:
    count, inputs = shape.experts, shape.inputs
    outputs = shape.outputs // count
    part = shape.name.removeprefix(EXPERTS)
    prefix += EXPERTS
    if f"{prefix}0.{part}" in tensors:
        if (extra := f"{prefix}{count}.{part}") in tensors:
            raise DraftlightError(f"The weights have {extra}, but config.json gives only {count} experts.")
        apart = [tensors.rows_of(f"{prefix}{expert}.{part}", outputs, inputs) for expert in range(count)]
        return partial(_by_expert, shape, lambda expert: apart[expert][:])

    is_down = part.startswith("down")
    name = prefix + ("down_proj" if is_down else "gate_up_proj")
    stored = outputs if is_down else 2 * outputs
    # Only gpt-oss has biases. Its gates and ups take turns, and its floats are transposed.
    is_gpt_oss = f"{name}_bias" in tensors
    half = int(part.startswith("up"))
    own = slice(half, None, 2) if is_gpt_oss else slice(half * outputs, (half + 1) * outputs)
    own = slice(None) if is_down else own
    if f"{name}_blocks" in tensors:
        sizes = (count, stored, inputs // GROUP)
        nibbles = tensors.rows_of(f"{name}_blocks", *sizes, MXFP4_BYTES, of_bytes=True)
        return partial(_mxfp4, shape, nibbles, tensors.rows_of(f"{name}_scales", *sizes, of_bytes=True), own)
    # Qwen3-VL's are transposed too, which only their shape tells.
    if is_gpt_oss or (stored != inputs and tensors.shape_of(name)[1:] == (inputs, stored)):
        columns = tensors.rows_of(name, count, inputs, stored)
        return partial(_by_expert, shape, lambda expert: _rows_of_expert(columns, expert, count).T[own])
    rows = tensors.rows_of(name, count, stored, inputs)
    return partial(_by_expert, shape, lambda expert: _rows_of_expert(rows, expert, count)[own])


def _rows_of_expert(matrix: LazyMatrix, expert: int, count: int) -> Tensor:
    size = len(matrix) // count
    return matrix[expert * size : (expert + 1) * size]


def _by_expert(shape: MatrixShape, read_expert: Callable[[int], Tensor]) -> LazyMatrix:
    """One expert is held at a time."""
    size = shape.outputs // shape.experts
    read = lru_cache(maxsize=1)(read_expert)

    def read_rows(rows: slice) -> Tensor:
        experts = range(rows.start // size, -(-rows.stop // size))
        return torch.cat([read(e)[max(rows.start - e * size, 0) : rows.stop - e * size] for e in experts])

    return LazyMatrix(shape[1:3], read_rows)


def _mxfp4(shape: MatrixShape, nibbles: LazyMatrix, scales: LazyMatrix, own: slice) -> BlockMatrix:
    """A checkpoint's byte holds two neighbours. In GGUF's blocks it holds a weight from each half."""
    count = shape.experts
    blocks = torch.empty(
        count, shape.outputs // count, shape.inputs // GROUP, 1 + MXFP4_BYTES, dtype=torch.uint8
    )
    for expert, into in enumerate(blocks):
        pairs = _rows_of_expert(nibbles, expert, count).view(-1, into.shape[1], MXFP4_BYTES)[own]
        first, second = pairs.chunk(2, dim=-1)
        into[..., 0] = _rows_of_expert(scales, expert, count)[own]
        into[..., 1::2] = first & 15 | second << 4
        into[..., 2::2] = first >> 4 | second & 240
    return BlockMatrix("MXFP4", blocks.view(shape.outputs, -1), shape.inputs)
