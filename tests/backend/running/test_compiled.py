"""The steps that a GPU runs, compiled here for the CPU."""

import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters

from draftlight_backend.running.steps.eager import EagerStep
from draftlight_backend.running.steps.static import ROW_COUNTS
from draftlight_models.config.shapes import SHAPES
from draftlight_models.kernels.gpu.quantised import QuantisedKernels
from draftlight_models.kernels.kv_cache import causal_placement
from draftlight_models.network.transformer import run_layer
from draftlight_models.weights.checkpoint import RandomWeights, load_transformer
from tests.support.pretend_gpu import pretend_gpu
from tests.support.processes import wait_for
from tests.support.replies import load, reply


@pytest.fixture(scope="module")
def compiled(pair):
    return load(*pair, quant="none", compile=True, context=96)


@pytest.mark.parametrize("k", [0, 1, 4, 8, 16])
@pytest.mark.parametrize("drafter", ["model", "lookup"])
def test_compiled_replies_equal_eager_ones_and_compile_nothing_more(pair, compiled, k, drafter):
    eager, prompt = load(*pair, quant="none", context=96), "the lazy dog " * (k % 5 + 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        result = reply(compiled, prompt, k=k, drafter=drafter)  # to the very end of the context
    assert result.stats.compiled, compiled.info.notices
    assert result.tokens == reply(eager, prompt, k=k, drafter=drafter).tokens


def test_every_decode_pass_is_compiled(compiled, monkeypatch):
    reply(compiled, "again", k=3, limit=2)  # the prompt is read eagerly, and now cached
    monkeypatch.setattr(
        type(compiled.pair.target.step.eager), "__call__", lambda *_: pytest.fail("an eager pass")
    )
    assert "bonus" in reply(compiled, "again", k=2, drafter="model", limit=40).origins


def test_without_a_compiler_it_falls_back_and_says_so(pair, tmp_path):
    script = (
        "import sys; from tests.support.replies import load, reply;"
        "engine = load(sys.argv[1], quant='none', compile=True); result = reply(engine, limit=5);"
        "print(result.stats.compiled, len(result.ids), *engine.info.notices)"
    )
    changes = {
        "CXX": "no-such-compiler",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    output = subprocess.check_output(
        [sys.executable, "-c", script, pair[0]], env=os.environ | changes, text=True
    )
    assert output.startswith("False 5 Running uncompiled") and "C++ compiler" in output


def test_chat_goes_on_while_a_child_compiles_and_then_nothing_compiles_again(pair, monkeypatch):
    pretend_gpu(monkeypatch, capture=lambda work: work)
    engine, progress = load(*pair, context=512), []
    uncompiled = reply(engine, "the lazy dog", k=3, limit=20)
    assert engine.info.compiling and not uncompiled.stats.compiled
    counters.clear()

    def advance():
        progress.append(engine.info.compiling.done)
        engine.advance_compiling()
        if progress[-1] > 6:  # replies between the last steps must not be harmed by them
            assert reply(engine, "the lazy dog", k=3, limit=20).tokens == uncompiled.tokens
        return not engine.info.compiling

    wait_for(advance, seconds=600)
    assert engine.info.compiled, engine.info.notices
    assert progress == sorted(progress) and len(set(progress)) > 6
    shapes = sum(map(len, ROW_COUNTS))
    assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (shapes, {})
    assert (counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"]) == (
        shapes,
        0,
    )

    with torch.compiler.set_stance("fail_on_recompile"):
        for number in range(100):
            result = reply(
                engine, "x" * (1 + number * 4), k=number % 17, limit=19, temperature=number / 50, seed=0
            )
            assert result.stats.compiled and not result.notices


def test_compiling_can_be_skipped(pair, monkeypatch):
    children, start = [], subprocess.Popen
    pretend_gpu(monkeypatch)
    engine = load(*pair)
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1])
    engine.advance_compiling()
    engine.advance_compiling(skip=True)
    assert (engine.info.compiling, engine.info.notices) == (
        None,
        ("Running uncompiled: compiling was skipped.",),
    )
    assert children[0].wait(60) != 0 and len(reply(engine, k=2, limit=5).ids) == 5


def test_a_child_that_cannot_compile_is_reported(pair, monkeypatch, tmp_path):
    pretend_gpu(monkeypatch)
    engine = load(*pair)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    wait_for(lambda: engine.advance_compiling() or not engine.info.compiling)
    assert not engine.info.compiled and "C++ compiler" in engine.info.notices[0]


@pytest.mark.parametrize("bits", [8, 4])
@torch.inference_mode()
def test_the_triton_operator_traces_without_a_graph_break(bits):
    kernel = pytest.importorskip("draftlight_models.kernels.gpu.triton_matmul")
    spec, place = SHAPES["tiny"][1], torch.device("cpu")
    kernels = QuantisedKernels(spec, place, torch.bfloat16, bits)
    kernels.few_rows_linear = kernel.triton_linear
    eager = EagerStep(load_transformer(RandomWeights(place), spec, kernels), 32, place)
    x, placement = torch.zeros(5, spec.hidden, dtype=torch.bfloat16), causal_placement(0, 5, 32, place)
    graphs = []
    traced = torch.compile(
        run_layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or (lambda *_: (x,))
    )
    traced(kernels, eager.network.layers[0], x, placement, eager.rotations, eager.cache[0])
    assert [graph.code.count("draftlight.partial_sums") for graph in graphs] == [4]
