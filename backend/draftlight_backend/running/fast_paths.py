"""This turns on each fast path that passes its check, and can turn one off again."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from copy import deepcopy

from draftlight_backend.backends.gpu import TritonBackend
from draftlight_backend.machine import faults
from draftlight_backend.machine.device import is_out_of_memory
from draftlight_backend.machine.findings import FastPath, Findings, first_line
from draftlight_backend.machine.graphs import Capture, working_on
from draftlight_backend.planning.plan import Plan
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.steps.drafter import DrafterStep
from draftlight_backend.steps.stage import CPU_SHAPES, GPU_SHAPES
from draftlight_backend.steps.step import Step
from draftlight_models.errors import Cancelled, DraftlightError
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.progress import Progress, Report

from .compiler import compile_layer
from .runner import Runner
from .selfcheck.kernels import check_kernels
from .selfcheck.sampling import check_sampler
from .selfcheck.steps import (
    check_compiled,
    check_drafter_graphs,
    check_drafter_kernels,
    check_graphs,
    run_plainly,
)
from .tuning import choose_direct_rows, choose_streaming


class TritonFailed(DraftlightError):
    """The kernels passed the probe, but not on this model."""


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
        self.has_faulted = False
        self._runners = runners
        self._sampler = sampler
        self._drafters = drafters
        self._undo: dict[FastPath, ExitStack] = {}
        device = plan.backend.device
        # It is kept even once the graphs are off, since dropping it frees memory that cuBLAS may still use.
        self._capture = device.new_capture() if device.new_capture else None

    @property
    def active(self) -> frozenset[FastPath]:
        return self.findings.paths_that("passed")

    @property
    def capture(self) -> Capture | None:
        return self._capture if FastPath.GRAPHS in self.active and not self._reads_on_host else None

    @property
    def _reads_on_host(self) -> bool:
        networks = (stage.network for runner in self._runners for stage in runner.step.stages)
        return any(isinstance(each.kernels, TorchKernels) and each.kernels.reads_on_host for each in networks)

    @property
    def needs_new_plan(self) -> bool:
        """Memory ran out, or the weights are in Triton's tiles, which PyTorch dequantises at every pass."""
        lost_triton = isinstance(self.plan.backend, TritonBackend) and FastPath.TRITON not in self.active
        return lost_triton or bool(self.findings.too_many_bytes)

    def start(self, report: Report) -> None:
        if FastPath.TRITON in self.active:
            report(Progress("Compiling and checking the Triton kernels"))
            self._try(FastPath.TRITON, self._check_triton)
        if self.needs_new_plan:
            raise TritonFailed(self.findings.notices[-1])
        if self.target.step.offload:
            self._try_streaming()
        if self._reads_on_host and (self._capture or self.plan.compile):
            path = FastPath.GRAPHS if self._capture else FastPath.COMPILED
            self.findings.skip(path, "PyTorch's kernels choose a mixture's experts on the host", tell=True)
            self._use_steps(capture=None)
        elif self._capture:
            self._try(FastPath.GRAPHS, lambda: self._capture_graphs(report))
        elif self.plan.compile:
            self._try(FastPath.COMPILED, lambda: self._compile(report))
        elif self.plan.backend.device.is_gpu:
            self._use_steps(capture=None)

    def turn_off(self, path: FastPath, error: Exception) -> str:
        """Goes on without this path and with all the others. Returns the notice that says so."""
        self._undo[path] = undo = ExitStack()
        undo.callback(self._restorer())
        notice = self.findings.failed(path, error)
        if path is FastPath.TRITON:
            # The next plan is made without it, since the probe would pass as it did before.
            reason = f"Triton's failed on a model ({first_line(error)})"
            undo.callback(faults.record(self.plan.backend.device, path, reason))
            for runner in self._runners:
                runner.step = runner.step.on_reference_kernels()
            for drafter in self._drafters:
                drafter.use_reference_kernels()
        self._use_steps(self.capture)
        self.clear_caches()
        return notice

    def turn_on_again(self, path: FastPath) -> str:
        """Undoes the latest `turn_off`. Returns the notice that says so."""
        self._undo.pop(path).close()
        self.clear_caches()
        return f"That was not the cause, so it is on again: {path}."

    @property
    def target(self) -> Runner:
        return self._runners[0]

    def clear_caches(self) -> None:
        for runner in self._runners:
            runner.step.cache.clear()
            if runner.step.offload:
                runner.step.offload.clear()
            runner.invalidate()
        for drafter in self._drafters:
            drafter.clear()

    def describe(self) -> str:
        """Names the device, the precision and the kernels, for the user to read."""
        plan = self.plan
        cache = ["int8 cache"] * plan.has_int8_cache
        parts = [" and ".join(plan.device_names), plan.precision, *cache, *plan.backend.describe(self.active)]
        threads = [f"{plan.threads} thread{'s' * (plan.threads > 1)}"] if plan.uses_cpu else []
        return ", ".join([*parts, *threads])

    def _restorer(self) -> Callable[[], None]:
        """Gives a function that puts back the present steps, whose graphs are captured already."""
        findings = deepcopy(self.findings)
        steps = [runner.step for runner in self._runners]
        drafters = [(drafter.network, drafter.executors) for drafter in self._drafters]

        def restore() -> None:
            self.findings.checks, self.findings.notices = findings.checks, findings.notices
            self._sampler.use_graphs(self.capture)
            for runner, step in zip(self._runners, steps, strict=True):
                runner.step = step
            for drafter, parts in zip(self._drafters, drafters, strict=True):
                drafter.network, drafter.executors = parts

        return restore

    def _try(self, path: FastPath, check: Callable[[], float]) -> None:
        device = self.plan.backend.device
        try:
            with faults.watching(device, path) if device.is_gpu else nullcontext():
                self.findings.passed(path, check())
        except (Cancelled, faults.GpuFaulted):
            raise
        except Exception as error:
            if is_out_of_memory(error):  # a slower path needs no less
                raise
            # If this fails too, the path is not to blame.
            run_plainly([runner.step for runner in self._runners], self._drafters)
            self.turn_off(path, error)
        self.clear_caches()

    def _try_streaming(self) -> None:
        path = FastPath.STREAMING
        step = self.target.step
        if not self.plan.backend.borrows(self.plan.setting.quant):
            self.findings.skip(path, "the card has no kernels for the CPU's formats")
        elif min(step.most_streamed, step.context) <= step.max_rows:
            self.findings.skip(path, "the CPU has whole layers, or the context is too short")
        elif reason := faults.reason_to_skip(self.plan.backend.device, path):
            self.findings.skip(path, reason, tell=True)
        else:
            self._try(path, lambda: choose_streaming(step))
            if path in self.active and step.offload and not step.offload.streams_from:
                self.findings.skip(path, "the CPU reads a prompt faster than its weights reach the card")

    def _check_triton(self) -> float:
        differences = []
        for stage in (
            stage for runner in self._runners for stage in runner.step.stages if not stage.is_native
        ):
            with working_on(stage.device):
                choose_direct_rows(stage.network)
                differences.append(check_kernels(stage))
        for drafter in self._drafters:
            check_drafter_kernels(drafter)
        return max(differences)

    def _capture_graphs(self, report: Report) -> float:
        check_sampler(self._sampler.vocabulary, self._sampler.device, self._capture)
        self._use_steps(self._capture)
        difference = self._check_each_shape("Capturing CUDA graphs", check_graphs, report)
        return max([difference, *map(check_drafter_graphs, self._drafters)])

    def _compile(self, report: Report) -> float:
        for runner, shapes in zip(self._runners, CPU_SHAPES, strict=False):
            runner.step = runner.step.in_shapes(shapes, layer=compile_layer())
        return self._check_each_shape("Compiling the decode steps", check_compiled, report)

    def _use_steps(self, capture: Capture | None) -> None:
        """A GPU keeps to fixed shapes even without graphs, since Metal builds a program for each new one."""
        self._sampler.use_graphs(capture)
        for drafter in self._drafters:
            drafter.executors = drafter.new_executors(capture)
        for runner, shapes in zip(self._runners, GPU_SHAPES, strict=False):
            is_gpu = self.plan.backend.device.is_gpu
            runner.step = runner.step.in_shapes(shapes, capture) if is_gpu else runner.step.in_shapes()

    def _check_each_shape(self, label: str, check: Callable[[Step, int], float], report: Report) -> float:
        steps = [runner.step for runner in self._runners]
        shapes = [(step, rows) for step in steps for rows in step.stages[0].shapes.row_counts]
        differences = []
        for done, (step, rows) in enumerate(shapes):
            report(Progress(label, done, len(shapes)))
            differences.append(check(step, rows))
        return max(differences)
