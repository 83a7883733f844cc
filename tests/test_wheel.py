"""The wheel, installed and run away from the checkout."""

import json
import os
import shutil
import subprocess
import sys

from tests.support.processes import LAYERS, ROOT


def test_the_installed_wheel_has_every_file_and_generates(pair, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for layer in LAYERS:
        shutil.copytree(
            ROOT / layer, source / layer, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
        )
    files = {path.relative_to(source / layer) for layer in LAYERS for path in (source / layer).rglob("*.*")}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True
    )
    assert [file for file in files if not (site / file).exists()] == []

    environment = os.environ | {"PYTHONPATH": str(site), "DRAFTLIGHT_HOME": str(tmp_path / "home")}
    command = [
        site / "bin" / "draftlight",
        "generate",
        "hi",
        "--json",
        "--max-tokens=4",
        "--device=cpu",
        "--model",
        pair[0],
    ]
    result = subprocess.run(
        command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert len(json.loads(result.stdout)["tokens"]) == 4 and "int8" in result.stderr
