"""This writes a model's cache to disk and reads it back, so that a chat outlives a restart.

A block holds 64 slots. Its name is a digest of whatever decides its bits: the model's files, the code, the
kernels and all tokens up to its end. So a chat that grows writes only its new blocks, and no file is ever
read for other tokens than its own. A **tail** holds the slots from the last block up to some length, with
any rings and states at that point. One is written for each checkpoint, and for each image's end.
"""

import hashlib
import re
from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

import draftlight_backend
import draftlight_models
from draftlight_backend.steps.cache import Cache, SavedSlots, StateCheckpoint

from .prompt_files import ChatFiles, disk_budget

BLOCK_SLOTS = 64
HEADER_BYTES = 256  # for each tensor of a file, at most
TAIL_NAME = re.compile(r"\w+-(\d+)(-\d+){3}")  # its length, and then the bounds of its checkpoint


class StoredPrefix(NamedTuple):
    length: int
    tail: str = ""


class StoredPrompts:
    """It stands for one model's share of one chat's files."""

    def __init__(self, cache: Cache, files: ChatFiles, key: str, share: float) -> None:
        """`share` is this model's part of the budget."""
        self._cache = cache
        self._files = files
        self._key = f"{key} {_code_digest()} {torch.__version__}".encode(errors="replace")
        self._share = share

    def longest(self, wanted: list[int], at_most: int) -> StoredPrefix:
        length = 0
        for name in self._block_names(wanted[:at_most]):
            if name not in self._files.names:
                break
            length += BLOCK_SLOTS
        blocks = StoredPrefix(0 if self._cache.needs_checkpoints else length)
        found = filter(None, map(TAIL_NAME.fullmatch, self._files.names))
        for each in sorted((StoredPrefix(int(each[1]), each[0]) for each in found), reverse=True):
            is_in_reach = blocks.length < each.length <= min(at_most, length + BLOCK_SLOTS - 1)
            if is_in_reach and each.tail.startswith(self._name(wanted[: each.length])):
                return each
        return blocks

    def restore(self, wanted: list[int], stored: StoredPrefix, num_present: int) -> list[StateCheckpoint]:
        """Raises DamagedEntry, and leaves the cache's slots in no known state, if a file fails."""
        for index, name in enumerate(self._block_names(wanted[: stored.length])):
            first, end = index * BLOCK_SLOTS, (index + 1) * BLOCK_SLOTS
            if end > num_present:
                self._cache.restore_segment(SavedSlots(first, end, *self._read(name, "slots")))
        if not stored.tail:
            return []
        length, earliest, num_settled, end = map(int, stored.tail.split("-")[1:])
        slots, states = self._read(stored.tail, "slots", "states")
        self._cache.restore_segment(SavedSlots(length - length % BLOCK_SLOTS, length, slots))
        checkpoint = StateCheckpoint(earliest, length, num_settled, end, states)
        self._cache.restore_checkpoint(checkpoint)
        return [checkpoint] if states else []

    def write(self, tokens: list[int], checkpoints: Sequence[StateCheckpoint]) -> Iterator[None]:
        """Takes the tokens that the cache holds, and yields before each file. Raises OSError."""
        block_bytes = _file_bytes(self._cache.save_segment(0, BLOCK_SLOTS).tensors)
        sizes = dict.fromkeys(self._block_names(tokens), block_bytes)
        ends = {name: (index + 1) * BLOCK_SLOTS for index, name in enumerate(sizes)}
        states: dict[str, list[Tensor]] = {}
        for length, each in self._tails(tokens, checkpoints):
            name = f"{self._name(tokens[:length])}-{length}-{each.earliest}-{each.num_settled}-{each.end}"
            ends[name], states[name] = length, each.tensors
            sizes[name] = block_bytes + _file_bytes(each.tensors)
        budget = disk_budget()
        while sum(sizes.values()) > self._share * budget:
            sizes.popitem()
        names = list(sizes)
        self._files.touch(names)
        if missing := [name for name in names if name not in self._files.names]:
            self._files.make_room(sum(sizes[name] for name in missing), budget)
        for name in missing:
            yield
            end = ends[name]
            first = end - (end % BLOCK_SLOTS if name in states else BLOCK_SLOTS)
            self._write(name, slots=self._cache.save_segment(first, end).tensors, states=states.get(name, []))
        self._files.touch(names)

    def _tails(
        self, tokens: list[int], checkpoints: Sequence[StateCheckpoint]
    ) -> Iterator[tuple[int, StateCheckpoint]]:
        """A prefix that ended within an image would have the whole image encoded again."""
        image_ends = {token: slot + 1 for slot, token in enumerate(tokens) if token < 0}.values()
        if not self._cache.needs_checkpoints:
            yield from ((end, StateCheckpoint(0, end, 0, 0, [])) for end in image_ends)
        for each in checkpoints:
            length = max([each.earliest, *(end for end in image_ends if end <= each.length)])
            if length >= BLOCK_SLOTS:
                yield length, each

    def _name(self, tokens: list[int]) -> str:
        return hashlib.sha256(self._key + array("q", tokens).tobytes()).hexdigest()

    def _block_names(self, tokens: list[int]) -> Iterator[str]:
        digest = hashlib.sha256(self._key)
        for end in range(BLOCK_SLOTS, len(tokens) + 1, BLOCK_SLOTS):
            digest.update(array("q", tokens[end - BLOCK_SLOTS : end]))
            yield digest.hexdigest()

    def _read(self, name: str, *groups: str) -> list[list[Tensor]]:
        tensors = safetensors.torch.load(self._files.read(name))
        return [[tensors[key] for key in sorted(tensors) if key.startswith(group)] for group in groups]

    def _write(self, name: str, **groups: list[Tensor]) -> None:
        tensors = {
            f"{group}{index:05}": tensor.contiguous()
            for group, members in groups.items()
            for index, tensor in enumerate(members)
        }
        self._files.write(name, safetensors.torch.save(tensors))


def _file_bytes(tensors: list[Tensor]) -> int:
    return HEADER_BYTES + sum(HEADER_BYTES + tensor.nbytes for tensor in tensors)


@cache
def _code_digest() -> str:
    """Any change to the code may change the bits or their layout, and this leaves no version to forget."""
    digest = hashlib.sha256()
    for package in (draftlight_models, draftlight_backend):
        for path in sorted(Path(str(package.__file__)).parent.rglob("*")):
            digest.update(path.read_bytes() if path.suffix in (".py", ".c", ".h") else b"")
    return digest.hexdigest()
