"""This runs torch.compile on the decode steps, while a child process fills its disk cache.

The unit of compilation is the layer, which every layer of a pass reuses: a whole pass takes ten times as long
to compile, and inside a CUDA graph calls between layers cost nothing.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from draftlight_models.kernels.interface import Kernels
from draftlight_models.kernels.kv_cache import LayerCache, Placement
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.transformer import Layer, run_layer
from draftlight_models.weights.checkpoint import RandomWeights, load_transformer

from .steps.eager import EagerStep
from .steps.interface import Pass
from .steps.static import StaticStep

SHAPE_DONE = b"shape done\n"


def compile_layer() -> Callable[..., Tensor]:
    # Dynamo limits the shapes of each code object, so every model compiles a copy of its own.
    own_copy = types.FunctionType(run_layer.__code__.replace(), run_layer.__globals__)
    compiled = torch.compile(own_copy, fullgraph=True, dynamic=False)

    def layer(
        kernels: Kernels,
        weights: Layer,
        x: Tensor,
        placement: Placement,
        rotations: Tensor,
        cache: LayerCache,
    ) -> Tensor:
        torch._dynamo.mark_dynamic(placement.mask, 1)  # one compilation serves every attention window
        result: Tensor = compiled(kernels, weights, x, placement, rotations, cache)
        return result

    return layer


class CompileJob(NamedTuple):
    """A job holds all that the compiled code of one model depends on."""

    kernels: TorchKernels
    context: int
    row_counts: Sequence[int]


class BackgroundCompiler:
    """This uses a process, since compiling holds the interpreter and its device calls can break a capture."""

    def __init__(self, jobs: Sequence[CompileJob]) -> None:
        self.shapes_done = 0
        self._failure: str | None = None
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - open for as long as the child runs
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
        )
        self.close = weakref.finalize(self, self._process.kill)  # also at exit
        self._watcher = threading.Thread(
            target=self._watch, args=(pickle.dumps((torch.get_num_threads(), jobs)),), daemon=True
        )
        self._watcher.start()

    def is_finished(self) -> bool:
        """Raises if the child failed."""
        if self._failure:
            raise RuntimeError(self._failure)
        return not self._watcher.is_alive() and not self._failure

    def _watch(self, pickled_jobs: bytes) -> None:
        with self._process as process, self._errors as errors:
            assert process.stdin and process.stdout
            process.stdin.write(pickled_jobs)
            process.stdin.close()
            for line in process.stdout:
                self.shapes_done += line == SHAPE_DONE
            if status := process.wait():
                errors.seek(0)
                lines = errors.read().decode(errors="replace").strip().splitlines()
                self._failure = lines[-1] if lines else f"the compiler's process ended with status {status}"


@torch.inference_mode()
def fill_disk_cache(jobs: Sequence[CompileJob]) -> None:
    """Compiles for one layer of random weights, which leaves in the cache just what the real model needs."""
    for kernels, context, row_counts in jobs:
        if kernels.device.type == "cuda":
            torch.cuda.set_device(kernels.device)
        spec = replace(kernels.spec, layers=1, vocab_rows=64)
        eager = EagerStep(
            load_transformer(RandomWeights(kernels.device), spec, kernels), context, kernels.device
        )
        step = StaticStep(eager, row_counts, compile_layer(), capture=None)
        for rows in row_counts:
            step(Pass(torch.zeros(rows, dtype=torch.int64, device=kernels.device), 0, 1))
            os.write(1, SHAPE_DONE)


if __name__ == "__main__":
    try:
        threads, jobs = pickle.load(sys.stdin.buffer)  # from our parent, through a private pipe
        torch.set_num_threads(threads)  # part of the cache's key
        fill_disk_cache(jobs)
    except Exception as error:
        sys.exit(str(error).strip().partition("\n")[0] or type(error).__name__)
