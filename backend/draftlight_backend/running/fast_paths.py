"""This turns on each fast path that passes its check, and can turn one off again."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

from draftlight_backend.machine.findings import FastPath, Findings
from draftlight_backend.machine.graphs import Capture
from draftlight_backend.machine.plan import Plan
from draftlight_backend.sampling.sampler import Sampler
from draftlight_models.kernels.gpu.formats import reference_linear
from draftlight_models.kernels.gpu.quantised import QuantisedKernels
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.transformer import run_layer
from draftlight_models.progress import Progress, Report

from .compiler import BackgroundCompiler, CompileJob, compile_layer
from .runner import Runner
from .selfcheck import check_linear, check_sampler, check_static_step
from .steps.eager import EagerStep
from .steps.interface import Step
from .steps.static import ROW_COUNTS, StaticStep

COMPILING = "Compiling the decode steps"
SHOWN_NAMES = {
    FastPath.QUANTISED_KERNEL: "Triton kernel",
    FastPath.COMPILED: "compiled",
    FastPath.GRAPHS: "CUDA graphs",
}


class FastPaths:
    def __init__(self, plan: Plan, runners: Sequence[Runner], sampler: Sampler, findings: Findings) -> None:
        self.plan = plan
        self.findings = findings
        self.compiling: Progress | None = None
        self._sampler = sampler
        self.eager = {runner: runner.step for runner in runners if isinstance(runner.step, EagerStep)}
        kernels = [eager.network.kernels for eager in self.eager.values()]
        self._quantised = [each for each in kernels if isinstance(each, QuantisedKernels)]
        self._shapes = sum(map(len, ROW_COUNTS[: len(self.eager)]))
        self._uncompiled: dict[Runner, Step] = dict(self.eager)
        self._compilation: Generator[Progress, None, None] | None = None

    @property
    def active(self) -> frozenset[FastPath]:
        return self.findings.paths_that("passed")

    def start(self, report: Report) -> None:
        if self._quantised:
            report(Progress("Checking the quantised kernel"))
            self._try_triton()
        if self.plan.device.capture:
            report(Progress("Capturing CUDA graphs"))
            self._try_graphs(self.plan.device.capture)
        if self.plan.compile == "first":
            self.compile_now(report)
        elif self.plan.compile == "in background":
            self._compilation = self._compile(in_background=True)
            self.compiling = Progress(COMPILING, 0, 2 * self._shapes)

    def compile_now(self, report: Report) -> None:
        self._end_compilation()
        for progress in self._compile(in_background=False):
            report(progress)

    def advance(self) -> None:
        """Does a short part of the background compilation.

        Call it on the engine's thread, between replies.
        """
        self.compiling = next(self._compilation, None) if self._compilation else None

    def skip_compiling(self) -> None:
        if self.compiling:
            self._end_compilation()
            self.findings.skip(FastPath.COMPILED, "compiling was skipped", tell=True)

    def turn_off(self, path: FastPath, error: Exception) -> str:
        """Goes back to what ran without this path, and returns the notice that says so."""
        self.skip_compiling()
        if path is FastPath.QUANTISED_KERNEL:
            for kernels in self._quantised:
                kernels.few_rows_linear = reference_linear
        elif path is FastPath.GRAPHS:
            self._uncompiled = dict(self.eager)
            self._sampler.use_graphs(None)
        for runner, step in self._uncompiled.items():
            runner.step = step
        self._clear_caches()
        return self.findings.failed(path, error)

    def describe(self) -> str:
        """Names the device, the precision and the kernels, for the user to read."""
        plan = self.plan
        parts = [plan.device.name]
        parts.append(
            str(plan.dtype).removeprefix("torch.") if plan.setting.quant == "none" else plan.setting.quant
        )
        if plan.pool:
            parts.append(f"{plan.pool.variant.upper().replace('PORTABLE', 'portable')} kernels")
        else:
            parts += [name for path, name in SHOWN_NAMES.items() if path in self.active] or ["eager"]
        if not plan.device.is_gpu:
            parts.append(f"{plan.threads} thread{'s' * (plan.threads > 1)}")
        return ", ".join(parts)

    def _try_triton(self) -> None:
        if reason := self.plan.device.no_triton:
            self.findings.skip(FastPath.QUANTISED_KERNEL, reason, tell=True)
            return
        try:
            from draftlight_models.kernels.gpu.triton_matmul import triton_linear

            worst = max(check_linear(triton_linear, e.network, self.plan.dtype) for e in self.eager.values())
        except Exception as error:
            self.findings.failed(FastPath.QUANTISED_KERNEL, error)
            return
        for kernels in self._quantised:
            kernels.few_rows_linear = triton_linear
        self.findings.passed(FastPath.QUANTISED_KERNEL, worst)

    def _try_graphs(self, capture: Capture) -> None:
        try:
            check_sampler(self._sampler.vocabulary, self._sampler.device, capture)
            for _ in self._switch_to_static(FastPath.GRAPHS, capture):
                pass
        except Exception as error:
            self.findings.failed(FastPath.GRAPHS, error)
            return
        self._sampler.use_graphs(capture)
        self._uncompiled = {runner: runner.step for runner in self.eager}

    def _compile(self, in_background: bool) -> Generator[Progress, None, None]:
        capture = self.plan.device.capture if FastPath.GRAPHS in self.active else None
        before = self._shapes if in_background else 0
        try:
            if in_background:
                yield from self._fill_disk_cache()
            for done, _ in enumerate(self._switch_to_static(FastPath.COMPILED, capture), start=before):
                yield Progress(COMPILING, done, before + self._shapes)
        except Exception as error:  # no C++ compiler, or a fault in the compiler or its code
            self.findings.failed(FastPath.COMPILED, error)

    def _fill_disk_cache(self) -> Iterator[Progress]:
        jobs = []
        for eager, row_counts in zip(self.eager.values(), ROW_COUNTS, strict=False):
            assert isinstance(eager.network.kernels, TorchKernels)
            jobs.append(CompileJob(eager.network.kernels, eager.context, row_counts))
        with closing(BackgroundCompiler(jobs)) as child:
            while not child.is_finished():
                yield Progress(COMPILING, child.shapes_done, 2 * self._shapes)

    def _switch_to_static(self, path: FastPath, capture: Capture | None) -> Iterator[None]:
        """Prepares and checks every shape, yielding before each. Replies may run in between."""
        steps = {}
        differences = [0.0]
        for (runner, eager), row_counts in zip(self.eager.items(), ROW_COUNTS, strict=False):
            layer = compile_layer() if path is FastPath.COMPILED else run_layer
            steps[runner] = step = StaticStep(eager, row_counts, layer, capture)
            for rows in row_counts:
                yield
                try:
                    differences.append(check_static_step(step, rows, self.plan.dtype))
                finally:
                    self._clear_caches()
        for runner, step in steps.items():
            runner.step = step
        self.findings.passed(path, max(differences))

    def _end_compilation(self) -> None:
        if self._compilation:
            self._compilation.close()
        self._compilation = self.compiling = None

    def _clear_caches(self) -> None:
        for runner, eager in self.eager.items():
            eager.clear()
            runner.invalidate()
