"""Imports go app -> backend -> models."""

import ast
import os
import subprocess
import sys

import pytest

from tests.support.processes import LAYERS, ROOT

WEB = {"gradio", "fastapi", "starlette", "uvicorn"}
FORBIDDEN = {
    "app": {"torch", "transformers"},
    "backend": {"draftlight", "transformers", *WEB},
    "models": {"draftlight", "draftlight_backend", "transformers", *WEB},
    "assets": {"draftlight", "draftlight_backend", "draftlight_models"},
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_nothing_above_it(layer):
    imported = set()
    for path in (ROOT / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    assert imported and not imported & FORBIDDEN[layer]


@pytest.mark.parametrize(
    ("module", "library"),
    [
        ("web.server", "torch"),
        ("commands.serve", "torch"),
        ("commands.serve", "gradio"),  # a second launch only opens the first
        ("commands.generate", "gradio"),
        ("commands.bench", "gradio"),
    ],
)
def test_a_command_starts_without_the_library_it_does_not_need(module, library):
    script = f"import sys, draftlight.cli, draftlight.{module}; sys.exit({library!r} in sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(ROOT / layer) for layer in LAYERS)}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0
