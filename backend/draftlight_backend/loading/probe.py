"""The probe tries the device and the CPU kernels, so that every later choice rests on what really works."""

import os

import torch

from draftlight_backend.machine.device import CPU, Device, check_device_name, open_device, unused_card
from draftlight_backend.machine.findings import FastPath, Findings
from draftlight_backend.machine.hardware import Machine, dtype_for, wants_cpu_kernels
from draftlight_backend.machine.host_memory import host_memory
from draftlight_backend.machine.threads import automatic_threads
from draftlight_backend.requests import LoadOptions
from draftlight_backend.running.selfcheck import Mismatch, check_device, check_native_kernels
from draftlight_models.folders import cache_folder
from draftlight_models.kernels.cpu.build import KernelBuildError
from draftlight_models.kernels.cpu.pool import Pool
from draftlight_models.kernels.cpu.variants import best_variant
from draftlight_models.progress import Progress, Report, ignore_progress


@torch.inference_mode()
def probe_machine(options: LoadOptions, report: Report = ignore_progress) -> Machine:
    check_device_name(options.device)
    report(Progress("Checking this machine"))
    # PyTorch's own choice is the temporary folder, which a restart empties.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "compiled"))
    findings = Findings()
    device = _working_device(options, findings)
    threads = options.threads or automatic_threads()
    pool = None
    if not device.is_gpu and wants_cpu_kernels(options):
        pool = _working_pool(options, threads, findings)
    return Machine(options, device, host_memory(), threads, pool, findings)


def _working_device(options: LoadOptions, findings: Findings) -> Device:
    try:
        device = open_device(options.device)
        if device.is_gpu:
            findings.passed(FastPath.DEVICE, check_device(device.place, dtype_for(options, device)))
    except Exception as error:  # a driver or a build that does not suit the card
        findings.failed(FastPath.DEVICE, error)
        return CPU
    if options.device == "auto" and not device.is_gpu and (card := unused_card()):
        findings.tell(card)
    return device


def _working_pool(options: LoadOptions, threads: int, findings: Findings) -> Pool | None:
    if options.dtype != "auto":
        findings.tell("--dtype has no effect on the CPU's quantised kernels; it applies to --quant none.")
    try:
        pool = Pool(best_variant(), threads)
        findings.passed(FastPath.CPU_KERNELS, check_native_kernels(pool, 4 if options.quant == "int4" else 8))
    except (KernelBuildError, Mismatch, OSError) as error:
        findings.failed(FastPath.CPU_KERNELS, error)
        return None
    return pool
