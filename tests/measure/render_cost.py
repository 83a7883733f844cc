"""The cost of an update as one block grows, and how soon /health answers while the worst replies render."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from contextlib import closing

from draftlight.chats.exchange.json_file import to_json
from draftlight.chats.records import ChatRecord, Turn
from draftlight.ui.markup.colours import colours_of
from tests.support.checkpoints import SMALL
from tests.support.markup import GROWING, ROUND_TOKENS, WatchedReply, growing, pieces_of, tokens_of
from tests.support.processes import home_without_chats, owner_of, running_app

LENGTHS = (500, 5000)
AROUND = 100  # the updates within this many tokens of a length are averaged
REPEATS = 7
WORST = {
    "wide table": lambda size: (
        "|a" * (size // 6) + "|\n" + "|-" * (size // 6) + "|\n" + "|b|\n" * (size // 6)
    ),
    "long list": lambda size: "".join(growing("list", size)),
    "long code": lambda size: "".join(growing("code", size)),
    "one line of code": lambda size: "```js\n" + "f(/[a/,'" * (size // 8) + "\n",
    "nested quotes": lambda size: "> " * (size // 2) + "deep",
    "open brackets": lambda size: "[a](" * (size // 4),
    "open emphasis": lambda size: "*a **b _" * (size // 7),
    "formulas": lambda size: "".join(f"$\\frac{{x^{{{n}}}}}{{y}}$ " for n in range(size // 20)),
}


def timed_updates(kind, length):
    tokens = tokens_of(growing(kind, length + AROUND))
    seconds, sizes = [], []
    colours_of.cache_clear()  # or a repeat would lex nothing
    with closing(WatchedReply()) as watched:
        watched.add(tokens[: length - AROUND])
        watched.update()
        for start in range(length - AROUND, length + AROUND, ROUND_TOKENS):
            watched.add(tokens[start : start + ROUND_TOKENS])
            began = time.perf_counter()
            sizes.append(len(watched.update()))
            seconds.append(time.perf_counter() - began)
    return seconds, sizes


def update_cost(kind, length):
    """Takes each update's best time of several, so that other programs and first imports do not count."""
    seconds, sizes = zip(*(timed_updates(kind, length) for _ in range(REPEATS)), strict=True)
    return 1000 * statistics.mean(map(min, *seconds)), statistics.mean(sizes[0])


def updates(kind):
    (early_ms, early_bytes), (late_ms, late_bytes) = (update_cost(kind, length) for length in LENGTHS)
    return {
        "ms": [round(early_ms, 2), round(late_ms, 2)],
        "bytes": [round(early_bytes), round(late_bytes)],
        "time_ratio": round(late_ms / early_ms, 2),
        "bytes_ratio": round(late_bytes / early_bytes, 2),
    }


def health_ms(http):
    time.sleep(0.005)
    asked = time.perf_counter()
    http.get("/health").raise_for_status()
    return 1000 * (time.perf_counter() - asked)


def summary(waits):
    return {"health_median_ms": round(statistics.median(waits)), "health_max_ms": round(max(waits))}


def health_while_rendering(http, name, size):
    pieces = pieces_of(WORST[name](size))
    turn = Turn("Go on", tokens=tokens_of(pieces), ending="stop")
    for_import = to_json(ChatRecord(name, leaf=turn.id, turns={turn.id: turn}))
    answer = http.post("/ui/files/import", params={"tab": name, "name": "chat.json"}, content=for_import)
    assert "problem" not in answer.raise_for_status().text, answer.text
    events = str(http.base_url.join("/ui/events").copy_with(params={"tab": name}))
    cookie = {"Cookie": http.build_request("GET", events).headers["Cookie"]}
    read_all = (
        "import urllib.request as u; "
        f"assert b'data-token' in u.urlopen(u.Request({events!r}, headers={cookie})).readline()"
    )
    began, waits = time.perf_counter(), []
    with subprocess.Popen([sys.executable, "-c", read_all]) as reader:
        while reader.poll() is None:
            waits.append(health_ms(http))
    assert reader.returncode == 0
    return {
        "tokens": len(pieces),
        "render_s": round(time.perf_counter() - began, 1),
        **summary(waits),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768, help="about how long the worst replies are")
    flags = parser.parse_args()
    for kind in GROWING:
        print(json.dumps({"growing": kind, "tokens": LENGTHS, **updates(kind)}), flush=True)
    with (
        home_without_chats() as home,
        running_app("--model", SMALL, DRAFTLIGHT_HOME=home) as app,
        owner_of(app, timeout=600) as http,
    ):
        waits = [health_ms(http) for _ in range(50)]
        print(json.dumps({"reply": None, **summary(waits)}), flush=True)
        for name in WORST:
            print(json.dumps({"reply": name, **health_while_rendering(http, name, flags.tokens)}), flush=True)


if __name__ == "__main__":
    main()
