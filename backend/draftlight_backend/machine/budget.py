"""Adding up what a pair needs on a GPU, and choosing a setting that fits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from draftlight_backend.requests import DEFAULT_CONTEXT, MAX_K
from draftlight_backend.running.steps.eager import GPU_PREFILL_ROWS, SPARE_SLOTS
from draftlight_models.config.spec import ModelSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.gpu.formats import CHUNK_VALUES, stored_bytes
from draftlight_models.kernels.gpu.quantised import can_quantise

# Allowances, not measurements: library workspaces and the graphs themselves.
OVERHEAD_BYTES = 600 << 20
VOCABULARY_SIZED_BUFFERS = 20  # logits, probabilities and the temporaries of sorting them
SHORT_CONTEXTS = (2048, 1024, 512)


class Setting(NamedTuple):
    quant: str
    context: int

    def flags(self) -> str:
        return f"--quant {self.quant} --context {self.context}"


def bits_for(quant: str, is_draft: bool) -> int | None:
    """A draft is small, and at 4 bits it would guess worse."""
    return None if quant == "none" else 4 if quant == "int4" and not is_draft else 8


def weight_bytes(spec: ModelSpec, bits: int | None, float_bytes: int) -> int:
    def size(outputs: int, inputs: int, bits: int | None) -> int:
        return stored_bytes(outputs, inputs, bits) if bits else outputs * inputs * float_bytes

    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    layer = [(queries + 2 * keys, spec.hidden), (spec.hidden, queries)]
    layer += [(2 * spec.intermediate, spec.hidden), (spec.hidden, spec.intermediate)]
    vectors = 2 * spec.hidden + spec.qkv_bias * (queries + 2 * keys) + spec.head_norms * (queries + keys)
    tables = 1 if spec.tied_head else 2
    return (
        spec.layers * sum(size(*shape, bits) for shape in layer)
        + tables * size(spec.vocab_rows, spec.hidden, bits and 8)
        + (spec.layers * vectors + spec.hidden) * float_bytes
    )


def cache_bytes(spec: ModelSpec, context: int, float_bytes: int) -> int:
    slots = min(context, spec.max_context) + SPARE_SLOTS
    return 2 * spec.layers * spec.kv_heads * spec.head_dim * slots * float_bytes


def held_bytes(specs: Sequence[ModelSpec], setting: Setting, float_bytes: int, cache_float_bytes: int) -> int:
    """The weights and caches of a target, and of its draft if there is one."""
    return sum(
        weight_bytes(spec, bits_for(setting.quant, is_draft=index > 0), float_bytes)
        + cache_bytes(spec, setting.context, cache_float_bytes)
        for index, spec in enumerate(specs)
    )


@dataclass(frozen=True)
class Budget:
    specs: Sequence[ModelSpec]  # the target, then the draft if there is one
    float_bytes: int
    free_bytes: int

    def needed(self, setting: Setting) -> int:
        target = self.specs[0]
        held = held_bytes(self.specs, setting, self.float_bytes, self.float_bytes)
        mask_columns = setting.context * target.heads // target.kv_heads
        prefill = GPU_PREFILL_ROWS * (4 * target.intermediate + 8 * target.hidden + mask_columns) * 4
        graphs = (MAX_K + 1) * target.vocab_rows * 4 * VOCABULARY_SIZED_BUFFERS
        widening = 0 if setting.quant == "none" else CHUNK_VALUES * 16
        return held + prefill + graphs + widening + OVERHEAD_BYTES

    def choose(self, quant: str, context: int | None) -> Setting:
        """The best setting that fits and keeps whatever the user has fixed."""
        allowed = self._settings(quant, context)
        if chosen := self._first_fitting(allowed):
            return chosen
        raise DraftlightError(
            f"The models need {self.needed(allowed[-1]) / 1e9:.1f} GB with {allowed[-1].flags()}, "
            f"and the GPU has {self.free_bytes / 1e9:.1f} GB free. {self.advice(allowed[-1])}"
        )

    def advice(self, failed: Setting) -> str:
        """Names a setting that fits, and is smaller than one that did not."""
        candidates = [*self._settings("auto", failed.context), *self._settings("auto", None)]
        if smaller := self._first_fitting(
            [s for s in candidates if self.needed(s) < 0.9 * self.needed(failed)]
        ):
            return f"Try {smaller.flags()}, which needs {self.needed(smaller) / 1e9:.1f} GB."
        return "Try a smaller model, --drafter lookup or --device cpu."

    def _first_fitting(self, settings: Sequence[Setting]) -> Setting | None:
        return next((setting for setting in settings if self.needed(setting) <= self.free_bytes), None)

    def _settings(self, quant: str, context: int | None) -> list[Setting]:
        """Best first. Half the context is given up before precision, and more only at the end."""
        automatic = ["none", "int8", "int4"] if all(map(can_quantise, self.specs)) else ["none"]
        quants = automatic if quant == "auto" else [quant]
        longest = min(context or DEFAULT_CONTEXT, self.specs[0].max_context)
        contexts = [longest, *(short for short in SHORT_CONTEXTS if short < longest and not context)]
        roomy = [Setting(quant, length) for quant in quants for length in contexts[:2]]
        return [*roomy, *(Setting(quants[-1], length) for length in contexts[2:])]
