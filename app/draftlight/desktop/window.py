"""The app's own window is an installed browser without its bars, which shows the page's icon."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from draftlight_models.folders import cache_folder

EARLY_EXIT_S = 1.5  # a browser that cannot start has usually said so by then
COMMANDS = (
    *("google-chrome", "google-chrome-stable", "chromium", "chromium-browser"),
    *("microsoft-edge", "microsoft-edge-stable", "brave-browser", "brave"),
)
MACOS_APPS = ("Google Chrome", "Chromium", "Microsoft Edge", "Brave Browser")
WINDOWS_PROGRAMS = (
    "Google/Chrome/Application/chrome.exe",
    "Chromium/Application/chrome.exe",
    "Microsoft/Edge/Application/msedge.exe",
    "BraveSoftware/Brave-Browser/Application/brave.exe",
)
FLAGS = (
    "--class=Draftlight",
    "--no-first-run",
    "--no-default-browser-check",
    # The other flags leave some calls to the browser's maker. Nothing can listen on this proxy's port.
    "--proxy-server=127.0.0.1:0",
    "--no-pings",
    "--disable-background-networking",
    "--disable-background-mode",
    "--disable-breakpad",
    "--disable-component-update",
    "--disable-default-apps",
    "--disable-domain-reliability",
    "--disable-extensions",
    "--disable-sync",
    "--disable-features=Translate,MediaRouter,OptimizationHints,AutofillServerCommunication,"
    "DnsOverHttpsUpgrade,NetworkTimeServiceQuerying",
    "--hide-crash-restore-bubble",
)

_browsers: list[subprocess.Popen[bytes]] = []  # those that we started and have not closed ourselves


def open_window(link: str, on_closed: Callable[[], None]) -> str | None:
    """Returns None, or why there is no window. Closing it calls `on_closed` on another thread."""
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        return "There is no display to open a window on."
    program = _installed_browser()
    if program is None:
        return "A window needs Chrome, Chromium, Edge or Brave, and none was found."
    name = Path(program).name
    profile = cache_folder() / "window"
    # `window` makes the page hand its links to the user's own browser.
    page = [f"--app={link}&window", f"--proxy-bypass-list={urlsplit(link).netloc}"]
    try:
        profile.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile() as log:
            browser = subprocess.Popen(
                [program, *page, f"--user-data-dir={profile}", *FLAGS],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # or Ctrl-C would reach it, and look like the user closing it
            )
            _browsers.append(browser)
            with suppress(subprocess.TimeoutExpired):
                if browser.wait(EARLY_EXIT_S) != 0 or not _in_use(profile):
                    _browsers.remove(browser)
                    log.seek(0)
                    return _early_exit(name, browser.returncode, log.read())
    except OSError as error:
        return f"{name} could not be started: {error.strerror} ({error.filename})."
    threading.Thread(target=_watch, args=(browser, profile, on_closed), daemon=True).start()
    return None


def close_window() -> None:
    """Closes what this process opened, without calling `on_closed`."""
    while _browsers:
        browser = _browsers.pop()
        _stop(browser, force=False)
        try:
            browser.wait(3)
        except subprocess.TimeoutExpired:
            _stop(browser, force=True)
            browser.wait()


def _stop(browser: subprocess.Popen[bytes], force: bool) -> None:
    if sys.platform == "win32":
        browser.terminate()
    elif browser.poll() is None:
        with suppress(ProcessLookupError):  # the whole group, as some launch scripts stay on as its parent
            os.killpg(browser.pid, signal.SIGKILL if force else signal.SIGTERM)


def _installed_browser() -> str | None:
    places: list[Path] = []
    if sys.platform == "darwin":
        folders = (Path("/Applications"), Path.home() / "Applications")
        places = [folder / f"{app}.app/Contents/MacOS/{app}" for app in MACOS_APPS for folder in folders]
    elif sys.platform == "win32":
        roots = [os.environ.get(name) for name in ("PROGRAMFILES", "PROGRAMFILES(X86)", "LOCALAPPDATA")]
        places = [Path(root, program) for program in WINDOWS_PROGRAMS for root in roots if root]
    return next(filter(None, map(shutil.which, [*map(str, places), *COMMANDS])), None)


def _early_exit(name: str, status: int, output: bytes) -> str:
    last_line = output.decode(errors="replace").strip().rpartition("\n")[2]
    return f"{name} stopped at once with status {status}" + (f": {last_line[-200:]}" if last_line else ".")


def _watch(browser: subprocess.Popen[bytes], profile: Path, on_closed: Callable[[], None]) -> None:
    if browser.wait() != 0:  # a crash is no wish to quit
        return
    while browser in _browsers and _in_use(profile):  # it handed the window to a browser that was open
        time.sleep(0.2)
    if browser in _browsers:
        on_closed()


def _in_use(profile: Path) -> bool:
    """Looks for the lock in the browser's profile. Outside Windows, that is a link to "host-pid"."""
    if sys.platform == "win32":
        return (profile / "lockfile").exists()
    try:
        os.kill(int((profile / "SingletonLock").readlink().name.rpartition("-")[2]), 0)
    except (OSError, ValueError):
        return False
    return True
