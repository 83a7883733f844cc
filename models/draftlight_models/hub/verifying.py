"""This checks the cache's copy of a model against the hub's hashes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from draftlight_models.errors import Cancelled, DraftlightError
from draftlight_models.progress import Report

from .cache import CachedModel
from .client import DIGEST, RemoteFile, Tick, list_files, ticker
from .names import hub_name
from .transfer import disk_errors, matches
from .variants import matching


class Verified(NamedTuple):
    damaged: list[str]  # these files have been deleted
    unchecked: list[str]  # the hub did not give their hashes


def how_to_mend(name: str) -> str:
    return f"The Models panel can do that, and so can 'draftlight models pull {name}'."


def drop_damaged_files(name: str, report: Report) -> Verified:
    wanted = hub_name(name)
    cached = CachedModel(wanted.repo)
    tick = ticker(f"Checking {name}", report)
    verified = Verified([], [])
    with disk_errors(name):
        for snapshot, names in _files_by_snapshot(cached, wanted.variant).items():
            expected = _expected(cached, snapshot, names, tick)
            for each in names:
                if each not in expected:
                    verified.unchecked.append(each)
                elif (file := expected[each]) and not matches(snapshot / each, file, tick):
                    cached.blob(file.digest).unlink(missing_ok=True)
                    (snapshot / each).unlink()
                    verified.damaged.append(each)
    return verified


def _files_by_snapshot(cached: CachedModel, variant: str | None) -> dict[Path, list[str]]:
    """Damage can make a snapshot look incomplete, so the likeliest one is checked if none is whole."""
    folder = None if variant else cached.snapshot_with_weights() or next(iter(cached.snapshots()), None)
    files: dict[Path, list[str]] = {}
    if folder:
        paths = sorted(filter(Path.is_file, folder.iterdir()))
        files[folder] = [path.name for path in paths if path.suffix.lower() != ".gguf"]
    if not (folder and files[folder]):
        complete = cached.complete_variants()
        for each in matching(list(complete), variant):
            files.setdefault(complete[each], []).extend(each.files)
    return files


def _expected(
    cached: CachedModel, snapshot: Path, names: Sequence[str], tick: Tick
) -> dict[str, RemoteFile | None]:
    """A link names its file's hash. The hub is asked for the others, and None marks a file that it lacks."""
    expected: dict[str, RemoteFile | None] = {}
    for name in names:
        path = snapshot / name
        if path.is_symlink() and DIGEST.fullmatch(digest := path.readlink().name):
            expected[name] = RemoteFile(cached.name, snapshot.name, name, path.stat().st_size, digest)
    if len(expected) == len(names):
        return expected
    try:
        listed = list_files(cached.name, tick, snapshot.name)
    except Cancelled:
        raise
    except DraftlightError:
        return expected
    if any(file.revision != snapshot.name for file in listed.values()):  # a mirror may know only the latest
        return expected
    return {name: listed.get(name) for name in names} | expected
