"""This predicts a pair's speed on a card and a CPU, from the bytes that each reads. It needs no weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from draftlight_backend.backends.interface import INT8_BYTES, Amount
from draftlight_backend.requests import MAX_K
from draftlight_models.config.drafters import DrafterSpec
from draftlight_models.config.layers import ExpertsSpec
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.tensors import weights_read_each_pass

from .costs import CostModel, DraftCosts

RATED_ROWS = (1, 4, 8, MAX_K + 1)

# The rest are assumptions, which docs/large-models.md lists with their sources.
ACCEPTANCE = 0.7
FILLED_TOKENS = 2048
LAYER_S = 40e-6  # a layer's launches on a card
HANDOFF_S = 50e-6
OVERLAP = 0.66  # n neighbouring tokens pick as many different experts as n ** OVERLAP unrelated ones
SKEW = 0.6  # a cache of a share s of the experts serves s ** SKEW of the picks


class HostRates(NamedTuple):
    bytes_per_s: float
    expert_bytes_per_s: float
    weight_s: Sequence[float]  # what a weight takes beyond its reading, for each of RATED_ROWS

    def seconds(self, amount: Amount, rows: float) -> float:
        return amount.bytes / self.bytes_per_s + amount.weights * self._arithmetic(rows)

    def expert_seconds(self, amount: Amount, share: float, picks_each: float) -> float:
        """A pass reads this share of the experts in `amount`, and has so many picks for each of them all."""
        arithmetic = amount.weights * self._arithmetic(picks_each / share)
        return share * (amount.bytes / self.expert_bytes_per_s + arithmetic)

    def _arithmetic(self, rows: float) -> float:
        return float(np.interp(rows, RATED_ROWS, self.weight_s))


class Rates(NamedTuple):
    card_bytes_per_s: float
    host: HostRates


class Shares(NamedTuple):
    """This says where the weights of a pass lie. Those that are offloadable are counted apart."""

    card: Amount  # with the caches and the head
    card_offloadable: Amount
    host: Amount
    host_offloadable: Amount  # of the CPU's whole layers
    offloaded: Amount
    cached_share: float  # of the offloaded experts
    card_layers: int
    handoffs: int


class PlanForecast(NamedTuple):
    gpu_bytes: int  # of all cards
    host_bytes: int
    plain_tok_s: float
    tok_s: float  # with the best drafter and k


def pass_seconds(shares: Shares, experts: ExpertsSpec | None, rates: Rates, rows: int) -> float:
    density = experts.active / experts.count if experts else 1
    share = float(1 - (1 - density) ** (rows**OVERLAP))  # of the offloadable weights, that is read

    def on_host(amount: Amount) -> float:
        host = rates.host
        return host.expert_seconds(amount, share, rows * density) if experts else host.seconds(amount, rows)

    def on_card(amount: Amount) -> float:
        return share * amount.bytes / rates.card_bytes_per_s

    hits = float(shares.cached_share**SKEW)
    return (
        shares.card.bytes / rates.card_bytes_per_s
        + on_card(shares.card_offloadable)
        + max(hits * on_card(shares.offloaded), (1 - hits) * on_host(shares.offloaded))  # both work at once
        + rates.host.seconds(shares.host, rows)
        + on_host(shares.host_offloadable)
        + shares.card_layers * LAYER_S
        + shares.handoffs * HANDOFF_S
    )


def speeds(shares: Shares, specs: Sequence[ModelSpec], rates: Rates) -> tuple[float, float]:
    """Gives the tok/s without speculation and with it. Lookup's gain depends on the text, and is left out."""
    target, *drafters = specs
    costs = CostModel([pass_seconds(shares, target.experts, rates, 1 + k) for k in range(MAX_K + 1)])
    best = costs.plain.tok_s
    for spec in drafters:
        one_pass = (
            weights_read_each_pass(spec) * INT8_BYTES / rates.card_bytes_per_s + len(spec.layers) * LAYER_S
        )
        block = spec.block if isinstance(spec, DrafterSpec) else None
        draft = DraftCosts(block_s=one_pass) if block else DraftCosts(step_s=one_pass)
        chances = [ACCEPTANCE] * min(block.num_drafted if block else MAX_K, MAX_K)
        best = max(best, *(each.tok_s for each in costs.prospects(draft, chances)))
    return costs.plain.tok_s, best
