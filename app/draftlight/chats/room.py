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
from .documents.images import cannot_see
from .documents.scans import ONLY_SCANS, has_only_scans, with_scans
from .kept_files import held_by, pages_held_by
from .prompting import messages_of, turns_holding, with_attachments, with_turns
from .records import Attachment, Turn, UnsentFile

if TYPE_CHECKING:
    from draftlight_backend.reply.engine import ReplyEngine

QUESTION_ROOM = 64  # tokens; this stands for a message that is still being written
SHORT_TOKENS = 6000  # a CPU reads these in a minute, so longer files are searched even where they would fit


class Room:
    def __init__(self, engine: "ReplyEngine", request: Request, images: Sequence[Attachment] = ()) -> None:
        """`request` has the reply's settings, and no message but the system prompt.

        Whatever is measured stands beside the `images`.
        """
        self._images = images
        self._engine = engine
        self._request = request
        self._context = engine.info.context
        self.can_see = engine.info.can_see

    def attachments(
        self,
        message: str,
        files: Sequence[UnsentFile],
        kept: Sequence[UnsentFile] = (),
        history: Sequence[Turn] = (),
    ) -> tuple[Attachment, ...]:
        """Gives what goes with a message, of its own files and of those that its chat has kept."""
        files = list({file.digest: file for file in files}.values())  # the same file twice goes once
        if refusal := next(filter(None, map(self.refusal, files)), None):
            raise DraftlightError(refusal)
        images = [_as_image(file) for file in files if file.image]
        documents = [file for file in files if not file.image]
        room = Room(self._engine, self._request, images)
        return (*room._documents(message, documents, kept, history), *images)

    def refusal(self, file: UnsentFile) -> str:
        """Says why this model cannot be given the file at all, if it cannot."""
        if self.can_see or not (file.image or has_only_scans(file)):
            return ""
        blindness = cannot_see(self._engine.info.model)
        return blindness if file.image else ONLY_SCANS.format(file.name, blindness)

    def image_tokens(self, file: UnsentFile) -> float:
        """Gives infinity for an image that does not fit the context."""
        return self._tokens("?", [_as_image(file)]) - self._tokens("?", [])

    def _documents(
        self, message: str, files: Sequence[UnsentFile], kept: Sequence[UnsentFile], history: Sequence[Turn]
    ) -> tuple[Attachment, ...]:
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
            given[len(files) :] = [
                Attachment(each.name, each.text, parts=each.parts, stretches=each.stretches, file=file.digest)
                for file, each in zip(kept, given[len(files) :], strict=False)
            ]
            for place, file in enumerate(every[: len(given)]):
                if file.pdf:
                    given[place] = self._with_scans(message, given, place, file, turns)
            return tuple(each for each in given if not each.file or each.text or each.parts)

        # What is given may push out the very turn that held the rest, which must then be given too.
        left_out = 0
        while True:
            attachments = after(left_out)
            cut = self._left_out(history, Turn(message, attachments=attachments))
            if cut <= left_out:
                return attachments
            left_out = cut

    def _with_scans(
        self, message: str, given: list[Attachment], place: int, file: UnsentFile, turns: Sequence[Turn]
    ) -> Attachment:
        own = given[place] if given[place].file else given[place]._replace(pdf=file.pdf)
        if not self.can_see:
            return own

        def fits(attachment: Attachment) -> bool:
            return self._share(message, 0, [*given[:place], attachment, *given[place + 1 :]]) <= 1

        return with_scans(own, file, message, set(pages_held_by(turns, file)), fits)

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
        try:
            return len(
                self._engine.whole_prompt(self._asking([], Turn(message, attachments=tuple(attachments))))
            )
        except PromptTooLong:
            return math.inf
        except DraftlightError:  # the template has an objection, which sending will show
            return 0

    def _asking(self, history: Sequence[Turn], turn: Turn) -> Request:
        return with_turns(
            self._request, history, replace(turn, attachments=(*turn.attachments, *self._images))
        )

    def _left_out(self, history: Sequence[Turn], turn: Turn) -> int:
        """Counts the oldest turns that the engine will leave out."""
        request = self._asking(history, turn)

        def encode(messages: Sequence[Message]) -> list[int]:
            try:
                return list(self._engine.whole_prompt(replace(request, messages=tuple(messages))))
            except PromptTooLong:
                return [0] * self._context  # only its length counts

        if not history:
            return 0
        try:
            prompt = fit_prompt(request.messages, encode, self._context, self._request.max_tokens)
        except DraftlightError:  # the message is about to be refused
            return 0
        return turns_holding(history, prompt.left_out)


def _as_image(file: UnsentFile) -> Attachment:
    assert file.image
    return Attachment(file.name, "", notes=file.notes, images=(file.image,))
