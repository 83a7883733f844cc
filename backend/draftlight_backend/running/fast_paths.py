"""This turns on each fast path that passes its check, and can turn one off again."""

from collections.abc import Callable, Sequence

import torch

from draftlight_backend.machine.findings import FastPath, Findings
from draftlight_backend.machine.graphs import Capture
from draftlight_backend.machine.plan import Plan
from draftlight_backend.sampling.sampler import Sampler
from draftlight_models.errors import Cancelled
from draftlight_models.progress import Progress, Report

from .compiler import compile_layer
from .runner import Runner
from .selfcheck.drafters import check_drafter_graphs
from .selfcheck.kernels import check_kernels
from .selfcheck.sampling import check_sampler
from .selfcheck.steps import check_compiled, check_graphs
from .steps.drafter import DrafterStep
from .steps.eager import EagerStep
from .steps.static import CPU_SHAPES, GPU_SHAPES, StaticStep
from .tuning import choose_direct_rows


class FastPaths:
    def __init__(
        self,
        plan: Plan,
        runners: Sequence[Runner],
        sampler: Sampler,
        findings: Findings,
        drafters: Sequence[DrafterStep] = (),
    ) -> None:
        self.plan = plan
        self.findings = findings
        self.eager = {runner: runner.step for runner in runners if isinstance(runner.step, EagerStep)}
        self._sampler = sampler
        self._drafters = drafters if self.eager else ()  # on the CPU kernels they have one way to run
        # It is kept even once the graphs are off, since dropping it frees memory that cuBLAS may still use.
        self._capture = plan.device.new_capture() if plan.device.new_capture else None

    @property
    def active(self) -> frozenset[FastPath]:
        return self.findings.paths_that("passed")

    @property
    def capture(self) -> Capture | None:
        return self._capture if FastPath.GRAPHS in self.active else None

    def start(self, report: Report) -> None:
        if FastPath.TRITON in self.active:
            report(Progress("Compiling and checking the Triton kernels"))
            self._try(FastPath.TRITON, self._check_triton)
        if self._capture:
            self._try(FastPath.GRAPHS, lambda: self._capture_graphs(report))
        elif self.plan.compile:
            self._try(FastPath.COMPILED, lambda: self._compile(report))
        else:
            self._use_steps(capture=None)

    def turn_off(self, path: FastPath, error: Exception) -> str:
        """Goes on without this path and with all the others. Returns the notice that says so."""
        notice = self.findings.failed(path, error)
        if path is FastPath.TRITON:
            self.eager = {runner: eager.on_reference_kernels() for runner, eager in self.eager.items()}
            for drafter in self._drafters:
                drafter.use_reference_kernels()
        self._use_steps(self.capture)
        self.clear_caches()
        return notice

    def clear_caches(self) -> None:
        for runner, eager in self.eager.items():
            eager.cache.clear()
            runner.invalidate()
        for drafter in self._drafters:
            drafter.clear()

    def describe(self) -> str:
        """Names the device, the precision and the kernels, for the user to read."""
        plan = self.plan
        quant = plan.file_type or plan.setting.quant
        parts = [plan.device.name, str(plan.dtype).removeprefix("torch.") if quant == "none" else quant]
        if plan.device.is_gpu:
            parts.append("Triton kernels" if FastPath.TRITON in self.active else "PyTorch kernels")
            parts += ["CUDA graphs"] if FastPath.GRAPHS in self.active else []
            return ", ".join(parts)
        if plan.pool:
            parts.append(f"{plan.pool.variant.upper().replace('PORTABLE', 'portable')} kernels")
        else:
            parts.append("compiled" if FastPath.COMPILED in self.active else "eager")
        return ", ".join([*parts, f"{plan.threads} thread{'s' * (plan.threads > 1)}"])

    def _try(self, path: FastPath, check: Callable[[], float]) -> None:
        try:
            self.findings.passed(path, check())
        except (Cancelled, torch.OutOfMemoryError):  # a slower path would help with neither
            raise
        except Exception as error:
            self.turn_off(path, error)
        self.clear_caches()

    def _check_triton(self) -> float:
        for eager in self.eager.values():
            choose_direct_rows(eager)
        return max(map(check_kernels, self.eager.values()))

    def _capture_graphs(self, report: Report) -> float:
        check_sampler(self._sampler.vocabulary, self._sampler.device, self._capture)
        self._use_steps(self._capture)
        difference = self._check_each_shape("Capturing CUDA graphs", check_graphs, report)
        return max([difference, *map(check_drafter_graphs, self._drafters)])

    def _compile(self, report: Report) -> float:
        for (runner, eager), shapes in zip(self.eager.items(), CPU_SHAPES, strict=False):
            runner.step = StaticStep(eager, shapes, layer=compile_layer())
        return self._check_each_shape("Compiling the decode steps", check_compiled, report)

    def _use_steps(self, capture: Capture | None) -> None:
        """A GPU keeps to fixed shapes even without graphs, since Metal builds a program for each new one."""
        self._sampler.use_graphs(capture)
        for drafter in self._drafters:
            drafter.use_graphs(capture)
        for (runner, eager), shapes in zip(self.eager.items(), GPU_SHAPES, strict=False):
            runner.step = StaticStep(eager, shapes, capture) if self.plan.device.is_gpu else eager

    def _check_each_shape(
        self, label: str, check: Callable[[StaticStep, int], float], report: Report
    ) -> float:
        steps = [runner.step for runner in self.eager if isinstance(runner.step, StaticStep)]
        shapes = [(step, rows) for step in steps for rows in step.shapes.row_counts]
        differences = []
        for done, (step, rows) in enumerate(shapes):
            report(Progress(label, done, len(shapes)))
            differences.append(check(step, rows))
        return max(differences)
