"""With a shell script in the browser's place."""

import os
import sys
import threading

import pytest

from draftlight.desktop import window
from draftlight.desktop.window import close_window, open_window

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a real browser would be found")
ADDRESS = "http://127.0.0.1:7860/?key=once"
STAY_OPEN = 'until [ -e "$DRAFTLIGHT_HOME/close" ]; do /bin/sleep 0.02; done'


@pytest.fixture
def install(tmp_path, monkeypatch):
    for name, value in {"PATH": tmp_path, "DRAFTLIGHT_HOME": tmp_path, "DISPLAY": ":none"}.items():
        monkeypatch.setenv(name, str(value))

    def install(script, early_exit_s=10):
        monkeypatch.setattr(window, "EARLY_EXIT_S", early_exit_s)
        (tmp_path / "chromium").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "chromium").chmod(0o755)

    yield install
    close_window()


def test_closing_the_window_is_reported(install, tmp_path):
    install(f'echo "$@" > "$DRAFTLIGHT_HOME/flags"; {STAY_OPEN}', 0.05)
    closed = threading.Event()
    assert open_window(ADDRESS, closed.set) is None
    assert not closed.is_set()
    (tmp_path / "close").touch()
    assert closed.wait(10)
    flags = (tmp_path / "flags").read_text().split()
    assert flags[:3] == [
        f"--app={ADDRESS}&window",
        "--proxy-bypass-list=127.0.0.1:7860",
        f"--user-data-dir={tmp_path}/cache/window",
    ]
    assert "--proxy-server=127.0.0.1:0" in flags
    assert "--no-sandbox" not in flags


def test_handing_over_to_an_open_window_is_not_closing(install, tmp_path):
    install("exit 0")
    lock = tmp_path / "cache/window/SingletonLock"
    lock.parent.mkdir(parents=True)
    lock.symlink_to(f"some-host-{os.getpid()}")
    closed = threading.Event()
    assert open_window(ADDRESS, closed.set) is None
    assert not closed.wait(0.3)
    lock.unlink()
    assert closed.wait(10)


def test_closing_it_ourselves_ends_the_browser_quietly(install):
    install(f"trap 'exit 0' TERM; {STAY_OPEN}", 0.2)
    closed = threading.Event()
    assert open_window(ADDRESS, closed.set) is None
    (browser,) = window._browsers
    close_window()
    assert browser.poll() is not None
    assert not closed.wait(0.3)


def test_each_obstacle_gives_its_reason(install, monkeypatch):
    assert "none was found" in open_window(ADDRESS, pytest.fail)
    install("echo noise; echo 'No usable sandbox' >&2; exit 3")
    assert open_window(ADDRESS, pytest.fail) == "chromium stopped at once with status 3: No usable sandbox"
    install("exit 0")
    assert open_window(ADDRESS, pytest.fail) == "chromium stopped at once with status 0."
    monkeypatch.delenv("DISPLAY")
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    assert "no display" in open_window(ADDRESS, pytest.fail)
