"""Races every setting that the tuning panel weighs, in turns, beside its prediction for each.

The panel replays the model's replies to the built-in prompts, as it does before any chat is saved.
"""

import argparse
import time
from pathlib import Path

from draftlight.commands.text_input import read_tasks
from draftlight.lab.replays import prompt_samples
from draftlight.settings import ReplySettings
from draftlight_assets import FOLDER
from draftlight_backend.loading.pipeline import load_engine
from draftlight_backend.loading.probe import probe_machine
from draftlight_backend.measure.bench import Run, decode_tok_s
from draftlight_backend.measure.comparison.ranking import Comparison
from draftlight_backend.measure.comparison.records import Ranking, Recommendation
from draftlight_backend.requests import LoadOptions, Speculation, Steering
from draftlight_models.progress import ignore_progress
from tests.support.checkpoints import DEFAULT_MODEL, MEDIUM, SMALL


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--drafts", nargs="+", default=[SMALL, MEDIUM])
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--prompts", type=Path, default=FOLDER / "prompts/bench_prompts.jsonl")
    flags = parser.parse_args()
    machine = probe_machine(LoadOptions(), ignore_progress)
    engines = {name: load_engine(LoadOptions(flags.model, name), machine=machine) for name in flags.drafts}
    engines[None] = engines[flags.drafts[0]]
    settings = ReplySettings({"temperature": flags.temperature})

    began, ranking = time.perf_counter(), Ranking()
    Comparison(engines[None], machine, ranking, ignore_progress).run(prompt_samples(settings), flags.drafts)
    print(f"Tuned on {ranking.tokens} tokens in {time.perf_counter() - began:.0f} s", flush=True)

    plain = Recommendation(None, Speculation(0), 1.0)
    runs = {each: [] for ranked in ranking.drafters for each in [plain, *ranked.candidates()]}
    for number, sample in enumerate(
        prompt_samples(settings, [task.prompt for task in read_tasks(flags.prompts)])
    ):
        for lane in list(runs)[:: -1 if number % 2 else 1]:
            runs[lane].append(Run())
            for event in engines[lane.draft].reply(sample.request, Steering(lane.speculation)):
                runs[lane][-1].receive(event)
    print("predicted  measured")
    for lane, its_runs in runs.items():
        speedup, setting = decode_tok_s(its_runs) / decode_tok_s(runs[plain]), lane.speculation
        name = f"{lane.draft or setting.drafter}, k {setting.k}{', no trees' * (not setting.tree)}"
        name += " (recommended)" * (lane == ranking.recommendation())
        print(f"{lane.speedup:9.2f}{speedup:10.2f}  {name}")


if __name__ == "__main__":
    main()
