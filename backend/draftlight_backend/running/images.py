"""This gives the target the rows of a prompt's images, and ids by which the caches tell them apart."""

from collections import OrderedDict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from draftlight_backend.backends.interface import KEPT_ROWS_BYTES
from draftlight_backend.machine.device import is_out_of_memory, trim_heap
from draftlight_models.config.vision import VisionSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.network.tower import Tower, TowerWeights
from draftlight_models.text.image_support import PlacedImage


@dataclass
class Encoder:
    """It keeps the latest images' rows, for a chat whose earlier text changes."""

    spec: VisionSpec
    weights: TowerWeights
    device: torch.device
    dtype: torch.dtype
    threads: int
    hidden: int  # of the language model
    kept: OrderedDict[tuple[str, str], Tensor] = field(default_factory=OrderedDict)  # by scope and digest

    def rows_of(self, placed: PlacedImage, scope: str) -> Generator[float, None, Tensor]:
        key = scope, placed.image.digest
        rows = self.kept.pop(key, None)
        if rows is None:
            rows = yield from self._encode(placed)
            trim_heap()
        self.kept[key] = rows
        while sum(each.nbytes for each in self.kept.values()) > KEPT_ROWS_BYTES:
            self.kept.popitem(last=False)
        return rows

    def _encode(self, placed: PlacedImage) -> Generator[float, None, Tensor]:
        """PyTorch has all the threads only while the tower runs, since other replies run at its yields."""
        steps = Tower(self.spec, self.weights, self.device, self.dtype).encode(
            placed.image.pixels(), placed.layout
        )
        while True:
            usual = torch.get_num_threads()
            torch.set_num_threads(self.threads)
            try:
                share = next(steps)
            except StopIteration as end:
                return self._checked(end.value)
            except (RuntimeError, IndexError) as error:
                if is_out_of_memory(error) or self.device.type != "cpu":
                    raise
                raise DraftlightError(
                    f"The vision tower's weights do not match its settings: {error}"
                ) from error
            finally:
                torch.set_num_threads(usual)
            yield share

    def _checked(self, rows: Tensor) -> Tensor:
        if rows.shape[1] != self.hidden * (1 + len(self.spec.deepstack)) or not rows.isfinite().all():
            raise DraftlightError("The vision tower's weights are damaged, or were made for another model.")
        return rows


class RowRun(NamedTuple):
    start: int
    end: int
    placed: PlacedImage
    first_row: int


class PromptImages:
    """These are one reply's. Only the target's runner knows them by other ids than `row_token`."""

    def __init__(self, images: Sequence[PlacedImage], row_token: int, encoder: Encoder, scope: str) -> None:
        self.row_token = row_token
        self.grids = tuple((each.starts[0], *each.layout.grid) for each in images)
        self.share_encoded: float | None = None  # while an image is being encoded
        self._runs = [
            RowRun(start, start + each.layout.run_length, each, index * each.layout.run_length)
            for each in images
            for index, start in enumerate(each.starts)
        ]
        self._encoder = encoder
        self._scope = scope
        self._encoding: tuple[PlacedImage, Iterator[None]] | None = None  # a pause does not begin it anew
        self._rows = torch.empty(0)

    def keyed(self, tokens: list[int]) -> list[int]:
        """Gives an image's rows an id below zero, made from its digest."""
        keyed = list(tokens)
        for start, end, placed, _ in self._runs:
            if end < len(tokens) and tokens[start] == self.row_token:  # a timing runs on other tokens
                keyed[start:end] = [-1 - (int(placed.image.digest[:16], 16) >> 1)] * (end - start)
        return keyed

    def run_from(self, slot: int) -> RowRun | None:
        return next((run for run in self._runs if run.end > slot), None)

    def encode(self, run: RowRun) -> Iterator[None]:
        """Yields now and then until `rows` has the run's."""
        if not self._encoding or self._encoding[0] is not run.placed:
            self._encoding = run.placed, self._encode(run.placed)
        for _ in self._encoding[1]:
            yield

    def rows(self, run: RowRun, start: int, end: int) -> Tensor:
        return self._rows[run.first_row + start - run.start :][: end - start]

    def _encode(self, placed: PlacedImage) -> Iterator[None]:
        steps = self._encoder.rows_of(placed, self._scope)
        try:
            while True:
                self.share_encoded = next(steps)
                yield
        except StopIteration as end:
            self._rows = end.value
        except Exception:
            self._encoding = None  # for the round that is played again
            raise
        finally:
            self.share_encoded = None
