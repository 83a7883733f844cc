"""`--compile` runs unquantised weights through torch.compile on a CPU."""

import os
import subprocess
import sys

import pytest
import torch

from draftlight_backend.steps.static import StaticExecutor
from tests.support.pretend_gpu import pretend_gpu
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
    monkeypatch.setattr(StaticExecutor, "_run_directly", lambda *_: pytest.fail("an eager pass"))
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


def test_a_gpu_says_that_it_has_no_use_for_compiling(pair, monkeypatch):
    pretend_gpu(monkeypatch)
    info = load(*pair, compile=True).info
    assert not info.compiled
    assert "Running uncompiled: a GPU has kernels of its own; --compile is for a CPU." in info.notices
