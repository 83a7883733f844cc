"""A model that is split between devices must give what it gives whole. The CPU stands in for the cards."""

import random

import numpy as np
import pytest
import torch

from draftlight_backend.events import Round
from draftlight_backend.machine.findings import FastPath
from draftlight_backend.planning.split import Split
from draftlight_backend.running import expert_cache
from draftlight_backend.steps.offload import OffloadedPart
from draftlight_models.config.block_types import BLOCK_TYPES
from draftlight_models.kernels.cpu.packing import Packer
from draftlight_models.kernels.gpu import formats
from draftlight_models.kernels.gpu.panels import tiles_from_panels
from draftlight_models.kernels.gpu.tiles import store_tiles
from draftlight_models.weights.random import RandomWeights
from tests.backend.running.test_prompt_cache import words
from tests.support.backends import ON_CPU
from tests.support.checkpoints import SMALL
from tests.support.drafters import KINDS
from tests.support.families import MIXTURES, write_family
from tests.support.pretend_gpu import pretend_gpu
from tests.support.replies import always_branching, load, reply
from tests.support.splits import force_split

PROMPT = "the lazy dog jumps over the fox, " * 4
HOST = torch.device("cpu")


@torch.inference_mode()
def logits_through_chats(engine):
    """Scores trees whose alternatives win, in two chats that take turns."""
    runner = engine.pair.target
    chance = random.Random(0)
    results = []
    for tokens in [words(chance, 100), words(chance, 70)] * 2:
        draft = words(chance, 4)
        results.append(runner.score(tokens, draft=torch.tensor(draft), parents=[-1, -1, 1, 1]).logits)
        runner.commit([draft[1], draft[3]], [1, 3])
        tokens += [draft[1], draft[3], *words(chance, 1)]
    return torch.cat(results)


def splits_of(spec):
    count = len(spec.layers)
    splits = [Split((0,), range(count)), Split((0,), range(1))]
    if not spec.per_layer_width:
        splits += [Split((1,), range(1, count)), Split((0, 1), range(count))]
    if spec.experts:
        splits += [Split((0,), range(count), cached) for cached in (1, spec.experts.count - 1)]
    return splits


@pytest.mark.parametrize(
    "family",
    ["smollm2", "gemma3", "gemma4-e", "qwen3.5", *MIXTURES, pytest.param(SMALL, marks=pytest.mark.real)],
)
def test_with_both_sides_on_the_cpu_kernels_every_split_gives_the_same_bits(family, tmp_path, monkeypatch):
    model = SMALL if family == SMALL else write_family(tmp_path, family)
    whole = load(model, context=200)
    expected = logits_through_chats(whole)
    spec = whole.pair.target.step.network.spec
    for split in [Split((5, 13), range(9, 21))] if family == SMALL else splits_of(spec):
        force_split(monkeypatch, split)
        engine = load(model, context=200)
        step = engine.pair.target.step
        assert list(step.offload.parts) == list(split.offloaded) and len(step.stages) == len({0, *split.cuts})
        assert torch.equal(logits_through_chats(engine), expected), split


@pytest.mark.parametrize("kind", KINDS)
def test_each_trained_drafter_drafts_the_same_for_a_split_target(kind, tmp_path, monkeypatch):
    models = KINDS[kind][0](tmp_path)

    def drafts(engine):
        result = reply(engine, PROMPT, 3, "mtp" if kind == "mtp" else "model", limit=8, trace=True)
        return result.ids, result.drafts, [token.trace.guess for token in result.tokens]

    whole = load(*models, context=200)
    spec = whole.pair.target.step.network.spec
    cut = 0 if spec.per_layer_width else 1
    force_split(monkeypatch, Split((cut,), range(cut, len(spec.layers))))
    assert drafts(load(*models, context=200)) == drafts(whole) and any(drafts(whole)[1])


def held_by(engine):
    return [set(part.held) for part in engine.pair.target.step.offload.parts.values()]


def test_the_most_used_experts_move_to_the_card_and_are_there_at_the_next_start(tmp_path, monkeypatch):
    model = write_family(tmp_path, "gpt-oss")
    expected = reply(load(model), PROMPT, limit=12).ids
    monkeypatch.setattr(expert_cache, "MARGIN", 1)
    monkeypatch.setattr(expert_cache, "ROUNDS_BETWEEN_UPDATES", 1)
    force_split(monkeypatch, Split((0,), range(2), 2))
    engine = load(model)
    cache = engine.pair.expert_cache
    assert held_by(engine) == [{0, 1}] * 2 and not cache.counts.any()

    result = reply(engine, PROMPT, limit=12)
    assert result.ids == expected and held_by(engine) != [{0, 1}] * 2
    active = engine.pair.target.step.network.spec.experts.active
    assert cache.counts[0].sum() == pytest.approx(active * (len(result.prompt_ids) + 11), rel=0.01)
    again = load(model)
    for counts, held in zip(cache.counts, held_by(again), strict=False):
        assert sorted(counts[list(held)]) == sorted(counts)[-2:]
    assert reply(again, PROMPT, limit=12).ids == expected

    for damaged in (b"short", np.full_like(cache.counts, np.nan).tobytes()):
        cache._path.write_bytes(damaged)
        assert held_by(load(model)) == [{0, 1}] * 2


def test_a_round_replays_graphs_and_gives_the_cpu_only_its_real_rows(pair, monkeypatch):
    capture = pretend_gpu(monkeypatch)
    force_split(monkeypatch, Split((0,), range(2)))
    engine = load(*pair)
    assert (
        engine.info.path.startswith("Pretend GPU and CPU")
        and FastPath.GRAPHS in engine.pair.fast_paths.active
    )
    plain = reply(engine, "a b", limit=12)
    rows = []
    for part in engine.pair.target.step.offload.parts.values():
        run = part._program.run
        monkeypatch.setattr(part._program, "run", lambda count, run=run: rows.append(count) or run(count))
    monkeypatch.setattr(OffloadedPart, "send", lambda *_: pytest.fail("a pass ran outside its graphs"))
    replays = capture.replays
    result = reply(engine, "a b", 4, "model", limit=12)
    rounds = [each for each in result.events if isinstance(each, Round)]
    assert result.ids == plain.ids and capture.replays > replays
    assert rows == [1 + each.drafted for each in rounds for _ in range(2)] and 5 in rows
    assert all(0 < each.host_s < each.verify_s for each in rounds)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_the_card_borrows_the_very_numbers_of_the_cpus_panels(name, monkeypatch):
    monkeypatch.setattr(formats, "CHUNK_VALUES", 128 * 512)
    blocks = RandomWeights(HOST).blocks(name, 192, 512)
    (segment,) = Packer(ON_CPU[0].pool).pack([blocks], [""])
    expected = store_tiles(name, blocks, HOST, torch.float32)
    torch.testing.assert_close(tiles_from_panels(segment, HOST).tensors, expected.tensors, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_states_and_rings_follow_trees_across_the_cpu_and_two_cards(family, tmp_path, monkeypatch):
    pretend_gpu(monkeypatch)
    force_split(monkeypatch, Split((1, 2), range(2, 3)))
    engine = load(*(write_family(tmp_path / f"{noise}", family, noise=noise) for noise in (0, 0.2)))
    plain = [reply(engine, prompt, limit=16).ids for prompt in (PROMPT, "a b")]
    always_branching(monkeypatch, k=2, most_nodes=6)
    results = [reply(engine, prompt, "auto", limit=16) for prompt in (PROMPT, "a b")]
    assert [each.ids for each in results] == plain and results[0].stats.accepted
