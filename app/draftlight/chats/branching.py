"""This makes a new version of a reply, with a token that the user chose or with the user's edits."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from draftlight.settings import ReplySettings
from draftlight_backend.events import EngineInfo, Stats, Token
from draftlight_backend.reply.stats import with_rates
from draftlight_backend.requests import LOSSY_RULES
from draftlight_backend.serving.slot import Status
from draftlight_backend.serving.worker import Worker
from draftlight_backend.traces import Alternative, Candidate, Guess, Trace
from draftlight_models.errors import DraftlightError

from .prompting import request_for
from .records import RoundRecord, Turn, new_id

Option = Candidate | Guess | Alternative


def options(trace: Trace) -> list[Option]:
    """Lists every token that a trace names. The page gives its choice as a place in this list."""
    guesses = [trace.guess] if trace.guess else []
    return [*guesses, *trace.alternatives, *trace.draft_top, *trace.target_top, *trace.leftover_top]


def is_same(option: Option, token: Token, trace: Trace) -> bool:
    return option.text == trace.spelling if option.id is None else option.id == token.id


def obstacle(turn: Turn, status: Status) -> str:
    """Says why this reply cannot be branched just now. Its token ids mean nothing to another model."""
    if isinstance(status, EngineInfo) and status.model == turn.model:
        return ""
    return f"To continue from another token, load {turn.model}, which wrote this reply."


def branched(
    worker: Worker, turn: Turn, tokens: Sequence[Token], option: int | str, settings: ReplySettings
) -> Turn:
    """`tokens` are the turn's, with their traces, up to and including the one that is replaced.

    The new turn has ended already if the user chose the token that ends a reply.
    """
    if reason := obstacle(turn, worker.status):
        raise DraftlightError(reason)
    from draftlight_backend.reply.branching import id_of, respelt, typed_tokens  # torch came with the model

    *kept, replaced = tokens
    trace = replaced.trace
    engine = worker.engine()
    branch = _version_of(turn, kept)
    if isinstance(option, str):
        # A word's token begins with its space, which nobody would think to type.
        space = " " * (replaced.text[:1] == " " and option[:1].isalnum())
        kept += typed_tokens(engine, "".join(each.text for each in kept), space + option)
    elif trace is None or not 0 <= option < len(options(trace)):
        raise DraftlightError("That token is not among those that were saved for this place.")
    else:
        chosen = options(trace)[option]
        token_id = id_of(engine.tokenizer, chosen.text) if chosen.id is None else chosen.id
        if token_id in engine.end_tokens:
            branch.ending = "stop"
            branch.notices = ["You chose to end the reply here."]
        else:
            kept.append(Token(token_id, "", "chosen", trace=_trace_of(chosen, trace, len(branch.rounds))))
    branch.tokens = respelt(engine, request_for([], branch, settings), kept)
    branch.stats = _stats_of(branch, turn)
    return branch


def edited(worker: Worker, turn: Turn, tokens: list[Token], text: str, settings: ReplySettings) -> Turn:
    """Keeps the reasoning, and the traces and rounds up to the first change."""
    if not text.strip():
        raise DraftlightError("The reply is empty. Delete removes it, with its message.")
    engine = worker.engine()
    from draftlight_backend.reply.branching import respelt, typed_tokens, with_edits

    if is_foreign := bool(obstacle(turn, worker.status)):  # its ids mean nothing to the model in use
        own = [replace(each, origin="plain") for each in typed_tokens(engine, "\n", turn.answer())]
        tokens = respelt(engine, request_for([], turn, settings), own)
    thought = [each for each in tokens if each.reasoning and not is_foreign]
    new = thought + with_edits(engine, tokens[len(thought) :], text)
    start = [old for old, _ in takewhile(lambda pair: pair[0] is pair[1], zip(tokens, new, strict=False))]
    version = _version_of(turn, start)
    version.tokens = start
    stats = _stats_of(version, turn)
    rest = [replace(each, trace=None) for each in new[len(start) :]]
    version.tokens = respelt(engine, request_for([], version, settings), start + rest)
    more = sum(each.origin == "accepted" for each in rest)
    version.stats = replace(
        stats, tokens=len(new), accepted=stats.accepted + more, drafted=stats.drafted + more
    )
    version.ending = "edited"
    if is_foreign:
        version.model = engine.info.model
        version.notices = [f"This is an edit of a reply by {turn.model}."]
    return version


def _version_of(turn: Turn, kept: Sequence[Token]) -> Turn:
    rounds = _rounds_of(turn, kept)
    return replace(turn, rounds=rounds, notices=[], ending=None, error="", id=new_id(), created=time.time())


def _trace_of(chosen: Option, trace: Trace, num_rounds: int) -> Trace:
    """Keeps what the models thought of this place, so that the user can choose again."""
    known = [each.probability for each in trace.target_top if each[::2] == (chosen.text, chosen.id)]
    return trace._replace(
        round=max(num_rounds - 1, 0),
        rule="exact",  # no rule judged it, and this one has nothing to add to its card
        spelling=chosen.text,
        q=chosen.q if isinstance(chosen, Guess) else max(known, default=0.0),
        p=None,
        number=None,
        guess=None,
        leftover_share=None,
        leftover_top=(),
        rejected="",
        alternatives=(),
    )


def _rounds_of(turn: Turn, kept: Sequence[Token]) -> list[RoundRecord]:
    """The round in which the reply is cut keeps only the guesses that stand before the cut."""
    traced = [(token, token.trace) for token in kept if token.trace and token.origin != "chosen"]
    if not traced:
        return []
    last_token, last_trace = traced[-1]
    rounds = turn.rounds[: last_trace.round + 1]
    if last_token.origin == "accepted" and len(rounds) > last_trace.round:
        traces = [trace for _, trace in traced if trace.round == last_trace.round]
        won = sum(each.won for trace in traces for each in trace.alternatives)
        rounds[-1] = rounds[-1]._replace(
            drafted=len(traces), accepted=len(traces), alternatives_won=won, last_origin="chosen"
        )
    return rounds


def _stats_of(branch: Turn, turn: Turn) -> Stats:
    """Counts the part that is kept, which takes its rounds' share of the old reply's time."""
    origins = Counter(token.origin for token in branch.tokens)
    rounds = branch.rounds[1:]
    rules = {token.trace.rule for token in branch.tokens if token.trace and token.trace.guess}
    stats = Stats(
        tokens=len(branch.tokens),
        rounds=len(rounds),
        drafted=origins["accepted"] + sum(each.drafted - each.accepted for each in rounds),
        accepted=origins["accepted"],
        compiled=turn.stats.compiled,
        lossy_rule=min(rules & set(LOSSY_RULES), default=None),
    )
    decoded = len(branch.tokens) - origins["chosen"] - 1
    if decoded < 1 or not (_seconds(rounds) and turn.stats.decode_s):
        return stats
    seconds = turn.stats.decode_s * _seconds(rounds) / _seconds(turn.rounds[1:])
    return with_rates(stats, decoded, seconds, turn.stats.plain_tok_s, bool(stats.drafted))


def _seconds(rounds: Sequence[RoundRecord]) -> float:
    return sum(each.draft_s + each.verify_s for each in rounds)
