"""JSON that anyone may have written is checked by pydantic. These are the shared types, and its messages."""

from collections.abc import Callable
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator

T = TypeVar("T")

LARGEST = 2**53  # the page's scripts hold whole numbers exactly up to here

# With any constraint, pydantic also refuses half of a surrogate pair, which could not be stored.
Text = Annotated[str, Field(min_length=0)]
Count = Annotated[int, Field(ge=0, le=LARGEST)]
Number = Annotated[float, Field(ge=-LARGEST, le=LARGEST)]
Amount = Annotated[float, Field(ge=0, le=LARGEST)]
Items = Annotated[list[T], Field(fail_fast=True)]  # only the first fault is told, so only that is sought

WANTED = {"string_unicode": "valid Unicode", "model_type": "an object", "dict_type": "an object"}
KINDS = {list: "a list", dict: "an object", type(None): "null"}


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


def or_else(complaint: str) -> WrapValidator:
    """Gives a type one complaint of its own, where pydantic would have one for each member of a union."""

    def validate(value: object, check: Callable[[object], object]) -> object:
        try:
            return check(value)
        except ValidationError:
            raise ValueError(complaint) from None

    return WrapValidator(validate)


def first_fault(error: ValidationError) -> tuple[str, str]:
    """Gives a place and a complaint, such as "turns[0].ending" and "should be 'stop' or 'length', not 3"."""
    fault = error.errors(include_url=False)[0]
    kind = fault["type"]
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"]).lstrip(".")
    if kind == "missing":
        return place, "is missing"
    if kind == "value_error":
        return place, str(fault["ctx"]["error"])
    wanted = f"should be {WANTED[kind]}" if kind in WANTED else "should" + fault["msg"].partition("should")[2]
    if kind in ("too_short", "too_long"):  # the message has the length that was found
        return place, wanted.replace(" after validation", "")
    found = KINDS.get(type(fault["input"])) or ascii(fault["input"])[:40]
    return place, f"{wanted}, not {found}"
