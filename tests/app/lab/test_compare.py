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
from draftlight_backend.measure.comparison import ranking, round_costs
from draftlight_backend.requests import LoadOptions
from tests.support.browser import ask, opened
from tests.support.chats import add_turn
from tests.support.library import hub, pull  # noqa: F401
from tests.support.markup import TRACE
from tests.support.processes import wait_for
from tests.support.serving import serving


@pytest.fixture(autouse=True)
def few_timings(monkeypatch):
    monkeypatch.setattr(round_costs, "REPEATS", 1)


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


@pytest.mark.browser
def test_the_page_ranks_saved_chats_can_cancel_and_uses_a_draft(hub, browser, monkeypatch):  # noqa: F811
    pull("test/tiny", "test/draft", "test/mute")
    monkeypatch.setattr(ranking, "LARGEST_DRAFT", 1)
    may_replay = threading.Event()
    replay = ranking.model_matches
    monkeypatch.setattr(ranking, "model_matches", lambda *given: may_replay.wait(120) and replay(*given))
    options = LoadOptions("test/tiny", device="cpu", quant="none")
    with serving(options, max_tokens=30, sampling={"temperature": 0}) as app, opened(browser, app) as page:
        ask(page, "the fox", 1)
        pair, answer = app.tap.pair, page.locator(".dl-reply").text_content()
        page.locator("#how").click()
        page.get_by_role("tab", name="Compare drafts").click()
        panel = page.locator("[data-page=compare]")
        panel.locator("[data-run]").click()
        expect(panel).to_contain_text("Context lookup")
        with page.expect_response("**/ui/lab/cancel*"):
            panel.get_by_role("button", name="Cancel").click()
        may_replay.set()
        expect(panel).to_contain_text("Cancelled.")
        expect(panel.locator("tr[data-series]")).to_have_count(1)

        panel.locator("[data-run]").click()
        row = panel.locator("tr[data-series]", has_text="draft")
        expect(row.get_by_role("button", name="Use this")).to_be_visible()
        expect(panel).to_contain_text("Predicted from 1 reply saved from tiny (30 tokens)")
        expect(panel.locator("#left-out")).to_contain_text("mute")
        assert app.tap.pair is pair and len(app.tap.requests) == 1

        best_k = row.locator("td").nth(2).text_content()
        panel.locator("#keep-auto").uncheck()
        row.get_by_role("button", name="Use this").click()
        expect(page.locator("#model")).to_contain_text("draft: draft")
        page.locator("[data-action=regenerate]").click()
        wait_for(lambda: page.title() and app.tap.steering)
        assert (app.tap.steering.speculation.k, app.tap.steering.speculation.drafter) == (
            int(best_k),
            "model",
        )
        expect(page.locator("article")).to_contain_text("2 / 2")
        expect(page.locator(".dl-reply")).to_have_text(answer)
