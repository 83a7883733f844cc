"""The page and the terminal say the same of a comparison of drafters, and fall back on the same prompts."""

import json
from collections.abc import Iterable
from dataclasses import replace

from draftlight.settings import ReplySettings
from draftlight_assets import read
from draftlight_backend.measure.comparison.records import Ranking, Sample
from draftlight_models.hub.identity import short_title
from draftlight_models.text.message import Message

REPLY_TOKENS = 96
SMALL_SAMPLE = 500  # tokens


def prompt_samples(settings: ReplySettings, prompts: Iterable[str] = ()) -> list[Sample]:
    """With no prompts, it takes those of `bench`."""
    lines = read("prompts/bench_prompts.jsonl").splitlines()
    settings = replace(settings, max_tokens=settings.max_tokens or REPLY_TOKENS)
    texts = list(prompts) or [json.loads(line)["turns"][0] for line in lines]
    return [Sample(settings.request([Message("user", text)])) for text in texts]


def basis(ranking: Ranking) -> str:
    model = short_title(ranking.model)
    replies = f"{ranking.replies} {'reply' if ranking.replies == 1 else 'replies'}"
    written = f", {ranking.written_replies} of them written just now" if ranking.written_replies else ""
    source = f"{replies} of {model} ({ranking.tokens:,} tokens{written})"
    words = f"Predicted from {source}, and from rounds timed on this machine."
    return f"{words} That is a small sample." if ranking.tokens < SMALL_SAMPLE else words
