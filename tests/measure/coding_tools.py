"""Measures what a coding tool waits for: its turn, a chat after a restart, and a file that is rewritten.

Run it as `python -m tests.measure.coding_tools [turns] [restart] [kills] [rewrite] [--model M]`.
"""

import argparse
import inspect
import multiprocessing
import os
import queue
import random
import shutil
import statistics
import tempfile
import textwrap
import time
from dataclasses import replace
from pathlib import Path

from draftlight_backend.events import Finished, Round
from draftlight_backend.loading.loader import Loader
from draftlight_backend.requests import LoadOptions, Speculation, Steering
from draftlight_backend.running.prompt_files import prompts_folder
from draftlight_backend.serving.line import Job
from draftlight_backend.serving.worker import Worker
from tests.support.replies import Reply, request

SOURCE = inspect.getsource(textwrap)


def started(model):
    worker = Worker(Loader(LoadOptions(model)), lambda status: None)
    worker.start()
    worker.wait_until_loaded()
    return worker


def answer(worker, asked, k="auto"):
    began = time.perf_counter()
    return Reply(list(worker.events(asked, Steering(Speculation(k))))), time.perf_counter() - began


def chat_of(worker, tokens, question):
    size = 2 * tokens
    while len(worker.whole_prompt(asked := request(f"{SOURCE[:size]}\n\n{question}", 8))) < tokens:
        size += 50
    return replace(asked, logprobs=20, chat_id="chat")


def turns(model):
    worker = started(model)
    long = request("Write a long story about a lighthouse keeper and the winter she spent alone.", 400)
    long = replace(long, messages=chat_of(worker, 2000, long.messages[0].content).messages)
    shorts = [request(f"What is the capital of {land}?", 3) for land in ("France", "Peru", "Kenya")]
    shorts = [replace(each, cache_scope="api") for each in shorts]
    answer(worker, long)
    for _ in range(3):
        texts = [answer(worker, each)[0].text for each in shorts]
        alone, _ = answer(worker, long)
        events, heard, waits = queue.SimpleQueue(), [], []
        worker.submit(Job(long, Steering(Speculation()), events.put))
        is_same = True
        while not heard or not isinstance(heard[-1], Finished):
            heard.append(event := events.get())
            if isinstance(event, Round) and len(waits) < min(event.stats.tokens // 60, len(shorts)):
                reply, seconds = answer(worker, shorts[len(waits)])
                is_same &= reply.text == texts[len(waits)]
                waits.append(round(seconds, 2))
        mixed = Reply(heard)
        share = mixed.stats.decode_tok_s / alone.stats.decode_tok_s
        print(f"waits {waits} s; at {share:.3f} of {alone.stats.decode_tok_s:.1f} tok/s")
        print("same texts:", is_same and mixed.text == alone.text)


def first_reply(model, results):
    worker = started(model)
    reply, _ = answer(worker, chat_of(worker, 2000, "What does this code do?"))
    worker.close(60)
    results.put(
        (reply.stats.first_token_s, reply.events[0].cached, [token.logprobs for token in reply.tokens])
    )


def in_new_process(model, is_killed=lambda: False):
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    process = context.Process(target=first_reply, args=(model, results))
    process.start()
    while process.is_alive() and not is_killed():
        process.join(0.001)
    process.kill()
    return results.get() if process.exitcode == 0 else None


def restart(model):
    for _ in range(2):
        shutil.rmtree(prompts_folder(), ignore_errors=True)
        (cold_s, _, cold), (warm_s, cached, warm) = in_new_process(model), in_new_process(model)
        print(f"cold {cold_s:.2f} s, then {warm_s:.2f} s with {cached} cached; same bits: {warm == cold}")


def kills(model):
    """Each start loses some files, and is killed while it writes them again."""
    shutil.rmtree(prompts_folder(), ignore_errors=True)
    cold = in_new_process(model)[2]
    checker, chance, same, unfinished = started(model), random.Random(0), 0, 0
    asked = chat_of(checker, 2000, "What does this code do?")
    for _ in range(20):
        for path in sorted(prompts_folder().glob("*/*"), key=os.path.getmtime)[: chance.randint(2, 6)]:
            path.unlink()
        assert not in_new_process(model, lambda: any(prompts_folder().glob("*/*.unfinished")))
        unfinished += any(prompts_folder().glob("*/*.unfinished"))
        checker.with_models(lambda engine: engine.pair.invalidate_caches(), Steering(Speculation()))
        same += [token.logprobs for token in answer(checker, asked)[0].tokens] == cold
        checker.with_models(lambda engine: None, Steering(Speculation()))
    print(f"{same} of 20 gave the cold start's bits; {unfinished} kills left a file half written")


def rewrite(model):
    worker = started(model)
    for name, old, new in (("bisect", "insort_right", "insert_after"), ("colorsys", "ONE_THIRD", "THIRD")):
        lines = "".join(Path(__import__(name).__file__).read_text().splitlines(keepends=True)[:100])
        asked = request(f"```python\n{lines}```\n\nRename {old} to {new}. Give the whole file again.", 1400)
        replies = [answer(worker, asked, k)[0] for k in ("auto", 0, "auto")]
        speeds = [reply.stats.decode_tok_s for reply in replies]
        print(
            f"{name}: {replies[1].stats.tokens} tokens, {replies[1].text.count(chr(10))} lines, changed: "
            f"{new in replies[1].text}, same text: {len({reply.text for reply in replies}) == 1}, "
            f"{statistics.mean(speeds[::2]) / speeds[1]:.2f}x of {speeds[1]:.1f} tok/s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="+", choices=["turns", "restart", "kills", "rewrite"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    flags = parser.parse_args()
    os.environ.setdefault("DRAFTLIGHT_HOME", tempfile.mkdtemp())
    for part in flags.parts:
        globals()[part](flags.model)
