"""However a setting is changed, it is saved or refused beside its field, in Chromium."""

import pytest
from playwright.sync_api import expect

from draftlight.chats.records import ChatRecord
from tests.support.browser import ask, opened, send, visit
from tests.support.processes import wait_for
from tests.support.replies import echoing
from tests.support.serving import serving

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def app():
    with serving(echoing) as served:
        served.worker.wait_until_loaded()
        yield served


@pytest.fixture(scope="module")
def page(browser, app):
    with opened(browser, app) as tab:
        tab.locator("#open-settings").click()
        tab.get_by_text("Advanced").click()
        yield tab


def field(page, name):
    return page.locator(f"#{name} :is(input, textarea)").first


def retype(page, name, text):
    field(page, name).select_text()
    page.keyboard.type(text)
    page.keyboard.press("Tab")


def await_saved(app, name, value):
    wait_for(lambda: app.keeper.settings().get(name) == value)


def test_pasting_deleting_and_resetting_are_saved(page, app):
    page.evaluate("navigator.clipboard.writeText('123')")
    field(page, "seed").press("ControlOrMeta+V")
    await_saved(app, "seed", "123")
    field(page, "seed").press("Backspace")
    await_saved(app, "seed", "12")
    field(page, "seed").clear()
    await_saved(app, "seed", "")
    usual = field(page, "top_p").input_value()
    retype(page, "top_p", "0.5")
    await_saved(app, "top_p", 0.5)
    page.locator("#top_p [data-reset]").click()
    await_saved(app, "top_p", None)
    expect(field(page, "top_p")).to_have_value(usual)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("k", 4, "0"), ("k", 5, "99"), ("k", 6, "12.5"), ("threshold", 0.25, "50")],
)
def test_a_bad_number_is_refused_beside_its_field_and_no_part_of_it_is_saved(page, app, name, good, bad):
    page.get_by_label("Threshold (lossy)").check()
    retype(page, name, str(good))
    await_saved(app, name, good)
    retype(page, name, bad)
    expect(page.locator(f"#{name}-fault")).to_contain_text(f"not {bad}")
    expect(field(page, name)).to_have_value(bad)
    assert field(page, name).evaluate("box => box.scrollWidth <= box.clientWidth")
    app.keeper.flush()
    assert app.keeper.settings()[name] == good
    retype(page, name, str(good))
    expect(page.locator(".dl-fault, #problem:visible")).to_have_count(0)
    page.get_by_label("Exact").check()


def test_too_many_stop_strings_are_refused(page):
    field(page, "stops").fill("\n".join(map(str, range(65))))
    expect(page.locator("#stops-fault")).to_have_text("There can be 64 stop strings, not 65.")
    expect(page.locator("#stops-fault")).to_be_in_viewport()
    field(page, "stops").clear()
    expect(page.locator("#stops-fault")).to_have_count(0)


def test_the_settings_begin_with_the_system_prompt_and_the_temperature(page):
    ids = page.locator("#settings > :is(label, .dl-setting)").evaluate_all("all => all.map(each => each.id)")
    assert ids[:2] == ["system", "temperature"] and not {"rule", "tree", "drafter"} & set(ids)


def test_a_hint_keeps_its_backslash(page):
    expect(page.locator("#stops")).to_contain_text(r"\n is a line break")


def test_a_race_reads_the_settings_as_a_message_does(page, app):
    visit(page, app, ChatRecord("A race"))
    page.locator("#message textarea").fill("an ox?")
    retype(page, "max_tokens", "1,000")
    retype(page, "seed", "abc")
    page.locator("#tune").click()
    page.locator("[data-lab=race]").click()
    expect(page.locator("#tuning #problem")).to_contain_text("The seed must be a whole number, not 'abc'")
    page.keyboard.press("Escape")
    retype(page, "seed", "7")
    app.tap.requests.clear()
    page.locator("#tune").click()
    page.locator("[data-lab=race]").click()
    expect(page.locator(".dl-prompt")).to_have_text("an ox?")
    assert wait_for(lambda: app.tap.requests)[0].sampling.seed == 7
    page.keyboard.press("Escape")
    ask(page, "an ox?", 1)
    assert app.tap.requests[-1].max_tokens == 1000


def test_the_switches_steer_a_reply_that_runs_in_another_chat(page, app):
    visit(page, app, ChatRecord("Running"))
    app.tap.hold_at = 1
    send(page, "a porcupine?")
    expect(page.locator(".dl-reply")).to_have_text("P")
    visit(page, app, ChatRecord("Another"))
    assert app.tap.steering.speculation.k and app.tap.steering.speculation.tree
    page.locator("#speculation input").uncheck()
    page.locator("#tree input").uncheck()
    wait_for(lambda: not app.tap.steering.speculation.k and not app.tap.steering.speculation.tree)
    app.tap.hold_at = None
    await_saved(app, "tree", False)
