"""Downloads, in child processes because huggingface-hub reads its settings once."""

import json

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.hub import mock_hub
from tests.support.processes import run


@pytest.fixture
def hub(tmp_path):
    folder = write_checkpoint(tmp_path / "served", shards=2)
    (folder / "pytorch_model.bin").write_bytes(b"never wanted")
    with mock_hub({"test/tiny": folder}, tmp_path / "cache") as hub:
        yield hub


def generate(hub, model, **environment):
    return run(
        "generate", "hi", "--model", model, "--max-tokens=3", "--json", **hub.environment | environment
    )


def test_a_sharded_model_downloads_with_progress_and_then_starts_without_the_hub(hub):
    first = generate(hub, "test/tiny")
    assert len(json.loads(first.stdout)["tokens"]) == 3, first.stderr
    assert "Downloading test/tiny: 100%" in first.stderr
    assert not any(path.endswith(".bin") for _, path in hub.requests)
    assert all("test/tiny" in path for _, path in hub.requests)
    hub.requests.clear()
    assert (generate(hub, "test/tiny").returncode, hub.requests) == (0, [])


@pytest.mark.parametrize(
    ("model", "offline", "advice"),
    [
        ("test/tyni", "0", "spelling"),
        ("test/gated", "0", "HF_TOKEN"),
        ("test/tiny", "1", "not downloaded"),
        ("./a/b/c", "0", "neither a folder"),
    ],
)
def test_a_model_that_cannot_be_had_gives_its_id_and_the_next_step(hub, model, offline, advice):
    result = generate(hub, model, HF_HUB_OFFLINE=offline)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert model in result.stderr.splitlines()[-1] and advice in result.stderr.splitlines()[-1]
