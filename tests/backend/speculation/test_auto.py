"""`-k auto`, on scripted models that advance a pretend clock by what their passes would cost."""

import random
import statistics
import time
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from draftlight_backend.events import Round
from draftlight_backend.planning.costs import DraftCosts
from draftlight_backend.requests import Sampling, Speculation
from draftlight_backend.sampling.probabilities import point_masses
from draftlight_backend.sampling.verify import Draft
from draftlight_backend.speculation.decode import calibrate
from draftlight_backend.speculation.drafters.interface import Drafter, Offer
from draftlight_models.errors import DraftlightError
from tests.support.replies import VOCABULARY, ScriptedStep, certain, reply, scripted

TEXT = random.Random(0).choices(range(128), k=4000)  # too random for lookup
LENGTH = 300


def like_a_cpu(rows):
    return max(0.058, 0.01 + 0.01 * rows)


def writer(tokens):
    return certain(TEXT[len(tokens)])


def guesser(is_right, confidence=lambda right: 0.75):
    def logits(tokens):
        right = is_right(len(tokens))
        share = confidence(right)
        shares = torch.full([VOCABULARY], (1 - share) / (VOCABULARY - 1))
        shares[TEXT[len(tokens)] + (not right)] = share
        return shares.log()

    return logits


def right_with(chance):
    return lambda position: random.Random(position).random() < chance


@pytest.fixture
def machine(monkeypatch):
    state, step = SimpleNamespace(now=0.0, verify=like_a_cpu, draft=0.005), ScriptedStep.__call__
    state.slowdown = lambda is_target, rows: 1

    def charged(self, forward):
        rows = len(forward.tokens)
        is_target = self is state.engine.pair.target.step
        seconds = state.verify(rows) if is_target else max(state.draft, 0.0008 * rows)
        state.now += seconds * state.slowdown(is_target, rows)
        return step(self, forward)

    def load(draft, target=writer):
        state.engine = scripted(target, draft, context=4000)
        return state.engine

    monkeypatch.setattr(ScriptedStep, "__call__", charged)
    monkeypatch.setattr(time, "perf_counter", lambda: state.now)
    state.load = load
    return state


def speed(engine, k, **options):
    result = reply(engine, k=k, **{"limit": LENGTH, **options})
    assert result.ids == TEXT[len(result.prompt_ids) :][: len(result.ids)]
    return result.stats.decode_tok_s


@pytest.mark.parametrize("acceptance", [0.3, 0.6, 0.8, 0.97])
def test_it_comes_close_to_the_best_fixed_k_whatever_that_is(machine, acceptance):
    engine = machine.load(guesser(right_with(acceptance)))
    best = max(speed(engine, k, drafter="model") for k in (0, 1, 2, 3, 4, 6, 12))
    assert speed(engine, "auto") > 0.93 * best


def test_the_drafts_confidence_lets_it_beat_every_fixed_k(machine):
    engine = machine.load(guesser(right_with(0.75), confidence=lambda right: 0.99 if right else 0.15))
    assert speed(engine, "auto") > 1.1 * max(speed(engine, k) for k in range(1, 7))


@pytest.mark.parametrize(("row_s", "least", "most"), [(0.001, 1.15, 2), (0.04, 0.98, 1.05)])
def test_a_tree_gains_where_rows_are_cheap_and_loses_nothing_where_they_are_not(machine, row_s, least, most):
    def torn_between_two(tokens):
        right = TEXT[len(tokens)]
        first, second = (right, right + 1) if right_with(0.6)(len(tokens)) else (right + 1, right)
        return certain(first) + 0.99 * certain(second)

    machine.verify = lambda rows: 0.058 + row_s * rows
    chain, tree = (speed(machine.load(torn_between_two), "auto", tree=tree) for tree in (False, True))
    assert least < tree / chain < most


def test_a_draft_that_turns_useless_costs_little_and_is_taken_up_again_when_it_recovers(machine):
    engine = machine.load(guesser(lambda position: not 50 < position < 1000))
    assert speed(engine, "auto", limit=900, drafter="model") > 0.96 * speed(engine, 0, limit=20)
    result = reply(engine, k="auto", limit=1300, drafter="model")
    assert statistics.mean(result.drafts[200:900]) < 0.15 and statistics.mean(result.drafts[-10:]) > 3
    assert result.notices == []


def test_it_stops_reading_prompts_with_a_draft_that_has_turned_useless(machine):
    engine = machine.load(guesser(lambda position: position < 30))
    reply(engine, k="auto", limit=LENGTH, drafter="model")
    before = engine.pair.draft.step.rows_read
    reply(engine, "x" * 1000, k="auto", limit=10)
    assert engine.pair.draft.step.rows_read == before


def test_it_gives_up_on_a_draft_that_never_works_and_says_so_once(machine):
    engine = machine.load(guesser(lambda position: False))
    (notice,) = reply(engine, k="auto", limit=LENGTH).notices
    assert "accepted 0 of the first 24 tokens from the model drafter, so auto has stopped" in notice
    before = engine.pair.draft.step.rows_read
    assert reply(engine, k="auto", limit=LENGTH).notices == []
    assert engine.pair.draft.step.rows_read == before
    assert max(reply(engine, k=3, limit=9).drafts) == 3


BUSY_SPELLS = {
    "throughout": lambda is_target, rows: 5,
    "long passes": lambda is_target, rows: 6 if is_target and rows > 2 else 1,
    "all drafted passes": lambda is_target, rows: 4 if is_target and rows > 1 else 1,
    "the draft": lambda is_target, rows: 1 if is_target else 40,
    "by fits": lambda is_target, rows: random.Random(rows).choice([1, 3, 9]),
}


@pytest.mark.parametrize("rounds_busy", [0, 12])
@pytest.mark.parametrize("slowdown", BUSY_SPELLS.values(), ids=BUSY_SPELLS)
def test_a_pair_that_was_timed_on_a_busy_machine_finds_its_speed_within_one_reply(
    machine, slowdown, rounds_busy
):
    draft = guesser(right_with(0.85))
    usual = speed(machine.load(draft), "auto")
    quiet, machine.slowdown = machine.slowdown, slowdown
    engine = machine.load(draft)
    calibrate(engine.pair)
    reply(engine, k="auto", limit=1 + rounds_busy)
    machine.slowdown = quiet
    assert speed(engine, "auto") > 0.88 * usual


class Priced(Drafter):
    """A drafter that is right by chance, and advances the clock by the costs that it reports."""

    def __init__(self, machine, name, chance, costs, max_length=16):
        self.machine, self.name, self.costs, self.max_length = machine, name, costs, max_length
        self.is_right = right_with(chance)
        self.num_read = 0

    def measure_costs(self):
        return self.costs

    def begin_reply(self, prompt, chat):
        self.num_read = 0

    def offer(self, tokens):
        return Offer(self, 0.7, num_uncached=len(tokens) - self.num_read, max_length=self.max_length)

    def prefill(self, tokens):
        self.machine.now += self.costs.backlog_seconds(len(tokens) - self.num_read)
        self.num_read = len(tokens)
        return ()

    def propose(self, tokens, k, sampler, should_continue):
        assert k <= self.max_length
        drafted = []
        for position in range(len(tokens), len(tokens) + k):
            drafted.append(TEXT[position] + (not self.is_right(position)))
            if should_continue and not should_continue(0.7):
                break
        self.machine.now += self.costs.seconds(len(drafted), len(tokens) - self.num_read)
        self.num_read = len(tokens)
        return Draft(torch.tensor(drafted), point_masses(torch.tensor(drafted), sampler.vocabulary))


STEPS = DraftCosts(step_s=0.012, read_s=0.001)
BLOCK = DraftCosts(step_s=0.0002, read_s=0.0005, block_s=0.015, reads_hidden_states=True)
RIVALS = {
    "a block's cost does not grow": [(0.85, BLOCK), (0.85, STEPS)],
    "a dear block": [(0.85, STEPS), (0.85, BLOCK._replace(block_s=0.12))],
    "a dear catch-up": [(0.85, STEPS), (0.85, BLOCK._replace(read_s=0.02))],
    "the dearer is far more often right": [(0.95, STEPS), (0.4, BLOCK), (0.0, STEPS.scaled(0.1))],
}


@pytest.mark.parametrize("rivals", RIVALS.values(), ids=RIVALS)
def test_it_finds_the_best_of_several_drafters(machine, rivals):
    def run(count):
        engine = machine.load(None)
        drafters = [Priced(machine, f"drafter {n}", *rival, 7) for n, rival in enumerate(rivals[:count])]
        engine.pair.drafters += reversed(drafters)
        return reply(engine, k="auto", limit=900)

    best_alone, together = run(1), run(len(rivals))
    used = Counter(event.drafter for event in together.events if isinstance(event, Round))
    assert used["drafter 0"] > 0.8 * used.total()
    assert together.stats.decode_tok_s > 0.92 * best_alone.stats.decode_tok_s


def test_a_fixed_k_is_cut_to_a_drafters_block(machine):
    engine = machine.load(None)
    engine.pair.drafters.append(Priced(machine, "block", 0.9, BLOCK, max_length=3))
    assert max(reply(engine, k=8, limit=40).drafts) == 3


def test_it_never_drafts_much_where_each_row_costs_a_pass(machine):
    machine.verify = lambda rows: 0.058 * rows
    engine = machine.load(guesser(right_with(0.9)))
    assert speed(engine, "auto") > 0.97 * speed(engine, 0) > speed(engine, 3)


def test_it_goes_to_0_while_verifying_is_slow_and_comes_back(machine):
    engine = machine.load(guesser(right_with(0.9)))
    assert statistics.mean(reply(engine, k="auto", limit=100).drafts) > 2
    machine.verify = lambda rows: 0.058 * rows
    assert statistics.mean(reply(engine, k="auto", limit=900).drafts[-200:]) < 0.1
    machine.verify = like_a_cpu
    assert statistics.mean(reply(engine, k="auto", limit=1500).drafts[-50:]) > 2


@pytest.mark.parametrize(("k", "least_longest"), [("auto", 8), (3, 3)])
def test_a_quotation_is_drafted_by_lookup_and_the_rest_by_the_model(machine, k, least_longest):
    script = [*TEXT[:300], *TEXT[20:170], *TEXT[300:400]]
    engine = machine.load(
        lambda tokens: certain(script[len(tokens)] + (len(tokens) % 5 == 0)),
        lambda tokens: certain(script[len(tokens)]),
    )
    events = reply(engine, bytes(script[:250]).decode(), k=k, limit=290).events
    rounds = [event for event in events if isinstance(event, Round) and event.drafted]
    quoting = [each for each in rounds if 80 < each.stats.tokens < 195]
    assert {each.drafter for each in quoting} == {"lookup"}
    assert max(each.drafted for each in quoting) >= least_longest
    assert {each.drafter for each in rounds if not 50 < each.stats.tokens < 220} == {"model"}
    assert k == "auto" or {each.drafted for each in rounds[:-1]} == {k}


def test_a_seed_means_the_coupled_rule_unless_another_is_named():
    seeded = Sampling(seed=0)
    cases = [(Speculation(), seeded), (Speculation(), Sampling()), (Speculation(0), seeded)]
    assert [s.with_rule(sampling).rule for s, sampling in cases] == ["coupled", "exact", "coupled"]
    assert Speculation(rule="exact").with_rule(seeded).rule == "exact"


@pytest.mark.parametrize("k", ["fast", 17, -1, 2.5, True, None, [1]])
def test_a_bad_k_is_named(k):
    with pytest.raises(DraftlightError, match="k must be auto or a whole number from 0 to 16"):
        Speculation(k)
