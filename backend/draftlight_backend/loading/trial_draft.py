"""This loads a draft model beside the pair in use, to try it out. It never downloads one."""

from dataclasses import replace
from typing import NamedTuple

from draftlight_backend.machine.device import is_out_of_memory
from draftlight_backend.machine.findings import Findings
from draftlight_backend.planning.hardware import Machine
from draftlight_backend.reply.engine import ReplyEngine
from draftlight_backend.running.prompt_cache import PromptCache
from draftlight_backend.running.runner import Runner
from draftlight_backend.speculation.drafters.retelling import Languages
from draftlight_backend.steps.stage import GPU_SHAPES
from draftlight_models.config.drafters import DrafterSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.identity import lasting_name
from draftlight_models.hub.sources import is_downloaded
from draftlight_models.progress import Report, size_in_words

from .checking import check_pair
from .networks import load_step

NOT_ON_DISK = "It is not on this machine. `draftlight models pull` downloads a model."
TRAINED = "It drafts from the target's hidden states, so it can be tried only while it is the loaded draft."


class TrialDraft(NamedTuple):
    runner: Runner
    languages: Languages | None
    memory_bytes: int  # what it would add to the target's, at the context in use


def load_trial_draft(name: str, engine: ReplyEngine, machine: Machine, report: Report) -> TrialDraft:
    """Raises with the reason if this model cannot be tried. The pair's own draft is not loaded twice."""
    if not is_downloaded(name):
        raise DraftlightError(NOT_ON_DISK)
    pair = engine.pair
    plan = pair.fast_paths.plan
    options = replace(machine.options, model=engine.names[0], draft_model=name, load_draft=True)
    checked = check_pair(options, replace(machine, options=options), Findings(), report)
    target, draft = checked.models
    if isinstance(draft.spec, DrafterSpec):
        raise DraftlightError(TRAINED)
    if checked.fit.setting.quant != plan.setting.quant and not _is_loaded(name, engine):
        raise DraftlightError(
            f"With it the target would run at another precision: {checked.fit.setting.flags()}."
        )
    needed = machine.budget([target.spec, draft.spec]).needed(plan.setting)
    memory = needed - machine.budget([target.spec]).needed(plan.setting)
    languages = (target.language(), draft.language()) if draft.has_other_vocabulary else None
    if pair.draft and _is_loaded(name, engine):
        return TrialDraft(pair.draft, languages, memory)
    if plan.needed_bytes + memory > machine.free_bytes:
        raise DraftlightError(f"There is no room for its {size_in_words(memory)} beside the pair in use.")

    context = min(plan.setting.context, draft.spec.max_context)
    vocabulary = draft.vocabulary if languages else pair.target.vocabulary
    try:
        step = load_step(draft.opened(), context, target.spec, plan, Findings(), report)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise DraftlightError("Memory ran out while it was loaded beside the pair in use.") from error
    runner = Runner(step, context, vocabulary, PromptCache(step.cache, budget_bytes=0))
    if machine.device.is_gpu:
        runner.step = step.in_shapes(GPU_SHAPES[1], pair.fast_paths.capture)
    return TrialDraft(runner, languages, memory)


def _is_loaded(name: str, engine: ReplyEngine) -> bool:
    return lasting_name(name) in map(lasting_name, engine.names[1:])
