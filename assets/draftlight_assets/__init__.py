"""The page's styles and scripts, the icon, and example and benchmark prompts. Internal."""

from pathlib import Path

FOLDER = Path(__file__).parent


def read(name: str) -> str:
    return (FOLDER / name).read_text(encoding="utf-8")
