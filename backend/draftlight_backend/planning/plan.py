"""A plan fixes the device, precision, context and kernels that one pair runs with."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

from draftlight_backend.backends.interface import Backend, NetworkPlan
from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.machine.findings import FastPath, Findings
from draftlight_models.config.spec import ModelSpec
from draftlight_models.kernels.cpu.build import KernelBuildError

from .budget import Budget, Setting
from .forecast import PlanForecast
from .hardware import Fit, Machine, wants_cpu_kernels
from .split import WHOLE, Split

LEFT_OUT = "Running without {}, which would push more of the model off the GPU than its drafts make up for."


@dataclass(frozen=True)
class Plan:
    backend: Backend
    setting: Setting
    threads: int
    memory_advice: str  # what to try if memory runs out all the same
    compile: bool = False  # with torch.compile
    reason: str = ""  # for the device, the kernels and the setting
    needed_bytes: int = 0  # by the estimate
    prompt_cache_bytes: int = 0
    precision: str = ""  # of the target, in words such as int8 or Q4_K_M
    has_int8_cache: bool = False  # of the target
    split: Split = WHOLE
    host: Backend | None = None  # runs the CPU's share of a split
    other_cards: Sequence[Backend] = ()
    forecast: PlanForecast | None = None
    loads_own_head: bool = True  # the target's MTP head, if it has one

    @property
    def uses_cpu(self) -> bool:
        return self.split.uses_cpu or not self.backend.device.is_gpu

    @property
    def device_names(self) -> list[str]:
        cards = [self.backend, *self.other_cards][: len(set(self.split.cuts))]
        return [card.device.name for card in cards] + ["CPU"] * self.split.uses_cpu

    def stages(self, layers: int) -> list[tuple[Backend, range]]:
        """Gives each backend that runs whole layers of the target, in their order."""
        cuts = self.split.cuts
        cards = [self.backend, *self.other_cards][: len(cuts)]
        spans = map(range, (0, *cuts), (*cuts, layers))
        return [
            (each, span) for each, span in zip([self.host, *cards[::-1]], spans, strict=True) if each and span
        ]


def make_plan(machine: Machine, specs: Sequence[ModelSpec], findings: Findings) -> Plan:
    """Follows `machine.fit`, and tells the user wherever the result is not what was asked for."""
    options = machine.options
    fit = machine.fit(specs, keeps_draft=True)
    setting, needed = fit.setting, fit.needed
    budget = machine.budget(fit.specs)
    backend = budget.backend_for(setting.quant)
    longest = specs[0].max_context
    if options.context and options.context > longest:
        findings.tell(f"The context is {longest} tokens, the most that the model allows.")

    reason = machine.reason
    if machine.device.is_gpu:
        if fit.split == WHOLE:
            _tell_if_narrowed(machine, budget, setting, findings)
        else:
            findings.tell(f"The model is larger than the GPU. {split_in_words(fit)}")
        if fit.specs[0].mtp_layers < specs[0].mtp_layers:
            findings.tell(LEFT_OUT.format("the model's MTP head"))
        reason += (
            f" The models take about {needed / 1e9:.1f} GB of its {machine.device.total_bytes / 1e9:.1f} GB "
            f"with {setting.flags()}."
        )
        if backend.dtype != machine.backends[0].dtype:
            reason += (
                f" They run in {str(backend.dtype).removeprefix('torch.')}, since they overflow float16."
            )
    elif wants_cpu_kernels(options) and backend is not machine.backends[0]:
        fault = next(filter(None, (machine.backends[0].obstacle(spec, "int8") for spec in specs)))
        findings.failed(FastPath.CPU_KERNELS, KernelBuildError(f"they cannot run a model when {fault}"))
    if drawback := backend.drawback(setting.quant):
        findings.tell(f"--quant {setting.quant} does not suit this GPU: {drawback}.")

    other_cards = [copy(card) for card in machine.cards[1:]]
    for card in other_cards:
        card.dtype = backend.dtype
    return Plan(
        backend=backend,
        setting=setting,
        threads=machine.threads,
        memory_advice=budget.advice(setting),
        compile=_will_compile(machine, isinstance(backend, NativeBackend), findings),
        reason=reason,
        needed_bytes=needed,
        prompt_cache_bytes=machine.prompt_cache_bytes(fit),
        has_int8_cache=backend.has_int8_cache(specs[0]),
        split=fit.split,
        host=machine.helpers.host if machine.helpers else None,
        other_cards=other_cards,
        forecast=fit.forecast,
        loads_own_head=bool(fit.specs[0].mtp_layers),
        precision=backend.precision(NetworkPlan(specs[0], setting.quant)),
    )


def split_in_words(fit: Fit) -> str:
    cuts, offloaded, cached = fit.split
    target = fit.specs[0]
    experts = target.experts
    shares = [f"{cuts[0]} whole"] * bool(cuts[0])
    shares += [f"the {'experts' if experts else 'MLPs'} of {len(offloaded)}"] * bool(offloaded)
    sentences = [f"The CPU runs {' and '.join(shares)} of its {len(target.layers)} layers."] if shares else []
    if experts and cached:
        sentences.append(f"The GPU keeps the {cached} most used of each layer's {experts.count} experts.")
    if (cards := len(set(cuts))) > 1:
        sentences.append(f"{cards} cards share the layers.")
    return " ".join(sentences)


def _tell_if_narrowed(machine: Machine, budget: Budget, setting: Setting, findings: Findings) -> None:
    options = machine.options
    roomy = budget.roomy(options.quant, options.context)
    was_narrowed = setting.quant != (
        roomy[0].quant if roomy else options.quant.replace("auto", budget.quants[0])
    )
    if was_narrowed or setting.context < budget.longest_context(options.context):
        findings.tell(
            f"Running with {setting.flags()}, to fit the GPU's free {machine.free_bytes / 1e9:.1f} GB."
        )


def _will_compile(machine: Machine, is_native: bool, findings: Findings) -> bool:
    if not machine.options.compile:
        findings.skip(FastPath.COMPILED, "not asked for")
    elif machine.device.is_gpu:
        findings.skip(FastPath.COMPILED, "a GPU has kernels of its own; --compile is for a CPU", tell=True)
    elif is_native:
        reason = "the CPU kernels are native code; --compile is for --quant none"
        findings.skip(FastPath.COMPILED, reason, tell=True)
    else:
        return True
    return False
