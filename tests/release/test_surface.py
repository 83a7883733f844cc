"""A program written against a release keeps working: whatever the release offered is still there."""

import re
import sys
from pathlib import Path

import httpx
import pytest

from tests.release import surface
from tests.support.hub import TOKEN, mock_hub
from tests.support.processes import run, running_app

RELEASES = sorted(path.parent for path in surface.FOLDER.glob("*/flags.txt"))


def promised(part):
    return {line for each in RELEASES for line in (each / f"{part}.txt").read_text("utf-8").splitlines()}


def assert_kept(part, lines):
    assert promised(part)
    assert sorted(promised(part) - set(lines)) == []


def test_flags_keep_their_names_defaults_and_choices():
    assert_kept("flags", surface.flags())


def test_no_released_command_requires_a_new_argument():
    released = {line.partition(" -")[0] for line in promised("flags")}
    added = set(surface.required_arguments()) - promised("required_arguments")
    assert [line for line in added if re.split(r" [\[A-Z]", line)[0] in released] == []


def test_the_python_interface_keeps_its_names_and_signatures():
    assert_kept("python", surface.python_names())
    assert [line for line in set(surface.python_names()) - promised("python") if "required" in line] == []


def test_commands_keep_their_json_fields(pair, tmp_path):
    assert_kept("commands", surface.command_fields(pair, tmp_path))


def test_routes_keep_their_statuses_and_json_fields(pair):
    assert_kept("routes", surface.route_fields(pair))


@pytest.mark.browser
def test_the_page_keeps_its_ids(browser, pair, tmp_path):
    from tests.support.browser import ask, opened

    models = ["--model", pair[0], "--draft-model", pair[1], "-k3", "--max-tokens=30", "--temperature=0"]
    models.append("--quant=none")  # so that no kernels are built in this home
    with running_app(*models, DRAFTLIGHT_HOME=str(tmp_path)) as app, opened(browser, app) as page:
        ask(page, "the lazy dog", 1)
        for name in ("message", "send", "stop", "speculation", "k", "transcript"):
            assert page.locator(f"#{name}").count() == 1, name
        marks = page.locator("#transcript [data-origin]")
        origins = set(marks.evaluate_all("spans => spans.map(span => span.dataset.origin)"))
    assert {"accepted", "resampled"} <= origins <= {"accepted", "resampled", "bonus", "plain"}


def test_draftlight_variables_choose_the_key_the_kernels_and_the_home(pair, tmp_path):
    variables = {
        "DRAFTLIGHT_API_KEY": "k3y",
        "DRAFTLIGHT_KERNELS": "portable",
        "DRAFTLIGHT_HOME": str(tmp_path),
    }
    with (
        running_app("--model", pair[0], "--device=cpu", **variables) as app,
        httpx.Client(base_url=app.address, trust_env=False) as http,
    ):
        assert http.get("/health").status_code == 401
        assert http.get("/health", headers={"Authorization": "Bearer k3y"}).status_code == 200
    assert (tmp_path / "chats.sqlite").is_file()
    assert [path.name.partition("-")[0] for path in (tmp_path / "cache" / "kernels").iterdir()] == [
        "portable"
    ]


def test_hub_variables_choose_the_mirror_the_token_the_cache_and_offline(pair, tmp_path):
    with mock_hub({"test/private": pair[0]}, tmp_path / "cache") as hub:
        variables = hub.environment | {"HF_HUB_CACHE": str(tmp_path / "chosen"), "HF_TOKEN": TOKEN}
        offline = run("models", "pull", "test/private", **variables | {"HF_HUB_OFFLINE": "1"})
        assert (offline.returncode, hub.requests) == (1, [])
        assert run("models", "pull", "test/private", **variables | {"HF_TOKEN": ""}).returncode == 1
        assert run("models", "pull", "test/private", **variables).returncode == 0
    assert (tmp_path / "chosen" / "models--test--private").is_dir()


def test_hf_home_holds_the_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    assert f"kept in {tmp_path / 'hub'}" in run("models", "list", HF_HOME=str(tmp_path)).stdout


@pytest.mark.parametrize(
    ("system", "variables", "data", "cache"),
    [
        ("linux", {}, "~/.local/share/draftlight", "~/.cache/draftlight"),
        ("linux", {"XDG_DATA_HOME": "/d", "XDG_CACHE_HOME": "/c"}, "/d/draftlight", "/c/draftlight"),
        (
            "darwin",
            {"XDG_DATA_HOME": "/d", "XDG_CACHE_HOME": "/c"},
            "~/Library/Application Support/draftlight",
            "~/Library/Caches/draftlight",
        ),
        ("win32", {"APPDATA": "/r", "LOCALAPPDATA": "/l"}, "/r/draftlight", "/l/draftlight"),
        ("linux", {"DRAFTLIGHT_HOME": "~/mine", "XDG_DATA_HOME": "/d"}, "~/mine", "~/mine/cache"),
    ],
)
def test_users_files_are_looked_for_where_they_were_left(monkeypatch, system, variables, data, cache):
    from draftlight_models.folders import cache_folder, data_folder

    for name in ("DRAFTLIGHT_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "platform", system)
    assert (data_folder(), cache_folder()) == (Path(data).expanduser(), Path(cache).expanduser())
