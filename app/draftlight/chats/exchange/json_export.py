"""This writes a whole chat as JSON. The names here and in the records' fields are the format."""

import json
from typing import Any

from draftlight_backend.events import Token
from draftlight_backend.traces import Candidate, Trace
from draftlight_models.errors import DraftlightError

from ..records import ChatRecord, RoundRecord, Turn
from ..stats_format import write_stats

FORMAT = "draftlight-chat"
VERSION = 2


def to_json(chat: ChatRecord) -> str:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "id": chat.id,
        "title": chat.title,
        "system": chat.system,
        "preset": chat.preset and chat.preset._asdict(),
        "leaf": chat.leaf,
        "chosen": sorted(chat.chosen),
        "updated": chat.updated,
        "turns": [_turn(turn) for turn in list(chat.turns.values())],
    }
    try:
        return json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":")) + "\n"
    except ValueError as error:
        raise DraftlightError("The chat holds a number that is not finite, which JSON cannot.") from error


def _turn(turn: Turn) -> dict[str, Any]:
    return {
        "id": turn.id,
        "parent": turn.parent,
        "created": turn.created,
        "message": turn.message,
        "attachments": [file._asdict() for file in turn.attachments],
        "model": turn.model,
        "draft_model": turn.draft_model,
        "settings": turn.settings,
        "ending": turn.ending or "interrupted",
        "error": turn.error,
        "notices": turn.notices[:],
        "stats": write_stats(turn.stats),
        "prompt_tokens": turn.prompt_tokens,
        "context": turn.context,
        "left_out": turn.left_out,
        "tokens": [_token(token) for token in turn.tokens[:]],
        "rounds": [_round(record) for record in turn.rounds[:]],
    }


def _round(record: RoundRecord) -> dict[str, Any]:
    return {
        "drafter": record.drafter,
        "drafted": record.drafted,
        "accepted": record.accepted,
        "draft_s": record.draft_s,
        "verify_s": record.verify_s,
        "auto": record.auto,
        "alternatives": record.alternatives,
        "alternatives_won": record.alternatives_won,
    }


def _token(token: Token) -> dict[str, Any]:
    return {
        "id": token.id,
        "text": token.text,
        "origin": token.origin,
        "reasoning": token.reasoning,
        "trace": token.trace and _trace(token.trace),
    }


def _trace(trace: Trace) -> dict[str, Any]:
    return {
        "round": trace.round,
        "drafter": trace.drafter,
        "rule": trace.rule,
        "threshold": trace.threshold,
        "greedy": trace.greedy,
        "spelling": trace.spelling,
        "q": trace.q,
        "p": trace.p,
        "number": trace.number,
        "guess": trace.guess and trace.guess._asdict(),
        "leftover_share": trace.leftover_share,
        "target_top": _candidates(trace.target_top),
        "draft_top": _candidates(trace.draft_top),
        "leftover_top": _candidates(trace.leftover_top),
        "rejected": trace.rejected,
        "alternatives": [each._asdict() for each in trace.alternatives],
    }


def _candidates(top: tuple[Candidate, ...]) -> list[tuple[object, ...]]:
    return [each[:2] if each.id is None else each for each in top]
