"""Every drafter follows one protocol, so that the round need not know which of them it is using."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from draftlight_backend.events import Notice
from draftlight_backend.running.steps.interface import Scores
from draftlight_backend.sampling.judgement import Judgement
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.sampling.verify import Draft
from draftlight_backend.speculation.chat_view import ChatView

# This is told the drafter's confidence in each token that it draws, and says whether to draw another.
ShouldContinue = Callable[[float], bool]


class Offer(NamedTuple):
    """What a drafter knows about its draft before it makes one."""

    drafter: "Drafter"
    # The usual chance that such a token is accepted. It follows from the tokens alone, never from timings.
    acceptance: float
    match_length: int = 0  # if it copies: how many of the last tokens it has found earlier in the chat
    num_uncached: int | None = None  # if it runs a network: how many tokens that has yet to read


class Branch(NamedTuple):
    """A branch is a run of tokens that could stand in for the chain from some point on, or extend it."""

    depth: int  # how many of the chain's tokens come before it
    tokens: Tensor
    # Each token's chance, if the chain ends or fails just at `depth` and the branch is right up to the token.
    chances: Sequence[float]
    drafter: str


class Drafter(Protocol):
    """A drafter that inherits from this class need only write `name`, `offer` and `propose`."""

    name: str  # as `--drafter` and the events spell it

    def begin_reply(self, prompt: list[int], chat: ChatView) -> None:
        """Prepares for a reply. Until the next call, the tokens only grow."""
        return

    def offer(self, tokens: list[int]) -> Offer | Notice:
        """Says what it could draft after `tokens`, or why it cannot draft at all."""

    def prefill(self, tokens: list[int]) -> Iterable[int]:
        """Reads a backlog of tokens, and yields before each chunk so that the reply can be cancelled."""
        return ()

    def propose(
        self, tokens: list[int], k: int, sampler: Sampler, should_continue: ShouldContinue | None
    ) -> Draft:
        """Drafts from 1 to k tokens, each with the distribution that it was really drawn from."""

    def branches(self, tokens: list[int], chain: Draft, is_own: bool, can_read: bool) -> Iterable[Branch]:
        """Suggests alternatives to a chain. Unless it `can_read`, it must not look at the chain's values."""
        return ()

    def commit(self, judgement: Judgement, scores: Scores) -> None:
        """Learns what became of its draft. `scores` are the target's, with its hidden states."""
        return

    def hindsight(self, tokens: list[int], committed: list[int]) -> Iterable[tuple[int, bool]]:
        """For each committed token that it had a match for, gives the match's length and if it was right."""
        return ()
