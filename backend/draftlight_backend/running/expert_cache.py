"""This keeps a mixture's most used experts on the card, by counts that last from one start to the next."""

import contextlib
import hashlib
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from draftlight_backend.steps.offload import Offload, OffloadedExperts
from draftlight_models.folders import cache_folder

HALF_LIFE_ROWS = 20_000  # after so many tokens, a count has half its weight
MARGIN = 1.2  # a newcomer must be used this much more than what it evicts, or the two would trade places
MOST_BYTES_AT_ONCE = 256 << 20  # since the next round waits for them
ROUNDS_BETWEEN_UPDATES = 64


class ExpertCache:
    def __init__(self, offload: Offload, model: str) -> None:
        spec = offload.kernels.spec
        assert spec.experts
        parts = offload.parts.items()
        self._parts = {layer: part for layer, part in parts if isinstance(part, OffloadedExperts)}
        self._active = spec.experts.active
        self._path = cache_folder() / "experts" / hashlib.sha256(ascii(model).encode()).hexdigest()[:16]
        self._rounds = 0
        self.counts = np.zeros((len(spec.layers), spec.experts.count))
        with contextlib.suppress(OSError, ValueError):  # then it starts cold
            self.counts = np.fromfile(self._path).reshape(self.counts.shape)
        self.counts[~((self.counts >= 0) & (self.counts < 1e12))] = 0
        self._update(most_bytes=np.inf)

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Only a reply's picks count, since the self-check and the timings run on random tokens."""
        for part in self._parts.values():
            part.uses[:] = 0
        try:
            yield
        finally:
            self._count()
            with contextlib.suppress(OSError):  # then the next start is colder
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self.counts.tofile(self._path)
            self._rounds = 0

    def after_round(self) -> None:
        """The first update follows the prompt, whose experts are a good guess at the reply's."""
        if self._rounds % ROUNDS_BETWEEN_UPDATES == 0:
            self._count()
            self._update(MOST_BYTES_AT_ONCE)
        self._rounds += 1

    def _count(self) -> None:
        for layer, part in self._parts.items():
            self.counts[layer] *= 0.5 ** (part.uses.sum() / self._active / HALF_LIFE_ROWS)
            self.counts[layer] += part.uses
            part.uses[:] = 0

    def _update(self, most_bytes: float) -> None:
        """Makes the swaps that gain most, of all layers."""
        swaps = []
        for layer, part in self._parts.items():
            counts = self.counts[layer]
            others = np.setdiff1d(np.arange(len(counts)), part.held)
            for expert, place in zip(
                others[np.argsort(-counts[others])], np.argsort(counts[part.held]), strict=False
            ):
                evicted = counts[part.held[place]]
                if counts[expert] <= MARGIN * evicted:
                    break
                swaps.append((counts[expert] - evicted, layer, int(expert), int(place)))
        size = max(part.expert_bytes for part in self._parts.values())
        best = sorted(swaps, reverse=True)[: int(min(most_bytes / size, len(swaps)))]
        for layer, own in groupby(sorted(swap[1:] for swap in best), key=lambda swap: swap[0]):
            _, experts, places = map(list, zip(*own, strict=True))
            self._parts[layer].swap_in(experts, places)
