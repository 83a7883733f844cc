"""These read single fields of a request's body, and name the field in a refusal."""

from dataclasses import replace
from typing import Any, TypeVar

from draftlight_backend.requests import Request, Sampling, Speculation, check_number
from draftlight_backend.structure import Structure
from draftlight_models.errors import DraftlightError

from .errors import ApiError

Json = dict[str, Any]
Checked = TypeVar("Checked", Request, Sampling, Speculation, Structure)


def json_object(value: Any, name: str) -> Json:
    """A null field counts as absent."""
    if not isinstance(value, dict):
        raise ApiError(400, f"{name} must be a JSON object.")
    return {key: item for key, item in value.items() if item is not None}


def switch(body: Json, name: str) -> bool:
    if not isinstance(value := body.get(name, False), bool):
        raise ApiError(400, f"'{name}' must be true or false.", name)
    return value


def text(body: Json, name: str, within: str, default: str | None = None) -> str:
    if not isinstance(value := body.get(name, default), str):
        raise ApiError(400, f"{within}.{name} must be a text.", f"{within}.{name}")
    return value


def count(body: Json, name: str, least: int, most: int) -> int:
    """An absent field has the least value."""
    value: int = body.get(name, least)
    try:
        check_number(f"'{name}'", value, least, most, whole=True)
    except DraftlightError as error:
        raise ApiError(400, str(error), name) from error
    return value


def changed(checked: Checked, param: str, /, **changes: Any) -> Checked:
    """The engine's dataclasses check themselves; this adds which field of the body was at fault."""
    try:
        return replace(checked, **changes)
    except DraftlightError as error:
        raise ApiError(400, str(error), param) from error
