"""The launcher's steps, with pip replaced by a recorder. `.ci/run` goes through the real thing."""

import ast
import hashlib
import shutil
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path

import pytest

import launch
from draftlight_launcher import install
from draftlight_launcher.cards import InstalledCards, NvidiaCard
from draftlight_launcher.environment import VirtualEnvironment, only_installer
from draftlight_launcher.host import HostSystem
from draftlight_launcher.log import ProgramResult, SetupLog
from draftlight_launcher.messages import SetupError
from draftlight_models.kernels.cpu import build

LINUX = HostSystem("linux", "x86_64", (3, 11), version=(2, 36))
WINDOWS = HostSystem("win32", "x86_64", (3, 11))
NVIDIA = InstalledCards((NvidiaCard("RTX 4090", 581, 8.9),))
AMD = InstalledCards(amd=("gfx1100",))


class Machine:
    """Stands in for the hardware, and for every program that the launcher runs."""

    def __init__(self, root):
        self.root = root
        self.venv = root / ".venv"
        self.host = LINUX
        self.cards = InstalledCards()
        self.has_compiler = True
        self.zig_works = True
        self.commands = []
        self.failing = {}  # for a part of a command, what it prints as it fails
        self.interrupt_at = None

    def run(self, command):
        line = " ".join(command)
        self.commands.append(line)
        if self.interrupt_at in command:
            (self.venv / "half-written").touch()
            raise KeyboardInterrupt
        for part, output in self.failing.items():
            if part in line:
                return ProgramResult(1, output.splitlines())
        if command[1:3] == ["-m", "venv"]:
            venv.create(command[3], symlinks=True)
        can_build = self.has_compiler or (self.zig_works and self.installs("ziglang"))
        if install.BUILD_KERNELS in command and not can_build:
            return ProgramResult(install.NO_COMPILER, ["cc: not found"])
        return ProgramResult(0, ["pip chatter"] * 100)

    def installs(self, text):
        return [line for line in self.commands if " pip install " in line and text in line]

    def set_up(self, **options):
        return install.set_up(self.root, **options).folder


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(launch.ROOT / name, tmp_path)
    machine = Machine(tmp_path)
    monkeypatch.setattr(launch, "ROOT", tmp_path)
    monkeypatch.setattr(launch.os, "execv", lambda *_: pytest.fail("the app was started"))
    monkeypatch.setattr(SetupLog, "run", lambda _, command: machine.run(command))
    monkeypatch.setattr(install, "this_host", lambda: machine.host)
    monkeypatch.setattr(install, "installed_cards", lambda: machine.cards)
    monkeypatch.setattr(install, "has_python_headers", lambda: True)
    return machine


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_set_up_happens_once_and_again_when_the_versions_change(machine):
    assert machine.set_up() == machine.venv
    assert machine.installs("torch==2.13.0") and not machine.installs("transformers")
    assert not machine.installs("ziglang") and not machine.installs("triton")
    machine.commands.clear()
    machine.set_up()
    assert machine.commands == []
    (machine.root / "constraints.txt").write_text("gradio==6.35.0")
    assert machine.set_up() == machine.venv
    assert machine.installs("gradio")


@pytest.mark.parametrize("during", ["venv", "numpy", "transformers"])
def test_an_interrupted_install_starts_clean(machine, during):
    machine.interrupt_at = during
    assert launch.main(["test"]) == 130
    machine.interrupt_at = None
    assert machine.set_up(with_tests=True) == machine.venv
    assert not (machine.venv / "half-written").exists()
    machine.commands.clear()
    machine.set_up(with_tests=True)
    assert machine.commands == []


def test_an_environment_that_the_user_made_is_left_alone(machine, capsys):
    venv.create(machine.venv, symlinks=True)
    before = contents(machine.venv)
    assert machine.set_up(with_tests=True) == machine.root / ".venv-draftlight"
    assert f"{machine.venv} was not made by Draftlight" in capsys.readouterr().err
    assert launch.main(["setup"]) == 0
    assert contents(machine.venv) == before
    machine.commands.clear()
    assert machine.set_up() == machine.root / ".venv-draftlight" and machine.commands == []


@pytest.mark.parametrize("kind", ["file", "link", "broken link"])
def test_a_file_or_a_link_named_venv_is_left_alone(machine, kind):
    elsewhere = machine.root / "elsewhere"
    elsewhere.mkdir()
    if kind == "file":
        machine.venv.write_text("my-project")
    else:
        machine.venv.symlink_to(elsewhere if kind == "link" else machine.root / "gone")
    assert machine.set_up() != machine.venv
    assert machine.venv.lstat() and contents(elsewhere) == {}


def test_set_up_is_refused_where_every_place_is_taken(machine, capsys):
    for name in (".venv", ".venv-draftlight"):
        (machine.root / name).mkdir()
        (machine.root / name / "app.done").write_text("my notes")
    assert launch.main([]) == 1
    assert "Move those folders away" in capsys.readouterr().err and machine.commands == []


def test_an_environment_of_other_versions_is_made_again_in_place(machine):
    machine.set_up()
    machine.commands.clear()
    (machine.venv / "old-package").touch()
    (machine.venv / "app.done").write_text(hashlib.sha256(b"older versions").hexdigest())
    assert machine.set_up() == machine.venv
    assert not (machine.venv / "old-package").exists() and machine.installs("gradio")


@pytest.mark.parametrize(
    "script",
    [None, "echo 'No Python at C:/Python311' >&2; exit 103", "echo 3.99"],
    ids=["a link to nothing", "as Windows reports it", "a newer version"],
)
def test_an_environment_whose_python_has_gone_is_made_again(machine, capsys, script):
    python = VirtualEnvironment(machine.set_up()).python
    python.unlink()
    if script:
        python.write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o755)
    else:
        python.symlink_to(machine.root / "gone")
    machine.commands.clear()
    assert machine.set_up() == machine.venv and machine.installs("gradio")
    assert "has been removed or upgraded" in capsys.readouterr().err


def test_pip_settings_that_ask_for_a_user_install_are_overruled(machine):
    machine.set_up(with_tests=True)
    assert machine.installs("--no-user") == machine.installs("")


def test_an_environment_is_not_made_with_the_python_that_was_just_removed(machine, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(machine.venv / "bin" / "python"))
    machine.set_up()
    assert " -m venv " in machine.commands[0] and not machine.commands[0].startswith(str(machine.venv))


@pytest.mark.parametrize(
    ("arguments", "python", "cause"),
    [(["setup"], (3, 15), "Python 3.15"), (["setup", "cu9"], (3, 11), "cu126")],
)
def test_a_refusal_comes_before_anything_is_fetched_or_removed(machine, capsys, arguments, python, cause):
    machine.set_up()
    before = contents(machine.venv)
    machine.commands.clear()
    machine.host = replace(LINUX, python=python)
    assert launch.main(arguments) == 1
    assert cause in capsys.readouterr().err
    assert machine.commands == [] and contents(machine.venv) == before


def test_asking_for_help_with_setup_installs_nothing(machine, capsys):
    assert launch.main(["setup", "--help"]) == 0
    assert "setup [BUILD]" in capsys.readouterr().err and machine.commands == []


def test_the_first_run_prints_a_few_lines_and_names_the_build(machine, capsys):
    machine.cards = NVIDIA
    machine.set_up()
    output, errors = capsys.readouterr()
    assert output == "" and len(errors.splitlines()) == 4
    assert "CUDA 13.0 build" in errors and "RTX 4090" in errors


def test_a_failed_install_shows_the_log_and_is_not_remembered_as_done(machine, capsys):
    machine.failing = {"gradio": "chatter\n" * 100 + "OSError: [Errno 28] No space left on device"}
    assert launch.main([]) == 1
    errors = capsys.readouterr().err
    assert "Set-up failed: pip failed" in errors and "Errno 28" in errors and "is full" in errors
    assert str(machine.venv / "setup.log") in errors and len(errors.splitlines()) < 20
    assert not (machine.venv / "app.done").exists()


def test_a_socks_proxy_that_pip_cannot_use_is_named(machine, capsys):
    machine.failing = {
        "torch==": "ERROR: Could not install packages: Missing dependencies for SOCKS support."
    }
    assert launch.main([]) == 1
    assert "unset ALL_PROXY" in capsys.readouterr().err


@pytest.mark.parametrize("cards", [InstalledCards(), NVIDIA])
def test_a_compiler_is_installed_and_tried_where_the_kernels_do_not_build(machine, capsys, cards):
    machine.cards = cards
    machine.has_compiler = False
    machine.set_up()
    assert machine.installs("ziglang") and install.BUILD_KERNELS in machine.commands[-1]
    assert "float32" not in capsys.readouterr().err


def test_kernels_that_no_compiler_builds_give_the_reason_and_do_not_stop_set_up(machine, capsys):
    machine.has_compiler = False
    machine.zig_works = False
    machine.set_up()
    assert "(cc: not found). On the CPU, models will run in float32" in capsys.readouterr().err


def test_a_torch_that_does_not_load_is_not_blamed_on_the_compiler(machine, capsys):
    machine.host = WINDOWS
    machine.failing = {install.BUILD_KERNELS: 'OSError: [WinError 1114] Error loading "c10.dll"'}
    assert launch.main([]) == 1
    errors = capsys.readouterr().err
    assert "c10.dll" in errors and "Visual C++ runtime" in errors and "compiler" not in errors
    assert not machine.installs("ziglang")


def test_windows_with_an_nvidia_card_gets_the_triton_of_its_torch(machine):
    machine.host = WINDOWS
    machine.cards = NVIDIA
    machine.set_up()
    assert machine.installs("whl/cu130 torch==2.13.0") and machine.installs("triton-windows==3.7.1.*")


def test_windows_does_without_triton_and_says_why(machine, capsys):
    machine.host = WINDOWS
    machine.cards = NVIDIA
    machine.failing = {"triton-windows": "ERROR: No matching distribution found"}
    machine.set_up()
    assert "fastest kernels. ERROR: No matching distribution found" in capsys.readouterr().err


def test_linux_with_a_card_is_told_of_missing_python_headers(machine, monkeypatch, capsys):
    machine.cards = NVIDIA
    monkeypatch.setattr(install, "has_python_headers", lambda: False)
    machine.set_up()
    assert "python3-dev" in capsys.readouterr().err and not machine.installs("--index-url")


def test_rocm_brings_its_own_triton_and_the_test_tools_do_not_replace_it(machine):
    machine.cards = AMD
    machine.set_up(with_tests=True)
    (line,) = machine.installs("triton")
    assert "whl/rocm7.2 torch==2.13.0" in line and "triton-rocm==3.7.1" in line


def test_only_the_cpu_build_gives_way_to_pypis(machine, capsys):
    machine.failing = {"--index-url": "NewConnectionError"}
    machine.set_up()
    assert "The connection failed. PyPI's much larger one is used" in capsys.readouterr().err
    assert launch.main(["setup", "cu126"]) == 1
    assert "whl/cu126" in capsys.readouterr().err


def test_a_second_launch_leaves_a_running_install_alone(machine):
    with only_installer(machine.root), pytest.raises(SetupError, match="Another launch"):
        machine.set_up()
    assert not machine.venv.exists()


def test_the_trial_build_tests_the_compiler_and_not_the_cache(tmp_path, monkeypatch, capsys):
    """If it failed for another reason, every install would stop or fetch a needless compiler."""
    (tmp_path / "tiny.c").write_text("int answer(void) { return 42; }")
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setenv("DRAFTLIGHT_HOME", str(tmp_path))
    exec(install.BUILD_KERNELS, {})
    monkeypatch.setattr(build, "compilers", list)
    with pytest.raises(SystemExit, match=str(install.NO_COMPILER)):
        exec(install.BUILD_KERNELS, {})
    assert "no C compiler" in capsys.readouterr().out


def test_the_launcher_needs_only_the_standard_library():
    nodes = [
        node
        for path in Path(install.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    ]
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names
    subprocess.run([sys.executable, "-I", "-S", launch.__file__, "setup", "--help"], check=True)
