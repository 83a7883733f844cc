"""Decode speed with the page open in Chromium against the API's, prompt by prompt, on a running app."""

import argparse
import json
from pathlib import Path
from types import SimpleNamespace

import httpx

from draftlight.commands.bench_prompts import read_tasks
from draftlight_assets import FOLDER
from tests.support.browser import chromium, opened, send

LIMIT = 96


def through_api(http, prompt):
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": LIMIT}
    answer = http.post("/v1/chat/completions", json=body).json()
    return answer["usage"]["completion_tokens"] - 1, answer["speculation"]["decode_tok_s"]


def on_page(page, prompt):
    page.locator("#new-chat").click()
    page.locator("article").wait_for(state="detached")
    send(page, prompt)
    # Playwright's own waits search the page again and again, on the cores that are being timed.
    page.wait_for_function("document.querySelector('[data-action=regenerate]')", polling=500, timeout=0)
    return float(page.locator("[data-figure=speed] b").text_content())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--port", type=int, default=7860, help="of an app run with --temperature 0 --max-tokens 96"
    )
    parser.add_argument("--prompts", type=Path, default=FOLDER / "prompts/bench_prompts.jsonl")
    flags = parser.parse_args()
    app, tokens, api_s, page_s = SimpleNamespace(address=f"http://127.0.0.1:{flags.port}"), 0, 0, 0
    with chromium() as browser, httpx.Client(base_url=app.address, trust_env=False, timeout=600) as http:
        for task in read_tasks(flags.prompts):
            count, speed = through_api(http, task.prompt)  # with no page open
            with opened(browser, app) as page:
                page.wait_for_timeout(1500)  # for Gradio to finish loading
                tokens, api_s, page_s = (
                    tokens + count,
                    api_s + count / speed,
                    page_s + count / on_page(page, task.prompt),
                )
    print(json.dumps({"api_tok_s": tokens / api_s, "page_tok_s": tokens / page_s, "ratio": api_s / page_s}))
