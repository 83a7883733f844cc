"""Options to a ready Engine: find a pair, check it, download it and load it."""

from dataclasses import dataclass, replace

import torch

from draftlight_models.catalog import DRAFT_FOR
from draftlight_models.config import ModelSpec, read_generation_defaults, read_spec
from draftlight_models.errors import DraftlightError
from draftlight_models.hub import ModelSource, fetch_weights, locate
from draftlight_models.progress import Progress, Report, ignore_progress
from draftlight_models.shapes import SHAPES
from draftlight_models.template import ChatTemplate
from draftlight_models.tokenizer import Tokenizer, load_tokenizer
from draftlight_models.weights import Checkpoint, RandomWeights

from .device import check_device_name
from .engine import Engine
from .findings import Findings
from .pair import Model, Pair, load_pair
from .plan import make_plan
from .requests import LoadOptions, Sampling


@dataclass(frozen=True)
class Candidate:
    """A model that has been checked as far as its small files allow."""

    source: ModelSource
    spec: ModelSpec
    tokenizer: Tokenizer


@torch.inference_mode()
def load_engine(options: LoadOptions, report: Report = ignore_progress) -> Engine:
    check_device_name(options.device)
    findings = Findings()
    found = _find_pair(options, report, findings)
    target = found[0]
    template = ChatTemplate(target.source.folder, target.tokenizer)
    defaults = read_generation_defaults(target.source.folder)
    sampling = _default_sampling(defaults.sampling, target.source.name)

    report(Progress("Checking this machine"))
    plan = make_plan(options, [model.spec for model in found], findings)
    for model in found:
        fetch_weights(model.source, report)
    models = [Model(m.source.name, m.spec, Checkpoint(m.source.folder)) for m in found]
    pair = load_pair(models, min(target.tokenizer.size, target.spec.vocab_rows), plan, findings, report)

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


def _find_pair(options: LoadOptions, report: Report, findings: Findings) -> list[Candidate]:
    target = _find(options.model, report)
    if not options.load_draft:
        return [target]
    name = options.draft_model or DRAFT_FOR.get(options.model)
    if name is None:
        findings.tell(
            "Drafting by context lookup: no draft is known for this model. --draft-model names one."
        )
        return [target]
    draft = _find(name, report)
    for token, piece in target.tokenizer.pieces.items():
        if (other := draft.tokenizer.pieces.get(token, piece)) != piece:
            raise DraftlightError(
                f"{name} cannot draft for {options.model}: their vocabularies differ (token {token} is "
                f"{other!r} in one and {piece!r} in the other). Choose another draft, or --drafter lookup."
            )
    return [target, draft]


def _find(name: str, report: Report) -> Candidate:
    source = locate(name, report)
    return Candidate(source, read_spec(source.folder), load_tokenizer(source.folder))


def _default_sampling(settings: dict[str, float], model: str) -> Sampling:
    try:
        return replace(Sampling(), **settings)  # type: ignore[arg-type]
    except DraftlightError as error:
        raise DraftlightError(f"In the generation_config.json of {model}, {error}") from None
