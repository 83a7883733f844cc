"""The reply engine turns a request into events. Only one thread at a time may use it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property

import torch

from draftlight_backend.events import (
    EngineInfo,
    Event,
    Finished,
    FinishReason,
    Notice,
    Paused,
    Round,
    Started,
    Stats,
)
from draftlight_backend.machine.findings import FastPath
from draftlight_backend.requests import AUTO, LOSSY_RULES, Request, Sampling, Steering
from draftlight_backend.running.images import PromptImages
from draftlight_backend.running.prompt_files import ChatFiles, prompts_folder
from draftlight_backend.speculation.decode import decode, give_way
from draftlight_backend.speculation.outcome import Outcome
from draftlight_backend.speculation.pair import Pair
from draftlight_models.text.template import ChatTemplate
from draftlight_models.text.tokenizer import Tokenizer

from .echo import echo
from .preparing import Prepared, Preparer
from .prompt import LEFT_OUT_NOTICE
from .reply_tokens import ReplyTokens
from .stats import Tally

MOST_COUNTED = 2**22  # tokens
LOSSY_NOTICE = "The {} rule is lossy: this reply may not follow the model's own distribution."
NOT_STORED = "Cannot keep the prompt cache in {}: {}. After a restart, chats will be read again."


@dataclass
class ReplyEngine:
    names: Sequence[str]  # of the target, then of the draft model if there is one
    pair: Pair
    tokenizer: Tokenizer
    template: ChatTemplate
    end_tokens: frozenset[int]
    default_sampling: Sampling
    suppressed: frozenset[int] = frozenset()  # the tokens that the model's makers rule out
    _disk_problems: dict[str, bool] = field(default_factory=dict)  # each with whether a reply has told of it

    @property
    def info(self) -> EngineInfo:
        paths = self.pair.fast_paths
        return EngineInfo(
            model=self.names[0],
            draft_model=self.names[1] if len(self.names) > 1 else None,
            path=paths.describe(),
            compiled=FastPath.COMPILED in paths.active,
            context=self.pair.target.context,
            sampling=self.default_sampling,
            notices=tuple(paths.findings.notices),
            checks=tuple(paths.findings.checks.values()),
            can_switch_thinking=self.template.can_switch_thinking,
            on_cpu=paths.plan.uses_cpu,
            reason=paths.plan.reason,
            drafters=tuple(each.name for each in self.pair.drafters if not each.quotes_other_chats),
            reasons=self.template.reasoning_tags is not None,
            call_format=self.template.call_format,
            efforts=self.template.efforts,
            can_see=self.pair.encoder is not None,
        )

    @property
    def needs_new_plan(self) -> bool:
        return self.pair.fast_paths.needs_new_plan

    @cached_property
    def _preparer(self) -> Preparer:
        return Preparer(
            self.tokenizer, self.template, self.pair.target.vocabulary, self.end_tokens, self.info.can_see
        )

    def whole_prompt(self, request: Request) -> tuple[int, ...]:
        """Checks a request, and gives its prompt's ids with nothing left out. Any thread may call it."""
        return tuple(self._preparer.prepare(request, self.pair.target.context, may_leave_out=False).prompt)

    def count_tokens(self, request: Request) -> int:
        """Unlike `whole_prompt`, it also takes a prompt that is far too long, for a client to cut."""
        return len(self._preparer.prepare(request, MOST_COUNTED, may_leave_out=False).prompt)

    def forget(self, chat_id: str) -> None:
        self.pair.history.forget(chat_id)

    @torch.inference_mode()
    def reply(self, request: Request, steering: Steering) -> Iterator[Event]:
        """Finished is followed by nothing but pauses, while the prompt cache goes to disk."""
        experts = self.pair.expert_cache
        tally = Tally(time.perf_counter(), self.info.compiled)
        prepared = self._preparer.prepare(request, self.pair.target.context, may_leave_out=True)
        images = None
        if prepared.chat.images and self.pair.encoder and self.template.images:
            row_token = self.template.images.row_token
            images = PromptImages(prepared.chat.images, row_token, self.pair.encoder, request.cache_scope)
        with experts.counting() if experts else nullcontext(), self.pair.target.showing(images):
            for event in self._events(prepared, steering, tally):
                told_at = time.perf_counter()
                yield event
                if isinstance(event, Paused):
                    tally.add_pause(time.perf_counter() - told_at)
                if experts and isinstance(event, Round):
                    experts.after_round()
        try:
            for runner in self.pair.runners:
                for _ in runner.store():
                    yield from give_way(self.pair, steering)
        except OSError as error:
            self._disk_problems.setdefault(NOT_STORED.format(prompts_folder(), error.strerror), False)

    def _events(self, prepared: Prepared, steering: Steering, tally: Tally) -> Iterator[Event]:
        request = prepared.request
        sampling = request.sampling_with(self.default_sampling)
        context = self.pair.target.context
        prompt = prepared.prompt
        if request.cold:
            self.pair.invalidate_caches()
        files = ChatFiles(request.chat_id) if request.chat_id and not request.cold else None
        for runner in self.pair.runners:
            runner.enter_scope(request.cache_scope, files, self.info.path)
        self.pair.history.enter_scope(None if request.cold else request.cache_scope)
        yield Started(tuple(prompt), prepared.left_out, sampling, self._num_cached(request, prompt))
        if prepared.left_out:
            yield Notice(LEFT_OUT_NOTICE.format(prepared.left_out))
        yield from map(Notice, prepared.notices)
        if files:
            yield from (Notice(problem) for problem, is_told in self._disk_problems.items() if not is_told)
            self._disk_problems = dict.fromkeys(self._disk_problems, True)
        if request.echo:
            yield from echo(self.pair, self.tokenizer, prompt, request.logprobs, steering)

        limit = min(context if request.max_tokens is None else request.max_tokens, context - len(prompt))
        written: list[int] = []
        shown = ReplyTokens(self.tokenizer, self.template, self.end_tokens, prepared.request, prepared.tail)
        events = decode(
            self.pair,
            prompt,
            limit,
            sampling,
            steering,
            request.logprobs,
            request.trace,
            prepared.chat,
            prepared.guidance.without(self.suppressed, self.pair.target.vocabulary),
        )
        for event in events:
            if not isinstance(event, Outcome):
                yield event
                continue
            # At temperature 0 every rule keeps the target's likeliest token and no other.
            is_lossy = event.speculation.rule in LOSSY_RULES and not self.pair.sampler.is_greedy
            if event.num_drafted and is_lossy and not tally.lossy_rule:
                tally.lossy_rule = event.speculation.rule
                yield Notice(LOSSY_NOTICE.format(tally.lossy_rule))
            written += event.judgement.committed
            yield self._round_event(event, shown, tally, len(prompt), len(prompt) + len(written))
            if shown.has_ended:
                break

        if steering.speculation.history:
            self.pair.history.keep(request.chat_id, written)
        length = len(prompt) + len(written)
        tokens = shown.finish()
        tally.add_tokens(tokens)
        reason: FinishReason = "length" if length == len(prompt) + limit else "cancelled"
        if shown.has_ended:
            reason = "stop"
        elif length == context:
            yield Notice(f"The reply was cut off because the context of {context} tokens is full.")
        yield Finished(reason, tuple(tokens), self._stats(tally, len(prompt), length), shown.stop_string)

    def _num_cached(self, request: Request, prompt: list[int]) -> int:
        """The last token is always read again, for its logits, and so is each whose logits are asked for."""
        if request.echo and request.logprobs is not None:
            return 0
        return len(prompt) - max(self.pair.target.num_uncached(prompt), 1)

    def _round_event(self, outcome: Outcome, shown: ReplyTokens, tally: Tally, start: int, end: int) -> Round:
        tokens, rejected = shown.read(outcome, tally.rounds_played, self.pair.sampler.is_greedy)
        tally.add_round(
            rejected, time.perf_counter(), outcome.timing.verify_s if outcome.num_drafted else None
        )
        tally.add_tokens(tokens)
        if shown.met_end_token:
            tally.add_end_token()
        return Round(
            tokens=tuple(tokens),
            drafted=outcome.num_drafted,
            stats=self._stats(tally, start, end),
            accepted=outcome.num_accepted,
            drafter=outcome.drafter,
            draft_s=outcome.timing.draft_s,
            verify_s=outcome.timing.verify_s,
            auto=outcome.speculation.k == AUTO and tally.rounds_played > 1,  # the first is never drafted
            alternatives=len(outcome.judgement.alternatives),
            alternatives_won=outcome.num_accepted - outcome.judgement.num_passed,
            k=None if outcome.speculation.k == AUTO else int(outcome.speculation.k),
            last_origin=outcome.origins[-1],
            host_s=outcome.timing.host_s,
        )

    def _stats(self, tally: Tally, start: int, end: int) -> Stats:
        """Compares the reply with plain decoding at the context length halfway through it."""
        plain_speed = self.pair.chooser.plain_speed
        context = (start + end) // 2
        return tally.stats(plain_speed.round_seconds(context), plain_speed.is_rough(context))
