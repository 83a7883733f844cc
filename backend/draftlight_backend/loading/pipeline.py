"""Every load takes this path: probe the machine, then choose, check, download, load and time a pair."""

import contextlib
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch

from draftlight_backend.machine.device import release_memory
from draftlight_backend.planning.hardware import Machine
from draftlight_backend.planning.plan import make_plan
from draftlight_backend.reply.engine import ReplyEngine
from draftlight_backend.requests import LoadOptions
from draftlight_backend.running.fast_paths import TritonFailed
from draftlight_backend.speculation.decode import calibrate
from draftlight_backend.speculation.pair import Pair
from draftlight_models.config.shapes import SHAPES, drafter_shapes
from draftlight_models.config.usual_storage import stored_as, usual_matrices
from draftlight_models.errors import DoesNotFit, DraftlightError, RanOutOfMemory
from draftlight_models.progress import Progress, Report, ignore_progress
from draftlight_models.weights.random import RandomWeights

from .checking import check_pair
from .default_pair import with_default_pair
from .networks import ModelToLoad, load_pair
from .probe import probe_machine

T = TypeVar("T")

MOST_SMALLER_PLANS = 3


@torch.inference_mode()
def load_engine(
    options: LoadOptions, report: Report = ignore_progress, machine: Machine | None = None
) -> ReplyEngine:
    machine = machine or probe_machine(options, report)
    machine = replace(machine, findings=deepcopy(machine.findings))
    options = with_default_pair(options, machine, machine.findings)
    return _again_if_triton_fails(partial(_load_engine, options, report), machine, report)


def _again_if_triton_fails(load: Callable[[Machine], T], machine: Machine, report: Report) -> T:
    """Without Triton its tiles are dequantised at every pass, so the pair needs another plan."""
    with contextlib.suppress(TritonFailed):
        return _smaller_if_memory_runs_out(load, machine)
    release_memory()
    without = probe_machine(machine.options, report)  # it finds the failure on record
    notices = dict.fromkeys([*machine.findings.notices, *without.findings.notices])
    without = replace(without, findings=replace(without.findings, notices=list(notices)))
    return _smaller_if_memory_runs_out(load, without)


def _smaller_if_memory_runs_out(load: Callable[[Machine], T], machine: Machine) -> T:
    """Only the error's words are kept, since its traceback holds what had been loaded."""
    failure = ""
    smaller = machine
    for _ in range(1 + MOST_SMALLER_PLANS):
        try:
            return load(smaller)
        except RanOutOfMemory as error:
            failure = failure or str(error)
            smaller = machine.after_running_out(error.needed)
        except DoesNotFit:
            if not failure:
                raise
            break
        release_memory()
    raise DraftlightError(failure)


def _load_engine(options: LoadOptions, report: Report, machine: Machine) -> ReplyEngine:
    findings = deepcopy(machine.findings)
    checked = check_pair(options, machine, findings, report)
    models = checked.download(report)

    target = checked.models[0]
    plan = make_plan(machine, [model.spec for model in models], findings)
    draft = checked.models[-1]
    languages = (target.language(), draft.language()) if draft.has_other_vocabulary else None
    pair = load_pair(models, target.vocabulary, plan, findings, report, languages)
    report(Progress("Timing plain decoding"))
    calibrate(pair)
    names = [model.name for model in models]
    return ReplyEngine(
        names,
        pair,
        target.tokenizer,
        checked.template,
        checked.end_tokens,
        checked.default_sampling,
        checked.suppressed,
    )


@torch.inference_mode()
def load_random_pair(
    shape: str, machine: Machine, report: Report, trained: bool = False, file_type: str | None = None
) -> Pair:
    """Loads random weights in one of the known shapes, for timing and checking without a download.

    With `trained`, the drafters that have been trained for a target of that shape are loaded too.
    """
    target, draft = SHAPES[shape]
    drafters = drafter_shapes(shape) if trained else []

    def load(machine: Machine) -> Pair:
        findings = deepcopy(machine.findings)
        weights = partial(RandomWeights, machine.device.place)
        models = [
            ModelToLoad(
                f"a random {shape}", stored_as(target, file_type), weights(usual_matrices(target, file_type))
            ),
            ModelToLoad("its draft", draft, weights()),
            *(ModelToLoad(f"its {spec.title}", spec, weights()) for spec in drafters),
        ]
        plan = make_plan(machine, [model.spec for model in models], findings)
        return load_pair(models, target.vocab_rows, plan, findings, report)

    return _again_if_triton_fails(load, machine, report)
