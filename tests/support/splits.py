"""Loading a model in a given split, whatever the planner would choose."""

from dataclasses import replace

from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.loading import pipeline
from draftlight_backend.planning.plan import make_plan


def force_split(monkeypatch, split):
    """On a machine without a card, the CPU kernels stand in for each one."""

    def plan(*arguments):
        made = make_plan(*arguments)
        host = made.backend if isinstance(made.backend, NativeBackend) else made.host
        return replace(made, split=split, host=host, other_cards=[made.backend] * len(split.cuts[1:]))

    monkeypatch.setattr(pipeline, "make_plan", plan)
