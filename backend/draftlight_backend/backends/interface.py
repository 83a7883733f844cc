"""A backend owns the formats of weights, the bytes that they take, and the steps that run them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch

from draftlight_backend.machine.device import Device
from draftlight_backend.machine.findings import FastPath
from draftlight_backend.machine.graphs import Capture
from draftlight_backend.steps.cache import StageCache
from draftlight_backend.steps.interface import Executor
from draftlight_backend.steps.stage import Stage
from draftlight_models.config.block_types import loaded_type
from draftlight_models.config.drafters import DrafterSpec
from draftlight_models.config.int8_cache import suits_int8_cache
from draftlight_models.config.layers import MatrixShape, MixerSpec
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.storage import FLOAT_TYPES
from draftlight_models.config.tensors import EMBEDDING, HEAD, all_stacks, kept_and_offloadable, vector_values
from draftlight_models.kernels.cpu.formats import packed_bytes
from draftlight_models.kernels.interface import Kernels
from draftlight_models.kernels.kv_cache import MOST_UNSETTLED
from draftlight_models.network.rope import rotation_tables
from draftlight_models.network.routine import Routine
from draftlight_models.network.transformer import Transformer

AS_STORED = "file"  # the quant that keeps a GGUF file's blocks, and makes int8 of everything else
RING_PREFILL_ROWS = 512
HOST_OVERHEAD_BYTES = 300 << 20  # an allowance for tokenizers, grammars and what the allocator holds back
KEPT_ROWS_BYTES = 128 << 20  # of the latest images, as their tower gave them
INT8_BYTES = 34 / 32  # for a weight, with its share of a scale


class NetworkPlan(NamedTuple):
    spec: ModelSpec
    quant: str  # the pair's: none, int8, int4 or AS_STORED
    drafts_for: ModelSpec | None = None


class Amount(NamedTuple):
    bytes: int
    weights: int


class Backend(ABC):
    device: Device
    dtype: torch.dtype  # of the activations
    usual_prefill_rows: int
    longest_default_context = 32768
    runs_blocks = False  # whether it has kernels for GGUF's types, and for an int8 cache
    cache_quant = "none"  # as the user asked for it

    # Formats

    def obstacle(self, spec: ModelSpec, quant: str) -> str | None:
        """Says why it cannot run this model at this quant, if it cannot."""
        return None

    @abstractmethod
    def quants(self, specs: Sequence[ModelSpec]) -> list[str]:
        """Lists the quants that are fast for this pair, the widest first."""

    def drawback(self, quant: str) -> str | None:
        """Says why a quant that it can run is slow, if it is."""
        return None

    def keeps_blocks(self, plan: NetworkPlan) -> bool:
        """Says whether a quantised file runs with its own numbers. Only int4 rounds a wider one again."""
        spec, quant, target = plan
        # A head that has no storage of its own lies in its target's file, or has only floats.
        if isinstance(spec, DrafterSpec) and spec.kind == "mtp" and target and not spec.storage:
            return self.keeps_blocks(NetworkPlan(target, quant))
        if not spec.storage or quant == "none" or not self.runs_blocks:
            return False
        return quant != "int4" or target is not None or spec.storage.is_four_bit

    def has_int8_cache(self, spec: ModelSpec) -> bool:
        """An int8 cache is smaller, and with kernels for it faster, so `auto` asks only if it does harm."""
        if self.cache_quant == "auto":
            return self.runs_blocks and suits_int8_cache(spec)
        return self.cache_quant == "int8" and not isinstance(spec, DrafterSpec)

    def borrows(self, quant: str) -> bool:
        """Says whether it can run copies of the CPU kernels' matrices at full speed."""
        return self.runs_blocks and quant != "none"

    def precision(self, plan: NetworkPlan) -> str:
        """Names what really runs, for the user."""
        if plan.spec.storage and self.keeps_blocks(plan):
            return plan.spec.storage.label
        return str(self.dtype).removeprefix("torch.") if plan.quant == "none" else plan.quant

    @abstractmethod
    def kernels(self, plan: NetworkPlan) -> Kernels:
        """Gives the kernels that store this network's weights and run its operations."""

    # Bytes

    def weight_bytes(self, plan: NetworkPlan) -> int:
        spec = plan.spec
        if isinstance(spec, DrafterSpec):
            values = sum(each.outputs * each.inputs for each in spec.further_matrices())
            values += spec.own_tables * spec.vocab_rows * spec.hidden
            is_wide = plan.quant == "none" or spec.num_clusters  # a clustered head stays unquantised
            layers = plan._replace(spec=replace(spec, vocab_rows=0))
            if self.keeps_blocks(plan):  # in no more than a target's 8 bits
                layers = NetworkPlan(layers.spec, "int8")
            return self._rounded_bytes(layers) + int(
                values * (self.dtype.itemsize if is_wide else INT8_BYTES)
            )
        if not (spec.storage and self.keeps_blocks(plan)):
            return self._rounded_bytes(plan)
        total = 4 * vector_values(spec)
        for each in spec.storage.matrices:
            total += each.number * self._block_bytes(each.outputs, each.inputs, each.loaded_type)
        return total

    def layer_amounts(self, plan: NetworkPlan) -> list[tuple[Amount, Amount]]:
        """Gives what each layer keeps wherever it runs, and what it can leave to the CPU."""
        spec = plan.spec
        keeps_blocks = self.keeps_blocks(plan)
        parted = {layer: kept_and_offloadable(spec, layer) for layer in set(spec.layers)}

        def amount(index: int, matrices: list[MatrixShape], vector_bytes: int = 0) -> Amount:
            if keeps_blocks:
                prefix = f"model.layers.{index}."
                size = sum(
                    self._stored_bytes(spec, prefix + each.name, each.outputs, each.inputs)
                    for each in matrices
                )
            else:
                size = sum(self._rounded_matrix_bytes(plan, each) for each in matrices)
            return Amount(size + vector_bytes, sum(each.outputs * each.inputs for each in matrices))

        amounts = []
        for index, layer in enumerate(spec.layers):
            kept, offloadable = parted[layer]
            vectors = layer.mixer.vector_values(spec.hidden) + layer.feed_forward.vector_values(spec.hidden)
            amounts.append((amount(index, kept, vectors * self.dtype.itemsize), amount(index, offloadable)))
        return amounts

    def head_bytes(self, plan: NetworkPlan) -> int:
        spec = plan.spec
        if self.keeps_blocks(plan):
            return self._stored_bytes(
                spec, EMBEDDING if spec.tied_head else HEAD, spec.vocab_rows, spec.hidden
            )
        return int(
            spec.vocab_rows * spec.hidden * (self.dtype.itemsize if plan.quant == "none" else INT8_BYTES)
        )

    def _stored_bytes(self, spec: ModelSpec, name: str, outputs: int, inputs: int) -> int:
        """Gives what a matrix takes that keeps its file's blocks."""
        assert spec.storage
        return self._block_bytes(outputs, inputs, loaded_type(spec.storage.types.get(name, "BF16")))

    def cache_bytes(self, spec: ModelSpec, context: int) -> int:
        return sum(self.layer_cache_bytes(spec, context))

    def layer_cache_bytes(self, spec: ModelSpec, context: int) -> list[int]:
        capacity = self._capacity(min(context, spec.max_context))
        spare = MOST_UNSETTLED + max(self.prefill_rows(spec), spec.rows_read_ahead)
        int8 = self.has_int8_cache(spec)
        return [
            4 * mixer.state_values + self._slot_bytes(mixer, mixer.slots_kept(capacity, spare), int8)
            for mixer in spec.mixers
        ]

    def workspace_bytes(self, plans: Sequence[NetworkPlan], context: int, round_bytes: int) -> int:
        """Gives the most that a pair takes besides weights and caches, where a round holds `round_bytes`."""
        # Rings and states are copied at each prompt's end, however little the prompt cache may hold.
        checkpoints = sum(self.cache_bytes(_without_whole_caches(plan.spec), context) for plan in plans)
        reading = max(_bytes_while_reading(plan.spec) for plan in plans)
        seeing = self._tower_bytes(plans[0].spec) + KEPT_ROWS_BYTES * bool(plans[0].spec.vision)
        return max(reading, 2 * checkpoints + round_bytes + seeing) + HOST_OVERHEAD_BYTES

    @property
    def tower_dtype(self) -> torch.dtype:
        """A tower's values overflow float16."""
        return torch.bfloat16 if self.dtype == torch.bfloat16 else torch.float32

    def _tower_bytes(self, spec: ModelSpec) -> int:
        return spec.vision.working_bytes(spec.hidden, self.tower_dtype.itemsize) if spec.vision else 0

    # Steps

    def prefill_rows(self, spec: ModelSpec) -> int:
        """A ring holds a whole chunk of a prompt besides its window, so rings call for shorter chunks."""
        has_rings = any(mixer.window or mixer.state_values for mixer in spec.mixers)
        return min(self.usual_prefill_rows, RING_PREFILL_ROWS) if has_rings else self.usual_prefill_rows

    def stage(self, network: Transformer, context: int) -> Stage:
        """Gives a network that was loaded into this backend's kernels a cache, and a way to run."""
        capacity = self._capacity(context)
        rows = self.prefill_rows(network.spec)
        tables = rotation_tables(network.spec, capacity, network.kernels.store_vector, context)
        rotations = [tables[index] for index in network.layer_specs]
        most_written = max(rows, network.spec.rows_read_ahead)
        cache = StageCache(network, capacity, most_written, self.has_int8_cache(network.spec))
        return Stage(network, cache, rotations, self.device.place, rows, self.executor)

    @abstractmethod
    def executor(
        self, routine: Routine, kernels: Kernels, capacity: int, capture: Capture | None
    ) -> Executor: ...

    @abstractmethod
    def describe(self, active: Collection[FastPath]) -> list[str]:
        """Names the kernels that run, for the user."""

    @abstractmethod
    def _capacity(self, context: int) -> int:
        """Gives the slots of a cache that holds this many tokens."""

    @abstractmethod
    def _slot_bytes(self, mixer: MixerSpec, slots: int, int8: bool) -> int: ...

    @abstractmethod
    def _rounded_bytes(self, plan: NetworkPlan) -> int:
        """Gives what a network takes whose matrices come as floats."""

    @abstractmethod
    def _rounded_matrix_bytes(self, plan: NetworkPlan, shape: MatrixShape) -> int: ...

    def _block_bytes(self, outputs: int, inputs: int, kind: str) -> int:
        return packed_bytes(outputs, inputs, kind)


def _without_whole_caches(spec: ModelSpec) -> ModelSpec:
    kept = (layer for layer in spec.layers if layer.mixer.window or layer.mixer.state_values)
    return replace(spec, layers=tuple(kept))


@lru_cache(maxsize=256)
def _bytes_while_reading(spec: ModelSpec) -> int:
    """A matrix is held as stored until it is packed. Only a table of floats is read in pieces."""
    # Experts' floats are read one expert at a time.
    weights = [
        sum(each.outputs * each.inputs // each.experts for each in stack) for stack in all_stacks(spec)
    ]
    if not spec.storage:
        return 4 * max(weights)
    sizes = {
        each: packed_bytes(each.outputs, each.inputs, each.loaded_type)
        for each in spec.storage.matrices
        if each.type not in FLOAT_TYPES
    }
    table = max((size for each, size in sizes.items() if each.is_vocabulary), default=0)
    # The tables come first, so they can use the room of the layers.
    layers = {each: size for each, size in sizes.items() if not each.is_vocabulary}
    room = sum(each.number * size for each, size in layers.items())
    return max(4 * max(weights), table - room, *(2 * size for size in layers.values()))
