"""A pair is a loaded target with its drafters. It works on token ids."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

from draftlight_backend.machine.findings import FastPath, Findings
from draftlight_backend.planning.costs import CostModel
from draftlight_backend.planning.plan import Plan
from draftlight_backend.running.expert_cache import ExpertCache
from draftlight_backend.running.fast_paths import FastPaths
from draftlight_backend.running.images import Encoder
from draftlight_backend.running.runner import Runner
from draftlight_backend.sampling.sampler import Sampler

from .chooser import Chooser
from .drafters.history import HistoryDrafter
from .drafters.interface import Drafter
from .drafters.lookup import LookupDrafter
from .drafters.model import ModelDrafter
from .drafters.retelling import Languages
from .drafters.shortlist import shortlist_for
from .drafters.text import TextDrafter
from .drafters.trained import TrainedDrafter
from .timings import measure_verify


@dataclass(eq=False)
class Decoder:
    """All that the decode loop runs on."""

    target: Runner
    drafters: list[Drafter]
    sampler: Sampler
    fast_paths: FastPaths
    _choosers: dict[frozenset[FastPath], Chooser] = field(default_factory=dict)

    @property
    def chooser(self) -> Chooser:
        """Each set of fast paths has its own, since a slower set's timings would flatter a faster one."""
        active = self.fast_paths.active
        if active not in self._choosers:
            self._choosers[active] = Chooser(
                partial(_costs, self.target, self.drafters), self.drafters, self.sampler
            )
        return self._choosers[active]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Other replies may run meanwhile, and this one then goes on as if they had not."""
        with self.target.paused(), self.sampler.paused(), ExitStack() as stack:
            for drafter in self.drafters:
                stack.enter_context(drafter.paused())
            yield

    def with_only(self, drafter: Drafter) -> "Decoder":
        """Shares the target for a trial. The trial has its own chooser, so this one learns nothing of it."""
        return Decoder(self.target, [drafter], self.sampler, self.fast_paths)


class Pair(Decoder):
    def __init__(
        self,
        runners: Sequence[Runner],
        plan: Plan,
        findings: Findings,
        trained: Sequence[TrainedDrafter] = (),
        languages: Languages | None = None,
        expert_cache: ExpertCache | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        """`runners` holds the target, and then the draft model if there is one."""
        target = runners[0]
        self.runners = runners
        self.expert_cache = expert_cache
        self.encoder = encoder
        self.draft = runners[1] if len(runners) > 1 else None
        self.history = HistoryDrafter()
        models = [model_drafter(self.draft, target, languages)] if self.draft else []
        sampler = Sampler(target.vocabulary, plan.backend.device.place)
        fast_paths = FastPaths(plan, runners, sampler, findings, [each.step for each in trained])
        super().__init__(target, [LookupDrafter(), self.history, *models, *trained], sampler, fast_paths)

    def invalidate_caches(self) -> None:
        for runner in self.runners:
            runner.invalidate()
        if self.encoder:
            self.encoder.kept.clear()


def _costs(target: Runner, drafters: Sequence[Drafter]) -> CostModel:
    return CostModel(measure_verify(target), {drafter.name: drafter.measure_costs() for drafter in drafters})


def model_drafter(draft: Runner, target: Runner, languages: Languages | None) -> Drafter:
    shortlist = shortlist_for(draft, target)
    if languages:
        return TextDrafter(draft, *languages, shortlist, draft.step.cache.is_recurrent)
    return ModelDrafter(draft, shortlist)
