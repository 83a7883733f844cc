"""This opens the XML parts of a Word file, which is a zip archive."""

import io
import posixpath
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element, fromstring
from zipfile import ZipFile

from .limits import MAX_UNPACKED_BYTES, UNPACKS_TOO_FAR, Unreadable


class Relation(NamedTuple):
    kind: str
    target: str  # a part's name, or an address


class Package:
    def __init__(self, data: bytes) -> None:
        self._archive = ZipFile(io.BytesIO(data))
        self._names = set(self._archive.namelist())
        self._unpacked = 0
        (main,) = (target for kind, target in self._relations("").values() if kind == "officeDocument")
        self.document = self.part(main)
        self._related = list(self._relations(main).values())

    def names(self, *kinds: str) -> list[str]:
        """Lists the document's parts of these kinds, such as "styles"."""
        found = (each.target for kind in kinds for each in self._related if each.kind == kind)
        return [name for name in found if name in self._names]

    def items(self, *kinds: str) -> Iterator[Element]:
        for name in self.names(*kinds):
            yield from self.part(name)

    def part(self, name: str) -> Element:
        """Drops the namespaces, which differ between editions, and gives each reference as its target."""
        root, relations = self._xml(name), self._relations(name)
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
            attributes = {}
            for key, value in element.items():
                namespace, _, key = key.rpartition("}")
                if namespace.endswith("/relationships"):
                    value = relations[value].target if value in relations else ""
                attributes[key] = value
            element.attrib = attributes
        return root

    def _xml(self, name: str) -> Element:
        self._unpacked += self._archive.getinfo(name).file_size  # the archive yields no more than it declares
        if self._unpacked > MAX_UNPACKED_BYTES:
            raise Unreadable(UNPACKS_TOO_FAR)
        xml = self._archive.read(name)
        if b"<!DOCTYPE" in xml[:1000]:
            raise ValueError("the format allows no entities, which could expand without end")
        return fromstring(xml)

    def _relations(self, name: str) -> dict[str, Relation]:
        folder, file = posixpath.split(name)
        listing = posixpath.join(folder, "_rels", f"{file}.rels")
        relations = {}
        for each in self._xml(listing) if listing in self._names else ():
            target = each.get("Target", "")
            if each.get("TargetMode") != "External":
                target = posixpath.normpath(posixpath.join(folder, target)).lstrip("/")
            relations[each.get("Id", target)] = Relation(each.get("Type", "").rpartition("/")[2], target)
        return relations


def value_of(element: Element, path: str) -> str | None:
    """A switch that has no value is on."""
    found = element.find(path)
    return None if found is None else found.get("val", "1")


def is_on(value: str | None) -> bool:
    return value not in (None, "0", "false", "off")
