"""A step may be cut into stages, each on its own backend, and may read embeddings in place of tokens."""

import random
from itertools import pairwise

import pytest
import torch

from draftlight_backend.backends.interface import NetworkPlan
from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.running.prompt_cache import PromptCache
from draftlight_backend.running.runner import Runner
from draftlight_backend.steps.interface import Pass
from draftlight_backend.steps.stage import GPU_SHAPES
from draftlight_backend.steps.step import Step
from draftlight_models.hub.sources import fetch_weights, locate
from draftlight_models.progress import ignore_progress
from draftlight_models.weights.assembly import load_transformer
from tests.backend.running.test_prompt_cache import words
from tests.support.backends import FLOAT32
from tests.support.checkpoints import write_checkpoint
from tests.support.families import GEMMA3, GEMMA4_E, QWEN35
from tests.support.pretend_gpu import StandInCapture

CONTEXT = 400
MODELS = {"llama": {}, "gemma3": GEMMA3, "qwen3.5": QWEN35}
GEMMA4 = GEMMA4_E | {"vocab_size_per_layer_input": 300}


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield


def step_of(model, backends, cuts=(), taps=()):
    source = locate(str(model), ignore_progress)
    fetch_weights([source], ignore_progress)
    spec, weights = source.reader.spec(), source.reader.weights()
    stages = []
    for backend, layers in zip(backends, pairwise([0, *cuts, len(spec.layers)]), strict=True):
        kernels = backend.kernels(NetworkPlan(spec, "none" if backend is FLOAT32 else "int8"))
        stages.append(backend.stage(load_transformer(weights, spec, kernels, stage=range(*layers)), CONTEXT))
    return Step(stages, CONTEXT, taps)


def scores_through_a_chat(step):
    """Gives the logits and taps of trees whose alternatives win, in two chats that take turns."""
    runner = Runner(step, CONTEXT, step.vocab_rows, PromptCache(step.cache, 1e9))
    chance = random.Random(0)
    chats = [words(chance, 150), words(chance, 70)]
    results = []
    for tokens in chats * 3:
        draft = words(chance, 4)
        results += [
            runner.score(tokens, draft=torch.tensor(draft), parents=[-1, -1, 1, 1]).logits,
            step.tapped[-5:],
        ]
        runner.commit([draft[1], draft[3]], [1, 3])
        tokens += [draft[1], draft[3], *words(chance, 1)]
    return results


@pytest.mark.parametrize("name", MODELS)
def test_a_stage_on_the_cpu_kernels_can_feed_one_in_graphs(name, tmp_path):
    model = write_checkpoint(tmp_path, **MODELS[name])
    direct = scores_through_a_chat(step_of(model, [NativeBackend(1), FLOAT32], [1], taps=(0,)))
    replayed = step_of(model, [NativeBackend(1), FLOAT32], [1], taps=(0,))
    replayed = replayed.in_shapes(GPU_SHAPES[0], capture := StandInCapture())
    torch.testing.assert_close(scores_through_a_chat(replayed), direct, rtol=0, atol=2e-3)
    exact = torch.cat(scores_through_a_chat(step_of(model, [FLOAT32], taps=(0,)))[::2])
    assert (torch.cat(direct[::2]) - exact).std() < 0.1 * exact.std() and capture.replays


def test_a_cut_between_layers_that_share_keys_is_refused(tmp_path):
    model = write_checkpoint(tmp_path, **GEMMA4)
    last = len(locate(str(model), ignore_progress).reader.spec().layers) - 1
    with pytest.raises(ValueError, match="share keys"):
        step_of(model, [FLOAT32, FLOAT32], [last])


@pytest.mark.parametrize("way", ["native", "eager", "graphs"])
def test_embeddings_take_the_place_of_tokens(pair, way):
    step = step_of(pair[0], [NativeBackend(1) if way == "native" else FLOAT32])
    if way == "graphs":
        step = step.in_shapes(GPU_SHAPES[0], StandInCapture())
    tokens, others = torch.arange(5, 11), torch.zeros(6, dtype=torch.int64)
    embeddings = step_of(pair[0], [FLOAT32]).network.embed(tokens)
    expected = step(Pass(tokens, 0, 6)).logits
    error = (step(Pass(others, 0, 6, embeddings=embeddings)).logits - expected).std()
    assert error <= (0.05 * expected.std() if way == "native" else 0)  # its own table is rounded
    assert (step(Pass(others, 0, 6)).logits - expected).std() > 0.5 * expected.std()
