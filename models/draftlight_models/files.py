"""These read the small files of a model's folder, and write our own."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .errors import DraftlightError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DraftlightError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise DraftlightError(f"{path} is not UTF-8 text.") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise DraftlightError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise DraftlightError(f"{path} should hold a JSON object.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    """A kill leaves the old file or the new one."""
    unfinished = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        unfinished.write_text(json.dumps(content) + "\n", encoding="utf-8")
        unfinished.replace(path)
    except OSError as error:
        raise DraftlightError(f"Cannot write {path}: {error.strerror}.") from error


def stamps(files: Iterable[Path]) -> list[tuple[int, int, int]]:
    """They change with the files. The change time counts too, since a copy can keep the modification time."""
    return [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(Path.stat, files)]


def weight_files(folder: Path) -> list[str]:
    """Names the safetensors files that make up the model, whether or not they are there yet."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return ["model.safetensors"]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise DraftlightError(f"{index} has no weight_map.")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise DraftlightError(f"{index} lists {name!r}, which is not a safetensors file beside it.")
    return sorted(set(shards.values()))
