"""These read single values from a model's JSON settings, and check them. A null counts as not given."""

import reprlib
from typing import Any

from draftlight_models.errors import DraftlightError

Config = dict[str, Any]
LARGEST_NUMBER = 1e30  # within float32
LARGEST_COUNT = 2**31 - 1


def wrong_value(name: str, wanted: str, value: object) -> DraftlightError:
    if value is None:
        return DraftlightError(f"{name} is missing; it should be {wanted}.")
    return DraftlightError(f"{name} should be {wanted}, not {reprlib.repr(value)}.")


def positive(config: Config, name: str, default: float | None = None) -> float:
    value = _given(config, name, default)
    if not _is_number(value) or not 1 / LARGEST_NUMBER < value < LARGEST_NUMBER:
        raise wrong_value(name, "a positive number", value)
    return float(value)


def count(config: Config, name: str, default: int | None = None, least: int = 1) -> int:
    value = _given(config, name, default)
    if not _is_number(value) or not least <= value <= LARGEST_COUNT or value != int(value):
        raise wrong_value(name, f"a whole number from {least} to {LARGEST_COUNT}", value)
    return int(value)


def flag(config: Config, name: str, default: bool = False) -> bool:
    value = _given(config, name, default)
    if value not in (True, False):
        raise wrong_value(name, "true or false", value)
    return bool(value)


def section(config: Config, name: str) -> Config:
    value = _given(config, name, {})
    if not isinstance(value, dict):
        raise wrong_value(name, "an object", value)
    return value


def _given(config: Config, name: str, default: object) -> Any:
    return default if config.get(name) is None else config[name]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
