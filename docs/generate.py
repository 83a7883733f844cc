"""Writes the pages that come from the product. Run it after changing a flag or "How it works"."""

import argparse
import textwrap
from collections.abc import Iterator
from pathlib import Path

from draftlight.cli import build_parser
from draftlight_assets import read

SHARED_GROUPS = ("models", "speculation", "replies")


def pages() -> dict[str, str]:
    return {"cli-reference.md": "\n".join(_reference()), "how-it-works.md": read("html/how_it_works.md")}


def _reference() -> Iterator[str]:
    commands = dict(_commands(build_parser()))
    yield "# Command reference\n"
    yield "Generated from the program by `docs/generate.py`. [Command line](cli.md) explains the output."
    yield "Every command but `models` also takes the flags of the last three sections.\n"
    for name, parser in commands.items():
        yield f"## `{name}`\n\n{parser.description}\n"
        own = (group for group in parser._action_groups if group.title not in SHARED_GROUPS)
        yield from _arguments([action for group in own for action in group._group_actions])
    for group in commands["draftlight serve"]._action_groups:
        if group.title in SHARED_GROUPS:
            yield f"## Flags for {group.title}\n"
            if group.description:
                yield f"{group.description}\n"
            yield from _arguments(group._group_actions)


def _commands(parser: argparse.ArgumentParser) -> Iterator[tuple[str, argparse.ArgumentParser]]:
    branches = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    if not branches:
        yield parser.prog, parser
    for branch in branches:
        for command in branch.choices.values():
            yield from _commands(command)


def _arguments(actions: list[argparse.Action]) -> Iterator[str]:
    if shown := [action for action in actions if action.dest != "help"]:
        for action in shown:
            choices = "|".join(action.choices or [action.dest.upper()])
            value = "" if action.nargs == 0 else action.metavar or choices
            name = f"{', '.join(action.option_strings)} {value}{' …' * (action.nargs == '*')}".strip()
            meaning = (action.help or "") % vars(action)
            yield textwrap.fill(f"- `{name}`: {meaning}", 120, subsequent_indent="  ", break_long_words=False)
        yield ""


if __name__ == "__main__":
    for file, text in pages().items():
        Path(__file__).with_name(file).write_text(text, encoding="utf-8")
