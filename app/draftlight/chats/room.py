"""This measures a message and its files against a model's context, and picks what it is given of them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from draftlight_backend.reply.prompt import REPLY_ROOM, PromptTooLong, fit_prompt, prompt_room
from draftlight_backend.requests import Request
from draftlight_models.errors import DraftlightError
from draftlight_models.text.message import Message

from .documents.fitting import SHARE_BESIDE_PASSAGES, as_asked, fitted, most_that_fits, too_long, unrepeated
from .kept_files import held_by
from .prompting import messages_for, messages_of, turns_holding, with_attachments
from .records import Attachment, Turn, UnsentFile

if TYPE_CHECKING:
    from draftlight_backend.reply.engine import ReplyEngine

QUESTION_ROOM = 64  # tokens; this stands for a message that is still being written
SHORT_TOKENS = 6000  # a CPU reads these in a minute, so longer files are searched even where they would fit


class Room:
    def __init__(self, engine: "ReplyEngine", request: Request) -> None:
        """`request` has the reply's settings, and no message but the system prompt."""
        self._engine = engine
        self._request = request
        self._context = engine.info.context

    def attachments(
        self,
        message: str,
        files: Sequence[UnsentFile],
        kept: Sequence[UnsentFile] = (),
        history: Sequence[Turn] = (),
    ) -> tuple[Attachment, ...]:
        """Gives what goes with a message, of its own files and of those that its chat has kept."""
        files = list({file.digest: file for file in files}.values())  # the same file twice goes once
        long_ids = self.long(files)
        whole = [as_asked(file) for file in files if file.id not in long_ids]

        def beside_the_new(attachments: Sequence[Attachment]) -> float:
            """A kept file that filled the context would push the chat out with every message."""
            share = self._share(message, 0, [*whole, *attachments]) / SHARE_BESIDE_PASSAGES
            return max(share, self._share_of_short(attachments))

        long_ids |= too_long(kept, beside_the_new, may_leave_out=True)
        every = [*files, *kept]
        picked = fitted(
            every, long_ids, message, partial(self._share, message, 0), {file.id for file in kept}
        )

        def after(left_out: int) -> tuple[Attachment, ...]:
            turns = [turn for turn in history[left_out:] if messages_of(turn)] if message.strip() else []
            given = [
                unrepeated(file, each, list(held_by(turns, file)))
                for file, each in zip(every, picked, strict=False)
            ]
            later = [
                Attachment(each.name, each.text, parts=each.parts, stretches=each.stretches, file=file.digest)
                for file, each in zip(kept, given[len(files) :], strict=False)
                if each.text or each.parts
            ]
            return (*given[: len(files)], *later)

        # What is given may push out the very turn that held the rest, which must then be given too.
        left_out = 0
        while True:
            attachments = after(left_out)
            cut = self._left_out(history, Turn(message, attachments=attachments))
            if cut <= left_out:
                return attachments
            left_out = cut

    def too_long(self, files: Sequence[UnsentFile]) -> set[str]:
        """Gives the ids of a message's files that do not fit the context."""
        return too_long(files, partial(self._share, "", QUESTION_ROOM))

    def long(self, files: Sequence[UnsentFile]) -> set[str]:
        """Gives the ids of those that are searched: the ones that do not fit, or that are slow to read."""
        ids = self.too_long(files)
        return ids | too_long([f for f in files if f.id not in ids and not f.span], self._share_of_short)

    def most_that_fits(self, file: UnsentFile) -> int:
        return most_that_fits(file, partial(self._share, "", QUESTION_ROOM))

    def context_needed(self, files: Sequence[UnsentFile]) -> int:
        """Counts the tokens of the files as asked for, with room for a question and its reply."""
        text = with_attachments("".join(self._request.texts()), list(map(as_asked, files)))
        return len(self._engine.template.raw_ids(text)) + 2 * QUESTION_ROOM + REPLY_ROOM

    def _share(self, message: str, reserved: int, attachments: Sequence[Attachment]) -> float:
        tokens = self._tokens(message, attachments) + min(reserved, self._context // 16)
        return tokens / prompt_room(self._context)

    def _share_of_short(self, attachments: Sequence[Attachment]) -> float:
        """The pages that the user chose count for nothing here, since they are wanted however long."""
        unchosen = [each for each in attachments if not each.span]
        return (self._tokens("?", unchosen) - self._tokens("?", [])) / SHORT_TOKENS

    def _tokens(self, message: str, attachments: Sequence[Attachment]) -> float:
        messages = self._messages([], Turn(message, attachments=tuple(attachments)))
        try:
            return len(self._engine.whole_prompt(replace(self._request, messages=messages)))
        except PromptTooLong:
            return math.inf
        except DraftlightError:  # the template has an objection, which sending will show
            return 0

    def _messages(self, history: Sequence[Turn], turn: Turn) -> tuple[Message, ...]:
        return (*self._request.messages, *messages_for(history, turn))

    def _left_out(self, history: Sequence[Turn], turn: Turn) -> int:
        """Counts the oldest turns that the engine will leave out."""

        def encode(messages: Sequence[Message]) -> list[int]:
            try:
                return list(self._engine.whole_prompt(replace(self._request, messages=tuple(messages))))
            except PromptTooLong:
                return [0] * self._context  # only its length counts

        if not history:
            return 0
        try:
            prompt = fit_prompt(
                self._messages(history, turn), encode, self._context, self._request.max_tokens
            )
        except DraftlightError:  # the message is about to be refused
            return 0
        return turns_holding(history, prompt.left_out)
