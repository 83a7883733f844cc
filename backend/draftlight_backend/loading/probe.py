"""The probe tries the device and its kernels, so that every later choice rests on what really works."""

import os
from dataclasses import replace

import torch

from draftlight_backend.backends.gpu import GpuBackend, TritonBackend
from draftlight_backend.backends.interface import Backend
from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.backends.pytorch import TorchBackend
from draftlight_backend.machine.device import (
    CPU,
    PLAIN_PYTORCH,
    Device,
    check_device_name,
    device_list,
    limited,
    open_device,
)
from draftlight_backend.machine.faults import GpuFaulted, reason_to_skip, watching
from draftlight_backend.machine.findings import FastPath, Findings, first_line
from draftlight_backend.machine.host import automatic_threads, host_memory
from draftlight_backend.machine.nvidia import unused_card
from draftlight_backend.planning.hardware import Helpers, Machine, dtypes_for, wants_cpu_kernels
from draftlight_backend.requests import LoadOptions
from draftlight_backend.running.selfcheck.compare import Mismatch
from draftlight_backend.running.selfcheck.probes import (
    check_against_float32,
    check_device,
    check_formats,
    check_triton,
)
from draftlight_backend.running.tuning import with_faster_padding
from draftlight_models.folders import cache_folder
from draftlight_models.kernels.cpu.build import KernelBuildError
from draftlight_models.kernels.gpu.formats import FormatSet
from draftlight_models.kernels.gpu.triton.toolchain import explain, prepare_triton
from draftlight_models.progress import Progress, Report, ignore_progress

from .speed_trial import measured_rates, trial_speeds


@torch.inference_mode()
def probe_machine(options: LoadOptions, report: Report = ignore_progress) -> Machine:
    check_device_name(options.device)
    report(Progress("Checking this machine"))
    # PyTorch's own choice is the temporary folder, which a restart empties.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "compiled"))
    # The main card is opened last, and so stays the thread's current one.
    main, *others = (replace(options, device=name) for name in device_list(options.device))
    further = [_probe_one(each, report) for each in others]
    machine = replace(_probe_one(main, report), options=options)
    if not machine.device.is_gpu or machine.device.shares_memory:
        if options.gpu_memory and not machine.device.is_gpu:
            machine.findings.tell("--gpu-memory has no effect, since no GPU is in use.")
        return _within_limit(machine)
    return _within_limit(_with_helpers(machine, further, report))


def _with_helpers(machine: Machine, further: list[Machine], report: Report) -> Machine:
    """The Models panel plans while a model runs, so all that a split rests on is measured now."""
    main = machine.backends[0]
    cards = []
    for other in further:
        card = other.backends[0]
        if card.device.is_gpu and type(card) is type(main) and card.dtype == main.dtype:
            cards.append(card)
        else:
            machine.findings.tell(
                f"{other.options.device} is not used, since it cannot run as {main.device.name} does. "
                + " ".join(other.findings.notices)
            )
    host = NativeBackend(machine.threads, machine.options.cache_quant)
    report(Progress("Timing the GPU and the CPU"))
    try:
        check_against_float32(host, "int8")
        return replace(machine, helpers=Helpers(host, measured_rates(main, host), cards))
    except Exception as error:  # a model that fits the card needs none of this
        return replace(machine, why_no_helpers=f"its check failed ({first_line(error)})")


def _within_limit(machine: Machine) -> Machine:
    if (gigabytes := machine.options.gpu_memory) and machine.device.is_gpu:
        for card in machine.cards:
            card.device = limited(card.device, gigabytes * 1e9)
    return machine


def _probe_one(options: LoadOptions, report: Report) -> Machine:
    findings = Findings()
    device = _working_device(options, findings)
    if not device.is_gpu:
        return _on_cpu(options, findings, _why_no_gpu(options, findings))

    gpu = _on_gpu(options, _without_skipped_paths(options, device, findings), findings, report)
    is_surely_faster = FastPath.TRITON in findings.paths_that("passed") and not device.shares_memory
    if is_surely_faster or options.device != "auto" or not wants_cpu_kernels(options):
        return gpu
    return _the_faster_of(gpu, _on_cpu(options, Findings(), reason=""), report)


def _working_device(options: LoadOptions, findings: Findings) -> Device:
    try:
        device = open_device(options.device)
        if device.is_gpu and (reason := reason_to_skip(device, FastPath.DEVICE)):
            findings.failed(FastPath.DEVICE, RuntimeError(reason))
            return CPU
        if device.is_gpu:
            with watching(device, FastPath.DEVICE):
                difference = max(check_device(device, dtype) for dtype in dtypes_for(options, device))
            findings.passed(FastPath.DEVICE, difference)
    except GpuFaulted as fault:  # the CPU needs no restart
        findings.failed(FastPath.DEVICE, RuntimeError(fault.__cause__))
        return CPU
    except Exception as error:  # a driver or a build that does not suit the card
        findings.failed(FastPath.DEVICE, error)
        return CPU
    if options.device == "auto" and not device.is_gpu and (card := unused_card()):
        findings.tell(card)
    return device


def _without_skipped_paths(options: LoadOptions, device: Device, findings: Findings) -> Device:
    asked = "--no-compile was given" if options.compile is False else None
    if device.new_capture and (reason := asked or reason_to_skip(device, FastPath.GRAPHS)):
        findings.skip(FastPath.GRAPHS, reason, tell=True)
        device = replace(device, new_capture=None)
    return replace(device, no_triton=device.no_triton or asked or reason_to_skip(device, FastPath.TRITON))


def _why_no_gpu(options: LoadOptions, findings: Findings) -> str:
    if FastPath.DEVICE in findings.paths_that("failed"):
        return "The CPU is used because the GPU failed its check."
    if options.device == "cpu":
        return "The CPU is used because it was asked for."
    return f"The CPU is used because torch {torch.__version__} finds no GPU."


def _on_cpu(options: LoadOptions, findings: Findings, reason: str) -> Machine:
    threads = options.threads or automatic_threads()
    backends: list[Backend] = [
        NativeBackend(threads, options.cache_quant),
        TorchBackend(CPU, dtypes_for(options, CPU)[0], options.cache_quant),
    ]
    if wants_cpu_kernels(options) and not _native_works(backends[0], options, findings):
        del backends[0]
    return Machine(options, backends, host_memory(), threads, findings, reason)


def _on_gpu(options: LoadOptions, device: Device, findings: Findings, report: Report) -> Machine:
    dtypes = dtypes_for(options, device)
    dtype = dtypes[0]
    backend: Backend = TritonBackend(device, dtype, options.cache_quant)
    reason = "The GPU runs Draftlight's Triton kernels, which passed their check."
    if not _triton_works(backend, findings, report):
        offered = _working_built_in(device, dtypes, findings)
        backend = GpuBackend(device, dtype, offered, options.cache_quant)
        fast = " and ".join((*offered.fast_quants, "unquantised"))
        cause = findings.checks[FastPath.TRITON].detail
        reason = (
            f"The GPU runs PyTorch's kernels, which are fast for {fast} weights, "
            f"because Triton's are off ({cause})."
        )
    return Machine(
        options, [backend], host_memory(), options.threads or automatic_threads(), findings, reason
    )


def _triton_works(backend: Backend, findings: Findings, report: Report) -> bool:
    device = backend.device
    if device.no_triton:  # an Apple GPU never has it, so there it is no fallback
        findings.skip(FastPath.TRITON, device.no_triton, tell=device.place.type != "mps")
        return False
    report(Progress("Compiling and checking the Triton kernels"))
    try:
        with watching(device, FastPath.TRITON):
            prepare_triton()
            findings.passed(FastPath.TRITON, check_triton(backend))
    except GpuFaulted:
        raise
    except Exception as error:
        findings.failed(FastPath.TRITON, explain(error))
        return False
    return True


def _working_built_in(device: Device, dtypes: list[torch.dtype], findings: Findings) -> FormatSet:
    path = FastPath.QUANTISED_KERNEL
    if not device.built_in.formats:
        findings.skip(path, "PyTorch has none for this GPU")
        return PLAIN_PYTORCH
    if reason := reason_to_skip(device, path):
        findings.skip(path, reason, tell=True)
        return PLAIN_PYTORCH
    try:
        with watching(device, path):
            offered = with_faster_padding(device.built_in, device.place, dtypes[0])
            findings.passed(path, max(check_formats(offered, device.place, dtype) for dtype in dtypes))
    except GpuFaulted:
        raise
    except Exception as error:
        findings.failed(path, error)
        return PLAIN_PYTORCH
    return offered


def _the_faster_of(gpu: Machine, cpu: Machine, report: Report) -> Machine:
    if FastPath.CPU_KERNELS not in cpu.findings.paths_that("passed"):
        return gpu
    report(Progress("Timing the GPU against the CPU"))
    try:
        speeds = trial_speeds(gpu, cpu)
    except Exception as error:  # such as too little memory on a small GPU
        cpu.findings.failed(FastPath.DEVICE, error)
        return replace(cpu, reason="The CPU is used because the GPU could not run a trial.")
    timings = (
        f"A trial pass took {speeds.gpu_ms:.1f} ms on {gpu.device.name} "
        f"and {speeds.cpu_ms:.1f} ms on the CPU."
    )
    if speeds.gpu_ms <= speeds.cpu_ms:
        return replace(gpu, reason=f"{gpu.reason} {timings}", gpu_bytes_per_s=speeds.gpu_bytes_per_s)
    reason = f"The CPU is used because it is faster. {timings}"
    if FastPath.TRITON not in gpu.findings.paths_that("passed"):  # the user may be able to put that right
        cpu.findings.checks[FastPath.TRITON] = gpu.findings.checks[FastPath.TRITON]
    cpu.findings.skip(FastPath.DEVICE, "it is slower than the CPU")
    cpu.findings.tell(f"{reason} --device {gpu.device.place} uses the GPU all the same.")
    return replace(cpu, reason=reason)


def _native_works(backend: Backend, options: LoadOptions, findings: Findings) -> bool:
    if options.dtype != "auto":
        findings.tell("--dtype has no effect on the CPU's quantised kernels; it applies to --quant none.")
    try:
        quant = "int4" if options.quant == "int4" else "int8"
        findings.passed(FastPath.CPU_KERNELS, check_against_float32(backend, quant))
    except (KernelBuildError, Mismatch, OSError) as error:
        findings.failed(FastPath.CPU_KERNELS, error)
        return False
    return True
