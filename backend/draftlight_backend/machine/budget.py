"""This is the one estimate of the memory that a pair needs, on a CPU or a GPU, and of what fits.

It is checked before any weights download, because Linux kills a process that outgrows memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from draftlight_backend.requests import DEFAULT_CONTEXT, MAX_K
from draftlight_models.config.spec import ModelSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.cpu.native import cache_capacity, packed_bytes
from draftlight_models.kernels.gpu.formats import CHUNK_VALUES, stored_bytes

GPU_PREFILL_ROWS = 512
# A PyTorch cache has room for a static pass's padding rows and rounded window. That window must also never
# be the whole cache, since the compiler would treat that as another shape.
SPARE_SLOTS = 48

# These two are allowances, not measurements.
GPU_OVERHEAD_BYTES = 600 << 20  # for libraries' workspaces and the graphs themselves
CPU_OVERHEAD_BYTES = 300 << 20  # for buffers, and for the tensor that is being read

VOCABULARY_SIZED_BUFFERS = 20  # logits, probabilities and the temporaries of sorting them
SHORT_CONTEXTS = (2048, 1024, 512)


class Setting(NamedTuple):
    quant: str
    context: int

    def flags(self) -> str:
        return f"--quant {self.quant} --context {self.context}"


def bits_for(quant: str, is_draft: bool) -> int | None:
    """A draft stays at 8 bits, since it is small and would guess worse at 4."""
    if quant == "none":
        return None
    return 4 if quant == "int4" and not is_draft else 8


def weight_bytes(spec: ModelSpec, bits: int | None, float_bytes: int, native: bool = False) -> int:
    """With `native`, the weights are in the CPU kernels' format and their vectors are float32."""

    def matrix_bytes(outputs: int, inputs: int, bits: int | None) -> int:
        if not bits:
            return outputs * inputs * float_bytes
        return packed_bytes(outputs, inputs, bits) if native else stored_bytes(outputs, inputs, bits)

    queries = spec.heads * spec.head_dim
    keys = spec.kv_heads * spec.head_dim
    layer_matrices = [
        (queries + 2 * keys, spec.hidden),
        (spec.hidden, queries),
        (2 * spec.intermediate, spec.hidden),
        (spec.hidden, spec.intermediate),
    ]
    layer_vectors = (
        2 * spec.hidden + spec.qkv_bias * (queries + 2 * keys) + spec.head_norms * (queries + keys)
    )
    vocabulary_tables = 1 if spec.tied_head else 2
    return (
        spec.layers * sum(matrix_bytes(*shape, bits) for shape in layer_matrices)
        + vocabulary_tables * matrix_bytes(spec.vocab_rows, spec.hidden, 8 if bits else None)
        + (spec.layers * layer_vectors + spec.hidden) * (4 if native else float_bytes)
    )


def cache_bytes(spec: ModelSpec, context: int, float_bytes: int, native: bool = False) -> int:
    """With `native`, the cache is the CPU kernels' own, which is float16."""
    tokens = min(context, spec.max_context)
    slots = cache_capacity(tokens) if native else tokens + SPARE_SLOTS
    return 2 * spec.layers * spec.kv_heads * spec.head_dim * slots * (2 if native else float_bytes)


@dataclass(frozen=True)
class Budget:
    specs: Sequence[ModelSpec]  # the target, then the draft if there is one
    float_bytes: int
    free_bytes: int
    on_gpu: bool
    can_quantise: bool

    def needed(self, setting: Setting) -> int:
        native = setting.quant != "none" and not self.on_gpu
        total = self._gpu_workspace(setting) if self.on_gpu else CPU_OVERHEAD_BYTES
        for index, spec in enumerate(self.specs):
            total += weight_bytes(spec, bits_for(setting.quant, is_draft=index > 0), self.float_bytes, native)
            total += cache_bytes(spec, setting.context, self.float_bytes, native)
        return total

    def choose(self, quant: str, context: int | None) -> Setting:
        """Gives the best setting that fits. A quant of "auto" and a context of None may be lowered."""
        allowed = self._settings(quant, context)
        chosen = self._first_fitting(allowed)
        if chosen:
            return chosen
        free = f"{self.free_bytes / 1e9:.1f} GB"
        where = f"the GPU has {free} free" if self.on_gpu else f"this machine has {free} of memory free"
        raise DraftlightError(
            f"The models need {self.needed(allowed[-1]) / 1e9:.1f} GB with {allowed[-1].flags()}, "
            f"and {where}. {self.advice(allowed[-1])}"
        )

    def advice(self, failed: Setting) -> str:
        """Names a setting that fits, and is smaller than the one that did not."""
        candidates = [*self._settings("auto", failed.context), *self._settings("auto", None)]
        limit = 0.9 * self.needed(failed)
        smaller = self._first_fitting([setting for setting in candidates if self.needed(setting) < limit])
        if smaller:
            return f"Try {smaller.flags()}, which needs {self.needed(smaller) / 1e9:.1f} GB."
        if self.on_gpu:
            return "Try a smaller model, --drafter lookup or --device cpu."
        return "Try a smaller model, or close other programs."

    def _gpu_workspace(self, setting: Setting) -> int:
        target = self.specs[0]
        mask_columns = setting.context * target.heads // target.kv_heads
        prefill = GPU_PREFILL_ROWS * (4 * target.intermediate + 8 * target.hidden + mask_columns) * 4
        graphs = (MAX_K + 1) * target.vocab_rows * 4 * VOCABULARY_SIZED_BUFFERS
        widening = 0 if setting.quant == "none" else CHUNK_VALUES * 16
        return prefill + graphs + widening + GPU_OVERHEAD_BYTES

    def _first_fitting(self, settings: Sequence[Setting]) -> Setting | None:
        return next((setting for setting in settings if self.needed(setting) <= self.free_bytes), None)

    def _settings(self, quant: str, context: int | None) -> list[Setting]:
        """Lists the best first. Half the context is given up before precision, and more only at the end."""
        if quant != "auto":
            quants = [quant]
        elif not self.can_quantise:
            quants = ["none"]
        else:
            quants = ["none", "int8", "int4"] if self.on_gpu else ["int8", "int4"]
        longest = min(context or DEFAULT_CONTEXT, self.specs[0].max_context)
        contexts = (
            [longest] if context else [longest, *(short for short in SHORT_CONTEXTS if short < longest)]
        )
        roomy = [Setting(quant, length) for quant in quants for length in contexts[:2]]
        return [*roomy, *(Setting(quants[-1], length) for length in contexts[2:])]
