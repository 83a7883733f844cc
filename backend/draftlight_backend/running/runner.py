"""A runner holds one model with its cache, and knows which tokens are in that cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from draftlight_backend.machine.graphs import upload
from draftlight_backend.machine.timing import synchronize
from draftlight_backend.steps.interface import ROOT, Pass, Scores
from draftlight_backend.steps.step import Step
from draftlight_models.kernels.kv_cache import MAX_TREE_ROWS

from .images import PromptImages
from .prompt_cache import WORTH_COPYING, PromptCache, shared_prefix
from .prompt_files import ChatFiles

# A template writes a past turn without the tags that opened it, so the next prompt may lack these tokens.
PROMPT_TAIL = 16
CHECKPOINT_SPACING = 1024  # within a long prompt

# This is given the first slot, the tokens and their tapped states, once they are in the cache for good.
TapListener = Callable[[int, list[int], Tensor], None]


class Runner:
    """Callers name the tokens that they want. The runner keeps the cached prefix and computes the rest.

    That one operation covers a stop, an edit and a chat switch. Draft tokens stay on the device until their
    round is over, so they are pending until `commit` names the ones that were accepted.
    """

    def __init__(
        self, step: Step, context: int, vocabulary: int, prompt_cache: PromptCache | None = None
    ) -> None:
        """Without a prompt cache, the step must be able to start a pass at any slot."""
        self.step = step
        self.context = context
        self.vocabulary = vocabulary
        self.prompt_cache = prompt_cache
        self.listeners: list[TapListener] = []
        self.images: PromptImages | None = None  # of the reply that runs
        self._grids: Sequence[tuple[int, int, int]] = ()  # of the images that RoPE's tables are set for
        self._cached: list[int] = []
        self._num_pending = 0
        self._pending_states: Tensor | None = None

    def num_uncached(self, tokens: list[int]) -> int:
        tokens = self._keyed(tokens)
        if self.prompt_cache:
            return len(tokens) - self.prompt_cache.reusable(self._cached, tokens, len(tokens))
        return len(tokens) - shared_prefix(self._cached, tokens)

    def prefill(self, tokens: list[int]) -> Iterator[int]:
        """Caches all but the last token. Before each chunk, it yields how many are cached so far."""
        tokens = self._keyed(tokens)
        self._rewind(tokens, at_most=len(tokens) - 1)
        yield from self._prefill_up_to(tokens, len(tokens) - 1)

    def score(
        self,
        tokens: list[int],
        rows: int = 1,
        draft: Tensor | None = None,
        parents: Sequence[int] | None = None,
    ) -> Scores:
        """Scores what may follow each of the last `rows` tokens, and each draft token.

        The draft is a chain, unless `parents` gives an earlier draft token's index or ROOT for each.
        """
        num_drafted = 0 if draft is None else len(draft)
        tokens = self._keyed(tokens)
        self._rewind(tokens, at_most=len(tokens) - rows)
        max_rows = self.step.max_rows if parents is None else min(self.step.max_rows, MAX_TREE_ROWS)
        end = len(tokens) + num_drafted - max_rows
        if self.images:  # whose rows go in passes of their own
            end = max([end, *(slot + 1 for slot in range(max(end - 1, 0), len(tokens)) if tokens[slot] < 0)])
        for _ in self._prefill_up_to(tokens, end):
            pass
        uncached = tokens[len(self._cached) :]
        if parents is not None:
            parents = [*range(ROOT, len(uncached) - 1), *(len(uncached) + parent for parent in parents)]
        return self._fit_vocabulary(self._run(uncached, draft, rows + num_drafted, parents))

    def score_next(self, draft_token: Tensor) -> Scores:
        """Extends the pending draft by one token, and scores what may follow it."""
        return self._fit_vocabulary(self._run([], draft_token, 1))

    def commit(self, accepted: list[int], path: Sequence[int] | None = None) -> None:
        """Keeps the accepted draft tokens and drops the rest. In a tree, `path` gives their indices."""
        kept = accepted[: self._num_pending]  # a drafter never runs its last token
        self.step.commit(len(self._cached), range(len(kept)) if path is None else path)
        if self._pending_states is not None and kept:
            rows = upload(range(len(kept)) if path is None else path, self.step.device)
            self._tell_listeners(kept, self._pending_states[rows])
        self._cached += kept
        self._drop_pending()

    def can_pause(self) -> bool:
        """A reply that had to be read again would be slow, and on a GPU might go on otherwise."""
        return not self.prompt_cache or self.prompt_cache.can_hold(len(self._cached))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Other replies may use the runner meanwhile. Afterwards its cache is as it was."""
        if not (cache := self.prompt_cache):
            yield
            return
        held = cache.hold(self._cached)
        images, self.images = self.images, None
        try:
            yield
            self.images = images
            with self._invalidating_on_error():
                self._drop_pending()
                self._cached = cache.resume(held, self._cached)
        finally:
            cache.release(held)

    @contextmanager
    def showing(self, images: PromptImages | None) -> Iterator[None]:
        self.images = images
        try:
            yield
        finally:
            if self.images is images:
                self.images = None

    def store(self) -> Iterator[None]:
        """Writes the cached tokens to the chat's files, if it has any. It yields before each."""
        if self.prompt_cache:
            yield from self.prompt_cache.store(self._cached)

    def enter_scope(self, scope: str, files: ChatFiles | None = None, kernels: str = "") -> None:
        """From here on, only what was read in this scope, or lies in these files, counts as cached."""
        if self.prompt_cache:
            self.prompt_cache.use_files(files, kernels)
            with self._invalidating_on_error():
                self._cached = self.prompt_cache.enter_scope(scope, self._cached)

    def invalidate(self) -> None:
        """Forgets every chat. Call it for a cold start, or when something else has written to the cache."""
        self._cached = []
        self._drop_pending()
        if self.prompt_cache:
            self.prompt_cache.clear()

    def _keyed(self, tokens: list[int]) -> list[int]:
        return self.images.keyed(tokens) if self.images else tokens

    def _rewind(self, tokens: list[int], at_most: int) -> None:
        self._drop_pending()
        if not self.prompt_cache:
            del self._cached[min(shared_prefix(self._cached, tokens), at_most) :]
            return
        with self._invalidating_on_error():
            length = self.prompt_cache.switch(self._cached, tokens, at_most)
        self._cached = tokens[:length]

    def _drop_pending(self) -> None:
        self._num_pending = 0
        self._pending_states = None

    def _prefill_up_to(self, tokens: list[int], end: int) -> Iterator[int]:
        """Keeps checkpoints where the last turn ended, along a long prompt, and at the prompt's end."""
        least_gap = 2 * WORTH_COPYING
        while len(self._cached) < end:
            start = len(self._cached)
            yield start
            self._checkpoint(least_gap)
            least_gap = CHECKPOINT_SPACING
            stop = start + self.step.prefill_rows(end - start)
            image_rows = None
            if self.images and (run := self.images.run_from(start)):
                if tokens[start] < 0:
                    yield from (start for _ in self.images.encode(run))
                    stop = run.end if self.step.network.spec.rows_read_ahead else min(stop, run.end)
                    image_rows = self.images.rows(run, start, stop)
                    least_gap = 1 if stop == run.placed.end else least_gap  # for another question about it
                elif run.start > start:
                    stop = min(stop, run.start)
            self._run(tokens[start:stop], None, 0, None, min(start, end - PROMPT_TAIL), image_rows)
            # A GPU only queues the work, which would then delay Stop and count as the next round's.
            synchronize(self.step.device)
            if len(self._cached) == end:
                self._checkpoint(least_gap=1)

    def _checkpoint(self, least_gap: int) -> None:
        if self.prompt_cache:
            self.prompt_cache.checkpoint(len(self._cached), least_gap)

    def _run(
        self,
        tokens: list[int],
        draft: Tensor | None,
        num_scored: int,
        parents: Sequence[int] | None = None,
        num_final: int | None = None,
        image_rows: Tensor | None = None,
    ) -> Scores | None:
        if (grids := self.images.grids if self.images else ()) != self._grids:
            self.step.place_images(grids)
            self._grids = grids
        # Gemma 4 looks up its layers' inputs for an image's rows under the padding token, which is 0.
        parts = (
            [upload(tokens if image_rows is None else [0] * len(tokens), self.step.device)] if tokens else []
        )
        ids = torch.cat(parts if draft is None else [*parts, draft])
        start = len(self._cached) + self._num_pending
        if start + len(ids) > self.context:
            raise ValueError(f"{start + len(ids)} tokens do not fit a context of {self.context}")
        if self.vocabulary > self.step.vocab_rows:
            # A draft may lack some of the target's tokens. A stand-in costs acceptance, never exactness.
            ids = ids.clamp(max=self.step.vocab_rows - 1)
        num_final = len(self._cached) if num_final is None else num_final
        forward = Pass(ids, start, num_scored, parents, num_final, image_rows)
        scores, told = None, tokens
        with self._invalidating_on_error():
            if self.images and image_rows is not None:
                self.step.read_image(forward)
                told = [self.images.row_token] * len(tokens)
            else:
                scores = self.step(forward)
            if self.listeners:
                states = self.step.tapped
                self._tell_listeners(told, states[: len(tokens)])
                earlier = [] if self._pending_states is None else [self._pending_states]
                self._pending_states = torch.cat([*earlier, states[len(tokens) :]])
        self._cached += tokens
        self._num_pending += len(ids) - len(tokens)
        return scores

    def _tell_listeners(self, tokens: list[int], states: Tensor) -> None:
        for listener in self.listeners if tokens else ():
            listener(len(self._cached), tokens, states)

    @contextmanager
    def _invalidating_on_error(self) -> Iterator[None]:
        """Work that stops halfway leaves some layers ahead of others."""
        try:
            yield
        except BaseException:
            self.invalidate()
            raise

    def _fit_vocabulary(self, scores: Scores | None) -> Scores:
        """Cuts or pads the logits. Heads are padded to different sizes, and a padding row is no token."""
        assert scores is not None
        shortfall = self.vocabulary - scores.logits.shape[1]
        if shortfall > 0:
            return Scores(F.pad(scores.logits, (0, shortfall), value=-torch.inf), scores.hidden)
        return Scores(scores.logits[:, : self.vocabulary], scores.hidden)
