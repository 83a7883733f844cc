"""Where Draftlight keeps what it can make again."""

import os
import sys
from pathlib import Path


def cache_folder() -> Path:
    if home := os.environ.get("DRAFTLIGHT_HOME"):
        return Path(home).expanduser().absolute() / "cache"
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local"
    elif sys.platform == "darwin":
        base = Path.home() / "Library" / "Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base) / "draftlight"
