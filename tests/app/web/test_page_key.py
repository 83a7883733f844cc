"""The page opens only for the person who started the app, and the API key opens only the API."""

import os
import socket
import subprocess
import sys

import httpx
import pytest

from draftlight.web import page_key
from draftlight.web.page_key import PageKey, stored_key
from draftlight_models.errors import DraftlightError
from tests.support.processes import LAYERS, ROOT, owner_of
from tests.support.replies import says, scripted
from tests.support.serving import PAGE_KEY, serving

PRIVATE = ["/", "/config", "/ui/chats?limit=9", "/ui/export", "/ui/models/folders", "/ui/events?tab=1"]


@pytest.fixture(scope="module")
def app():
    with serving(lambda report: scripted(says("hi")), api_key="k3y") as app:
        yield app


def get(app, path, **options):
    return httpx.get(app.address + path, trust_env=False, **options)


@pytest.fixture
def client_address():
    """The address of a real connection, which the system lists as ours."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as ours,
    ):
        yield ours.getsockname()


def ticket_of(key):
    return key.ticket_link("").partition("=")[2]


@pytest.mark.parametrize("path", PRIVATE)
def test_neither_a_stranger_nor_the_api_key_gets_into_the_page(app, path):
    cookie = f"{PageKey(PAGE_KEY).cookie_name}=k3y"
    for options in (
        {},
        {"headers": {"Authorization": "Bearer k3y", "Cookie": cookie}},
        {"auth": ("", "k3y")},
    ):
        response = get(app, path, **options)
        assert response.status_code == 401 and "?key=" in response.text
        assert "set-cookie" not in response.headers


@pytest.mark.parametrize("key", ["k3y", "", "é", PAGE_KEY[:-1], "1.2", "9" * 5000 + ".a"])
def test_a_wrong_link_gets_one_sentence(app, key):
    response = get(app, "/", params={"key": key})
    assert response.status_code == 401 and response.text.count(".") == 1


def test_the_link_is_remembered_and_leaves_the_address_bar(app):
    response = get(app, "/", params={"key": PAGE_KEY, "window": ""})
    assert response.headers["location"] == "/?window="
    cookie = response.headers["set-cookie"]
    assert "HttpOnly" in cookie and "Max-Age" in cookie and PAGE_KEY not in cookie
    with owner_of(app) as http:
        assert [http.get(path).status_code for path in PRIVATE[:3]] == [200, 200, 200]
        assert http.get("/", params={"key": "a spent ticket"}).is_redirect
        assert http.get("/v1/models").status_code == 401


def test_a_script_may_send_the_page_key_as_a_bearer_token(app):
    assert get(app, "/config", headers={"Authorization": f"Bearer {PAGE_KEY}"}).status_code == 200


def test_a_ticket_works_once_and_not_after_a_restart_or_a_long_wait(client_address, monkeypatch):
    key = PageKey("secret")
    first, second, third = (ticket_of(key) for _ in range(3))
    assert [key.redeem(first, client_address) for _ in range(2)] == [True, False]
    assert not key.redeem(ticket_of(PageKey("another")), client_address)
    assert not PageKey("secret").redeem(second, client_address)
    monkeypatch.setattr(page_key, "TICKET_LIFE_S", 0)
    assert not key.redeem(third, client_address)


@pytest.mark.skipif(sys.platform != "linux" or os.getuid(), reason="only root can be another account")
def test_another_account_cannot_spend_a_ticket(client_address):
    key = PageKey()
    ticket = ticket_of(key)
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as theirs:
        os.fchown(theirs.fileno(), 65534, -1)
        theirs.connect(server.getsockname())
        assert not key.redeem(ticket, theirs.getsockname())
    assert key.redeem(ticket, client_address)


def test_the_key_is_made_once_and_kept_for_its_owner_alone(tmp_path):
    made, path = stored_key(tmp_path).secret, tmp_path / "page.key"
    assert len(made) >= 32 and path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o644)
    assert stored_key(tmp_path).secret == made and path.stat().st_mode & 0o777 == 0o600
    path.write_bytes(b"\0" * 33)  # as a power cut leaves it
    assert made != stored_key(tmp_path).secret == stored_key(tmp_path).secret
    with pytest.raises(DraftlightError, match="a key of its own"):
        stored_key(tmp_path / "missing")
    with pytest.raises(DraftlightError, match="DRAFTLIGHT_PAGE_KEY"):
        PageKey("two words")


def test_importing_the_package_changes_no_variable():
    script = "import os; was = dict(os.environ); import draftlight; assert dict(os.environ) == was"
    path = os.pathsep.join(str(ROOT / layer) for layer in LAYERS)
    subprocess.run(
        [sys.executable, "-c", script], env={"PYTHONPATH": path, "ALL_PROXY": "socks://a:1"}, check=True
    )
