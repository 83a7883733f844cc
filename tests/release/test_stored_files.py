"""What users stored with a release opens whole. Each release's own app wrote the files in its folder."""

import json
import shutil
from contextlib import contextmanager

import pytest

from tests.release.surface import FOLDER
from tests.support.checkpoints import MEDIUM, SMALL
from tests.support.hub import mock_hub
from tests.support.processes import owner_of, run, running_app

RELEASES = sorted(path.parent for path in FOLDER.glob("*/chats.sqlite"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@contextmanager
def app_in(home, model):
    with (
        running_app("--model", model, "--device=cpu", "--quant=none", DRAFTLIGHT_HOME=str(home)) as app,
        owner_of(app) as http,
    ):
        yield http


def assert_holds(now, then, place="chat"):
    """A later format may add fields, but must keep every value."""
    if isinstance(then, dict):
        for name, value in then.items():
            assert_holds(now[name], value, f"{place}.{name}")
    elif isinstance(then, list):
        for index, (item_now, item_then) in enumerate(zip(now, then, strict=True)):
            assert_holds(item_now, item_then, f"{place}[{index}]")
    else:
        assert now == then, place


def assert_has_the_chat(http, release):
    chat = json.loads((release / "chat.json").read_text(encoding="utf-8"))
    del chat["version"]
    assert len(chat["turns"]) == 3
    assert_holds(http.get("/ui/export", params={"chat": chat["id"], "format": "json"}).json(), chat)
    found = http.get("/ui/chats", params={"limit": 9, "query": "東京"}).json()["chats"]
    assert [each["title"] for each in found] == [chat["title"]]


def assert_has_the_preset_and_unsent_text(http, release):
    chat = json.loads((release / "chat.json").read_text(encoding="utf-8"))["id"]
    joined = http.post("/ui/join", params={"tab": "1"}, json={"chat": chat, "hidden": False}).json()
    assert joined["texts"] == {"": "And which city is next?", "system": "Answer briefly."}
    presets = http.get("/ui/settings", params={"tab": "1"}).json()["presets"]
    assert (presets["names"], presets["default"], presets["chosen"]) == (["Brief"], "Brief", "Brief")


def test_the_database_opens_with_its_chats_search_index_and_settings(release, pair, tmp_path):
    shutil.copy(release / "chats.sqlite", tmp_path)
    with app_in(tmp_path, pair[0]) as http:
        assert_has_the_chat(http, release)
        values = http.get("/ui/settings", params={"tab": "2"}).json()["shown"]
        if release.name != "bb17f6e":  # which had neither
            assert_has_the_preset_and_unsent_text(http, release)
    assert [values[name] for name in ("top_p", "auto_k", "rule")] == [0.9, False, "coupled"]


def test_an_exported_chat_imports(release, pair, tmp_path):
    with app_in(tmp_path, pair[0]) as http:
        query = {"tab": "1", "name": "chat.json"}
        answer = http.post("/ui/files/import", params=query, content=(release / "chat.json").read_bytes())
        assert answer.json() is None
        assert_has_the_chat(http, release)


def test_the_remembered_pair_is_the_one_that_loads(release, pair, tmp_path):
    with mock_hub({MEDIUM: pair[0], SMALL: pair[1]}, tmp_path / "hub") as hub:
        variables = hub.environment | {"DRAFTLIGHT_HOME": str(tmp_path)}
        assert run("models", "pull", MEDIUM, **variables).returncode == 0
        shutil.copy(release / "model.json", tmp_path)
        result = run("generate", "hi", "--max-tokens=2", "--device=cpu", "--quant=none", **variables)
    assert f"{MEDIUM} with {SMALL} drafting" in result.stderr and "default pair" not in result.stderr
