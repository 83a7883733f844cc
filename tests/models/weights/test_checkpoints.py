"""Reading model folders: the logits equal transformers', and what cannot be read is refused by name."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from draftlight_models.errors import DraftlightError
from draftlight_models.weights import checkpoint
from tests.support.checkpoints import edit_json, write_checkpoint, write_json
from tests.support.replies import load, reply

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    "variation",
    [
        {},
        {"shards": 3},
        {"tie_word_embeddings": True},
        {"head_dim": 32, "num_key_value_heads": 4},
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}},
    ],
    ids=str,
)
@torch.inference_mode()
def test_logits_equal_transformers(tmp_path, variation):
    write_checkpoint(tmp_path, **variation)
    tokens = torch.randint(300, (150,), generator=torch.Generator().manual_seed(0))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = oracle(tokens[None]).logits[0, -9:]
    exact = load(tmp_path, quant="none").pair.target.score(tokens.tolist(), 9).logits
    torch.testing.assert_close(exact, expected, atol=2e-4, rtol=0)
    quantised = load(tmp_path, quant="int8").pair.target.score(tokens.tolist(), 9).logits
    assert 0 < (quantised - expected).std() < 0.15 * expected.std()  # rounding gives up to 0.09


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "Pre-quantised"),
        ({"rope_scaling": {"type": "dynamic"}}, "dynamic"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_size": "big"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "3 key heads"),
        ({"intermediate_size": 256}, "gate_proj.*shape"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, change, cause):
    edit_json(write_checkpoint(tmp_path) / "config.json", **change)
    with pytest.raises(DraftlightError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
)
def test_a_file_cut_short_is_named(tmp_path, name):
    path = write_checkpoint(tmp_path) / name
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(DraftlightError, match=name):
        load(tmp_path)


def test_a_pickle_is_never_loaded(tmp_path):
    (write_checkpoint(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(DraftlightError, match="not pickles"):
        load(tmp_path)


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    index = write_checkpoint(tmp_path, shards=2) / "model.safetensors.index.json"
    write_json(index, {"weight_map": {"lm_head.weight": "../other.safetensors"}})
    with pytest.raises(DraftlightError, match="not a safetensors file beside it"):
        load(tmp_path)


@pytest.mark.parametrize("quant", ["none", "int8"])
def test_nan_weights_are_an_error_in_a_target_and_harmless_in_a_draft(pair, tmp_path, quant):
    path = write_checkpoint(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.layers.0.mlp.down_proj.weight"][3, 3] = torch.nan
    save_file(tensors, path)
    with pytest.raises(DraftlightError, match="NaN"):
        load(tmp_path, quant=quant)
    engine = load(pair[0], tmp_path, quant=quant)
    assert reply(engine, k=3, limit=12).ids == reply(engine, limit=12).ids


def test_an_end_token_listed_only_in_the_generation_config_stops_the_reply(tmp_path):
    ids = reply(load(write_checkpoint(tmp_path)), limit=12).ids
    write_json(
        tmp_path / "generation_config.json", {"eos_token_id": [299, ids[5]], "repetition_penalty": 1.1}
    )
    engine = load(tmp_path)
    stopped = reply(engine, limit=12)
    assert (stopped.ids, stopped.reason) == (ids[: ids.index(ids[5])], "stop")
    assert engine.info.sampling.repetition_penalty == 1.1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_on_windows_no_tensor_keeps_its_file_mapped(tmp_path, monkeypatch):
    path = write_checkpoint(tmp_path) / "model.safetensors"
    expected = {name: tensor.clone() for name, tensor in load_file(path).items()}
    monkeypatch.setattr(checkpoint, "MAPPINGS_COST_MEMORY", True)
    weights = checkpoint.Checkpoint(tmp_path)
    held = {name: weights.read(name, *tensor.shape) for name, tensor in expected.items()}
    assert str(path) not in Path("/proc/self/maps").read_text()
    torch.testing.assert_close(held, expected, atol=0, rtol=0)

    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(DraftlightError, match="damaged or cut short"):
        checkpoint.Checkpoint(tmp_path)


@pytest.mark.parametrize("as_gguf", [False, True])
def test_a_token_that_the_makers_suppress_is_never_written(tmp_path, as_gguf):
    model = write_checkpoint(tmp_path / "model")
    usual = reply(load(model), limit=12).ids
    suppressed = [*usual[:3], 10**6]
    write_json(model / "generation_config.json", {"suppress_tokens": suppressed})
    if as_gguf:
        from tests.support.gguf_files import write_gguf

        model = write_gguf(
            model, tmp_path / "model.gguf", keys={"tokenizer.ggml.suppress_tokens": suppressed}
        )
    written = reply(load(model, model), k=3, limit=12).ids
    assert len(written) == 12 and not set(written) & set(suppressed)
