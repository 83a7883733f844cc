"""A pretend GPU for planting faults. It compiles nothing, so it loads far sooner than the emulated card."""

from draftlight_backend.backends.gpu import TritonBackend
from draftlight_backend.loading import probe
from draftlight_backend.machine.findings import FastPath
from draftlight_backend.running import fast_paths, step_down
from draftlight_models.kernels.gpu.quantised import QuantisedKernels
from tests.support.pretend_gpu import pretend_gpu


class StandInTriton(QuantisedKernels):
    def reference(self):
        return QuantisedKernels(self.spec, self.device, self.dtype, self.formats)

    def gated(self, gate, up):
        """Like a Triton kernel, this raises from a module of its own."""
        if self.error:
            raise self.error
        return super().gated(gate, up)


def plant(monkeypatch, operations=None, **device_changes):
    """Every fast path works, apart from what the caller replaces. Gives the class of the kernels."""
    kernels = type("Planted", (StandInTriton,), {"error": None, **(operations or {})})
    monkeypatch.setattr(
        TritonBackend,
        "kernels",
        lambda self, plan: kernels(plan.spec, self.device.place, self.dtype, self._formats(plan)),
    )
    monkeypatch.setitem(step_down.MODULES_OF, FastPath.TRITON, __name__)
    monkeypatch.setattr(probe, "prepare_triton", lambda: None)
    monkeypatch.setattr(fast_paths, "choose_direct_rows", lambda network: None)
    pretend_gpu(monkeypatch, no_triton=None, **device_changes)
    return kernels
