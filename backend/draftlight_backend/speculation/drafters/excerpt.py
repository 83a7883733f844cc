"""A draft model reads a chat without its images, and may skip the middle of a long one.

It guesses nearly as well from the latest tokens.
"""

from collections import deque
from collections.abc import Sequence

from draftlight_backend.planning.budget import MOST_CHATS
from draftlight_backend.running.runner import Runner
from draftlight_models.text.image_support import PlacedImage

OPENING = 64  # tokens that always stay, since attention leans on the first, and the system prompt is there


class Excerpt:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.num_skipped = 0
        self.images: Sequence[PlacedImage] = ()
        self._used: deque[int] = deque(maxlen=MOST_CHATS)  # the cuts under which a chat may still be cached

    def of(self, tokens: list[int]) -> list[int]:
        return _without(self.num_skipped, self._text_of(tokens))

    def to_read(self, tokens: list[int]) -> list[int]:
        if self.num_skipped and self.num_skipped not in self._used:
            self._used.append(self.num_skipped)
        return self.of(tokens)

    def shorten(self, tokens: list[int], most_unread: int) -> None:
        """Keeps to an earlier cut where it can, so that a growing chat is never read twice."""
        tokens = self._text_of(tokens)
        most = max(len(tokens) - OPENING - most_unread, 0)
        earlier = (cut for cut in sorted(self._used) if cut <= most + most_unread // 2)
        cached = (cut for cut in earlier if self._runner.num_uncached(_without(cut, tokens)) <= most_unread)
        self.num_skipped = next(cached, most)

    def _text_of(self, tokens: list[int]) -> list[int]:
        for image in reversed(self.images):
            tokens = tokens[: image.starts[0]] + tokens[image.end :]
        return tokens


def _without(count: int, tokens: list[int]) -> list[int]:
    return tokens[:OPENING] + tokens[OPENING + count :] if count else tokens
