"""Structured output on twenty schemas: its speedup, what the mask costs, and whether samples validate.

Greedy replies at k = 0 and `auto` take turns. The mask's cost is an upper bound: it is the time of all that
the sampler and the grammar do in a round. `--samples 10` validates 200 sampled replies instead.

    python -m tests.measure.structured_output
"""

import argparse
import json
import time
from collections import Counter

import jsonschema

from draftlight import Engine, Finished, Round
from draftlight_backend.sampling.constraint import Constraint
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.speculation import decode
from tests.support.schemas import SCHEMAS

SAMPLING = [
    *((Sampler, name) for name in ("judge", "draw_draft_token", "draft_forced_token", "can_go_on")),
    (Constraint, "advance"),
    (decode, "fitted_to_grammar"),
]


def time_sampling(spent):
    def timed(function):
        def call(*arguments):
            began = time.perf_counter()
            result = function(*arguments)
            spent["sampling_s"] += time.perf_counter() - began
            return result

        return call

    for owner, name in SAMPLING:
        setattr(owner, name, timed(getattr(owner, name)))


def answer(engine, name, **options):
    """Gives the text, why it ended, and its figures."""
    prompt, schema = SCHEMAS[name]
    events = engine.reply(f"{prompt} Answer in JSON.", schema=schema, thinking=False, **options)
    events = [each for each in events if isinstance(each, Round | Finished)]
    stats = events[-1].stats
    sums = {"tokens": stats.decoded, "seconds": stats.decode_s, "rounds": stats.rounds}
    return "".join(token.text for each in events for token in each.tokens), events[-1].reason, sums


def compare(engine, limit):
    spent, totals, num_same = Counter(), {0: Counter(), "auto": Counter()}, 0
    time_sampling(spent)
    for number, name in enumerate(SCHEMAS):
        texts, seconds = {}, {}
        for k in list(totals)[:: -1 if number % 2 else 1]:
            spent.clear()
            texts[k], _, sums = answer(engine, name, k=k, temperature=0, max_tokens=limit)
            totals[k].update(spent, **sums)
            seconds[k] = sums["seconds"]
        num_same += texts[0] == texts["auto"]
        print(f"{name:12} {seconds[0] / seconds['auto']:.2f}x  {texts['auto'][:150]}", flush=True)
    for k, sums in totals.items():
        print(
            f"k = {k}: {sums['tokens'] / sums['seconds']:.1f} tok/s, "
            f"{sums['tokens'] / sums['rounds']:.2f} tokens a pass, "
            f"and sampling with the mask takes {sums['sampling_s'] / sums['seconds']:.1%} of a round"
        )
    speedup = totals[0]["seconds"] / totals["auto"]["seconds"]
    print(f"speedup {speedup:.2f}x; the same text for {num_same} of {len(SCHEMAS)} schemas")


def validate(engine, limit, samples):
    endings = Counter()
    for name, (_, schema) in SCHEMAS.items():
        checker = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        for _ in range(samples):
            text, reason, _ = answer(engine, name, temperature=1, max_tokens=limit)
            if reason == "stop":
                reason = "valid" if checker.is_valid(json.loads(text)) else "INVALID"
            if reason != "valid":
                print(name, reason, text, flush=True)
            endings[reason] += 1
    print(dict(endings))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", default="{}", help="the JSON of Engine's keywords")
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--samples", type=int, help="for each schema")
    flags = parser.parse_args()
    with Engine(**json.loads(flags.load)) as loaded:
        list(loaded.reply("Tell me about lighthouses.", max_tokens=48))  # for `auto` to learn its costs
        if flags.samples:
            validate(loaded, flags.max_tokens, flags.samples)
        else:
            compare(loaded, flags.max_tokens)
