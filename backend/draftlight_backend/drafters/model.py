"""Drafts by running a smaller model."""

from collections.abc import Iterator

from ..runner import Runner
from ..sampling import Sampler, draw
from ..verify import Draft


class ModelDrafter:
    def __init__(self, runner: Runner, embedding_rows: int) -> None:
        self.context: float = runner.context
        self._runner = runner
        self._embedding_rows = embedding_rows

    def prepare(self, tokens: list[int]) -> Iterator[object]:
        # After a fully accepted round it is two tokens behind, and reads both in its first step.
        return self._runner.prefill(self._readable(tokens), unless_within=2)

    def propose(self, tokens: list[int], k: int, sampler: Sampler) -> Draft:
        sequence, distributions = list(tokens), []
        for _ in range(min(k, self._runner.context - len(tokens) + 1)):
            (p,) = sampler.probabilities(self._runner.logits(self._readable(sequence)), sequence)
            sequence.append(draw(p, sampler.uniform()))
            distributions.append(p)
        return Draft(sequence[len(tokens) :], distributions)

    def _readable(self, tokens: list[int]) -> list[int]:
        """The target may have tokens that the draft lacks. A stand-in costs acceptance, never exactness."""
        if self._runner.vocabulary <= self._embedding_rows:
            return tokens
        return [token if token < self._embedding_rows else 0 for token in tokens]
