"""These models are a chat's records as JSON. An import is checked by them, and an export has their fields."""

import inspect
import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, Strict, ValidationInfo, create_model

from draftlight.validation import Amount, Count, Items, Number, StrictModel, T, Text
from draftlight_backend.events import Origin, Stats, Token
from draftlight_backend.requests import LOSSY_RULES, RULES
from draftlight_backend.traces import Alternative, Candidate, Guess, Trace
from draftlight_models.errors import DraftlightError
from draftlight_models.images import Image, read_image

from .records import Attachment, ChatPreset, ChatRecord, Ending, RoundRecord, Turn

FORMAT = "draftlight-chat"
VERSION = 4
MAX_SETTINGS_DEPTH = 16
LATEST_TIME = 32e9  # Windows cannot show dates past the year 3000

FIELDS: dict[type, tuple[str, ...]] = {}  # what an export has of each kind of record
_CHECKED: dict[object, object] = {str: Text, int: Count, float: Amount, bool: bool}
_CHECKED |= {int | None: Count | None, float | None: Amount | None}


def _read_as(record: type, model: type[StrictModel]) -> Any:
    """Gives a type that checks an object by the model, and makes the record of it."""
    FIELDS[record] = tuple(model.model_fields)
    return Annotated[model, AfterValidator(lambda checked: record(**dict(checked)))]


def _with_all_fields(record: type, **types: Any) -> Any:
    """Makes the model from the record's own fields and defaults. `types` has those that are not plain."""
    fields: dict[str, Any] = {}
    for name, field in inspect.signature(record).parameters.items():
        default = ... if field.default is field.empty else field.default
        fields[name] = (types.get(name) or _CHECKED[field.annotation], default)
    return _read_as(record, create_model(record.__name__, __base__=StrictModel, **fields))


def _plain_json(settings: dict[str, Any]) -> dict[str, Any]:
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


def _blob(digest: str, info: ValidationInfo) -> bytes:
    """The context has the file's `blobs`."""
    if digest and digest not in (info.context or {}):
        raise ValueError("should name one of the blobs")
    return bytes((info.context or {}).get(digest, b""))


def _image(data: bytes) -> Image:
    try:
        return read_image(data, "it")
    except DraftlightError as error:
        raise ValueError(f"cannot be used: {error}".removesuffix(".")) from error


Blob = Annotated[str, AfterValidator(_blob)]
TupleOf = Annotated[Items[T], AfterValidator(tuple)]
Id = Annotated[str, Field(pattern="^[0-9a-f]{1,64}$")]
Ids = Annotated[Items[Id], AfterValidator(frozenset)]
Time = Annotated[float, Field(ge=0, le=LATEST_TIME)]
Settings = Annotated[dict[str, Any], AfterValidator(_plain_json)]
DrafterName = Annotated[str, Field(max_length=100)]  # a later version may have drafters that this one lacks
CandidateRow = Annotated[
    tuple[Text, Amount, Count | None],
    Strict(False),
    BeforeValidator(_with_id),
    AfterValidator(Candidate._make),
]
Candidates = TupleOf[CandidateRow]
AlternativeFormat: Any = _with_all_fields(Alternative, drafter=DrafterName)
TraceFormat: Any = _with_all_fields(
    Trace,
    drafter=DrafterName | None,
    rule=Literal[RULES],
    number=Number | None,
    guess=_with_all_fields(Guess, number=Number | None) | None,
    target_top=Candidates,
    draft_top=Candidates,
    leftover_top=Candidates,
    alternatives=TupleOf[AlternativeFormat],
)
RoundFormat: Any = _with_all_fields(RoundRecord, drafter=DrafterName | None, last_origin=Origin | None)
StatsFormat: Any = _with_all_fields(Stats, lossy_rule=Literal[LOSSY_RULES] | None)
PresetFormat: Any = _with_all_fields(ChatPreset, settings=Settings)
AttachmentFormat: Any = _with_all_fields(
    Attachment,
    encoding=Annotated[str, Field(pattern="^[a-z0-9_-]{0,40}$")],
    notes=TupleOf[Text],
    stretches=TupleOf[Annotated[tuple[Count, Count], Strict(False)]],
    images=TupleOf[Annotated[Blob, AfterValidator(_image)]],
    pages=TupleOf[Count],
    pdf=Blob,
)


class TokenFormat(StrictModel):
    id: Count
    text: Text
    origin: Origin
    reasoning: bool
    trace: TraceFormat | None


TracedToken: Any = _read_as(Token, TokenFormat)


class TurnFormat(StrictModel):
    id: Id
    parent: Id | None
    created: Time
    message: Text
    attachments: TupleOf[AttachmentFormat]
    model: Text
    draft_model: Text | None
    settings: Settings
    ending: Ending
    error: Text
    notices: Items[Text]
    stats: StatsFormat
    prompt_tokens: Count
    context: Count
    left_out: Count
    tokens: Items[TracedToken]
    rounds: Items[RoundFormat]


WholeTurn: Any = _read_as(Turn, TurnFormat)


class ChatFormat(StrictModel):
    id: Id
    title: Text
    system: Text | None
    preset: PresetFormat | None = None
    leaf: Id | None
    chosen: Ids = Field(default_factory=list, validate_default=True)
    removed: Ids = Field(default_factory=list, validate_default=True)
    updated: Time
    turns: Items[WholeTurn]


FIELDS[ChatRecord] = tuple(ChatFormat.model_fields)
