"""Rings, recurrent states and saved chats give a cold start's logits, and spare most of the reading."""

import random

import pytest
import torch

from draftlight_backend.machine.host import BUDGET_VARIABLE
from draftlight_backend.running import prompt_cache, runner
from draftlight_backend.steps.interface import ROOT
from draftlight_models.errors import DraftlightError
from tests.support.checkpoints import write_checkpoint
from tests.support.families import GEMMA3, GEMMA4_E, QWEN35
from tests.support.pretend_gpu import pretend_gpu
from tests.support.replies import load

MODELS = {
    "llama": {},
    "gemma3": GEMMA3,
    "gemma4": GEMMA4_E | {"vocab_size_per_layer_input": 300},
    "qwen3.5": QWEN35,
}
TOLERANCES = {"native": 0, "eager": 2e-3, "static": 2e-3}
CONTEXT = 500


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), **MODELS[request.param])


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield


def target_of(model, step="native"):
    return load(model, quant="int8" if step == "native" else "none", context=CONTEXT, threads=1).pair.target


def words(chance, count):
    return chance.choices(range(256), k=count)


def play_round(target, tokens, chance):
    """Scores a tree or drafts a chain token by token, keeps some of it, and gives the longer chat."""
    draft = words(chance, chance.randint(1, 8))
    if chance.random() < 0.3:
        target.score(tokens)
        for token in draft:
            target.score_next(torch.tensor([token]))
        path = range(chance.randint(0, len(draft)))
    else:
        parents = [chance.randrange(max(node - 3, ROOT), node) for node in range(len(draft))]
        target.score(tokens, draft=torch.tensor(draft), parents=parents)
        path = [chance.randrange(ROOT, len(draft))]
        while path[0] != ROOT:
            path.insert(0, parents[path[0]])
        path = path[1:]
    accepted = [draft[node] for node in path]
    target.commit(accepted, path)
    return [*tokens, *accepted, *words(chance, 1)]


def rows_read(target, tokens):
    promised = target.num_uncached(tokens)
    starts = list(target.prefill(tokens))
    read = len(tokens) - starts[0] if starts else 1
    assert read == max(promised, 1)
    return read


def reply(target, prompt, chance, rounds):
    """Gives the prompt's cost, and the chat with its reply."""
    read = rows_read(target, prompt)
    for _ in range(rounds):
        prompt = play_round(target, prompt, chance)
    return read, prompt


@pytest.mark.parametrize(
    ("step", "seed", "gigabytes"),
    [
        ("native", 0, 1),
        ("native", 1, 1),
        ("native", 2, 2e-4),
        ("native", 3, 0),
        ("eager", 4, 1),
        ("static", 5, 1),
    ],
)
def test_any_mix_of_rejections_trees_stops_edits_and_switches_equals_a_cold_start(
    model, monkeypatch, step, seed, gigabytes
):
    monkeypatch.setenv(BUDGET_VARIABLE, str(gigabytes))
    monkeypatch.setattr(runner, "CHECKPOINT_SPACING", 100)
    monkeypatch.setattr(prompt_cache, "MOST_CHECKPOINTS", 4)
    cold = target_of(model, step)
    if step == "static":
        pretend_gpu(monkeypatch)
    target = target_of(model, step)
    chance = random.Random(seed)
    system = words(chance, 45)
    chats = [system + words(chance, 150), system + words(chance, 20), words(chance, 70)]
    for _ in range(120 if step == "native" else 30):
        index = chance.randrange(len(chats))
        tokens = chats[index]
        if len(tokens) > CONTEXT - 200 or chance.random() < 0.2:  # an edit
            tokens = tokens[: chance.randrange(len(tokens))]
        elif chance.random() < 0.4:  # the template drops the last tokens, or a stop string cuts them off
            tokens = tokens[: -chance.randint(1, 20)]
        tokens = tokens + words(chance, chance.choice([1, 1, 5, 40, 130]))
        if chance.random() < 0.15:  # a stop while the prompt is read
            list(zip(range(2), target.prefill(tokens), strict=False))
            continue
        _, tokens = reply(target, tokens, chance, chance.randint(0, 5))
        chats[index] = tokens
        cold.invalidate()
        difference = target.score(tokens).logits - cold.score(tokens).logits
        assert difference.abs().max() <= TOLERANCES[step]
        checkpoint_bytes = sum(t.nbytes for t in target.step.cache.save_checkpoint(len(tokens)).tensors)
        assert target.prompt_cache.held_bytes() <= max(gigabytes * 1e9, 9 * checkpoint_bytes)


def test_chats_that_take_turns_read_only_what_is_new(model):
    target, chance = target_of(model), random.Random(0)
    chats = [words(chance, 150) for _ in range(3)]
    for turn in range(3):
        for index, prompt in enumerate(chats):
            read, written = reply(target, prompt, chance, 6)
            assert read == (40 if turn else 150) or (turn and index == 0 and read == 11)
            # One template keeps the reply as it was written. The others drop its reasoning and opening tag.
            chats[index] = written + words(chance, 10) if index == 0 else prompt[:-4] + words(chance, 40)
            reply(target, words(chance, 60), chance, 1)  # a request for a title


def test_one_scope_learns_nothing_of_another_and_costs_it_nothing(model):
    target, chance = target_of(model), random.Random(0)
    long, short = words(chance, 150), words(chance, 20)
    for secret in (long, short):
        target.enter_scope("app")
        rows_read(target, secret)
        target.enter_scope("api")
        assert rows_read(target, [*secret, 1, 2]) == len(secret) + 2
    for scope in ("app", "api"):
        target.enter_scope(scope)
        assert rows_read(target, [*long, 1, 2, 3]) <= 4


def test_a_regenerated_reply_reads_nothing_and_an_edit_starts_from_the_turn_before(model):
    target, chance = target_of(model), random.Random(0)
    _, first_turn = reply(target, words(chance, 120), chance, 40)
    prompt = first_turn + words(chance, 60)
    reply(target, prompt, chance, 30)
    assert reply(target, prompt, chance, 30)[0] == 1
    assert rows_read(target, first_turn + words(chance, 30)) <= 31


def test_the_least_recently_used_chat_goes_first(pair, monkeypatch):
    chance = random.Random(0)
    chats = [words(chance, 97) for _ in range(4)]
    size = target_of(pair[0]).step.cache.segment_bytes(0, 96)
    monkeypatch.setenv(BUDGET_VARIABLE, str(2.5 * size / 1e9))
    target = target_of(pair[0])
    for tokens in chats:
        rows_read(target, tokens)
    assert [target.num_uncached(tokens) for tokens in chats] == [97, 1, 1, 1]
    assert target.prompt_cache.held_bytes() == 2 * size
    target.invalidate()
    assert target.num_uncached(chats[2]) == 97 and target.prompt_cache.held_bytes() == 0


def test_a_pass_that_fails_leaves_nothing_to_trust(pair):
    target = target_of(pair[0])
    target.score([1, 2, 3])
    with pytest.raises(ValueError):
        target.score([1, 2, 3, -1])
    assert target.num_uncached([1, 2, 3]) == 3


def test_a_windowed_layer_keeps_little_more_than_its_window(tmp_path):
    write_checkpoint(tmp_path, **GEMMA3 | {"sliding_window": 512, "max_position_embeddings": 16384})
    windowed, whole, *_ = load(tmp_path, quant="none", context=16384).pair.target.step.cache.layers
    assert windowed.keys.shape[1] < 1.2 * 512 and whole.keys.shape[1] >= 16384


@pytest.mark.parametrize("value", ["lots", "-1", "nan", "2GB"])
def test_a_budget_that_is_no_number_is_named(pair, monkeypatch, value):
    monkeypatch.setenv(BUDGET_VARIABLE, value)
    with pytest.raises(DraftlightError, match=BUDGET_VARIABLE):
        load(pair[0])
