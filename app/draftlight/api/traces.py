"""This gives a token's trace as JSON, for the API and for `generate`."""

from collections.abc import Iterable
from typing import Any

from draftlight.figures import token_json
from draftlight_backend.events import Logprob, Token
from draftlight_backend.traces import Candidate, Trace


def traced_json(token: Token) -> dict[str, Any]:
    """A token without a trace gives only its id, text and origin."""
    return token_json(token) | (
        _trace_json(token.trace) | {"verdict": _verdict(token)} if token.trace else {}
    )


def logprob_json(token: Token) -> dict[str, Any]:
    """This is OpenAI's shape."""

    def entry(logprob: Logprob) -> dict[str, Any]:
        return {"token": spelling(logprob), "logprob": logprob.value, "bytes": list(logprob.data)}

    return entry(token.logprobs[0]) | {"top_logprobs": list(map(entry, token.logprobs[1:]))}


def spelling(logprob: Logprob) -> str:
    return logprob.data.decode(errors="backslashreplace")


def _verdict(token: Token) -> str:
    """Says what became of the guess at this place. An alternative that wins may follow a rejected one."""
    assert token.trace
    if token.trace.guess is None:
        return "alternative" if token.origin == "accepted" else "undrafted"
    if any(each.won for each in token.trace.alternatives):
        return "alternative"
    return "accepted" if token.origin == "accepted" else "rejected"


def _trace_json(trace: Trace) -> dict[str, Any]:
    return {
        "round": trace.round,
        "drafter": trace.drafter,
        "rule": "greedy" if trace.greedy else trace.rule,
        "p": trace.p,
        "q": trace.q,
        "guess": trace.guess._asdict() if trace.guess else None,
        "rejected": trace.rejected,
        "alternatives": [each._asdict() for each in trace.alternatives],
        "target_top": _candidates(trace.target_top),
        "draft_top": _candidates(trace.draft_top),
        "leftover_top": _candidates(trace.leftover_top),
    }


def _candidates(top: Iterable[Candidate]) -> list[dict[str, Any]]:
    return [each._asdict() for each in top]
