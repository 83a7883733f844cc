"""A pass may be a tree. Each node scores as its own chain would, and any path can be committed."""

import random

import pytest
import torch

from draftlight_backend.steps.interface import ROOT, Pass
from tests.support.checkpoints import write_checkpoint
from tests.support.families import GEMMA4_E, MISTRAL, QWEN35
from tests.support.pretend_gpu import pretend_gpu
from tests.support.replies import load

# On the CPU kernels a node gets the very bits of its chain.
TOLERANCES = {"native": 0, "eager": 1e-4, "static": 1e-4}


MODELS = {
    "whole": {},
    "sliding": MISTRAL | {"sliding_window": 3},
    "mixed": GEMMA4_E | {"sliding_window": 3, "vocab_size_per_layer_input": 300},
    "recurrent": QWEN35,
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), **MODELS[request.param])


def target_of(model, step, monkeypatch):
    if step == "static":
        pretend_gpu(monkeypatch)
    return load(model, quant="int8" if step == "native" else "none", threads=1).pair.target


def path_to(node, parents):
    return [] if node == ROOT else [*path_to(parents[node], parents), node]


def assert_close(actual, expected, step):
    assert (actual - expected).abs().max() <= TOLERANCES[step] * expected.std()


@pytest.mark.parametrize("step", TOLERANCES)
@torch.inference_mode()
def test_a_tree_scores_like_its_chains_and_a_committed_path_goes_on_like_one(model, step, monkeypatch):
    runner = target_of(model, step, monkeypatch)
    cold = target_of(model, step, monkeypatch)
    chance = random.Random(0)
    tokens = chance.choices(range(256), k=90)
    for _ in range(5):
        draft = chance.choices(range(256), k=12)
        parents = [chance.randrange(max(node - 4, ROOT), node) for node in range(len(draft))]
        scores = runner.score(tokens, draft=torch.tensor(draft), parents=parents)
        for node in range(ROOT, len(draft)):
            cold.invalidate()
            expected = cold.score(tokens + [draft[each] for each in path_to(node, parents)])
            assert_close(scores.logits[node + 1], expected.logits[0], step)
            assert_close(scores.hidden[node + 1], expected.hidden[0], step)

        path = path_to(chance.randrange(len(draft)), parents)
        accepted = [draft[node] for node in path]
        runner.commit(accepted, path)
        tokens = [*tokens, *accepted, chance.randrange(256)]
        assert runner.num_uncached(tokens) == 1


@torch.inference_mode()
def test_the_hidden_states_are_what_the_head_reads_and_outlive_the_next_pass(pair):
    exact = load(pair[0], quant="none").pair.target
    native = load(pair[0], quant="int8").pair.target
    expected = exact.score([5, 6, 7], rows=2)
    scores = native.score([5, 6, 7], rows=2)
    native.score([9, 9, 9], rows=2)
    assert torch.equal(exact.step.network.logits(expected.hidden), expected.logits)
    assert (scores.hidden - expected.hidden).abs().max() < 0.2 * expected.hidden.std()


@torch.inference_mode()
def test_a_restricted_head_gives_the_same_bits_for_its_panels_and_rules_out_the_rest(pair):
    runner = load(pair[0], quant="int8").pair.target
    whole = runner.score([5, 6, 7], rows=2).logits
    for first, others, scored in [(20, {100, 10**6}, [*range(32), *range(96, 112)]), (0, [], range(16))]:
        runner.step.head_filter.restrict(first, others)
        expected = torch.full_like(whole, -torch.inf)
        expected[:, scored] = whole[:, scored]
        assert torch.equal(runner.score([5, 6, 7], rows=2).logits, expected)
    runner.step.head_filter.restrict(runner.step.vocab_rows)
    assert torch.equal(runner.score([5, 6, 7], rows=2).logits, whole)


def test_siblings_share_a_position_and_do_not_see_each_other():
    forward = Pass(torch.arange(4), start=2, num_scored=4, parents=[ROOT, 0, 0, 2])
    assert forward.positions == [2, 3, 3, 4]
    rows = ["".join("x" if seen else "." for seen in row) for row in forward.attention_mask(None)]
    assert rows == ["xxx...", "xxxx..", "xxx.x.", "xxx.xx"]


@pytest.mark.parametrize("parents", [[0, 0], [ROOT, 1], [ROOT, -2], [ROOT]])
def test_a_pass_that_is_no_tree_is_refused(parents):
    with pytest.raises(ValueError):
        Pass(torch.arange(2), 0, 1, parents)
