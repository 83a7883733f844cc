#!/usr/bin/env python3
"""This sets Draftlight up in .venv on the first run, and then runs it.

python launch.py [ARGS]         run `draftlight ARGS`
python launch.py test [ARGS]    run the tests, passing ARGS to pytest
python launch.py setup [BUILD]  set up again, with the build of torch that suits the machine or is named
"""

from __future__ import annotations

import sys

if sys.version_info < (3, 11):  # noqa: UP036 - this file is where an older Python is told so
    sys.exit(f"Draftlight needs Python 3.11 or later; this is {sys.version.split()[0]}.")

import os
import signal
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "app"))

from draftlight_launcher.install import install_afresh, set_up  # noqa: E402 - needs the path above
from draftlight_launcher.messages import SetupError, say  # noqa: E402

PYTEST = ("pytest", "-n", "auto", "--maxprocesses=8", "--dist=loadfile")  # a file's tests share servers


def main(arguments: list[str]) -> int:
    testing = arguments[:1] == ["test"]
    try:
        if arguments[:1] == ["setup"]:
            return set_up_again(arguments[1:])
        environment = set_up(ROOT, with_tests=testing)
    except (SetupError, OSError) as error:
        say(f"Set-up failed: {error}")
        return 1
    except KeyboardInterrupt:
        say("\nSet-up was interrupted. The next run starts it again.")
        return 130
    if testing:
        os.chdir(ROOT)
    # -P keeps the current folder off the import path, where the user's files could shadow a module.
    command = [
        str(environment.python),
        "-P",
        "-m",
        *([*PYTEST, *arguments[1:]] if testing else ["draftlight", *arguments]),
    ]
    if os.name != "nt":
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the app's to handle
    return subprocess.run(command).returncode


def set_up_again(arguments: list[str]) -> int:
    if len(arguments) > 1 or any(word.startswith("-") for word in arguments):
        say(__doc__.rstrip())
        return 0 if arguments in (["-h"], ["--help"]) else 2
    install_afresh(ROOT, *arguments)
    say("Draftlight is set up.")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
