"""Where the packages go on Windows, and clearing a folder that is in use."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from draftlight_launcher import environment
from draftlight_launcher.environment import VirtualEnvironment, choose_environment
from draftlight_launcher.messages import SetupError

DEEPEST_FILE = len("\\Lib\\site-packages\\") + 173  # a licence in a CUDA build of torch


@pytest.fixture
def windows(monkeypatch):
    """Choosing writes nothing, so its folders need not exist."""
    system = SimpleNamespace(platform="win32", prefix="/python", home="/Users/someone", is_limited=True)
    monkeypatch.setattr(environment, "sys", system)
    monkeypatch.setattr(environment, "paths_are_limited", lambda: system.is_limited)
    monkeypatch.setattr(Path, "home", lambda: Path(system.home))
    return system


@pytest.mark.parametrize("length", [20, 60, 61, 62, 67, 200])
def test_torchs_deepest_file_fits_wherever_the_checkout_is(windows, capsys, length):
    root = Path("/" + "x" * (length - 1))
    folder = choose_environment(root).folder
    assert len(str(folder)) + DEEPEST_FILE <= 259
    assert (folder == root / ".venv") == (length <= 60)
    assert ("length of a path" in capsys.readouterr().err) == (length > 60)


def test_two_long_checkouts_do_not_share_their_packages(windows):
    assert choose_environment(Path("/" + "a" * 90)) != choose_environment(Path("/" + "b" * 90))


def test_with_long_paths_on_the_checkout_keeps_its_packages(windows):
    windows.is_limited = False
    root = Path("/" + "x" * 90)
    assert choose_environment(root).folder == root / ".venv"


def test_a_long_home_folder_too_gives_the_cause(windows):
    windows.home = "/" + "h" * 60
    with pytest.raises(SetupError, match=r"length of a path\. Move the checkout"):
        choose_environment(Path("/" + "x" * 90))


def test_windows_is_not_asked_to_remove_the_running_python(windows, tmp_path):
    ours = VirtualEnvironment(tmp_path)
    ours.clear()
    (tmp_path / "python.exe").touch()
    windows.prefix = str(tmp_path)
    with pytest.raises(SetupError, match="deactivate"):
        ours.clear()
    assert (tmp_path / "python.exe").exists()


def test_a_folder_that_was_only_partly_cleared_is_still_ours_and_not_installed(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Access is denied", "c10.dll")

    VirtualEnvironment(tmp_path).clear()
    (tmp_path / "lib").mkdir()
    (tmp_path / "app.done").write_text("0" * 64)
    monkeypatch.setattr(environment.shutil, "rmtree", refuse)
    with pytest.raises(SetupError, match=r"c10\.dll: Access is denied"):
        VirtualEnvironment(tmp_path).clear()
    assert VirtualEnvironment(tmp_path).may_be_cleared() and not (tmp_path / "app.done").exists()
