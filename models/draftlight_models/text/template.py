"""This turns messages into prompt ids, through the model's own chat template."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2

from draftlight_models.config.values import Config
from draftlight_models.config.vision import VisionSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.files import read_json, read_text
from draftlight_models.images import IMAGE_MARK, Image, mark_of

from .efforts import NO_EFFORT, find_efforts, nearest_effort
from .escaping import Escaper
from .image_support import ImageSupport
from .markers import HARMONY, REASONING_TAGS, ReasoningTags
from .message import Message, Tool
from .sandbox import compile_template
from .tokenizer import Tokenizer, pattern_for
from .tokenizer_config import named_tokens, read_tokenizer_config
from .tool_support import SAMPLE_EXCHANGE, SAMPLE_TOOL, find_tool_support
from .turn_support import FOLLOW_UP, QUESTION, SAMPLE_CHAT, find_turn_support

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read
SAMPLE_REASONING = "SampleReasoning"
AFTER_ANSWER = re.compile("SampleAnswer(.*?)SampleFollowUp", re.DOTALL)
MARKER = re.compile(r"\s*[^\w\s].*\w.*[^\w\s]\s*")  # a word between signs, as in <|end|> or [INST]
SPELT_MARKER = re.compile(r"\s*(<[^<>\s]+>|\[[^][\s]+\])")


@dataclass(frozen=True)
class TemplateSource:
    text: str  # in Jinja
    named_tokens: dict[str, str]  # such as bos_token, for the template to use
    origin: str  # the folder or file, for messages
    adds_start: bool = False  # llama.cpp starts a prompt with the tokenizer's BOS, if the template does not
    stops: tuple[str, ...] = ()  # further texts that end a turn, by the word of the model's makers
    system: str = ""  # the system prompt of a chat that starts with none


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
    def __init__(self, given: TemplateSource, tokenizer: Tokenizer, vision: VisionSpec | None = None) -> None:
        """Renders sample chats to learn what the template can do.

        It makes control tokens of the template's markers, which some tokenizers leave as ordinary.
        """
        self._tokenizer = tokenizer
        self._named_tokens = given.named_tokens
        self._adds_start = given.adds_start
        self._system = given.system
        source = given.text
        try:
            self._template = compile_template(source)
        except jinja2.TemplateError as error:
            raise DraftlightError(f"The chat template in {given.origin} is not valid: {error}") from error

        # The templates of some models that see read only lists of parts, and of others only texts.
        self._needs_parts = self._takes_images = False
        if QUESTION.content not in self._try_render([QUESTION]):
            self._needs_parts = True
            self._needs_parts = QUESTION.content in self._try_render([QUESTION])
        self.images = ImageSupport(vision, tokenizer) if vision else None
        self._takes_images = bool(self.images)
        if self.images:
            shown = self._try_render([Message("user", mark_of("0" * 64))])
            self._takes_images = shown.count(self.images.shown) == 1

        self._turn_support = find_turn_support(self._try_render)
        sample_chat = self._turn_support.arranged(SAMPLE_CHAT)
        sample = self._try_render(sample_chat)
        self._check_shows_user(sample, given.origin)
        self._tool_support = find_tool_support(source, self._try_render)
        self.knows_tools = self._tool_support.shows_tools
        self.call_format = self._tool_support.format

        exchange = [replace(m, reasoning=SAMPLE_REASONING * bool(m.tool_calls)) for m in SAMPLE_EXCHANGE]
        tools = [SAMPLE_TOOL] * self.knows_tools
        reasoned = self._try_render(self._tool_support.adapted(exchange, tools), tools, enable_thinking=True)
        self._reads_reasoning = SAMPLE_REASONING in reasoned
        samples = sample + reasoned + self._try_render(sample_chat, enable_thinking=True)
        used = pattern_for([*tokenizer.controls, *tokenizer.added]).findall(samples)
        self.reasoning_tags = _reasoning_tags(source, tokenizer)
        tokenizer.shown = tokenizer.shown.union(self.reasoning_tags.tokens if self.reasoning_tags else ())
        tokenizer.make_controls([*filter(MARKER.fullmatch, used), *tokenizer.shown])
        self._control = pattern_for(tokenizer.controls)
        self._markers = pattern_for(tokenizer.shown.union(tokenizer.controls))
        self.end_tokens, self.end_texts = self._turn_ends(sample, given.stops)

        self.can_switch_thinking = "enable_thinking" in source and self._switch_has_effect()
        self.efforts = self._find_efforts() if "reasoning_effort" in source else ()

    def prompt_ids(
        self,
        messages: Sequence[Message],
        thinking: bool | None = None,
        tools: Sequence[Tool] = (),
        effort: str | None = None,
        arguments: Mapping[str, Any] | None = None,
        images: Sequence[Image] = (),
    ) -> list[int]:
        """Gives the ids up to the start of the assistant's turn. Control tokens in the messages stay text.

        With `thinking` or `effort` left out, the template chooses. `arguments` are further variables for it.
        `images` has one for each mark in the messages, in their order. Without any, the marks are left out.
        """
        escaper = Escaper(self._markers)
        variables: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking}
        if effort and self.efforts:
            variables["reasoning_effort"] = nearest_effort(effort, self.efforts)
        variables |= escaper.hide(dict(arguments or {}))
        tools = escaper.hide(tools)
        if self._system and not (messages and messages[0].role == "system"):
            messages = [Message("system", self._system), *messages]
        if not images:
            messages = [replace(each, content=IMAGE_MARK.sub("", each.content)) for each in messages]
        chat = self._turn_support.with_names_told(self._escaped(message, escaper) for message in messages)
        chat = self._tool_support.adapted(chat, tools)
        prompt = self._render_accepted(chat, tools if self.knows_tools else (), variables)
        ids = self._encode(
            self.images.expanded(prompt, images) if self.images and images else prompt, escaper
        )
        return self._with_start(ids) if self._adds_start else ids

    def begun_ids(self, reply: Message, prompt_tail: str) -> list[int]:
        """Gives the ids of a reply that is to go on: within its reasoning, unless it has some content."""
        tags = self.reasoning_tags
        escaper = Escaper(self._markers)
        text = ""
        if tags and not tags.are_closed_after(prompt_tail):
            is_open = tags.are_open_after(prompt_tail)
            line_break = "" if tags.headers else "\n"
            if reply.reasoning and not is_open:
                text += tags.opening + line_break
            text += escaper.hide_in_reply(reply.reasoning)
            if reply.content and (reply.reasoning or is_open):
                text += line_break + tags.close + tags.gap
            if reply.content and tags.headers:
                text += tags.headers[0]
        return self._encode(text + escaper.hide_in_reply(reply.content), escaper)

    def raw_ids(self, text: str) -> list[int]:
        """Encodes a prompt that the caller has written whole, control tokens included."""
        return self._with_start(self._encode(text, Escaper(self._markers)))

    def _escaped(self, message: Message, escaper: Escaper) -> Message:
        """Only the tags of reasoning that starts a reply are left for the template to find."""
        hidden: Message = escaper.hide(message)
        if message.role != "assistant":
            return hidden
        tags = self.reasoning_tags
        reasoning, content = map(escaper.hide_in_reply, (message.reasoning, message.content))
        if tags and not reasoning and (parts := tags.split(message.content)):
            thought, answer = map(escaper.hide_in_reply, parts)
            if self._reads_reasoning:
                reasoning, content = thought.strip("\n"), answer.lstrip("\n")
            else:
                content = f"{tags.opening}{thought}{tags.close}{answer}"
        return replace(hidden, content=content, reasoning=reasoning)

    def _encode(self, prompt: str, escaper: Escaper) -> list[int]:
        controls = self._tokenizer.controls
        parts = self._control.split(escaper.restore_tokens(prompt))
        return self._tokenizer.encode(
            [controls[part] if place % 2 else escaper.restore_text(part) for place, part in enumerate(parts)]
        )

    def _with_start(self, ids: list[int]) -> list[int]:
        start = self._tokenizer.start_ids
        return ids if ids[: len(start)] == start else start + ids

    def _turn_ends(self, sample: str, stops: Sequence[str]) -> tuple[frozenset[int], tuple[str, ...]]:
        """A fine-tune's configs often name only its base model's end token, so the template has a say too.

        If the vocabulary has no token for the marker, the model spells it, and that text ends a turn.
        """
        controls = self._tokenizer.controls
        after_answer = found[1] if (found := AFTER_ANSWER.search(sample)) else ""
        shown = self._tokenizer.shown
        closing = [name for name in self._control.findall(after_answer) if name not in shown]
        names = [self._named_tokens.get("eos_token", ""), *closing[:1], self.call_format.end_token]
        spelt = SPELT_MARKER.match(self._control.split(after_answer)[0])
        texts = (spelt[1],) if spelt and spelt[1] not in shown else ()
        inner = self.reasoning_tags.tokens if self.reasoning_tags else ()
        ids = frozenset(controls[name] for name in (*names, *stops) if name in controls and name not in inner)
        return ids, tuple(dict.fromkeys([*texts, *(stop for stop in stops if stop not in controls)]))

    def _check_shows_user(self, sample: str, origin: str) -> None:
        """The model would answer a question that it never saw."""
        try:
            shows = FOLLOW_UP.content in sample if sample else QUESTION.content in self._render([QUESTION])
        except DraftlightError as error:
            cause = f"it fails on a plain message ({error.__cause__})"
            raise DraftlightError(f"The chat template in {origin} cannot be used: {cause}.") from error
        if not shows:
            raise DraftlightError(
                f"The chat template in {origin} cannot be used: it does not show the user's message."
            )

    def _switch_has_effect(self) -> bool:
        on, off = (self._try_render([QUESTION], enable_thinking=each) for each in (True, False))
        return bool(on and off) and on != off

    def _find_efforts(self) -> tuple[str, ...]:
        found = find_efforts(lambda e: self._try_render([QUESTION], enable_thinking=True, reasoning_effort=e))
        return tuple(level for level in found if level != NO_EFFORT or not self.can_switch_thinking)

    def _try_render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **variables: Any) -> str:
        try:
            return self._render(messages, tools, variables)
        except DraftlightError:
            return ""

    def _render_accepted(self, chat: list[Message], tools: Sequence[Tool], variables: dict[str, Any]) -> str:
        """Some templates want the user to speak first. If another does, the system prompt stands in."""
        support = self._turn_support
        opening = next((message.role for message in chat if message.role != "system"), None)
        try:
            return self._render(support.arranged(chat), tools, variables)
        except DraftlightError:
            if opening == "user":
                raise
        return self._render(replace(support, shows_system=False).arranged(chat), tools, variables)

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), variables: dict[str, Any] | None = None
    ) -> str:
        try:
            return self._template.render(
                {"documents": None, **self._named_tokens, **(variables or {})},
                messages=[_as_templates_read(each, self._content_of(each)) for each in messages],
                add_generation_prompt=True,
                tools=[tool.declaration() for tool in tools] or None,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise DraftlightError(f"The model's chat template refused this chat: {error}") from error

    def _content_of(self, message: Message) -> str | list[dict[str, str]]:
        """An image that is not handed to the template as a part stays a mark in the text."""
        as_parts = self._takes_images and message.role == "user"
        texts = IMAGE_MARK.split(message.content)[::2] if as_parts else [message.content]
        if len(texts) == 1:
            return [{"type": "text", "text": texts[0]}] if self._needs_parts else texts[0]
        parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})]
        return [part for part in parts[1:] if part.get("text") != ""]


def _as_templates_read(message: Message, content: object) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    more = {"tool_calls": calls, "tool_call_id": message.tool_call_id, "name": message.name}
    more |= dict.fromkeys(REASONING_KEYS, message.reasoning)
    return {"role": message.role, "content": content} | {k: v for k, v in more.items() if v}


def _reasoning_tags(source: str, tokenizer: Tokenizer) -> ReasoningTags | None:
    """The template's word counts for more than the vocabulary's."""
    if HARMONY.headers[0] in source:
        return HARMONY
    for known in (source, set(tokenizer.pieces.values())):
        for tags in REASONING_TAGS:
            if tags.open in known or tags.close in known:
                return tags
    return None


def _template_source(folder: Path, config: Config) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    holder = (
        config if config.get("chat_template") else read_json(folder / "chat_template.json", optional=True)
    )
    source = holder.get("chat_template")
    if isinstance(source, list):
        source = next(
            (e.get("template") for e in source if isinstance(e, dict) and e.get("name") == "default"), None
        )
    return source if isinstance(source, str) else None
