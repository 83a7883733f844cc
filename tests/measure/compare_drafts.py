"""Holds `compare-drafts` against races: its time against theirs, and its predictions against their results.

    python -m tests.measure.compare_drafts [--temperature 0.7] [--replies 20] [--tokens 48]

The chats are the benchmark's prompts, each with one follow-up. Every drafter is then raced on every reply
at its predicted best k, from a cold cache, as Race does. The races share one plain lane, which flatters them.
"""

import argparse
import time
from dataclasses import replace

from draftlight.chats.records import ChatRecord, Turn
from draftlight.chats.samples import saved_samples
from draftlight.chats.storage.store import ChatStore
from draftlight.lab.replays import prompt_samples
from draftlight.settings import ReplySettings
from draftlight_backend.events import Finished, Round
from draftlight_backend.loading.pipeline import load_engine
from draftlight_backend.loading.probe import probe_machine
from draftlight_backend.measure.bench import Run, decode_tok_s
from draftlight_backend.measure.comparison.ranking import Comparison
from draftlight_backend.measure.comparison.records import LOOKUP, Ranking
from draftlight_backend.requests import LoadOptions, Speculation, Steering
from draftlight_models.progress import ignore_progress
from draftlight_models.text.message import Message

SMOLLM2 = "HuggingFaceTB/SmolLM2-{}-Instruct"
FOLLOW_UP = "Explain that in more detail."


def write_chats(engine, settings, num_replies):
    store = ChatStore(None)
    for sample in prompt_samples(settings)[: num_replies // 2]:
        chat, messages = ChatRecord("A chat"), []
        for text in (sample.request.messages[-1].content, FOLLOW_UP):
            turn = Turn(text, chat.leaf, model=engine.names[0], settings=vars(settings), ending="stop")
            messages.append(Message("user", text))
            for event in engine.reply(
                replace(settings.request(messages), trace=True), Steering(Speculation())
            ):
                turn.tokens += event.tokens if isinstance(event, Round | Finished) else ()
            messages.append(Message("assistant", turn.answer()))
            chat.turns[turn.id], chat.leaf = turn, turn.id
        store.add_whole(chat)
    return store


def race(lanes, samples, num_tokens):
    runs = {name: [] for name in lanes}
    for number, sample in enumerate(samples):
        for name in list(lanes)[:: -1 if number % 2 else 1]:
            engine, speculation = lanes[name]
            runs[name].append(Run())
            request = replace(sample.request, cold=True, max_tokens=num_tokens)
            for event in engine.reply(request, Steering(speculation)):
                runs[name][-1].receive(event)
    return runs


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=SMOLLM2.format("1.7B"))
    parser.add_argument("--drafts", nargs="+", default=[SMOLLM2.format("135M"), SMOLLM2.format("360M")])
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--replies", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=48)
    flags = parser.parse_args()
    machine = probe_machine(LoadOptions(), ignore_progress)
    engines = {name: load_engine(LoadOptions(flags.model, name), machine=machine) for name in flags.drafts}
    engine = engines[flags.drafts[0]]
    settings = ReplySettings({"temperature": flags.temperature}, max_tokens=flags.tokens)
    store = write_chats(engine, settings, flags.replies)

    began = time.perf_counter()
    samples = saved_samples(store, flags.model)
    Comparison(engine, machine, ranking := Ranking(), ignore_progress).run(samples, flags.drafts)
    comparing_s = time.perf_counter() - began
    print(
        f"Compared on {ranking.replies} replies, {ranking.tokens} tokens, in {comparing_s:.1f} s", flush=True
    )

    lanes = {"plain": (engine, Speculation(0))}
    for each in ranking.drafters:
        drafter = LOOKUP if each.name == LOOKUP else "model"
        lanes[each.name] = (engines.get(each.name, engine), Speculation(each.best_k, drafter))
    began = time.perf_counter()
    runs = race(lanes, samples, flags.tokens)
    racing_s = time.perf_counter() - began
    print(f"Raced in {racing_s:.1f} s: comparing took {comparing_s / racing_s:.1%} of that")
    print("  k  speedup: predicted measured error  acceptance: predicted measured")
    for each in ranking.drafters:
        stats = [run.stats for run in runs[each.name]]
        speedup = decode_tok_s(runs[each.name]) / decode_tok_s(runs["plain"])
        acceptance = sum(one.accepted for one in stats) / max(sum(one.drafted for one in stats), 1)
        print(
            f"{each.best_k:3}{each.best.speedup:20.2f}{speedup:9.2f}{each.best.speedup / speedup - 1:+6.0%}"
            f"{each.best.acceptance:23.1%}{acceptance:9.1%}  {each.name}"
        )


if __name__ == "__main__":
    main()
