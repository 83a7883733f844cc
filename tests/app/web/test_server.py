import signal
import socket

import httpx
import pytest

from draftlight.web.listening import listen
from tests.support.hub import mock_hub
from tests.support.processes import announced, owner_of, run, running_app, start, wait_for
from tests.support.replies import says, scripted
from tests.support.serving import serving


@pytest.fixture(scope="module")
def app():
    with serving(lambda report: scripted(says("hi"))) as app:
        yield app


@pytest.fixture(scope="module")
def client(app):
    with owner_of(app) as client:
        yield client


def test_a_connection_sends_small_answers_at_once():
    with (
        listen(0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as ours,
    ):
        assert ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_the_page_carries_a_content_security_policy(client):
    response = client.get("/")
    assert response.status_code == 200 and "default-src 'self'" in response.headers["content-security-policy"]


@pytest.mark.parametrize(
    "path",
    [
        "/health",
        "/v1/models",
        "/v1/chat/completions",
        "/config",
        "/ui/events?tab=1",
        "/gradio_api/run/predict",
    ],
)
@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.test"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_other_sites_are_refused(client, path, headers):
    assert client.get(path, headers=headers).status_code == 403


@pytest.mark.parametrize("path", ["file=README.md", "upload", "info", "queue/status", "startup-events"])
def test_unused_gradio_routes_are_closed(client, path):
    response = client.get(f"/gradio_api/{path}")
    assert response.status_code == 404 and "no such route" in response.json()["error"]["message"]


@pytest.mark.parametrize("path", ["/chat/completions", "/v1/v1/chat/completions", "/v1/embeddings", "/v1"])
def test_a_wrong_route_names_the_right_ones(app, path):
    message = httpx.post(app.address + path, trust_env=False).json()["error"]["message"]
    assert "POST /v1/chat/completions" in message and "GET /v1/models" in message and "end in /v1" in message


def test_a_wrong_method_names_the_right_one(client):
    response = client.get("/v1/chat/completions")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


def test_the_page_is_up_during_the_download_and_ctrl_c_exits_cleanly(pair, tmp_path):
    with mock_hub({"test/tiny": pair[0]}, tmp_path) as hub:
        hub.weights_released.clear()
        process = start("--model", "test/tiny", "--port", 0, "--no-browser", **hub.environment)
        try:
            with owner_of(announced(process)) as client:
                wait_for(lambda: any(path.endswith(".safetensors") for _, path in hub.requests))
                assert (client.get("/").status_code, client.get("/health").status_code) == (200, 503)
                hub.weights_released.set()
                wait_for(lambda: client.get("/health").status_code == 200)
                assert client.get("/health").json()["model"] == "test/tiny"
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 0 and "Traceback" not in errors


def test_a_busy_port_and_a_bad_model_end_with_a_message(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = run("--port", taken.getsockname()[1], "--no-browser")
    broken = run("serve", "--port", 0, "--no-browser", "--model", tmp_path)
    for result, cause in ((busy, "Cannot listen on port"), (broken, "config.json")):
        assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr


def test_a_second_launch_opens_the_first_and_never_shares_its_folder(pair, tmp_path):
    opener = tmp_path / "opener"
    opener.write_text(f'#!/bin/sh\necho "$1" > {tmp_path / "opened"}\n')
    opener.chmod(0o755)
    home = {"DRAFTLIGHT_HOME": str(tmp_path), "BROWSER": str(opener), "DISPLAY": "", "WAYLAND_DISPLAY": ""}
    with running_app("--model", pair[0], **home) as first:
        second = run("--window", **home)
        assert second.returncode == 0 and f"running already, at {first.link}" in second.stderr
        assert "Using the browser instead" in second.stderr
        # Every account can read the browser's command line, so it has no lasting key.
        opened, key = ((tmp_path / name).read_text().strip() for name in ("opened", "page.key"))
        assert first.link == f"{first.address}/?key={key}" and key not in opened
        assert [httpx.get(opened, trust_env=False).status_code for _ in range(2)] == [303, 401]
        other = run("--port", 0, "--no-browser", **home)
        assert other.returncode == 1 and "overwrite its chats" in other.stderr
        assert "DRAFTLIGHT_HOME" in other.stderr and "Traceback" not in other.stderr
