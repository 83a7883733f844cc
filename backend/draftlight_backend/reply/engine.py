"""Messages to events. One thread at a time may use an Engine."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from draftlight_backend.events import EngineInfo, Event, Finished, FinishReason, Notice, Round, Started
from draftlight_backend.requests import LOSSY_RULES, Request, Sampling, Speculation, Steering
from draftlight_backend.speculation.decode import Outcome, decode
from draftlight_backend.speculation.pair import Pair
from draftlight_models.errors import DraftlightError
from draftlight_models.text.message import Message
from draftlight_models.text.template import ChatTemplate
from draftlight_models.text.tokenizer import Tokenizer

from .prompt import LEFT_OUT_NOTICE, PromptTooLong, fit_prompt, with_room_to_reply
from .reply_tokens import ReplyText
from .stats import PlainSpeed, Tally

WARM_UP_ROUNDS = 2
TIMED_ROUNDS = 5
MOST_CHARACTERS_PER_TOKEN = 64  # on average; prose has about 4
LOSSY_NOTICE = "The {} rule is lossy: this reply may not follow the model's own distribution."


@dataclass
class Engine:
    names: Sequence[str]  # of the target, then of the draft model if there is one
    pair: Pair
    tokenizer: Tokenizer
    template: ChatTemplate
    end_tokens: frozenset[int]
    default_sampling: Sampling
    # Kept apart for each way of running, since a slower one's baseline would flatter a faster one.
    _plain_speeds: defaultdict[str, PlainSpeed] = field(default_factory=lambda: defaultdict(PlainSpeed))

    @property
    def plain_speed(self) -> PlainSpeed:
        return self._plain_speeds[self.pair.fast_paths.describe()]

    @property
    def info(self) -> EngineInfo:
        paths = self.pair.fast_paths
        return EngineInfo(
            model=self.names[0],
            draft_model=next(iter(self.names[1:]), None),
            path=paths.describe(),
            compiled=paths.findings.is_on("compiled"),
            context=self.pair.target.context,
            sampling=self.default_sampling,
            notices=tuple(paths.findings.notices),
            checks=tuple(paths.findings.checks.values()),
            compiling=paths.compiling,
            can_switch_thinking=self.template.can_switch_thinking,
            on_cpu=not paths.plan.device.is_gpu,
        )

    @torch.inference_mode()
    def time_plain_decoding(self) -> None:
        """Gives the first speculative reply something measured to be compared with."""
        limit = min(WARM_UP_ROUNDS + TIMED_ROUNDS, self.pair.target.context - 1)
        steps = decode(self.pair, [0], limit, Sampling(0), Steering(Speculation(0)))
        for outcome in [step for step in steps if isinstance(step, Outcome)][WARM_UP_ROUNDS:]:
            self.plain_speed.record(outcome.context, outcome.seconds)
        self.pair.policy()  # measured now, so that the first reply need not

    @torch.inference_mode()
    def advance_compiling(self, skip: bool = False) -> None:
        """Call between replies, for as long as `info.compiling` is set."""
        if skip:
            self.pair.fast_paths.skip_compiling()
            return
        self.pair.fast_paths.advance()
        if self.info.compiled:
            self.time_plain_decoding()

    def whole_prompt(self, request: Request) -> tuple[int, ...]:
        """The prompt's ids with nothing left out. It touches no model, so any thread may call it."""
        raw = request.raw_prompt
        if isinstance(raw, tuple):
            ids = self._known(raw)
        else:
            self._check_size(request.texts())
            ids = self._chat_ids(request, request.messages) if raw is None else self.template.raw_ids(raw)
        return tuple(with_room_to_reply(ids, self.pair.target.context))

    @torch.inference_mode()
    def reply(self, request: Request, steering: Steering) -> Iterator[Event]:
        tally = Tally(time.perf_counter(), self.info.compiled)
        context = self.pair.target.context
        if request.raw_prompt is None:
            self._check_size(request.texts()[-1:])
            prompt, left_out = fit_prompt(
                request.messages, partial(self._chat_ids, request), context, request.max_tokens
            )
        else:
            prompt, left_out = list(self.whole_prompt(request)), 0
        yield Started(tuple(prompt), left_out)
        if left_out:
            yield Notice(LEFT_OUT_NOTICE.format(left_out))
        if steering.speculation.k and steering.speculation.drafter == "model" and not self.info.draft_model:
            yield Notice("No draft model is loaded, so drafts come from context lookup.")

        limit, length = min(request.max_tokens or context, context - len(prompt)), len(prompt)
        text = ReplyText(self.tokenizer, self.end_tokens, request, prompt, self.template.reasons)
        if request.cold:
            self.pair.forget()
        for step in decode(
            self.pair, prompt, limit, request.sampling, steering, request.logprobs, request.trace
        ):
            if not isinstance(step, Outcome):
                yield step
                continue
            if not step.drafted and step.is_timed:
                self.plain_speed.record(step.context, step.seconds)
            if step.drafted and step.speculation.rule in LOSSY_RULES and not tally.lossy_rule:
                tally.lossy_rule = step.speculation.rule
                yield Notice(LOSSY_NOTICE.format(tally.lossy_rule))
            tokens, rejected = text.read(step, tally.rounds_played, self.pair.sampler.is_greedy)
            length += step.accepted + 1
            tally.add_round(rejected, time.perf_counter())
            tally.add_tokens(tokens)
            if text.met_end_token:
                tally.add_end_token()
            stats = tally.stats(self._plain_seconds(len(prompt), length))
            yield Round(
                tuple(tokens), step.drafted, stats, step.accepted, step.drafter, step.draft_s, step.verify_s
            )
            if text.has_ended:
                break

        tokens = text.finish()
        tally.add_tokens(tokens)
        reason: FinishReason = "length" if length == len(prompt) + limit else "cancelled"
        if text.has_ended:
            reason = "stop"
        elif length == context:
            yield Notice(f"The reply was cut off because the context of {context} tokens is full.")
        yield Finished(reason, tuple(tokens), tally.stats(self._plain_seconds(len(prompt), length)))

    def _chat_ids(self, request: Request, messages: Sequence[Message]) -> list[int]:
        return self.template.prompt_ids(messages, request.thinking) + self._known(request.continues)

    def _known(self, ids: Sequence[int]) -> list[int]:
        if not all(0 <= token < self.pair.target.vocabulary for token in ids):
            raise DraftlightError(f"Token ids must be from 0 to {self.pair.target.vocabulary - 1}.")
        return list(ids)

    def _check_size(self, texts: Sequence[str]) -> None:
        """Before tokenising, which would take seconds."""
        characters, context = sum(map(len, texts)), self.pair.target.context
        if characters > context * MOST_CHARACTERS_PER_TOKEN:
            raise PromptTooLong(f"{characters} characters", context)

    def _plain_seconds(self, start: int, end: int) -> float | None:
        return self.plain_speed.round_seconds((start + end) // 2)
