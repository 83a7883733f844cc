import io
import json
import re

import pytest
from huggingface_hub import constants

from draftlight.cli import main
from draftlight.commands.terminal import StatusPrinter
from draftlight_models.folders import cache_folder
from draftlight_models.hub.catalog import DRAFT_FOR
from draftlight_models.progress import Progress
from tests.support.checkpoints import edit_json
from tests.support.library import hub  # noqa: F401
from tests.support.replies import load

# ruff: noqa: F811 - `hub` is a fixture


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def models(hub, capsys):
    return lambda *words: (main(["models", *map(str, words)]), *capsys.readouterr())


def states(models):
    rows = json.loads(models("list", "--json")[1])
    return {row["id"]: row["state"] for row in rows if row["state"] != "absent"}


def test_pull_brings_the_known_draft_and_list_works_offline(hub, models, monkeypatch):
    monkeypatch.setitem(DRAFT_FOR, "test/tiny", "test/draft")
    assert models("pull", "test/tiny", "--no-draft")[0] == 0
    assert states(models) == {"test/tiny": "ready"}
    assert "test/draft is ready in" in models("pull", f"{hub.address}/test/tiny")[1]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert states(models) == {"test/draft": "ready", "test/tiny": "ready"}
    listing = models()[1]
    assert re.search(r"^Hugging Face cache .* yes, in .* test/tiny$", listing, re.MULTILINE)
    assert re.search(r"^Qwen/Qwen3-8B +- +~16.4 GB  Apache-2.0  never run", listing, re.MULTILINE)


def test_pull_mends_a_damaged_copy(hub, models):
    models("pull", "test/sharded")
    shard = next(hub.cache.rglob("model-00002-*"))
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-9])
    assert states(models) == {"test/sharded": "incomplete"} and "models pull test/sharded" in models()[1]
    status, _, errors = models("pull", "test/sharded")
    assert (status, shard.read_bytes(), len(hub.weight_requests)) == (0, whole, 3)
    assert f"{shard.name} of test/sharded is damaged" in errors


def test_pull_refuses_an_unknown_architecture_before_its_weights(hub, models):
    edit_json(hub.models["test/sharded"] / "config.json", model_type="bert")
    status, _, errors = models("pull", "test/sharded")
    assert (status, hub.weight_requests, states(models)) == (1, [], {}) and "'bert'" in errors


def test_remove_asks_first_and_takes_the_packed_weights_too(hub, models, monkeypatch):
    load("test/tiny", "test/draft")
    packed = cache_folder() / "weights"
    assert len(list(packed.glob("*.packed"))) == 2
    for typed, told in ((io.StringIO("y\n"), "Add --yes"), (Terminal("\n"), "Nothing was removed")):
        monkeypatch.setattr("sys.stdin", typed)
        status, _, errors = models("remove", "test/tiny")
        assert status == 1 and told in errors and "Other programs" in errors and "test/tiny" in states(models)
    monkeypatch.setattr("sys.stdin", Terminal("y\n"))
    assert models("remove", "test/tiny")[0] == 0
    assert states(models) == {"test/draft": "ready"} and len(list(packed.glob("*.packed"))) == 1


def test_remove_takes_only_what_is_in_the_cache(models, pair):
    for name, cause in ((pair[0], "a folder of your own"), ("test/tiny", "not in the cache")):
        status, _, errors = models("remove", name, "--yes")
        assert status == 1 and cause in errors
    assert (pair[0] / "config.json").exists()


def test_a_terminal_is_told_what_downloads_and_how_large_it_is(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    printer = StatusPrinter(screen := Terminal())
    for done in (10**9, 2 * 10**9):
        printer.progress(Progress("Downloading a/b and a/c", done, 3_700_000_000, True, 50e6))
    assert screen.getvalue().count("Downloading a/b and a/c (3.7 GB)\n") == 1
    assert "2,000 of 3,700 MB · 50.0 MB/s · 34 s left" in screen.getvalue()
