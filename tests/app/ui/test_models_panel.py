"""The Models panel in Chromium, and its routes."""

import re
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from draftlight_backend.requests import LoadOptions
from draftlight_models.folders import cache_folder
from draftlight_models.hub.catalog import DEFAULT_MODEL
from draftlight_models.hub.sources import fetch_weights, locate
from draftlight_models.progress import ignore_progress
from tests.support.browser import await_reply, opened, send
from tests.support.checkpoints import MEDIUM, SMALL
from tests.support.library import hub  # noqa: F401
from tests.support.processes import start, wait_for
from tests.support.serving import serving

# ruff: noqa: F811 - `browser` and `hub` are fixtures


def click(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def row(page, section, model):
    return page.locator(f'#models-{section} [data-model="{model}"]')


def check(page, model, draft=""):
    page.locator("#other-model").fill(model)
    page.locator("#other-draft").fill(draft)
    page.locator("#other-model").press("Enter")
    return page.locator("#models-verdict")


def address_of(process):
    return re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]


@pytest.mark.browser
def test_checking_downloading_browsing_and_removing(browser, hub, pair, tmp_path):
    name = "<img src=x onerror=alert(1)> ${6*7} {{x}}"
    shutil.copytree(pair[0], tmp_path / "mine" / name)
    with serving(LoadOptions(str(pair[0]), device="cpu"), max_tokens=4) as app, opened(browser, app) as page:
        expect(page.locator("#model b")).to_have_text("target")  # or the switch would replace the first load
        page.locator("#open-models").click()
        expect(row(page, "pairs", "Qwen/Qwen3-8B")).to_contain_text("Never run on real weights")
        verdict = check(page, f"{hub.address}/test/tiny", "test/foreign")
        expect(verdict).to_contain_text("their vocabularies differ")
        click(verdict, "Use lookup")
        expect(verdict).to_contain_text(re.compile(r"tiny fits.*context lookup.*kB to download"))
        assert hub.weight_requests == []

        hub.weights_released.clear()
        click(verdict, "Download")
        expect(page.locator("#models-activity")).to_contain_text("Downloading test/tiny60%")
        page.keyboard.press("Escape")
        send(page, "hello")
        await_reply(page, 1)
        click(page.locator("#transcript"), "Cancel")
        page.locator("#open-models").click()
        click(row(page, "stored", "test/tiny"), "Resume")
        hub.weights_released.set()
        expect(row(page, "stored", "test/tiny")).to_contain_text("In use")

        page.locator("#other-model").fill(str(tmp_path / "mine"))
        page.locator("[data-browse=other-model]").click()
        page.locator(".dl-folders button", has_text=name).click()
        page.locator("#check-model").click()
        expect(verdict).to_contain_text(f"{name} fits")
        click(verdict, "Use")
        expect(page.locator("#model b")).to_have_text(name)

        click(row(page, "stored", "test/tiny"), "Remove")
        expect(page.locator(".dl-confirm")).to_contain_text("Other programs")
        assert (hub.cache / "models--test--tiny").exists()
        page.locator(".dl-confirm .dl-danger").click()
        expect(row(page, "stored", "test/tiny")).to_have_count(0)
        assert not (hub.cache / "models--test--tiny").exists()


@pytest.mark.browser
def test_the_first_download_can_be_cancelled_for_the_quick_start_pair(browser, hub, pair):
    hub.models |= {DEFAULT_MODEL: hub.models["test/sharded"], MEDIUM: pair[0], SMALL: pair[1]}
    fetch_weights([locate(name, ignore_progress) for name in (MEDIUM, SMALL)], ignore_progress)
    hub.weights_released.clear()
    with serving(LoadOptions(DEFAULT_MODEL, device="cpu"), max_tokens=4) as app, opened(browser, app) as page:
        transcript = page.locator("#transcript")
        expect(page.locator(".dl-banner")).to_contain_text(f"Downloading {DEFAULT_MODEL}")
        expect(transcript.locator(".dl-quick-start")).to_be_visible()
        page.locator("#open-models").click()
        expect(row(page, "pairs", DEFAULT_MODEL)).to_contain_text("On its way")
        page.keyboard.press("Escape")
        click(transcript, "Cancel")
        expect(page.locator(".dl-banner")).to_contain_text("Cancelled")
        click(transcript, "Quick start")
        send(page, "hello")
        expect(page.locator("[data-figure=accepted]")).to_be_visible()
        expect(page.locator("#model b")).to_have_text("SmolLM2-360M-Instruct")
        expect(transcript.locator(".dl-activity")).to_be_hidden()


@pytest.mark.real
@pytest.mark.browser
@pytest.mark.skipif(sys.platform != "linux", reason="reads the server's memory from /proc")
def test_switching_between_real_pairs_returns_memory_to_its_level(browser, tmp_path):
    fetch_weights([locate(name, ignore_progress) for name in (MEDIUM, SMALL)], ignore_progress)
    cache_folder().mkdir(exist_ok=True)
    (tmp_path / "cache").symlink_to(cache_folder())
    flags = ("--port=0", "--no-browser", "--device=cpu", "--threads=1", "--max-tokens=4", "--temperature=0")
    process = start("--model", SMALL, *flags, DRAFTLIGHT_HOME=str(tmp_path))
    try:
        with opened(browser, SimpleNamespace(address=address_of(process))) as page:
            megabytes, replies = [], []
            for section, model in ((None, SMALL), ("pairs", MEDIUM), ("stored", SMALL), ("pairs", MEDIUM)):
                if section:
                    page.locator("#open-models").click()
                    click(row(page, section, model), "Use")
                    page.locator("#close-models").click()
                expect(page.locator("#model b")).to_have_text(model.partition("/")[2])
                send(page, "Name a fruit.")
                await_reply(page, 1)
                replies.append(page.locator(".dl-reply").inner_text())
                status = Path(f"/proc/{process.pid}/status").read_text()
                megabytes.append(int(re.search(r"RssAnon:\s+(\d+)", status)[1]) / 1000)
                page.locator("#new-chat").click()
                expect(page.locator("article")).to_have_count(0)
    finally:
        process.kill()
        process.communicate(timeout=30)
    small, large, small_again, large_again = megabytes
    assert large > small + 300 and abs(small_again - small) < 60 and abs(large_again - large) < 60, megabytes
    assert all(replies) and replies[:2] == replies[2:]


def test_the_routes_refuse_what_they_should(hub):
    with (
        serving(LoadOptions("test/tiny", "test/draft", device="cpu")) as app,
        httpx.Client(base_url=f"{app.address}/ui/models", trust_env=False, timeout=60) as client,
    ):
        app.worker.wait_until_loaded()
        for body in (b"{", b"[]", b'{"model": 1}', b"\xff"):
            assert client.post("/switch", content=body).status_code == 400
        assert all(client.get(f"/{route}").is_client_error for route in ("switch", "cancel", "remove"))
        for route, model, cause in (
            ("switch", " ", "Give a hub id"),
            ("check", "test/gated", "gated"),
            ("remove", "test/draft", "in use"),
            ("remove", "../..", "neither a folder"),
        ):
            assert cause in client.post(f"/{route}", json={"model": model}).json()["problem"]


def test_with_no_model_named_a_failed_start_stays_up_for_another_choice(hub):
    process = start("--port=0", "--no-browser", "--device=cpu", **hub.environment)
    try:
        with httpx.Client(base_url=address_of(process), trust_env=False, timeout=60) as client:
            assert any("No model is loaded. HuggingFaceTB/SmolLM2" in line for line in process.stderr)
            assert client.get("/ui/models/activity").json()["quick_start"]["download"] == "1.0 GB"
            client.post("/ui/models/switch", json={"model": "test/tiny"})
            wait_for(lambda: client.get("/health").status_code == 200)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    finally:
        process.kill()
    assert process.returncode == 0
