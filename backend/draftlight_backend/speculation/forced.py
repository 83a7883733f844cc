"""Under a grammar, a draft loses the tokens that cannot come out, and gains those that must.

A forced token joins the tree as an alternative. The target can draw nothing else there, so it always wins,
and since an alternative never picks a token, the output stays exact whatever drafted the rest.
"""

from draftlight_backend.machine.graphs import upload
from draftlight_backend.sampling.constraint import Constraint, Path
from draftlight_backend.sampling.tree import Node, Tree, Tried
from draftlight_backend.sampling.verify import Draft

from .outcome import Generation

GRAMMAR = "grammar"  # what forced tokens have for a drafter


def fitted_to_grammar(tree: Tree, constraint: Constraint, generation: Generation) -> Tree:
    """Reads the draft's tokens, which costs a GPU a wait."""
    tokens = tree.tokens().tolist()
    chain = tuple(tokens[: len(tree.chain.tokens)])
    prefixes = [chain[:length] for length in range(len(chain) + 1)]
    reachable = [path for path in prefixes if constraint.allowed(path) is not None]
    # The first forbidden token stays to be verified, since no token may be dropped for its own value.
    k = min(len(reachable), len(chain))

    def forced_after(path: Path) -> list[Tried]:
        forced = constraint.forced(path)
        return [Tried(path + forced[: index + 1], GRAMMAR) for index in range(len(forced))]

    alternatives = [each for each in tree.tried(tokens) if constraint.allowed(each.tokens) is not None]
    lineages = {path: tuple(range(len(path))) for path in prefixes[: k + 1]}
    nodes: list[Node] = []
    for path, drafter in [*forced_after(reachable[-1]), *alternatives]:
        has_room = k + len(nodes) < generation.max_tree_size and len(path) <= generation.max_draft_length
        if has_room and path not in lineages and path[:-1] in lineages:
            lineages[path] = (*lineages[path[:-1]], k + len(nodes))
            nodes.append(Node(upload(path[-1:], tree.chain.tokens.device), lineages[path], drafter))
    return Tree(Draft(tree.chain.tokens[:k], tree.chain.probabilities[:k]), nodes)
