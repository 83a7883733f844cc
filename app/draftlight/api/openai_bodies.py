"""These are the bodies of OpenAI's chat and text completions, with what vLLM and llama.cpp add to them."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from draftlight.validation import Items, or_else
from draftlight_backend.requests import MAX_TOP_LOGPROBS, Request
from draftlight_models.text.efforts import EFFORTS, NO_EFFORT
from draftlight_models.text.message import Message

from .bodies import MAX_MESSAGES, UNSET, Body, as_chat, changed
from .errors import ApiError
from .fields import ApiModel, Options, Stops, Words
from .openai_messages import OpenAiMessage
from .openai_structure import StructureFields

MAX_REPLIES = 2048  # for all the prompts of a list
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
# Open models have no setting for verbosity, so they are told in the system prompt.
VERBOSITIES = {"low": "Answer very briefly.", "high": "Give thorough and detailed answers."}
NEVER_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "typical_p": (1,),
    **dict.fromkeys(("mirostat", "min_tokens"), (0,)),
    **dict.fromkeys(("ignore_eos", "use_beam_search"), (False,)),
    **dict.fromkeys(("functions", "stop_token_ids", "bad_words", "documents"), ([],)),
    **dict.fromkeys(("audio", "moderation", "web_search_options"), ()),
    **dict.fromkeys(("allowed_token_ids", "chat_template", "grammar", "json_schema", "structural_tag"), ()),
}

Verbosity = Literal["low", "medium", "high"]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class TemplateArguments(ApiModel, extra="allow"):
    enable_thinking: bool | None = None


class Prediction(ApiModel):
    type: Literal["content"] = "content"
    content: Words = ""


class OpenAiBody(Body, StructureFields):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: Stops | None = None
    logit_bias: Options
    prediction: Prediction = Prediction()
    reasoning_effort: Literal[EFFORTS] | None = None  # type: ignore[valid-type]
    chat_template_kwargs: TemplateArguments = TemplateArguments()

    def _with_shared_fields(self, request: Request) -> Request:
        if not all(key.isascii() and key.isdigit() and len(key) < 10 for key in self.logit_bias):
            raise ApiError(400, "The keys of 'logit_bias' must be token ids.", "logit_bias")
        biases = {int(key): bias for key, bias in self.logit_bias.items()}
        request = changed(request, "logit_bias", logit_bias=tuple(biases.items()))
        for name in ("max_tokens", "max_completion_tokens"):
            if (limit := getattr(self, name)) is not None:
                request = changed(request, name, max_tokens=None if limit == UNSET else limit)
        stop = request.stop if self.stop is None else tuple(filter(None, self.stop))
        request = replace(self._with_thinking(request), stop=stop, prediction=self.prediction.content)
        return replace(request, structure=self.structure())

    def _with_thinking(self, request: Request) -> Request:
        """`chat_template_kwargs` is how vLLM and llama.cpp spell it, and that wins."""
        arguments = dict(self.chat_template_kwargs.model_extra or {})
        effort = self.reasoning_effort
        if arguments.get("reasoning_effort") in EFFORTS:  # any other value is the template's to judge
            effort = arguments.pop("reasoning_effort")
        if effort:
            request = replace(request, effort=effort, thinking=effort != NO_EFFORT)
        if (thinking := self.chat_template_kwargs.enable_thinking) is not None:
            request = replace(request, thinking=thinking)
        return changed(request, "chat_template_kwargs", template_arguments=arguments)


def with_verbosity(chat: list[Message], verbosity: Verbosity) -> list[Message]:
    if not (note := VERBOSITIES.get(verbosity)):
        return chat
    first, *rest = chat if chat[0].role == "system" else [Message("system", ""), *chat]
    return [replace(first, content=f"{first.content}\n\n{note}".lstrip()), *rest]


class ChatBody(OpenAiBody):
    UNSUPPORTED = NEVER_SUPPORTED | {"echo": (False,), "suffix": ("",)}

    messages: Items[OpenAiMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    verbosity: Verbosity = "medium"
    continue_final_message: bool = False
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def prompts(self, request: Request, system: str | None) -> tuple[Request, ...]:
        chat = as_chat([each.message(f"messages[{at}]") for at, each in enumerate(self.messages)], system)
        chat = with_verbosity(chat, self.verbosity)
        begun = chat.pop() if self.continue_final_message else None
        if begun and (begun.role != "assistant" or begun.tool_calls or not chat):
            fault = "needs the chat to end with an assistant's reply that calls no tool"
            raise ApiError(400, f"'continue_final_message' {fault}.", "continue_final_message")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        request = self._with_shared_fields(
            replace(request, logprobs=self.top_logprobs if self.logprobs else None)
        )
        return (changed(request, "messages", messages=tuple(chat), begun=begun),)


def _listed(prompt: object) -> object:
    is_several = isinstance(prompt, list) and not all(type(token) is int for token in prompt)
    return prompt if is_several else [prompt]


class TextBody(OpenAiBody):
    PROMPT_FIELD = "prompt"
    UNSUPPORTED = NEVER_SUPPORTED | {
        "tools": ([],),
        "continue_final_message": (False,),
        "verbosity": ("medium",),
    }

    prompt: Annotated[
        Items[str | Items[int]],
        BeforeValidator(_listed),
        or_else("should be a text, a list of token ids, or a list of either"),
    ]
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda top: None if top is False else top)] = None
    echo: bool = False
    suffix: str = ""

    def prompts(self, request: Request, system: str | None) -> tuple[Request, ...]:
        if len(self.prompt) * self.n > MAX_REPLIES:
            raise ApiError(400, f"The number of prompts times 'n' must be at most {MAX_REPLIES:,}.", "prompt")
        if self.suffix and (self.echo or not all(isinstance(each, str) for each in self.prompt)):
            raise ApiError(400, "'suffix' needs a prompt of text, and cannot stand beside 'echo'.", "suffix")
        limit = request.max_tokens or COMPLETION_TOKENS
        request = self._with_shared_fields(
            replace(request, max_tokens=limit, logprobs=self.logprobs, echo=self.echo, suffix=self.suffix)
        )
        prompts = [each if isinstance(each, str) else tuple(each) for each in self.prompt]
        return tuple(changed(request, "prompt", raw_prompt=prompt) for prompt in prompts)
