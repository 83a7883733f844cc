"""`draftlight models` lists, downloads and removes models."""

import argparse
import json
import sys

from draftlight_models.errors import DraftlightError
from draftlight_models.hub import inventory, ollama
from draftlight_models.hub.catalog import DRAFT_FOR
from draftlight_models.hub.names import hub_name
from draftlight_models.hub.own_models import forget_path
from draftlight_models.hub.sources import ModelSource, fetch_weights, locate, own_path
from draftlight_models.hub.verifying import drop_damaged_files
from draftlight_models.progress import size_in_words
from draftlight_models.readers.folder import FolderReader

from . import models_list
from .terminal import StatusPrinter, printable

ONLY_THE_HUB = "Only hub models are pulled or removed."


def run(flags: argparse.Namespace) -> None:
    if flags.action in (None, "list"):
        rows = models_list.rows()
        print(json.dumps(rows) if flags.json else printable(models_list.as_text(rows)))
    elif flags.action == "forget":
        forget_path(flags.model)
    elif path := own_path(flags.model):
        kind = "folder" if path.is_dir() else "file"
        raise DraftlightError(f"{flags.model} is a {kind} of your own. {ONLY_THE_HUB}")
    elif flags.model.startswith(ollama.PREFIX):
        raise DraftlightError(f"{flags.model} is Ollama's, whose files are never changed. {ONLY_THE_HUB}")
    elif flags.action == "pull":
        _pull(str(hub_name(flags.model)), with_draft=not flags.no_draft)
    else:
        _remove(inventory.stored(flags.model), flags.yes)


def _pull(name: str, with_draft: bool) -> None:
    status = StatusPrinter(sys.stderr)
    try:
        sources = [_checked_source(name, status)]
        if with_draft and (draft := DRAFT_FOR.get(sources[0].name)):
            sources.append(_checked_source(draft, status))
        fetch_weights(sources, status.progress)
    finally:
        status.clear()
    for source in sources:
        print(printable(f"{source.name} is ready in {source.path}"))


def _checked_source(name: str, status: StatusPrinter) -> ModelSource:
    damaged, unchecked = drop_damaged_files(name, status.progress)
    for file in damaged:
        status.line(f"{file} of {name} is damaged, and will be downloaded again.")
    if unchecked:
        status.line(f"{len(unchecked)} files of {name} were not checked: the hub did not give their hashes.")
    is_gguf = bool(hub_name(name).variant)  # which may be on disk without its projector
    source = locate(name, status.progress, ask_hub=bool(damaged) or is_gguf)
    source.reader.spec()  # refuses what could not run, before its weights
    if isinstance(source.reader, FolderReader) and source.reader.template_problem:
        raise DraftlightError(source.reader.template_problem)
    return source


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
