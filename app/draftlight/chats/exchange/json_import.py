"""This reads an exported chat back into its records. Every value is checked, since the page trusts them."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, Strict, ValidationError

from draftlight.inputs import decode_text, encoding_name, is_regional, parse_json
from draftlight.validation import Amount, Count, Items, Number, StrictModel, Text, first_fault
from draftlight_backend.events import Origin, Stats, Token
from draftlight_backend.traces import Alternative, Candidate, Guess, Trace
from draftlight_models.errors import DraftlightError

from ..records import Attachment, ChatPreset, ChatRecord, Ending, RoundRecord, Turn
from ..stats_format import StatsFormat
from .json_export import FORMAT, VERSION

MAX_SETTINGS_DEPTH = 16
LATEST_TIME = 32e9  # Windows cannot show dates past the year 3000


def _into(record: Callable[..., object]) -> AfterValidator:
    """Turns a checked object into the record that has the same fields."""
    return AfterValidator(lambda checked: record(**dict(checked)))


def _storable(settings: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [settings]
    for _ in range(MAX_SETTINGS_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise ValueError(f"should be nested at most {MAX_SETTINGS_DEPTH} deep")
    try:
        json.dumps(settings, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        raise ValueError("should hold only finite numbers and valid Unicode") from None
    return settings


def _with_id(row: object) -> object:
    return [*row, None] if isinstance(row, list) and len(row) == 2 else row


Id = Annotated[str, Field(pattern="^[0-9a-f]{1,64}$")]
Time = Annotated[float, Field(ge=0, le=LATEST_TIME)]
Settings = Annotated[dict[str, Any], AfterValidator(_storable)]
DrafterName = Annotated[str, Field(max_length=100)]  # a later version may have drafters that this one lacks
CandidateRow = Annotated[
    tuple[Text, Amount, Count | None],
    Strict(False),
    BeforeValidator(_with_id),
    AfterValidator(Candidate._make),
]
Candidates = Annotated[Items[CandidateRow], AfterValidator(tuple)]


class GuessFormat(StrictModel):
    text: Text
    p: Amount
    q: Amount
    chance: Amount
    number: Number | None
    id: Count | None = None


class AlternativeFormat(StrictModel):
    text: Text
    drafter: DrafterName
    won: bool
    id: Count | None = None


Alternatives = Annotated[Items[Annotated[AlternativeFormat, _into(Alternative)]], AfterValidator(tuple)]


class TraceFormat(StrictModel):
    round: Count
    drafter: DrafterName | None
    rule: Literal["exact", "coupled", "threshold", "strict"]
    threshold: Amount
    greedy: bool
    spelling: Text
    q: Amount
    p: Amount | None
    number: Number | None
    guess: Annotated[GuessFormat, _into(Guess)] | None
    leftover_share: Amount | None
    target_top: Candidates
    draft_top: Candidates
    leftover_top: Candidates
    rejected: Text
    alternatives: Alternatives = Field(default_factory=list, validate_default=True)


class TokenFormat(StrictModel):
    id: Count
    text: Text
    origin: Origin
    trace: Annotated[TraceFormat, _into(Trace)] | None
    reasoning: bool


class RoundFormat(StrictModel):
    drafter: DrafterName | None
    drafted: Count
    accepted: Count
    draft_s: Amount
    verify_s: Amount
    auto: bool = False
    alternatives: Count = 0
    alternatives_won: Count = 0


class AttachmentFormat(StrictModel):
    name: Text
    text: Text
    encoding: Annotated[str, Field(pattern="^[a-z0-9_-]{0,40}$")] = ""
    source: Text = ""
    span: Text = ""
    parts: Text = ""


class TurnFormat(StrictModel):
    id: Id
    parent: Id | None
    created: Time
    message: Text
    attachments: Annotated[Items[Annotated[AttachmentFormat, _into(Attachment)]], AfterValidator(tuple)]
    model: Text
    draft_model: Text | None
    settings: Settings
    ending: Ending
    error: Text
    notices: Items[Text]
    stats: Annotated[StatsFormat, _into(Stats)]
    prompt_tokens: Count
    context: Count
    left_out: Count
    tokens: Items[Annotated[TokenFormat, _into(Token)]]
    rounds: Items[Annotated[RoundFormat, _into(RoundRecord)]]


class PresetFormat(StrictModel):
    name: Text
    settings: Settings


class ChatFormat(StrictModel):
    version: Annotated[int, Field(ge=1)]
    id: Id
    title: Text
    system: Text | None
    preset: PresetFormat | None = None
    leaf: Id | None
    chosen: Items[Id] = Field(default_factory=list)
    updated: Time
    turns: Items[TurnFormat]


def from_json(data: bytes, source: str) -> ChatRecord:
    not_a_chat = DraftlightError(f"{source} is not a chat that Draftlight exported as JSON.")
    # Parsed JSON takes many times its size in memory, so a file must first show the format's name.
    if not any(f'"{FORMAT}'.encode(width) in data for width in ("utf-8", "utf-16-le", "utf-32-le")):
        raise not_a_chat
    text, encoding = decode_text(data, source)
    if is_regional(encoding):  # an export is UTF-8, and a wrong guess would be stored for good
        raise DraftlightError(
            f"{source} is damaged, or was saved as {encoding_name(encoding)}. Save it as UTF-8."
        )
    document = parse_json(text, source)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise not_a_chat
    if isinstance(document.get("version"), int) and document["version"] > VERSION:
        raise DraftlightError(f"{source} comes from a newer version of Draftlight. Update Draftlight.")
    try:
        return _chat(ChatFormat.model_validate(document))
    except ValueError as error:
        fault = first_fault(error) if isinstance(error, ValidationError) else error
        raise DraftlightError(f"{source} cannot be imported: {fault}.") from error


def _chat(chat: ChatFormat) -> ChatRecord:
    turns: dict[str, Turn] = {}
    for turn in chat.turns:
        if turn.id in turns:
            raise ValueError(f"two turns have the id {turn.id}")
        turns[turn.id] = Turn(**dict(turn))
    record = ChatRecord(chat.title, chat.system, chat.leaf, turns, chat.id, chat.updated)
    record.chosen = frozenset(chat.chosen)
    record.preset = ChatPreset(**dict(chat.preset)) if chat.preset else None
    record.check_tree()
    return record
