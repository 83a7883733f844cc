"""What a split costs and gains, without a card. Keep the machine otherwise quiet.

handoffs MODEL   with both sides on the CPU kernels: whether the bits are equal, and the time against whole
skew MODEL       the share of a mixture's picks that a cache serves, once other prompts have filled it
host             the planner's prediction of the CPU's share, against that share timed at real shapes
plans            the predictions for a 27B dense model and a 35B mixture at 4 bits, on four cards
"""

import argparse
import json
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from draftlight.commands.text_input import read_tasks
from draftlight_assets import FOLDER
from draftlight_backend.backends.interface import AS_STORED, Amount, NetworkPlan
from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.loading.networks import ModelToLoad, load_step
from draftlight_backend.loading.speed_trial import HostTrial
from draftlight_backend.machine.findings import Findings
from draftlight_backend.machine.host import HostMemory, automatic_threads
from draftlight_backend.machine.timing import time_in_turns
from draftlight_backend.measure.assumed_card import assumed_machine
from draftlight_backend.planning.budget import Setting
from draftlight_backend.planning.forecast import SKEW, HostRates
from draftlight_backend.planning.plan import Plan, split_in_words
from draftlight_backend.planning.split import Split
from draftlight_backend.requests import LoadOptions
from draftlight_backend.steps.interface import Pass
from draftlight_backend.steps.offload import Offload
from draftlight_backend.steps.step import Step
from draftlight_models.config.usual_storage import stored_as, usual_matrices
from draftlight_models.hub.catalog import MODELS
from draftlight_models.progress import ignore_progress
from draftlight_models.weights.random import RandomWeights
from tests.backend.running.test_split import logits_through_chats
from tests.support.replies import load, reply
from tests.support.splits import force_split

LARGE = {"Qwen/Qwen3.8-27B": 4, "Qwen/Qwen3.5-35B-A3B": 4}  # each with the layers that are timed
FILE_TYPE = "Q4_K_M"


def show(**figures):
    print(json.dumps(figures, default=str), flush=True)


def load_split(model, split):
    with pytest.MonkeyPatch.context() as patch:
        force_split(patch, split)
        return load(model, context=2048)


def on_the_same_weights(pair, split):
    """Two loads of one model can differ by a fifth in speed, by the memory that each is given."""
    network = pair.target.step.network
    backend = pair.fast_paths.plan.backend
    plan = Plan(backend, None, 1, "", split=split, host=backend, other_cards=[backend])
    kernels = partial(backend.kernels, NetworkPlan(network.spec, "int8"))
    offload = Offload(kernels(), is_pinned=False)
    stages = []
    for _, layers in plan.stages(len(network.layers)):
        part = replace(
            network,
            kernels=kernels(),
            layers=network.layers[layers.start : layers.stop],
            first_layer=layers.start,
        )
        stages.append(backend.stage(offload.attach(part, split.offloaded, split.cached), 2048))
    return Step(stages, 2048, offload=offload)


def handoffs(model, _):
    whole = load(model, context=2048)
    expected = logits_through_chats(whole)
    spec = whole.pair.target.step.network.spec
    count = len(spec.layers)
    splits = [Split((0,), range(count)), Split((count // 2,)), Split((1, count - 1), range(3, count // 2))]
    if spec.experts:
        splits.append(Split((0,), range(count), spec.experts.count // 2))
    for split in splits:
        engine = load_split(model, split)
        is_same = torch.equal(logits_through_chats(engine), expected)
        steps = [whole.pair.target.step, on_the_same_weights(whole.pair, split)]
        ratios = []
        for token in range(100):
            forward = Pass(torch.tensor([1000 + token]), 64, 1)
            order = -1 if token % 2 else 1
            ([one], [other]) = time_in_turns(
                [partial(each, forward) for each in steps[::order]], steps[0].device, 1
            )
            ratios.append((other / one) ** order)
        show(split=split, same_bits=is_same, time=round(statistics.median(ratios), 3))


def skew(model, prompts):
    count = len(load(model, context=2048).pair.target.step.network.spec.layers)
    engine = load_split(model, Split((0,), range(count)))
    parts = engine.pair.target.step.offload.parts.values()
    uses = []
    for task in read_tasks(prompts):
        reply(engine, task.prompt, limit=1)  # so that the reply's own picks are counted, and not its prompt's
        before = np.array([part.uses for part in parts])
        reply(engine, task.prompt, limit=64)
        uses.append(np.array([part.uses for part in parts]) - before)
    for share in (0.125, 0.25, 0.5, 0.75):
        hits = 0
        for own in uses:
            cached = np.argsort(own - sum(uses), axis=1)[:, : int(share * own.shape[1])]
            hits += np.take_along_axis(own, cached, 1).sum()
        show(cached=share, served=round(float(hits / np.sum(uses)), 2), assumed=round(share**SKEW, 2))


def over_timed(step, rates, amount, rows):
    """Random tokens overlap otherwise than a text's, so the prediction is told how many experts ran."""
    experts = step.network.spec.experts
    parts = step.offload.parts.values() if experts else ()
    for part in parts:
        part.uses[:] = 0
    step(Pass(torch.randint(step.vocab_rows, [rows]), 0, rows))
    if not experts:
        return rates.seconds(amount, rows) / step.host_s
    share = float(np.mean([part.uses > 0 for part in parts]))
    return rates.expert_seconds(amount, share, rows * experts.active / experts.count) / step.host_s


def host(*_):
    torch.set_num_threads(1)  # as a load does, since PyTorch's idle threads spin
    backend = NativeBackend(automatic_threads())
    for name, count in [*LARGE.items()] * 3:  # each load has its own luck with memory
        spec = replace(MODELS[name].spec, layers=MODELS[name].spec.layers[:count], vocab_rows=4096)
        weights = RandomWeights(backend.device.place, usual_matrices(spec, FILE_TYPE))
        spec = stored_as(spec, FILE_TYPE)
        plan = Plan(backend, Setting(AS_STORED, 64), 1, "", split=Split((0,), range(count)), host=backend)
        step = load_step(ModelToLoad(name, spec, weights), 64, None, plan, Findings(), ignore_progress)
        amount = Amount(
            *map(
                sum,
                zip(*(each for _, each in backend.layer_amounts(NetworkPlan(spec, AS_STORED))), strict=True),
            )
        )
        ratios = {rows: [] for rows in (1, 4, 9)}
        trial = HostTrial(backend)
        for _ in range(30):  # the machine's speed drifts, so the trial and the passes take turns
            dense, experts, *weight_s = trial.measure(repeats=1)
            for rows, own in ratios.items():
                own.append(over_timed(step, HostRates(dense, experts, weight_s), amount, rows))
        show(
            model=name,
            predicted_over_timed={rows: round(statistics.median(own), 2) for rows, own in ratios.items()},
        )


def plans(*_):
    for name in LARGE:
        for gigabytes in (8, 12, 16, 24):
            machine = replace(
                assumed_machine(LoadOptions(), gigabytes), memory=HostMemory(32 << 30, 32 << 30)
            )
            fit = machine.fit([stored_as(MODELS[name].spec, FILE_TYPE)])
            show(
                model=name,
                card=gigabytes,
                context=fit.setting.context,
                mtp=fit.specs[0].mtp_layers,
                split=split_in_words(fit),
                **fit.forecast._asdict(),
            )
    show(host=machine.helpers.rates.host)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["handoffs", "skew", "host", "plans"])
    parser.add_argument("model", nargs="?")
    parser.add_argument("--prompts", type=Path, default=FOLDER / "prompts/bench_prompts.jsonl")
    flags = parser.parse_args()
    with torch.inference_mode():
        globals()[flags.what](flags.model, flags.prompts)
