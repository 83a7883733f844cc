"""The experiments in a small window of Chromium, against the decoder's events."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from draftlight_backend.events import Prefill
from tests.support.browser import opened
from tests.support.processes import wait_for
from tests.support.replies import Reply, says, scripted
from tests.support.serving import serving
from tests.support.story import STORY, engine_that_says

pytestmark = pytest.mark.browser

BOXES = "all => all.map(each => each.getBoundingClientRect().toJSON())"


@pytest.fixture(scope="module")
def served(browser):
    with (
        serving(lambda report: engine_that_says(STORY)) as app,
        opened(browser, app, viewport={"width": 380, "height": 700}) as page,
    ):
        app.worker.wait_until_loaded()
        yield app.tap, page


@pytest.fixture
def tap(served):
    tap, _ = served
    tap.engine = engine_that_says(STORY)
    tap.replies.clear()
    yield tap
    tap.hold_at = None


@pytest.fixture
def page(served):
    _, page = served
    page.locator("dialog").evaluate_all("all => all.forEach(each => each.close())")
    page.locator("#new-chat").click()
    expect(page.locator("article")).to_have_count(0)
    page.locator("#speculation input").check()
    page.locator("#auto_k input").uncheck()
    page.locator("#k input[type=range]").fill("3")
    page.locator("#message textarea").fill("?")
    return page


def race(page, tap):
    """Returns once the last race's lanes have gone."""
    held, tap.hold_at = tap.hold_at, tap.hold_at or 1
    page.locator("#tune").click()
    page.locator("[data-lab=race]").click()
    expect(page.locator("[data-lab-cancel]")).to_be_visible()
    tap.hold_at = held


def test_the_race_plays_two_cold_lanes_with_one_text(page, tap):
    page.locator("#message textarea").fill("?The cat")  # long enough to need a prefill
    race(page, tap)
    expect(page.locator(".dl-verdict")).to_contain_text("Both lanes wrote the same text")
    plain, fast = lanes = [Reply(events) for events in tap.replies[-2:]]
    assert (plain.ids, plain.stats.drafted) == (fast.ids, 0) and fast.stats.accepted
    assert [next(e.done for e in lane.events if isinstance(e, Prefill)) for lane in lanes] == [0, 0]
    expect(page.locator(".dl-lane[data-finished]")).to_have_count(2)
    for shown, lane in zip(page.locator(".dl-lane").all(), lanes, strict=True):
        expect(shown).to_be_in_viewport(ratio=0.99)
        assert shown.locator(".dl-lane-text").text_content() == lane.text
        expect(shown.locator("[data-speed]")).to_have_text(f"{lane.stats.decode_tok_s:.1f}")
        ended = float(shown.locator("[data-at]").last.get_attribute("data-at"))
        assert 0 < ended <= round(lane.stats.decode_s, 3)
        expect(shown.get_by_role("timer")).to_have_text(f"{lane.stats.decode_s:.3f} s")
    hidden = "button => (button.click(), document.querySelectorAll('[data-at][hidden]').length)"
    assert page.locator("#replay").evaluate(hidden) > len(plain.ids)
    assert page.locator("article").count() == 0


def test_a_race_takes_the_k_on_show_and_its_speedup_is_the_ratio_of_its_clocks(page, tap):
    page.locator("#k input[type=range]").fill("5")
    page.locator("#speculation input").uncheck()
    race(page, tap)
    expect(page.locator(".dl-lane[data-finished]")).to_have_count(2)
    assert tap.rounds()[1].drafted == 5
    plain, fast = (float(text.split()[0]) for text in page.get_by_role("timer").all_text_contents())
    expect(page.locator("#race-speedup")).to_have_text(f"{plain / fast:.2f}×")


def test_a_one_word_race_gets_no_verdict(page, tap):
    tap.engine = engine_that_says("Yes.")
    race(page, tap)
    expect(page.locator(".dl-verdict")).to_contain_text("too short to time")


def test_a_split_is_shown_and_an_experiment_can_be_cancelled(page, tap):
    def rounds_differently(tokens):
        has_drafted = tap.engine.pair.draft.step.cache
        return says("xxxxxyx" if has_drafted else "xxxxxxx")(tokens)

    tap.engine = scripted(rounds_differently, says("xxxxxxx"))
    race(page, tap)
    expect(page.locator(".dl-verdict")).to_contain_text("The lanes part at token 6")
    expect(page.locator("[data-split]")).to_have_text(["x", "y"])

    page.keyboard.press("Escape")
    tap.hold_at = 3
    race(page, tap)
    wait_for(lambda: len(tap.replies) == 3 and len(tap.rounds()) == 3)
    page.locator("[data-lab-cancel]").click()
    expect(page.locator("[data-results=race] .dl-note")).to_have_text("Cancelled.")
    assert len(tap.replies) == 3


def test_a_reload_cancels_a_race_and_the_panel_starts_nothing_unasked(page, tap):
    tap.hold_at = 3
    race(page, tap)
    wait_for(lambda: len(tap.rounds()) == 3)
    page.reload()
    wait_for(lambda: tap.steering.cancelled)
    expect(page.locator("#model")).not_to_have_text("Connecting…")
    page.locator("#tune").click()
    expect(page.locator("[data-results=race] .dl-note")).to_have_text("Cancelled.")
    assert len(tap.replies) == 1


def test_an_experiment_ends_on_screen_when_the_app_does(browser):
    with ExitStack() as running, browser.new_context() as context:
        app = running.enter_context(serving(lambda report: engine_that_says(STORY)))
        app.worker.wait_until_loaded()
        (page := context.new_page()).goto(app.link)
        expect(page.locator("#model")).not_to_have_text("Connecting…")
        page.locator("#message textarea").fill("?")
        app.tap.hold_at = 3
        race(page, app.tap)
        running.close()
        expect(page.locator("[data-results=race]")).to_be_empty()


def test_the_draws_come_into_view_with_clear_labels_and_follow_q_only_under_exact_rules(page):
    page.locator("#how").click()
    page.locator("#draw").click()
    expect(page.locator("[data-results=how] [data-state=over]")).to_be_attached()
    for chart in page.locator("[data-results=how] figure").all():
        expect(chart).to_be_in_viewport(ratio=0.99)
        labels, lines = (chart.locator(f"[data-bar] {part}").evaluate_all(BOXES) for part in ("text", "path"))
        for label, line in zip(labels, lines, strict=True):
            assert label["bottom"] <= line["top"] or label["top"] >= line["bottom"]
        counts = [
            int(text.split()[0].replace(",", "")) for text in chart.locator("title").all_text_contents()
        ]
        expect(chart.locator("figcaption")).to_contain_text(f"{sum(counts):,} draws")
        expect(chart.locator("[data-bar] text")).to_have_text([f"{n / sum(counts):.1%}" for n in counts])
    # Worked out from the example's table.
    exact, threshold, strict = [40, 45, 12, 3], [38, 19, 42.4, 0.6], [54, 37, 7.2, 1.8]
    for rule, shares in {
        "exact": exact,
        "coupled": exact,
        "threshold": threshold,
        "strict": strict,
    }.items():
        shown = page.locator(f"[data-rule={rule}] [data-bar] text").all_text_contents()
        assert [float(text[:-1]) for text in shown] == pytest.approx(shares, abs=4)
        assert page.locator(f"[data-rule={rule}] .dl-lossy").count() == (shares != exact)
