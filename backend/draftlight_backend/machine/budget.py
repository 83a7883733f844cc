"""This is the one estimate of the memory that a pair needs, on a CPU or a GPU, and of what fits.

It is checked before any weights download, because Linux kills a process that outgrows memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from draftlight_backend.requests import DEFAULT_CONTEXT, MAX_K
from draftlight_models.config.drafters import DrafterSpec, mtp_spec
from draftlight_models.config.layers import AttentionSpec, DeltaNetSpec
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.storage import FLOAT_TYPES, WIDENED_TYPE
from draftlight_models.config.tensors import all_stacks, vector_values, vocabulary_tables
from draftlight_models.errors import DoesNotFit
from draftlight_models.kernels.cpu import formats as cpu_formats
from draftlight_models.kernels.cpu.formats import network_matrix_bytes, packed_bytes
from draftlight_models.kernels.cpu.limits import MAX_ROWS, cache_capacity, logged_channels
from draftlight_models.kernels.gpu.formats import CHUNK_VALUES
from draftlight_models.kernels.gpu.kernel_set import KernelSet
from draftlight_models.kernels.gpu.triton import PREFILL_ROWS as TRITON_PREFILL_ROWS
from draftlight_models.kernels.kv_cache import slots_kept
from draftlight_models.kernels.pytorch import TorchKernels

# A PyTorch cache has room for a static pass's padding rows and rounded window. That window must also never
# be the whole cache, since the compiler would treat that as another shape.
SPARE_SLOTS = 48
RING_PREFILL_ROWS = 512

# These two are allowances, not measurements.
GPU_OVERHEAD_BYTES = 600 << 20  # for libraries' workspaces and the graphs themselves
CPU_OVERHEAD_BYTES = 300 << 20  # for buffers, and for the tensor that is being read

VOCABULARY_SIZED_BUFFERS = 20  # logits, probabilities and the temporaries of sorting them
SHORTEST_CONTEXT = 512
INT8_BYTES = 34 / 32  # for a weight, with its share of a scale

DRAFT_BITS = 5  # at 4, the guesses that are lost cost about as much as the bytes that are saved
CPU_CACHE_BYTES = 32 << 20

MatrixBytes = Callable[[int, int], int]  # from the numbers of outputs and inputs


class Setting(NamedTuple):
    quant: str  # "auto" only where it stands for the numbers of a target's own GGUF file
    context: int

    def flags(self) -> str:
        return f"--quant {self.quant} --context {self.context}"


def is_worth_shrinking(draft: ModelSpec, target: ModelSpec) -> bool:
    """Says whether a draft on the CPU kernels should give up a little acceptance to read fewer bytes.

    One that fits the CPU's cache would gain nothing, and one that is its own target should agree with it.
    """
    own = replace(draft, vocab_rows=0) if isinstance(draft, DrafterSpec) else draft
    return draft != target and network_matrix_bytes(own, 8) > CPU_CACHE_BYTES


def bits_for(quant: str, spec: ModelSpec, drafts_for: ModelSpec | None) -> int | None:
    """Gives the CPU kernels' bits for a target, or for the draft of the target `drafts_for`."""
    if quant == "none":
        return None
    if drafts_for:
        return DRAFT_BITS if is_worth_shrinking(spec, drafts_for) and not spec.storage else 8
    return 4 if quant == "int4" else 8


def keeps_blocks(spec: ModelSpec, quant: str, is_draft: bool, gpu_kernels: KernelSet | None) -> bool:
    """Says whether a quantised file runs with its own numbers. Only --quant int4 rounds a wider one again."""
    if quant == "none" or (gpu_kernels and not gpu_kernels.block_bytes):
        return False
    return cpu_formats.keeps_blocks(spec, 4 if quant == "int4" and not is_draft else 8)


def precision(spec: ModelSpec, quant: str) -> str:
    """Names a target's precision for the user: its file's type if that is kept, or else the quant."""
    return spec.storage.label if spec.storage and quant == "auto" else quant


def kept_bytes(spec: ModelSpec, gpu_kernels: KernelSet | None) -> int:
    """Gives what a quantised file's weights take in the kernels, which make int8 of any floats among them."""
    assert spec.storage
    matrix_bytes = (gpu_kernels and gpu_kernels.block_bytes) or packed_bytes
    total = 4 * vector_values(spec)
    for each in spec.storage.matrices:
        kind = WIDENED_TYPE if each.type in FLOAT_TYPES else each.loaded_type
        total += each.number * matrix_bytes(each.outputs, each.inputs, kind)
    return total


def weight_bytes(
    spec: ModelSpec,
    float_bytes: int,
    layers: MatrixBytes | None = None,
    vocabulary: MatrixBytes | None = None,
) -> int:
    """Matrices that have no format of their own are floats, like the vectors."""

    def as_floats(outputs: int, inputs: int) -> int:
        return outputs * inputs * float_bytes

    stacks = [(sum(each.outputs for each in stack), stack[0].inputs) for stack in all_stacks(spec)]
    return (
        sum((layers or as_floats)(*shape) for shape in stacks)
        + sum((vocabulary or as_floats)(table.outputs, table.inputs) for table in vocabulary_tables(spec))
        + vector_values(spec) * float_bytes
    )


def prefill_rows(spec: ModelSpec, usual: int) -> int:
    """A ring holds a whole chunk of a prompt besides its window, so rings call for shorter chunks."""
    has_rings = any(mixer.window or isinstance(mixer, DeltaNetSpec) for mixer in spec.mixers)
    return min(usual, RING_PREFILL_ROWS) if has_rings else usual


def cache_bytes(
    spec: ModelSpec, context: int, float_bytes: int, native: bool = False, rows: int = MAX_ROWS
) -> int:
    """With `native`, the cache is the CPU kernels' own. `rows` is the kernels' usual chunk of a prompt."""
    tokens = min(context, spec.max_context)
    capacity = cache_capacity(tokens) if native else tokens + SPARE_SLOTS
    max_rows = prefill_rows(spec, rows)
    total = 0
    for mixer in spec.mixers:
        slots = slots_kept(mixer, capacity, max_rows)
        if isinstance(mixer, DeltaNetSpec):
            total += 4 * mixer.key_dim * mixer.width
            total += slots * (4 * logged_channels(mixer) if native else float_bytes * mixer.logged)
        else:
            channels = 2 * mixer.own_kv_heads * mixer.head_dim
            total += channels * (2 * cache_capacity(slots) if native else float_bytes * slots)
    return total


@dataclass(frozen=True)
class Budget:
    specs: Sequence[ModelSpec]  # the target, then the draft if there is one
    float_bytes: int
    free_bytes: int
    quants: Sequence[str]  # those that are fast here, widest first
    gpu_kernels: KernelSet | None = None  # None on a CPU
    usual_context: int = DEFAULT_CONTEXT
    roomy_bytes: float = float("inf")  # past this, a wider precision is not worth the memory

    def needed(self, setting: Setting) -> int:
        native = setting.quant != "none" and not self.gpu_kernels
        total = self._gpu_workspace(setting) if self.gpu_kernels else CPU_OVERHEAD_BYTES
        own_head = [mtp_spec(self.specs[0])] if self.specs[0].mtp_layers else []
        for index, spec in enumerate([*self.specs, *own_head]):
            total += self.weights(spec, setting.quant, is_draft=index > 0)
            total += cache_bytes(spec, setting.context, self.float_bytes, native, self._usual_rows)
        return total

    @property
    def _usual_rows(self) -> int:
        if not self.gpu_kernels:
            return MAX_ROWS
        return TRITON_PREFILL_ROWS if self.gpu_kernels.is_triton else TorchKernels.prefill_rows

    def weights(self, spec: ModelSpec, quant: str, is_draft: bool) -> int:
        if not isinstance(spec, DrafterSpec):
            return self._network_bytes(spec, quant, is_draft)
        # Its tables are taken to be the target's. An assistant with clusters keeps its head unquantised.
        is_wide = quant == "none" or spec.num_clusters
        values = sum(each.outputs * each.inputs for each in spec.further_matrices())
        layers = self._network_bytes(replace(spec, vocab_rows=0), quant, is_draft)
        return layers + int(values * (self.float_bytes if is_wide else INT8_BYTES))

    def _network_bytes(self, spec: ModelSpec, quant: str, is_draft: bool) -> int:
        if keeps_blocks(spec, quant, is_draft, self.gpu_kernels):
            return kept_bytes(spec, self.gpu_kernels)
        if self.gpu_kernels:
            formats = self.gpu_kernels.formats_for(quant, is_draft)
            return weight_bytes(spec, self.float_bytes, *(form and form.stored_bytes for form in formats))
        if bits := bits_for(quant, spec, self.specs[0] if is_draft else None):
            return network_matrix_bytes(spec, bits) + 4 * vector_values(spec)  # the vectors are float32
        return weight_bytes(spec, self.float_bytes)

    def roomy(self, quant: str, context: int | None) -> list[Setting]:
        """Lists the settings that have the whole context and leave room to spare, the widest first."""
        longest = self.longest_context(context)
        settings = [Setting(each, longest) for each in self._quants(quant)]
        return [setting for setting in settings if self.needed(setting) <= self.roomy_bytes]

    def longest_context(self, context: int | None) -> int:
        return min(context or self.usual_context, self.specs[0].max_context)

    def choose(self, quant: str, context: int | None) -> Setting:
        """Gives the best setting that fits. A quant of "auto" and a context of None may be lowered."""
        allowed = self._settings(quant, context)
        chosen = self._first_fitting(allowed)
        if chosen:
            return chosen
        free = f"{self.free_bytes / 1e9:.1f} GB"
        where = f"the GPU has {free} free" if self.gpu_kernels else f"this machine has {free} of memory free"
        raise DoesNotFit(
            f"The models need {self.needed(allowed[-1]) / 1e9:.1f} GB with {allowed[-1].flags()}, "
            f"and {where}. {self.advice(allowed[-1])}",
            self.needed(allowed[-1]),
        )

    def advice(self, failed: Setting) -> str:
        """Names a setting that fits, and is smaller than the one that did not."""
        candidates = [*self._settings("auto", failed.context), *self._settings("auto", None)]
        if "auto" in self.quants:
            candidates += self._settings("int4", None)
        limit = 0.9 * self.needed(failed)
        smaller = self._first_fitting([setting for setting in candidates if self.needed(setting) < limit])
        if smaller:
            return f"Try {smaller.flags()}, which needs {self.needed(smaller) / 1e9:.1f} GB."
        if self.gpu_kernels:
            return "Try a smaller model, --drafter lookup or --device cpu."
        return "Try a smaller model, or close other programs."

    def _gpu_workspace(self, setting: Setting) -> int:
        target = self.specs[0]
        assert self.gpu_kernels
        widest = max(layer.intermediate for layer in target.layers)
        activations = 4 * widest + 8 * target.hidden + 3 * target.per_layer_channels
        rows = prefill_rows(target, self._usual_rows)
        if self.gpu_kernels.is_triton:
            prefill = rows * activations * self.float_bytes
        else:  # PyTorch's attention needs a mask as long as the context
            attention = [mixer for mixer in target.mixers if isinstance(mixer, AttentionSpec)]
            sharing = max((mixer.heads // mixer.kv_heads for mixer in attention), default=0)
            prefill = rows * (activations + setting.context * sharing) * 4
        graphs = (MAX_K + 1) * target.vocab_rows * 4 * VOCABULARY_SIZED_BUFFERS
        widening = 0 if setting.quant == "none" else CHUNK_VALUES * 16
        return prefill + graphs + widening + GPU_OVERHEAD_BYTES

    def _first_fitting(self, settings: Sequence[Setting]) -> Setting | None:
        return next((setting for setting in settings if self.needed(setting) <= self.free_bytes), None)

    def _quants(self, quant: str) -> Sequence[str]:
        return self.quants if quant == "auto" else [quant]

    def _settings(self, quant: str, context: int | None) -> list[Setting]:
        """Lists the best first. Precision is given up before context, which is then halved."""
        narrowest = [Setting(self._quants(quant)[-1], self.longest_context(context))]
        while not context and narrowest[-1].context // 2 >= SHORTEST_CONTEXT:
            narrowest.append(narrowest[-1]._replace(context=narrowest[-1].context // 2))
        return [*self.roomy(quant, context), *narrowest]
