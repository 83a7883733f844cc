"""Running the command line as a user would."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYERS = ("app", "backend", "models", "assets")


def start(*arguments, **environment):
    path = os.pathsep.join(str(ROOT / layer) for layer in LAYERS)
    return subprocess.Popen(
        [sys.executable, "-m", "draftlight", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run(*arguments, **environment):
    process = start(*arguments, **environment)
    try:
        output, errors = process.communicate(timeout=180)
    finally:
        process.kill()
    return subprocess.CompletedProcess(arguments, process.returncode, output, errors)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result
