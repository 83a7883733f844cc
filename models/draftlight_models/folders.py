"""This says where Draftlight keeps its files."""

import os
import sys
from pathlib import Path


def cache_folder() -> Path:
    """This folder holds what can be made again."""
    if home := os.environ.get("DRAFTLIGHT_HOME"):
        return Path(home).expanduser().absolute() / "cache"
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local"
    elif sys.platform == "darwin":
        base = Path.home() / "Library" / "Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base) / "draftlight"


def data_folder() -> Path:
    """This folder holds what the user would miss."""
    if home := os.environ.get("DRAFTLIGHT_HOME"):
        return Path(home).expanduser().absolute()
    if sys.platform == "win32":
        base = os.environ.get("APPDATA") or Path.home() / "AppData" / "Roaming"
    elif sys.platform == "darwin":
        base = Path.home() / "Library" / "Application Support"
    else:
        base = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Path(base) / "draftlight"
