"""This draws the worked example of "How it works" thousands of times through each rule."""

import secrets

from draftlight_backend.requests import DEFAULT_THRESHOLD, LOSSY_RULES, RULES
from draftlight_models.progress import Progress

from .charts import bar_chart
from .experiment import Experiment

WORDS = ("mat", "sofa", "roof", "moon")
P = (0.3, 0.1, 0.4, 0.2)
Q = (0.4, 0.45, 0.12, 0.03)
BATCH = 250
BATCHES = 20


class Draws(Experiment):
    KIND = "how"

    def __init__(self) -> None:
        super().__init__()
        self.counts = {rule: [0] * len(WORDS) for rule in RULES}

    def _run(self) -> None:
        from draftlight_backend.sampling.rules import first_tokens  # brings torch

        for batch in range(BATCHES):
            self.progress = Progress("Drawing", batch, BATCHES)
            for rule, counts in self.counts.items():
                self._check_wanted()
                new = first_tokens(rule, P, Q, DEFAULT_THRESHOLD, BATCH, secrets.randbits(32))
                self.counts[rule] = [a + b for a, b in zip(counts, new, strict=True)]

    def _results(self, is_over: bool) -> str:
        return (
            f'<div class="dl-charts dl-draws">{"".join(map(self._figure, RULES))}</div>'
            "<p><small>A bar is the share of the draws that gave a token. Its line is q.</small></p>"
        )

    def _figure(self, rule: str) -> str:
        counts = self.counts[rule]
        draws = sum(counts)
        fractions = [count / max(draws, 1) for count in counts]
        notes = [f"{count:,} of {draws:,} draws" for count in counts]
        label = ' <span class="dl-lossy">lossy</span>' * (rule in LOSSY_RULES)
        return (
            f'<figure data-rule="{rule}"><figcaption>{rule}{label} '
            f"<small>{draws:,} draws</small></figcaption>"
            f"{bar_chart(WORDS, fractions, Q, notes)}</figure>"
        )
