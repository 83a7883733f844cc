"""`draftlight models` lists, downloads and removes models."""

import argparse
import json
import sys
from typing import Any

from draftlight_models.config.spec import read_spec
from draftlight_models.errors import DraftlightError
from draftlight_models.hub import inventory
from draftlight_models.hub.cache import cache_root
from draftlight_models.hub.catalog import DRAFT_FOR, MODELS
from draftlight_models.hub.sources import fetch_weights, hub_id, locate, own_folder
from draftlight_models.progress import size_in_words

from .terminal import StatusPrinter, printable


def run(flags: argparse.Namespace) -> None:
    if flags.action in (None, "list"):
        rows = _rows()
        print(json.dumps(rows) if flags.json else printable(_as_table(rows)))
    elif own_folder(flags.model):
        raise DraftlightError(
            f"{flags.model} is a folder of your own. Only hub models are pulled or removed."
        )
    elif flags.action == "pull":
        _pull(hub_id(flags.model), with_draft=not flags.no_draft)
    else:
        _remove(inventory.stored(flags.model), flags.yes)


def _rows() -> list[dict[str, Any]]:
    on_disk = {model.name: model for model in inventory.stored_models()}
    rows = []
    for name in dict.fromkeys([*MODELS, *on_disk]):
        known = MODELS.get(name)
        stored = on_disk.get(name)
        rows.append(
            {
                "id": name,
                "state": "absent" if not stored else "ready" if stored.ready else "incomplete",
                "bytes_on_disk": stored.size if stored else 0,
                "download_bytes": known and known.download_bytes,
                "draft": known and known.draft,
                "licence": known and known.licence,
                "has_run": known and known.has_run,
            }
        )
    return rows


def _as_table(rows: list[dict[str, Any]]) -> str:
    table = [["Model", "On disk", "Download", "Licence", "Real weights", "Draft"]]
    for row in rows:
        on_disk = "" if row["state"] == "absent" else f"{size_in_words(row['bytes_on_disk'])}, {row['state']}"
        size = row["download_bytes"] and "~" * (not row["has_run"]) + size_in_words(row["download_bytes"])
        tried = {True: "run", False: "never run", None: ""}[row["has_run"]]
        table.append(
            [cell or "-" for cell in (row["id"], on_disk, size, row["licence"], tried, row["draft"])]
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    return "\n".join([*lines, "", f"Models are kept in {cache_root()}"])


def _pull(name: str, with_draft: bool) -> None:
    status = StatusPrinter(sys.stderr)
    sources = []
    try:
        for each in filter(None, (name, DRAFT_FOR.get(name) if with_draft else None)):
            for file in inventory.drop_damaged_files(each, status.progress):
                status.line(f"{file} of {each} is damaged, and will be downloaded again.")
            sources.append(locate(each, status.progress))
            read_spec(sources[-1].folder)  # refuses what could not run, before its weights
        fetch_weights(sources, status.progress)
    finally:
        status.clear()
    for source in sources:
        print(printable(f"{source.name} is ready in {source.folder}"))


def _remove(model: inventory.Stored, agreed: bool) -> None:
    described = f"{model.name} ({size_in_words(model.size)})"
    if not agreed:
        if not sys.stdin.isatty():
            raise DraftlightError(f"Add --yes to remove {described}. {inventory.SHARED}")
        print(f"Remove {described}? {inventory.SHARED} [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise DraftlightError("Nothing was removed.")
    inventory.remove(model.name)
    print(f"Removed {described}")
