"""These backends run on a GPU: our Triton kernels, or else the best that PyTorch has for the card."""

from collections.abc import Collection, Sequence

import torch

from draftlight_backend.machine.device import Device
from draftlight_backend.machine.findings import FastPath
from draftlight_models.config.layers import AttentionSpec, MatrixShape
from draftlight_models.config.spec import ModelSpec
from draftlight_models.kernels.gpu.formats import CHUNK_VALUES, FormatSet
from draftlight_models.kernels.gpu.quantised import Formats, QuantisedKernels, can_quantise
from draftlight_models.kernels.gpu.tiles import TILES, tile_bytes
from draftlight_models.kernels.gpu.triton import PREFILL_ROWS
from draftlight_models.kernels.pytorch import TorchKernels

from .interface import AS_STORED, NetworkPlan
from .pytorch import TorchBackend, network_bytes

GPU_OVERHEAD_BYTES = 600 << 20  # an allowance for libraries' workspaces and the graphs themselves


class GpuBackend(TorchBackend):
    usual_prefill_rows = TorchKernels.prefill_rows
    longest_default_context = 8192  # PyTorch's attention leaves most of a card idle, which a long chat shows

    def __init__(
        self, device: Device, dtype: torch.dtype, offered: FormatSet, cache_quant: str = "none"
    ) -> None:
        super().__init__(device, dtype, cache_quant)
        self._offered = offered

    def obstacle(self, spec: ModelSpec, quant: str) -> str | None:
        return None if quant == "none" or can_quantise(spec) else "layer sizes that are multiples of 64"

    def quants(self, specs: Sequence[ModelSpec]) -> list[str]:
        fast = list(self._offered.fast_quants) if all(map(can_quantise, specs)) else []
        if fast and specs[0].storage and self.runs_blocks:
            return [AS_STORED]
        # Main memory is slow, so 16 bits would halve the speed of a GPU that shares it.
        return fast if fast and self.device.shares_memory else ["none", *fast]

    def drawback(self, quant: str) -> str | None:
        if quant in ("none", AS_STORED, *self._offered.fast_quants):
            return None
        if _bits(quant) in self._offered.formats:
            return "its kernel reads the weights again for each drafted token, so speculation will not pay"
        return "it has no kernel for that, so every pass dequantises the weights, which is very slow"

    def kernels(self, plan: NetworkPlan) -> QuantisedKernels:
        return QuantisedKernels(plan.spec, self.device.place, self.dtype, self._formats(plan))

    def workspace_bytes(self, plans: Sequence[NetworkPlan], context: int, round_bytes: int) -> int:
        target, quant, _ = plans[0]
        widest = max(layer.feed_forward.activations(target.hidden) for layer in target.layers)
        activations = widest + 8 * target.hidden + 3 * target.per_layer_channels
        prefill = self.prefill_rows(target) * self._row_bytes(target, activations, context)
        dequantising = 0 if quant == "none" else CHUNK_VALUES * 16
        if self.has_int8_cache(target) and not self.runs_blocks:  # a layer's cache, through float32
            dequantising += 6 * context * max(mixer.slot_values for mixer in target.mixers)
        # An image is encoded between two chunks of a prompt, so the two share their room.
        return max(prefill, self._tower_bytes(target)) + dequantising + round_bytes + GPU_OVERHEAD_BYTES

    def describe(self, active: Collection[FastPath]) -> list[str]:
        kernels = "Triton kernels" if FastPath.TRITON in active else "PyTorch kernels"
        return [kernels, "CUDA graphs"] if FastPath.GRAPHS in active else [kernels]

    def _formats(self, plan: NetworkPlan) -> Formats:
        """A head's error goes straight into the logits and a draft is small, so neither goes below 8 bits."""
        if plan.quant == "none":
            return Formats()
        bits = _bits(plan.quant)
        precise = self._offered.formats.get(8)
        return Formats(precise if plan.drafts_for else self._offered.formats.get(bits, TILES[bits]), precise)

    def _row_bytes(self, target: ModelSpec, activations: int, context: int) -> int:
        """PyTorch's attention needs a mask as long as the context."""
        attention = [mixer for mixer in target.mixers if isinstance(mixer, AttentionSpec)]
        # With sinks, it holds a key head's scores and their softmax too.
        sharing = max((mixer.heads // mixer.kv_heads * (1 + mixer.sinks) for mixer in attention), default=0)
        return 4 * (activations + context * sharing)

    def _rounded_matrix_bytes(self, plan: NetworkPlan, shape: MatrixShape) -> int:
        form = self._formats(plan).layers
        return (
            form.stored_bytes(shape.outputs, shape.inputs)
            if form
            else super()._rounded_matrix_bytes(plan, shape)
        )

    def _rounded_bytes(self, plan: NetworkPlan) -> int:
        sizes = (form and form.stored_bytes for form in self._formats(plan))
        return network_bytes(plan.spec, self.dtype.itemsize, *sizes)


class TritonBackend(GpuBackend):
    usual_prefill_rows = PREFILL_ROWS
    longest_default_context = TorchBackend.longest_default_context
    runs_blocks = True

    def __init__(self, device: Device, dtype: torch.dtype, cache_quant: str = "none") -> None:
        super().__init__(device, dtype, FormatSet(TILES, ("int8", "int4")), cache_quant)

    def kernels(self, plan: NetworkPlan) -> QuantisedKernels:
        from draftlight_models.kernels.gpu.triton.kernels import TritonKernels

        device = self.device
        return TritonKernels(
            plan.spec,
            device.place,
            self.dtype,
            self._formats(plan),
            device.tensor_cores,
            device.multiprocessors,
        )

    def _row_bytes(self, target: ModelSpec, activations: int, context: int) -> int:
        return activations * self.dtype.itemsize

    def _block_bytes(self, outputs: int, inputs: int, kind: str) -> int:
        return tile_bytes(kind, outputs, inputs)


def _bits(quant: str) -> int:
    return 4 if quant == "int4" else 8
