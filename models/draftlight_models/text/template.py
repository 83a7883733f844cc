"""This turns messages into prompt ids, through the model's own chat template."""

import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2

from draftlight_models.config.values import Config
from draftlight_models.errors import DraftlightError
from draftlight_models.files import read_text

from .markers import CALL_TAGS, REASONING_TAGS, THINK, WITHIN_REPLIES, ReasoningTags
from .message import Message, Tool, ToolCall
from .sandbox import compile_template
from .tokenizer import Tokenizer, pattern_for
from .tokenizer_config import named_tokens, read_tokenizer_config
from .tool_support import SAMPLE_EXCHANGE, SAMPLE_TOOL, find_tool_support

# Rendering this shows how the template marks turns.
SAMPLE_CHAT = [
    Message("system", "SampleSystem"),
    Message("user", "SampleQuestion"),
    Message("assistant", "SampleAnswer"),
    Message("user", "SampleFollowUp"),
]
# Where these are ordinary tokens they stay so, since a message's text may hold them for the model.
TEXT_TAGS = {THINK.open, THINK.close, *CALL_TAGS, "<tool_response>", "</tool_response>"}
AFTER_ANSWER = re.compile("SampleAnswer(.*?)SampleFollowUp", re.DOTALL)
MARKER = re.compile(r"\s*[^\w\s].*\w.*[^\w\s]\s*")  # a word between signs, as in <|end|> or [INST]
SPELT_MARKER = re.compile(r"\s*(<[^<>\s]+>|\[[^][\s]+\])")


@dataclass(frozen=True)
class TemplateSource:
    text: str  # in Jinja
    named_tokens: dict[str, str]  # such as bos_token, for the template to use
    origin: str  # the folder or file, for messages
    adds_start: bool = False  # llama.cpp starts a prompt with the tokenizer's BOS, if the template does not


def read_template(folder: Path) -> TemplateSource:
    config = read_tokenizer_config(folder)
    if (source := _template_source(folder, config)) is None:
        raise DraftlightError(
            f"The model in {folder} has no chat template. Choose its instruct or chat version."
        )
    return TemplateSource(source, named_tokens(config), str(folder))


def has_template(folder: Path) -> bool:
    return _template_source(folder, read_tokenizer_config(folder)) is not None


class ChatTemplate:
    def __init__(self, given: TemplateSource, tokenizer: Tokenizer) -> None:
        """Makes control tokens of the template's turn markers, which some tokenizers leave as ordinary."""
        self._tokenizer = tokenizer
        self._named_tokens = given.named_tokens
        self._adds_start = given.adds_start
        source = given.text
        try:
            self._template = compile_template(source)
        except jinja2.TemplateError as error:
            raise DraftlightError(f"The chat template in {given.origin} is not valid: {error}") from error

        self._tool_support = find_tool_support(source, self._try_render)
        self.knows_tools = self._tool_support.shows_tools
        self.call_format = self._tool_support.format
        sample = self._try_render(SAMPLE_CHAT)
        tokenizer.make_controls(filter(MARKER.fullmatch, self._tokens_used(sample) - TEXT_TAGS))
        self._control = pattern_for(tokenizer.controls)
        self.end_tokens, self.end_texts = self._turn_ends(sample)
        self.reasoning_tags = _reasoning_tags(source, tokenizer)
        self.can_switch_thinking = "enable_thinking" in source and self._switch_has_effect()

    def prompt_ids(
        self, messages: Sequence[Message], thinking: bool | None = None, tools: Sequence[Tool] = ()
    ) -> list[int]:
        """Gives the ids up to the start of the assistant's turn. Control tokens in the messages stay text.

        With `thinking` left out, the template chooses.
        """
        secret = secrets.token_hex(12)
        controls = self._tokenizer.controls

        def escape(text: str) -> str:
            return self._control.sub(lambda found: f"{secret}x{controls[found[0]]}x", text)

        def unescape(text: str) -> str:
            return re.sub(rf"{secret}x(\d+)x", lambda found: self._tokenizer.pieces[int(found[1])], text)

        tools = _in_texts(escape, tools)
        chat = self._tool_support.adapted(_in_texts(escape, messages), tools)
        prompt = self._render_accepted(chat, thinking, tools if self._tool_support.shows_tools else ())
        parts = self._control.split(prompt)
        ids = self._tokenizer.encode([controls[p] if i % 2 else unescape(p) for i, p in enumerate(parts)])
        return self._with_start(ids) if self._adds_start else ids

    def begun_ids(self, reply: Message, prompt_tail: str) -> list[int]:
        """Gives the ids of a reply that is to go on: within its reasoning, unless it has some content."""
        tags = self.reasoning_tags
        controls = self._tokenizer.controls
        parts: list[str | int] = []
        if tags and not tags.are_closed_after(prompt_tail):
            is_open = tags.are_open_after(prompt_tail)
            if reply.reasoning and not is_open:
                parts += [controls.get(tags.open, tags.open), tags.label + "\n"]
            parts.append(reply.reasoning)
            if reply.content and (reply.reasoning or is_open):
                parts += ["\n", controls.get(tags.close, tags.close), tags.gap]
        return self._tokenizer.encode([*parts, reply.content])

    def raw_ids(self, text: str) -> list[int]:
        """Encodes a prompt that the caller has written whole, control tokens included."""
        parts = self._control.split(text)
        ids = self._tokenizer.encode(
            [self._tokenizer.controls[p] if i % 2 else p for i, p in enumerate(parts)]
        )
        return self._with_start(ids)

    def _with_start(self, ids: list[int]) -> list[int]:
        start = self._tokenizer.start_ids
        return ids if ids[: len(start)] == start else start + ids

    def _turn_ends(self, sample: str) -> tuple[frozenset[int], tuple[str, ...]]:
        """A fine-tune's configs often name only its base model's end token, so the template has a say too.

        If the vocabulary has no token for the marker, the model spells it, and that text ends a turn.
        """
        controls = self._tokenizer.controls
        after_answer = found[1] if (found := AFTER_ANSWER.search(sample)) else ""
        closing = [name for name in self._control.findall(after_answer) if name not in WITHIN_REPLIES]
        names = [self._named_tokens.get("eos_token", ""), *closing[:1], self.call_format.end_token]
        spelt = SPELT_MARKER.match(self._control.split(after_answer)[0])
        texts = (spelt[1],) if spelt and spelt[1] not in WITHIN_REPLIES else ()
        return frozenset(controls[name] for name in names if name in controls), texts

    def _tokens_used(self, sample: str) -> set[str]:
        """Finds the whole tokens that the template writes, also those that only thinking or tools bring."""
        prompts = [sample, self._try_render(SAMPLE_CHAT, thinking=True)]
        if self._tool_support.shows_calls:
            reasoned = [replace(message, reasoning="Hm") for message in SAMPLE_EXCHANGE]
            prompts.append(self._try_render(reasoned, [SAMPLE_TOOL], thinking=True))
        return set(pattern_for([*self._tokenizer.controls, *self._tokenizer.added]).findall("".join(prompts)))

    def _switch_has_effect(self) -> bool:
        on, off = (self._try_render([Message("user", "Hello")], thinking=each) for each in (True, False))
        return bool(on and off) and on != off

    def _try_render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), thinking: bool | None = None
    ) -> str:
        try:
            return self._render_accepted(list(messages), thinking, tools)
        except DraftlightError:
            return ""

    def _render_accepted(self, messages: list[Message], thinking: bool | None, tools: Sequence[Tool]) -> str:
        """Some templates insist that roles alternate, or have no system role. No text is dropped for them."""
        as_user = [Message("user", m.content) if m.role == "system" else m for m in messages]
        without_system = None
        for attempt in (messages, _merge_neighbours(messages), _merge_neighbours(as_user)):
            try:
                prompt = self._render(attempt, thinking, tools)
                if not self._skips_system(attempt, thinking):
                    return prompt
                without_system = prompt
            except Exception as error:  # a template is a program, and can fail in any way
                refusal = error
        if without_system is None:
            raise DraftlightError(f"The model's chat template refused this chat: {refusal}")
        return without_system

    def _skips_system(self, messages: list[Message], thinking: bool | None) -> bool:
        """Renders stand-ins for the system messages, since a template may trim or quote the real ones."""
        stand_ins = {place: f"SYSTEM{place}x" for place, m in enumerate(messages) if m.role == "system"}
        if not stand_ins:
            return False
        chat = [replace(m, content=stand_ins.get(place, "Hello")) for place, m in enumerate(messages)]
        prompt = self._render(chat, thinking, ())
        return not all(text in prompt for text in stand_ins.values())

    def _render(self, messages: list[Message], thinking: bool | None, tools: Sequence[Tool]) -> str:
        return self._template.render(
            self._named_tokens,
            messages=list(map(_as_templates_read, messages)),
            add_generation_prompt=True,
            tools=[tool.declaration() for tool in tools] or None,
            documents=None,
            **({} if thinking is None else {"enable_thinking": thinking}),
        )


def _as_templates_read(message: Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    more = {"tool_calls": calls, "tool_call_id": message.tool_call_id, "reasoning_content": message.reasoning}
    return {"role": message.role, "content": message.content} | {k: v for k, v in more.items() if v}


def _in_texts(change: Callable[[str], str], value: Any) -> Any:
    """Changes every text within messages or tools."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Message | Tool | ToolCall):
        return replace(value, **{name: _in_texts(change, item) for name, item in vars(value).items()})
    if isinstance(value, dict):
        return {change(key): _in_texts(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_in_texts(change, item) for item in value)
    return value


def _merge_neighbours(messages: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1].role == message.role != "tool" and not merged[-1].tool_calls:
            merged[-1] = replace(message, content=f"{merged[-1].content}\n\n{message.content}")
        else:
            merged.append(message)
    return merged


def _reasoning_tags(source: str, tokenizer: Tokenizer) -> ReasoningTags | None:
    """The template's word counts for more than the vocabulary's."""
    for known in (source, set(tokenizer.pieces.values())):
        for tags in REASONING_TAGS:
            if tags.open in known or tags.close in known:
                return tags
    return None


def _template_source(folder: Path, config: Config) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    source = config.get("chat_template")
    if isinstance(source, list):
        source = next(
            (e.get("template") for e in source if isinstance(e, dict) and e.get("name") == "default"), None
        )
    return source if isinstance(source, str) else None
