"""This reads an OpenAI request body into the engine's own `Request`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from draftlight.settings import MAX_STOP_LENGTH, MAX_STOPS, ReplySettings
from draftlight_backend.events import EngineInfo
from draftlight_backend.requests import MAX_TOP_LOGPROBS, Request, Sampling, Speculation
from draftlight_models.text.message import Message

from .errors import ApiError
from .fields import Json, changed, count, json_object, switch
from .messages import read_messages
from .structured import read_structure

MAX_CHOICES = 128
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
UNSET = -1  # as llama.cpp's clients write no seed, no top-k and no limit
NO_SWITCH_NOTICE = "This model has no thinking switch, so it may reason all the same."

# Fields that would change the answer, with the values that ask for nothing. Other unknown fields are ignored.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "typical_p": (1,),
    "mirostat": (0,),
    "min_tokens": (0,),
    "ignore_eos": (False,),
    "stop_token_ids": ([],),
    **dict.fromkeys(("audio", "web_search_options", "grammar", "json_schema", "guided_json"), ()),
}
ONLY_FOR_TEXT: dict[str, tuple[Any, ...]] = {"echo": (False,)}
ONLY_FOR_CHAT: dict[str, tuple[Any, ...]] = {"tools": ([],), "continue_final_message": (False,)}


@dataclass(frozen=True)
class Call:
    request: Request
    speculation: Speculation
    n: int
    stream: bool
    include_usage: bool
    token_trace: bool
    notices: tuple[str, ...]

    def requests(self, prompt: tuple[int, ...]) -> Iterator[Request]:
        """Gives one for each choice. They count on from the seed, or they would all be the same."""
        sampling = self.request.sampling
        for index in range(self.n):
            seed = None if sampling.seed is None else (sampling.seed + index) % 2**64
            yield replace(self.request, raw_prompt=prompt, sampling=replace(sampling, seed=seed))


def check_model(name: Any, info: EngineInfo) -> None:
    """A model's name may come in any letter case, and without its owner."""
    loaded = info.model.casefold()
    if not isinstance(name, str) or name.casefold() not in ("default", loaded, loaded.rpartition("/")[2]):
        message = f"The model {name!r} is not loaded. Ask for 'default' or {info.model!r}."
        raise ApiError(404, message, "model", "model_not_found")


def parse_call(
    data: bytes, is_chat: bool, flags: ReplySettings, speculation: Speculation, info: EngineInfo
) -> Call:
    """Whatever the request leaves out comes from the server's flags, then from the model's defaults."""
    try:
        body = json_object(json.loads(data), "The body")
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from error
    check_model(body.get("model", "default"), info)
    for name, harmless in (UNSUPPORTED | (ONLY_FOR_TEXT if is_chat else ONLY_FOR_CHAT)).items():
        if name in body and body[name] not in harmless:
            where = "" if name in UNSUPPORTED else " on this route"
            raise ApiError(400, f"'{name}' is not supported{where}.", name, "unsupported_parameter")
    n = count(body, "n", 1, MAX_CHOICES)
    token_trace = body.get("token_trace", False)
    if not isinstance(token_trace, bool) and token_trace != "full":
        raise ApiError(400, "'token_trace' must be true, false or \"full\".", "token_trace")

    thinking = _thinking(body, info)
    request = Request(
        (),
        _sampling(body, replace(info.sampling, **flags.sampling)),
        flags.max_tokens,
        _stops(body["stop"]) if "stop" in body else flags.stop,
        trace=token_trace == "full",
        thinking=flags.thinking if thinking is None else thinking,
        structure=read_structure(body),
    )
    request = changed(request, "logit_bias", logit_bias=_logit_bias(body))
    request = _chat_request(request, body, flags.system) if is_chat else _text_request(request, body)
    for name in ("max_tokens", "max_completion_tokens"):
        if name in body:
            request = changed(request, name, max_tokens=None if body[name] == UNSET else body[name])

    wanted = json_object(body.get("speculation", {}), "speculation")
    if unknown := wanted.keys() - Speculation.__dataclass_fields__.keys():
        raise ApiError(400, f"'speculation' has no field {min(unknown)!r}.", "speculation")
    thinks_anyway = thinking is False and info.reasons and not info.can_switch_thinking
    return Call(
        request,
        changed(speculation, "speculation", **wanted),
        n,
        stream=switch(body, "stream"),
        include_usage=switch(json_object(body.get("stream_options", {}), "stream_options"), "include_usage"),
        token_trace=bool(token_trace),
        notices=(NO_SWITCH_NOTICE,) if thinks_anyway else (),
    )


def _sampling(body: Json, sampling: Sampling) -> Sampling:
    spellings = {"repeat_penalty": "repetition_penalty"} | {
        name: name for name in Sampling.__dataclass_fields__
    }
    unset = {"top_k": 0, "seed": None}
    for name, field in spellings.items():
        if name in body:
            value = unset[field] if field in unset and body[name] == UNSET else body[name]
            sampling = changed(sampling, name, **{field: value})
    return sampling


def _thinking(body: Json, info: EngineInfo) -> bool | None:
    """Reads the thinking switch as OpenAI spells it, or as vLLM and llama.cpp do. It has no degrees."""
    name = "reasoning_effort"
    wanted = None
    if name in body:
        if body[name] not in EFFORTS:
            raise ApiError(400, f"'{name}' must be one of {', '.join(EFFORTS)}.", name)
        wanted = body[name] != "none"
    if options := json_object(body.get("chat_template_kwargs", {}), "chat_template_kwargs"):
        name = "chat_template_kwargs"
        if options.keys() != {"enable_thinking"}:
            raise ApiError(400, f"'{name}' supports only 'enable_thinking'.", name, "unsupported_parameter")
        wanted = switch(options, "enable_thinking")
    if wanted and not (info.reasons or info.can_switch_thinking):
        message = f"'{name}' is not supported: this model does not reason."
        raise ApiError(400, message, name, "unsupported_parameter")
    return wanted


def _logit_bias(body: Json) -> tuple[tuple[int, float], ...]:
    given = json_object(body.get("logit_bias", {}), "logit_bias")
    if not all(key.isascii() and key.isdigit() and len(key) < 10 for key in given):
        raise ApiError(400, "The keys of 'logit_bias' must be token ids.", "logit_bias")
    return tuple({int(key): bias for key, bias in given.items()}.items())


def _chat_request(request: Request, body: Json, system: str | None) -> Request:
    messages = read_messages(body.get("messages"))
    if system is not None and messages[0].role != "system":
        messages.insert(0, Message("system", system))
    begun = messages.pop() if switch(body, "continue_final_message") else None
    if begun and (begun.role != "assistant" or begun.tool_calls or not messages):
        message = (
            "'continue_final_message' needs the chat to end with an assistant's reply that calls no tool."
        )
        raise ApiError(400, message, "continue_final_message")
    if body.get("top_logprobs") and not switch(body, "logprobs"):
        raise ApiError(400, "'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
    alternatives = count(body, "top_logprobs", 0, MAX_TOP_LOGPROBS) if switch(body, "logprobs") else None
    return changed(request, "messages", messages=tuple(messages), begun=begun, logprobs=alternatives)


def _text_request(request: Request, body: Json) -> Request:
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, list) and all(type(token) is int for token in prompt):
        prompt = tuple(prompt)
    if not isinstance(prompt, str | tuple):
        raise ApiError(400, "'prompt' must be one text or one list of token ids.", "prompt")
    wants_logprobs = body.get("logprobs", False) is not False
    return changed(
        request,
        "prompt",
        raw_prompt=prompt,
        logprobs=count(body, "logprobs", 0, MAX_TOP_LOGPROBS) if wants_logprobs else None,
        max_tokens=request.max_tokens or COMPLETION_TOKENS,
        echo=switch(body, "echo"),
    )


def _stops(given: Any) -> tuple[str, ...]:
    stops = given if isinstance(given, list) else [given]
    if len(stops) > MAX_STOPS or not all(isinstance(s, str) and len(s) <= MAX_STOP_LENGTH for s in stops):
        message = f"'stop' must be at most {MAX_STOPS} texts of at most {MAX_STOP_LENGTH} characters each."
        raise ApiError(400, message, "stop")
    return tuple(filter(None, stops))
