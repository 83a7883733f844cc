"""This defines the command line's flags, and gives one clear message for a user's mistake."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

from draftlight_backend.requests import (
    CACHE_QUANTS,
    DEFAULT_THRESHOLD,
    DRAFTERS,
    DTYPES,
    MAX_K,
    QUANTS,
    RULES,
)
from draftlight_models.config.shapes import FILE_TYPES, SHAPES
from draftlight_models.errors import DraftlightError
from draftlight_models.text.efforts import EFFORTS

from .commands.signals import exit_status, quitting_cleanly
from .commands.terminal import printable
from .settings import read_k


def add_model_actions(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action="list", json=False)
    actions = parser.add_subparsers(dest="action", metavar="ACTION")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        return actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    listing = action("list", "Show the catalogue and the models on disk, LM Studio's and Ollama's too.")
    listing.add_argument("--json", action="store_true", help="print the list as JSON")

    _add_folder_flag(listing)

    forget = action("forget", "Stop listing a model folder, or a model that was loaded by its path.")
    forget.add_argument("model", metavar="PATH", help="nothing is deleted")

    pull = action("pull", "Download a model and its known draft, or check and mend the copies on disk.")
    pull.add_argument("model", metavar="ID", help="hub id, OWNER/REPO:Q4_K_M or URL")
    pull.add_argument("--no-draft", action="store_true", help="leave out the catalogue's draft for it")

    remove = action("remove", "Delete a model from the Hugging Face cache, which other programs share.")
    remove.add_argument("model", metavar="ID", help="hub id, OWNER/REPO:Q4_K_M or URL")
    remove.add_argument("-y", "--yes", action="store_true", help="do not ask first")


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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # it quotes what the user typed


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="draftlight",
        description="Chat with a local model and watch speculative decoding at work.",
        epilog="With no command, serve runs. 'draftlight COMMAND --help' lists a command's flags.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    serve = command("serve", "Open the chat page and serve the API.")
    serve.add_argument("--port", type=int, metavar="N", help="default: 7860, or a free one if that is busy")
    serve.add_argument("--no-browser", action="store_true", help="print the address without opening it")
    serve.add_argument("--window", action="store_true", help="open in a window of its own")
    serve.add_argument("--host", default="127.0.0.1", metavar="H", help="any but loopback needs --api-key")
    serve.add_argument("--api-key", metavar="K", help="guards /v1 and /health; or set DRAFTLIGHT_API_KEY")
    host_help = "also answer to this name, such as host.docker.internal; repeatable"
    serve.add_argument("--allow-host", action="append", default=[], metavar="NAME", help=host_help)
    origin_help = "let this web origin use /v1, such as app://obsidian.md; repeatable"
    serve.add_argument("--allow-origin", action="append", default=[], metavar="ORIGIN", help=origin_help)
    idle_help = "free the models after this long without a request; the next one loads them again"
    serve.add_argument("--idle-unload", type=float, metavar="MINUTES", help=idle_help)
    store_help = "keep the API's prompt cache on disk too, as the page's is; a start without this deletes it"
    serve.add_argument("--store-api-prompts", action="store_true", help=store_help)

    command("chat", "Chat in the terminal.")

    generate = command("generate", "Stream one reply in the terminal.")
    generate.add_argument("prompt", metavar="PROMPT", help="the message; - reads standard input")
    attach_help = "give the model this image, or this text, PDF or Word file or its passages; repeatable"
    generate.add_argument("--attach", action="append", default=[], metavar="FILE", help=attach_help)
    generate.add_argument("--json", action="store_true", help="print the text, its tokens and its figures")
    generate.add_argument("--schema", metavar="FILE", help="the reply follows this JSON Schema")
    generate.add_argument("--trace", action="store_true", help="--json, with each token's p, q and verdict")
    logprobs_help = "--json, with each token's log-probability and N alternatives"
    generate.add_argument("--logprobs", type=int, metavar="N", help=logprobs_help)

    bench = command(
        "bench", "Time speculation against plain decoding. Greedy and 96 tokens unless told otherwise."
    )
    source = bench.add_mutually_exclusive_group().add_argument
    source("--prompts", metavar="FILE", help="Spec-Bench JSONL, or text with one prompt a line")
    source("--random-weights", choices=SHAPES, help="time passes and rounds for a shape, with no download")
    bench.add_argument("--file-type", choices=FILE_TYPES, help="store --random-weights as such a GGUF file")
    bench.add_argument(
        "--lengths",
        type=int,
        nargs="*",
        metavar="K",
        help="fixed lengths to time beside -k (default with -k auto: 1 2 3 4 6 8)",
    )
    bench.add_argument("--plot", metavar="FILE", help="draw the figures as .png, .svg or .pdf")
    bench.add_argument("--json", action="store_true", help="print the figures as JSON")

    for reader in (generate, bench):
        reader.add_argument(
            "--encoding", metavar="NAME", help="of standard input and text files (default: detected)"
        )

    doctor = command("doctor", "Check the device and every fast path, and say what runs and why.")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    assume_help = "only plan --model for a card of this size, which need not be here; loads nothing"
    doctor.add_argument("--assume-gpu", type=float, metavar="GB", help=assume_help)

    add_comparison_flags(command("compare-drafts", "Rank drafters on your saved chats, without decoding."))

    for subparser in commands.choices.values():
        _add_model_flags(subparser)
        _add_reply_flags(subparser)
    add_model_actions(command("models", "List, download and remove models."))
    return parser


def _add_folder_flag(parser: "argparse._ActionsContainer") -> None:
    folder_help = "list the models in this folder, now and from now on; repeatable"
    parser.add_argument("--model-folder", action="append", default=[], metavar="DIR", help=folder_help)


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("models")
    add = group.add_argument
    kinds = "hub id, URL, folder, GGUF file, OWNER/REPO:Q4_K_M or ollama:NAME"
    add("--model", metavar="ID", help=f"{kinds} (default: the best pair for this machine)")
    drafts = "a smaller model, of any vocabulary, or a trained drafter"
    add("--draft-model", metavar="ID", help=f"{drafts}, named as --model is (default: one known to suit)")
    _add_folder_flag(group)
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N, mps, or several cards as cuda:0,cuda:1")
    add(
        "--gpu-memory",
        type=float,
        metavar="GB",
        help="the most to use of each card; the rest runs on the CPU",
    )
    quant_help = "auto: a GGUF file's own numbers; else int8 on a CPU, the widest with room on a GPU"
    add("--quant", choices=QUANTS, default="auto", help=quant_help)
    cache_help = "how keys and values are kept; auto: int8 for the models on which it is known to do no harm"
    add("--cache-quant", choices=CACHE_QUANTS, default="auto", help=cache_help)
    add("--dtype", choices=DTYPES, default="auto", help="precision of unquantised weights")
    compile_help = (
        "torch.compile --quant none on a CPU; --no-compile turns off a GPU's Triton and CUDA graphs"
    )
    add("--compile", action=argparse.BooleanOptionalAction, help=compile_help)
    add(
        "--context",
        type=int,
        metavar="N",
        help="tokens of chat and reply together (default: as many as memory comfortably allows)",
    )
    add("--threads", type=int, metavar="N", help="CPU threads (default: the fast physical cores, up to 16)")


def _add_reply_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("speculation").add_argument
    k_help = f"tokens drafted each round: 1 to {MAX_K}, 0 for none, or auto for whatever is fastest (default)"
    add("-k", "--speculate-k", type=read_k, metavar="K", help=k_help)
    drafter_help = "mtp is the model's own prediction head (default: auto, whichever is better each round)"
    add("--drafter", choices=DRAFTERS, help=drafter_help)
    tree_help = "let -k auto also try other likely tokens in the same pass (default: on)"
    add("--tree", action=argparse.BooleanOptionalAction, help=tree_help)
    history_help = "let -k auto also copy from earlier replies, which are held in memory (default: off)"
    add("--history", action=argparse.BooleanOptionalAction, help=history_help)
    rule_help = "default: exact, or coupled with a seed; threshold and strict are lossy"
    add("--rule", choices=RULES, help=rule_help)
    threshold_help = f"the q at which --rule threshold keeps a token (default: {DEFAULT_THRESHOLD})"
    add("--threshold", type=float, metavar="Q", help=threshold_help)

    add = parser.add_argument_group(
        "replies", "The model's generation config overrides these defaults."
    ).add_argument
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: 0.7)")
    add("--top-k", type=int, metavar="N", help="keep the N likeliest tokens (default: 0, all)")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens up to a total of P (default: 1)")
    add("--min-p", type=float, metavar="P", help="drop tokens under P times the likeliest (default: 0)")
    add("--repetition-penalty", type=float, metavar="R", help="above 1 discourages repeats (default: 1)")
    add("--seed", type=int, metavar="N", help="repeats a reply, given the same settings")
    add("--max-tokens", type=int, metavar="N", help="longest reply (default: until the context is full)")
    add("--system", metavar="TEXT", help="system prompt (default: the model's template decides)")
    add("--thinking", action=argparse.BooleanOptionalAction, help="for models that can reason first")
    effort_help = f"{', '.join(EFFORTS)}; a model that has levels takes its nearest"
    add("--reasoning-effort", choices=EFFORTS, metavar="LEVEL", help=effort_help)
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text; repeatable")


def _version() -> str:
    try:
        return metadata.version("draftlight")
    except metadata.PackageNotFoundError:
        return "not installed"


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help", "--version")):
        words.insert(0, "serve")
    arguments = build_parser().parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a Windows pipe cannot encode all that a model writes
    try:
        with quitting_cleanly():
            if folders := getattr(arguments, "model_folder", None):
                from draftlight_models.hub.own_models import remember_folders  # brings the hub's library

                remember_folders(folders)
            # Imported by name, so that a command pays for no other command's libraries.
            module = arguments.command.replace("-", "_")
            importlib.import_module(f".commands.{module}", __package__).run(arguments)
    except DraftlightError as error:
        print(f"draftlight: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(file=sys.stderr)
        return exit_status(interrupt)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 141
    return 0
