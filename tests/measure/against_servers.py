"""Decode and prefill speed of OpenAI-compatible servers on this machine, which take turns at each prompt.

Start the servers first. A lane is a port, followed by any JSON to add to its requests. A lane that shares its
port with an earlier one finds the prompt cached, so its prefill means nothing.

    python -m tests.measure.against_servers 7860 '7860 {"speculation": {"k": 0}}' 8080
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path

from openai import DefaultHttpxClient, OpenAI

from draftlight.commands.text_input import read_tasks
from draftlight_assets import FOLDER


def timed(lane, prompt):
    port, _, fields = lane.partition(" ")
    direct = DefaultHttpxClient(trust_env=False)
    with OpenAI(base_url=f"http://127.0.0.1:{int(port)}/v1", api_key="none", http_client=direct) as client:
        began = time.perf_counter()
        chunks = client.chat.completions.create(
            model="default",
            messages=[{"role": "user", "content": prompt}],
            temperature=0,
            max_tokens=96,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=json.loads(fields or "{}"),
        )
        stamped = [(time.perf_counter(), chunk) for chunk in chunks]
    first = next(at for at, chunk in stamped if chunk.choices and chunk.choices[0].delta.content)
    ended, last = stamped[-1]
    return Counter(
        prefill=last.usage.prompt_tokens,
        prefill_s=first - began,
        decode=last.usage.completion_tokens - 1,
        decode_s=ended - first,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lanes", nargs="+")
    parser.add_argument("--prompts", type=Path, default=FOLDER / "prompts/bench_prompts.jsonl")
    flags = parser.parse_args()
    totals = {lane: Counter() for lane in flags.lanes}
    for lane in totals:
        timed(lane, "Tell me about lighthouses.")  # for `auto` to learn its costs
    for task in read_tasks(flags.prompts):
        for lane, total in totals.items():
            total += timed(lane, task.prompt)
    for lane, total in totals.items():
        speeds = {
            f"{part}_tok_s": round(total[part] / total[f"{part}_s"], 2) for part in ("decode", "prefill")
        }
        print(lane, json.dumps(speeds))


if __name__ == "__main__":
    main()
