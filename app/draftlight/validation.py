"""JSON that anyone may have written is checked by pydantic. These are the shared types, and its messages."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

T = TypeVar("T")

LARGEST = 2**53  # the page's scripts hold whole numbers exactly up to here

# With any constraint, pydantic also refuses half of a surrogate pair, which could not be stored.
Text = Annotated[str, Field(min_length=0)]
Count = Annotated[int, Field(ge=0, le=LARGEST)]
Number = Annotated[float, Field(ge=-LARGEST, le=LARGEST)]
Amount = Annotated[float, Field(ge=0, le=LARGEST)]
Items = Annotated[list[T], Field(fail_fast=True)]  # only the first fault is told, so only that is sought

WANTED = {"string_unicode": "should be valid Unicode", "model_type": "should be an object"}
KINDS = {list: "a list", dict: "an object", type(None): "null"}


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


def first_fault(error: ValidationError) -> str:
    """Names the fault by its place, as in "turns[0].ending should be 'stop' or 'length', not 3"."""
    fault = error.errors(include_url=False)[0]
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"]).lstrip(".")
    if fault["type"] == "missing":
        return f"{place} is missing"
    wanted = WANTED.get(fault["type"]) or "should" + fault["msg"].partition("should")[2]
    if fault["type"] in ("value_error", "too_long"):  # the kind of value was right
        return f"{place} {wanted.replace(' after validation', '')}"
    found = KINDS.get(type(fault["input"])) or ascii(fault["input"])[:40]
    return f"{place} {wanted}, not {found}"
