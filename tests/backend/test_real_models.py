import pytest
import torch
import transformers

from tests.measure.quality import compare
from tests.support.checkpoints import MEDIUM, SMALL
from tests.support.replies import load, reply

pytestmark = pytest.mark.real

PROMPTS = [
    "Explain in a few sentences why the sky is blue.",
    "Rename x to total in this code:\n\n"
    "def add_up(items):\n    x = 0\n    for item in items:\n        x += item\n    return x",
]
LIMIT = 24
SETTINGS = [(0, "auto"), *((k, drafter) for drafter in ("model", "lookup") for k in (1, 8, "auto"))]


@pytest.fixture(scope="module")
def exact():
    return load(MEDIUM, SMALL, dtype="float32", context=256)


@pytest.fixture(scope="module")
def quantised():
    return load(MEDIUM, SMALL)


@pytest.fixture(scope="module")
def expected():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MEDIUM)
    model = transformers.AutoModelForCausalLM.from_pretrained(MEDIUM, dtype=torch.float32)
    results = {}
    for prompt in PROMPTS:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=LIMIT)[0].tolist()
        results[prompt] = ids[:-1] if ids[-1] == tokenizer.eos_token_id else ids
    return results


@pytest.mark.parametrize(("k", "drafter"), [(0, "auto"), (4, "model"), (8, "lookup")])
def test_greedy_float32_gives_the_ids_of_transformers(exact, expected, k, drafter):
    accepted = 0
    for prompt in PROMPTS:
        result = reply(exact, prompt, k=k, drafter=drafter, limit=LIMIT)
        assert result.prompt_ids + result.ids == expected[prompt]
        accepted += result.stats.accepted
    assert (accepted > 0) == (k > 0)


@pytest.mark.parametrize("prompt", PROMPTS, ids=["prose", "code"])
def test_greedy_int8_is_the_same_with_and_without_speculation(quantised, prompt):
    assert "int8" in quantised.info.path
    texts = {reply(quantised, prompt, k=k, drafter=drafter, limit=LIMIT).text for k, drafter in SETTINGS}
    assert len(texts) == 1


def test_under_the_coupled_rule_a_seed_gives_one_text_whatever_drafts_it():
    engine = load(SMALL, SMALL, quant="int4")
    texts = set()
    accepted = 0
    settings = [(0, "auto"), *((k, drafter) for drafter in ("model", "lookup") for k in (2, 6, "auto"))]
    for seed in range(4):  # the replies must be long enough to reach the code that lookup can copy
        options = {"rule": "coupled", "temperature": 0.8, "seed": seed, "limit": 24}
        replies = [reply(engine, PROMPTS[1], k=k, drafter=drafter, **options) for k, drafter in settings]
        assert all(each.ids == replies[0].ids for each in replies)
        texts.add(replies[0].text)
        accepted += replies[-2].stats.accepted
    assert len(texts) > 2 and accepted > 6


def test_int8_stays_close_to_float32(exact, quantised):
    assert 0 < compare(exact, quantised, PROMPTS, 48)["mean_kl"] < 0.003
