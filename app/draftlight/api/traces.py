"""This gives a token's trace as JSON, for the API and for `generate`."""

from typing import Any

from draftlight.figures import token_json
from draftlight_backend.events import Logprob, Token
from draftlight_backend.traces import spelling


def traced_json(token: Token) -> dict[str, Any]:
    """A token without a trace gives only its id, text and origin."""
    if not (trace := token.trace):
        return token_json(token)
    lists = ("alternatives", "target_top", "draft_top", "leftover_top")
    return {
        **token_json(token),
        **{name: getattr(trace, name) for name in ("round", "drafter", "p", "q", "rejected")},
        **{name: [each._asdict() for each in getattr(trace, name)] for name in lists},
        "rule": "greedy" if trace.greedy else trace.rule,
        "guess": trace.guess._asdict() if trace.guess else None,
        "verdict": _verdict(token),
    }


def logprob_json(token: Token) -> dict[str, Any]:
    """This is OpenAI's shape."""

    def entry(logprob: Logprob) -> dict[str, Any]:
        return {"token": spelling(logprob.data), "logprob": logprob.value, "bytes": list(logprob.data)}

    return entry(token.logprobs[0]) | {"top_logprobs": list(map(entry, token.logprobs[1:]))}


def _verdict(token: Token) -> str:
    """Says what became of the guess at this place. An alternative that wins may follow a rejected one."""
    assert token.trace
    if token.trace.guess is None:
        return {"accepted": "alternative", "resampled": "rejected"}.get(token.origin, "undrafted")
    if any(each.won for each in token.trace.alternatives):
        return "alternative"
    return "accepted" if token.origin == "accepted" else "rejected"
