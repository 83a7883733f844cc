"""A reply's draws and verdicts, computed on the device in fixed buffers, with one host read a round."""

import random
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from draftlight_models.errors import DraftlightError

from .graphs import Capture, Replayer, upload
from .requests import MAX_K, MAX_TOP_LOGPROBS, Sampling
from .sampling import draw, probabilities, stages_and_numbers
from .verify import Draft, Verdict, verify

LEAST_LOGPROB = -9999.0  # JSON has no infinity
Scored = list[tuple[int, float]]  # tokens with their log-probabilities


class Judgement(NamedTuple):
    drafted: list[int]
    committed: list[int]  # the accepted draft tokens, then one of the target's
    logprobs: list[Scored]  # for each committed token, if asked for: itself, then the likeliest


class Sampler:
    def __init__(self, vocabulary: int, device: torch.device, capture: Capture | None = None) -> None:
        self.vocabulary, self.device = vocabulary, device
        zeros = partial(torch.zeros, device=device)
        self._logits = zeros(MAX_K + 1, vocabulary)
        self._draft = Draft(zeros(MAX_K, dtype=torch.int64), zeros(MAX_K, vocabulary))
        self._counts = zeros(2, vocabulary)
        self._numbers = zeros(len(stages_and_numbers(Sampling(), vocabulary, False)[1]))
        self._uniforms = zeros(2, MAX_K + 1)  # the draft's and the verifier's, which must never be the same
        # Ids are exact in float32, so one buffer takes all that the host reads.
        self._result = zeros(3 + MAX_K + (MAX_K + 1) * 2 * (MAX_TOP_LOGPROBS + 1))
        self.use_graphs(capture)

    def use_graphs(self, capture: Capture | None) -> None:
        self._replayer = Replayer(capture)
        self._may_read = self.device.type == "cpu" and capture is None

    def begin_reply(self, sampling: Sampling, prompt: list[int], logprobs: int | None = None) -> None:
        self._scored = 0 if logprobs is None else 1 + min(logprobs, self.vocabulary)  # tokens for each row
        self._random = random.Random(None if sampling.seed is None else sampling.seed % 2**64)
        self._stages, numbers = stages_and_numbers(sampling, self.vocabulary, self._may_read)
        self._numbers.copy_(upload(numbers, self.device, torch.float32))
        self._counts.zero_()
        self._count(0, prompt)

    def begin_round(self) -> None:
        # 24 bits, so that none rounds up to 1 in float32.
        uniforms = [self._random.getrandbits(24) / 2**24 for _ in range(self._uniforms.numel())]
        self._uniforms.copy_(upload(uniforms, self.device, torch.float32).view_as(self._uniforms))

    def draft(self, length: int) -> Draft:
        """This round's first `length` draws. The next round overwrites them."""
        return Draft(self._draft.tokens[:length], self._draft.probabilities[:length])

    def draw_draft_token(self, logits: Tensor, index: int) -> Tensor:
        def work() -> None:
            p = self._probabilities(1, index)[0]
            self._draft.probabilities[index].copy_(p)
            self._draft.tokens[index : index + 1].copy_(draw(p, self._uniforms[0, index]))

        self._logits[:1].copy_(logits)
        self._replayer.run(("draft", index, self._stages), work)
        return self._draft.tokens[index : index + 1]

    def judge(self, logits: Tensor, draft: Draft) -> Judgement:
        """This is the round's one host read."""
        k, scored = len(draft.tokens), self._scored
        held, result = self.draft(k), self._result[: 3 + k + (k + 1) * 2 * scored]

        def work() -> None:
            verdict = verify(held, self._probabilities(k + 1, k), self._uniforms[1, : k + 1])
            broken = self._logits[: k + 1].sum().isnan().unsqueeze(0)
            parts = [broken, *verdict, held.tokens, *([self._scores(held, verdict)] if scored else [])]
            result.copy_(torch.cat([part.float() for part in parts]))

        self._logits[: k + 1].copy_(logits)
        held.tokens.copy_(draft.tokens)
        held.probabilities.copy_(draft.probabilities)
        self._replayer.run(("verify", k, self._stages, scored), work)
        values = result.tolist()
        broken, accepted, token, *drafted = map(int, values[: 3 + k])
        if broken:
            raise DraftlightError(
                "The model gave NaN scores. Its weights are damaged, or it needs a wider --dtype."
            )
        committed = [*drafted[:accepted], token]
        self._count(1, committed)
        pairs = list(zip(map(int, values[3 + k :: 2]), values[4 + k :: 2], strict=True))
        return Judgement(
            drafted, committed, [pairs[row * scored :][:scored] for row in range(len(committed))]
        )

    def _scores(self, draft: Draft, verdict: Verdict) -> Tensor:
        """[row][its token, then the likeliest][id, log-probability], flattened."""
        logprobs = (
            self._logits[: len(draft.tokens) + 1].log_softmax(-1).nan_to_num(LEAST_LOGPROB, 0, LEAST_LOGPROB)
        )
        chosen = torch.cat([draft.tokens, verdict.token]).scatter(0, verdict.accepted, verdict.token)
        ids = torch.cat([chosen.unsqueeze(1), logprobs.topk(self._scored - 1).indices], dim=1)
        return torch.stack([ids.float(), logprobs.gather(1, ids)], dim=-1).flatten()

    def _probabilities(self, rows: int, drafted: int) -> Tensor:
        draft = self._draft.tokens[:drafted]
        return probabilities(self._logits[:rows], self._counts, draft, self._numbers, self._stages)

    def _count(self, part: int, tokens: list[int]) -> None:
        if self._stages.penalised:
            ones = torch.ones(len(tokens), device=self.device)
            self._counts[part].index_add_(0, upload(tokens, self.device), ones)
