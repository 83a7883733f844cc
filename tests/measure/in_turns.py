"""Decode speed of this checkout and perhaps another, which take turns at each prompt.

Each runs in a process of its own, through the public Python interface. A lane is the JSON of a reply's
keywords, and the first lane's prefill is the one that is timed. At most one lane may turn history on, or
the second would copy the first one's replies. Keep the machine otherwise quiet.

    python -m tests.measure.in_turns --other ../released '{"k": "auto"}' '{"k": 0}' '{"temperature": 0.7}'
"""

import argparse
import inspect
import json
import os
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]


def serve(options):
    """Answers each line of standard input with a reply's tokens and timings."""
    from draftlight import Engine, Finished, Round

    with Engine(**options) as engine:
        known = inspect.signature(engine.reply).parameters
        for prompt, keywords in map(json.loads, sys.stdin):
            if keywords.keys() - known.keys():
                print("null", flush=True)
                continue
            began = time.perf_counter()
            events = engine.reply(prompt, **{"temperature": 0, "seed": 1, "max_tokens": 96} | keywords)
            stamped = [(time.perf_counter(), each) for each in events if isinstance(each, Round | Finished)]
            rounds = [each for _, each in stamped[1:-1]]
            ids = [token.id for _, each in stamped for token in each.tokens]
            sums = {
                "first_s": stamped[0][0] - began,
                "decode_s": stamped[-1][0] - stamped[0][0],
                "tokens": len(ids) - 1,
                "rounds": len(rounds),
                "draft_s": sum(each.draft_s for each in rounds),
                "verify_s": sum(each.verify_s for each in rounds),
                "depth": sum(each.drafted for each in rounds),
                "alternatives": sum(getattr(each, "alternatives", 0) for each in rounds),
            }
            print(json.dumps([ids, sums]), flush=True)


def start(checkout, options):
    path = os.pathsep.join(str(checkout / layer) for layer in ("app", "backend", "models", "assets"))
    process = subprocess.Popen(
        [sys.executable, __file__, "--serve", options],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    ask(process, "Tell me about lighthouses.", {})  # for `auto` to learn its costs
    return process


def ask(process, prompt, keywords):
    print(json.dumps([prompt, keywords]), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def summary(by_task):
    sums = sum(by_task.values(), Counter())
    sums["other_s"] = sums["decode_s"] - sums["draft_s"] - sums["verify_s"]
    figures = {"tok_s": sums["tokens"] / sums["decode_s"], "first_s": sums["first_s"]}
    figures |= {name: sums[name] / sums["rounds"] for name in ("tokens", "depth", "alternatives")}
    figures |= {
        f"{name}_ms": 1000 * sums[f"{name}_s"] / sums["rounds"] for name in ("draft", "verify", "other")
    }
    figures |= {task: each["tokens"] / each["decode_s"] for task, each in by_task.items()}
    return {name: round(value, 2) for name, value in figures.items()} | {"same_text": sums["same_text"]}


def main():
    from draftlight.commands.text_input import read_tasks
    from draftlight_assets import FOLDER

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lanes", nargs="+")
    parser.add_argument("--prompts", type=Path, default=FOLDER / "prompts/bench_prompts.jsonl")
    parser.add_argument("--other", type=Path, help="another checkout")
    parser.add_argument("--load", default="{}", help="the JSON of Engine's keywords")
    flags = parser.parse_args()
    processes = {str(each): start(each, flags.load) for each in (ROOT, flags.other) if each}
    results = defaultdict(lambda: defaultdict(Counter))
    for number, task in enumerate(read_tasks(flags.prompts, "utf-8")):
        first_ids = {}
        for lane in flags.lanes:
            for name in list(processes)[:: -1 if number % 2 else 1]:
                if answer := ask(processes[name], task.prompt, json.loads(lane)):
                    ids, sums = answer
                    same_text = first_ids.setdefault(name, ids) == ids
                    results[name, lane][task.category].update(sums, same_text=same_text)
    for (name, lane), by_task in sorted(results.items()):
        print(name, lane, json.dumps(summary(by_task)))
    for process in processes.values():
        process.communicate()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(json.loads(sys.argv[2]))
    else:
        main()
