"""This ranks lookup and the draft models on disk for the target in use. Call it on the models' thread."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from draftlight_backend.events import Finished, Round, Token
from draftlight_backend.loading.trial_draft import TRAINED, TrialDraft, load_trial_draft
from draftlight_backend.machine.device import release_memory
from draftlight_backend.machine.hardware import Machine
from draftlight_backend.reply.engine import ReplyEngine
from draftlight_backend.reply.prompt import PromptTooLong
from draftlight_backend.requests import Speculation, Steering
from draftlight_backend.running.steps.native import NativeStep
from draftlight_backend.sampling.probabilities import GREEDY_BELOW
from draftlight_backend.speculation.chat_view import ChatView
from draftlight_backend.speculation.drafters.interface import Drafter
from draftlight_backend.speculation.drafters.model import ModelDrafter
from draftlight_backend.speculation.drafters.shortlist import shortlist_for
from draftlight_backend.speculation.drafters.text import TextDrafter
from draftlight_models.config.drafters import DrafterSpec
from draftlight_models.config.tensors import weights_read_each_pass
from draftlight_models.errors import Cancelled, DraftlightError
from draftlight_models.hub.identity import lasting_name, short_title
from draftlight_models.hub.library import LARGEST_DRAFT, local_models
from draftlight_models.hub.sources import locate
from draftlight_models.progress import Progress, Report, ignore_progress

from .prediction import forecasts
from .records import FEWEST_TOKENS, LOOKUP, MOST_TOKENS, Ranked, Ranking, Sample
from .replay import Matches, Pause, Transcript, lookup_matches, model_matches, text_matches
from .round_costs import ROOM, draft_costs, verify_costs

NOTHING_TO_REPLAY = f"There is no reply of {FEWEST_TOKENS} tokens or more that fits the context to replay."


class Comparison:
    def __init__(self, engine: ReplyEngine, machine: Machine, ranking: Ranking, report: Report) -> None:
        """`report` is called between passes, and raises Cancelled to end the comparison."""
        self._engine = engine
        self._machine = machine
        self._ranking = ranking
        self._report = report

    @torch.inference_mode()
    def run(self, samples: Sequence[Sample], names: Sequence[str] = ()) -> None:
        """With no names, it tries every model on disk that is small enough to draft."""
        ranking = self._ranking
        ranking.model = self._engine.names[0]
        replies = self._transcripts(samples)
        ranking.replies = len(replies)
        ranking.tokens = sum(len(each.reply) for each in replies)
        ranking.sampled_replies = sum(each.sampling.temperature >= GREEDY_BELOW for each in replies)
        typical = sorted(replies, key=lambda each: len(each.prompt))[(len(replies) - 1) // 2]

        self._report(Progress("Looking for drafts on disk"))
        candidates = [name for name in dict.fromkeys(map(lasting_name, names)) if name != LOOKUP]
        candidates = candidates if names else self._on_disk()
        verify = verify_costs(self._engine.pair, typical, partial(self._pause, "Timing the target's passes"))
        self._add(Ranked(LOOKUP, forecasts(list(map(lookup_matches, replies)), verify), 0))
        for name in candidates:
            try:
                self._add(self._tried(name, replies, typical, verify))
            except Cancelled:
                raise
            except DraftlightError as error:
                ranking.left_out = ranking.left_out | {name: str(error)}
            finally:
                gc.collect()  # so that only one candidate is in memory at a time
                release_memory()

    def _transcripts(self, samples: Sequence[Sample]) -> list[Transcript]:
        engine = self._engine
        replies = []
        for done, sample in enumerate(samples):
            request = sample.request
            try:
                prompt = list(engine.whole_prompt(request))
            except PromptTooLong:
                continue
            if not sample.reply:
                sample = self._answered(sample, self._pause("Writing replies to replay", done, len(samples)))
            room = engine.pair.target.context - len(prompt)
            reply = list(sample.reply[: min(MOST_TOKENS, room)])
            if len(reply) >= FEWEST_TOKENS and room >= ROOM and max(reply) < engine.pair.target.vocabulary:
                thinking = request.thinking if engine.template.can_switch_thinking else None
                chat = ChatView(request.messages, thinking, len(prompt))
                sampling = request.sampling_with(engine.default_sampling)
                replies.append(Transcript(prompt, reply, sample.q, sampling, chat))
        if not replies:
            raise DraftlightError(NOTHING_TO_REPLAY)
        return replies

    def _answered(self, sample: Sample, pause: Pause) -> Sample:
        self._ranking.wrote_replies = True
        tokens: list[Token] = []
        for event in self._engine.reply(replace(sample.request, trace=True), Steering(Speculation())):
            pause()
            tokens += event.tokens if isinstance(event, Round | Finished) else ()
        q = tuple(token.trace.q if token.trace else 1.0 for token in tokens)
        return Sample(sample.request, tuple(token.id for token in tokens), q)

    def _on_disk(self) -> list[str]:
        """Lists the candidates, and notes why each other model is none."""
        engine = self._engine
        target, *loaded = map(lasting_name, engine.names)
        target_weights = weights_read_each_pass(locate(target, ignore_progress).reader.spec())
        left_out = {"mtp": TRAINED} if "mtp" in engine.info.drafters else {}
        candidates = list(loaded)
        for model in local_models():
            if lasting_name(model.name) in (target, *loaded):
                continue
            if not model.spec:
                left_out[model.name] = model.problem
            elif isinstance(model.spec, DrafterSpec):
                left_out[model.name] = TRAINED
            elif (share := weights_read_each_pass(model.spec) / target_weights) > LARGEST_DRAFT:
                left_out[model.name] = f"At {share:.0%} of the target's size, it is too large to save time."
            else:
                candidates.append(model.name)
        self._ranking.left_out = left_out
        return candidates

    def _tried(
        self, name: str, replies: list[Transcript], typical: Transcript, verify: dict[int, float]
    ) -> Ranked:
        pair = self._engine.pair
        draft = load_trial_draft(name, self._engine, self._machine, self._report)
        title = short_title(name)
        if isinstance(step := draft.runner.step, NativeStep):
            step.restrict_head(step.vocab_rows)  # a shortlist is for one round, and is set anew for each
        matches = [
            _matches(draft, transcript, self._pause(f"Replaying through {title}", done, len(replies)))
            for done, transcript in enumerate(replies)
        ]
        shortlist = shortlist_for(draft.runner, pair.target)
        drafter: Drafter = ModelDrafter(draft.runner, shortlist)
        if draft.languages:
            drafter = TextDrafter(draft.runner, *draft.languages, shortlist)
        drafting = draft_costs(pair, drafter, typical, partial(self._pause, f"Timing {title}"))
        if not drafting:
            raise DraftlightError("Its context is too short for these chats.")
        costs = {k: cost + drafting[k] for k, cost in verify.items()}
        return Ranked(name, forecasts(matches, costs), draft.memory_bytes)

    def _add(self, ranked: Ranked) -> None:
        """Replaces the list, since another thread may be reading it."""
        self._ranking.drafters = sorted(
            [*self._ranking.drafters, ranked], key=lambda each: -each.best.speedup
        )

    def _pause(self, label: str, done: int, total: int) -> Pause:
        return lambda: self._report(Progress(label, done, total))


def _matches(draft: TrialDraft, transcript: Transcript, pause: Pause) -> Matches:
    if draft.languages:
        return text_matches(draft.runner, draft.languages, transcript, pause)
    return model_matches(draft.runner, transcript, pause)
