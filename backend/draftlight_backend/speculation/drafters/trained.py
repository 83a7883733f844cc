"""A trained drafter was taught to guess for one target, from that target's hidden states."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from draftlight_backend.requests import MAX_K
from draftlight_backend.running.runner import Runner
from draftlight_backend.running.steps.drafter import DrafterStep
from draftlight_backend.running.steps.interface import Scores
from draftlight_backend.sampling.judgement import Judgement
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.sampling.verify import Draft
from draftlight_models.network.drafters.interface import READ_ROWS

from ..chat_view import ChatView
from ..pass_timing import least_seconds
from .interface import Branch, DraftCosts, Drafter, Offer, ShouldContinue
from .model import runners_up
from .shortlist import Shortlist, has_long_tail
from .target_states import TargetStates

# Past this many unread states, a drafter that is in use reads them. One that is not loses the oldest, so
# that plain decoding pays nothing for it.
MOST_UNREAD = 512


class TrainedDrafter(Drafter):
    usual_acceptance = 0.78
    max_length = MAX_K

    def __init__(self, step: DrafterStep, target: Runner, channels: slice) -> None:
        """`channels` picks its own layers' outputs from all that the target taps."""
        self.name = step.network.spec.kind
        self.step = step
        self._target = target
        self._channels = channels
        self._states = TargetStates()
        self._is_in_use = False
        self._shortlist = Shortlist(step) if step.can_restrict_head and has_long_tail(step) else None
        target.listeners.append(self._hear)

    @abstractmethod
    def read(self, count: int) -> None:
        """Takes that many of the unread states, but never all of them, into its cache."""

    @abstractmethod
    def first_logits(self, last_token: int, k: int) -> Tensor:
        """Reads the last few states, and scores what may follow the token that comes after them."""

    @abstractmethod
    def next_logits(self, token: Tensor, index: int) -> Tensor:
        """Scores the draft's token at `index`, given the one before it."""

    def confidence(self, sampler: Sampler, index: int) -> float:
        return sampler.confidence(index)

    def answers_to(self, wanted: str) -> bool:
        return wanted in (self.name, "model")

    def measure_costs(self) -> DraftCosts:
        device = self.step.device
        many = max(min(READ_ROWS, self.step.context - 1), 1)
        states = self._stand_ins(many)

        def begin(rows: int) -> Tensor:
            self._states.add(0, [0] * rows, states[:rows])
            return self.first_logits(0, self.max_length)

        begin(1)
        token = torch.zeros(1, dtype=torch.int64, device=device)
        following = partial(self.next_logits, token, min(1, self.max_length - 1))
        many_s, one_s, step_s = least_seconds([partial(begin, many), partial(begin, 1), following])
        self.forget()
        read_s = max(many_s - one_s, 0) / many
        return DraftCosts(step_s, read_s, max(one_s - step_s, 0), reads_hidden_states=True)

    def forget(self) -> None:
        self._states = TargetStates()

    def assume_usual_text(self) -> None:
        if self._shortlist:
            self._shortlist.may_read_all = False

    def begin_reply(self, prompt: list[int], chat: ChatView) -> None:
        self._states.keep_shared(prompt)
        self._is_in_use = False
        if self._shortlist:
            self._shortlist.clear()

    def offer(self, tokens: list[int]) -> Offer:
        self._is_in_use = True
        states = self._states
        backlog = min(max(len(tokens) - 1 - states.origin - states.num_read, 0), MOST_UNREAD)
        return Offer(self, self.usual_acceptance, num_uncached=backlog, max_length=self.max_length)

    def prefill(self, tokens: list[int]) -> Iterator[int]:
        return self._catch_up(leave=1)

    def propose(
        self, tokens: list[int], k: int, sampler: Sampler, should_continue: ShouldContinue | None
    ) -> Draft:
        if not self._states.num_unread:  # the target has restored this very place, and computed nothing
            self._states.add(len(tokens) - 2, tokens[-2:-1], self._stand_ins(1))
        for _ in self._catch_up(leave=READ_ROWS):
            pass
        if self._shortlist:
            self._shortlist.update(tokens)
        logits = self.first_logits(tokens[-1], k)
        for index in range(k):
            if not sampler.draft_forced_token(index):
                sampler.draw_draft_token(logits[:, : sampler.vocabulary], index)
            wanted = should_continue is None or should_continue(self.confidence(sampler, index))
            if index + 1 == k or not wanted or not sampler.can_go_on(index + 1):
                break
            logits = self.next_logits(sampler.draft(index + 1).tokens[index:], index + 1)
        return sampler.draft(index + 1)

    def branches(self, tokens: list[int], chain: Draft, is_own: bool, can_read: bool) -> Iterator[Branch]:
        return runners_up(chain, can_read, self.name) if is_own else iter(())

    def commit(self, judgement: Judgement, scores: Scores) -> None:
        if self._shortlist:
            self._shortlist.note_likely(scores.logits)

    def _as_the_head_sees(self, states: Tensor) -> Tensor:
        """Applies the target's final norm."""
        network = self._target.step.network
        return F.rms_norm(states, network.final_norm.shape, network.final_norm, network.spec.norm_epsilon)

    def _stand_ins(self, rows: int) -> Tensor:
        return self._target.step.network.final_norm.new_ones(rows, self._channels.stop - self._channels.start)

    def _hear(self, start: int, tokens: list[int], tapped: Tensor) -> None:
        self._states.add(start, tokens, tapped[:, self._channels])
        if self._states.num_unread <= MOST_UNREAD:
            return
        if not self._is_in_use:
            self._states.drop(self._states.num_unread - MOST_UNREAD // 2)
            return
        for _ in self._catch_up(leave=1):
            pass

    def _catch_up(self, leave: int) -> Iterator[int]:
        while self._states.num_unread > leave:
            yield self._states.num_read
            self.read(min(self._states.num_unread - 1, READ_ROWS))
