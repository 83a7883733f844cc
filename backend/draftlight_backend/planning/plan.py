"""A plan fixes the device, precision, context and kernels that one pair runs with."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftlight_backend.backends.interface import Backend, NetworkPlan
from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.machine.findings import FastPath, Findings
from draftlight_models.config.spec import ModelSpec
from draftlight_models.kernels.cpu.build import KernelBuildError

from .budget import Budget, Setting
from .hardware import Machine, wants_cpu_kernels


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


def make_plan(machine: Machine, specs: Sequence[ModelSpec], findings: Findings) -> Plan:
    """Follows `machine.fit`, and tells the user wherever the result is not what was asked for."""
    options = machine.options
    setting, needed = machine.fit(specs)
    budget = machine.budget(specs)
    backend = budget.backend_for(setting.quant)
    longest = specs[0].max_context
    if options.context and options.context > longest:
        findings.tell(f"The context is {longest} tokens, the most that the model allows.")

    reason = machine.reason
    if machine.device.is_gpu:
        _tell_if_narrowed(machine, budget, setting, findings)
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

    return Plan(
        backend=backend,
        setting=setting,
        threads=machine.threads,
        memory_advice=budget.advice(setting),
        compile=_will_compile(machine, isinstance(backend, NativeBackend), findings),
        reason=reason,
        needed_bytes=needed,
        prompt_cache_bytes=machine.prompt_cache_bytes(budget, setting),
        precision=backend.precision(NetworkPlan(specs[0], setting.quant)),
    )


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
