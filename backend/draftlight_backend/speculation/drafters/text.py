"""This drafter runs a model with another vocabulary, and spells what that writes in the target's tokens.

The model always takes its top token, so the draft follows from the chat alone and each token is a point mass.
"""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftlight_backend.events import Notice
from draftlight_backend.machine.graphs import upload
from draftlight_backend.running.prompt_cache import shared_prefix
from draftlight_backend.running.runner import Runner
from draftlight_backend.sampling.judgement import Judgement
from draftlight_backend.sampling.probabilities import point_masses
from draftlight_backend.sampling.readout import TOP_TOKENS, TopTokens, likeliest, read_pairs
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.sampling.verify import Draft
from draftlight_backend.steps.interface import Scores

from .interface import Branch, ChatView, Offer, ShouldContinue
from .model import CONTEXT_IS_FULL, ModelDrafter
from .retelling import Language, RetokenizedChat
from .shortlist import Shortlist
from .spelling import LOOK_BACK, whole_characters

TEXT_ACCEPTANCE = 0.58
MOST_STEPS_PER_TOKEN = 4  # a character may take a step for each of its bytes
TAIL = 9.0  # a token this far below the top logit adds nothing to the sum
LEAST_SHARE = 0.04  # of the remaining probability, for a runner-up to be worth spelling


class Written(NamedTuple):
    """This is what one step of the model gave."""

    data: bytes  # none if it ended its turn
    top: TopTokens  # its own token first, and then the runners-up


class TextDrafter(ModelDrafter):
    def __init__(
        self,
        runner: Runner,
        target: Language,
        draft: Language,
        shortlist: Shortlist | None = None,
        is_recurrent: bool = False,
    ) -> None:
        super().__init__(runner, shortlist)
        self._target = target
        self._draft = draft
        self._is_recurrent = is_recurrent
        self._end_token = max(target.template.end_tokens, default=0)
        self._white_space = {
            token: data for token, data in enumerate(draft.speller.bytes_of) if data.isspace()
        }
        self._completions = cache(self._find_completions)
        self._chat = ChatView((), None, 0)
        self._retokenized: RetokenizedChat | None = None
        # `propose` sets the rest for each round.
        self._tokens: list[int] = []
        self._num_read = 0  # of the draft's own tokens
        self._before = b""
        self._written: list[Written] = []
        self._chain: list[int] = []

    def begin_reply(self, prompt: list[int], chat: ChatView) -> None:
        self._chat = chat
        self._retokenized = None  # a reply that never drafts need not pay for one
        super().begin_reply(prompt, replace(chat, images=()))  # its own template has left them out

    @contextmanager
    def paused(self) -> Iterator[None]:
        own = self._chat, self._retokenized
        with super().paused():
            yield
        self._chat, self._retokenized = own

    def offer(self, tokens: list[int]) -> Offer | Notice:
        ids = self._excerpt.of(self._own_chat(tokens).follow(tokens))
        if len(ids) >= self._runner.context:
            return CONTEXT_IS_FULL
        return Offer(self, TEXT_ACCEPTANCE, num_uncached=self._runner.num_uncached(ids))

    def skip_ahead(self, tokens: list[int], most_unread: int) -> None:
        super().skip_ahead(self._own_chat(tokens).follow(tokens), most_unread)

    def prefill(self, tokens: list[int]) -> Iterator[int]:
        return super().prefill(self._to_read(tokens)[0])

    def propose(
        self, tokens: list[int], k: int, sampler: Sampler, should_continue: ShouldContinue | None
    ) -> Draft:
        self._tokens = tokens
        self._before = self._target.speller.text(tokens[-LOOK_BACK:])
        self._written = []
        ids, owed = self._to_read(tokens)
        self._num_read = len(ids)
        if self._is_recurrent:  # to take back one token, it would have to read the whole reply again
            self._own_chat(tokens).settle(len(ids))
        if self._shortlist:
            self._shortlist.update(ids)
        ids = self._excerpt.to_read(ids)
        room = self._runner.context - len(ids) + 1
        logits = self._runner.score(ids).logits
        if owed:
            logits = self._only(self._completions(owed), logits)
        if sampler.host_reads_are_free:
            k = self._write_and_watch(logits, owed, k, room, should_continue)
        else:
            self._write_blindly(logits, owed, min(k + bool(owed), room))
        self._chain = self._spelt(self._text())[:k] or [self._end_token]
        chain = upload(self._chain, sampler.device)
        return Draft(chain, point_masses(chain, sampler.vocabulary))

    def branches(self, tokens: list[int], chain: Draft, is_own: bool, can_read: bool) -> Iterator[Branch]:
        """Spells the text with each runner-up in place of a step's token, and suggests where that differs."""
        if not is_own:
            return
        confidences = self._confidences(self._chain)
        chances: dict[tuple[int, int], float] = {}
        text = b""
        for data, ((own, own_probability), *others) in self._written:
            owed = len(self._draft.speller.bytes_of[own]) - len(data)
            for token, probability in others:
                if probability > LEAST_SHARE * (1 - own_probability):
                    spelt = self._spelt(text + self._draft.speller.bytes_of[token][owed:])
                    depth = shared_prefix(spelt, self._chain)
                    if depth < min(len(spelt), len(self._chain)):
                        share = probability / max(1 - confidences[depth], probability)
                        chances[depth, spelt[depth]] = chances.get((depth, spelt[depth]), 0) + share
            text += data
        for (depth, token), share in chances.items():
            yield Branch(depth, upload([token], chain.tokens.device), [min(share, 1)], self.name)

    def commit(self, judgement: Judgement, scores: Scores) -> None:
        """Keeps those of the model's tokens with which the committed text will be spelt."""
        ids, _ = self._to_read(self._tokens + judgement.committed)
        own = [step.top[0][0] for step in self._written]
        self._runner.commit(own[: shared_prefix(own, ids[self._num_read : -1])])

    def _own_chat(self, tokens: list[int]) -> RetokenizedChat:
        self._retokenized = self._retokenized or RetokenizedChat(
            self._target, self._draft, tokens, self._chat
        )
        return self._retokenized

    def _to_read(self, tokens: list[int]) -> tuple[list[int], bytes]:
        """Gives the model's tokens, and any last white space that it is to write again in its own way."""
        chat = self._own_chat(tokens)
        ids = chat.follow(tokens)
        if chat.ends_in_white_space and len(ids) > 1:
            return ids[:-1], self._white_space[ids[-1]]
        return ids or [0], b""

    def _find_completions(self, start: bytes) -> Tensor:
        tokens = [token for token, data in self._white_space.items() if data.startswith(start)]
        return upload(tokens, self._runner.step.device)

    @staticmethod
    def _only(tokens: Tensor, logits: Tensor) -> Tensor:
        # The floor is for tokens that a shortlist has left out.
        kept = logits[:, tokens].nan_to_num(-1e4, 1e4, -1e4)
        return torch.full_like(logits, -torch.inf).index_copy_(1, tokens, kept)

    def _write_and_watch(
        self, logits: Tensor, owed: bytes, k: int, room: int, should_continue: ShouldContinue | None
    ) -> int:
        """Writes until the text makes enough of the target's tokens, and returns how many are enough."""
        longest = k
        num_asked = 0
        for steps_left in reversed(range(min(MOST_STEPS_PER_TOKEN * k + 1, room))):
            top = _top_on_host(logits)
            if not self._add(top, owed):
                break
            owed = b""
            spelt = self._spelt(self._text())
            confidences = self._confidences(spelt)
            while num_asked < min(len(spelt), longest):
                num_asked += 1
                if should_continue and not should_continue(confidences[num_asked - 1]):
                    longest = num_asked
            if len(spelt) >= longest or not steps_left:
                break
            logits = self._runner.score_next(torch.tensor([top[0][0]])).logits
        return longest

    def _write_blindly(self, logits: Tensor, owed: bytes, steps: int) -> None:
        """On a GPU the steps are queued without waiting, and their tokens are read all at once."""
        rows = [likeliest(logits.softmax(-1).nan_to_num(0))]
        for _ in range(steps - 1):
            logits = self._runner.score_next(rows[-1][:, 0].long().clamp(max=logits.shape[1] - 1)).logits
            rows.append(likeliest(logits.softmax(-1).nan_to_num(0)))
        for index, row in enumerate(torch.cat(rows).tolist()):
            top = [pair for pair in read_pairs(row) if pair[1] > 0]
            if not self._add(top, b"" if index else owed):
                return

    def _add(self, top: TopTokens, owed: bytes) -> bool:
        """Returns false if the model has ended its turn, or has given no usable token."""
        data = self._draft.speller.bytes_of[top[0][0]] if top else b""
        if data:
            self._written.append(Written(data.removeprefix(owed), top))
        return bool(data)

    def _text(self) -> bytes:
        return b"".join(step.data for step in self._written)

    def _spelt(self, text: bytes) -> list[int]:
        return self._target.speller.tokens(self._before, whole_characters(self._before, text))

    def _confidences(self, spelt: list[int]) -> list[float]:
        """Gives each token the product of the probabilities of the steps that begin within it."""
        ends = list(accumulate(len(self._target.speller.bytes_of[token]) for token in spelt))
        confidences = [1.0] * (len(spelt) + 1)
        start = 0
        for step in self._written:
            confidences[bisect_right(ends, start)] *= step.top[0][1]
            start += len(step.data)
        return confidences[:-1]


def _top_on_host(logits: Tensor) -> TopTokens:
    """PyTorch's operations on the whole vocabulary would add a tenth to a step."""
    row = logits.numpy()[0]
    best = row.max()
    if not np.isfinite(best):
        return []
    ids = np.flatnonzero(row >= best - TAIL)
    weights = np.exp(row[ids] - best)
    order = np.argsort(-weights, kind="stable")[:TOP_TOKENS]
    return list(zip(ids[order].tolist(), (weights[order] / weights.sum()).tolist(), strict=True))
