"""A protocol describes its JSON body as a subclass of `Body`, and `parse_call` turns that into a `Call`."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field, ValidationError

from draftlight.chats.documents.images import cannot_see
from draftlight.settings import ReplySettings
from draftlight.validation import first_fault, or_else
from draftlight_backend.events import EngineInfo
from draftlight_backend.requests import Request, Sampling, Speculation
from draftlight_backend.structure import Structure
from draftlight_models.errors import DraftlightError
from draftlight_models.images import IMAGE_MARK
from draftlight_models.text.efforts import NO_EFFORT
from draftlight_models.text.message import Message

from .errors import ApiError
from .fields import ApiModel, Json, Options, without_nulls
from .images import RequestImages

MAX_CHOICES = 128  # for one prompt
MAX_MESSAGES = 4096
UNSET = -1  # as llama.cpp's clients write no seed, no top-k and no limit
STORED_STATE = ("previous_response_id", "conversation")
NOT_STORED = " No response is stored, so send the whole input each time."
HOSTED_NOTICE = "The tool {!r} is left out, since only its provider can run it."
NO_SWITCH_NOTICE = "This model has no thinking switch, so it may reason all the same."
AROUND_IMAGE = re.compile(f"(?:\n\n)?({IMAGE_MARK.pattern})(?:\n\n)?")
Checked = TypeVar("Checked", Request, Sampling, Speculation, Structure)


class StreamOptions(ApiModel):
    include_usage: bool = False


class Body(ApiModel):
    """These fields mean the same in every protocol. The engine's own types check their ranges."""

    # Fields that would change the answer, with the values that ask for nothing. Unknown fields are ignored.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}
    PROMPT_FIELD: ClassVar[str] = "messages"
    FORMAT_FIELD: ClassVar[str] = "response_format"
    # Clients know an overflow by the provider's own words.
    OVERFLOW: ClassVar[str] = (
        "This model's maximum context length is {context} tokens. However, your {field} resulted in {size}, "
        "which leaves no room to reply."
    )

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    speculation: Options
    token_trace: Annotated[bool | Literal["full"], or_else('should be true, false or "full"')] = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None  # llama.cpp's name for it

    @abstractmethod
    def prompts(self, request: Request, system: str | None) -> tuple[Request, ...]:
        """Adds the protocol's own fields to the request, and gives one for each prompt."""

    def notices(self) -> list[str]:
        """Says what of the request is left out."""
        return []

    def sampling(self, sampling: Sampling) -> Sampling:
        unset = {"top_k": 0, "seed": None}
        for name in ("repeat_penalty", *Sampling.__dataclass_fields__):
            if (value := getattr(self, name)) is not None:
                field = "repetition_penalty" if name == "repeat_penalty" else name
                value = unset.get(name, value) if value == UNSET else value
                sampling = changed(sampling, name, **{field: value})
        return sampling


@dataclass(frozen=True)
class Call:
    body: Body
    prompts: tuple[Request, ...]  # they differ in nothing but the prompt
    speculation: Speculation
    notices: tuple[str, ...]

    @property
    def request(self) -> Request:
        return self.prompts[0]

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.body.n

    def requests(self, prompt_ids: Sequence[tuple[int, ...]]) -> Iterator[Request]:
        """Gives one for each choice. A prompt's choices count on from the seed, or they would be the same."""
        sampling = self.request.sampling
        for request, ids in zip(self.prompts, prompt_ids, strict=True):
            for index in range(self.body.n):
                seed = None if sampling.seed is None else (sampling.seed + index) % 2**64
                yield replace(request, raw_prompt=ids, sampling=replace(sampling, seed=seed))


def parse_call(
    fields: Json, protocol: type[Body], flags: ReplySettings, speculation: Speculation, info: EngineInfo
) -> Call:
    """Whatever the request leaves out comes from the server's flags, then from the model's defaults."""
    images = RequestImages()
    body = _checked_body(fields, protocol, images)
    defaults = replace(flags.request(()), messages=(), left_to_model=(), cache_scope="api")
    sampling = body.sampling(replace(info.sampling, **flags.sampling))
    prompts = body.prompts(
        replace(defaults, sampling=sampling, trace=body.token_trace == "full"), flags.system
    )
    if images:
        prompts = (_with_images(prompts[0], images, info, body.PROMPT_FIELD),)
    if unknown := body.speculation.keys() - Speculation.__dataclass_fields__.keys():
        raise ApiError(400, f"'speculation' has no field {min(unknown)!r}.", "speculation")
    always_thinks = info.reasons and not info.can_switch_thinking and NO_EFFORT not in info.efforts
    thinks_anyway = always_thinks and prompts[0].messages and prompts[0].thinking is False
    notices = (*body.notices(), *([NO_SWITCH_NOTICE] if thinks_anyway else ()))
    return Call(body, prompts, changed(speculation, "speculation", **body.speculation), notices)


def _with_images(request: Request, images: RequestImages, info: EngineInfo, field: str) -> Request:
    if not info.can_see:
        raise ApiError(400, cannot_see(info.model), field, "unsupported_image")
    shown = [message.content for message in request.messages if message.role in ("user", "tool")]
    if sum(len(IMAGE_MARK.findall(text)) for text in shown) != len(images):
        raise ApiError(400, "Only a user's message or a tool's result can hold an image.", field)
    try:
        return replace(request, images=images.decoded())
    except DraftlightError as error:
        raise ApiError(400, str(error), field) from error


def read_fields(data: bytes) -> Json:
    try:
        fields = without_nulls(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return fields


def _checked_body(fields: Json, protocol: type[Body], images: RequestImages) -> Body:
    for name, harmless in protocol.UNSUPPORTED.items():
        if name in fields and fields[name] not in harmless:
            message = f"'{name}' is not supported on this route.{NOT_STORED * (name in STORED_STATE)}"
            raise ApiError(400, message, name, "unsupported_parameter")
    try:
        return protocol.model_validate(fields, context=images)
    except ValidationError as error:
        place, complaint = first_fault(error)
        is_switch = error.errors()[0]["type"] == "bool_type"  # which `param` names without its path
        param = place.rpartition(".")[2] if is_switch else place
        raise ApiError(400, f"'{place}' {complaint}.", param) from error


def changed(checked: Checked, param: str, /, **changes: Any) -> Checked:
    """The engine's dataclasses check themselves; this adds which field of the body was at fault."""
    try:
        return replace(checked, **changes)
    except DraftlightError as error:
        raise ApiError(400, str(error), param) from error


def with_tool_choice(structure: Structure, mode: str, names: Iterable[str] | None = None) -> Structure:
    """`mode` is none, auto or required, or "named" for exactly one call. `names` narrows the tools."""
    allowed = None if names is None else tuple(dict.fromkeys(names))
    return changed(
        structure,
        "tool_choice",
        must_call=mode in ("required", "named"),
        allowed=() if mode == "none" else allowed,
        parallel_calls=False if mode == "named" else structure.parallel_calls,
    )


def left_out_notices(hosted: Iterable[str]) -> list[str]:
    return [HOSTED_NOTICE.format(kind[:100]) for kind in dict.fromkeys(hosted)]


def joined_turns(messages: Iterable[Message]) -> list[Message]:
    """Some protocols send a turn in pieces, and a template takes it as one message."""
    chat: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        content = AROUND_IMAGE.sub(r"\1", "\n\n".join(each.content for each in run if each.content))
        reasoning = "\n\n".join(each.reasoning for each in run if each.reasoning)
        calls = tuple(call for each in run for call in each.tool_calls)
        chat += run if role == "tool" else [Message(role, content, calls, reasoning=reasoning)]
    return chat


def as_chat(messages: list[Message], system: str | None) -> list[Message]:
    """Adds the server's system prompt if there is none, and puts tools' results in the order of their calls.

    Most templates show no ids, so a model knows a result only by its place.
    """
    chat: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results and not (chat and chat[-1].tool_calls):  # some templates would drop it unseen
            fault = "has the role 'tool', so it must follow an assistant's message with 'tool_calls'"
            raise ApiError(400, f"messages[{len(chat)}] {fault}.", f"messages[{len(chat)}].role")
        places = {call.id: place for place, call in enumerate(chat[-1].tool_calls)} if are_results else {}
        chat += sorted(run, key=lambda message: places.get(message.tool_call_id, len(places)))
    return chat if system is None or chat[0].role == "system" else [Message("system", system), *chat]
