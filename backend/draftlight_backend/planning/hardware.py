"""A `Machine` holds what was found to work here, and says how a pair would be loaded on it."""

import contextlib
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from draftlight_backend.backends.interface import Backend
from draftlight_backend.machine.device import Device
from draftlight_backend.machine.findings import Findings
from draftlight_backend.machine.host import HostMemory, prompt_cache_budget
from draftlight_backend.requests import DEFAULT_CONTEXT, LoadOptions
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.usual_storage import stored_as
from draftlight_models.errors import DoesNotFit, DraftlightError

from .budget import Budget, Setting
from .forecast import PlanForecast, Rates
from .split import WHOLE, Split, Splitter

ROOMY_FRACTION = 0.8  # of a GPU's memory; the rest is for the desktop, the browser and fragmentation
COMFORTABLE_FRACTION = 0.5  # of free main memory; a context that nobody asked for grows no further
# The context that counts for more than precision, by the least bytes that a GPU reports.
CONTEXT_BY_MEMORY = ((22e9, 32768), (15e9, 16384), (7.5e9, 8192), (0, DEFAULT_CONTEXT))
SPLIT_FRACTION = 0.96  # of a card's free memory; the rest is for fragmentation
HOST_FRACTION = 0.85  # of main memory; past that, weights would go to swap
WORTH_OF_CONTEXT = 0.95  # a longer context may cost the rest of the speed
SHRINKING = 0.88  # of a plan that has run out of memory, for the next
USUAL_FILE_TYPES = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K")


class Fit(NamedTuple):
    setting: Setting
    needed: int  # in bytes, of the main device
    specs: Sequence[ModelSpec]  # less any drafter that would cost more than it brings
    split: Split = WHOLE
    forecast: PlanForecast | None = None  # for a card that could share its work


class Helpers(NamedTuple):
    """These take what does not fit the main card."""

    host: Backend
    rates: Rates
    cards: Sequence[Backend] = ()


@dataclass(frozen=True)
class Machine:
    """It is measured while no model is loaded, since a switch frees the old pair first."""

    options: LoadOptions
    backends: Sequence[Backend]  # of one device: those that have not failed a check, the best first
    memory: HostMemory
    threads: int = 1
    findings: Findings = field(default_factory=Findings)
    reason: str = ""  # why it is this device with these kernels
    gpu_bytes_per_s: float | None = None  # how fast it decodes, if the GPU had to be timed against the CPU
    helpers: Helpers | None = None
    why_no_helpers: str = ""

    @property
    def device(self) -> Device:
        return self.backends[0].device

    @property
    def free_bytes(self) -> int:
        return self.device.free_bytes if self.device.is_gpu else self.memory.free

    @property
    def host_room(self) -> int:
        return int(min(self.memory.free, HOST_FRACTION * self.memory.total))

    @property
    def cards(self) -> list[Backend]:
        return [self.backends[0], *(self.helpers.cards if self.helpers else ())]

    def after_running_out(self, needed: int) -> "Machine":
        """Gives the machine for another try, once a plan that needed these bytes has not fitted."""
        share = SHRINKING * min(needed / self.free_bytes, 1)
        cards = [copy(each) for each in self.cards]
        for card in cards:
            card.device = replace(card.device, free_bytes=int(share * card.device.free_bytes))
        gigabytes = cards[0].device.free_bytes / 1e9
        notice = f"The GPU had less room than expected, so the plan keeps to {gigabytes:.1f} GB."
        return replace(
            self,
            backends=cards[:1],
            helpers=self.helpers and self.helpers._replace(cards=cards[1:]),
            findings=replace(self.findings, notices=[*self.findings.notices, notice]),
        )

    def budget(self, specs: Sequence[ModelSpec]) -> Budget:
        if not self.device.is_gpu:
            usable = [
                each for each in self.backends if not any(each.obstacle(spec, "int8") for spec in specs)
            ]
            return Budget(specs, usable, self.free_bytes)
        total = self.device.total_bytes
        context = next(context for least, context in CONTEXT_BY_MEMORY if total >= least)
        context = min(context, self.backends[0].longest_default_context)
        backend = copy(self.backends[0])
        if any(spec.overflows_float16 for spec in specs):
            backend.dtype = dtypes_for(self.options, self.device)[-1]
        return Budget(specs, [backend], self.free_bytes, context, ROOMY_FRACTION * total)

    def fit(self, specs: Sequence[ModelSpec], keeps_draft: bool = False) -> Fit:
        """Says what a load would choose, and the most that it would take of the device's memory."""
        fit = self.least_fit(specs, keeps_draft)
        if fit.forecast:
            return fit
        budget = self.budget(specs)
        setting = (
            fit.setting if self.options.context else budget.lengthened(fit.setting, self._comfortable_bytes)
        )
        fit = Fit(setting, budget.needed(setting), specs)
        if self.helpers:
            return fit._replace(forecast=self._splitter(budget, setting).whole())
        return fit._replace(needed=fit.needed + (0 if self._has_own_memory else self.prompt_cache_bytes(fit)))

    def prompt_cache_bytes(self, fit: Fit) -> int:
        """The prompt cache lies in main memory."""
        budget = self.budget(fit.specs)
        spare = self.free_bytes - budget.needed(fit.setting)
        if self._has_own_memory:
            spare = self.memory.free - (fit.forecast.host_bytes if fit.forecast else 0)
        return int(min(prompt_cache_budget(spare), budget.largest_prompt_cache(fit.setting)))

    def file_type_that_fits(self, target: ModelSpec) -> str | None:
        """Names the widest usual type of GGUF file in which a model that is too large would run."""
        for label in USUAL_FILE_TYPES if self.backends[0].runs_blocks else ():
            with contextlib.suppress(DraftlightError):
                self.least_fit([stored_as(target, label)])
                return label
        return None

    @property
    def _has_own_memory(self) -> bool:
        return self.device.is_gpu and not self.device.shares_memory

    @property
    def _comfortable_bytes(self) -> float:
        if self._has_own_memory:
            return ROOMY_FRACTION * self.free_bytes
        return COMFORTABLE_FRACTION * min(self.free_bytes, self.memory.total)

    def least_fit(self, specs: Sequence[ModelSpec], keeps_draft: bool = False) -> Fit:
        """Leaves out all that only spare memory brings. If even that is too much, the error gives advice."""
        budget = self.budget(specs)
        quant = self.options.quant
        context = self.options.context
        if not self.device.is_gpu:
            # A CPU gives up neither precision nor context unasked.
            is_native = "none" not in budget.quants and wants_cpu_kernels(self.options)
            quant = quant.replace("auto", budget.quants[0]) if is_native else "none"
            context = context or DEFAULT_CONTEXT
        keeps_draft |= bool(self.options.draft_model)
        try:
            setting = budget.choose(quant, context)
        except DoesNotFit as error:
            return self._best_split(specs, keeps_draft, error)
        # A split serves a chat better than a very short context does.
        if setting.context < min(budget.longest_context(context), DEFAULT_CONTEXT):
            with contextlib.suppress(DoesNotFit):
                return self._best_split(specs, keeps_draft, DoesNotFit("", 0))
        return Fit(setting, budget.needed(setting), specs)

    def _best_split(self, specs: Sequence[ModelSpec], keeps_draft: bool, refusal: DoesNotFit) -> Fit:
        """Chooses the placement, the context and the drafters together, by their predicted speed."""
        if not self._has_own_memory:
            raise refusal
        if obstacle := self._why_no_split(specs[0]):
            raise DoesNotFit(f"{refusal} The CPU cannot take a share, since {obstacle}.", refusal.needed)
        fits: list[tuple[PlanForecast, Fit]] = []
        refused: list[PlanForecast] = []
        for setting in self.budget(specs).narrowest(self.options.quant, self.options.context):
            if fits and setting.context < DEFAULT_CONTEXT:
                break
            for chosen in _with_and_without_drafters(specs, keeps_draft):
                splitter = self._splitter(self.budget(chosen), setting)
                for split, needed, forecast in splitter.candidates(self.host_room):
                    if forecast.host_bytes <= self.host_room:
                        fits.append((forecast, Fit(setting, needed, chosen, split, forecast)))
                    else:
                        refused.append(forecast)
        if not fits:
            raise self._too_large(min(refused, key=lambda each: each.host_bytes)) if refused else refusal
        enough = WORTH_OF_CONTEXT * max(forecast.tok_s for forecast, _ in fits)
        good = (each for each in fits if each[0].tok_s >= enough)
        return max(good, key=lambda each: (each[1].setting.context, each[0].tok_s))[1]

    def _why_no_split(self, target: ModelSpec) -> str:
        if not self.helpers:
            return self.why_no_helpers or "it has not been checked"
        if self.options.quant == "none":
            return "its kernels are quantised and --quant none was given"
        return self.helpers.host.obstacle(target, "int8") or ""

    def _splitter(self, budget: Budget, setting: Setting) -> Splitter:
        assert self.helpers
        rooms = [int(SPLIT_FRACTION * card.device.free_bytes) for card in self.cards]
        return Splitter(budget, setting, rooms, self.helpers.host, self.helpers.rates)

    def _too_large(self, least: PlanForecast) -> DoesNotFit:
        message = (
            f"The model needs {least.host_bytes / 1e9:.1f} GB of main memory besides "
            f"{least.gpu_bytes / 1e9:.1f} GB of the GPU's, and {self.host_room / 1e9:.1f} GB is free."
        )
        return DoesNotFit(message, least.gpu_bytes + least.host_bytes, least.gpu_bytes + self.host_room)


def _with_and_without_drafters(
    specs: Sequence[ModelSpec], keeps_draft: bool
) -> Iterator[Sequence[ModelSpec]]:
    """The fewest come first, so that they win a tie."""
    target, *drafts = specs
    for head in dict.fromkeys((0, target.mtp_layers)):
        for others in [[], drafts] if drafts and not keeps_draft else [drafts]:
            yield [replace(target, mtp_layers=head), *others]


def dtypes_for(options: LoadOptions, device: Device) -> list[torch.dtype]:
    """Gives the usual one, and then any that takes its place for a model that would overflow it."""
    if options.dtype != "auto":
        return [getattr(torch, options.dtype)]
    return [device.dtype, device.wide_dtype] if device.dtype == torch.float16 else [device.dtype]


def wants_cpu_kernels(options: LoadOptions) -> bool:
    return options.quant.startswith("int") or options.quant == options.dtype == "auto"
