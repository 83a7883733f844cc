import gc
import os
import shlex
import sys
from pathlib import Path

import pytest
from torch import cuda, set_num_threads

from draftlight.commands.serve import NO_TELEMETRY
from draftlight_backend.machine.faults import forget_faults
from tests.support.checkpoints import write_checkpoint

os.environ.update(NO_TELEMETRY)  # before any test imports Gradio


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRAFTLIGHT_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        yield


@pytest.fixture(scope="session", autouse=True)
def kernels_built_once(tmp_path_factory):
    # Under xdist, the workers' folders lie in one that belongs to this run.
    base = tmp_path_factory.getbasetemp()
    cache = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    script = Path(__file__).parent / "support/cached_cc.py"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", os.environ.get("TRITON_CACHE_DIR", str(cache / "triton")))
        if sys.platform == "linux" and "CC" not in os.environ and not cuda.is_available():
            patch.setenv("CC", shlex.join([sys.executable, str(script), str(cache)]))
        yield


@pytest.fixture(autouse=True)
def no_faults_on_record(private_home):
    forget_faults()


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """The folders of a tiny target and of a draft that often agrees with it."""
    root = tmp_path_factory.mktemp("pair")
    return write_checkpoint(root / "target"), write_checkpoint(root / "draft", noise=0.08)


def pytest_configure(config):
    """Each of xdist's workers keeps to its own share of the cores, and so does whatever it starts."""
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), config.workerinput["workercount"]
        own = cores[int(config.workerinput["workerid"][2:]) % count :: count] or cores
        os.sched_setaffinity(0, own)
        set_num_threads(len(own))


def pytest_collection_finish():
    gc.freeze()  # or each of the app's collections would walk all of torch, transformers and Gradio


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not cuda.is_available():
        pytest.skip("needs a CUDA card")


@pytest.fixture(scope="module")
def browser():
    from tests.support.browser import chromium  # here, so that the other tests run without Playwright

    with chromium() as launched:
        yield launched
