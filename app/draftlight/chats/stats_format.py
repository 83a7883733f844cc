"""This is a reply's figures as JSON, in the database and in exports. An absent figure takes its default."""

from typing import Any, Literal

from draftlight.validation import Amount, Count, StrictModel
from draftlight_backend.events import Stats


class StatsFormat(StrictModel):
    tokens: Count = 0
    decode_tok_s: Amount | None = None
    first_token_s: Amount | None = None
    rounds: Count = 0
    drafted: Count = 0
    accepted: Count = 0
    tokens_per_pass: Amount | None = None
    plain_tok_s: Amount | None = None
    speedup: Amount | None = None
    compiled: bool = False
    lossy_rule: Literal["threshold", "strict"] | None = None


def write_stats(stats: Stats) -> dict[str, Any]:
    return {name: getattr(stats, name) for name in StatsFormat.model_fields}


def read_stats(text: str) -> Stats:
    return Stats(**dict(StatsFormat.model_validate_json(text)))
