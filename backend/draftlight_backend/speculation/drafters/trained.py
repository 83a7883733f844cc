"""A trained drafter drafts for one target, from that target's hidden states. Each kind is a class here."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from draftlight_backend.machine.graphs import upload
from draftlight_backend.planning.budget import MOST_UNREAD
from draftlight_backend.planning.costs import DraftCosts
from draftlight_backend.requests import MAX_K
from draftlight_backend.running.prompt_cache import shared_prefix
from draftlight_backend.running.runner import Runner
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.sampling.verify import Draft
from draftlight_backend.steps.cache import copied, fill
from draftlight_backend.steps.drafter import DrafterStep
from draftlight_models.network.drafters.block import BlockNetwork
from draftlight_models.network.drafters.interface import READ_ROWS

from ..timings import quick_seconds
from .interface import ChatView, Offer, ShouldContinue
from .model import NetworkDrafter
from .shortlist import Shortlist, has_long_tail


class TargetStates:
    """The target's hidden states wait here until the drafter reads them.

    They cover one unbroken stretch of the chat, whose first token has slot 0 in the drafter's cache.
    The target is never made to read a chat again for a drafter's sake. So after a gap, as when it has
    restored another chat's cache, the stretch begins anew. RoPE is relative, so the offset does no harm.
    """

    def __init__(self) -> None:
        self.origin = 0  # the stretch's position in the chat
        self.tokens: list[int] = []
        self.num_read = 0
        self._unread: list[Tensor] = []

    @property
    def num_unread(self) -> int:
        return len(self.tokens) - self.num_read

    def copy(self) -> "TargetStates":
        twin = copy(self)
        twin.tokens, twin._unread = list(self.tokens), list(self._unread)
        return twin

    def keep_shared(self, prompt: list[int]) -> None:
        self._truncate(shared_prefix(self.tokens, prompt[self.origin :]))

    def add(self, start: int, tokens: list[int], states: Tensor) -> None:
        if not 0 <= start - self.origin <= len(self.tokens):
            self.origin = start
        self._truncate(start - self.origin)
        self.tokens += tokens
        self._unread.append(states)

    def take(self, count: int) -> Tensor:
        """Gives the first unread states, which then count as read."""
        states = torch.cat(self._unread) if self._unread[1:] else self._unread[0]
        self._unread = [states[count:]] if count < len(states) else []
        self.num_read += count
        return states[:count]

    def drop(self, count: int) -> None:
        """Begins the stretch anew, after the first `count` unread states."""
        self.take(count)
        self.origin += self.num_read
        del self.tokens[: self.num_read]
        self.num_read = 0

    def _truncate(self, length: int) -> None:
        if length < len(self.tokens):
            kept = max(length - self.num_read, 0)
            self._unread = [torch.cat(self._unread)[:kept]] if kept else []
            self.num_read = min(self.num_read, length)
            del self.tokens[length:]


class TrainedDrafter(NetworkDrafter):
    usual_acceptance = 0.78
    max_length = MAX_K

    def __init__(self, step: DrafterStep, target: Runner, channels: slice) -> None:
        """`channels` picks its own layers' outputs from all that the target taps."""
        super().__init__(Shortlist(step) if has_long_tail(step) else None)
        self.name = step.network.spec.kind
        self.step = step
        self._target = target
        self._channels = channels
        self._states = TargetStates()
        self._is_in_use = False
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
        many_s, one_s, step_s = quick_seconds([partial(begin, many), partial(begin, 1), following], device)
        self.forget()
        read_s = max(many_s - one_s, 0) / many
        return DraftCosts(step_s, read_s, max(one_s - step_s, 0), reads_hidden_states=True)

    def forget(self) -> None:
        self._states = TargetStates()

    def begin_reply(self, prompt: list[int], chat: ChatView) -> None:
        self._states.keep_shared(prompt)
        self._is_in_use = False
        super().begin_reply(prompt, chat)

    @contextmanager
    def paused(self) -> Iterator[None]:
        own = self._states.copy(), self._is_in_use
        slots = self.step.cached_slots(self._states.num_read)
        saved = copied(slots)
        with super().paused():
            yield
        fill(slots, saved)
        self._states, self._is_in_use = own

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
        if not self._is_in_use:  # it loses the oldest, so that plain decoding pays nothing for it
            self._states.drop(self._states.num_unread - MOST_UNREAD // 2)
            return
        for _ in self._catch_up(leave=1):
            pass

    def _catch_up(self, leave: int) -> Iterator[int]:
        while self._states.num_unread > leave:
            yield self._states.num_read
            self.read(min(self._states.num_unread - 1, READ_ROWS))


class MtpDrafter(TrainedDrafter):
    """Runs the target's own MTP head: first on the target's last state, and then on its own.

    A slot of its cache holds a state together with the token that came next.
    After an edit, the slot before the change keeps the old token, since its state is gone.
    """

    usual_acceptance = 0.71  # under a fixed k, a draft that the user has named goes first
    _predicted: Tensor  # its prediction of the state after the latest token

    def answers_to(self, wanted: str) -> bool:
        """A head in a file of its own was given as the draft."""
        return wanted == self.name or (wanted == "model" and bool(self.step.network.spec.target_layers))

    def read(self, count: int) -> None:
        first = self._states.num_read + 1
        self._run(self._states.tokens[first : first + count])

    def first_logits(self, last_token: int, k: int) -> Tensor:
        self._predicted = self._run([*self._states.tokens[self._states.num_read + 1 :], last_token])[-1:]
        return self.step.logits(self._predicted)

    def next_logits(self, token: Tensor, index: int) -> Tensor:
        (self._predicted,) = self.step.run("step", token, self._predicted, self._states.num_read + index - 1)
        return self.step.logits(self._predicted)

    def _run(self, next_tokens: list[int]) -> Tensor:
        slot = self._states.num_read
        states = self._as_the_head_sees(self._states.take(len(next_tokens)))
        return self.step.run("step", upload(next_tokens, self.step.device), states, slot)[0]


class AssistantDrafter(TrainedDrafter):
    """Runs Gemma 4's assistant. It has no cache, and each step stands at the chat's last position."""

    _predicted: Tensor  # the target's last state, or else its own prediction of a later one

    def offer(self, tokens: list[int]) -> Offer:
        return super().offer(tokens)._replace(num_uncached=0)

    def read(self, count: int) -> None:
        self._states.drop(count)

    def first_logits(self, last_token: int, k: int) -> Tensor:
        self._predicted = self._as_the_head_sees(self._states.take(self._states.num_unread)[-1:])
        return self.next_logits(upload([last_token], self.step.device), 0)

    def next_logits(self, token: Tensor, index: int) -> Tensor:
        position = self._states.origin + self._states.num_read
        normed, self._predicted = self.step.run("step", token, self._predicted, position)
        return self.step.logits(normed)


class BlockDrafter(TrainedDrafter):
    """Runs DFlash or DSpark, which score every position of a block in one pass.

    DFlash draws each token from its own row, whatever was drawn before it. That row is then the true p.
    """

    # These are set for each round.
    _normed: Tensor
    _logits: Tensor
    _gates: Tensor  # the selector's
    _previous: Tensor  # the token before the one that is being drafted

    def __init__(self, step: DrafterStep, target: Runner, channels: slice) -> None:
        super().__init__(step, target, channels)
        assert isinstance(step.network, BlockNetwork)
        self._block = step.network.block
        self._confidence_head = step.network.confidence
        self.max_length = min(self._block.num_drafted, MAX_K)

    def read(self, count: int) -> None:
        slot = self._states.num_read
        self.step.run("read", None, self._states.take(count), slot)

    def first_logits(self, last_token: int, k: int) -> Tensor:
        block = self._block
        self.read(self._states.num_unread)
        tokens = upload([last_token] + [block.mask_token] * (block.size - 1), self.step.device)
        self._normed = self.step.run("block", tokens, None, self._states.num_read)[0][-block.num_drafted :]
        self._logits = self._scaled(self.step.logits(self._normed[:k]))
        if block.selector_rank:
            self._gates = self.step.run("gates", None, self._normed[:k])[0].float()
        return self.next_logits(tokens[:1], 0)

    def next_logits(self, token: Tensor, index: int) -> Tensor:
        self._previous = token
        logits = self._logits[index : index + 1]
        if self._block.selector_rank:
            likeliest, candidates = logits[:, : self.step.vocab_rows].topk(self._block.selector_top_k)
            as_earlier, as_later = self.step.run("codes", torch.cat([token, candidates[0]]), None)
            scores = likeliest + as_later[1:].float() @ (as_earlier[0] * self._gates[index])
            return torch.full_like(logits, -torch.inf).scatter_(1, candidates, scores)
        return logits + self.step.run("bias", token, None)[0] if self._block.markov_rank else logits

    def _scaled(self, logits: Tensor) -> Tensor:
        """Tokens that a shortlist has left out stay out."""
        spec = self.step.network.spec
        scaled = logits if spec.logit_scale == 1 else logits * spec.logit_scale
        return (
            scaled.where(scaled.isinf(), (scaled / cap).tanh() * cap) if (cap := spec.logit_cap) else scaled
        )

    def confidence(self, sampler: Sampler, index: int) -> float:
        if not self._confidence_head:
            return sampler.confidence(index)
        weights, offsets = self._confidence_head
        return float(
            (self._normed[index].float() @ weights + offsets[self._previous]).sigmoid().nan_to_num(0)
        )
