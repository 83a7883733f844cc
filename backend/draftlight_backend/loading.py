"""Options to a ready Engine: find, check, download, load and compile a pair."""

from dataclasses import dataclass, replace

import torch

from draftlight_models.catalog import DRAFT_FOR
from draftlight_models.config import ModelSpec, read_generation_defaults, read_spec
from draftlight_models.errors import DraftlightError
from draftlight_models.hub import ModelSource, fetch_weights, locate
from draftlight_models.kernels.interface import Kernels
from draftlight_models.kernels.native import NativeKernels
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.progress import Progress, Report, ignore_progress
from draftlight_models.template import ChatTemplate
from draftlight_models.tokenizer import Tokenizer, load_tokenizer
from draftlight_models.transformer import Transformer
from draftlight_models.weights import load_transformer

from .drafters import Drafter
from .drafters.lookup import LookupDrafter
from .drafters.model import ModelDrafter
from .engine import Engine
from .events import EngineInfo
from .plan import Plan, choose_device, make_plan
from .requests import MAX_K, LoadOptions, Sampling
from .runner import Runner
from .steps import Step
from .steps.eager import EagerStep
from .steps.native import NativeStep

DEFAULT_CONTEXT = 4096


@dataclass(frozen=True)
class Candidate:
    """A model that has been checked as far as its small files allow."""

    source: ModelSource
    spec: ModelSpec
    tokenizer: Tokenizer
    context: int


@torch.inference_mode()
def load_engine(options: LoadOptions, report: Report = ignore_progress) -> Engine:
    device = choose_device(options.device)
    notices: list[str] = []
    models = _find_pair(options, report, notices)
    target = models[0]
    template = ChatTemplate(target.source.folder, target.tokenizer)
    defaults = read_generation_defaults(target.source.folder)
    sampling = _default_sampling(defaults.sampling, target.source.name)

    report(Progress("Preparing the kernels"))
    plan = make_plan(options, device, [model.spec for model in models], notices)
    # Beside the native kernels PyTorch only samples, and its idle threads would spin on their cores.
    torch.set_num_threads(1 if plan.pool else plan.threads)
    for model in models:
        fetch_weights(model.source, report)
    steps = [_load_step(model, plan, report, is_target=model is target) for model in models]
    compiled = _compile(steps, report, notices) if plan.compile else None

    vocabulary = min(target.tokenizer.size, target.spec.vocab_rows)
    runners = [Runner(s, m.context, vocabulary) for s, m in zip(compiled or steps, models, strict=True)]
    lookup = LookupDrafter(vocabulary, device)
    best: Drafter = ModelDrafter(runners[1], models[1].spec.vocab_rows) if models[1:] else lookup
    info = EngineInfo(
        model=target.source.name,
        draft_model=models[1].source.name if models[1:] else None,
        path=plan.describe(bool(compiled)),
        compiled=bool(compiled),
        context=target.context,
        sampling=sampling,
        notices=tuple(notices),
    )
    end_tokens = defaults.end_tokens.union([] if template.end_token is None else [template.end_token])
    drafters = {"auto": best, "model": best, "lookup": lookup}
    engine = Engine(info, target.tokenizer, template, end_tokens, runners[0], drafters)
    report(Progress("Timing plain decoding"))
    engine.time_plain_decoding()
    return engine


def _find_pair(options: LoadOptions, report: Report, notices: list[str]) -> list[Candidate]:
    target = _find(options.model, options.context or DEFAULT_CONTEXT, report)
    if options.context and options.context > target.context:
        notices.append(f"The context is {target.context} tokens, the most that {options.model} allows.")
    if not options.load_draft:
        return [target]
    name = options.draft_model or DRAFT_FOR.get(options.model)
    if name is None:
        notices.append(
            "Drafting by context lookup: no draft is known for this model. --draft-model names one."
        )
        return [target]
    draft = _find(name, target.context, report)
    for token, piece in target.tokenizer.pieces.items():
        if (other := draft.tokenizer.pieces.get(token, piece)) != piece:
            raise DraftlightError(
                f"{name} cannot draft for {options.model}: their vocabularies differ (token {token} is "
                f"{other!r} in one and {piece!r} in the other). Choose another draft, or --drafter lookup."
            )
    return [target, draft]


def _find(name: str, context: int, report: Report) -> Candidate:
    source = locate(name, report)
    spec = read_spec(source.folder)
    tokenizer = load_tokenizer(source.folder)
    return Candidate(source, spec, tokenizer, min(context, spec.max_context))


def _default_sampling(settings: dict[str, float], model: str) -> Sampling:
    try:
        return replace(Sampling(), **settings)  # type: ignore[arg-type]
    except DraftlightError as error:
        raise DraftlightError(f"In the generation_config.json of {model}, {error}") from None


def _load_step(model: Candidate, plan: Plan, report: Report, is_target: bool) -> Step:
    def load(kernels: Kernels) -> Transformer:
        label, layers = f"Loading {model.source.name}", model.spec.layers
        return load_transformer(
            model.source.folder, model.spec, kernels, lambda done: report(Progress(label, done, layers))
        )

    try:
        if plan.pool:
            native = NativeKernels(model.spec, plan.pool)
            network = load(native)
            if is_target and not native.weights_are_finite:  # a damaged draft only wastes time
                raise DraftlightError(f"The weights of {model.source.name} hold NaN or infinite values.")
            return NativeStep(network, native, model.context)
        # The spare slots take a compiled pass's padding rows.
        return EagerStep(load(TorchKernels(model.spec, plan.device, plan.dtype)), model.context + MAX_K)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise DraftlightError(
            f"Out of memory loading {model.source.name}. Try a smaller --context or model, or --device cpu."
        ) from error


def _compile(steps: list[Step], report: Report, notices: list[str]) -> list[Step] | None:
    """Compiles every shape now, so that no reply waits for the compiler or counts its time."""
    try:
        from .steps.compiled import DRAFT_ROWS, TARGET_ROWS, CompiledStep  # importing Dynamo takes seconds

        eager = [step for step in steps if isinstance(step, EagerStep)]
        compiled = [CompiledStep(s, rows) for s, rows in zip(eager, (TARGET_ROWS, DRAFT_ROWS), strict=False)]
        shapes = [(step, rows) for step in compiled for rows in step.row_counts]
        for done, (step, rows) in enumerate(shapes):
            report(Progress("Compiling the decode steps", done, len(shapes)))
            step.warm_up(rows)
    except Exception as error:  # no C++ compiler, no Triton, or a fault in either
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        notices.append(f"Running uncompiled, because torch.compile failed: {reason}")
        return None
    return list(compiled)
