"""The reply engine turns a request into events. Only one thread at a time may use it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from draftlight_backend.events import EngineInfo, Event, Finished, FinishReason, Notice, Round, Started, Stats
from draftlight_backend.machine.findings import FastPath
from draftlight_backend.requests import AUTO, LOSSY_RULES, Request, Sampling, Steering
from draftlight_backend.speculation.chat_view import ChatView
from draftlight_backend.speculation.decode import decode
from draftlight_backend.speculation.outcome import Outcome
from draftlight_backend.speculation.pair import Pair
from draftlight_models.errors import DraftlightError
from draftlight_models.text.message import Message
from draftlight_models.text.template import ChatTemplate
from draftlight_models.text.tokenizer import Tokenizer

from .prompt import LEFT_OUT_NOTICE, Prompt, check_characters, fit_prompt, with_room_to_reply
from .reply_tokens import ReplyTokens
from .stats import Tally

LOSSY_NOTICE = "The {} rule is lossy: this reply may not follow the model's own distribution."


@dataclass
class ReplyEngine:
    names: Sequence[str]  # of the target, then of the draft model if there is one
    pair: Pair
    tokenizer: Tokenizer
    template: ChatTemplate
    end_tokens: frozenset[int]
    default_sampling: Sampling

    @property
    def info(self) -> EngineInfo:
        paths = self.pair.fast_paths
        return EngineInfo(
            model=self.names[0],
            draft_model=self.names[1] if self.pair.draft else None,
            path=paths.describe(),
            compiled=FastPath.COMPILED in paths.active,
            context=self.pair.target.context,
            sampling=self.default_sampling,
            notices=tuple(paths.findings.notices),
            checks=tuple(paths.findings.checks.values()),
            can_switch_thinking=self.template.can_switch_thinking,
            on_cpu=not paths.plan.device.is_gpu,
            reason=paths.plan.reason,
        )

    def whole_prompt(self, request: Request) -> tuple[int, ...]:
        """Gives the prompt's ids with nothing left out. It touches no model, so any thread may call it."""
        raw = request.raw_prompt
        context = self.pair.target.context
        if isinstance(raw, tuple):
            ids = self._in_vocabulary(raw)
        else:
            check_characters(request.texts(), context)
            ids = self._chat_ids(request, request.messages) if raw is None else self.template.raw_ids(raw)
        return tuple(with_room_to_reply(ids, context))

    @torch.inference_mode()
    def reply(self, request: Request, steering: Steering) -> Iterator[Event]:
        tally = Tally(time.perf_counter(), self.info.compiled)
        sampling = request.sampling_with(self.default_sampling)
        prompt, left_out = self._fitted_prompt(request)
        yield Started(tuple(prompt), left_out, sampling)
        if left_out:
            yield Notice(LEFT_OUT_NOTICE.format(left_out))
        if steering.speculation.k and steering.speculation.drafter == "model" and not self.pair.draft:
            yield Notice("No draft model is loaded, so drafts come from context lookup.")

        context = self.pair.target.context
        limit = min(request.max_tokens or context, context - len(prompt))
        length = len(prompt)
        if request.messages and self.template.end_texts:
            request = replace(request, stop=(*request.stop, *self.template.end_texts))
        shown = ReplyTokens(self.tokenizer, self.end_tokens, request, prompt, self.template.reasons)
        if request.cold:
            self.pair.invalidate_caches()
        chat = self._chat_view(request, prompt, left_out)
        events = decode(self.pair, prompt, limit, sampling, steering, request.logprobs, request.trace, chat)
        for event in events:
            if not isinstance(event, Outcome):
                yield event
                continue
            if event.num_drafted and event.speculation.rule in LOSSY_RULES and not tally.lossy_rule:
                tally.lossy_rule = event.speculation.rule
                yield Notice(LOSSY_NOTICE.format(tally.lossy_rule))
            length += len(event.judgement.committed)
            yield self._round_event(event, shown, tally, len(prompt), length)
            if shown.has_ended:
                break

        tokens = shown.finish()
        tally.add_tokens(tokens)
        reason: FinishReason = "length" if length == len(prompt) + limit else "cancelled"
        if shown.has_ended:
            reason = "stop"
        elif length == context:
            yield Notice(f"The reply was cut off because the context of {context} tokens is full.")
        yield Finished(reason, tuple(tokens), self._stats(tally, len(prompt), length))

    def _round_event(self, outcome: Outcome, shown: ReplyTokens, tally: Tally, start: int, end: int) -> Round:
        tokens, rejected = shown.read(outcome, tally.rounds_played, self.pair.sampler.is_greedy)
        tally.add_round(rejected, time.perf_counter())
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
        )

    def _stats(self, tally: Tally, start: int, end: int) -> Stats:
        """Compares the reply with plain decoding at the context length halfway through it."""
        return tally.stats(self.pair.chooser.plain_speed.round_seconds((start + end) // 2))

    def _fitted_prompt(self, request: Request) -> Prompt:
        if request.raw_prompt is not None:
            return Prompt(list(self.whole_prompt(request)), left_out=0)
        encode = partial(self._chat_ids, request)
        return fit_prompt(request.messages, encode, self.pair.target.context, request.max_tokens)

    def _chat_view(self, request: Request, prompt: list[int], left_out: int) -> ChatView:
        suggested = tuple(self._in_vocabulary(request.suggested))
        if request.raw_prompt is not None:
            return ChatView((), None, len(prompt), suggested)
        num_system = int(request.messages[0].role == "system")
        kept = request.messages[:num_system] + request.messages[num_system + left_out :]
        return ChatView(kept, self._thinking(request), len(prompt) - len(request.continues), suggested)

    def _chat_ids(self, request: Request, messages: Sequence[Message]) -> list[int]:
        ids = self.template.prompt_ids(messages, self._thinking(request))
        return ids + self._in_vocabulary(request.continues)

    def _thinking(self, request: Request) -> bool | None:
        return request.thinking if self.template.can_switch_thinking else None

    def _in_vocabulary(self, ids: Sequence[int]) -> list[int]:
        if not all(0 <= token < self.pair.target.vocabulary for token in ids):
            raise DraftlightError(f"Token ids must be from 0 to {self.pair.target.vocabulary - 1}.")
        return list(ids)
