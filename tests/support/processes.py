"""Running the command line as a user would."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from draftlight_models.folders import cache_folder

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


@contextmanager
def running_app(*arguments, **environment):
    """`draftlight serve` on a free port, once its model is ready. Killed at the end."""
    process = start("--no-browser", "--port", 0, *arguments, **environment)
    try:
        ready = next(line for line in process.stderr if line.startswith("Ready at"))
        address, link = re.findall(r"http://\S+", ready)
        yield SimpleNamespace(process=process, address=address, link=link)
    finally:
        process.kill()
        process.communicate()


def announced(process):
    """Reads the app's address and link from its first line, which comes before any model."""
    link, address = re.search(r"(http://127\.0\.0\.1:\d+)\S+", process.stderr.readline()).group(0, 1)
    return SimpleNamespace(address=address, link=link)


@contextmanager
def owner_of(app, under="", timeout=60):
    """Gives an HTTP client that has followed the app's link, as its owner's browser has."""
    import httpx

    with httpx.Client(base_url=app.address + under, trust_env=False, timeout=timeout) as http:
        assert http.get(app.link).is_redirect
        yield http


@contextmanager
def home_without_chats():
    """Gives a home with no chats or settings, which shares the usual one's packed weights."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as home:
        Path(home, "cache").symlink_to(cache_folder())
        yield home


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result
