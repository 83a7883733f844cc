"""This ranks lookup and the draft models on disk for the target in use. Call it on the models' thread."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from draftlight_backend.loading.trial_draft import TRAINED, TrialDraft, load_trial_draft
from draftlight_backend.machine.device import release_memory
from draftlight_backend.planning.costs import CostModel, DraftCosts
from draftlight_backend.planning.hardware import Machine
from draftlight_backend.reply.engine import ReplyEngine
from draftlight_backend.reply.prompt import PromptTooLong
from draftlight_backend.requests import MAX_K, Speculation, Steering
from draftlight_backend.speculation.drafters.interface import ChatView
from draftlight_backend.speculation.drafters.trained import TrainedDrafter
from draftlight_backend.speculation.pair import model_drafter
from draftlight_models.config.drafters import DrafterSpec
from draftlight_models.config.tensors import weights_read_each_pass
from draftlight_models.errors import Cancelled, DraftlightError
from draftlight_models.hub.identity import lasting_name, short_title
from draftlight_models.hub.library import LARGEST_DRAFT, local_models
from draftlight_models.hub.sources import locate
from draftlight_models.progress import Progress, Report, ignore_progress

from ..bench import Run
from .auto_replay import ReplayedDrafter, auto_speedup
from .prediction import ROOM, forecasts, time_drafting, time_verifying
from .records import FEWEST_TOKENS, LENGTHS, LOOKUP, MOST_TOKENS, MTP, Ranked, Ranking, Sample
from .replay import Pause, Replay, Transcript, live_replays, lookup_matches, model_replay, text_replay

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
        typical = sorted(replies, key=lambda each: len(each.prompt))[(len(replies) - 1) // 2]

        self._report(Progress("Looking for drafts on disk"))
        candidates = [name for name in dict.fromkeys(map(lasting_name, names)) if name != LOOKUP]
        candidates = candidates if names else self._on_disk()
        costs = time_verifying(self._engine.pair, typical, partial(self._pause, "Timing the target's passes"))
        by_k = forecasts(list(map(lookup_matches, replies)), {k: costs.verify[k] for k in LENGTHS})
        self._add(Ranked(LOOKUP, by_k, *self._under_auto(replies, (), costs), 0))
        for name in candidates:
            try:
                self._add(self._tried(name, replies, typical, costs))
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
            is_written = not sample.reply
            if is_written:
                sample = self._answered(sample, self._pause("Writing replies to replay", done, len(samples)))
            room = engine.pair.target.context - len(prompt)
            reply = list(sample.reply[: min(MOST_TOKENS, room)])
            if len(reply) >= FEWEST_TOKENS and room >= ROOM and max(reply) < engine.pair.target.vocabulary:
                thinking = request.thinking if engine.template.can_switch_thinking else None
                chat = ChatView(request.messages, thinking, len(prompt))
                sampling = request.sampling_with(engine.default_sampling)
                replies.append(Transcript(prompt, reply, sample.q, sampling, chat))
                self._ranking.written_replies += is_written
        if not replies:
            raise DraftlightError(NOTHING_TO_REPLAY)
        return replies

    def _answered(self, sample: Sample, pause: Pause) -> Sample:
        run = Run()
        for event in self._engine.reply(replace(sample.request, trace=True), Steering(Speculation())):
            pause()
            run.receive(event)
        q = tuple(token.trace.q if token.trace else 1.0 for token in run.tokens)
        return Sample(sample.request, tuple(run.token_ids), q)

    def _on_disk(self) -> list[str]:
        """Lists the candidates, and notes why each other model is none."""
        engine = self._engine
        target, *loaded = map(lasting_name, engine.names)
        target_weights = weights_read_each_pass(locate(target, ignore_progress).reader.spec())
        left_out = {}
        candidates = [*loaded, *([MTP] if MTP in engine.info.drafters else [])]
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

    def _tried(self, name: str, replies: list[Transcript], typical: Transcript, costs: CostModel) -> Ranked:
        pair = self._engine.pair
        title = short_title(name)
        if trained := self._trained_drafter(name):
            trial = pair.with_only(trained)
            replays = live_replays(trial, replies, self._pause(f"Drafting with {title}", 0, 0))
            memory, longest = 0, trained.max_length
        else:
            draft = load_trial_draft(name, self._engine, self._machine, self._report)
            draft.runner.step.head_filter.restrict(draft.runner.step.vocab_rows)  # each round sets its own
            replays = [
                _replay(draft, transcript, self._pause(f"Replaying through {title}", done, len(replies)))
                for done, transcript in enumerate(replies)
            ]
            trial = pair.with_only(model_drafter(draft.runner, pair.target, draft.languages))
            memory, longest = draft.memory_bytes, MAX_K
        drafting = time_drafting(trial, typical, partial(self._pause, f"Timing {title}"))
        round_costs = {k: costs.round_seconds(drafting, k) for k in LENGTHS if k <= longest}
        by_k = forecasts([each.matches for each in replays], round_costs)
        return Ranked(name, by_k, *self._under_auto(replies, replays, costs, drafting, longest), memory)

    def _trained_drafter(self, name: str) -> TrainedDrafter | None:
        is_loaded = name in map(lasting_name, self._engine.names[1:])
        trained = [each for each in self._engine.pair.drafters if isinstance(each, TrainedDrafter)]
        return next((each for each in trained if (name == MTP if each.name == MTP else is_loaded)), None)

    def _under_auto(
        self,
        replies: list[Transcript],
        replays: Sequence[Replay],
        costs: CostModel,
        drafting: DraftCosts | None = None,
        longest: int = MAX_K,
    ) -> tuple[float, float]:
        """Gives the speedups with trees and without."""
        replayed = [ReplayedDrafter(replies, replays, drafting, longest)] if drafting else []
        pause = self._pause("Playing Auto's rounds", 0, 0)
        predict = partial(auto_speedup, self._engine.pair, replies, replayed, costs.verify, pause)
        return predict(tree=True), predict(tree=False)

    def _add(self, ranked: Ranked) -> None:
        """Replaces the list, since another thread may be reading it."""
        self._ranking.drafters = sorted(
            [*self._ranking.drafters, ranked], key=lambda each: -each.best.speedup
        )

    def _pause(self, label: str, done: int, total: int) -> Pause:
        return lambda: self._report(Progress(label, done, total))


def _replay(draft: TrialDraft, transcript: Transcript, pause: Pause) -> Replay:
    if draft.languages:
        return text_replay(draft.runner, draft.languages, transcript, pause)
    return model_replay(draft.runner, transcript, pause)
