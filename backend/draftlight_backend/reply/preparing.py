"""This turns a request into what the decode loop needs: prompt ids, a view of the chat, and any grammar."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from draftlight_backend.requests import Request
from draftlight_backend.sampling.constraint import Guidance
from draftlight_backend.speculation.drafters.interface import ChatView
from draftlight_models.errors import DraftlightError
from draftlight_models.images import IMAGE_MARK, Image
from draftlight_models.text.efforts import NO_EFFORT
from draftlight_models.text.message import Message
from draftlight_models.text.template import ChatTemplate
from draftlight_models.text.tokenizer import Tokenizer

from .infill import infill_endings, infill_ids
from .prompt import Prompt, check_characters, fit_prompt, with_room_to_reply
from .structuring import Structurer, with_schema_shown

UNSEEN = "[An image stood here, which you cannot see.]\n"
BLIND_NOTICE = "This model cannot see, so the chat's images were left out."
TAIL_TOKENS = 24  # enough to hold a tag that ends the prompt
PREDICTED_CHARACTERS = 8  # for each token of the context; no reply could get further into a prediction


class Prepared(NamedTuple):
    request: Request  # with the ids of whatever it continues
    prompt: list[int]  # with those ids at its end
    left_out: int
    tail: str  # the text just before the reply
    chat: ChatView
    guidance: Guidance
    notices: tuple[str, ...]


def tail_of(tokenizer: Tokenizer, prompt: Sequence[int]) -> str:
    return b"".join(map(tokenizer.token_bytes, prompt[-TAIL_TOKENS:])).decode(errors="replace")


def _images_in(messages: Sequence[Message], request: Request) -> list[Image]:
    by_digest = {image.digest: image for image in request.images}
    return [
        by_digest[digest] for each in messages if by_digest for digest in IMAGE_MARK.findall(each.content)
    ]


class Preparer:
    """It touches no model, so any thread may use it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        vocabulary: int,
        end_tokens: frozenset[int],
        can_see: bool = False,
    ) -> None:
        self._can_see = can_see
        self._tokenizer = tokenizer
        self._template = template
        self._vocabulary = vocabulary
        self._structurer = Structurer(tokenizer, template, vocabulary, end_tokens)

    def prepare(self, request: Request, context: int, may_leave_out: bool) -> Prepared:
        request = replace(request, messages=with_schema_shown(request))
        is_blind = bool(request.images) and not self._can_see
        if is_blind:
            texts = (replace(each, content=IMAGE_MARK.sub(UNSEEN, each.content)) for each in request.messages)
            request = replace(request, messages=tuple(texts), images=())
        if request.suffix:
            request = replace(request, stop=request.stop + infill_endings(self._tokenizer))
        is_whole = request.raw_prompt is not None or not may_leave_out
        if is_whole and not isinstance(request.raw_prompt, tuple):
            check_characters(request.texts(), context)
        if request.begun:
            tail = tail_of(self._tokenizer, self._chat_ids(request, request.messages))
            request = replace(request, continues=tuple(self._template.begun_ids(request.begun, tail)))
        if is_whole:
            prompt, left_out = Prompt(with_room_to_reply(self._whole_ids(request), context), 0)
        else:
            encode = partial(self._chat_ids, request)
            prompt, left_out = fit_prompt(request.messages, encode, context, request.max_tokens)

        reply_start = len(prompt) - len(request.continues)
        tail = tail_of(self._tokenizer, prompt[:reply_start])
        num_system = sum(message.role == "system" for message in request.messages[:1])
        kept = request.messages[:num_system] + request.messages[num_system + left_out :]
        suggested = tuple(self._in_vocabulary(request.suggested))
        if request.prediction:
            predicted = self._tokenizer.encode([request.prediction[: PREDICTED_CHARACTERS * context]])
            suggested += tuple(token for token in predicted[:context] if token < self._vocabulary)
        images = _images_in(kept, request)
        placed = self._template.images.placed(prompt, images) if images and self._template.images else ()
        chat = ChatView(
            kept, self._thinking(request), reply_start, suggested, request.structure.tools, placed
        )
        self._in_vocabulary([token for token, _ in request.logit_bias], "The token ids of logit_bias")
        constraint, notices = self._structurer.constraint(request, tail, self._thinking(request))
        guidance = Guidance(request.logit_bias, constraint)
        return Prepared(request, prompt, left_out, tail, chat, guidance, notices + (BLIND_NOTICE,) * is_blind)

    def _whole_ids(self, request: Request) -> list[int]:
        if isinstance(request.raw_prompt, tuple):
            return self._in_vocabulary(request.raw_prompt)
        if request.raw_prompt is None:
            return self._chat_ids(request, request.messages)
        if request.suffix:
            return infill_ids(self._tokenizer, request.raw_prompt, request.suffix)
        return self._template.raw_ids(request.raw_prompt)

    def _chat_ids(self, request: Request, messages: Sequence[Message]) -> list[int]:
        effort = request.effort
        if effort is None and request.thinking is False and not self._template.can_switch_thinking:
            effort = NO_EFFORT  # the lowest level is then the nearest to not thinking
        ids = self._template.prompt_ids(
            messages,
            self._thinking(request),
            request.structure.tools,
            effort,
            request.template_arguments,
            _images_in(messages, request),
        )
        return ids + self._in_vocabulary(request.continues)

    def _thinking(self, request: Request) -> bool | None:
        if not self._template.can_switch_thinking:
            return None
        return False if request.thinking is None and request.effort == NO_EFFORT else request.thinking

    def _in_vocabulary(self, ids: Sequence[int], name: str = "Token ids") -> list[int]:
        if not all(0 <= token < self._vocabulary for token in ids):
            raise DraftlightError(f"{name} must be from 0 to {self._vocabulary - 1}.")
        return list(ids)
