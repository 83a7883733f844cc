"""Which pairs fit this machine, and which is best on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from draftlight_backend.machine.budget import Budget, Setting, bits_for, weight_bytes
from draftlight_backend.machine.device import Device, check_device_name
from draftlight_backend.machine.findings import Findings
from draftlight_backend.machine.host_memory import HostBudget, HostMemory, host_memory
from draftlight_backend.machine.plan import dtype_for, wants_native_kernels, working_device
from draftlight_backend.requests import DEFAULT_CONTEXT, LoadOptions
from draftlight_models.config.spec import ModelSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.cache import free_disk_bytes
from draftlight_models.hub.catalog import PAIRS, QUICK_START, KnownPair
from draftlight_models.hub.inventory import bytes_to_download

MAIN_MEMORY_SHARE = 0.6  # the default pair leaves the rest to the system and the browser
SHORTEST_DEFAULT_CONTEXT = 2048
# Of a target pass. At this cost, k = 3 and an acceptance of 0.7 project to 1.6 times plain speed.
DEAREST_DRAFT_STEP = 0.2


class Fit(NamedTuple):
    setting: Setting
    needed: int


@dataclass(frozen=True)
class Machine:
    """Measured while no model is loaded, since a switch frees the old pair first."""

    options: LoadOptions
    device: Device
    memory: HostMemory

    @classmethod
    @torch.inference_mode()
    def measure(cls, options: LoadOptions) -> "Machine":
        check_device_name(options.device)
        return cls(options, working_device(options, Findings()), host_memory())

    @property
    def free_bytes(self) -> int:
        return (self.device.free_bytes or 0) if self.device.is_gpu else self.memory.free

    def fit(self, specs: Sequence[ModelSpec]) -> Fit:
        """Raises if the pair does not fit, naming a setting with which it would."""
        options, float_bytes = self.options, dtype_for(self.options, self.device).itemsize
        if self.device.is_gpu:
            budget = Budget(specs, float_bytes, self.free_bytes)
            setting = budget.choose(options.quant, options.context)
            return Fit(setting, budget.needed(setting))
        quant = options.quant.replace("auto", "int8") if wants_native_kernels(options) else "none"
        setting = Setting(quant, options.context or DEFAULT_CONTEXT)
        host = HostBudget(specs, float_bytes, self.free_bytes)
        host.check(setting)
        return Fit(setting, host.needed(setting))

    def best_pair(self) -> KnownPair:
        suitable = [pair for pair in PAIRS if self._suits(pair)]
        # A card's free memory varies from start to start, and that should not bring another download.
        ready = [pair for pair in suitable if pair.target.for_gpu and not bytes_to_download(pair)]
        with_room = [pair for pair in suitable if bytes_to_download(pair) <= free_disk_bytes()]
        return [*ready, *with_room, QUICK_START][0]

    def _suits(self, pair: KnownPair) -> bool:
        try:
            setting, needed = self.fit([model.spec for model in pair])
        except DraftlightError:
            return False
        if not self.device.is_gpu:
            return not pair.target.for_gpu and needed <= MAIN_MEMORY_SHARE * self.memory.total
        # A GPU's pass takes as long as reading the weights. A draft is too small for that to hold: its many
        # short kernels set its time, so quantising it is not counted on to help.
        target_pass = weight_bytes(pair.target.spec, bits_for(setting.quant, is_draft=False), 2)
        pays = weight_bytes(pair.draft.spec, None, 2) <= DEAREST_DRAFT_STEP * target_pass
        return pays and setting.context >= (self.options.context or SHORTEST_DEFAULT_CONTEXT)
