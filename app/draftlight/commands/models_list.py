"""`draftlight models list` shows the catalogue, and what is on this machine."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from draftlight_backend.requests import LoadOptions
from draftlight_models.config.drafters import DrafterSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.cache import cache_root
from draftlight_models.hub.catalog import MODELS
from draftlight_models.hub.library import LocalModel, local_models
from draftlight_models.progress import size_in_words

Row = dict[str, Any]


def rows() -> list[Row]:
    on_disk = {model.name: model for model in local_models()}
    memory = _memory_needed(on_disk.values())
    return [_row(name, on_disk.get(name), memory) for name in dict.fromkeys([*MODELS, *on_disk])]


def as_text(listed: Sequence[Row]) -> str:
    catalogue: list[list[str | None]] = [
        ["Catalogue", "On disk", "Download", "Licence", "Real weights", "Draft"]
    ]
    catalogue += [_catalogue_cells(row) for row in listed if row["id"] in MODELS]
    here = [row for row in listed if row["state"] != "absent"]
    machine: list[list[str | None]] = [["Kept by", "Size", "Type", "Runs here", "On this machine"]]
    machine += [cells for row in here for cells in _machine_lines(row)]
    problems = [row["problem"] for row in here if row["problem"]]
    sections = [_table(catalogue), _table(machine) if here else "", "\n".join(problems)]
    return "\n\n".join([*filter(None, sections), f"Downloads are kept in {cache_root()}"])


def _row(name: str, local: LocalModel | None, memory: dict[str, int | None]) -> Row:
    known = MODELS.get(name)
    spec = (local and local.spec) or (known and known.spec)
    state = "ready" if local and local.ready and not local.can_be_mended else "incomplete"
    return {
        "id": name,
        "state": state if local else "absent",
        "bytes_on_disk": local.size if local else 0,
        "download_bytes": known and known.download_bytes,
        "draft": known and known.draft,
        "made_for": known and known.made_for,
        "trained_drafter": spec.kind if isinstance(spec, DrafterSpec) else None,
        "has_mtp_head": bool(spec.mtp_layers) if spec else None,
        "licence": known and known.licence,
        "has_run": known and known.has_run,
        "kept_by": local and local.keeper,
        "type": local and local.spec and local.spec.storage and local.spec.storage.label,
        "loads": local and local.spec is not None,
        "problem": (local and local.problem) or None,
        "drafts_on_disk": list(local.drafts) if local else [],
        "fits": memory[name] is not None if name in memory else None,
        "memory_bytes": memory.get(name),
    }


def _memory_needed(models: Iterable[LocalModel]) -> dict[str, int | None]:
    """Covers the models that can chat. One that does not fit gets None."""
    specs = {each.name: each.spec for each in models if each.spec and not isinstance(each.spec, DrafterSpec)}
    if not specs:
        return {}
    from draftlight_backend.loading.probe import probe_machine  # brings torch

    machine = probe_machine(LoadOptions())
    needed: dict[str, int | None] = dict.fromkeys(specs)
    for name, spec in specs.items():
        with contextlib.suppress(DraftlightError):
            needed[name] = machine.fit([spec]).needed
    return needed


def _catalogue_cells(row: Row) -> list[str | None]:
    on_disk = None if row["state"] == "absent" else row["state"]
    size = "~" * (not row["has_run"]) + size_in_words(row["download_bytes"])
    draft = " and ".join(filter(None, [row["draft"], row["has_mtp_head"] and "its own MTP head"])) or None
    if row["made_for"]:
        draft = f"(drafts for {row['made_for']})"
    return [row["id"], on_disk, size, row["licence"], "run" if row["has_run"] else "never run", draft]


def _machine_lines(row: Row) -> Iterator[list[str | None]]:
    """Names come last and drafts get a line of their own, since either can be a long path."""
    if row["state"] == "incomplete":
        verdict = "no: incomplete"
    elif not row["loads"]:
        verdict = "no: see below"
    elif row["trained_drafter"]:
        verdict = "as a drafter"
    else:
        verdict = f"yes, in {size_in_words(row['memory_bytes'])}" if row["fits"] else "no: too large"
    yield [row["kept_by"], size_in_words(row["bytes_on_disk"]), row["type"], verdict, row["id"]]
    if drafts := row["drafts_on_disk"]:
        others = f" (or {len(drafts) - 1} more)" if drafts[1:] else ""
        yield ["", "", "", "", f"  draft on disk: {drafts[0]}{others}"]


def _table(lines: Sequence[Sequence[str | None]]) -> str:
    table = [["-" if cell is None else cell for cell in cells] for cells in lines]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
