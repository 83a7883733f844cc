"""This finds what a chat template knows of tools, and writes whatever it lacks into the messages' text."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from .calls.gemma_calls import GemmaCalls
from .calls.interface import CallFormat
from .calls.json_calls import JsonCalls, ListedCalls
from .calls.named_calls import HARMONY_CALLS, ID_PATTERN, LLAMA_CALLS, MISTRAL_NAMED_CALLS
from .calls.xml_calls import XmlCalls
from .markers import CALL_TAGS, GRANITE_CALLS, MISTRAL_CALLS
from .message import Message, Tool, ToolCall

JSON_CALLS = JsonCalls()
TAGGED_FORMATS = (GemmaCalls(), XmlCalls(), JSON_CALLS)
LISTED_FORMATS = (
    ListedCalls(MISTRAL_CALLS, has_short_ids=True),
    ListedCalls(GRANITE_CALLS, other_opener=CALL_TAGS[0]),
)
# A template may hold the signs of several, and the first counts.
FORMATS = (*TAGGED_FORMATS, HARMONY_CALLS, LLAMA_CALLS, *MISTRAL_NAMED_CALLS, *LISTED_FORMATS)

SAMPLE_TOOL = Tool("SampleTool", "Looks.", {"type": "object", "properties": {"at": {"type": "string"}}})
SAMPLE_EXCHANGE = [
    Message("user", "Hello"),
    Message("assistant", "", (ToolCall("SampleCall", {"at": "it"}, "sample123"),)),
    Message("tool", "SampleResult", tool_call_id="sample123"),
]
INSTRUCTIONS = """\
You can call these tools:
{tools}

To call one, write its name and its arguments as JSON between tags, like this:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
You will then be given its result. If you need no tool, answer as usual."""
# A model that was not trained on the tags repeats them, or its call, unless it is told what to do next.
TAGGED_RESULT = "<tool_response>\n{}\n</tool_response>"
WORDED_RESULT = (
    "The tool gave this result:\n{}\nNow answer in plain words, unless you need a different tool first."
)

# It gives a chat's prompt, or an empty text if the template refuses the chat.
TryRender = Callable[[Sequence[Message], Sequence[Tool]], str]


@dataclass(frozen=True)
class ToolSupport:
    format: CallFormat = JSON_CALLS
    shows_tools: bool = False
    shows_calls: bool = False
    shows_results: bool = False

    def adapted(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
        """Gives messages from which the template drops nothing."""
        if self.format.starts_reply:
            messages = _one_call_a_turn(messages)
        chat = [self._adapted(message) for message in messages]
        if not tools or self.shows_tools:
            return chat
        listed = "\n".join(json.dumps(tool.declaration()["function"], ensure_ascii=False) for tool in tools)
        system = [chat.pop(0).content] if chat and chat[0].role == "system" else []
        return [Message("system", "\n\n".join([*system, INSTRUCTIONS.format(tools=listed)])), *chat]

    def _adapted(self, message: Message) -> Message:
        own = self.format if isinstance(self.format, ListedCalls) else None
        if self.format.has_short_ids:
            calls = tuple(replace(call, id=_short_id(call.id)) for call in message.tool_calls)
            result_of = _short_id(message.tool_call_id) if message.role == "tool" else ""
            message = replace(message, tool_calls=calls, tool_call_id=result_of)
        if message.tool_calls and not self.shows_calls:
            parts = filter(None, [message.content, (own or JSON_CALLS).write(message.tool_calls)])
            return replace(message, content="\n".join(parts), tool_calls=())
        if message.role == "tool" and not ((self.shows_calls or own) and self.shows_results):
            return Message(
                "user", (TAGGED_RESULT if self.shows_tools else WORDED_RESULT).format(message.content)
            )
        return message


def _short_id(given: str) -> str:
    return given if re.fullmatch(ID_PATTERN, given) else hashlib.sha256(given.encode()).hexdigest()[:9]


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Such a template refuses or drops a turn's text and further calls. So each call gets a turn."""
    chat: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message.role == "tool" and waiting:
            ids = [each.tool_calls[0].id for each in waiting]
            chat += [
                waiting.pop(ids.index(message.tool_call_id) if message.tool_call_id in ids else 0),
                message,
            ]
            continue
        chat += waiting
        waiting = [Message("assistant", "", (call,)) for call in message.tool_calls]
        if message.content or not waiting:
            chat.append(replace(message, tool_calls=()))
        else:
            waiting[0] = replace(waiting[0], reasoning=message.reasoning)
    return chat + waiting


def find_tool_support(source: str, render: TryRender) -> ToolSupport:
    """A template that teaches a format which is not known here counts as one without tools."""
    known = next((each for each in FORMATS if each.sign in source), None)
    if not known or SAMPLE_TOOL.name not in render(SAMPLE_EXCHANGE[:1], [SAMPLE_TOOL]):
        return ToolSupport()
    prompt = render(SAMPLE_EXCHANGE, [SAMPLE_TOOL])
    if known is JSON_CALLS and "SampleCall" in prompt and '"name": "SampleCall"' not in prompt:
        return ToolSupport()  # the same tags, with something else between them
    return ToolSupport(known, True, "SampleCall" in prompt, "SampleResult" in prompt)
