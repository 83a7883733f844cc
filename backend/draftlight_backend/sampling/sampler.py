"""The sampler draws and verifies tokens on the device, with one host read a round."""

import random
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from draftlight_backend.machine.graphs import Capture, Replayer, upload
from draftlight_backend.requests import MAX_K, Sampling, Speculation
from draftlight_models.kernels.handoff import Work

from .constraint import UNGUIDED, Constraint, Guidance, Path
from .coupled import noise_at
from .host_draft import draw_on_host
from .judgement import Judgement, read_judgement
from .probabilities import (
    LOGIT_LIMIT,
    NUM_PARAMETERS,
    penalised,
    stages_and_parameters,
    to_probabilities,
    top_token,
)
from .readout import chosen_tokens, evidence_table, logprob_table, target_evidence_table
from .rules import Randomness, apply_rule, draw_draft, draw_target
from .tree import Tree
from .verify import Draft, keep_agreeing

MAX_ROWS = MAX_K + 1
PROMPT_COUNTS = 0
REPLY_COUNTS = 1


class Sampler:
    """At temperature 0 every rule keeps a draft token just if it is the target's top token.

    The probabilities are then only for `auto` and the trace, and are those at temperature 1.

    A draft token is drawn in one graph, whatever its place, since a draft's pass is too short to hide the
    launches. Verifying needs no graph: its launches queue while the card is busy with the target's pass.

    In each buffer the chain has the first rows and the alternatives the last.

    Under a constraint, every row of logits is masked by what the grammar allows after that row's tokens.
    Those must be read first, so only then does a round read the device more than once.
    """

    def __init__(self, vocabulary: int, device: torch.device, capture: Capture | None = None) -> None:
        self.vocabulary = vocabulary
        self.device = device
        zeros = partial(torch.zeros, device=device)
        self._draft_logits = zeros(1, vocabulary)
        self._draft_index = zeros(1, dtype=torch.int64)
        self._draft = Draft(zeros(MAX_K, dtype=torch.int64), zeros(MAX_K, vocabulary))
        self._token_counts = zeros(2, vocabulary)
        self._bias = zeros(vocabulary)
        self._allowed = zeros(MAX_ROWS, vocabulary, dtype=torch.bool)
        self.constraint: Constraint | None = None
        self._parameters = zeros(NUM_PARAMETERS)
        # One upload a round fills this: the draft's uniforms, the target's, and the lossy rule's threshold.
        self._round_inputs = zeros(2 * MAX_ROWS + 1)
        self._threshold = self._round_inputs[-1]
        draft_uniforms, target_uniforms = self._round_inputs[:-1].chunk(2)
        self._randomness = Randomness(draft_uniforms, target_uniforms, zeros(MAX_ROWS, vocabulary))
        self.use_graphs(capture)
        self.begin_reply(Sampling(), [])

    def use_graphs(self, capture: Capture | None) -> None:
        self._replayer = Replayer(capture)
        self.host_reads_are_free = self.device.type == "cpu" and capture is None

    def begin_reply(
        self,
        sampling: Sampling,
        prompt: list[int],
        logprobs: int | None = None,
        trace: bool = False,
        guidance: Guidance = UNGUIDED,
    ) -> None:
        self._num_logprobs = 0 if logprobs is None else 1 + min(logprobs, self.vocabulary)
        self._traced = trace
        self._seed = random.getrandbits(64) if sampling.seed is None else sampling.seed % 2**64
        self._random = random.Random(self._seed)
        self._settings = replace(sampling, seed=self._seed), logprobs, trace, guidance
        self._noise: dict[int, Tensor] = {}  # by position, since a rejected draft's places come up again
        stages, parameters = stages_and_parameters(sampling, self.vocabulary, self.host_reads_are_free)
        self._stages = stages._replace(biased=bool(guidance.logit_bias), masked=bool(guidance.constraint))
        self.constraint = guidance.constraint
        if guidance.logit_bias:
            ids, values = zip(*guidance.logit_bias, strict=True)
            self._bias.zero_()[upload(ids, self.device)] = upload(values, self.device, torch.float32)
        self._parameters.copy_(upload(parameters, self.device, torch.float32))
        self._token_counts.zero_()
        self._count_tokens(PROMPT_COUNTS, prompt)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Other replies may use the sampler meanwhile. Afterwards this one draws as it would have."""
        sampling, logprobs, trace, guidance = self._settings
        stream, counts = self._random, self._token_counts.clone()
        yield
        self.begin_reply(sampling, [], logprobs, trace, guidance)
        self._random = stream
        self._token_counts.copy_(counts)

    @property
    def is_greedy(self) -> bool:
        return self._stages.greedy

    def begin_round(self, position: int, speculation: Speculation) -> None:
        self._position = position
        self._rule = "greedy" if self.is_greedy else speculation.rule or "exact"
        self._noise = {at: noise for at, noise in self._noise.items() if at >= position}
        # They have 24 bits, so that none rounds up to 1 in float32.
        self._uniforms = [self._random.getrandbits(24) / 2**24 for _ in range(2 * MAX_ROWS)]
        self._round_inputs.copy_(upload([*self._uniforms, speculation.threshold], self.device, torch.float32))
        if speculation.k:  # before the round is timed
            self._replayer.prepare(*self._drawing())

    def draft(self, length: int) -> Draft:
        """Gives this round's first `length` draws. The next round overwrites them."""
        return Draft(self._draft.tokens[:length], self._draft.probabilities[:length])

    def draw_draft_token(self, logits: Tensor, index: int) -> Tensor:
        if not self._drew_on_host(logits, index):
            self._draft_logits.copy_(logits)
            self._draft_index.fill_(index)
            self._load_noise(0, index)
            if self.constraint:
                self._load_masks(0, [self._drafted(index)])
            self._replayer.run(*self._drawing())
        return self._draft.tokens[index : index + 1]

    def draft_forced_token(self, index: int) -> bool:
        """Drafts the token at `index` if a grammar leaves no choice there, which needs no logits."""
        forced = self.constraint.forced(self._drafted(index)) if self.constraint else ()
        if forced:
            self._draft.tokens[index] = forced[0]
            self._draft.probabilities[index].zero_()[forced[0]] = 1
        return bool(forced)

    def can_go_on(self, length: int) -> bool:
        """Says whether a grammar, if there is one, allows more after the first `length` draft tokens."""
        return not self.constraint or self.constraint.is_open(self._drafted(length))

    def confidence(self, index: int) -> float:
        """Reads the probability that the draft gave its own token. Call it only if host reads are free."""
        return float(self._draft.probabilities.numpy()[index, self._draft.tokens.numpy()[index]])

    def judge(self, logits: Tensor, tree: Tree) -> Judgement:
        """Applies the round's rule to the chain, then walks the alternatives. This is the one host read."""
        k = len(tree.chain.tokens)
        tokens = tree.tokens()
        if self.constraint:
            drafted = tuple(tokens.tolist())
            self._load_masks(0, [drafted[:length] for length in range(k + 1)])
            self._load_masks(MAX_ROWS - len(tree.nodes), [node.tokens for node in tree.tried(drafted)])
        num_passed, table = self._verify(logits[: k + 1], tree.chain)
        if tree.nodes:
            table = torch.cat([table, self._follow(logits[k + 1 :], tree, tokens)])
        result = torch.cat([logits.sum().isnan()[None], num_passed, tokens, table.flatten()])
        judgement = read_judgement(result.tolist(), tree, self._uniforms[MAX_ROWS:], self._num_logprobs)
        self._count_tokens(REPLY_COUNTS, judgement.committed)
        return judgement

    def noise_at(self, position: int) -> Tensor:
        return noise_at(self._seed, position, self.vocabulary, self.device)

    def _drawing(self) -> tuple[Hashable, Work]:
        return (self._stages, self._rule == "coupled"), self._draw

    def _drew_on_host(self, logits: Tensor, index: int) -> bool:
        """Takes the quicker way, where it applies."""
        if not self.host_reads_are_free or self._stages.penalised or self._rule == "coupled":
            return False
        row = logits.numpy()[0]
        if self._stages.biased:
            row = row + self._bias.numpy()
        if self.constraint and (allowed := self.constraint.allowed(self._drafted(index))) is not None:
            row = np.where(allowed, row, np.float32(-np.inf))
        if not abs(row.max()) < LOGIT_LIMIT:  # NaN included
            return False
        uniform = None if self.is_greedy else self._uniforms[index]
        p = self._draft.probabilities.numpy()[index]
        token = draw_on_host(row, self._parameters.tolist()[3:], self._stages.truncated, uniform, p)
        self._draft.tokens.numpy()[index] = token
        return True

    def _draw(self) -> None:
        index = self._draft_index
        earlier = (
            (torch.arange(MAX_K, device=self.device) < index).float()[None]
            if self._stages.penalised
            else None
        )
        logits = self._adjusted(self._draft_logits, slice(1), self._draft.tokens, earlier)
        p = to_probabilities(logits, self._parameters, self._stages.for_draft())
        if self.is_greedy:
            token = top_token(logits)
        else:
            randomness = self._randomness._replace(draft=self._randomness.draft.index_select(0, index))
            token = draw_draft(self._rule, p[0], randomness, 0)
        self._draft.probabilities.index_copy_(0, index, p)
        self._draft.tokens.index_copy_(0, index, token)

    def _verify(self, logits: Tensor, draft: Draft) -> tuple[Tensor, Tensor]:
        """Gives how many of the chain's tokens pass, and the table of its rows."""
        rows = slice(len(logits))
        for index in range(len(logits)):
            self._load_noise(index, index)
        adjusted = self._adjusted(logits, rows, draft.tokens)
        q = self._target_probabilities(adjusted)
        if self.is_greedy:
            verdict = keep_agreeing(draft, top_token(adjusted))
        else:
            verdict = apply_rule(self._rule, draft, q, self._randomness, self._threshold)
        evidence = evidence_table(draft, q, verdict, self._noise_of(rows)) if self._traced else None
        return verdict.accepted, self._table(logits, chosen_tokens(draft, verdict), evidence)

    def _follow(self, logits: Tensor, tree: Tree, tokens: Tensor) -> Tensor:
        """Draws the target's own token after each alternative, in case that alternative wins."""
        rows = slice(-len(logits), None)
        for row, node in enumerate(tree.nodes, rows.start):
            self._load_noise(row, len(node.lineage))
        lineages = (
            upload(tree.lineage_table(), self.device, torch.float32) if self._stages.penalised else None
        )
        adjusted = self._adjusted(logits, rows, tokens, lineages)
        q = self._target_probabilities(adjusted)
        if self.is_greedy:
            chosen = top_token(adjusted).unsqueeze(1)
        else:
            chosen = draw_target(self._rule, q, self._randomness, rows)
        evidence = target_evidence_table(q, chosen, self._noise_of(rows)) if self._traced else None
        return self._table(logits, chosen, evidence)

    def _target_probabilities(self, logits: Tensor) -> Tensor:
        is_needed = self._traced or not self.is_greedy
        return to_probabilities(logits, self._parameters, self._stages) if is_needed else logits

    def _table(self, logits: Tensor, chosen: Tensor, evidence: Tensor | None) -> Tensor:
        columns = [chosen.float()]  # ids are exact in float32
        if self._num_logprobs:
            columns.append(logprob_table(logits, chosen, self._num_logprobs))
        if evidence is not None:
            columns.append(evidence)
        return torch.cat(columns, dim=1)

    def _load_noise(self, row: int, depth: int) -> None:
        if self._rule != "coupled":
            return
        position = self._position + depth
        if position not in self._noise:
            self._noise[position] = self.noise_at(position)
        self._randomness.noise[row].copy_(self._noise[position])

    def _noise_of(self, rows: slice) -> Tensor | None:
        return self._randomness.noise[rows] if self._rule == "coupled" else None

    def _drafted(self, length: int) -> Path:
        return tuple(self._draft.tokens[:length].tolist())

    def _load_masks(self, first_row: int, paths: Sequence[Path]) -> None:
        """No verdict reaches a row whose path breaks the grammar, so any mask will do there."""
        assert self.constraint
        for row, path in enumerate(paths, first_row):
            if (allowed := self.constraint.allowed(path)) is None:
                self._allowed[row].fill_(True)
            else:
                self._allowed[row].copy_(torch.from_numpy(allowed), non_blocking=self.device.type == "cuda")

    def _adjusted(self, logits: Tensor, rows: slice, draft: Tensor, lineages: Tensor | None = None) -> Tensor:
        """Applies the bias, the penalties and the masks of these rows."""
        logits = logits + self._bias if self._stages.biased else logits
        logits = penalised(logits, self._token_counts, draft, self._parameters, self._stages, lineages)
        return torch.where(self._allowed[rows], logits, -torch.inf) if self._stages.masked else logits

    def _count_tokens(self, part: int, tokens: list[int]) -> None:
        if self._stages.penalised:
            ones = torch.ones(len(tokens), device=self.device)
            self._token_counts[part].index_add_(0, upload(tokens, self.device), ones)
