"""The whole GPU path in bfloat16, from the self-check to a reply, on an emulated sm_86."""

from copy import copy
from dataclasses import replace

import pytest
import torch

from draftlight_backend.events import Round
from draftlight_backend.loading.pipeline import load_engine, load_random_pair
from draftlight_backend.loading.probe import probe_machine
from draftlight_backend.machine.findings import FastPath
from draftlight_backend.planning.split import Split
from draftlight_backend.requests import LoadOptions, Sampling, Speculation, Steering
from draftlight_backend.running import expert_cache, tuning
from draftlight_backend.running.runner import Runner
from draftlight_backend.speculation.decode import decode
from draftlight_backend.speculation.outcome import Outcome
from draftlight_backend.structure import Structure
from draftlight_models.config.shapes import FILE_TYPES
from draftlight_models.kernels.gpu.quantised import QuantisedKernels
from draftlight_models.progress import ignore_progress
from tests.backend.running import test_images
from tests.support.card.driver import emulated, emulated_gpu
from tests.support.drafters import KINDS
from tests.support.families import FAMILIES, write_family
from tests.support.replies import Reply, always_branching, request
from tests.support.schemas import WHOLE, record
from tests.support.seeing import write_seer
from tests.support.splits import force_split

pytest.importorskip("triton")

LIMIT = 0.15  # of the logits' spread, as for the quantised paths in test_families.py
PROMPT = "the lazy dog jumps over the fox, " * 5  # too long for the direct matmul, and for any window
# CI runs one of each kind of layer, drafter and matrix.
IN_CI = {"qwen2": "int8", "qwen3.5": "none", "gemma4-e": "int4", "mtp": "none", "assistant-clusters": "int4"}
IN_CI |= {"Q4_K_M": "auto", "gpt-oss": "int8", "dflash2": "int8"}


def cases(names, quant):
    return [
        (name, IN_CI[name]) if name in IN_CI else pytest.param(name, quant, marks=pytest.mark.thorough)
        for name in names
    ]


@pytest.fixture(scope="module")
def gpu():
    with emulated(86) as card, pytest.MonkeyPatch.context() as patch:
        capture = emulated_gpu(patch)
        machine = probe_machine(LoadOptions(device="cpu"))
        yield card, capture, lambda **options: replace(machine, options=replace(machine.options, **options))


def load(gpu, target, draft, quant, cache_quant="auto", context=320):
    options = {"model": str(target), "draft_model": draft and str(draft), "load_draft": bool(draft)}
    machine = gpu[2](quant=quant, context=context, **options)
    machine = replace(machine, backends=[copy(machine.backends[0])])
    machine.backends[0].cache_quant = cache_quant
    engine = load_engine(machine.options, machine=machine)
    assert ("int8 cache" in engine.info.path) == (cache_quant == "int8")
    assert engine.info.path.endswith("Triton kernels, CUDA graphs")
    assert [each for each in engine.info.notices if "the most that the model allows" not in each] == []
    return engine


@torch.inference_mode()
def error_of(pair, prompt, ids, logprobs):
    """Sets a reply's log-probabilities against a cold pass of PyTorch, which overwrites the cache."""
    target = pair.target
    plain = Runner(target.step.on_reference_kernels(), target.context, target.vocabulary)
    expected = plain.score(prompt + ids[:-1], len(ids)).logits.log_softmax(-1)
    likeliest = expected.topk(len(logprobs[0]) - 1).values
    errors = torch.tensor(logprobs) - torch.cat(
        [expected.gather(1, torch.tensor(ids)[:, None]), likeliest], 1
    )
    return float(errors.square().mean(1).sqrt().max() / expected.std())


def chat(engine, prompt, k, drafter="auto", limit=12, **fields):
    asked = replace(request(prompt, limit, trace=True), logprobs=4, **fields)
    result = Reply(list(engine.reply(asked, Steering(Speculation(k, drafter)))))
    assert result.notices == []
    return result


def assert_right(engine, *replies):
    for each in replies:
        logprobs = [[entry.value for entry in token.logprobs] for token in each.tokens]
        assert error_of(engine.pair, each.prompt_ids, each.ids, logprobs) < LIMIT


def drafters_in(result):
    return {event.drafter for event in result.events if isinstance(event, Round) and event.drafted}


@pytest.mark.parametrize(("family", "quant"), cases(FAMILIES, "int8"))
def test_a_family_chats_plainly_with_trees_under_a_grammar_and_after_a_switch(
    gpu, tmp_path, monkeypatch, family, quant
):
    card, capture, _ = gpu
    target, draft = (write_family(tmp_path / f"{noise}", family, noise=noise) for noise in (0, 0.2))
    engine = load(gpu, target, draft, quant, "int8" if family == "gemma4-e" else "auto")
    compiled, captured = set(card.launches), capture.captures
    moves = []
    commit = engine.pair.target.step.commit
    monkeypatch.setattr(
        engine.pair.target.step, "commit", lambda *both: moves.append(both[1]) or commit(*both)
    )

    plain = chat(engine, PROMPT, 0, limit=4)
    own = tuple(chat(engine, "a b", 0, limit=6).ids)
    copied = chat(engine, "a b", 4, "lookup", limit=6, suggested=own)
    shaped = chat(engine, [], 3, "model", limit=8, raw_prompt="one", structure=Structure(record(age=WHOLE)))
    always_branching(monkeypatch, k=2, most_nodes=6)
    branched = chat(engine, PROMPT, "auto", limit=24)

    assert "lookup" in drafters_in(copied) and shaped.text.lstrip().startswith("{")
    assert branched.events[0].cached > 32 and any(list(path) != list(range(len(path))) for path in moves)
    assert set(card.launches) == compiled and capture.captures - captured <= 8
    assert_right(engine, plain, copied, shaped, branched)


@pytest.mark.parametrize(("kind", "quant"), cases(KINDS, "int8"))
def test_a_trained_drafter_drafts_in_graphs_of_our_own_kernels(gpu, tmp_path, kind, quant):
    card = gpu[0]
    engine = load(gpu, *KINDS[kind][0](tmp_path), quant)
    drafter = engine.pair.drafters[-1]
    compiled = set(card.launches)
    result = chat(engine, PROMPT, 3, "mtp" if kind == "mtp" else "model", limit=6)
    assert drafters_in(result) == {drafter.name} and set(card.launches) == compiled
    assert_right(engine, result)

    card.launches.clear()
    with torch.inference_mode():
        drafter.step.executors = drafter.step.new_executors(None)
        drafter.measure_costs()
    assert "attend_to_split" in {kernel.name for kernel in card.launches}


@pytest.mark.parametrize(("file_type", "quant"), cases(FILE_TYPES, "auto"))
def test_a_files_own_blocks_run(gpu, file_type, quant):
    pair = load_random_pair("tiny", gpu[2](quant=quant, context=64), ignore_progress, file_type=file_type)
    paths = pair.fast_paths
    assert paths.plan.precision == file_type and {FastPath.TRITON, FastPath.GRAPHS} <= paths.active
    prompt = list(range(40))
    with torch.inference_mode():
        events = decode(pair, prompt, 6, Sampling(0), Steering(Speculation(3, "model")), logprobs=4)
        rounds = [event.judgement for event in events if isinstance(event, Outcome)]
    ids = [token for each in rounds for token in each.committed]
    logprobs = [[value for _, value in top] for each in rounds for top in each.logprobs]
    assert error_of(pair, prompt, ids, logprobs) < LIMIT


@pytest.mark.parametrize(
    ("family", "split"),
    [
        ("qwen2", Split((1,), range(1, 2))),
        ("gpt-oss", Split((0,), range(2), 2)),
        *(
            pytest.param(*each, marks=pytest.mark.thorough)
            for each in (
                ("gemma3", Split((0,), range(3))),
                ("gemma4", Split((1, 2), range(1, 3))),
                ("granite-moe", Split((1,), range(1, 2), 1)),
                ("qwen3.5-moe", Split((0,), range(2))),
                ("gemma4-moe", Split((0,), range(2), 3)),
            )
        ),
    ],
)
def test_a_split_model_gives_the_references_greedy_text(gpu, tmp_path, monkeypatch, family, split):
    """The reference is a cold pass of PyTorch. A token may differ only at a near tie, as rounding does."""
    target, draft = (write_family(tmp_path / f"{noise}", family, noise=noise) for noise in (0, 0.2))
    force_split(monkeypatch, split)
    monkeypatch.setattr(tuning, "least_seconds", lambda works, *_, **__: [1] * len(works))
    monkeypatch.setattr(expert_cache, "ROUNDS_BETWEEN_UPDATES", 3)
    machine = gpu[2](quant="int8", context=320, model=str(target), draft_model=str(draft))
    engine = load_engine(machine.options, machine=machine)
    step = engine.pair.target.step
    assert {FastPath.TRITON, FastPath.GRAPHS} <= engine.pair.fast_paths.active
    assert (FastPath.STREAMING in engine.pair.fast_paths.active) == (not split.cuts[0])
    part = step.offload.parts[split.offloaded[0]]
    borrowed, swaps = [], []
    monkeypatch.setattr(QuantisedKernels, "borrow", noting(QuantisedKernels.borrow, borrowed))
    if split.cached:
        monkeypatch.setattr(type(part), "swap_in", noting(type(part).swap_in, swaps))

    replies = [chat(engine, "a b", 3, "model", limit=6)]
    assert len(borrowed) == 3 * len(swaps)  # a round brings no weights, though a change of the cache does
    replies.append(chat(engine, PROMPT, 0, limit=3))
    assert (len(borrowed) > 3 * len(swaps)) == (not split.cuts[0])
    always_branching(monkeypatch, k=2, most_nodes=6)
    replies += [chat(engine, prompt, "auto", limit=8) for prompt in ("a b", PROMPT + "dog")]
    assert replies[-1].events[0].cached > 32 and bool(swaps) == bool(split.cached)
    assert any(0 < each.stats.accepted < each.stats.drafted for each in replies)

    assert_right(engine, *replies)
    reference = Runner(step.on_reference_kernels(), 320, engine.pair.target.vocabulary)
    for each in replies:
        with torch.inference_mode():
            logits = reference.score(each.prompt_ids + each.ids[:-1], len(each.ids)).logits
        gaps = logits.amax(1) - logits[range(len(each.ids)), each.ids]
        assert gaps.max() < LIMIT * logits.std()


def noting(function, calls):
    return lambda *arguments: calls.append(arguments) or function(*arguments)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gemma3", "gemma4-e", "qwen3-vl"])
def test_images_are_read_on_the_triton_kernels(gpu, tmp_path, name):
    folder = write_seer(tmp_path, name)
    engine = load(gpu, folder, None, "none", context=test_images.CONTEXT)
    assert test_images.error_of(engine, folder, name) < LIMIT
