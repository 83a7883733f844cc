"""A reply's draws and verdicts, computed on the device in fixed buffers, with one host read a round."""

import random
from functools import partial

import torch
from torch import Tensor

from draftlight_models.errors import DraftlightError

from .graphs import Capture, Replayer, upload
from .requests import MAX_K, Sampling
from .sampling import draw, probabilities, stages_and_numbers
from .verify import Draft, verify


class Sampler:
    def __init__(self, vocabulary: int, device: torch.device, capture: Capture | None = None) -> None:
        self.vocabulary, self.device = vocabulary, device
        zeros = partial(torch.zeros, device=device)
        self._logits = zeros(MAX_K + 1, vocabulary)
        self._draft = Draft(zeros(MAX_K, dtype=torch.int64), zeros(MAX_K, vocabulary))
        self._counts = zeros(2, vocabulary)
        self._numbers = zeros(len(stages_and_numbers(Sampling(), vocabulary, False)[1]))
        self._uniforms = zeros(2, MAX_K + 1)  # the draft's and the verifier's, which must never be the same
        self._result = zeros(MAX_K + 3, dtype=torch.int64)
        self.use_graphs(capture)

    def use_graphs(self, capture: Capture | None) -> None:
        self._replayer = Replayer(capture)
        self._may_read = self.device.type == "cpu" and capture is None

    def begin_reply(self, sampling: Sampling, prompt: list[int]) -> None:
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

    def judge(self, logits: Tensor, draft: Draft) -> tuple[list[int], list[int]]:
        """The draft's tokens, and the tokens that the round commits. This is the round's one host read."""
        k = len(draft.tokens)
        held = self.draft(k)

        def work() -> None:
            verdict = verify(held, self._probabilities(k + 1, k), self._uniforms[1, : k + 1])
            broken = self._logits[: k + 1].sum().isnan().long().unsqueeze(0)
            self._result[: k + 3].copy_(torch.cat([broken, *verdict, held.tokens]))

        self._logits[: k + 1].copy_(logits)
        held.tokens.copy_(draft.tokens)
        held.probabilities.copy_(draft.probabilities)
        self._replayer.run(("verify", k, self._stages), work)
        broken, accepted, token, *drafted = self._result[: k + 3].tolist()
        if broken:
            raise DraftlightError(
                "The model gave NaN scores. Its weights are damaged, or it needs a wider --dtype."
            )
        committed = [*drafted[:accepted], token]
        self._count(1, committed)
        return drafted, committed

    def _probabilities(self, rows: int, drafted: int) -> Tensor:
        draft = self._draft.tokens[:drafted]
        return probabilities(self._logits[:rows], self._counts, draft, self._numbers, self._stages)

    def _count(self, part: int, tokens: list[int]) -> None:
        if self._stages.penalised:
            ones = torch.ones(len(tokens), device=self.device)
            self._counts[part].index_add_(0, upload(tokens, self.device), ones)
