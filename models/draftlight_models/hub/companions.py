"""This finds the drafters that came with a GGUF model: in its folder, repository or Ollama manifest."""

import contextlib
import re
from pathlib import Path, PurePosixPath

from draftlight_models.errors import DraftlightError
from draftlight_models.readers.gguf.parts import first_parts

from . import ollama
from .cache import CachedModel
from .names import HubName, hub_name
from .sources import ModelSource, own_path
from .variants import Variant, type_in_name

# The likeliest to be fastest come first. Some models say MTP in their names too, but not at the start.
KINDS = tuple(map(re.compile, ("DFLASH", "DSPARK", "^MTP[-_.]", "ASSISTANT")))
MOST_TRIED = 4  # each takes the reading of a header, perhaps from the hub


def companions_of(target: ModelSource) -> list[str]:
    """Goes by the files' names alone, so each must still be checked against the target."""
    if not target.gguf_files:
        return []
    if target.name.startswith(ollama.PREFIX):
        return [each.name for each in ollama.find_ollama_model(target.name).drafts()]
    if own_path(target.name):
        files = {str(path): str(path) for path in _files_near(target.folder)}
    else:
        repo = hub_name(target.name).repo
        names = target.on_hub or [each.files[0] for each in CachedModel(repo).complete_variants()]
        files = {name: str(HubName(repo, name)) for name in names}
    model = Variant("", target.gguf_files, 0).model

    def rank(file: str) -> tuple[bool, int, bool]:
        name = Path(file).name.upper()
        kind = next((place for place, each in enumerate(KINDS) if each.search(name)), len(KINDS))
        return model not in re.sub(r"[\W_]", "", name), kind, type_in_name(name) != "Q8_0"

    own = PurePosixPath(target.gguf_files[0]).name
    found = [file for file in first_parts(files) if file in files and rank(file)[1] < len(KINDS)]
    return [files[file] for file in sorted(found, key=rank) if Path(file).name != own][:MOST_TRIED]


def _files_near(folder: Path) -> list[Path]:
    """A split model may lie in a folder named after its type, and drafters in one named MTP."""
    root = folder.parent if type_in_name(folder.name) == folder.name.upper() else folder
    with contextlib.suppress(OSError, DraftlightError):
        return [path for each in {folder, root, root / "MTP"} for path in each.glob("*.gguf")]
    return []
