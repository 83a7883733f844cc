"""Finding a target and its draft, and checking them as far as their small files allow."""

from dataclasses import dataclass

from draftlight_models.config.spec import ModelSpec, read_spec
from draftlight_models.errors import UnsuitableDraft
from draftlight_models.hub.sources import ModelSource, locate
from draftlight_models.progress import Report
from draftlight_models.text.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Candidate:
    source: ModelSource
    spec: ModelSpec
    tokenizer: Tokenizer


def find(name: str, report: Report) -> Candidate:
    source = locate(name, report)
    return Candidate(source, read_spec(source.folder), load_tokenizer(source.folder))


def find_draft(name: str, target: Candidate, report: Report, advice: str) -> Candidate:
    draft = find(name, report)
    for token, piece in sorted(target.tokenizer.pieces.items()):
        if (other := draft.tokenizer.pieces.get(token, piece)) != piece:
            raise UnsuitableDraft(
                f"{draft.source.name} cannot draft for {target.source.name}: their vocabularies differ "
                f"(token {token} is {other!r} in one and {piece!r} in the other). {advice}"
            )
    return draft
