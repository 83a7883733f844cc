"""A mock hub with a few tiny models, and a home of the test's own."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from draftlight_models.folders import cache_folder
from draftlight_models.hub.sources import fetch_weights, locate
from draftlight_models.progress import ignore_progress
from tests.support.checkpoints import edit_json, write_checkpoint, write_json
from tests.support.gguf_files import add_to_ollama, write_gguf
from tests.support.hub import mock_hub


def pull(*names, report=ignore_progress):
    sources = [locate(name, report) for name in names]
    fetch_weights(sources, report)
    return sources[0].folder


def swap_two_tokens(folder):
    content = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    write_json(folder / "tokenizer.json", content)
    return folder


@pytest.fixture
def hub(pair, tmp_path, monkeypatch):
    sharded = write_checkpoint(tmp_path / "sharded", shards=2)
    (sharded / "pytorch_model.bin").write_bytes(b"never wanted")
    models = {
        "test/tiny": pair[0],
        "test/draft": pair[1],
        "test/private": pair[1],
        "test/sharded": sharded,
        "test/foreign": swap_two_tokens(shutil.copytree(pair[1], tmp_path / "foreign")),
        "test/mute": swap_two_tokens(shutil.copytree(pair[1], tmp_path / "mute")),
    }
    edit_json(tmp_path / "mute/tokenizer_config.json", chat_template=None)  # so it suits no other vocabulary
    monkeypatch.setattr(Path, "home", lambda: tmp_path / "user")  # where LM Studio's models would be
    kernels = cache_folder() / "kernels"
    with mock_hub(models, tmp_path / "cache", monkeypatch) as hub:
        kernels.mkdir(parents=True, exist_ok=True)
        cache_folder().mkdir(parents=True)
        (cache_folder() / "kernels").symlink_to(kernels)  # so that they are built once for all tests
        yield hub


@pytest.fixture
def library(hub, pair, tmp_path, monkeypatch):
    """LM Studio has a large model, Ollama its draft and a broken file, and the hub the large one's types."""
    large = write_checkpoint(tmp_path / "large", num_hidden_layers=8, max_position_embeddings=8192)
    studio = tmp_path / "user/.lmstudio/models/maker/large-GGUF"
    studio.mkdir(parents=True)
    hub.models["test/files"] = tmp_path / "files"
    hub.models["test/files"].mkdir()
    for kind in ("Q4_0", "Q8_0", "F16"):
        write_gguf(large, tmp_path / "files" / f"large-{kind}.gguf", kind)
    small = write_gguf(pair[1], tmp_path / "small.gguf", "Q8_0").read_bytes()
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    add_to_ollama(tmp_path / "ollama", "library/small/latest", model=small)
    add_to_ollama(tmp_path / "ollama", "library/cut/latest", model=small[:-100])
    return SimpleNamespace(large=shutil.copy(tmp_path / "files/large-Q8_0.gguf", studio), folder=large)
