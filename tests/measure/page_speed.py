"""Decode speed with the page open in Chromium, against the API's with none open, prompt by prompt.

It starts the app itself, and passes any further flags on to it. Keep the machine otherwise quiet.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path

import httpx

from draftlight.commands.text_input import read_tasks
from draftlight_assets import FOLDER
from tests.measure.page_cpu import cpu_seconds
from tests.support.browser import chromium, opened, send
from tests.support.processes import home_without_chats, running_app

SETTLING_S = 3  # the browser goes on working for a while after a page has opened or closed


def through_api(app, browser, prompt):
    time.sleep(SETTLING_S)
    body = {"messages": [{"role": "user", "content": prompt}]}
    answer = httpx.post(f"{app.address}/v1/chat/completions", json=body, trust_env=False, timeout=600).json()
    return Counter(tokens=answer["usage"]["completion_tokens"], api=answer["speculation"]["decode_tok_s"])


def on_page(app, browser, prompt):
    with opened(browser, app) as page:
        page.wait_for_timeout(1000 * SETTLING_S)
        send(page, prompt)
        began, before = time.perf_counter(), cpu_seconds()["chromium"]
        # Playwright's own waits search the page again and again, on the cores that are being timed.
        page.wait_for_function("document.querySelector('[data-action=regenerate]')", polling=500, timeout=0)
        return Counter(
            chromium_s=cpu_seconds()["chromium"] - before,
            open_s=time.perf_counter() - began,
            page=float(page.locator("[data-figure=speed] b").text_content()),
        )


def summary(runs):
    tokens = sum(run["tokens"] for run in runs)
    api_s, page_s = (sum(run["tokens"] / run[way] for run in runs) for way in ("api", "page"))
    return {
        "api_tok_s": round(tokens / api_s, 2),
        "page_tok_s": round(tokens / page_s, 2),
        "ratio": round(api_s / page_s, 3),
        "chromium_cores": round(
            sum(run["chromium_s"] for run in runs) / sum(run["open_s"] for run in runs), 3
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--prompts", type=Path, default=FOLDER / "prompts/bench_prompts.jsonl")
    parser.add_argument("--first", type=int, help="use only this many of the prompts")
    flags, for_app = parser.parse_known_args()
    runs = []
    with (
        home_without_chats() as home,
        running_app("--temperature", 0, "--max-tokens", 96, *for_app, DRAFTLIGHT_HOME=home) as app,
        chromium() as browser,
    ):
        through_api(app, browser, "Tell me about lighthouses.")  # for `auto` to learn its costs
        for number, task in enumerate(read_tasks(flags.prompts)[: flags.first]):
            ways = (through_api, on_page) if number % 2 else (on_page, through_api)  # neither is always first
            runs.append(sum((way(app, browser, task.prompt) for way in ways), Counter()))
            print(json.dumps({"prompt": number + 1, **summary(runs[-1:])}), flush=True)
    print(json.dumps(summary(runs)))


if __name__ == "__main__":
    main()
