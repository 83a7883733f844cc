"""These are the flags of `draftlight compare-drafts`."""

import argparse


def add_comparison_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "drafts",
        nargs="*",
        default=[],
        metavar="DRAFT",
        help="default: lookup and every model on disk that can draft",
    )
    add("--prompts", metavar="FILE", help="prompts to use in place of the saved chats")
    add("--encoding", metavar="NAME", help="of the prompts' file; default: detected")
    add("--json", action="store_true", help="print the ranking as JSON")
