"""This finds which turns a chat template takes, and fits a chat to it without dropping any text.

What is done to a message depends only on the template and on earlier messages. So a later message never
changes the start of a prompt, which stays cached.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from .message import Message

SYSTEM = Message("system", "SampleSystem")
QUESTION = Message("user", "SampleQuestion")
ANSWER = Message("assistant", "SampleAnswer")
FOLLOW_UP = Message("user", "SampleFollowUp")
SAMPLE_CHAT = [SYSTEM, QUESTION, ANSWER, FOLLOW_UP]
FROM_SPEAKER = "This message is from {}.\n\n"
FROM_REPLIER = "The next reply is from {}."


@dataclass(frozen=True)
class TurnSupport:
    shows_system: bool  # at the start
    free_roles: frozenset[str]  # those that may stand anywhere, even twice in a row
    named_roles: frozenset[str]  # those whose `name` it shows

    def with_names_told(self, messages: Iterable[Message]) -> list[Message]:
        """Tells in words the names that the template would drop. A tool is named by its call."""
        chat = []
        last_replier = ""
        for message in messages:
            if not message.name or message.role in ("tool", *self.named_roles):
                chat.append(message)
            elif message.role != "assistant":
                chat.append(Message(message.role, FROM_SPEAKER.format(message.name) + message.content))
            else:
                # A model copies any label within an earlier reply, so the name stands outside it.
                if message.name != last_replier:
                    chat.append(Message("system", FROM_REPLIER.format(message.name)))
                chat.append(replace(message, name=""))
            if message.role == "assistant":
                last_replier = message.name
        return chat

    def arranged(self, messages: Sequence[Message]) -> list[Message]:
        """A system message that the template would refuse, drop or move becomes user text in its place."""
        turns: list[list[Message]] = []
        takes_system = self.shows_system
        was_misplaced = False
        for message in messages:
            takes_system &= message.role == "system" or "system" in self.free_roles
            is_misplaced = message.role == "system" and not takes_system
            role = "user" if is_misplaced else message.role
            stands_alone = role in ("tool", *self.free_roles) and not (is_misplaced or was_misplaced)
            if stands_alone or message.name or not turns or turns[-1][0].role != role:
                turns.append([])
            turns[-1].append(replace(message, role=role))
            was_misplaced = is_misplaced
        return list(map(_joined, turns))


def find_turn_support(render: Callable[[Sequence[Message]], str]) -> TurnSupport:
    """`render` gives a chat's prompt, or an empty text if the template refuses the chat."""
    shows_system = SYSTEM.content in render([SYSTEM, QUESTION])
    chat = SAMPLE_CHAT[0 if shows_system else 1 :]
    start = render([QUESTION, ANSWER, FOLLOW_UP]).partition(QUESTION.content)[0]

    def keeps_in_place(*later: Message) -> bool:
        prompt = render([QUESTION, ANSWER, *later])
        places = [prompt.find(message.content) for message in (ANSWER, *later)]
        return prompt.startswith(start) and places[0] >= 0 and places == sorted(places)

    def is_free(role: str) -> bool:
        first, second = Message(role, "SampleFirst"), Message(role, "SampleSecond")
        orders = [(first, FOLLOW_UP), (FOLLOW_UP, first), (first, second, FOLLOW_UP)]
        return all(keeps_in_place(*order) for order in orders)

    free = frozenset(filter(is_free, ["user", "assistant", *["system"] * shows_system]))
    named = render([replace(message, name=f"Named{message.role}") for message in chat])
    # Turns that get joined could keep only one name.
    return TurnSupport(shows_system, free, frozenset(role for role in free if f"Named{role}" in named))


def _joined(turn: list[Message]) -> Message:
    return replace(
        turn[0],
        content="\n\n".join(message.content for message in turn if message.content),
        reasoning="\n\n".join(message.reasoning for message in turn if message.reasoning),
        tool_calls=tuple(call for message in turn for call in message.tool_calls),
    )
