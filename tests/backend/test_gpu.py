"""What only a card can show. Run with `pytest -m gpu`; needs no download and no Gradio."""

import warnings

import pytest
import torch

from draftlight_backend.measure.shape_bench import time_shape
from draftlight_backend.requests import LoadOptions, Sampling
from draftlight_models.progress import ignore_progress
from tests.support.processes import wait_for
from tests.support.replies import load, reply

pytestmark = pytest.mark.gpu


def assert_every_path_is_on(info):
    assert [check for check in info.checks if check.result != "passed"] == []
    assert info.compiled and "CUDA graphs" in info.path


@pytest.fixture(scope="module")
def engine(pair):
    return load(*pair, device="cuda", dtype="float32", compile=True)


def test_compiled_graphs_give_the_cpus_tokens_and_compile_nothing_more(pair, engine):
    assert_every_path_is_on(engine.info)
    on_cpu = load(*pair, quant="none")
    with torch.compiler.set_stance("fail_on_recompile"):
        for k, drafter in [(0, "auto"), (1, "model"), (4, "model"), (16, "model"), (8, "lookup")]:
            settings = {"prompt": "the lazy dog, " * (1 + 2 * k), "k": k, "drafter": drafter, "limit": 40}
            assert reply(engine, **settings).ids == reply(on_cpu, **settings).ids
    assert_every_path_is_on(engine.info)


@pytest.mark.parametrize("drafter", ["model", "lookup"])
def test_a_round_waits_for_the_card_once(engine, drafter):
    settings = {
        "k": 4,
        "drafter": drafter,
        "limit": 40,
        "temperature": 0.5,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "seed": 1,
    }
    first = reply(engine, **settings)  # captures the sampling graphs
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            second = reply(engine, **settings)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert second.ids == first.ids
    assert sum("synchronizing" in str(warning.message) for warning in caught) == second.stats.rounds + 1


@pytest.mark.parametrize("quant", ["none", "int8", "int4"])
def test_each_precision_passes_its_self_check_after_compiling_in_the_background(pair, quant):
    engine = load(*pair, device="cuda", quant=quant)
    assert len(reply(engine, k=3, limit=20).ids) == 20
    wait_for(lambda: engine.advance_compiling() or not engine.info.compiling, seconds=600)
    assert_every_path_is_on(engine.info)
    assert ("Triton kernel" in engine.info.path) == (quant != "none")
    assert reply(engine, k=3, limit=20).stats.accepted > 0


def test_the_benchmark_times_every_way_of_running():
    report = time_shape("tiny", LoadOptions(device="cuda"), Sampling(), ignore_progress)
    assert list(report.one_row_ms) == ["eager", "graphs", "compiled"] and report.notices == []
