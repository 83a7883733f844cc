"""This grows a tree from a chain and the drafters' branches, and learns how often such branches win."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from operator import mul

from draftlight_backend.planning.costs import stop_chances
from draftlight_backend.sampling.judgement import Judgement
from draftlight_backend.sampling.tree import Node

from ..drafters.interface import Branch

# A drafter's estimates fall into groups with these borders. Each rank's usual share is in one of its own.
ESTIMATE_BORDERS = (0.1, 0.25, 0.5, 0.75)
# Until a group has been expected to win this often, the drafter's word counts for more. With fewer, chance
# alone moves the rates enough to cost a percent of speed.
PRIOR_WINS = 16.0
MOST_EXPECTED_WINS = 120.0  # older trials fade


class WinRatio:
    """Compares a group's wins with those that its estimates promised."""

    def __init__(self) -> None:
        self.value = 1.0
        self._expected = PRIOR_WINS

    def add(self, estimate: float, won: bool) -> None:
        self._expected = min(self._expected + estimate, MOST_EXPECTED_WINS)
        self.value += (won - self.value * estimate) / self._expected


class BranchRates:
    """Corrects each drafter's estimates. A branch's first token has a rejection behind it, so it is apart."""

    def __init__(self) -> None:
        self._ratios: defaultdict[tuple[str, bool, int], WinRatio] = defaultdict(WinRatio)

    def chances(self, branch: Branch) -> list[float]:
        return [
            min(estimate * self._ratio(branch.drafter, not index, estimate).value, 1.0)
            for index, estimate in enumerate(branch.chances)
        ]

    def learn(self, nodes: Sequence[Node], judgement: Judgement) -> None:
        """A node was put to the test if the reply got as far as its parent, and left the chain by then."""
        for node, (tokens, _) in zip(nodes, judgement.alternatives, strict=True):
            depth = len(tokens) - 1
            is_reached = depth < len(judgement.committed) and list(tokens[:-1]) == judgement.committed[:depth]
            if is_reached and depth >= judgement.num_passed:
                ratio = self._ratio(node.drafter, depth == judgement.num_passed, node.estimate)
                ratio.add(node.estimate, tokens[-1] == judgement.committed[depth])

    def _ratio(self, drafter: str, is_first: bool, estimate: float) -> WinRatio:
        return self._ratios[drafter, is_first, bisect_right(ESTIMATE_BORDERS, estimate)]


def choose_nodes(
    chain_chances: Sequence[float],
    branches: Sequence[Branch],
    rates: BranchRates,
    max_depth: int,
    rows_that_pay: Callable[[Sequence[float]], int],
) -> list[Node]:
    """Grows a tree from a chain, likeliest alternative first, for as long as another row pays."""
    ends_at = stop_chances(chain_chances)
    # Chances fall along a branch and the sort is stable, so a node never comes before its parent.
    ranked = [
        (ends_at[branch.depth] * chance, which, index)
        for which, branch in enumerate(branches)
        for index, chance in enumerate(accumulate(rates.chances(branch)[: max_depth - branch.depth], mul))
    ]
    ranked.sort(key=lambda candidate: -candidate[0])

    lineages = [tuple(range(branch.depth)) for branch in branches]
    nodes: list[Node] = []
    for _, which, index in ranked[: rows_that_pay([chance for chance, _, _ in ranked])]:
        lineages[which] += (len(chain_chances) + len(nodes),)
        _, tokens, estimates, drafter = branches[which]
        nodes.append(Node(tokens[index : index + 1], lineages[which], drafter, estimates[index]))
    return nodes


def merged(branches: Iterable[Branch]) -> list[Branch]:
    """Joins branches that start alike, which reads their tokens. Drafters that agree are likelier right."""
    by_start: dict[tuple[int, int], Branch] = {}
    for branch in branches:
        start = (branch.depth, branch.tokens.tolist()[0])
        if other := by_start.get(start):
            chance = 1 - (1 - branch.chances[0]) * (1 - other.chances[0])
            better = max(other, branch, key=lambda each: sum(each.chances[1:]))
            branch = better._replace(chances=[chance, *better.chances[1:]])
        by_start[start] = branch
    return list(by_start.values())
