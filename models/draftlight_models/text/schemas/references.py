"""This finds what a `$ref` points to within its own schema. Nothing is ever fetched."""

from typing import Any
from urllib.parse import unquote, urljoin

from ..message import Schema

DATA = ("const", "enum", "default", "examples")
LONGEST_ADDRESS = 2000  # each schema within one may hold a copy


class References:
    def __init__(self, root: Schema) -> None:
        self._named: dict[tuple[str, str], Any] = {("", ""): root}  # by address and anchor
        self._addresses: dict[int, str] = {}  # by the identity of a schema that has a reference
        self._id_keyword = "id" if "draft-04" in str(root.get("$schema")) else "$id"
        self._index(root, "")

    def target(self, schema: Schema) -> Any:
        """Gives None if the schema's reference leads nowhere."""
        if not isinstance(schema["$ref"], str):
            return None
        address, fragment = _joined(self._addresses.get(id(schema), ""), schema["$ref"])
        anchor, *steps = unquote(fragment).split("/")
        found = self._named.get((address, anchor))
        for step in steps:
            if isinstance(found, list):
                found = next((item for place, item in enumerate(found) if str(place) == step), None)
            elif isinstance(found, dict):
                found = found.get(step.replace("~1", "/").replace("~0", "~"))
        return found if isinstance(found, dict | bool) else None

    def _index(self, value: Any, address: str) -> None:
        if isinstance(value, list):
            for item in value:
                self._index(item, address)
        elif isinstance(value, dict):
            if isinstance(name := value.get(self._id_keyword), str):
                address, anchor = _joined(address, name)
                self._named.setdefault((address, anchor), value)
            if isinstance(name := value.get("$anchor"), str):
                self._named.setdefault((address, name), value)
            if "$ref" in value:
                self._addresses[id(value)] = address
            self._index([item for key, item in value.items() if key not in DATA], address)


def _joined(base: str, reference: str) -> tuple[str, str]:
    address, _, fragment = reference.partition("#")
    try:
        return urljoin(base, address)[:LONGEST_ADDRESS], fragment
    except ValueError:
        return address, fragment
