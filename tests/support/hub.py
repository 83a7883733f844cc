"""A stand-in for the model hub, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append((self.command, path))
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/.*)?", path)
        download = re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path)
        name = (api or download or [None, None])[1]
        if name == "test/gated":
            return self.answer(403, b"{}", {"X-Error-Code": "GatedRepo"})
        if name not in hub.models:
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        files = {file.name: file.read_bytes() for file in hub.models[name].iterdir()}
        if api and api[2] == "tree":
            tree = [{"type": "file", "path": n, "size": len(d), "oid": digest(d)} for n, d in files.items()]
            return self.answer(200, json.dumps(tree).encode())
        if api:
            info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            return self.answer(200, json.dumps(info).encode())
        if download[2] not in files:
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET" and download[2].endswith(".safetensors"):
            hub.weights_released.wait(120)
        return self.answer(200, files[download[2]], {"ETag": f'"{digest(files[download[2]])}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def mock_hub(models, cache):
    """Serves {id: folder}. `environment` points a child process at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.models, hub.requests, hub.weights_released = models, [], threading.Event()
        hub.weights_released.set()
        hub.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_HUB_OFFLINE": "0",
        }
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.weights_released.set()
            hub.shutdown()
