"""Options to a ready Engine: find a pair, check it, download it and load it."""

import errno
from dataclasses import replace

import torch

from draftlight_backend.machine.device import check_device_name
from draftlight_backend.machine.findings import Findings
from draftlight_backend.machine.plan import make_plan
from draftlight_backend.reply.engine import Engine
from draftlight_backend.requests import LoadOptions, Sampling
from draftlight_backend.speculation.pair import Model, Pair, load_pair
from draftlight_models.config.shapes import SHAPES
from draftlight_models.config.spec import read_generation_defaults
from draftlight_models.errors import DraftlightError, HubUnreachable
from draftlight_models.hub.catalog import DRAFT_FOR
from draftlight_models.hub.choice import recall
from draftlight_models.hub.sources import fetch_weights, is_downloaded
from draftlight_models.progress import Progress, Report, ignore_progress
from draftlight_models.text.template import ChatTemplate
from draftlight_models.weights.checkpoint import Checkpoint, RandomWeights

from .default_pair import Machine
from .finding import Candidate, find, find_draft


@torch.inference_mode()
def load_engine(options: LoadOptions, report: Report = ignore_progress) -> Engine:
    check_device_name(options.device)
    findings = Findings()
    found = _find_pair(with_default_pair(options, findings), report, findings)
    target = found[0]
    template = ChatTemplate(target.source.folder, target.tokenizer)
    defaults = read_generation_defaults(target.source.folder)
    sampling = _default_sampling(defaults.sampling, target.source.name)

    report(Progress("Checking this machine"))
    plan = make_plan(options, [model.spec for model in found], findings)
    fetch_weights([model.source for model in found], report)
    models = [Model(m.source.name, m.spec, Checkpoint(m.source.folder)) for m in found]
    try:
        pair = load_pair(models, min(target.tokenizer.size, target.spec.vocab_rows), plan, findings, report)
    except (OSError, RuntimeError) as error:  # how mmap and PyTorch's CPU allocator refuse
        if getattr(error, "errno", None) != errno.ENOMEM and "DefaultCPUAllocator" not in str(error):
            raise
        raise DraftlightError(
            f"Memory ran out while loading {models[0].name}. {plan.memory_advice}"
        ) from error

    end_tokens = defaults.end_tokens.union([] if template.end_token is None else [template.end_token])
    engine = Engine([model.name for model in models], pair, target.tokenizer, template, end_tokens, sampling)
    report(Progress("Timing plain decoding"))
    engine.time_plain_decoding()
    return engine


@torch.inference_mode()
def load_random_pair(shape: str, options: LoadOptions, report: Report, defer_compiling: bool = False) -> Pair:
    check_device_name(options.device)
    findings, specs = Findings(), SHAPES[shape]
    plan = make_plan(options, specs, findings)
    if defer_compiling and plan.compile == "first":
        plan = replace(plan, compile="in background")
    names = (f"a random {shape}", "its draft")
    models = [
        Model(name, spec, RandomWeights(plan.device.place)) for name, spec in zip(names, specs, strict=True)
    ]
    return load_pair(models, specs[0].vocab_rows, plan, findings, report)


def with_default_pair(options: LoadOptions, findings: Findings) -> LoadOptions:
    """If no model is named: the pair last chosen in the Models panel, else the best for this machine."""
    if options.model is not None:
        return options
    try:
        if choice := recall():
            if gone := [name for name in choice.names() if not is_downloaded(name)]:
                raise DraftlightError(f"{gone[0]} is no longer on disk.")
            draft = options.draft_model or choice.draft
            return replace(
                options, model=choice.model, draft_model=draft, load_draft=options.load_draft and bool(draft)
            )
    except DraftlightError as error:
        findings.tell(f"Using the default pair, not the one last chosen: {error}")
    return replace(options, model=Machine.measure(options).best_pair().target.name)


def _find_pair(options: LoadOptions, report: Report, findings: Findings) -> list[Candidate]:
    assert options.model is not None
    target = find(options.model, report)
    if not options.load_draft:
        return [target]
    if name := options.draft_model or DRAFT_FOR.get(target.source.name):
        try:
            return [target, find_draft(name, target, report, "Choose another draft, or --drafter lookup.")]
        except HubUnreachable:
            if options.draft_model:
                raise
            reason = f"{name} is not downloaded, and the hub cannot be reached."
    else:
        reason = "no draft is known for this model. --draft-model names one."
    findings.tell(f"Drafting by context lookup: {reason}")
    return [target]


def _default_sampling(settings: dict[str, float], model: str) -> Sampling:
    try:
        return replace(Sampling(), **settings)  # type: ignore[arg-type]
    except DraftlightError as error:
        raise DraftlightError(f"In the generation_config.json of {model}, {error}") from None
