"""This divides a model between the cards and the CPU, for one setting and one choice of drafters.

Mixers and caches gain most from a card, so the CPU takes MLPs or experts first, and whole layers last.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from draftlight_backend.backends.interface import Amount, Backend, NetworkPlan
from draftlight_models.config.drafters import DrafterSpec, attention_of, shared_layer
from draftlight_models.config.spec import ModelSpec

from .budget import Budget, Setting
from .forecast import FILLED_TOKENS, PlanForecast, Rates, Shares, speeds


class Split(NamedTuple):
    cuts: tuple[int, ...] = (0,)  # each card's first layer; the main card is last, and the CPU has any before
    offloaded: range = range(0)  # the layers on a card whose MLP or experts the CPU computes
    cached: int = 0  # how many of each such layer's experts the card holds too

    @property
    def uses_cpu(self) -> bool:
        return bool(self.cuts[0] or self.offloaded)


WHOLE = Split()


class FittedSplit(NamedTuple):
    split: Split
    main_card_bytes: int
    forecast: PlanForecast


def host_plan(spec: ModelSpec, quant: str) -> NetworkPlan:
    """The CPU's kernels are all quantised."""
    return NetworkPlan(spec, "int8" if quant == "none" else quant)


class Splitter:
    def __init__(
        self, budget: Budget, setting: Setting, rooms: Sequence[int], host: Backend, rates: Rates
    ) -> None:
        """`rooms` are the bytes that each card may take, the main card's first."""
        self._specs = [plan.spec for plan in budget.networks(setting.quant)]
        self._target = target = self._specs[0]
        self._rooms = rooms
        self._rates = rates
        self._count = len(target.layers)
        card = budget.backend_for(setting.quant)
        on_host = host_plan(target, setting.quant)
        self._borrows = card.borrows(setting.quant)
        self._card = card.layer_amounts(NetworkPlan(target, setting.quant))
        self._host = host.layer_amounts(on_host)
        self._card_caches = card.layer_cache_bytes(target, setting.context)
        self._host_caches = host.layer_cache_bytes(target, setting.context)
        self._filled = card.layer_cache_bytes(target, min(FILLED_TOKENS, setting.context))
        layers = sum(kept.bytes + large.bytes for kept, large in self._card) + sum(self._card_caches)
        self._fixed = [budget.needed(setting) - layers, *[budget.workspace(setting)] * len(rooms[1:])]
        self._head = card.head_bytes(NetworkPlan(target, setting.quant))
        self._host_workspace = host.workspace_bytes([on_host], setting.context, 0)

    def whole(self) -> PlanForecast:
        """Takes it that the main card has room."""
        return self._forecast(
            WHOLE, self._fixed[0] + sum(self._card_bytes(at, WHOLE) for at in range(self._count))
        )

    def candidates(self, host_room: float) -> Iterator[FittedSplit]:
        """Yields the one that takes least main memory, be that too much, and then any with cached experts."""
        count = self._count
        if found := self._fitted(0, 0):
            yield found
            return
        on_cpu = bisect_left(
            range(count), True, key=lambda layers: bool(self._fitted(layers, count - layers))
        )
        if on_cpu == count:
            return
        most = count - on_cpu
        least = bisect_left(range(most + 1), True, 1, key=lambda layers: bool(self._fitted(on_cpu, layers)))
        yield from filter(None, [self._fitted(on_cpu, least)])
        experts = self._target.experts
        if not (experts and self._borrows):
            return
        # The more layers are offloaded, the more of the card goes to the experts that are used most.
        for offloaded in range(most, least - 1, -1):
            if self._host_bytes(Split((on_cpu,), range(on_cpu, on_cpu + offloaded))) <= host_room:
                too_many = bisect_left(
                    range(experts.count), True, key=lambda cached: not self._fitted(on_cpu, offloaded, cached)
                )
                yield from filter(None, [self._fitted(on_cpu, offloaded, too_many - 1)])
                return

    def _fitted(self, on_cpu: int, offloaded: int, cached: int = 0) -> FittedSplit | None:
        """Fills each card in turn, from the last layer back."""
        split = Split((on_cpu,), range(on_cpu, on_cpu + offloaded), cached)
        # A long prompt, or a change of the cached experts, brings one layer's weights at a time.
        borrowed = max((self._host[at][1].bytes for at in split.offloaded if self._borrows), default=0)
        first = self._count
        cuts = []
        used = []
        for fixed, room in zip(self._fixed, self._rooms, strict=True):
            taken, end = fixed + borrowed, first
            while first > on_cpu and taken + (size := self._card_bytes(first - 1, split)) <= room:
                taken += size
                first -= 1
            cuts.append(first)
            used.append(taken if first < end else 0)
        if first > on_cpu or cuts[0] > self._latest_cut():
            return None
        split = split._replace(cuts=tuple(cuts[::-1]) if cuts[0] else (0,))
        return FittedSplit(split, used[0], self._forecast(split, sum(used)))

    def _latest_cut(self) -> int:
        """Layers that share keys stay together, and an assistant reads its target's on the main card."""
        target = self._target
        if target.per_layer_width or any(mixer.kv_source is not None for mixer in target.mixers):
            return 0
        assistants = (
            each for each in self._specs if isinstance(each, DrafterSpec) and each.kind == "assistant"
        )
        read = (
            shared_layer(attention_of(layer), target) or 0 for each in assistants for layer in each.layers
        )
        return min(read, default=self._count - 1)

    def _card_bytes(self, layer: int, split: Split) -> int:
        kept, large = self._card[layer]
        is_offloaded = layer in split.offloaded
        held = int(self._host[layer][1].bytes * self._cached_share(split)) if is_offloaded else large.bytes
        return kept.bytes + self._card_caches[layer] + held

    def _host_bytes(self, split: Split) -> int:
        whole = range(split.cuts[0])
        kept = sum(self._host[at][0].bytes + self._host_caches[at] for at in whole)
        large = sum(self._host[at][1].bytes for at in (*whole, *split.offloaded))
        return kept + large + self._host_workspace * split.uses_cpu

    def _cached_share(self, split: Split) -> float:
        return split.cached / self._target.experts.count if split.cached and self._target.experts else 0

    def _forecast(self, split: Split, gpu_bytes: int) -> PlanForecast:
        whole, on_card = range(split.cuts[0]), range(split.cuts[0], self._count)
        shares = Shares(
            card=_total(
                (self._card[at][0] for at in on_card), self._head + sum(self._filled[on_card.start :])
            ),
            card_offloadable=_total(self._card[at][1] for at in on_card if at not in split.offloaded),
            host=_total((self._host[at][0] for at in whole), sum(self._filled[: on_card.start])),
            host_offloadable=_total(self._host[at][1] for at in whole),
            offloaded=_total(self._host[at][1] for at in split.offloaded),
            cached_share=self._cached_share(split),
            card_layers=len(on_card),
            handoffs=len(split.offloaded) + len(set(split.cuts) - {0}),
        )
        return PlanForecast(gpu_bytes, self._host_bytes(split), *speeds(shares, self._specs, self._rates))


def _total(amounts: Iterable[Amount], further_bytes: int = 0) -> Amount:
    listed = list(amounts)
    return Amount(further_bytes + sum(each.bytes for each in listed), sum(each.weights for each in listed))
