"""A pair is found and checked from its small files, so that a mistake costs no download of weights."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from draftlight_backend.machine.findings import Findings
from draftlight_backend.planning.hardware import Fit, Machine
from draftlight_backend.planning.plan import LEFT_OUT
from draftlight_backend.requests import LoadOptions, Sampling
from draftlight_backend.speculation.drafters.retelling import Language
from draftlight_backend.speculation.drafters.spelling import Speller
from draftlight_models.config.drafters import OWN_EMBEDDING, DrafterSpec, mismatch
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.tensors import HEAD, all_stacks, weights_read_each_pass
from draftlight_models.config.vision import CANNOT_SEE
from draftlight_models.errors import (
    Cancelled,
    DamagedFile,
    DoesNotFit,
    DraftlightError,
    HubUnreachable,
    UnsuitableDraft,
)
from draftlight_models.hub import ollama
from draftlight_models.hub.catalog import DRAFT_FOR, MODELS
from draftlight_models.hub.choice import PairChoice
from draftlight_models.hub.companions import companions_of
from draftlight_models.hub.library import drafts_on_disk
from draftlight_models.hub.sources import ModelSource, fetch_weights, is_in_cache, locate, missing_weights
from draftlight_models.hub.transfer import bytes_held, check_disk
from draftlight_models.hub.verifying import how_to_mend
from draftlight_models.progress import Report, ignore_progress
from draftlight_models.readers.gguf.reader import GgufReader
from draftlight_models.text.image_support import ImageSupport
from draftlight_models.text.template import ChatTemplate
from draftlight_models.text.tokenizer import Tokenizer
from draftlight_models.weights.checkpoint import with_stored_head

from .networks import ModelToLoad

OTHER_VOCABULARY = "The draft has another vocabulary, so fewer of its guesses will be accepted."


@dataclass(frozen=True)
class FoundModel:
    source: ModelSource
    spec: ModelSpec
    has_other_vocabulary: bool = False  # than the target that it drafts for

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """A draft's is built only if its vocabulary is not the target's."""
        return self.source.reader.tokenizer()

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.source.reader.template(), self.tokenizer, self.spec.vision)

    @property
    def vocabulary(self) -> int:
        return min(self.tokenizer.size, self.spec.vocab_rows)

    def language(self) -> Language:
        template = self.template  # first, since it makes control tokens of its turn markers
        return Language(Speller(self.tokenizer, self.vocabulary), template)

    def opened(self) -> ModelToLoad:
        weights = self.source.reader.weights()
        model = ModelToLoad(self.source.name, with_stored_head(self.spec, weights), weights)
        if not self.spec.vision:
            return model
        reader = self.source.reader
        projector = [reader.projector.path] if isinstance(reader, GgufReader) and reader.projector else []
        with contextlib.suppress(DraftlightError):  # which a check tells of, once the weights are here
            model = model._replace(tower=reader.tower(), tower_files=projector)
        return model

    def blind(self) -> "FoundModel":
        return replace(self, spec=replace(self.spec, vision=None)) if self.spec.vision else self


@dataclass(frozen=True)
class CheckedPair:
    """This pair will load, as far as can be told without its weights."""

    models: list[FoundModel]  # the target, then the draft if there is one
    template: ChatTemplate
    end_tokens: frozenset[int]
    default_sampling: Sampling
    fit: Fit
    download_bytes: int
    warning: str  # what speaks against it all the same
    suppressed: frozenset[int] = frozenset()
    leaves_draft_out: bool = False  # since it would cost more than it brings

    @property
    def note(self) -> str:
        """Says what to expect of a draft that is not of the usual kind."""
        return OTHER_VOCABULARY if self.models[-1].has_other_vocabulary else ""

    def choice(self) -> PairChoice:
        """Names the pair for a later start, with hub ids for URLs and absolute paths for folders."""
        return PairChoice(*(model.source.lasting_name() for model in self.models))

    def download(self, report: Report) -> list[ModelToLoad]:
        """Fetches any weights that are missing, and opens them, which refuses a file that is cut short."""
        fetch_weights([model.source for model in self.models], report)
        return [model.opened() for model in self.models]


def check_pair(options: LoadOptions, machine: Machine, findings: Findings, report: Report) -> CheckedPair:
    assert options.model is not None
    target = _find(options.model, report)
    if isinstance(target.spec, DrafterSpec):
        raise DraftlightError(
            f"{target.source.name} is a trained drafter, and cannot chat by itself. "
            f"Give it as the draft (--draft-model) of {_made_for(target) or 'the model it was made for'}."
        )
    target = _blind_if_need_be(target, findings)
    template = target.template
    defaults = target.source.reader.defaults()
    for notice in target.source.reader.notices():
        findings.tell(notice)
    end_tokens = defaults.end_tokens | template.end_tokens
    sampling = _default_sampling(defaults.sampling, target.source.name, findings)
    _check_weights(target)  # so that the target's fault is named before the draft's

    draft = _find_draft(options, target, machine, findings, report) if options.load_draft else None
    models = [target, draft] if draft else [target]
    if warning := _size_warning(draft, target) if draft else "":
        findings.tell(warning)
    fit = fit_or_refuse(machine, [model.spec for model in models])
    if leaves_out := len(fit.specs) < len(models):
        assert draft
        findings.tell(warning := LEFT_OUT.format(draft.source.name))
        models = [target]
    missing = missing_weights([model.source for model in models])
    check_disk(missing)
    download_bytes = sum(file.size - bytes_held(file) for file in missing)
    return CheckedPair(
        models, template, end_tokens, sampling, fit, download_bytes, warning, defaults.suppressed, leaves_out
    )


def _blind_if_need_be(target: FoundModel, findings: Findings) -> FoundModel:
    """A fault in the tower is no reason not to chat."""
    if not (vision := target.spec.vision):
        return target
    tokenizer = target.tokenizer
    is_here = not target.source.missing_weights()
    if is_here:
        _check_weights(target)
    try:
        ImageSupport(vision, tokenizer)
        if is_here:
            target.source.reader.tower()
    except DraftlightError as error:
        findings.tell(f"{CANNOT_SEE} {error}")
        return target.blind()
    return target


def fit_or_refuse(machine: Machine, specs: Sequence[ModelSpec]) -> Fit:
    try:
        return machine.fit(specs)
    except DoesNotFit as error:
        if label := machine.file_type_that_fits(specs[0]):
            raise DoesNotFit(f"{error} A {label} file of it would fit.", error.needed, error.free) from error
        raise


def _size_warning(draft: FoundModel, target: FoundModel) -> str:
    """An equal pair gets none, since that is how speculation is tested."""
    ratio = weights_read_each_pass(draft.spec) / weights_read_each_pass(target.spec)
    if ratio <= 1 or isinstance(draft.spec, DrafterSpec):
        return ""
    return (
        f"The draft {draft.source.name} is {ratio:.1f} times the size of its target, "
        "so drafting with it can only slow replies down. Are the two the wrong way round?"
    )


def _find(name: str, report: Report) -> FoundModel:
    with _saying_how_to_mend(name):
        source = locate(name, report)
        spec = source.reader.spec()
        if isinstance(spec, DrafterSpec) and spec.block and not source.gguf_files:
            spec = replace(spec, own_tables=_own_tables(source, spec))
    return FoundModel(source, spec)


def _own_tables(source: ModelSource, spec: DrafterSpec) -> int:
    """A block drafter's config does not say whether it brings an embedding and a head."""
    if not (missing := source.missing_weights()):
        weights = source.reader.weights()
        return sum(name in weights for name in (OWN_EMBEDDING, HEAD))
    matrices = [*spec.further_matrices(), *(each for stack in all_stacks(spec) for each in stack)]
    values = sum(file.size for file in missing) // 2 - sum(each.outputs * each.inputs for each in matrices)
    return min(max(round(values / (spec.vocab_rows * spec.hidden)), 0), 2)  # by their size, in 16 bits


def _check_weights(model: FoundModel) -> None:
    """Weights that are on disk are opened, which refuses a file that is cut short."""
    if not model.source.missing_weights():
        with _saying_how_to_mend(model.source.name):
            model.source.reader.weights()


@contextlib.contextmanager
def _saying_how_to_mend(name: str) -> Iterator[None]:
    try:
        yield
    except DamagedFile as error:
        if not is_in_cache(name):
            raise
        raise DamagedFile(f"{error} {how_to_mend(name)}") from error


def _find_draft(
    options: LoadOptions, target: FoundModel, machine: Machine, findings: Findings, report: Report
) -> FoundModel | None:
    """A draft that the user named must load. The catalogue's may give way to lookup."""
    name = options.draft_model or DRAFT_FOR.get(target.source.name)
    if not name and (draft := companion_draft(target, machine, report)):
        findings.tell(
            f"Drafting with {draft.source.name}, which came with the model. --draft-model names another."
        )
        return draft
    looks_on_disk = not name and target.source.gguf_files and not target.spec.mtp_layers
    if looks_on_disk and (
        draft := _first_suitable(drafts_on_disk(target.source), target, machine, ignore_progress)
    ):
        findings.tell(f"Drafting with {draft.source.name}, which is on disk. --draft-model names another.")
        return draft
    if not name:
        if not target.spec.mtp_layers:
            findings.tell(
                "Drafting by context lookup: no draft is known for this model. --draft-model names one."
            )
        return None
    try:
        draft = _as_draft(_find(name, report), target)
        _check_weights(draft)
    except Cancelled:
        raise
    except DraftlightError as error:
        if options.draft_model or not isinstance(error, HubUnreachable):
            raise UnsuitableDraft(str(error)) from error
        findings.tell(f"Drafting by context lookup: {name} is not downloaded, and the hub cannot be reached.")
        return None
    return draft


def companion_draft(target: FoundModel, machine: Machine, report: Report) -> FoundModel | None:
    """Gives a drafter that came with the target. Beside a file, a whole model may have a name like one's."""
    is_named = target.source.name.startswith(ollama.PREFIX)

    def belongs(spec: ModelSpec) -> bool:
        if not isinstance(spec, DrafterSpec):
            return is_named
        return spec.kind != "mtp" or not target.spec.mtp_layers

    return _first_suitable(companions_of(target.source), target, machine, report, belongs)


def _first_suitable(
    names: Sequence[str],
    target: FoundModel,
    machine: Machine,
    report: Report,
    belongs: Callable[[ModelSpec], bool] = lambda spec: True,
) -> FoundModel | None:
    """Gives the first draft that loads, and costs the target neither precision nor its usual context.

    Beside a target that is split, the planner weighs it.
    """
    if not names:
        return None
    try:
        alone = machine.least_fit([target.spec])
    except DoesNotFit:  # which the caller reports, with advice
        return None
    for name in names:
        try:
            draft = _as_draft(_find(name, report), target)
            _check_weights(draft)
            both = machine.least_fit([target.spec, draft.spec])
            if belongs(draft.spec) and both.specs[1:] and (alone.forecast or both.setting == alone.setting):
                return draft
        except Cancelled:
            raise
        except DraftlightError:
            continue
    return None


def _as_draft(draft: FoundModel, target: FoundModel) -> FoundModel:
    """Either vocabulary may have tokens that the other lacks, as long as no id has two meanings."""
    if isinstance(draft.spec, DrafterSpec) and (difference := mismatch(draft.spec, target.spec)):
        raise DraftlightError(
            f"{draft.source.name} cannot draft for {target.source.name}. It was trained for "
            f"{_made_for(draft) or 'another model'}: {difference}."
        )
    draft = draft.blind()
    pieces = draft.source.reader.pieces()
    if all(pieces.get(token, piece) == piece for token, piece in target.tokenizer.pieces.items()):
        return draft
    draft = replace(draft, has_other_vocabulary=True)
    try:
        draft.template  # noqa: B018 (building it is the check)
    except DraftlightError as error:
        raise DraftlightError(
            f"{draft.source.name} cannot draft for {target.source.name}. It has another vocabulary, so it "
            f"must read the chat through a template of its own. {error}"
        ) from error
    return draft


def _made_for(drafter: FoundModel) -> str | None:
    known = MODELS.get(drafter.source.name)
    return known.made_for if known else None


def _default_sampling(settings: dict[str, float], model: str, findings: Findings) -> Sampling:
    """A bad value is no reason to refuse a model, whose files the user may have no way to change."""
    sampling = Sampling()
    for name, value in settings.items():
        try:
            sampling = replace(sampling, **{name: value})  # type: ignore[arg-type]
        except DraftlightError as error:
            findings.tell(f"One of the sampling defaults of {model} is not used: {error}")
    return sampling
