"""This writes the tokens that stand for an image in a prompt, and finds their places among its ids."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from draftlight_models.config.vision import Layout, VisionSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.images import IMAGE_MARK, Image

from .tokenizer import Tokenizer

TOKEN_NAME = re.compile("<[^<>]+>")
STAND_IN = "<pad>"  # some of Gemma 3's files lack the token for a row, whose embedding is never read


class PlacedImage(NamedTuple):
    image: Image
    layout: Layout
    starts: tuple[int, ...]  # of each run of its rows, in the prompt

    @property
    def end(self) -> int:
        return self.starts[-1] + self.layout.run_length


class ImageSupport:
    def __init__(self, spec: VisionSpec, tokenizer: Tokenizer) -> None:
        """Raises if the vocabulary lacks the family's tokens."""
        self.spec = spec
        shown, row, before, after = spec.tokens
        self.shown = shown
        framing = TOKEN_NAME.findall(shown + before + after)
        tokenizer.make_controls([*framing, row, STAND_IN])
        self._row = row if row in tokenizer.controls or spec.kind != "gemma3" else STAND_IN
        if self._row not in tokenizer.controls:
            raise DraftlightError(f"Its vocabulary has no {row}.")
        self.row_token = tokenizer.controls[self._row]
        self._place = re.compile(f"{re.escape(shown)}|{IMAGE_MARK.pattern}")

    def expanded(self, prompt: str, images: Sequence[Image]) -> str:
        if len(self._place.findall(prompt)) != len(images):
            raise DraftlightError("The model's chat template does not show every image of this chat.")
        layouts = (self.spec.layout(image.width, image.height) for image in images)
        return self._place.sub(lambda _: self.spec.written(next(layouts), self._row), prompt)

    def placed(self, ids: list[int], images: Sequence[Image]) -> tuple[PlacedImage, ...]:
        found = []
        end = 0
        for image in images:
            layout = self.spec.layout(image.width, image.height)
            starts = []
            for _ in range(layout.num_runs):
                starts.append(ids.index(self.row_token, end))
                end = starts[-1] + layout.run_length
            found.append(PlacedImage(image, layout, tuple(starts)))
        return tuple(found)
