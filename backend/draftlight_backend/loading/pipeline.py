"""Every load takes this path: probe the machine, then choose, check, download, load and time a pair."""

from copy import deepcopy

import torch

from draftlight_backend.machine.hardware import Machine
from draftlight_backend.machine.plan import make_plan
from draftlight_backend.reply.engine import ReplyEngine
from draftlight_backend.requests import LoadOptions
from draftlight_backend.speculation.calibration import calibrate
from draftlight_backend.speculation.pair import Pair
from draftlight_models.config.drafter_shapes import drafter_shapes
from draftlight_models.config.shapes import SHAPES
from draftlight_models.progress import Progress, Report, ignore_progress
from draftlight_models.weights.checkpoint import RandomWeights

from .checking import check_pair
from .default_pair import with_default_pair
from .networks import ModelToLoad, load_pair
from .probe import probe_machine


@torch.inference_mode()
def load_engine(
    options: LoadOptions, report: Report = ignore_progress, machine: Machine | None = None
) -> ReplyEngine:
    machine = machine or probe_machine(options, report)
    findings = deepcopy(machine.findings)
    checked = check_pair(with_default_pair(options, machine, findings), machine, findings, report)
    models = checked.download(report)

    target = checked.models[0]
    plan = make_plan(machine, [model.spec for model in models], findings)
    pair = load_pair(models, target.vocabulary, plan, findings, report)
    if (draft := checked.models[-1]).has_other_vocabulary:
        pair.draft_by_text(target.language(), draft.language())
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
def load_random_pair(shape: str, machine: Machine, report: Report, trained: bool = False) -> Pair:
    """Loads random weights in one of the known shapes, for timing and checking without a download.

    With `trained`, the drafters that have been trained for a target of that shape are loaded too.
    """
    findings = deepcopy(machine.findings)
    target, draft = SHAPES[shape]
    drafters = drafter_shapes(shape) if trained else []
    plan = make_plan(machine, [target, draft, *drafters], findings)
    models = [
        ModelToLoad(f"a random {shape}", target, RandomWeights(plan.device.place)),
        ModelToLoad("its draft", draft, RandomWeights(plan.device.place)),
        *(ModelToLoad(f"its {spec.title}", spec, RandomWeights(plan.device.place)) for spec in drafters),
    ]
    return load_pair(models, target.vocab_rows, plan, findings, report)
