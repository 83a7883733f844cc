"""This follows the text of a turn's reply, and says how its reasoning and its answer have changed."""

import re
from collections.abc import Sequence
from html import escape
from itertools import takewhile

from draftlight.chats.records import Mark, Turn
from draftlight_backend.events import Token

from ..markup.render import Change, ReplyRenderer
from .explanation import SHOWN_CHARACTERS

TOKEN_SPAN = re.compile(r'<span data-origin="\w+" data-token="(\d+)">')
LEAST_DOUBT = 5  # percent; a surer token would not be visibly shaded


class MarkedText:
    """This renders Markdown, with each rejected draft before the first token shown after it.

    A resampled line break gets a sign there too, so that it can be opened.
    """

    def __init__(self, reply: Sequence[Token], first_index: int) -> None:
        self._reply = reply
        self._renderer = ReplyRenderer(first_index)
        self._following = [first_index]  # before each piece, the first token that has not been passed

    def extend(self, tokens: Sequence[Token], marks: Sequence[Mark]) -> Change:
        kept, pieces = self._renderer.extend(tokens)
        del self._following[kept + 1 :]
        following = self._following[-1]

        def with_rejected(span: re.Match[str]) -> str:
            nonlocal following
            index = int(span[1])
            rejected = ""
            # The texts are attributes that CSS draws, so no selection can copy them.
            for at in range(following, index + 1):
                if text := marks[at].rejected:
                    rejected += f'<del data-rejected="{escape(text.translate(SHOWN_CHARACTERS))}"></del>'
                if at < index and self._reply[at].origin == "resampled" and "\n" in self._reply[at].text:
                    rejected += f'<span data-origin="resampled" data-token="{at}" data-break></span>'
            following = max(following, index + 1)
            doubt = marks[index].doubt
            if doubt < LEAST_DOUBT or '"chosen"' in span[0]:
                return rejected + span[0]
            return f'{rejected}{span[0][:-1]} style="--doubt:{doubt}">'

        marked = []
        for piece in pieces:
            marked.append(TOKEN_SPAN.sub(with_rejected, piece))
            self._following.append(following)
        return Change(kept, marked)


class ReplyText:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._drawn = 0
        self._thought = MarkedText(turn.tokens, 0)
        self._answer: MarkedText | None = None

    def changes(self, marks: Sequence[Mark]) -> dict[str, Change]:
        """Draws the tokens that have gained a mark since the last call."""
        tokens = self._turn.tokens[self._drawn : len(marks)]
        thought = [] if self._answer else list(takewhile(lambda token: token.reasoning, tokens))
        changes = {}
        if thought:
            changes["thought"] = self._thought.extend(thought, marks)
        if answer := tokens[len(thought) :]:
            self._answer = self._answer or MarkedText(self._turn.tokens, self._drawn + len(thought))
            changes["reply"] = self._answer.extend(answer, marks)
        self._drawn += len(tokens)
        return changes
