"""A tree is a draft's chain with alternatives hung on it. One pass of the target scores them all.

Only the chain is put to an acceptance rule, which ends with a token of the target's own. If that token is an
alternative, the pass already holds q for what follows it, so the target draws again. An alternative thus
saves a pass but never picks a token, and any tree is exact, however it was chosen.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .verify import Draft


class Node(NamedTuple):
    """A node is one alternative token. Nodes are numbered after the chain's tokens."""

    token: Tensor  # [1], on the device
    lineage: tuple[int, ...]  # the numbers of its ancestors, then its own
    drafter: str
    estimate: float = 1.0  # the drafter's, of its chance once the reply has come that way


class Tried(NamedTuple):
    """This is a node once its tokens have been read."""

    tokens: tuple[int, ...]  # its ancestors', then its own
    drafter: str


class Tree(NamedTuple):
    chain: Draft
    nodes: Sequence[Node] = ()

    def tokens(self) -> Tensor:
        return torch.cat([self.chain.tokens, *(node.token for node in self.nodes)])

    def without_chain(self, drafter: str) -> "Tree":
        """Makes alternatives of the chain's tokens too. A point mass is accepted just as often that way."""
        tokens, probabilities = self.chain
        nodes = [Node(token, tuple(range(n + 1)), drafter) for n, token in enumerate(tokens.split(1))]
        return Tree(Draft(tokens[:0], probabilities[:0]), [*nodes, *self.nodes])

    def parents(self) -> list[int] | None:
        """Gives each token's parent, where -1 is the text so far, or None if there is only the chain."""
        if not self.nodes:
            return None
        chain = range(-1, len(self.chain.tokens) - 1)
        return [*chain, *((-1, *node.lineage)[-2] for node in self.nodes)]

    def lineage_table(self) -> list[list[bool]]:
        """Says for each node which of the draft's tokens lead up to it, itself included."""
        numbers = range(len(self.chain.tokens) + len(self.nodes))
        return [[number in node.lineage for number in numbers] for node in self.nodes]

    def tried(self, tokens: Sequence[int]) -> list[Tried]:
        return [Tried(tuple(tokens[number] for number in node.lineage), node.drafter) for node in self.nodes]


def walk(committed: Sequence[int], tried: Sequence[Tried], followers: Sequence[int]) -> list[int]:
    """Lists the alternatives that win. `followers` holds the target's own token after each of them."""
    index_of = {node.tokens: index for index, node in enumerate(tried)}
    so_far = tuple(committed)
    winners = []
    while so_far in index_of:
        winners.append(index_of[so_far])
        so_far += (followers[winners[-1]],)
    return winners
