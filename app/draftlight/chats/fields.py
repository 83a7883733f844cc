"""Typed values out of JSON that anyone may have written. A fault names its place."""

import re
from collections.abc import Callable, Collection
from typing import Any, NoReturn, TypeVar, cast

from draftlight_models.errors import DraftlightError

T = TypeVar("T")

MAX_DEPTH = 16
LARGEST = 2**53
LATEST_TIME = 32e9  # Windows cannot show dates past the year 3000
_SURROGATE = re.compile("[\ud800-\udfff]")
_ID = re.compile("[0-9a-f]{1,64}")


class Malformed(DraftlightError):
    """A value is missing, or is not what its place calls for."""


class Field:
    def __init__(self, value: object, place: str = "") -> None:
        self.value = value
        self.place = place

    def __getitem__(self, name: str) -> "Field":
        members, place = self._members(), f"{self.place}.{name}" if self.place else name
        if name not in members:
            raise Malformed(f"{place} is missing")
        return Field(members[name], place)

    def get(self, name: str, read: Callable[["Field"], T], default: T) -> T:
        return read(self[name]) if name in self._members() else default

    def optional(self, read: Callable[["Field"], T]) -> T | None:
        return None if self.value is None else read(self)

    def each(self, read: Callable[["Field"], T]) -> list[T]:
        if not isinstance(self.value, list):
            self.refuse("a list")
        return [read(Field(item, f"{self.place}[{index}]")) for index, item in enumerate(self.value)]

    def pair(self) -> tuple["Field", "Field"]:
        if not isinstance(self.value, list) or len(self.value) != 2:
            self.refuse("a list of two")
        return Field(self.value[0], f"{self.place}[0]"), Field(self.value[1], f"{self.place}[1]")

    def text(self) -> str:
        if not isinstance(self.value, str):
            self.refuse("a text")
        if _SURROGATE.search(self.value):
            self.refuse("valid Unicode")
        return self.value

    def word(self, allowed: Collection[T]) -> T:
        if not isinstance(self.value, str) or self.value not in allowed:
            self.refuse("one of " + ", ".join(map(str, allowed)))
        return cast(T, self.value)

    def id(self) -> str:
        if not _ID.fullmatch(self.text()):
            self.refuse("an id of lower-case hex digits")
        return self.text()

    def flag(self) -> bool:
        if not isinstance(self.value, bool):
            self.refuse("true or false")
        return self.value

    def count(self) -> int:
        if type(self.value) is not int or not 0 <= self.value <= LARGEST:
            self.refuse(f"a whole number from 0 to {LARGEST}")
        return self.value

    def number(self, low: float = -LARGEST, high: float = LARGEST) -> float:
        value = self.value
        if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
            self.refuse(f"a finite number from {low:g} to {high:g}")
        return float(value)

    def amount(self) -> float:
        return self.number(low=0)

    def time(self) -> float:
        return self.number(0, LATEST_TIME)

    def plain_object(self) -> dict[str, Any]:
        members = self._members()
        self._check_plain(MAX_DEPTH)
        return members

    def refuse(self, wanted: str) -> NoReturn:
        found = {list: "a list", dict: "an object", type(None): "null"}.get(type(self.value))
        raise Malformed(f"{self.place or 'it'} must be {wanted}, not {found or ascii(self.value)[:40]}")

    def _members(self) -> dict[str, Any]:
        if not isinstance(self.value, dict):
            self.refuse("an object")
        return self.value

    def _check_plain(self, depth_left: int) -> None:
        if depth_left < 0:
            raise Malformed(f"{self.place} is nested too deeply")
        if isinstance(self.value, dict):
            for name in self.value:
                self[Field(name, f"a name in {self.place}").text()]._check_plain(depth_left - 1)
        elif isinstance(self.value, list):
            self.each(lambda item: item._check_plain(depth_left - 1))
        elif isinstance(self.value, str):
            self.text()
        elif isinstance(self.value, float):
            self.number(-1e308, 1e308)
