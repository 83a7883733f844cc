"""Comparing drafts, on tiny checkpoints: in the terminal, and in Chromium."""

import json
import threading

import pytest
from playwright.sync_api import expect

from draftlight.chats.records import ChatRecord
from draftlight.chats.samples import saved_samples
from draftlight.chats.storage.store import ChatStore
from draftlight.cli import main
from draftlight_backend.events import Stats, Token
from draftlight_backend.measure.comparison import prediction, ranking, records
from draftlight_backend.planning.costs import CostModel, DraftCosts
from draftlight_backend.requests import LoadOptions, Speculation
from draftlight_models.hub.choice import PairChoice
from tests.support.browser import ask, opened
from tests.support.chats import add_turn
from tests.support.drafters import write_mtp
from tests.support.library import hub, pull  # noqa: F401
from tests.support.markup import TRACE
from tests.support.processes import wait_for
from tests.support.serving import serving


@pytest.fixture(autouse=True)
def few_timings(monkeypatch):
    monkeypatch.setattr(prediction, "REPEATS", 1)


def test_only_the_models_own_whole_replies_are_replayed_each_with_its_prompt_and_settings():
    store, chat = ChatStore(None), ChatRecord("A chat")
    settings = {"sampling": {"top_k": 3}, "system": "Be brief.", "thinking": None}
    tokens = [Token(7, "a", "plain", trace=TRACE._replace(q=0.25))] * 9
    for message, fields in {
        "first": {},
        "another model": {"model": "other"},
        "lossy": {"stats": Stats(lossy_rule="strict")},
        "short": {"tokens": tokens[:2]},
        "untraced": {"tokens": [Token(7, "a", "plain")] * 9},
        "imported": {"settings": {"sampling": 3}},
        "last": {"left_out": 5},
    }.items():
        add_turn(chat, message, **{"model": "mine", "settings": settings, "tokens": tokens} | fields)
    store.add_whole(chat)
    first, last = saved_samples(store, "mine")
    assert (first.reply, first.q, first.request.sampling.top_k) == ((7,) * 9, (0.25,) * 9, 3)
    assert [each.content for each in last.request.messages] == ["Be brief.", "imported", "a" * 9, "last"]
    store.delete(chat.id)
    assert saved_samples(store, "mine") == []


def test_the_command_ranks_the_drafts_that_it_is_given(hub, tmp_path, capsys):  # noqa: F811
    drafts = ["test/tiny", "test/draft", "test/foreign", "test/mute"]
    pull(*drafts)
    (tmp_path / "prompts.txt").write_text("the fox\na dog\n")
    flags = ["--model=test/tiny", "--device=cpu", "--quant=none", "--temperature=0", "--max-tokens=30"]
    main(["compare-drafts", *drafts, *flags, "--json", f"--prompts={tmp_path / 'prompts.txt'}"])
    result = json.loads(capsys.readouterr().out)
    by_name = {each["name"]: each for each in result["drafters"]}
    speedups = [each["predicted_speedup"] for each in result["drafters"]]
    assert set(by_name) == {"lookup", *drafts[:3]} and speedups == sorted(speedups, reverse=True)
    assert by_name["test/tiny"]["acceptance"] == 1 > by_name["test/draft"]["by_k"][0]["acceptance"] > 0.2
    assert (result["source"], result["replies"]) == ("prompts", 2)
    assert [(each["name"], "template" in each["reason"]) for each in result["left_out"]] == [
        (drafts[3], True)
    ]

    assert main(["compare-drafts", "test/sharded", *flags]) != 0
    assert "test/sharded is not on this machine" in capsys.readouterr().err


def test_a_loaded_trained_drafter_is_ranked_too(tmp_path, capsys):
    folder, _ = write_mtp(tmp_path)
    (tmp_path / "prompts.txt").write_text("the fox\n")
    flags = ["--device=cpu", "--quant=none", "--max-tokens=20", f"--prompts={tmp_path / 'prompts.txt'}"]
    main(["compare-drafts", f"--model={folder}", "--json", *flags])
    by_name = {each["name"]: each for each in json.loads(capsys.readouterr().out)["drafters"]}
    assert by_name["mtp"]["auto_speedup"] > 0 and by_name["mtp"]["memory_bytes"] == 0


@pytest.mark.browser
def test_the_panel_recommends_one_setting_races_it_and_uses_it(hub, browser, monkeypatch):  # noqa: F811
    pull("test/tiny", "test/draft", "test/mute")
    monkeypatch.setattr(ranking, "LARGEST_DRAFT", 1)
    monkeypatch.setattr("draftlight.ui.actions.SMALL_SAMPLE", 30)
    # These costs leave nothing to the clock. Under them the draft wins, and Auto is made to lose.
    monkeypatch.setattr(ranking, "time_verifying", lambda *_: CostModel([1 + k / 50 for k in range(17)]))
    monkeypatch.setattr(ranking, "time_drafting", lambda *_: DraftCosts(0.01))
    monkeypatch.setattr(ranking, "auto_speedup", lambda *_, tree: 1.0)
    monkeypatch.setattr(ranking, "lookup_matches", lambda each: [[]] * len(each.reply))
    may_replay = threading.Event()
    replay = ranking.model_replay
    monkeypatch.setattr(ranking, "model_replay", lambda *given: may_replay.wait(120) and replay(*given))
    options = LoadOptions("test/tiny", device="cpu", quant="none")
    with serving(options, max_tokens=30, sampling={"temperature": 0}) as app, opened(browser, app) as page:
        ask(page, "the fox", 1)
        pair, answer = app.tap.pair, page.locator(".dl-reply").text_content()
        page.locator("#tune").click()
        panel, find = page.locator("[data-results=tune]"), page.locator("[data-lab=tune]")
        expect(panel).to_be_empty()
        find.click()
        with page.expect_response("**/ui/lab/cancel*"):
            panel.get_by_role("button", name="Cancel").click()
        may_replay.set()
        expect(panel).to_have_text("Cancelled.")
        find.click()
        expect(panel).to_have_text("The replies have only 30 tokens, which is too short to time.")

        monkeypatch.setattr(records, "FEWEST_FOR_VERDICT", 30)
        find.click()
        expect(page.locator("#recommendation")).to_contain_text("with draft drafting")
        expect(panel).to_contain_text("Predicted from 1 reply of tiny (30 tokens)")
        expect(panel).to_contain_text("Left out mute")
        assert app.tap.pair is pair and len(app.tap.requests) == 1
        best_k = int(page.locator("#recommendation b").first.text_content().removeprefix("k = "))

        panel.get_by_role("button", name="Load it and confirm by a race").click()
        expect(page.locator(".dl-lane h3").last).to_contain_text(f"k = {best_k}")
        expect(page.locator("#model")).to_contain_text("draft: draft")
        assert any(each.drafter == "model" for each in app.tap.rounds())
        expect(page.locator("#k input[type=number]")).to_have_value("3")

        app.worker.slot.switch(PairChoice("test/tiny"))  # the advice outlives its draft
        expect(page.locator("#model")).to_contain_text("draft: context lookup")
        panel.get_by_role("button", name="Load it and use it").click()
        expect(page.locator("#k input[type=number]")).to_have_value(str(best_k))
        wait_for(lambda: not app.worker.slot.attempt and app.worker.status.draft_model)
        page.locator("[data-action=regenerate]").click()
        expect(page.locator("article")).to_contain_text("2 / 2")
        expect(page.locator(".dl-reply")).to_have_text(answer)
        assert app.tap.steering.speculation == Speculation(best_k, "model")
