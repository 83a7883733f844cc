"""This packs runs of tokens, traces and rounds for the database. The order of the fields is the format."""

import json
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from draftlight_backend.events import Token
from draftlight_backend.traces import Alternative, Candidate, Guess, Trace

from ..records import Mark, RoundRecord

REPLY_COLUMNS = ("model", "draft_model", "prompt_tokens", "context", "left_out", "error")  # stored unpacked
# A trace's row has its plain fields, its guess, its lists of candidates, and then each alternative.
_TOPS = ("target_top", "draft_top", "leftover_top")
_PLAIN = tuple(name for name in Trace._fields if name not in ("guess", *_TOPS, "alternatives"))


def compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def pack_tokens(tokens: Sequence[Token]) -> str:
    return compact([(token.id, token.text, token.origin, int(token.reasoning)) for token in tokens])


class SharedTokens(dict[tuple[Any, ...], Token]):
    """A chat repeats most of its tokens, and building them is most of the cost of opening it."""

    def __missing__(self, row: tuple[Any, ...]) -> Token:
        token_id, text, origin, reasoning = row
        self[row] = token = Token(id=token_id, text=text, origin=origin, reasoning=bool(reasoning))
        return token


def unpack_tokens(data: str, shared: SharedTokens) -> list[Token]:
    return [shared[tuple(row)] for row in json.loads(data)]


def with_traces(tokens: Sequence[Token], packed_traces: bytes) -> list[Token]:
    traces = unpack_traces(packed_traces)
    return [replace(token, trace=trace) for token, trace in zip(tokens, traces, strict=True)]


def pack_outline(tokens: Sequence[Token]) -> str:
    return compact([Mark.of(each.trace) for each in tokens])


def unpack_outline(data: str) -> list[Mark]:
    return [Mark(int(number), str(text), *map(int, doubt)) for number, text, *doubt in json.loads(data)]


def lacks_doubts(outline: str) -> bool:
    return len(json.loads(outline)[0]) < len(Mark._fields)


def unpack_rounds(data: str) -> list[RoundRecord]:
    """A row that an earlier version wrote is shorter, and the fields that it lacks take their defaults."""
    return [RoundRecord(*row) for row in json.loads(data)]


def pack_traces(tokens: Sequence[Token]) -> bytes:
    """Deflates a line of JSON, followed by the candidates' probabilities as doubles, which are shorter."""
    probabilities: list[float] = []
    rows = [token.trace and _trace_row(token.trace, probabilities) for token in tokens]
    return zlib.compress(
        compact(rows).encode() + b"\n" + struct.pack(f"<{len(probabilities)}d", *probabilities)
    )


def unpack_traces(data: bytes) -> list[Trace | None]:
    rows, _, doubles = zlib.decompress(data).partition(b"\n")
    probabilities = iter(struct.unpack(f"<{len(doubles) // 8}d", doubles))
    return [row and _trace(row, probabilities) for row in json.loads(rows)]


def _trace_row(trace: Trace, probabilities: list[float]) -> list[object]:
    tops = [getattr(trace, name) for name in _TOPS]
    probabilities += [candidate.probability for top in tops for candidate in top]
    named = [[(each.text, each.id) for each in top] for top in tops]
    return [*(getattr(trace, name) for name in _PLAIN), trace.guess, *named, *trace.alternatives]


def _trace(row: list[Any], probabilities: Iterator[float]) -> Trace:
    fields = dict(zip((*_PLAIN, "guess", *_TOPS), row, strict=False))
    fields["alternatives"] = tuple(Alternative(*each) for each in row[len(fields) :])
    fields["guess"] = fields["guess"] and Guess(*fields["guess"])
    for name in _TOPS:
        fields[name] = tuple(map(_candidate, fields[name], probabilities))
    return Trace(**fields)


def _candidate(stored: str | list[Any], probability: float) -> Candidate:
    """An earlier version stored the text alone."""
    text, token_id = (stored, None) if isinstance(stored, str) else stored
    return Candidate(text, probability, token_id)
