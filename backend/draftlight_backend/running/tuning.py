"""Where the faster of two ways to multiply depends on the GPU, this times both at load."""

import math
from functools import partial

import torch
from torch import Tensor

from draftlight_backend.machine.graphs import working_on
from draftlight_backend.machine.timing import least_seconds
from draftlight_backend.steps.step import Step
from draftlight_models.kernels.gpu.builtin import CHANNEL_INT8, LEAST_TILED_ROWS, channel_int8
from draftlight_models.kernels.gpu.formats import FormatSet
from draftlight_models.kernels.interface import MlpWeights
from draftlight_models.network.transformer import Transformer, add_feed_forward

from .selfcheck.compare import LAYER_LIMITS, compare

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
    part = layer.feed_forward
    matrix = part.gate_up if isinstance(part, MlpWeights) and not layer.offloaded else layer.mixer_in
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


def choose_streaming(step: Step) -> float:
    """Finds from how many rows it pays to send the CPU's weights to the card. Gives the two ways' difference.

    Sending them takes the same time for any prompt, while the CPU's time grows with every row.
    """
    offload = step.offload
    assert offload
    index, part = min(offload.parts.items())
    stage = next(each for each in step.stages if index in each.network.layer_specs)
    network = stage.network
    gain = part.layer.mlp_norm
    generator = torch.Generator(stage.device).manual_seed(0)
    x = gain.new_empty(min(step.most_streamed, step.context), len(gain)).normal_(generator=generator)
    few = step.max_rows

    def run(rows: int) -> Tensor:
        offload.begin_pass(rows)
        return add_feed_forward(network.kernels, network.spec.layers[index], part.layer, x[:rows].clone())

    with working_on(stage.device):
        difference = compare(run(len(x))[:few], run(few), LAYER_LIMITS[torch.bfloat16], given=x[:few])
        streamed_s, few_s = least_seconds([partial(run, len(x)), partial(run, few)], stage.device, repeats=2)
    rows = max(math.ceil(few * streamed_s / few_s), few + 1)
    offload.streams_from = rows if rows <= len(x) else None
    return difference
