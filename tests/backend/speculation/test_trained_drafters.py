"""A wrong drafter would leave the text as it is, so these compare its logits, on generated weights."""

import itertools
from collections import Counter
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from scipy.stats import chisquare

from draftlight_backend.loading import checking
from draftlight_backend.loading.checking import FoundModel
from draftlight_backend.machine.findings import FastPath
from draftlight_backend.requests import Sampling, Speculation, Steering
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.speculation.decode import decode
from draftlight_backend.speculation.drafters import shortlist, trained
from draftlight_backend.speculation.outcome import Outcome
from draftlight_models.hub.sources import locate
from draftlight_models.kernels.gpu.formats import FormatSet
from draftlight_models.kernels.gpu.tiles import TILES
from draftlight_models.text.message import Message
from tests.support.drafters import KINDS, with_states
from tests.support.gguf_files import write_gguf
from tests.support.pretend_gpu import pretend_gpu
from tests.support.replies import Reply, always_branching, load, reply, request
from tests.support.steered_drafts import PROMPT, K, listened, steered, worst_error

MAIN_KINDS = ["mtp", "assistant", "dflash", "dspark"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda kind: KINDS[kind][0](tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="module")
def oracles(folders):
    return cache(lambda kind: KINDS[kind][1](*folders(kind)))


@pytest.mark.parametrize("way", ["eager", "native", "graphs"])
@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_the_oracle_through_rejections_and_full_acceptances(
    folders, oracles, monkeypatch, kind, way
):
    capture = pretend_gpu(monkeypatch) if way == "graphs" else None
    engine = load(*folders(kind), quant="int8" if way == "native" else "none", context=200)
    heard = listened(engine)
    result, rounds = steered(engine, monkeypatch)
    assert {"bonus", "resampled"} <= set(result.origins) and len(rounds) >= 5
    # A random DeltaNet magnifies int8's errors, so there the oracle starts from our target's own states.
    with with_states(
        oracles(kind), engine.pair.drafters[-1].step.network.spec.taps if way == "native" else (), heard
    ):
        assert worst_error(rounds, oracles(kind)) < (0.12 if way == "native" else 1e-3)
    if capture:
        assert FastPath.GRAPHS in engine.pair.fast_paths.active
        graphs = [len(each._replayer._replays) for each in engine.pair.drafters[-1].step.executors.values()]
        assert all(graphs)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_a_long_prompt_and_a_winning_alternative_reach_the_drafter(folders, oracles, monkeypatch, kind):
    """The prompt outgrows both the backlog and Gemma's ring, and lookup's branches move slots about."""
    monkeypatch.setattr(trained, "MOST_UNREAD", 40)
    engine = load(*folders(kind), quant="none", context=400)
    always_branching(monkeypatch, k=2)
    drafter = engine.pair.drafters[-1]
    own_branches = drafter.branches

    def with_the_right_one(tokens, chain, is_own, can_read):
        first = next(own_branches(tokens, chain, is_own, can_read))
        return [first._replace(tokens=(chain.tokens[:1] - 1) % 300)]

    monkeypatch.setattr(drafter, "branches", with_the_right_one)
    result, rounds = steered(engine, monkeypatch, PROMPT * 4, right=(0, 2), k="auto", limit=10)
    assert len(result.prompt_ids) > 150
    assert any(getattr(event, "alternatives_won", 0) for event in result.events)
    assert worst_error(rounds, oracles(kind)) < 1e-3


@pytest.mark.parametrize(("kind", "quant", "limit"), [("F32", "none", 1e-3), ("Q8_0", "auto", 0.12)])
def test_the_head_in_a_gguf_file_matches_the_oracle(
    folders, oracles, monkeypatch, tmp_path, kind, quant, limit
):
    engine = load(write_gguf(folders("mtp")[0], tmp_path / "tiny.gguf", kind), quant=quant, context=200)
    heard = listened(engine)
    _, rounds = steered(engine, monkeypatch, limit=10)
    with with_states(oracles("mtp"), [-1], heard):
        assert worst_error(rounds, oracles("mtp")) < limit


def test_dsparks_confidence_is_its_heads(folders, oracles, monkeypatch):
    engine = load(*folders("dspark"), quant="none", context=200)
    always_branching(monkeypatch, k=K, most_nodes=0)
    heard = []
    monkeypatch.setattr(
        type(engine.pair.chooser.policy()), "should_continue", lambda _, c: not heard.append(c)
    )
    _, [(tokens, drafted, _), *_] = steered(engine, monkeypatch, k="auto", limit=8)
    oracles("dspark")(tokens, drafted)
    torch.testing.assert_close(torch.tensor(heard[:K]), oracles("dspark").confidences, atol=1e-4, rtol=0)


def test_a_shortlist_leaves_out_part_of_the_head_and_changes_no_other_logit(folders, monkeypatch):
    def first_row(engine):
        return steered(engine, monkeypatch, "!", limit=4)[1][0][2][0]

    whole = first_row(load(*folders("mtp"), quant="int8", context=200))
    monkeypatch.setattr(shortlist, "LEAST_FREQUENT", 96)
    monkeypatch.setattr(shortlist, "MOST_MISSES", 1)
    listed = first_row(load(*folders("mtp"), quant="int8", context=200))
    kept = listed.isfinite()
    assert kept[:96].all() and kept[96:].any() and not kept.all()
    assert torch.equal(listed[kept], whole[kept])


def test_a_table_is_shared_only_if_it_equals_the_targets(folders):
    pair = load(*folders("dspark"), quant="none").pair
    own, target = pair.drafters[-1].step.network, pair.target.step.network
    assert own.embedding is target.embedding and own.head is not target.head
    assert own.spec.own_tables == 2  # the estimate cannot know that one is a copy


@pytest.mark.parametrize(("kind", "tables"), [("dflash", 0), ("dspark", 2)])
def test_a_drafters_own_tables_are_counted_before_it_is_downloaded(folders, kind, tables):
    folder = folders(kind)[1]
    size = sum(2 * tensor.numel() for tensor in load_file(folder / "model.safetensors").values())
    source = SimpleNamespace(missing_weights=lambda: [SimpleNamespace(size=size)])
    assert checking._own_tables(source, locate(str(folder), print).reader.spec()) == tables


@pytest.mark.parametrize("kind", ["mtp", "assistant", "dflash"])
def test_it_drafts_on_after_plain_turns_and_chat_switches(folders, monkeypatch, kind):
    """The target restores a chat without reading it, so the drafter must make do with what it then hears."""
    monkeypatch.setattr(trained, "MOST_UNREAD", 40)
    engine = load(*folders(kind), context=500)
    first = [Message("user", PROMPT * 3)]
    second = [*first, Message("assistant", "yes"), Message("user", "and?")]
    for chat, k in [(first, 0), (second, 3), ("other", 3), (second, 3), (first, 3), (first, "auto")]:
        result = reply(engine, chat, k=k, drafter="mtp" if kind == "mtp" else "model", limit=8)
        assert result.notices == [] and (k != 3 or max(result.drafts) == 3)
        assert result.ids == reply(engine, chat, limit=8).ids


@pytest.mark.parametrize("kind", ["mtp", "assistant", "dflash"])
def test_it_drafts_on_when_it_loses_every_state_within_a_reply(folders, kind):
    """That happens when the pair is timed again, and the target then restores the chat."""
    engine = load(*folders(kind), context=64)
    events = []
    for event in engine.reply(
        request(limit=6), Steering(Speculation(2, "mtp" if kind == "mtp" else "model"))
    ):
        events.append(event)
        engine.pair.drafters[-1].forget()
    assert Reply(events).ids == reply(engine, limit=6).ids and max(Reply(events).drafts) == 2


def test_plain_decoding_runs_no_drafter(folders, monkeypatch):
    monkeypatch.setattr(trained, "MOST_UNREAD", 40)
    engine = load(*folders("dflash"), context=500)
    monkeypatch.setattr(engine.pair.drafters[-1].step, "executors", {})
    assert len(reply(engine, PROMPT * 3, limit=50).ids) == 50


def test_a_head_and_a_block_drafter_are_loaded_together_and_read_their_own_layers(
    folders, oracles, monkeypatch
):
    engine = load(folders("mtp")[0], folders("dflash")[1], quant="none", context=200)
    assert engine.info.drafters == ("lookup", "dflash", "mtp")
    assert worst_error(steered(engine, monkeypatch, limit=8)[1], oracles("mtp")) < 1e-3
    engine.pair.drafters.reverse()
    engine.pair.drafters.append(engine.pair.drafters.pop(1))
    assert worst_error(steered(engine, monkeypatch, limit=8)[1], oracles("dflash")) < 1e-3


@torch.inference_mode()
def test_it_goes_on_when_the_graphs_fail(folders, oracles, monkeypatch):
    pretend_gpu(monkeypatch)
    engine = load(*folders("dflash"), quant="none", context=200)
    engine.pair.fast_paths.turn_off(FastPath.GRAPHS, RuntimeError("a test"))
    assert worst_error(steered(engine, monkeypatch, limit=8)[1], oracles("dflash")) < 1e-3


@pytest.mark.parametrize("device", ["pretend", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["mtp", "assistant-clusters", "dspark"])
def test_on_a_gpu_a_quantised_drafter_is_replayed_with_one_host_read_a_round(
    folders, monkeypatch, kind, device
):
    if device == "pretend":
        pretend_gpu(monkeypatch, built_in=FormatSet(TILES, ("int8",)))
    engine = load(*folders(kind), device=device.replace("pretend", "cpu"), quant="int8", context=64)
    assert FastPath.GRAPHS in engine.pair.fast_paths.active
    reads = []
    for name in ("tolist", "item", "numpy", "__float__", "__int__", "__bool__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda tensor, read=read: reads.append(read) or read(tensor))
    for routine in engine.pair.drafters[-1].step.executors.values():
        monkeypatch.setattr(
            routine, "routine", routine.routine._replace(function=None)
        )  # so only what was captured at load can run
    result = reply(engine, k=3, drafter="mtp" if kind == "mtp" else "model", limit=6)
    assert (result.notices, max(result.drafts), len(reads)) == ([], 3, len(result.drafts))


TOKENS, LENGTH, START = 3, 4, [0, 1, 2, 1]


@torch.inference_mode()
def fit(pair, samples):
    """The chi-square p-value of whole replies against the target, and how many tokens had each origin."""
    steering = Steering(Speculation(2, "mtp" if pair.drafters[-1].name == "mtp" else "model", "exact"))
    replies = Counter()
    origins = Counter()
    for seed in range(samples):
        events = decode(pair, START, LENGTH, Sampling(temperature=1.5, seed=seed), steering)
        outcomes = [event for event in events if isinstance(event, Outcome)]
        replies[tuple(token for outcome in outcomes for token in outcome.judgement.committed)[1:]] += 1
        origins.update(origin for outcome in outcomes for origin in outcome.origins)

    @cache
    def chance(ids):
        if not ids:
            return 1.0
        q = (pair.target.score([*START, *ids[:-1]]).logits[0] / 1.5).softmax(-1)
        return chance(ids[:-1]) * float(q[ids[-1]])

    cells = [  # the first token is never drafted, so it is summed over
        (replies[ids], samples * sum(chance((first, *ids)) for first in range(TOKENS)))
        for ids in itertools.product(range(TOKENS), repeat=LENGTH - 1)
    ]
    rare = [sum(column) for column in zip(*(cell for cell in cells if cell[1] < 5), strict=True)]
    observed, expected = zip(*(cell for cell in cells if cell[1] >= 5), *filter(None, [rare]), strict=True)
    return chisquare(observed, expected, sum_check=False).pvalue, origins


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_samples_follow_the_target_but_not_if_p_is_misreported(folders, monkeypatch, kind):
    monkeypatch.setattr(FoundModel, "vocabulary", TOKENS)
    pair = load(*folders(kind), quant="int8", context=64).pair
    p_value, origins = fit(pair, 300)
    assert p_value > 0.01
    assert min(origins[origin] for origin in ("accepted", "resampled", "bonus")) > 20

    draw = Sampler.draw_draft_token  # from here on, the token is not drawn from the p that goes with it
    monkeypatch.setattr(
        Sampler,
        "draw_draft_token",
        lambda self, logits, index: draw(self, logits, index).fill_(logits.argmin()),
    )
    assert fit(pair, 120)[0] < 1e-4
