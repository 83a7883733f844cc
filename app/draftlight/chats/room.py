"""This measures a message and its files against the context of the model that is loaded."""

import math
from collections.abc import Sequence
from functools import partial

from draftlight.settings import ReplySettings
from draftlight_backend.events import EngineInfo
from draftlight_backend.reply.prompt import REPLY_ROOM, PromptTooLong
from draftlight_backend.serving.worker import Worker
from draftlight_models.errors import DraftlightError

from .attachments import with_attachments
from .documents.fitting import as_asked, fitted, most_that_fits, too_long
from .prompting import request_for
from .records import Attachment, ChatRecord, Turn, UnsentFile

QUESTION_ROOM = 64  # tokens; this stands for a message that is still being written


class Room:
    """While no model is loaded nothing can be measured, and everything counts as fitting."""

    def __init__(self, worker: Worker, record: ChatRecord) -> None:
        self._worker = worker
        self._record = record
        self._verdicts: dict[object, set[str]] = {}

    def fitted(self, files: Sequence[UnsentFile], message: str) -> list[Attachment]:
        """Passages are picked only for the files that the page has shown as too long."""
        return fitted(files, self.too_long(files), message, partial(self._share, message, 0))

    def too_long(self, files: Sequence[UnsentFile]) -> set[str]:
        """The page asks at every frame, so the answers are remembered."""
        status = self._worker.status
        if not files or not isinstance(status, EngineInfo):
            return set()
        reads = tuple((file.id, file.encoding, file.span) for file in files)
        key = (status.model, status.context, self._record.system, reads)
        if (found := self._verdicts.get(key)) is None:
            found = too_long(files, partial(self._share, "", QUESTION_ROOM))
            self._verdicts = dict([*self._verdicts.items()][-8:]) | {key: found}
        return found

    def most_that_fits(self, file: UnsentFile) -> int:
        return most_that_fits(file, partial(self._share, "", QUESTION_ROOM))

    def context_needed(self, files: Sequence[UnsentFile]) -> int:
        """Counts the tokens of the files as asked for, with room for a question and its reply."""
        text = with_attachments(self._record.system or "", list(map(as_asked, files)))
        return self._worker.count_tokens(text) + 2 * QUESTION_ROOM + REPLY_ROOM

    def _share(self, message: str, reserved: int, attachments: Sequence[Attachment]) -> float:
        status = self._worker.status
        if not isinstance(status, EngineInfo):
            return 0
        turn = Turn(message, attachments=tuple(attachments))
        try:
            prompt = self._worker.whole_prompt(
                request_for([], turn, ReplySettings(system=self._record.system))
            )
        except PromptTooLong:
            return math.inf
        except DraftlightError:  # the model has just gone, or has an objection that sending will show
            return 0
        context = status.context
        return (len(prompt) + min(reserved, context // 16)) / (context - min(REPLY_ROOM, context // 4))
