"""Where the faster of two ways to multiply depends on the GPU, this times both at load."""

from functools import partial

import torch
from torch import Tensor

from draftlight_backend.machine.timing import least_seconds
from draftlight_models.kernels.gpu.builtin import CHANNEL_INT8, LEAST_TILED_ROWS, channel_int8
from draftlight_models.kernels.gpu.formats import FormatSet
from draftlight_models.kernels.interface import MlpWeights
from draftlight_models.network.transformer import Transformer

# Up to the first of these, a pass always reads the weights just once.
CANDIDATE_ROWS = (16, 32, 64, 128)
SHORT_PASSES = (2, 4, 8)  # the fixed shapes that Metal would not tile
TIMED_MATRIX = (8192, 4096)  # more than a Mac's caches hold


def with_faster_padding(offered: FormatSet, device: torch.device, dtype: torch.dtype) -> FormatSet:
    """Finds from how many rows Metal's int8 matmul is quicker with them padded."""
    if offered.formats.get(8) is not CHANNEL_INT8:
        return offered
    matrix = channel_int8(LEAST_TILED_ROWS).store(torch.ones(1, 1).expand(TIMED_MATRIX), device, dtype)
    inputs = (matrix.scales.new_ones(rows, TIMED_MATRIX[1]) for rows in (*SHORT_PASSES, LEAST_TILED_ROWS))
    *as_they_are, padded = least_seconds([partial(matrix.linear, x) for x in inputs], device, repeats=4)
    slower = [rows for rows, seconds in zip(SHORT_PASSES, as_they_are, strict=True) if seconds > padded]
    return offered._replace(
        formats={**offered.formats, 8: channel_int8(min(slower, default=LEAST_TILED_ROWS))}
    )


def choose_direct_rows(network: Transformer) -> None:
    """Without tensor cores, cuBLAS on dequantised weights may win at fewer rows. This finds how many."""
    from draftlight_models.kernels.gpu.triton.kernels import TritonKernels

    kernels = network.kernels
    layer = network.layers[0]
    matrix = layer.feed_forward.gate_up if isinstance(layer.feed_forward, MlpWeights) else layer.mixer_in
    if not isinstance(kernels, TritonKernels) or kernels.tensor_cores or isinstance(matrix, Tensor):
        return

    def seconds(rows: int, most_direct_rows: int) -> float:
        kernels.most_direct_rows = most_direct_rows
        x = network.final_norm.new_zeros(rows, network.spec.hidden)
        return least_seconds([partial(kernels.linear, x, matrix)], kernels.device, repeats=4)[0]

    chosen = CANDIDATE_ROWS[0]
    for rows in CANDIDATE_ROWS[1:]:
        if seconds(rows, rows) > seconds(rows, 0):
            break
        chosen = rows
    kernels.most_direct_rows = chosen
