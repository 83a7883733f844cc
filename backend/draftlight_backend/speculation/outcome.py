"""A round starts from the reply's generation, and ends in an outcome."""

from dataclasses import dataclass, field

from draftlight_backend.events import Notice, Origin
from draftlight_backend.machine.timing import Timing
from draftlight_backend.requests import MAX_K, Speculation
from draftlight_backend.sampling.judgement import Judgement


@dataclass
class Generation:
    """The state that one reply carries from round to round."""

    tokens: list[int]  # the prompt, then every committed token
    prompt_length: int
    max_length: int
    context: int
    notices_given: set[Notice] = field(default_factory=set)

    @property
    def at_first_token(self) -> bool:
        return len(self.tokens) == self.prompt_length

    @property
    def num_remaining(self) -> int:
        return self.max_length - len(self.tokens)

    @property
    def max_draft_length(self) -> int:
        """The first token is never drafted: it shows sooner, and on a CPU it times plain decoding afresh."""
        if self.at_first_token:
            return 0
        return min(self.num_remaining - 1, MAX_K)  # the target adds a token of its own

    @property
    def max_tree_size(self) -> int:
        """Each token of a tree takes a slot in the cache, however short the tree is."""
        return min(self.context - len(self.tokens), MAX_K)


@dataclass(frozen=True)
class Outcome:
    """What one round committed, and how long that took."""

    judgement: Judgement
    speculation: Speculation  # with the rule filled in
    drafter: str | None
    context: int  # how many tokens stood before the round
    timing: Timing

    @property
    def chain_length(self) -> int:
        return len(self.judgement.drafted)

    @property
    def num_drafted(self) -> int:
        """Says how many tokens ahead the round drafted, along the chain or any branch."""
        return max([self.chain_length, *(len(tried.tokens) for tried in self.judgement.alternatives)])

    @property
    def num_accepted(self) -> int:
        return len(self.judgement.accepted)

    @property
    def origins(self) -> list[Origin]:
        """Says how each committed token came about."""
        origins: list[Origin] = ["accepted"] * self.num_accepted
        if not self.num_drafted:
            origins.append("plain")
        elif self._ends_in_rejection:
            origins.append("resampled")
        else:
            origins.append("bonus")
        return origins

    @property
    def _ends_in_rejection(self) -> bool:
        """Where there is no chain, the alternatives stand for it."""
        if self.chain_length:
            return self.num_accepted == self.judgement.num_passed < self.chain_length
        return any(list(each.tokens[:-1]) == self.judgement.accepted for each in self.judgement.alternatives)
