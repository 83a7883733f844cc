"""Each of the page's settings is a field. This names them, and checks what is entered in one."""

import re
import unicodedata
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from draftlight.settings import MAX_STOP_LENGTH, MAX_STOPS
from draftlight_backend.requests import (
    DEFAULT_THRESHOLD,
    DRAFTERS,
    MAX_K,
    RULES,
    USUAL_K,
    Sampling,
    Speculation,
    check_choice,
    check_number,
)
from draftlight_models.config.spec import SAMPLING_FIELDS
from draftlight_models.errors import DraftlightError
from draftlight_models.text.efforts import EFFORTS

USUAL = "default"  # the template's own effort; the exact rule, or coupled where a seed needs that
LONGEST_NUMBER = 40
_WHOLE = re.compile(r"[-+]?(\d+|\d{1,3}([, _'’]\d{3})+)")
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


class Checked(NamedTuple):
    shown: Any  # what its control shows, which is also what is stored
    value: Any  # what a reply uses


class Field(NamedTuple):
    default: Any  # as shown
    check: Callable[[Any], Checked]  # raises a DraftlightError that names the field


def _number(entered: object) -> object:
    """Gives the number that a text spells. Anything else is left as it is, for the check to quote."""
    if not isinstance(entered, str):
        return entered
    text = unicodedata.normalize("NFKC", entered).strip()
    if len(text) > LONGEST_NUMBER:
        return text[:LONGEST_NUMBER] + "…"
    if _WHOLE.fullmatch(text):
        return int(re.sub(r"[^-\d]", "", text))
    return float(text) if _DECIMAL.fullmatch(text) else text


def _slider(check: Callable[[Any], object], entered: object) -> Checked:
    number = _number(entered)
    check(number)
    return Checked(number, number)


def _optional_number(name: str, low: int, high: int, entered: object) -> Checked:
    if (number := _number(entered)) == "":
        return Checked("", None)
    if type(number) is not int:
        raise DraftlightError(f"{name} must be a whole number, not {number!r}.")
    check_number(name, number, low, high, whole=True)
    return Checked(str(number), number)  # as text, since a script's numbers cannot hold every seed


def _switch(entered: object) -> Checked:
    if not isinstance(entered, bool):
        raise DraftlightError("A switch must be on or off.")
    return Checked(entered, entered)


def _choice(name: str, choices: tuple[str, ...], entered: object) -> Checked:
    check_choice(name, entered, choices)
    return Checked(entered, None if entered == USUAL else entered)


def _stops(entered: object) -> Checked:
    text = str(entered)
    stops = tuple(line.replace(r"\n", "\n") for line in text.split("\n") if line)
    if len(stops) > MAX_STOPS:
        raise DraftlightError(f"There can be {MAX_STOPS} stop strings, not {len(stops):,}.")
    if (longest := max(map(len, stops), default=0)) > MAX_STOP_LENGTH:
        raise DraftlightError(f"A stop string can have {MAX_STOP_LENGTH:,} characters, not {longest:,}.")
    return Checked(text, stops)


def _sampling_field(name: str) -> Field:
    return Field(getattr(Sampling(), name), partial(_slider, lambda value: Sampling(**{name: value})))


FIELDS = {
    "speculation": Field(True, _switch),
    "auto_k": Field(True, _switch),
    "k": Field(USUAL_K, partial(_slider, lambda k: check_number("k", k, 1, MAX_K, whole=True))),
    "tree": Field(Speculation().tree, _switch),
    "history": Field(Speculation().history, _switch),
    "drafter": Field("auto", partial(_choice, "The drafter", DRAFTERS)),
    "rule": Field(USUAL, partial(_choice, "The rule", (USUAL, *(r for r in RULES if r != "exact")))),
    "threshold": Field(DEFAULT_THRESHOLD, partial(_slider, lambda value: Speculation(threshold=value))),
    "highlights": Field(True, _switch),
    "rejected": Field(False, _switch),
    "unsure": Field(False, _switch),
    "thinking": Field(True, _switch),
    "effort": Field(USUAL, partial(_choice, "The reasoning effort", (USUAL, *EFFORTS))),
    **{name: _sampling_field(name) for name in SAMPLING_FIELDS},
    "seed": Field("", partial(_optional_number, "The seed", -(2**63), 2**64 - 1)),
    "max_tokens": Field("", partial(_optional_number, "The longest reply", 1, 10**9)),
    "stops": Field("", _stops),
}


def checked(name: str, entered: object) -> Checked:
    try:
        return FIELDS[name].check(entered)
    except DraftlightError as error:
        message = str(error).replace(", not ''.", ".")  # a number box gives no text unless it is a number
        raise DraftlightError(message if name == "k" else message[0].upper() + message[1:]) from None
