"""This plans a model for a card that is not here, beside this machine's own CPU and memory."""

from typing import Any

import numpy as np
import torch

from draftlight_backend.backends.gpu import TritonBackend
from draftlight_backend.backends.interface import NetworkPlan
from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.loading.checking import fit_or_refuse
from draftlight_backend.loading.speed_trial import host_rates
from draftlight_backend.machine.device import CPU, Device
from draftlight_backend.machine.host import automatic_threads, host_memory
from draftlight_backend.planning.forecast import ACCEPTANCE, Rates
from draftlight_backend.planning.hardware import Helpers, Machine
from draftlight_backend.planning.plan import split_in_words
from draftlight_backend.requests import MOST_GPU_GB, LoadOptions, check_number
from draftlight_models.config.drafters import DrafterSpec
from draftlight_models.config.spec import ModelSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.catalog import DRAFT_FOR, MODELS
from draftlight_models.hub.sources import is_downloaded, locate
from draftlight_models.kernels.cpu.build import KernelBuildError
from draftlight_models.progress import Progress, Report

# These are the GB/s of an RTX 4060, 3060, 5060 Ti, 3090 and 5090, by their GB.
USUAL_BANDWIDTHS = {8: 272, 12: 360, 16: 448, 24: 936, 32: 1792}
BANDWIDTH_SHARE = 0.65  # that the 4-bit kernels are meant to reach


def assumed_machine(options: LoadOptions, gigabytes: float) -> Machine:
    """A card's GB are 2 ** 30 bytes each. Taking them as 10 ** 9 leaves 7% to the driver and the desktop."""
    check_number("The card's size, in GB,", gigabytes, 0.1, MOST_GPU_GB)
    size = int(min(gigabytes, options.gpu_memory or gigabytes) * 1e9)
    card = Device(CPU.place, "the assumed card", True, torch.bfloat16, free_bytes=size, total_bytes=size)
    bandwidth = float(np.interp(gigabytes, list(USUAL_BANDWIDTHS), list(USUAL_BANDWIDTHS.values()))) * 1e9
    threads = options.threads or automatic_threads()
    host = NativeBackend(threads, options.cache_quant)
    try:
        helpers = Helpers(host, Rates(BANDWIDTH_SHARE * bandwidth, host_rates(host)))
    except KernelBuildError as error:
        raise DraftlightError(f"The plan needs the CPU kernels, to time them: {error}") from error
    return Machine(
        options,
        [TritonBackend(card, card.dtype, options.cache_quant)],
        host_memory(),
        threads,
        helpers=helpers,
    )


@torch.inference_mode()
def plan_for_card(options: LoadOptions, gigabytes: float, report: Report) -> dict[str, Any]:
    if not options.model:
        raise DraftlightError("--assume-gpu plans for one model. Name it with --model.")
    draft = (options.draft_model or DRAFT_FOR.get(options.model)) if options.load_draft else None
    specs = [_spec_of(name, report) for name in (options.model, draft) if name]
    if isinstance(specs[0], DrafterSpec):
        raise DraftlightError(f"{options.model} is a trained drafter. Give it as --draft-model.")
    report(Progress("Timing the CPU"))
    machine = assumed_machine(options, gigabytes)
    fit = fit_or_refuse(machine, specs)
    assert fit.forecast and machine.helpers
    rates = machine.helpers.rates
    drafters = [draft] * len(fit.specs[1:]) + ["mtp"] * bool(fit.specs[0].mtp_layers)
    return {
        "model": options.model,
        "placement": {
            "gpu_bytes": fit.forecast.gpu_bytes,
            "host_bytes": fit.forecast.host_bytes,
            "split": split_in_words(fit) or None,
            "precision": machine.backends[0].precision(NetworkPlan(specs[0], fit.setting.quant)),
            "context": fit.setting.context,
            "drafter": next(iter(drafters), "lookup"),
            "predicted_tok_s": fit.forecast.tok_s,
            "predicted_plain_tok_s": fit.forecast.plain_tok_s,
        },
        "assumptions": [
            f"The card has {machine.free_bytes / 1e9:.1f} GB free.",
            f"It reads {rates.card_bytes_per_s / 1e9:.0f} GB/s.",
            f"The CPU is this one, which read {rates.host.bytes_per_s / 1e9:.0f} GB/s.",
            f"{ACCEPTANCE:.0%} of a drafter's tokens are accepted, and lookup gains nothing.",
        ],
    }


def _spec_of(name: str, report: Report) -> ModelSpec:
    """The catalogue knows its models' sizes without the hub."""
    if name in MODELS and not is_downloaded(name):
        return MODELS[name].spec
    return locate(name, report).reader.spec()
