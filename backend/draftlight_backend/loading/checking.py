"""A pair is found and checked from its small files, so that a mistake costs no download of weights."""

from dataclasses import dataclass, replace

from draftlight_backend.machine.findings import Findings
from draftlight_backend.machine.hardware import Fit, Machine
from draftlight_backend.requests import LoadOptions, Sampling
from draftlight_models.config.spec import ModelSpec, read_generation_defaults, read_spec
from draftlight_models.errors import Cancelled, DraftlightError, HubUnreachable, UnsuitableDraft
from draftlight_models.hub.catalog import DRAFT_FOR
from draftlight_models.hub.choice import PairChoice
from draftlight_models.hub.sources import ModelSource, fetch_weights, locate, missing_weights, own_folder
from draftlight_models.hub.transfer import bytes_held, check_disk
from draftlight_models.progress import Report
from draftlight_models.text.template import ChatTemplate
from draftlight_models.text.tokenizer import Tokenizer, load_tokenizer
from draftlight_models.weights.checkpoint import Checkpoint

from .networks import ModelToLoad


@dataclass(frozen=True)
class FoundModel:
    source: ModelSource
    spec: ModelSpec
    tokenizer: Tokenizer


@dataclass(frozen=True)
class CheckedPair:
    """This pair will load, as far as can be told without its weights."""

    models: list[FoundModel]  # the target, then the draft if there is one
    template: ChatTemplate
    end_tokens: frozenset[int]
    default_sampling: Sampling
    fit: Fit
    download_bytes: int

    def choice(self) -> PairChoice:
        """Names the pair for a later start, with hub ids for URLs and absolute paths for folders."""
        sources = [model.source for model in self.models]
        return PairChoice(*(str(s.folder.resolve()) if own_folder(s.name) else s.name for s in sources))

    def download(self, report: Report) -> list[ModelToLoad]:
        """Fetches any weights that are missing, and opens them, which refuses a file that is cut short."""
        fetch_weights([model.source for model in self.models], report)
        return [ModelToLoad(m.source.name, m.spec, Checkpoint(m.source.folder)) for m in self.models]


def check_pair(options: LoadOptions, machine: Machine, findings: Findings, report: Report) -> CheckedPair:
    assert options.model is not None
    target = _find(options.model, report)
    template = ChatTemplate(target.source.folder, target.tokenizer)
    defaults = read_generation_defaults(target.source.folder)
    end_tokens = defaults.end_tokens
    if template.end_token is not None:
        end_tokens |= {template.end_token}
    sampling = _default_sampling(defaults.sampling, target.source.name)
    missing_weights([target.source])  # so that the target's fault is named before the draft's

    draft = _find_draft(options, target, findings, report) if options.load_draft else None
    models = [target, draft] if draft else [target]
    fit = machine.fit([model.spec for model in models])
    missing = missing_weights([model.source for model in models])
    check_disk(missing)
    download_bytes = sum(file.size - bytes_held(file) for file in missing)
    return CheckedPair(models, template, end_tokens, sampling, fit, download_bytes)


def _find(name: str, report: Report) -> FoundModel:
    source = locate(name, report)
    return FoundModel(source, read_spec(source.folder), load_tokenizer(source.folder))


def _find_draft(
    options: LoadOptions, target: FoundModel, findings: Findings, report: Report
) -> FoundModel | None:
    """A draft that the user named must load. The catalogue's may give way to lookup."""
    name = options.draft_model or DRAFT_FOR.get(target.source.name)
    if not name:
        findings.tell(
            "Drafting by context lookup: no draft is known for this model. --draft-model names one."
        )
        return None
    try:
        draft = _find(name, report)
        _check_vocabularies(draft, target)
        missing_weights([draft.source])
    except Cancelled:
        raise
    except DraftlightError as error:
        if options.draft_model or not isinstance(error, HubUnreachable):
            raise UnsuitableDraft(str(error)) from error
        findings.tell(f"Drafting by context lookup: {name} is not downloaded, and the hub cannot be reached.")
        return None
    return draft


def _check_vocabularies(draft: FoundModel, target: FoundModel) -> None:
    for token, piece in sorted(target.tokenizer.pieces.items()):
        other = draft.tokenizer.pieces.get(token, piece)
        if other != piece:
            raise DraftlightError(
                f"{draft.source.name} cannot draft for {target.source.name}: their vocabularies differ "
                f"(token {token} is {other!r} in one and {piece!r} in the other). "
                "Choose another draft, or draft by context lookup (--drafter lookup)."
            )


def _default_sampling(settings: dict[str, float], model: str) -> Sampling:
    try:
        return replace(Sampling(), **settings)  # type: ignore[arg-type]
    except DraftlightError as error:
        raise DraftlightError(f"In the generation_config.json of {model}, {error}") from None
