"""`draftlight doctor` says what runs on this machine and why, in a form fit for a bug report."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from draftlight.settings import load_options
from draftlight_models.errors import DraftlightError
from draftlight_models.progress import size_in_words

from .terminal import StatusPrinter, printable


def run(flags: argparse.Namespace) -> None:
    options = load_options(flags)
    status = StatusPrinter(sys.stderr)
    if flags.assume_gpu is not None:
        from draftlight_backend.measure.assumed_card import plan_for_card  # brings torch

        facts = _without_home(plan_for_card(options, flags.assume_gpu, status.progress))
        status.clear()
        print(json.dumps(facts) if flags.json else printable(_plan_as_text(facts)))
        return
    from draftlight_backend.measure.doctor import diagnose

    facts = _without_home(diagnose(options, status.progress))
    status.clear()
    print(json.dumps(facts) if flags.json else printable(_as_text(facts)))
    if facts["error"]:
        raise DraftlightError(facts["error"])


def _without_home(value: Any) -> Any:
    """Hides the home folder, since its name is usually the user's."""
    if isinstance(value, dict):
        return {key: _without_home(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_home(item) for item in value]
    home = str(Path.home())
    return value.replace(home, "~") if isinstance(value, str) and len(home) > 1 else value


def _plan_as_text(facts: dict[str, Any]) -> str:
    placement = facts["placement"]
    fastest, plain = placement["predicted_tok_s"], placement["predicted_plain_tok_s"]
    rows = [
        ("model", facts["model"]),
        ("on the card", size_in_words(placement["gpu_bytes"])),
        ("in main memory", size_in_words(placement["host_bytes"]) if placement["host_bytes"] else None),
        *((name, placement[name]) for name in ("split", "precision", "context", "drafter")),
        ("predicted", f"{fastest:.1f} tok/s, or {plain:.1f} without speculation"),
        *(("assumed", each) for each in facts["assumptions"]),
    ]
    return _table(rows)


def _table(rows: list[tuple[str, Any]]) -> str:
    return "\n".join(f"{name:<17}{value or 'none'}" for name, value in rows)


def _as_text(facts: dict[str, Any]) -> str:
    machine = facts["machine"]
    rows = [(name, "; ".join(value) if isinstance(value, list) else value) for name, value in machine.items()]
    rows += [(name, facts.get(name)) for name in ("model", "running", "reason", "context")]
    rows += [(check["path"], f"{check['result']}: {check['detail']}") for check in facts["checks"]]
    rows += [("note", notice) for notice in facts["notices"]]
    if facts["error"]:
        rows.append(("error", facts["error"]))
    return _table(rows)
