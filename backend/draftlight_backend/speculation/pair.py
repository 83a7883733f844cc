"""A pair is a loaded target with its drafters. It works on token ids."""

from collections.abc import Sequence
from functools import partial

from draftlight_backend.machine.findings import FastPath, Findings
from draftlight_backend.machine.plan import Plan
from draftlight_backend.running.fast_paths import FastPaths
from draftlight_backend.running.runner import Runner
from draftlight_backend.sampling.sampler import Sampler

from .auto.costs import measure_costs
from .chooser import Chooser
from .drafters.interface import Drafter
from .drafters.lookup import LookupDrafter
from .drafters.model import ModelDrafter
from .drafters.retelling import Language
from .drafters.shortlist import shortlist_for
from .drafters.text import TextDrafter
from .drafters.trained import TrainedDrafter


class Pair:
    def __init__(
        self,
        runners: Sequence[Runner],
        plan: Plan,
        findings: Findings,
        trained: Sequence[TrainedDrafter] = (),
    ) -> None:
        """`runners` holds the target, and then the draft model if there is one."""
        self.runners = runners
        self.target = runners[0]
        self.draft = runners[1] if len(runners) > 1 else None
        self.drafters: list[Drafter] = [LookupDrafter()]
        if self.draft:
            self.drafters.append(ModelDrafter(self.draft, shortlist_for(self.draft, self.target)))
        self.drafters += trained
        self.sampler = Sampler(self.target.vocabulary, plan.device.place)
        self.fast_paths = FastPaths(plan, runners, self.sampler, findings, [each.step for each in trained])
        self._choosers: dict[frozenset[FastPath], Chooser] = {}

    def draft_by_text(self, target: Language, draft: Language) -> None:
        """Call this before the first reply if the draft model's vocabulary is not the target's."""
        assert self.draft
        self.draft.vocabulary = len(draft.speller.bytes_of)
        shortlist = shortlist_for(self.draft, self.target)
        self.drafters[1] = TextDrafter(
            self.draft, target, draft, shortlist, self.draft.step.cache.is_recurrent
        )

    @property
    def chooser(self) -> Chooser:
        """Each set of fast paths has its own, since a slower set's timings would flatter a faster one."""
        active = self.fast_paths.active
        if active not in self._choosers:
            measure = partial(measure_costs, self.target, self.drafters)
            self._choosers[active] = Chooser(self.drafters, self.sampler, measure)
        return self._choosers[active]

    def invalidate_caches(self) -> None:
        for runner in self.runners:
            runner.invalidate()
