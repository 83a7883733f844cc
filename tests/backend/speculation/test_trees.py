"""Under `auto`, alternatives join the chain in one pass. They save passes, and never change a token."""

import pytest
import torch

from draftlight_backend.events import Round
from draftlight_backend.requests import Speculation
from draftlight_backend.speculation.auto import acceptance
from draftlight_backend.speculation.auto.trees import BranchRates, choose_nodes, merged
from draftlight_backend.speculation.drafters.interface import Branch
from draftlight_backend.speculation.drafters.model import USUAL_SHARES
from draftlight_backend.traces import Alternative
from draftlight_models.errors import DraftlightError
from tests.support.replies import PROMPT, VOCABULARY, always_branching, markov, reply, says, scripted

TARGET, DRAFT = markov(1, 6), markov(2, 6)
SETTINGS = [
    {},
    {"repetition_penalty": 1.4, "frequency_penalty": 0.2},
    {"temperature": 0.9, "top_p": 0.9, "presence_penalty": 0.5, "rule": "coupled", "seed": 3},
]


def rounds(result):
    return [event for event in result.events if isinstance(event, Round)]


def guesses(*ranked):
    """A draft whose first, second and further guesses at each position follow these texts."""

    def logits(tokens):
        row = torch.zeros(VOCABULARY)
        for rank, text in reversed(list(enumerate(ranked))):
            row[(PROMPT + text).encode().ljust(99, b"~")[len(tokens)]] = 20 - rank
        return row

    return logits


@pytest.mark.parametrize("can_read", [True, False], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("settings", SETTINGS)
def test_the_text_is_that_of_plain_decoding(monkeypatch, settings, can_read):
    always_branching(monkeypatch, k=3)
    engine = scripted(TARGET, DRAFT, vocabulary=6)
    engine.pair.sampler.host_reads_are_free = can_read
    plain, chain, tree = (reply(engine, "\0\1", k=k, limit=150, **settings) for k in (0, 3, "auto"))
    assert plain.ids == chain.ids == tree.ids
    assert sum(each.alternatives_won for each in rounds(tree)) > 10
    assert tree.stats.rounds < chain.stats.rounds


def test_a_second_guess_wins_and_the_trace_says_so(monkeypatch):
    always_branching(monkeypatch, k=3, most_nodes=3)
    engine = scripted(says("abcdefgh"), guesses("abXYZ", "ABcDE"))
    result = reply(engine, k="auto", limit=5, trace=True)
    assert result.origins[:4] == ["plain", "accepted", "accepted", "bonus"]
    second = rounds(result)[1]
    assert (second.drafted, second.accepted, second.alternatives, second.alternatives_won) == (3, 2, 3, 1)
    assert (second.stats.drafted, second.stats.accepted) == (3, 2)
    passed, won, bonus = (token.trace for token in second.tokens)
    assert passed.alternatives == (Alternative("B", "model", False, ord("B")),)
    assert (won.guess.text, won.guess.chance, won.rejected) == ("X", 0, "XY")
    assert won.alternatives == (Alternative("c", "model", True, ord("c")),)
    assert (bonus.guess, bonus.alternatives, bonus.rejected, bonus.target_top[0].text) == (None, (), "", "d")


def test_lookups_match_goes_on_where_the_chain_fails(monkeypatch):
    always_branching(monkeypatch, k=1)
    engine = scripted(says("abcdefgh abcdefgh."), guesses("!" * 30))
    result = reply(engine, k="auto", trace=True)
    longest = max(rounds(result), key=lambda each: each.accepted)
    assert "".join(token.text for token in longest.tokens) == "bcdefgh."
    assert longest.alternatives_won == 7 <= longest.drafted
    assert Alternative("h", "lookup", True, ord("h")) in longest.tokens[6].trace.alternatives


def test_a_fixed_k_and_no_tree_draft_one_chain(monkeypatch):
    always_branching(monkeypatch, k=3)
    engine = scripted(TARGET, DRAFT, vocabulary=6)
    for options in ({"k": 3}, {"k": "auto", "tree": False}):
        result = reply(engine, "\0\1", limit=30, **options)
        assert result.stats.drafted and not any(each.alternatives for each in rounds(result))


@pytest.mark.parametrize("room", range(1, 20))
def test_a_tree_stays_within_the_limit_and_the_context(monkeypatch, room):
    always_branching(monkeypatch, k=2)
    prompt = "\0\1\2\0\1\3\0\1"
    expected = reply(scripted(TARGET, vocabulary=6), prompt, limit=room).ids
    assert reply(scripted(TARGET, DRAFT, vocabulary=6), prompt, k="auto", limit=room).ids == expected
    assert reply(scripted(TARGET, DRAFT, len(prompt) + room, vocabulary=6), prompt, k="auto").ids == expected


def test_the_likeliest_nodes_come_first_and_after_their_parents():
    branches = [
        Branch(0, torch.tensor([10]), [0.5], "model"),  # 0.1 * 0.5
        Branch(1, torch.tensor([20, 21, 22]), [0.4, 0.9, 0.1], "lookup"),  # 0.45 * 0.4, and so on
        Branch(2, torch.tensor([30, 31]), [0.2, 1.0], "lookup"),  # 0.45 * 0.2; the second is too deep
    ]
    nodes = choose_nodes([0.9, 0.5], branches, BranchRates(), 3, len)
    expected = [(20, (0, 2)), (21, (0, 2, 3)), (30, (0, 1, 4)), (10, (5,))]
    assert [(int(node.token), node.lineage) for node in nodes] == expected


def test_the_chances_of_branches_are_learnt_from_the_rounds(monkeypatch):
    """The draft's second guess is never right, and its third always is."""
    monkeypatch.setattr(acceptance, "HOPELESS_ACCEPTANCE", 0)
    always_branching(monkeypatch, k=1, most_nodes=2)
    engine = scripted(says("c" * 90), guesses("a" * 90, "b" * 90, "c" * 90))
    engine.pair.sampler.host_reads_are_free = False
    for _ in range(4):
        reply(engine, k="auto", drafter="model")
    rates = engine.pair.chooser.policy().branch_rates
    second, third = (rates.chances(Branch(0, None, [share], "model"))[0] for share in USUAL_SHARES[:2])
    assert second < 0.1 and third > 0.5
    always_branching(monkeypatch, k=1, most_nodes=1)
    assert sum(each.alternatives_won for each in rounds(reply(engine, k="auto", drafter="model"))) > 40


def test_two_drafters_that_agree_share_a_row():
    leaf = Branch(0, torch.tensor([7]), [0.5], "model")
    (joined,) = merged([leaf, Branch(0, torch.tensor([7, 8]), [0.5, 0.6], "lookup")])
    assert (joined.tokens.tolist(), joined.chances) == ([7, 8], [0.75, 0.6])


def test_tree_must_be_true_or_false():
    with pytest.raises(DraftlightError, match="tree must be true or false, not 'no'"):
        Speculation(tree="no")
