"""The Models panel in Chromium, and in the app as it is started."""

import json
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from draftlight_backend.requests import LoadOptions
from draftlight_models.folders import cache_folder
from draftlight_models.hub import inventory
from draftlight_models.hub.choice import PairChoice, RunSettings, load_remembered, save_choice
from draftlight_models.hub.sources import fetch_weights, locate
from draftlight_models.progress import ignore_progress
from tests.support.browser import await_reply, opened, send
from tests.support.checkpoints import DEFAULT_MODEL, MEDIUM, SMALL
from tests.support.library import hub, library  # noqa: F401
from tests.support.processes import announced, owner_of, running_app, start, wait_for
from tests.support.serving import serving

# ruff: noqa: F811 - `hub` and `library` are fixtures


def click(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def row(page, section, model):
    return page.locator(f'#models-{section} [data-model="{model}"]')


def check(page, model, draft=""):
    page.locator("#other-model").fill(model)
    page.locator("#other-draft").fill(draft)
    page.locator("#other-model").press("Enter")
    return page.locator("#models-verdict")


@pytest.mark.browser
def test_checking_downloading_browsing_and_removing(browser, hub, pair, tmp_path):
    name = "<img src=x onerror=alert(1)> ${6*7} {{x}}"
    shutil.copytree(pair[0], tmp_path / "mine" / name)
    with serving(LoadOptions(str(pair[0]), device="cpu"), max_tokens=4) as app, opened(browser, app) as page:
        expect(page.locator("#model b")).to_have_text("target")  # or the switch would replace the first load
        page.locator("#open-models").click()
        expect(row(page, "pairs", "Qwen/Qwen3-8B")).to_contain_text("Never run on real weights")
        verdict = check(page, f"{hub.address}/test/tiny", "test/foreign")
        expect(verdict).to_contain_text(
            re.compile("fewer of its guesses will be accepted.*foreign can draft")
        )
        expect(check(page, "test/tiny", "test/mute")).to_contain_text("mute cannot draft for test/tiny")
        click(verdict, "Use lookup")
        expect(verdict).to_contain_text(re.compile(r"tiny fits.*context lookup.*kB to download"))
        assert hub.weight_requests == []

        hub.weights_released.clear()
        click(check(page, "test/tiny", "test/draft"), "Download")
        expect(page.locator("#models-activity")).to_contain_text("Downloading test/tiny and test/draft30%")
        page.keyboard.press("Escape")
        send(page, "hello")
        await_reply(page, 1)
        click(page.locator("#transcript"), "Cancel")
        page.locator("#open-models").click()
        click(row(page, "stored", "test/tiny"), "Resume")
        hub.weights_released.set()
        expect(row(page, "stored", "test/tiny")).to_contain_text("In use")
        expect(row(page, "stored", "test/draft")).to_contain_text("Drafting")

        page.locator("#other-draft").clear()
        page.locator("#other-model").fill(str(tmp_path / "mine"))
        page.locator("[data-browse=model]").click()
        page.locator(".dl-folders button", has_text=name).click()
        page.locator("#check-model").click()
        expect(verdict).to_contain_text(f"{name} fits")
        click(verdict, "Use")
        expect(page.locator("#model b")).to_have_text(name)
        expect(row(page, "stored", "test/tiny").get_by_role("button", name="Remove")).to_be_visible()

        inventory.remove("test/draft")  # as another tab would
        click(row(page, "stored", "test/draft"), "Use")
        expect(page.locator("#models-activity")).to_contain_text("test/draft is no longer on disk")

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
        expect(page.locator("[data-figure=from-draft]")).to_be_visible()
        expect(page.locator("#model b")).to_have_text("SmolLM2-360M-Instruct")
        expect(transcript.locator(".dl-activity")).to_be_hidden()


@pytest.mark.browser
def test_a_library_is_offered_listed_and_run_with_other_settings(browser, hub, library, tmp_path):
    save_choice(PairChoice(str(tmp_path / "unplugged")))
    narrow = {"viewport": {"width": 380, "height": 700}}
    with serving(LoadOptions(device="cpu"), max_tokens=4) as app, opened(browser, app, **narrow) as page:
        transcript = page.locator("#transcript")
        expect(page.locator(".dl-banner")).to_contain_text("no longer on disk")
        expect(transcript).to_contain_text("You already have large-Q8_0.gguf, in LM Studio.")
        transcript.get_by_role("button", name="Use it").dblclick()
        expect(page.locator("#model")).to_contain_text("large-Q8_0.ggufdraft: small:latest")
        assert hub.requests == []

        page.locator("#open-models").click()
        form = page.locator("#models-settings")
        expect(form.get_by_text("The CPU is used because")).to_be_visible()
        expect(row(page, "stored", "ollama:small:latest")).to_contain_text("Drafting")
        page.locator("#models-refused summary").click()
        expect(row(page, "refused", "ollama:cut:latest")).to_contain_text("cut short")
        form.get_by_label("Context").select_option("1024")
        form.get_by_label("Precision").select_option("none")
        form.get_by_role("button", name="Apply").press("Enter")
        expect(form).to_contain_text(re.compile("float32.*a context of 1,024 tokens"))
        expect(form.get_by_label("Context")).to_be_focused()
        assert load_remembered().settings == RunSettings(quant="none", context=1024)

        large = row(page, "stored", library.large)
        large.get_by_role("combobox").select_option(label="Context lookup")
        large.get_by_role("button", name="Use").press("Enter")
        expect(form).to_contain_text(re.compile("In use.*Draft: context lookup.*1,024 tokens", re.DOTALL))
        expect(large).to_be_focused()

        verdict = check(page, "test/files")
        click(row(page, "verdict", "test/files:Q4_0"), "Pick")
        click(verdict, "Draft with it")
        expect(verdict).to_contain_text(re.compile("files:Q4_0 fits.*small:latest can draft"))
        assert page.locator(".dl-panel-body").evaluate("body => body.scrollWidth <= body.clientWidth")
        click(verdict, "Download")
        expect(row(page, "stored", "test/files:Q4_0")).to_contain_text("In use")
        assert [path.name for path in hub.cache.rglob("*.gguf")] == ["large-Q4_0.gguf"]


@pytest.mark.real
@pytest.mark.skipif(sys.platform != "linux", reason="reads the server's memory from /proc")
def test_switching_between_real_pairs_returns_memory_to_its_level(tmp_path):
    fetch_weights([locate(SMALL, ignore_progress)], ignore_progress)
    cache_folder().mkdir(exist_ok=True)
    (tmp_path / "cache").symlink_to(cache_folder())
    flags = ("--model", SMALL, "--device=cpu", "--threads=1", "--context=256")
    ask = {"prompt": "One, two,", "max_tokens": 4, "temperature": 0}
    megabytes, replies = [], []
    with (
        running_app(*flags, DRAFTLIGHT_HOME=str(tmp_path)) as app,
        owner_of(app) as client,
    ):
        for draft in (None, SMALL, None, SMALL):
            if megabytes:
                client.post("/ui/models/switch", json={"model": SMALL, "draft": draft})
                wait_for(lambda draft=draft: client.get("/health").json().get("draft_model", "") == draft)
            replies.append(client.post("/v1/completions", json=ask).json()["choices"][0]["text"])
            status = Path(f"/proc/{app.process.pid}/status").read_text()
            megabytes.append(int(re.search(r"RssAnon:\s+(\d+)", status)[1]) / 1000)
    small, large, small_again, large_again = megabytes
    assert large > small + 100 and abs(small_again - small) < 50 and abs(large_again - large) < 50, megabytes
    assert replies[0] and replies == replies[:1] * 4


def test_with_no_model_named_a_failed_start_stays_up_for_another_choice(hub):
    process = start("--port=0", "--no-browser", "--device=cpu", **hub.environment)
    try:
        with owner_of(announced(process)) as client:
            assert any("No model is loaded. HuggingFaceTB/SmolLM2" in line for line in process.stderr)
            with client.stream("GET", "/ui/events?tab=a") as stream:
                first = json.loads(next(stream.iter_lines()).removeprefix("data: "))
            assert first["models"]["quick_start"]["download"] == "1.0 GB"
            client.post("/ui/models/switch", json={"model": "test/tiny"})
            wait_for(lambda: client.get("/health").status_code == 200)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    finally:
        process.kill()
    assert process.returncode == 0
