"""A step takes a model's pass through its stages in turn, and then through its output head."""

import time
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from draftlight_backend.machine.graphs import Capture
from draftlight_models.kernels.cpu.limits import MAX_ROWS
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.rope import places_around, rotation_table
from draftlight_models.network.routine import Routine
from draftlight_models.network.transformer import run_layer

from .cache import Cache
from .head import HeadFilter
from .images import SingleLayer
from .interface import Pass, Scores
from .offload import Offload
from .stage import NO_SHAPES, Shapes, Stage


class Step:
    def __init__(
        self, stages: Sequence[Stage], context: int, taps: Sequence[int] = (), offload: Offload | None = None
    ) -> None:
        """`taps` names the layers whose outputs a drafter reads."""
        self.context = context
        self.taps = taps
        self.offload = offload
        self.host_s = 0.0  # what the CPU took of the last pass, if the model is split
        self.tapped = torch.empty(0)  # those outputs side by side, for every row of the last pass
        self.cache = Cache([stage.cache for stage in stages])
        self.head_filter = HeadFilter(stages[-1].network)
        self._use([replace(stage, taps=taps) for stage in stages])

    def _use(self, stages: Sequence[Stage]) -> None:
        last = stages[-1]
        self.stages = stages
        self.network = last.network  # which has the head
        self.device = last.device
        self.vocab_rows = last.network.spec.vocab_rows
        self.most_streamed = min(stage.max_rows for stage in stages)
        self.max_rows = min(self.most_streamed, MAX_ROWS) if self.offload else self.most_streamed
        network = self.head_filter.installed(last.network)
        head = Routine(
            lambda tokens, x, _: [network.logits(x)], network.spec.hidden, result_dtype=torch.float32
        )
        self._head = last.executor_of(head)
        # The table lies with the head, which may be the same one, and with the drafters that share it.
        lookup = Routine(lambda tokens, *_: [network.embed(tokens)], 0)
        self._lookup = last.executor_of(lookup) if stages[1:] else None

    def prefill_rows(self, remaining: int) -> int:
        """Says how much of a prompt the next pass should read."""
        streams_from = self.offload and self.offload.streams_from
        is_streamed = streams_from and streams_from <= min(remaining, self.most_streamed)
        return min(remaining, self.most_streamed if is_streamed else self.max_rows)

    def in_shapes(
        self,
        shapes: Shapes = NO_SHAPES,
        capture: Capture | None = None,
        layer: Callable[..., Tensor] = run_layer,
    ) -> "Step":
        """Gives a step on the same weights and caches. With no shapes, each pass runs as it comes."""
        twin = copy(self)
        twin._use(
            [replace(each, shapes=shapes, capture=capture, layer_function=layer) for each in self.stages]
        )
        return twin

    def on_reference_kernels(self) -> "Step":
        """Gives a step on the same weights and caches, with plain PyTorch in place of Triton."""
        twin = copy(self)
        twin._use([_on_reference_kernels(stage) for stage in self.stages])
        return twin.in_shapes()

    def read_image(self, forward: Pass) -> None:
        """Fills the caches from rows of a vision tower, which are the pass's embeddings."""
        spec = self.network.spec
        assert spec.vision and forward.embeddings is not None
        if not (spec.rows_read_ahead or spec.vision.deepstack):
            self(forward, is_image=True)
            return
        x, *further = forward.embeddings.split(spec.hidden, dim=1)
        self.cache.begin_pass(forward.start, (forward.start, forward.start), forward.rows)
        tapped: dict[int, Tensor] = {}
        for stage in self.stages:
            x = x.to(stage.device)
            for layer in stage.single_layers:
                x = layer.mix(x, forward.start, stage.max_rows if stage.is_native else None)
                x = torch.cat([self._feed_forward(layer, rows) for rows in x.split(self.max_rows)])
                x = x + further[layer.number].to(x) if layer.number < len(further) else x
                tapped |= {layer.number: x} if layer.number in self.taps else {}
        self._keep_tapped(tapped)

    def place_images(self, grids: Sequence[tuple[int, int, int]]) -> None:
        """Rewrites RoPE's tables where they lie, so that a pass still names its rows by their slots."""
        vision = self.network.spec.vision
        for stage in self.stages if vision and vision.rope_sections else ():
            ropes = (layer.mixer.rope for layer in stage.network.layer_specs.values())
            for rope, table in dict(zip(ropes, stage.rotations, strict=True)).items():
                if vision and rope and table is not None:
                    places = places_around(grids, len(table), vision.rope_sections, rope.dims // 2)
                    table.copy_(rotation_table(rope, places, self.context))

    def _feed_forward(self, layer: SingleLayer, rows: Tensor) -> Tensor:
        if self.offload:
            self.offload.begin_pass(len(rows))
        return layer.feed_forward(Pass(None, 0, embeddings=rows))[0]

    def _keep_tapped(self, by_layer: dict[int, Tensor]) -> None:
        if by_layer:
            self.tapped = torch.cat([by_layer[each].to(self.network.final_norm) for each in self.taps], dim=1)

    def __call__(self, forward: Pass, is_image: bool = False) -> Scores | None:
        """Runs the pass and fills the caches. Returns None if no row was to be scored."""
        shapes = self.stages[0].shapes
        most_rows = max(shapes.row_counts, default=0)
        is_divisible = (
            forward.parents is None and forward.embeddings is None and forward.num_scored <= most_rows
        )
        if is_divisible and most_rows < forward.rows <= shapes.most_pieces * most_rows:
            return self._run_in_two(forward, forward.rows - most_rows)

        hidden = forward.embeddings
        if hidden is None and self._lookup:
            (hidden,) = self._lookup(Pass(forward.tokens, 0))
        executors = [stage.from_tokens if hidden is None else stage.from_embeddings for stage in self.stages]
        executors[0] = self.stages[0].from_image if is_image else executors[0]
        backlog = self.cache.backlog_of(forward.start, forward.num_final)
        rows = max(executor.padded_rows(forward, backlog) for executor in executors)
        self.cache.begin_pass(forward.start, backlog, rows)
        if self.offload:
            self.offload.begin_pass(forward.rows)
        self.host_s = 0.0
        tapped: list[Tensor] = []
        for stage, executor in zip(self.stages, executors, strict=True):
            is_last = stage is self.stages[-1]
            moved = _on(stage, forward, hidden)
            began = time.perf_counter()
            hidden, *more = executor(moved, backlog, is_last and not forward.num_scored)
            self.host_s += time.perf_counter() - began if stage.is_native and not is_last else 0
            tapped += more
        self.host_s += self.offload.seconds if self.offload else 0
        self._keep_tapped(dict(zip(sorted(set(self.taps)), tapped, strict=True)))
        if not forward.num_scored:
            return None
        assert hidden is not None
        scored = hidden[-forward.num_scored :]
        (logits,) = self._head(Pass(None, 0, embeddings=scored))
        return Scores(self.head_filter.finish(logits), scored)

    def commit(self, start: int, path: Sequence[int]) -> None:
        """Keeps the slots `start + offset`, for each offset in `path`, as the ones that follow `start`."""
        if list(path) != list(range(len(path))):  # a chain's are in place already
            for stage in self.stages:
                stage.keep_path(start, path)

    def _run_in_two(self, forward: Pass, first_rows: int) -> Scores | None:
        assert forward.tokens is not None
        final = forward.start if forward.num_final is None else forward.num_final
        self(Pass(forward.tokens[:first_rows], forward.start, num_final=final))
        earlier = self.tapped
        rest = Pass(
            forward.tokens[first_rows:], forward.start + first_rows, forward.num_scored, num_final=final
        )
        scores = self(rest)
        if self.taps:
            self.tapped = torch.cat([earlier, self.tapped])
        return scores


def _on(stage: Stage, forward: Pass, embeddings: Tensor | None) -> Pass:
    """Gives the pass as this stage takes it: on its device, with the output of the stage before."""
    assert forward.tokens is not None
    if embeddings is None and forward.tokens.device == stage.device:
        return forward
    rows = None if embeddings is None else embeddings.to(stage.device)
    return replace(forward, tokens=forward.tokens.to(stage.device), embeddings=rows)


def _on_reference_kernels(stage: Stage) -> Stage:
    if not isinstance(stage.network.kernels, TorchKernels):
        return stage
    kernels = stage.network.kernels.reference()
    network = replace(stage.network, kernels=kernels)
    return replace(stage, network=network, max_rows=min(stage.max_rows, kernels.prefill_rows))
