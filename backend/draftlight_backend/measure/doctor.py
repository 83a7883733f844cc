"""This gathers facts about this machine and what runs on it, for a bug report."""

import platform
from dataclasses import asdict, replace
from importlib import metadata
from typing import Any

import torch

from draftlight_backend.loading.default_pair import best_pair, with_default_pair
from draftlight_backend.loading.pipeline import load_engine, load_random_pair
from draftlight_backend.loading.probe import probe_machine
from draftlight_backend.loading.remembered import is_on_disk, pair_named_by, with_saved_settings
from draftlight_backend.loading.speed_trial import forget_trials
from draftlight_backend.machine.faults import forget_faults
from draftlight_backend.machine.findings import FastPath, Findings
from draftlight_backend.machine.nvidia import unused_card
from draftlight_backend.requests import LoadOptions
from draftlight_models.errors import DraftlightError
from draftlight_models.progress import Report

PACKAGES = ("draftlight", "triton", "triton-windows", "gradio", "huggingface-hub", "tokenizers", "ziglang")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe_machine() -> dict[str, Any]:
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        **{package: _version(package) for package in PACKAGES},
        "cpu": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
        "gpus": [f"{c.name}, {c.total_memory / 1e9:.1f} GB, capability {c.major}.{c.minor}" for c in cards],
    }


def describe_software() -> str:
    versions = [f"{name} {version}" for name in ("triton", "triton-windows") if (version := _version(name))]
    return f"{', '.join([f'torch {torch.__version__}', *versions])} on {platform.system()}"


@torch.inference_mode()
def diagnose(options: LoadOptions, report: Report) -> dict[str, Any]:
    """Loads as the app would, but tries each fast path afresh. A failure to load is part of the result."""
    facts: dict[str, Any] = {
        "machine": {},
        "model": options.model,
        "notices": [],
        "checks": [],
        "error": None,
    }
    try:
        facts["machine"] = describe_machine()
        forget_trials()
        forget_faults()
        if options.model is None:
            options = with_saved_settings(options)
        machine = probe_machine(options, report)
        choosing = Findings()
        try:
            chosen = with_default_pair(options, machine, choosing)
        except DraftlightError as error:  # the machine can be checked without the model that is missing
            choosing.tell(str(error))
            chosen = replace(options, model=best_pair(machine).target.name)
        facts["model"] = chosen.model
        if options.model is None and not is_on_disk(pair_named_by(chosen)):
            facts["model"] = f"tiny random weights, since the default pair ({chosen.model}) is not downloaded"
            paths = load_random_pair("tiny", machine, report).fast_paths
        else:
            paths = load_engine(chosen, report, machine).pair.fast_paths
        facts["running"] = paths.describe()
        facts["reason"] = paths.plan.reason
        facts["compiled"] = FastPath.COMPILED in paths.active
        facts["context"] = paths.plan.setting.context
        facts["checks"] = [asdict(check) for check in paths.findings.checks.values()]
        facts["notices"] = [*choosing.notices, *paths.findings.notices]
    except Exception as error:
        facts["error"] = str(error) if isinstance(error, DraftlightError) else repr(error)
    if (card := unused_card()) and card not in facts["notices"]:
        facts["notices"].append(card)
    return facts
