"""A reply's figures as JSON, in the database and in exports. A figure that is absent takes its default."""

from typing import Any

from draftlight_backend.events import Stats
from draftlight_backend.requests import LOSSY_RULES

from .fields import Field


def write_stats(stats: Stats) -> dict[str, Any]:
    return {
        "tokens": stats.tokens,
        "decode_tok_s": stats.decode_tok_s,
        "first_token_s": stats.first_token_s,
        "rounds": stats.rounds,
        "drafted": stats.drafted,
        "accepted": stats.accepted,
        "tokens_per_pass": stats.tokens_per_pass,
        "plain_tok_s": stats.plain_tok_s,
        "speedup": stats.speedup,
        "compiled": stats.compiled,
        "lossy_rule": stats.lossy_rule,
    }


def read_stats(stats: Field) -> Stats:
    return Stats(
        tokens=stats.get("tokens", Field.count, 0),
        decode_tok_s=stats.get("decode_tok_s", _measured, None),
        first_token_s=stats.get("first_token_s", _measured, None),
        rounds=stats.get("rounds", Field.count, 0),
        drafted=stats.get("drafted", Field.count, 0),
        accepted=stats.get("accepted", Field.count, 0),
        tokens_per_pass=stats.get("tokens_per_pass", _measured, None),
        plain_tok_s=stats.get("plain_tok_s", _measured, None),
        speedup=stats.get("speedup", _measured, None),
        compiled=stats.get("compiled", Field.flag, False),
        lossy_rule=stats.get("lossy_rule", _lossy_rule, None),
    )


def _measured(figure: Field) -> float | None:
    return figure.optional(Field.amount)


def _lossy_rule(rule: Field) -> str | None:
    return rule.optional(lambda named: named.word(LOSSY_RULES))
