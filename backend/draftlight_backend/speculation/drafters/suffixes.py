"""This finds the longest ending of a text that also stands earlier in it, however long the text is."""

from typing import NamedTuple

from draftlight_backend.running.prompt_cache import shared_prefix

LONGEST_MATCH = 32  # a longer one predicts no better

Run = tuple[int, ...]


class Match(NamedTuple):
    length: int
    follower: int  # where the token stands that came next the last time


NO_MATCH = Match(0, 0)


class SuffixIndex:
    """A run is entered only once its ending, one token shorter, has been seen twice. So a new token costs
    as many look-ups as its match is long."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._follower: dict[Run, int] = {}
        self._matches = [NO_MATCH]  # by the number of tokens
        self._replaced: list[list[tuple[Run, int | None]]] = []  # by each token, so that it can be taken back

    @property
    def match(self) -> Match:
        return self._matches[-1]

    def rewind_to(self, tokens: list[int]) -> None:
        """Keeps only what it shares with `tokens`."""
        self.truncate(shared_prefix(self.tokens, tokens))

    def truncate(self, length: int) -> None:
        for _ in range(len(self.tokens) - length):
            self.tokens.pop()
            self._matches.pop()
            for run, follower in reversed(self._replaced.pop()):
                if follower is None:
                    del self._follower[run]
                else:
                    self._follower[run] = follower

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self._replaced.append([])
        end = len(self.tokens)
        match = NO_MATCH
        for length in range(1, LONGEST_MATCH + 1):
            earlier = self._enter(tuple(self.tokens[end - length :]), end)
            if earlier is None:
                break
            match = Match(length, earlier)
            longer = tuple(self.tokens[earlier - length - 1 : earlier])
            if length < min(earlier, LONGEST_MATCH) and longer not in self._follower:
                self._enter(longer, earlier)
        self._matches.append(match)

    def _enter(self, run: Run, follower: int) -> int | None:
        earlier = self._follower.get(run)
        self._follower[run] = follower
        self._replaced[-1].append((run, earlier))
        return earlier
