"""The folders are the architecture: each part imports only those below it, as docs/architecture.md says."""

import ast
import os
import subprocess
import sys
from collections import Counter, defaultdict
from graphlib import CycleError, TopologicalSorter

import pytest

from tests.support.processes import LAYERS, ROOT

# Each list runs from the top down. Parts on one level may not import each other.
PACKAGES = ["draftlight draftlight_launcher", "draftlight_backend", "draftlight_models draftlight_assets"]
PARTS = {
    "draftlight": [
        "__main__ __init__",
        "cli engine",
        "commands",
        "web desktop",
        "ui",
        "api",
        "lab chats",
        "settings figures inputs validation addresses",
    ],
    "draftlight_backend": [
        "serving measure",
        "loading",
        "reply",
        "speculation",
        "running",
        "planning sampling",
        "backends",
        "steps",
        "machine",
        "events",
        "requests",
        "structure traces __init__",
    ],
    "draftlight_models": [
        "hub",
        "readers",
        "weights",
        "network",
        "kernels text",
        "config",
        "files images",
        "errors folders progress __init__",
    ],
}
WEB = {"gradio", "fastapi", "starlette", "uvicorn", "pydantic"}
FORBIDDEN_LIBRARIES = {
    "draftlight": {"torch", "transformers"},
    "draftlight_backend": {"transformers", *WEB},
    "draftlight_models": {"transformers", *WEB},
}

TREES = {
    path.relative_to(ROOT / layer).with_suffix("").parts: ast.parse(path.read_text(encoding="utf-8"))
    for layer in LAYERS
    for path in (ROOT / layer).rglob("*.py")
}


def imports_of(module):
    """Gives every module that this one imports, also inside a function or only for its types."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = (*module[: -node.level], *filter(None, (node.module or "").split(".")))
            for alias in node.names:
                candidates = [(*base, alias.name), (*base, alias.name, "__init__"), (*base, "__init__")]
                yield next((each for each in candidates if each in TREES), base)


def imports_between_siblings():
    """Maps each folder to a graph, in which each of its files or folders points to those that it imports."""
    graphs = defaultdict(lambda: defaultdict(set))
    for module in TREES:
        for imported in filter(TREES.__contains__, imports_of(module)):
            depth = next(at for at, (a, b) in enumerate(zip(module, imported, strict=False)) if a != b)
            graphs[".".join(module[:depth])][module[depth]].add(imported[depth])
    return graphs


@pytest.mark.parametrize(("folder", "levels"), [("", PACKAGES), *PARTS.items()], ids=["packages", *PARTS])
def test_a_part_imports_only_those_below_it(folder, levels):
    level_of = {part: number for number, parts in enumerate(levels) for part in parts.split()}
    assert set(level_of) == {module[bool(folder)] for module in TREES if folder in ("", module[0])}
    graph = imports_between_siblings()[folder]
    assert graph
    assert [(a, b) for a, imported in graph.items() for b in imported if level_of[b] <= level_of[a]] == []


def test_no_folder_has_a_cycle_of_imports():
    for folder, graph in imports_between_siblings().items():
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            pytest.fail(f"{folder} has the cycle {error.args[1]}")


@pytest.mark.parametrize("package", FORBIDDEN_LIBRARIES)
def test_a_package_keeps_clear_of_the_libraries_of_another_layer(package):
    imported = {each[0] for module in TREES if module[0] == package for each in imports_of(module)}
    assert imported and not imported & FORBIDDEN_LIBRARIES[package]


@pytest.mark.parametrize("package", sorted({module[0] for module in TREES}))
def test_no_two_classes_of_a_package_have_one_name(package):
    nodes = [node for module, tree in TREES.items() if module[0] == package for node in ast.walk(tree)]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


EVERY_FOLDER = ", ".join(".".join(module[:-1]) for module in TREES if module[-1] == "__init__")


@pytest.mark.parametrize(
    ("modules", "libraries"),
    [
        (EVERY_FOLDER, {"torch"}),  # or the page would start late
        ("draftlight.web.server", {"torch"}),
        (
            "draftlight.commands.serve",
            {"torch", "gradio", "pydantic"},
        ),  # a second launch only opens the first
        ("draftlight.commands.generate, draftlight.commands.bench, draftlight.commands.doctor", WEB),
    ],
    ids=["folders", "server", "serve", "terminal commands"],
)
def test_a_start_pays_for_no_library_that_it_does_not_need(modules, libraries):
    script = f"import sys, draftlight.cli, {modules}; print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(ROOT / layer) for layer in LAYERS)}
    loaded = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "draftlight.cli" in loaded and not libraries & set(loaded.split())
