"""An exported chat back to its records. Every value is checked, since the page trusts their types."""

import json
from typing import get_args

from draftlight.inputs import decode_text
from draftlight_backend.events import Candidate, Guess, Origin, Token, Trace
from draftlight_backend.requests import AUTO, DRAFTERS, RULES
from draftlight_models.errors import DraftlightError

from ..fields import Field, Malformed
from ..records import Attachment, ChatRecord, Ending, RoundRecord, Turn
from ..stats_format import read_stats
from .json_export import FORMAT, VERSION

_ORIGINS, _ENDINGS = get_args(Origin), get_args(Ending)
_DRAFTERS = tuple(name for name in DRAFTERS if name != AUTO)


def from_json(data: bytes, source: str) -> ChatRecord:
    document = _parse(decode_text(data, source), source)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise DraftlightError(f"{source} is not a chat that Draftlight exported as JSON.")
    try:
        version = Field(document)["version"]
        if version.count() > VERSION:
            raise DraftlightError(f"{source} comes from a newer version of Draftlight. Update Draftlight.")
        if version.count() < 1:
            version.refuse("at least 1")
        return _chat(Field(document))
    except Malformed as error:
        raise DraftlightError(f"{source} cannot be imported: {error}.") from error


def _parse(text: str, source: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise DraftlightError(f"{source} is not JSON, or is cut short: {error.msg} ({place}).") from error
    except ValueError as error:
        raise DraftlightError(f"{source} holds a number with too many digits.") from error
    except RecursionError as error:
        raise DraftlightError(f"{source} is nested too deeply.") from error


def _chat(chat: Field) -> ChatRecord:
    turns: dict[str, Turn] = {}
    for turn in chat["turns"].each(_turn):
        if turns.setdefault(turn.id, turn) is not turn:
            raise Malformed(f"two turns have the id {turn.id}")
    _check_tree(turns)
    leaf = chat["leaf"].optional(Field.id)
    if leaf is not None and leaf not in turns:
        chat["leaf"].refuse("the id of one of its turns")
    return ChatRecord(
        title=chat["title"].text(),
        system=chat["system"].optional(Field.text),
        leaf=leaf,
        turns=turns,
        id=chat["id"].id(),
        updated=chat["updated"].time(),
    )


def _check_tree(turns: dict[str, Turn]) -> None:
    rooted: set[str] = set()
    for turn in turns.values():
        path = {turn.id}
        while turn.parent is not None and turn.parent not in rooted:
            if turn.parent not in turns:
                raise Malformed(f"the parent of turn {turn.id} is missing")
            if turn.parent in path:
                raise Malformed(f"turn {turn.id} is its own ancestor")
            turn = turns[turn.parent]
            path.add(turn.id)
        rooted |= path


def _turn(turn: Field) -> Turn:
    return Turn(
        message=turn["message"].text(),
        parent=turn["parent"].optional(Field.id),
        attachments=tuple(turn["attachments"].each(_attachment)),
        model=turn["model"].text(),
        draft_model=turn["draft_model"].optional(Field.text),
        settings=turn["settings"].plain_object(),
        tokens=turn["tokens"].each(_token),
        rounds=turn["rounds"].each(_round),
        notices=turn["notices"].each(Field.text),
        stats=read_stats(turn["stats"]),
        prompt_tokens=turn["prompt_tokens"].count(),
        context=turn["context"].count(),
        left_out=turn["left_out"].count(),
        ending=turn["ending"].word(_ENDINGS),
        error=turn["error"].text(),
        id=turn["id"].id(),
        created=turn["created"].time(),
    )


def _attachment(file: Field) -> Attachment:
    return Attachment(name=file["name"].text(), text=file["text"].text())


def _drafter(name: Field) -> str:
    return name.word(_DRAFTERS)


def _round(record: Field) -> RoundRecord:
    return RoundRecord(
        drafter=record["drafter"].optional(_drafter),
        drafted=record["drafted"].count(),
        accepted=record["accepted"].count(),
        draft_s=record["draft_s"].amount(),
        verify_s=record["verify_s"].amount(),
    )


def _token(token: Field) -> Token:
    return Token(
        id=token["id"].count(),
        text=token["text"].text(),
        origin=token["origin"].word(_ORIGINS),
        trace=token["trace"].optional(_trace),
        reasoning=token["reasoning"].flag(),
    )


def _trace(trace: Field) -> Trace:
    return Trace(
        round=trace["round"].count(),
        drafter=trace["drafter"].optional(_drafter),
        rule=trace["rule"].word(RULES),
        threshold=trace["threshold"].amount(),
        greedy=trace["greedy"].flag(),
        spelling=trace["spelling"].text(),
        q=trace["q"].amount(),
        p=trace["p"].optional(Field.amount),
        number=trace["number"].optional(Field.number),
        guess=trace["guess"].optional(_guess),
        leftover_share=trace["leftover_share"].optional(Field.amount),
        target_top=tuple(trace["target_top"].each(_candidate)),
        draft_top=tuple(trace["draft_top"].each(_candidate)),
        leftover_top=tuple(trace["leftover_top"].each(_candidate)),
        rejected=trace["rejected"].text(),
    )


def _guess(guess: Field) -> Guess:
    return Guess(
        text=guess["text"].text(),
        p=guess["p"].amount(),
        q=guess["q"].amount(),
        chance=guess["chance"].amount(),
        number=guess["number"].optional(Field.number),
    )


def _candidate(candidate: Field) -> Candidate:
    text, probability = candidate.pair()
    return Candidate(text=text.text(), probability=probability.amount())
