import json

import pytest

from draftlight_backend.requests import LoadOptions
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.cpu import build
from tests.support.checkpoints import write_checkpoint, write_json
from tests.support.replies import load, reply


def test_the_cpu_default_is_int8_and_a_dtype_means_unquantised(pair):
    assert "int8" in load(*pair).info.path
    assert load(*pair).info.notices == ()
    halved = load(*pair, dtype="bfloat16")
    assert "bfloat16, eager" in halved.info.path
    assert len(reply(halved, k=3, limit=9).ids) == 9


def test_without_any_compiler_it_runs_unquantised_and_says_why(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTLIGHT_HOME", str(tmp_path))
    monkeypatch.setattr(build, "compilers", list)
    engine = load(*pair)
    assert "float32" in engine.info.path and "no C compiler" in engine.info.notices[0]


def test_a_shape_the_kernels_cannot_run_falls_back_and_says_why(tmp_path):
    engine = load(write_checkpoint(tmp_path, intermediate_size=100))
    assert "intermediate size, 100" in engine.info.notices[0]
    assert len(reply(engine, limit=4).ids) == 4


def test_options_that_cannot_be_honoured_are_reported(pair):
    notices = " ".join(load(pair[0], load_draft=True, compile=True, context=9999).info.notices)
    assert "Running uncompiled" in notices and "512 tokens" in notices and "context lookup" in notices


def test_a_draft_with_two_tokens_swapped_counts_as_having_another_vocabulary(pair, tmp_path):
    path = write_checkpoint(tmp_path) / "tokenizer.json"
    content = json.loads(path.read_text(encoding="utf-8"))
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    write_json(path, content)
    engine = load(pair[0], tmp_path)
    assert type(engine.pair.drafters[-1]).__name__ == "TextDrafter"
    assert reply(engine, "a bab", k=3, limit=20).ids == reply(engine, "a bab", limit=20).ids


@pytest.mark.parametrize("quant", ["int8", "none"])
@pytest.mark.parametrize("draft_rows", [280, 300, 400])
def test_heads_padded_to_different_sizes_work_together(tmp_path, quant, draft_rows):
    target = write_checkpoint(tmp_path / "target", vocab_size=900)
    engine = load(target, write_checkpoint(tmp_path / "draft", vocab_size=draft_rows), quant=quant)
    ids = reply(engine, "the quick brown fox", k=3, limit=60).ids
    assert ids == reply(engine, "the quick brown fox", limit=60).ids
    assert 280 <= max(ids) < 300


@pytest.mark.parametrize(("device", "cause"), [("tpu", "must be auto"), ("cuda:63", "no device cuda:63")])
def test_an_absent_device_is_named(pair, device, cause):
    with pytest.raises(DraftlightError, match=cause):
        load(*pair, device=device)


def test_options_check_themselves():
    with pytest.raises(DraftlightError, match="threads must be a whole number from 1"):
        LoadOptions(threads=0)
