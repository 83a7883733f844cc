"""Every drafter follows one protocol, so that the round need not know which of them it is using."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from draftlight_backend.events import Notice
from draftlight_backend.planning.costs import DraftCosts
from draftlight_backend.requests import MAX_K
from draftlight_backend.sampling.judgement import Judgement
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.sampling.verify import Draft
from draftlight_backend.steps.interface import Scores
from draftlight_models.text.image_support import PlacedImage
from draftlight_models.text.message import Message, Tool

# This is told the drafter's confidence in each token that it draws, and says whether to draw another.
ShouldContinue = Callable[[float], bool]


@dataclass(frozen=True)
class ChatView:
    """Tells the drafters what the target's prompt was made from."""

    messages: tuple[Message, ...]  # those that fitted the context; none for a raw prompt
    thinking: bool | None  # as the target's template was told
    reply_start: int  # where the reply begins in the target's tokens, before any that are continued
    suggested: tuple[int, ...] = ()  # ids that the reply may well repeat, though they are not in the prompt
    tools: tuple[Tool, ...] = ()
    images: tuple[PlacedImage, ...] = ()  # a draft model reads the chat without them


class Offer(NamedTuple):
    """What a drafter knows about its draft before it makes one."""

    drafter: "Drafter"
    # The usual chance that such a token is accepted. It follows from the tokens alone, never from timings.
    acceptance: float
    match_length: int = 0  # if it copies: how many of the last tokens it has found earlier in the chat
    num_uncached: int | None = None  # if it runs a network: how many tokens that has yet to read
    max_length: int = MAX_K

    @property
    def runs_network(self) -> bool:
        return self.num_uncached is not None


class Branch(NamedTuple):
    """A branch is a run of tokens that could stand in for the chain from some point on, or extend it."""

    depth: int  # how many of the chain's tokens come before it
    tokens: Tensor
    # Each token's chance, if the chain ends or fails just at `depth` and the branch is right up to the token.
    # They need only be rough, since `auto` corrects them by how such branches fare.
    chances: Sequence[float]
    drafter: str


class Drafter(Protocol):
    """A drafter that inherits from this class need only write `name`, `offer` and `propose`."""

    name: str  # as the events spell it
    # If so, its tokens are only ever alternatives, which no rule can let into the text, and a wrong one is
    # never shown. Only `auto` asks it, since a fixed k must repeat a seed's text.
    quotes_other_chats: bool = False

    def answers_to(self, wanted: str) -> bool:
        """Says whether this value of `--drafter` names it."""
        return wanted == self.name

    def measure_costs(self) -> DraftCosts:
        """Times its network, if it runs one. That may overwrite its cache and the target's."""
        return DraftCosts()

    def assume_usual_text(self) -> None:
        """Makes it work from now on as it would on English, so that random tokens can time it."""
        return

    def begin_reply(self, prompt: list[int], chat: ChatView) -> None:
        """Prepares for a reply. Until the next call, the tokens only grow."""
        return

    def paused(self) -> AbstractContextManager[None]:
        """Sets aside what it knows of this reply, while others take their turns."""
        return nullcontext()

    def offer(self, tokens: list[int]) -> Offer | Notice:
        """Says what it could draft after `tokens`, or why it cannot draft at all."""

    def skip_ahead(self, tokens: list[int], most_unread: int) -> None:
        """Leaves out enough of the chat, for the rest of this reply, to have about that much to read."""
        return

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
