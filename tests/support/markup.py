"""Replies of chosen or generated Markdown, and what the page is sent for them."""

import json
import random
import re
import time
from itertools import count, islice, pairwise

from draftlight.chats.records import RoundRecord, Turn
from draftlight.chats.storage.keeper import Keeper
from draftlight.settings import ReplySettings
from draftlight.ui.preferences import Preferences
from draftlight.ui.routes.stream import Screen
from draftlight.ui.tabs import Tabs
from draftlight_backend.events import Finished, Round, Started, Stats, Token
from draftlight_backend.loading.loader import Loader
from draftlight_backend.requests import LoadOptions
from draftlight_backend.serving.worker import Worker
from draftlight_backend.traces import Trace
from tests.support.chatterbox import Counter

ORIGINS = ["accepted", "resampled", "bonus", "plain"]
TRACE = Trace(0, None, "exact", 0.1, True, "", 1.0, None, None, None, None, (), (), (), "")
ROUND_TOKENS = 4
FRAGMENTS = [
    *["\n", "\n", "\n\n", "\n\n", " ", "  ", "    ", "\t", "a", "b c", "1", "2", "é😀", "\r\n", "\0"],
    *["# ", "- ", "1. ", "> ", "---", "==", "**", "*", "_", "~~", "`", "```", "```py\n", "\\", "\\*"],
    *["|", "| a | 1 |\n|---|:-:|\n", "| b \\| c | 2 |\n", "[", "]", "](http://a.b)", "![a](b)", "<b>"],
    *["&amp;", "&#x41;", "<http://a.b/%41>", "](http://a.b 'title')", "\n[1]: http://a.b\n", "注意：", "。"],
    *["\n1945.", "\n7) ", "\n123456789. ", "| x | y | z |\n", "\n~~~ two words\n", "> > > > ", "- 1. - 1. "],
]
MATHS_AND_CODE = [
    *["$", "$$", "\n$$\n", "\n$$\n", "\\(", "\\)", "\n\\[\n", "\\]", "$x^2$", "\\frac{a}{b}", "^", "{", "}"],
    *["\n```python\n", "\n```js\n", "\n```\n", "def f", "return ", '"', "/*", "*/", "\n- b", "\n=\n"],
    *["$|x|$", "`a|b`", "$\\phantom{x}y$", "\\text{so}"],
]
# Each is a head, and a line that is repeated with a new number.
GROWING = {
    "list": ("", "{0}. The **item** number {0} is a `thing` to keep.\n"),
    "table": ("| Name | Size | Note |\n|---|--:|---|\n", "| row {0} | {0} kB | a **small** note |\n"),
    "code": ("```python\nclass Basket:\n", "    total_{0} = price * (1 - rate)  # after {0} discounts\n"),
    "nested list": ("1. Steps\n   - First\n", "     - step {0} of many\n\n"),
    "code in a quoted list": ("> - Run:\n>   ```js\n", ">   let x{0} = f('{0}');\n"),
    "paragraph": ("", "Sentence {0} has *some* words in it. "),
}


def tokens_of(pieces):
    return [Token(i, piece, ORIGINS[i % 4], trace=TRACE) for i, piece in enumerate(pieces)]


def pieces_of(text):
    """Cuts text up roughly as a tokenizer would."""
    return re.findall(r" ?[^\W\d]{1,6}|\n *|.", text)


def generated(seed, length=45):
    """Gives the texts of a reply's tokens, which end anywhere, inside markup too."""
    rng = random.Random(seed)
    text = "".join(rng.choices(FRAGMENTS + MATHS_AND_CODE * (seed % 3), k=length))
    cuts = [0, *sorted(rng.sample(range(1, len(text)), len(text) // 3)), len(text)]
    return [text[start:end] for start, end in pairwise(cuts)]


def growing(kind, length):
    head, line = GROWING[kind]
    return pieces_of(head + "".join(line.format(number) for number in islice(count(1), length // 5)))[:length]


class WatchedReply:
    """A reply that the caller feeds, and the patches that a tab is sent for it."""

    def __init__(self):
        self.keeper = Keeper(None)
        preferences = Preferences(self.keeper, ReplySettings(), {})
        self.tabs = tabs = Tabs(Worker(Loader(LoadOptions()), print), self.keeper, preferences)
        self._tab, self._screen, self.turn = tabs.of("tab"), Screen(tabs), Turn("Go on")
        self.conversation = self._tab.conversation
        record = self.conversation.record
        record.turns[self.turn.id], record.leaf = self.turn, self.turn.id

    def add(self, tokens):
        for start in range(0, len(tokens), ROUND_TOKENS):
            self.turn.tokens += tokens[start : start + ROUND_TOKENS]
            self.turn.rounds.append(RoundRecord("model", 4, 3, 0.005, 0.015))

    def update(self):
        return json.dumps(self._screen.patch(self._tab))

    def close(self):
        self.keeper.close()


class Reciter(Counter):
    """An engine that answers the message "3" with the fourth of its replies, a round at a time."""

    def __init__(self, replies, pause_s=0):
        self._replies, self._pause_s = replies, pause_s

    def reply(self, request, steering):
        tokens = tokens_of(self._replies[int(request.messages[-1].content)])
        yield Started(())
        for start in range(0, len(tokens), ROUND_TOKENS):
            time.sleep(self._pause_s)
            yield Round(tuple(tokens[start : start + ROUND_TOKENS]), 0, Stats())
        yield Finished("stop", (), Stats())
