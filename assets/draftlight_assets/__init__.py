"""This internal package holds the page's styles, scripts and HTML, and the built-in prompts."""

from pathlib import Path

FOLDER = Path(__file__).parent


def read(name: str) -> str:
    return (FOLDER / name).read_text(encoding="utf-8")
