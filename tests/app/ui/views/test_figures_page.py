"""Each figure on the page is worked out again from the parts that are shown beside it."""

import math
import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from draftlight_backend.events import Finished, Round, Started, Stats, Token
from tests.support.browser import await_reply, opened, send
from tests.support.chatterbox import Counter
from tests.support.processes import wait_for
from tests.support.replies import Reply, always_branching, certain, says
from tests.support.serving import serving
from tests.support.story import STORY, engine_that_says

pytestmark = pytest.mark.browser

SMALL_WINDOW = {"width": 380, "height": 700}
BARS = """bars => bars.map(bar => ["::before", "::after"].map(part => {
  const style = getComputedStyle(bar, part), height = parseFloat(style.height);
  return parseFloat(style.top) >= 0 && parseFloat(style.bottom) >= 0 ? height : null;
}))"""


@pytest.fixture(scope="module")
def served():
    with serving(lambda report: engine_that_says(STORY)) as app:
        app.worker.wait_until_loaded()
        yield app


@pytest.fixture(scope="module")
def shared_page(browser, served):
    with opened(browser, served, viewport=SMALL_WINDOW) as page:
        yield page


@pytest.fixture
def tap(served):
    served.tap.engine = engine_that_says(STORY)
    served.tap.replies.clear()
    yield served.tap
    served.tap.hold_at = None


@pytest.fixture
def page(shared_page):
    shared_page.locator("#speculation input").check()
    shared_page.locator("#new-chat").click()
    expect(shared_page.locator("article")).to_have_count(0)
    shared_page.locator("#auto_k input").uncheck()
    shared_page.locator("#message textarea").fill("?")
    return shared_page


@contextmanager
def switched(page, label, back_to):
    def click(text):
        page.locator("#open-settings").click()
        page.locator("#advanced").evaluate("fold => (fold.open = true)")
        page.get_by_label(text, exact=True).click()
        page.locator("#close-settings").click()

    click(label)
    try:
        yield
    finally:
        click(back_to)


def numbers(text):
    return [float(number) for number in re.findall(r"\d+\.?\d*", text)]


def titles(page):
    return page.locator("[data-round]").evaluate_all("bars => bars.map(bar => bar.title)")


def stretches(page):
    lines = page.locator("[data-part=stretches] li").all_text_contents()
    return {(at, line.partition(":")[0]): numbers(line.partition(":")[2]) for at, line in enumerate(lines)}


def could_multiply_to(product, *factors):
    """Each number comes with how far its rounding can have moved it, which matters most on a slow machine."""
    least, most = (math.prod(value + sign * error for value, error in factors) for sign in (-1, 1))
    value, error = product
    return least <= value + error and value - error <= most


def assert_figures_agree(page):
    def figure(name):
        return numbers(page.locator(f"[data-figure={name}]").text_content())

    for speedup in page.locator("[data-figure=speedup]").all():
        [plain] = numbers(speedup.get_attribute("title"))
        step = 1 if "roughly" in speedup.text_content() else 0.1
        assert could_multiply_to((figure("speed")[0], 0.05), (figure("speedup")[0], step / 2), (plain, 0.05))
    for speed, tokens, seconds in stretches(page).values():
        assert could_multiply_to((tokens, 0), (speed, 0.05), (seconds, 0.005))
    accepted, drafted, share = figure("accepted")
    green, tokens = figure("from-draft")
    assert green == accepted and tokens - page.locator("[data-token]").count() in (0, 1)  # a last space
    assert share == pytest.approx(100 * accepted / drafted, abs=0.5)
    assert accepted == page.locator("[data-origin=accepted]").count()
    rounds = "\n".join(titles(page))
    counted = [(int(kept), int(of)) for kept, of in re.findall(r"(\d+) of (\d+) accepted", rounds)]
    unused = [(-int(kept), -int(of)) for kept, of in re.findall(r"not counted: (\d+) of (\d+)", rounds)]
    assert [*map(sum, zip(*counted, *unused, strict=True))] == [accepted, drafted]


def test_the_toggle_the_slider_and_stop_steer_a_running_reply(page, tap):
    def after_round(count, act, k):
        wait_for(lambda: len(tap.rounds()) == count)
        act()
        wait_for(lambda: tap.steering.speculation.k == k)
        tap.hold_at = count + 3

    page.locator("#k input[type=range]").fill("3")
    tap.hold_at = 3
    send(page, "?")
    after_round(3, page.locator("#speculation input").uncheck, k=0)
    after_round(6, page.locator("#speculation input").check, k=3)
    after_round(9, lambda: page.locator("#k input[type=range]").fill("7"), k=7)
    expect(page.locator("[data-round]")).to_have_count(12)  # while it runs
    page.locator("#stop").click()
    expect(page.locator(".dl-ending")).to_have_text("Stopped")
    stopped = Reply(tap.replies[-1])
    assert (stopped.drafts, stopped.reason) == ([0, 3, 3, 0, 0, 0, 3, 3, 3, 7, 7, 7], "cancelled")
    assert_figures_agree(page)
    tap.hold_at = None
    send(page, "More")
    await_reply(page, 2)
    assert tap.requests[-1].messages[1].content == stopped.text


def test_each_setting_gets_its_own_speed_and_the_live_figure_follows_the_present_one(page, tap):
    def for_rounds(count, k):
        wait_for(lambda: tap.steering.speculation.k == k)
        tap.hold_at += count
        expect(page.locator("[data-round]")).to_have_count(tap.hold_at)

    page.locator("#k input[type=range]").fill("2")
    tap.hold_at = 5
    send(page, "?")
    expect(page.locator("[data-round]")).to_have_count(5)
    expect(page.locator(".dl-timeline")).to_be_hidden()
    assert page.locator("[data-figure]:visible").count() == 3
    page.locator("#speculation input").uncheck()
    for_rounds(8, k=0)
    _, (speed, tokens, _) = stretches(page).values()
    expect(page.locator("[data-figure=speed]")).to_have_text(f"{speed} tok/s now (Speculation off)")
    assert tokens == 8 and page.locator("[data-figure=speedup]").count() == 0
    page.locator("#k input[type=range]").fill("10")
    page.locator("#speculation input").check()
    wait_for(lambda: tap.steering.speculation.k == 10)
    tap.hold_at = None
    await_reply(page, 1)

    expect(page.locator(".dl-timeline")).to_be_visible()
    assert [name for _, name in stretches(page)] == ["k = 2", "Speculation off", "k = 10"]
    assert_figures_agree(page)
    _, tokens, seconds = map(sum, zip(*stretches(page).values(), strict=True))
    [overall] = numbers(page.locator("[data-figure=speed]").text_content())
    assert tokens == len(STORY) and could_multiply_to((tokens, 0), (overall, 0.05), (seconds, 3 * 0.005))
    ends = page.locator("[data-round]").evaluate_all("bars => bars.map(bar => bar.dataset.ends)")
    marked = page.locator("[data-token]").evaluate_all("spans => spans.map(span => span.dataset.origin)")
    assert ends[:-1] == [origin for origin in marked if origin != "accepted"]


def test_hovering_gives_one_line_and_a_click_the_card(page):
    send(page, "?")
    await_reply(page, 1)
    token = page.locator("[data-origin=resampled]").first
    token.hover()
    expect(page.locator("#hint")).to_have_text("The draft guessed “Z”; the model chose this. Click for why.")
    assert page.locator("#hint").bounding_box()["height"] < 45 and page.locator("#inspector").is_hidden()
    token.click()
    expect(page.locator("#inspector")).to_be_visible()
    expect(page.locator("#hint")).to_be_hidden()
    for label in ("Shade unsure tokens", "Back to highlights"):
        page.locator("#inspector").get_by_role("button", name=label).click()
    page.keyboard.press("Escape")


def test_a_resampled_line_break_can_be_opened(page, tap):
    tap.engine = engine_that_says("One,\ntwo")
    page.locator("#k input[type=range]").fill("2")
    send(page, "?")
    await_reply(page, 1)
    assert Reply(tap.replies[-1]).tokens[4].text == "\n"
    page.locator("[data-break]").click()
    expect(page.locator("#inspector header code")).to_have_text("↵")
    page.keyboard.press("Escape")


def test_a_slowdown_is_shown_as_one(page, tap):
    for _ in range(15):
        tap.engine.pair.chooser.plain_speed.record(0, 1e-9)
    send(page, "?")
    await_reply(page, 1)
    expect(page.locator("[data-figure=speedup][data-slower] b")).to_have_text("0.0×")


def test_a_trees_winners_are_shown_until_trees_are_switched_off(page, tap, monkeypatch):
    def second_guess_is_right(tokens):
        return says(STORY)(tokens) + (0 if len(tokens) % 3 else certain(90) * 1.02)

    always_branching(monkeypatch, k=3)
    tap.engine = engine_that_says(STORY, second_guess_is_right)
    page.locator("#auto_k input").check()
    send(page, "?")
    await_reply(page, 1)
    assert_figures_agree(page)
    tokens = Reply(tap.replies[-1]).tokens
    won = [index for index, token in enumerate(tokens) if any(each.won for each in token.trace.alternatives)]
    shown = re.findall(r"(\d+) won", " ".join(titles(page)))
    assert sum(map(int, shown)) == sum(each.alternatives_won for each in tap.rounds()) >= len(won) > 5
    page.locator(f'[data-token="{won[0]}"]').click()
    expect(page.locator(".dl-won")).to_have_text("the second guess won")
    expect(page.locator("[data-row=replaced] th")).to_have_text("Z")
    page.keyboard.press("Escape")

    with switched(page, "Tree", back_to="Tree"):
        page.locator("[data-action=regenerate]").click()
        expect(page.locator(".dl-version")).to_have_text("2 / 2")
        assert "accepted" in " ".join(titles(page)) and "alternatives" not in " ".join(titles(page))


def test_lossy_output_is_labelled(page, tap):
    with switched(page, "Strict (lossy)", back_to="Exact"):
        send(page, "?")
        await_reply(page, 1)
        expect(page.locator("[data-figure=lossy]")).to_have_text("lossy strict rule")


def test_the_timelines_bars_follow_k_and_time_from_1_to_16(page, tap):
    class Lengthening(Counter):
        def reply(self, request, steering):
            yield Started(())
            for k in range(17):
                yield Round(
                    (Token(k, "a ", "plain"),), k, Stats(), k // 2, "model", 0.006 * k, 0.03 + 0.004 * k
                )
            yield Finished("stop", (), Stats())

    tap.engine = Lengthening()
    send(page, "?")
    await_reply(page, 1)
    page.get_by_text("Details").click()
    tokens, times = zip(*page.locator("[data-round]").evaluate_all(BARS), strict=True)
    assert tokens == pytest.approx([(k + 1) * tokens[0] for k in range(17)]) and tokens[0] >= 2
    expect(page.locator("[data-round]").last).to_be_in_viewport()
    assert times == pytest.approx([times[16] * (30 + 10 * k) / 190 for k in range(17)], abs=0.05)
    expect(page.locator("[data-part=scale] span")).to_have_text(["17 tokens", "190 ms"])


def test_autos_k_is_the_mean_of_only_the_rounds_that_it_chose(page, tap):
    page.locator("#k input[type=range]").fill("16")
    tap.hold_at = 4
    send(page, "?")
    wait_for(lambda: len(tap.rounds()) == 4)
    page.locator("#auto_k input").check()
    wait_for(lambda: tap.steering.speculation.k == "auto")
    expect(page.locator("#k input[type=number]")).to_have_value("")
    tap.hold_at = None
    await_reply(page, 1)
    lengths = [each.drafted for each in tap.rounds()[4:]]
    expect(page.locator("#k input[type=number]")).to_have_value(str(round(sum(lengths) / len(lengths))))
    shown = [
        re.search(r"of (\d+) accepted|no draft", title)[1] for title in titles(page) if "(Auto)" in title
    ]
    assert [int(length or 0) for length in shown] == lengths
    assert_figures_agree(page)


def test_a_continued_replys_figures_all_cover_the_whole_of_it(page, tap):
    page.locator("#k input[type=range]").fill("3")
    tap.hold_at = 5
    send(page, "?")
    wait_for(lambda: len(tap.rounds()) == 5)
    page.locator("#stop").click()
    expect(page.locator("[data-action=continue]")).to_be_visible()
    tap.hold_at = None
    page.locator("#speculation input").uncheck()
    page.locator("[data-action=continue]").click()
    expect(page.locator(".dl-reply")).to_have_text(STORY)
    await_reply(page, 1)
    assert_figures_agree(page)
    decoded = len(STORY) + 1 - 2  # with the end token, and without the first token of each part
    per_pass = decoded / (len(titles(page)) - 2)
    expect(page.locator("[data-figure=per-pass] b")).to_have_text(f"{per_pass:.2f}")
    page.locator("#speculation input").check()


def test_focus_goes_into_the_inspector_and_the_dialog_and_comes_back(page, tap):
    send(page, "?")
    await_reply(page, 1)
    text, card = page.locator("[data-part=reply]"), page.locator("#inspector")
    text.press("End")
    expect(card).to_be_focused()
    expect(card).to_be_in_viewport(ratio=0.99)
    box, token = card.bounding_box(), page.locator("[data-token]").last.bounding_box()
    assert box["y"] >= token["y"] + token["height"] or box["y"] + box["height"] <= token["y"]
    page.keyboard.press("ArrowLeft")
    expect(card).to_have_attribute("data-index", str(len(STORY) - 2))
    page.keyboard.press("Escape")
    expect(text).to_be_focused()
    text.press("Home")
    expect(card).to_be_focused()
    page.keyboard.press("Tab")
    expect(card).to_be_hidden()
    expect(page.get_by_text("Details")).to_be_focused()

    tap.hold_at = 3
    page.locator("#tune").press("Enter")
    page.locator("[data-lab=race]").press("Enter")
    page.locator("[data-lab-cancel]").press("Enter")
    expect(page.locator("[data-lab=race]")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator("#tune")).to_be_focused()
