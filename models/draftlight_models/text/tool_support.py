"""This finds what a chat template knows of tools, and writes whatever it lacks into the messages' text."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from .calls.gemma_calls import GemmaCalls
from .calls.interface import CallFormat
from .calls.json_calls import JsonCalls
from .calls.xml_calls import XmlCalls
from .message import Message, Tool, ToolCall

JSON_CALLS = JsonCalls()
FORMATS = (GemmaCalls(), XmlCalls(), JSON_CALLS)  # the last one's sign is also in the one before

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
        chat = [self._adapted(message) for message in messages]
        if not tools or self.shows_tools:
            return chat
        listed = "\n".join(json.dumps(tool.declaration()["function"], ensure_ascii=False) for tool in tools)
        system = [chat.pop(0).content] if chat and chat[0].role == "system" else []
        return [Message("system", "\n\n".join([*system, INSTRUCTIONS.format(tools=listed)])), *chat]

    def _adapted(self, message: Message) -> Message:
        if message.tool_calls and not self.shows_calls:
            parts = filter(None, [message.content, *map(JSON_CALLS.write, message.tool_calls)])
            return replace(message, content="\n".join(parts), tool_calls=())
        if message.role == "tool" and not (self.shows_calls and self.shows_results):
            return Message(
                "user", (TAGGED_RESULT if self.shows_tools else WORDED_RESULT).format(message.content)
            )
        return message


def find_tool_support(source: str, render: TryRender) -> ToolSupport:
    """A template that teaches a format which is not known here counts as one without tools."""
    known = next((each for each in FORMATS if each.sign in source), None)
    if not known or SAMPLE_TOOL.name not in render(SAMPLE_EXCHANGE[:1], [SAMPLE_TOOL]):
        return ToolSupport()
    prompt = render(SAMPLE_EXCHANGE, [SAMPLE_TOOL])
    if known is JSON_CALLS and "SampleCall" in prompt and '"name": "SampleCall"' not in prompt:
        return ToolSupport()  # the same tags, with something else between them
    return ToolSupport(known, True, "SampleCall" in prompt, "SampleResult" in prompt)
