"""A request to quit ends every command as cleanly as Ctrl-C does."""

import signal
from contextlib import closing

import pytest

from draftlight.chats.storage.store import ChatStore
from tests.support.checkpoints import write_checkpoint
from tests.support.processes import running_app, start


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """Gives the flags of a model whose reply goes on for minutes."""
    folder = write_checkpoint(tmp_path_factory.mktemp("endless"), max_position_embeddings=200_000)
    return ["--model", folder, "--device=cpu", "--quant=none", "--context=200000", "--temperature=0", "-k0"]


@pytest.fixture
def hang_ups_not_ignored():
    """A child inherits an ignored signal, as under nohup, but not a handler."""
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.browser
@pytest.mark.usefixtures("hang_ups_not_ignored")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda each: each.name)
def test_the_app_ends_its_reply_and_saves_it(browser, endless, tmp_path, number):
    from tests.support.browser import opened, send

    with running_app(*endless, DRAFTLIGHT_HOME=str(tmp_path)) as app:
        with opened(browser, app) as page:
            send(page, "the lazy dog")
            page.locator("[data-origin]").first.wait_for()
        app.process.send_signal(number)
        assert app.process.wait(60) == 0
        assert "Traceback" not in app.process.stderr.read()
    with closing(ChatStore(tmp_path / "chats.sqlite")) as store:
        (turn,) = store.open(store.listing()[0].id).turns.values()
    assert turn.ending == "cancelled" and turn.tokens


def test_a_reply_in_the_terminal_ends_without_a_traceback(endless):
    with start("generate", "the lazy dog", *endless) as process:
        assert process.stdout.read(1)
        process.terminate()
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 143 and "Traceback" not in errors
