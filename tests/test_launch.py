"""The launcher's decisions, with pip replaced by a recorder. `.ci/run` goes through the real thing."""

import shutil
import subprocess
from pathlib import Path

import pytest

import launch


class Machine:
    """Stands in for every program that the launcher runs."""

    def __init__(self):
        self.installs, self.failing, self.interrupt_at = [], [], None

    def run(self, command, **options):
        line = " ".join(command)
        if command[1:3] == ["-m", "venv"]:
            Path(launch.venv_python()).parent.mkdir(parents=True)
            Path(launch.venv_python()).touch()
        elif "install" in command:
            self.installs.append(line)
            if self.interrupt_at and self.interrupt_at in command:
                (launch.VENV / "half-written").touch()
                raise KeyboardInterrupt
        return subprocess.CompletedProcess(command, any(part in line for part in self.failing), "")

    def installed(self, text):
        return any(text in line for line in self.installs)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(launch.ROOT / name, tmp_path)
    machine = Machine()
    monkeypatch.setattr(launch, "ROOT", tmp_path)
    monkeypatch.setattr(launch, "VENV", tmp_path / ".venv")
    monkeypatch.setattr(launch.subprocess, "run", machine.run)
    return machine


def test_set_up_happens_once_and_again_when_the_versions_change(machine):
    launch.set_up(with_tests=False)
    assert machine.installed("torch==2.13.0") and not machine.installed("transformers")
    assert not machine.installed("ziglang")
    machine.installs.clear()
    launch.set_up(with_tests=False)
    assert machine.installs == []
    (launch.ROOT / "constraints.txt").write_text("gradio==6.35.0")
    launch.set_up(with_tests=False)
    assert machine.installed("gradio")


@pytest.mark.parametrize("during", ["numpy", "transformers"])
def test_an_interrupted_install_starts_clean(machine, during):
    machine.interrupt_at = during
    assert launch.main(["test"]) == 130
    machine.interrupt_at = None
    launch.set_up(with_tests=True)
    assert not (launch.VENV / "half-written").exists()
    assert launch.is_installed("app") and launch.is_installed("test")


def test_a_compiler_is_installed_only_where_the_kernels_do_not_build(machine):
    machine.failing = [launch.BUILD_KERNELS]
    launch.set_up(with_tests=False)
    assert machine.installed("ziglang")


def test_a_failed_install_is_reported_and_not_remembered_as_done(machine, capsys):
    machine.failing = ["gradio"]
    assert launch.main([]) == 1
    assert "Set-up failed: pip failed" in capsys.readouterr().err and not launch.is_installed("app")


def test_a_second_launch_leaves_a_running_install_alone(machine):
    with launch.only_installer(), pytest.raises(launch.SetupError, match="Another launch"):
        launch.set_up(with_tests=False)


@pytest.mark.parametrize(
    ("system", "card", "build"),
    [
        ("win32", (581, 8.9), "cu130"),
        ("win32", (560, 8.6), "cu126"),
        ("win32", (581, 6.1), "cu126"),
        ("win32", (572, 12.0), "cu130"),
        ("win32", None, None),
        ("linux", (590, 9.0), None),
        ("linux", (535, 8.0), "cu126"),
        ("linux", None, "cpu"),
        ("darwin", None, None),
    ],
)
def test_the_torch_build_suits_the_machine(system, card, build):
    assert launch.torch_build(system, card) == build


def test_the_launchers_trial_build_works_where_there_is_a_compiler():
    """If it failed for another reason, every install would fetch a compiler that it does not need."""
    exec(launch.BUILD_KERNELS, {})
