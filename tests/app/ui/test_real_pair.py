"""The page against the decoder's events, on a real pair of models."""

import re

import pytest
from playwright.sync_api import expect

from draftlight.ui.views.explanation import percent, percent_for, visible
from draftlight_backend.events import Round
from tests.support.browser import await_reply, opened, send
from tests.support.checkpoints import MEDIUM, SMALL
from tests.support.replies import Reply, load
from tests.support.serving import serving

pytestmark = [pytest.mark.browser, pytest.mark.real]

STORY = "Tell a story about a cat, in plain prose."


@pytest.fixture(scope="module")
def app():
    exact = {"k": 3, "rule": "exact"}
    with serving(
        lambda report: load(MEDIUM, SMALL), speculation=exact, sampling={"seed": 3}, max_tokens=48
    ) as app:
        app.worker.wait_until_loaded()
        yield app


@pytest.fixture(scope="module")
def page(browser, app):
    with opened(browser, app, viewport={"width": 1500, "height": 900}) as page:
        page.locator("#open-settings").click()
        yield page


def begin_chat(page, temperature, speculation):
    page.locator("#new-chat").click()
    expect(page.locator(".dl-welcome")).to_be_visible()
    page.locator("#temperature input[type=range]").fill(temperature)
    page.locator("#speculation input").set_checked(speculation)


def assert_highlights_equal_trace(page, events):
    trace, article = Reply(events), page.locator("article").last
    spans = article.locator("[data-origin]").evaluate_all(
        "spans => spans.map(s => [Number(s.dataset.token), s.dataset.origin, s.textContent])"
    )
    shown = {}
    for index, origin, text in spans:
        assert origin == trace.origins[index]
        shown[index] = shown.get(index, "") + text
    assert list(shown) == sorted(shown)
    for index, token in enumerate(trace.tokens):
        if index in shown:
            assert shown[index].strip() in token.text
        else:  # Markdown's own marks are not text on the page
            assert not any(map(str.isalnum, token.text))
    if trace.stats.drafted:
        expect(article.locator("[data-figure=accepted] b")).to_have_text(
            f"{trace.stats.accepted} of {trace.stats.drafted}"
        )
        shown = article.locator("[data-figure=speedup] b").text_content()
        assert shown in (f"{trace.stats.speedup:.1f}×", f"roughly {trace.stats.speedup:.0f}×")
    expect(article.locator("[data-figure=speed] b")).to_have_text(f"{trace.stats.decode_tok_s:.1f}")
    return trace


def test_a_greedy_reply_is_highlighted_as_decoded_and_is_the_same_without_speculation(page, app):
    expect(page.locator("#model")).to_contain_text("SmolLM2-360M")
    replies = []
    for speculation in (False, True):
        begin_chat(page, "0", speculation)
        page.locator(".dl-example").first.click()
        await_reply(page, 1)
        replies.append(assert_highlights_equal_trace(page, app.tap.replies[-1]))
    plain, fast = replies
    assert (plain.text, set(plain.origins)) == (fast.text, {"plain"})
    assert set(fast.origins) == {"accepted", "resampled", "bonus", "plain"}
    assert page.locator("pre [data-origin=accepted]").count() > 0


def assert_card_equals(page, index, token):
    card, trace = page.locator("#inspector"), token.trace
    expect(card).to_have_attribute("data-index", str(index))
    expect(card.locator("[data-field=source]")).to_contain_text(f"Round {trace.round + 1} ·")
    expect(card.locator("header [data-mark]")).to_have_text(token.origin)
    share = percent_for(trace)
    if guess := trace.guess:
        assert card.locator("tr").nth(1).locator("td").all_text_contents() == [share(guess.p), share(guess.q)]
        steps = [guess.chance, *[guess.number] * (guess.chance < 1)]
        assert card.locator("dd").all_text_contents()[:2] == [*map(share, steps)]
    if token.origin != "accepted":
        expect(card.locator("[data-row=own] td").last).to_have_text(share(trace.q))
    for name in ("draft", "target", "leftover"):
        shown = card.locator(f"[data-bars={name}] li").all_text_contents()
        assert shown == [visible(text) + percent(share) for text, share, _ in getattr(trace, f"{name}_top")]


def test_the_inspector_the_timeline_and_rejected_drafts_equal_the_trace(page, app):
    begin_chat(page, "0.9", speculation=True)
    send(page, STORY)
    await_reply(page, 1)
    result = Reply(app.tap.replies[-1])
    for origin in ("plain", "accepted", "resampled", "bonus"):
        span = page.locator(f"[data-origin={origin}]").first
        span.click()
        index = int(span.get_attribute("data-token"))
        assert_card_equals(page, index, result.tokens[index])
        page.keyboard.press("Escape")
    expect(page.locator("#inspector")).to_be_hidden()
    for key, index in (("Home", 0), ("ArrowRight", 1), ("ArrowRight", 2), ("ArrowLeft", 1)):
        page.locator(".dl-reply").press(key)
        assert_card_equals(page, index, result.tokens[index])
    page.keyboard.press("Escape")

    rounds = [event for event in result.events if isinstance(event, Round)]
    titles = page.locator("[data-round]").evaluate_all("bars => bars.map(bar => bar.title)")
    assert [re.findall(r"[\d.]+", title)[1:] for title in titles[1:-1]] == [
        [str(r.accepted), str(r.drafted), f"{1000 * r.draft_s:.1f}", f"{1000 * r.verify_s:.1f}"]
        for r in rounds[1:-1]
    ]
    tints = "spans => spans.map(s => [Number(s.dataset.token), getComputedStyle(s).backgroundColor])"
    before = dict(page.locator("[data-token]").evaluate_all(tints))
    page.get_by_text("Details").click()
    page.locator('[data-round="2"]').click()
    expect(page.locator(".dl-round")).to_have_text(titles[2])
    marked = {i for i, tint in page.locator("[data-token]").evaluate_all(tints) if tint != before[i]}
    assert marked == {i for i in before if result.tokens[i].trace.round == 2} != set()

    struck = page.locator("[data-rejected]")
    expect(struck.first).to_be_hidden()
    page.locator("#rejected input").check()
    expect(struck.first).to_be_visible()
    rejected = [token.trace.rejected for token in result.tokens[: max(before) + 1] if token.trace.rejected]
    shown = struck.evaluate_all("all => all.map(each => each.dataset.rejected)")
    assert shown == [text.replace("\n", "↵") for text in rejected]
    selected = page.locator(".dl-reply").evaluate(
        "e => (getSelection().selectAllChildren(e), `${getSelection()}`)"
    )
    assert selected.split() == result.text.split()
