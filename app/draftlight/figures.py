"""Every front end presents figures and tokens through these functions."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, NamedTuple

from draftlight_backend.events import EngineInfo, Stats, Token
from draftlight_models.progress import Progress

DRAFTER_NAMES = {
    "model": "the draft model",
    "lookup": "context lookup",
    "history": "history",
    "mtp": "the MTP head",
    "assistant": "the Gemma assistant",
    "dflash": "DFlash",
    "dspark": "DSpark",
    "grammar": "the grammar",
    None: "no draft",
}


class Figure(NamedTuple):
    name: str
    value: str
    unit: str
    meaning: str


def main_figures(stats: Stats) -> list[Figure]:
    figures = []
    if stats.lossy_rule:
        meaning = "This rule can change the distribution of the output"
        figures.append(Figure("lossy", "lossy", f"{stats.lossy_rule} rule", meaning))
    if stats.decode_tok_s is not None:
        meaning = "Tokens a second, from the first token on"
        figures.append(Figure("speed", f"{stats.decode_tok_s:.1f}", "tok/s", meaning))
    if stats.speedup is not None and stats.plain_tok_s is not None:  # a stored reply may lack either
        is_rough = stats.plain_is_rough and stats.speedup >= 1
        meaning = f"Without speculation, the model was timed at {stats.plain_tok_s:.1f} tok/s"
        value = f"roughly {stats.speedup:.0f}×" if is_rough else f"{stats.speedup:.1f}×"
        figures.append(Figure("speedup", value, "plain speed", meaning + ", on a busy machine" * is_rough))
    elif stats.rounds and not stats.drafted:
        figures.append(Figure("speedup", "plain", "decoding", "The model wrote this with no draft"))
    if stats.drafted or stats.speedup:
        meaning = "The draft's guesses that were accepted, which are marked green"
        figures.append(
            Figure("from-draft", f"{stats.from_draft} of {stats.tokens}", "tokens from the draft", meaning)
        )
    return figures


def further_figures(stats: Stats) -> list[Figure]:
    figures = []
    if stats.drafted:
        share = f"guesses accepted ({stats.accepted / stats.drafted:.0%})"
        meaning = "Every guess after a wrong one is lost too; alternatives for one place count once"
        figures.append(Figure("accepted", f"{stats.accepted} of {stats.drafted}", share, meaning))
    if stats.tokens_per_pass is not None:
        meaning = "Tokens for each pass of the target model; plain decoding gives 1"
        figures.append(Figure("per-pass", f"{stats.tokens_per_pass:.2f}", "tokens/pass", meaning))
    if stats.first_token_s is not None:
        meaning = "Mostly the time taken to read the prompt"
        figures.append(Figure("first-token", f"{stats.first_token_s:.2f} s", "to first token", meaning))
    return figures


def stats_json(stats: Stats) -> dict[str, Any]:
    return asdict(stats) | {"from_draft": stats.from_draft}


def drafter_name(drafter: str | None) -> str:
    """A saved chat may name a drafter that this version lacks."""
    return DRAFTER_NAMES.get(drafter, f"the drafter “{drafter}”")


def setting_name(k: int | str) -> str:
    return "plain" if k == 0 else f"k = {k}" if isinstance(k, int) else k


def progress_amount(progress: Progress) -> str:
    if not progress.total:
        return ""
    share = f"{progress.done / progress.total:.0%}"
    if not progress.in_bytes:
        return share
    parts = [share, f"{progress.done / 1e6:,.0f} of {progress.total / 1e6:,.0f} MB"]
    if speed := progress.bytes_per_s:
        seconds = (progress.total - progress.done) / speed
        left = f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"
        parts += [f"{speed / 1e6:.1f} MB/s", f"{left} left"]
    return " · ".join(parts)


def describe_engine(info: EngineInfo) -> str:
    drafter = info.draft_model or ("its MTP head" if "mtp" in info.drafters else "")
    draft = f" with {drafter} drafting" if drafter else ""
    return f"{info.model}{draft} ({info.path})"


def token_json(token: Token) -> dict[str, object]:
    fields: dict[str, object] = {"id": token.id, "text": token.text, "origin": token.origin}
    return fields | ({"reasoning": True} if token.reasoning else {})


def text_of(tokens: Iterable[Token], reasoning: bool = False) -> str:
    """Returns the answer, or the reasoning before it."""
    return "".join([token.text for token in tokens if token.reasoning == reasoning])
