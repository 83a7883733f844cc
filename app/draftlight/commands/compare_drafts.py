"""`draftlight compare-drafts` predicts which drafter, and which k, would be fastest on the user's chats."""

import argparse
import json
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from draftlight.lab.replays import basis, prompt_samples
from draftlight.settings import load_options, reply_settings
from draftlight_backend.loading.loader import Loader
from draftlight_backend.measure.comparison.records import LOOKUP, Ranking, Sample
from draftlight_models.errors import DraftlightError
from draftlight_models.folders import data_folder
from draftlight_models.hub.sources import is_downloaded
from draftlight_models.progress import size_in_words

from .terminal import StatusPrinter, printable
from .text_input import read_tasks


def run(flags: argparse.Namespace) -> None:
    names = [*flags.drafts, *filter(None, [flags.draft_model])]
    for name in names:
        if name != LOOKUP and not is_downloaded(name):
            raise DraftlightError(
                f"{name} is not on this machine. `draftlight models pull` downloads a model."
            )
    prompts = (
        [task.prompt for task in read_tasks(Path(flags.prompts), flags.encoding)] if flags.prompts else []
    )
    settings = reply_settings(flags)
    status = StatusPrinter(sys.stderr)
    loader = Loader(replace(load_options(flags), draft_model=None, load_draft=False))
    ranking = Ranking()
    try:
        engine = loader.load(None, status.progress)
        status.ready(engine.info)
        samples = [] if prompts else _saved(engine.names[0])
        if not samples and not prompts:
            status.line("This model has no saved replies, so it will answer the benchmark's prompts.")

        from draftlight_backend.measure.comparison.ranking import Comparison  # torch is there by now

        comparison = Comparison(engine, loader.machine_for(None, status.progress), ranking, status.progress)
        comparison.run(samples or prompt_samples(settings, prompts), names)
    finally:
        status.clear()
    print(json.dumps(_as_json(ranking)) if flags.json else printable(_as_text(ranking)), flush=True)


def _saved(model: str) -> list[Sample]:
    path = data_folder() / "chats.sqlite"
    if not path.exists():
        return []
    # These need pydantic, which a comparison on --prompts can do without.
    from draftlight.chats.samples import saved_samples
    from draftlight.chats.storage.store import ChatStore

    with closing(ChatStore(path)) as store:
        return saved_samples(store, model)


def _as_json(ranking: Ranking) -> dict[str, object]:
    drafters = [
        {
            "name": each.name,
            "acceptance": each.best.acceptance,
            "best_k": each.best_k,
            "predicted_speedup": each.best.speedup,
            "auto_speedup": each.auto,
            "auto_speedup_without_trees": each.auto_chains,
            "memory_bytes": each.memory_bytes,
            "by_k": [
                {"k": k, "acceptance": forecast.acceptance, "predicted_speedup": forecast.speedup}
                for k, forecast in each.by_k.items()
            ],
        }
        for each in ranking.drafters
    ]
    return {
        "model": ranking.model,
        "source": "prompts" if ranking.written_replies else "chats",
        "replies": ranking.replies,
        "tokens": ranking.tokens,
        "drafters": drafters,
        "left_out": [{"name": name, "reason": reason} for name, reason in ranking.left_out.items()],
    }


def _as_text(ranking: Ranking) -> str:
    lines = [basis(ranking), "", " auto  fixed k  best k  accepted   memory  drafter"]
    for each in ranking.drafters:
        memory = size_in_words(each.memory_bytes) if each.memory_bytes else "none"
        best = each.best
        speedups = f"{each.auto:4.2f}x{best.speedup:8.2f}x"
        lines.append(f"{speedups}{each.best_k:8}{best.acceptance:10.0%}{memory:>9}  {each.name}")
    left_out = [f"Left out {name}: {reason}" for name, reason in ranking.left_out.items()]
    return "\n".join([*lines, *left_out])
