"""A reply's draws and verdicts, computed on the device in fixed buffers, with one host read a round."""

import random
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from draftlight_backend.machine.graphs import Capture, Replayer, upload
from draftlight_backend.requests import DEFAULT_THRESHOLD, MAX_K, MAX_TOP_LOGPROBS, Sampling
from draftlight_models.errors import DraftlightError

from .coupled import noise_at
from .probabilities import penalised, shares_of, stages_and_numbers, top_token
from .readout import (
    EVIDENCE_WIDTH,
    Evidence,
    Scored,
    chosen_tokens,
    evidence_table,
    logprob_table,
    read_evidence,
    read_pairs,
)
from .rules import Luck, apply_rule, draw_guess
from .verify import Draft, keep_agreeing


class Judgement(NamedTuple):
    drafted: list[int]
    committed: list[int]  # the accepted draft tokens, then one of the target's
    logprobs: list[Scored]  # for each committed token, if asked for: itself, then the likeliest
    evidence: list[Evidence]  # for each committed token, if asked for
    numbers: list[float]  # the verifier's: one for each draft token, then one for its own


class Sampler:
    """At temperature 0 every rule keeps a guess just if it is the target's top token. The probabilities are
    then only for `auto` and the trace, and are those at temperature 1."""

    def __init__(self, vocabulary: int, device: torch.device, capture: Capture | None = None) -> None:
        self.vocabulary, self.device = vocabulary, device
        zeros = partial(torch.zeros, device=device)
        self._logits = zeros(MAX_K + 1, vocabulary)
        self._draft = Draft(zeros(MAX_K, dtype=torch.int64), zeros(MAX_K, vocabulary))
        self._counts = zeros(2, vocabulary)
        self._numbers = zeros(len(stages_and_numbers(Sampling(), vocabulary, False)[1]))
        self._round_numbers = zeros(2 * (MAX_K + 1) + 1)
        uniforms, self._threshold = self._round_numbers[:-1], self._round_numbers[-1]
        self._luck = Luck(uniforms[: MAX_K + 1], uniforms[MAX_K + 1 :], zeros(MAX_K + 1, vocabulary))
        self._result = zeros(3 + MAX_K + (MAX_K + 1) * (2 * (MAX_TOP_LOGPROBS + 1) + EVIDENCE_WIDTH))
        self.use_graphs(capture)

    def use_graphs(self, capture: Capture | None) -> None:
        self._replayer = Replayer(capture)
        self.may_read = self.device.type == "cpu" and capture is None

    def begin_reply(
        self, sampling: Sampling, prompt: list[int], logprobs: int | None = None, trace: bool = False
    ) -> None:
        self._scored = 0 if logprobs is None else 1 + min(logprobs, self.vocabulary)  # tokens for each row
        self._traced = trace
        self._seed = random.getrandbits(64) if sampling.seed is None else sampling.seed % 2**64
        self._random = random.Random(self._seed)
        self._noise: dict[int, Tensor] = {}  # by position, since a rejected draft's places come up again
        self._stages, numbers = stages_and_numbers(sampling, self.vocabulary, self.may_read)
        self._numbers.copy_(upload(numbers, self.device, torch.float32))
        self._counts.zero_()
        self._count(0, prompt)

    @property
    def is_greedy(self) -> bool:
        return self._stages.greedy

    def begin_round(
        self, position: int = 0, rule: str = "exact", threshold: float = DEFAULT_THRESHOLD
    ) -> None:
        self._position, self._rule = position, "greedy" if self.is_greedy else rule
        self._noise = {at: noise for at, noise in self._noise.items() if at >= position}
        # 24 bits, so that none rounds up to 1 in float32.
        self._uniforms = [self._random.getrandbits(24) / 2**24 for _ in range(2 * (MAX_K + 1))]
        self._round_numbers.copy_(upload([*self._uniforms, threshold], self.device, torch.float32))

    def draft(self, length: int) -> Draft:
        """This round's first `length` draws. The next round overwrites them."""
        return Draft(self._draft.tokens[:length], self._draft.probabilities[:length])

    def draw_draft_token(self, logits: Tensor, index: int) -> Tensor:
        def work() -> None:
            scores = self._scores(1, index)
            p = shares_of(scores, self._numbers, self._stages)[0]
            self._draft.probabilities[index].copy_(p)
            token = top_token(scores) if self.is_greedy else draw_guess(self._rule, p, self._luck, index)
            self._draft.tokens[index : index + 1].copy_(token)

        self._logits[:1].copy_(logits)
        self._load_noise(index)
        self._replayer.run(("draft", index, self._stages, self._rule == "coupled"), work)
        return self._draft.tokens[index : index + 1]

    def confidence(self, index: int) -> float:
        """The probability that the draft gave its own token. Only where `may_read` is set."""
        return float(self._draft.probabilities[index, int(self._draft.tokens[index])])

    def judge(self, logits: Tensor, draft: Draft) -> Judgement:
        """This is the round's one host read."""
        k, scored, traced = len(draft.tokens), 2 * self._scored, self._traced
        width = scored + traced * EVIDENCE_WIDTH
        held, result = self.draft(k), self._result[: 3 + k + (k + 1) * width]

        self._logits[: k + 1].copy_(logits)
        held.tokens.copy_(draft.tokens)
        held.probabilities.copy_(draft.probabilities)
        for index in range(k + 1):
            self._load_noise(index)
        key = ("verify", k, self._stages, self._rule, scored, traced)
        self._replayer.run(key, partial(self._judge_into, result, held))
        values = result.tolist()
        broken, accepted, token, *drafted = map(int, values[: 3 + k])
        if broken:
            raise DraftlightError(
                "The model gave NaN scores. Its weights are damaged, or it needs a wider --dtype."
            )
        committed = [*drafted[:accepted], token]
        self._count(1, committed)
        rows = [values[3 + k + row * width :][:width] for row in range(len(committed))]
        return Judgement(
            drafted,
            committed,
            [read_pairs(row[:scored]) for row in rows],
            [read_evidence(row[scored:]) for row in rows if traced],
            self._uniforms[MAX_K + 1 :][: k + 1],
        )

    def _judge_into(self, result: Tensor, draft: Draft) -> None:
        rows = len(draft.tokens) + 1
        logits, scores = self._logits[:rows], self._scores(rows, rows - 1)
        q = shares_of(scores, self._numbers, self._stages) if self._traced or not self.is_greedy else scores
        if self.is_greedy:
            verdict = keep_agreeing(draft, top_token(scores))
        else:
            verdict = apply_rule(self._rule, draft, q, self._luck, self._threshold)
        tables = [logits[:, :0]]
        if self._scored:
            tables.append(logprob_table(logits, chosen_tokens(draft, verdict), self._scored))
        if self._traced:
            noise = self._luck.noise[:rows] if self._rule == "coupled" else None
            tables.append(evidence_table(draft, q, verdict, noise))
        parts = [
            logits.sum().isnan().unsqueeze(0),
            *verdict,
            draft.tokens,
            torch.cat(tables, dim=1).flatten(),
        ]
        result.copy_(torch.cat([part.float() for part in parts]))

    def _load_noise(self, index: int) -> None:
        if self._rule == "coupled":
            if (position := self._position + index) not in self._noise:
                self._noise[position] = noise_at(self._seed, position, self.vocabulary, self.device)
            self._luck.noise[index].copy_(self._noise[position])

    def _scores(self, rows: int, drafted: int) -> Tensor:
        draft = self._draft.tokens[:drafted]
        return penalised(self._logits[:rows], self._counts, draft, self._numbers, self._stages)

    def _count(self, part: int, tokens: list[int]) -> None:
        if self._stages.penalised:
            ones = torch.ones(len(tokens), device=self.device)
            self._counts[part].index_add_(0, upload(tokens, self.device), ones)
