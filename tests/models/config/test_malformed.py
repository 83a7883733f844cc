"""Whatever a model's files hold, it either runs or is refused with a DraftlightError that names the cause."""

import json
import random
import struct

import pytest
import torch

from draftlight_backend.planning.budget import Budget, Setting
from draftlight_backend.steps.interface import Pass
from draftlight_backend.steps.step import Step
from draftlight_models.config.spec import read_generation_defaults, read_spec
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.weights.assembly import load_transformer
from draftlight_models.weights.checkpoint import Checkpoint
from tests.support.backends import FLOAT32, triton_on
from tests.support.checkpoints import edit_json, write_checkpoint, write_json
from tests.support.families import (
    GEMMA3,
    GEMMA4,
    GEMMA4_E,
    LLAMA3,
    MISTRAL,
    QWEN2,
    QWEN3,
    QWEN35,
    SMOLLM3,
    YARN,
)

CPU = torch.device("cpu")
ODD_VALUES = [
    *(
        None,
        True,
        False,
        0,
        1,
        -1,
        3,
        2.5,
        1e-320,
        1e29,
        1e300,
        2**31 - 1,
        10**400,
        float("nan"),
        float("inf"),
    ),
    *("", "64", "false", [], [[]], [1, "a"], [{}, {}], {}, {"a": {}}, {"type": []}),
]
CONFIGS = {
    "smollm3": SMOLLM3 | {"no_rope_layers": [1, 0]},
    "qwen3.5": QWEN35,
    "gemma3": GEMMA3,
    "gemma4": GEMMA4_E
    | {"vocab_size_per_layer_input": 300, "per_layer_config": {"1": {"head_dim": 32}, "3": {"head_dim": 32}}},
    "llama3": {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}, "hidden_act": "silu"},
    "mistral": MISTRAL | {"layer_types": ["sliding_attention"] * 2},
    "qwen2": QWEN2 | {"use_sliding_window": True, "partial_rotary_factor": 1},
    "qwen3": QWEN3
    | {
        "rope_scaling": YARN
        | {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1, "truncate": True}
    },
}


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, more threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def refusal_of(folder):
    """None if the model runs."""
    try:
        spec = read_spec(folder)
        read_generation_defaults(folder)
        budget = Budget([spec], [triton_on()], 10**9)
        budget.advice(Setting("none", 4096))
        network = load_transformer(Checkpoint(folder), spec, TorchKernels(spec, CPU, torch.float32))
    except DraftlightError as error:
        assert str(folder) in str(error) and len(str(error)) < 900
        return str(error)
    assert Step([FLOAT32.stage(network, 8)], 8)(Pass(torch.arange(3), 0, 1)).logits.shape == (1, 300)
    return None


def damage(content, chance):
    """Replaces or removes one value, at any depth."""
    key = chance.choice(list(content) if isinstance(content, dict) else range(len(content)))
    if isinstance(content[key], dict | list) and content[key] and chance.random() < 0.8:
        damage(content[key], chance)
    elif chance.random() < 0.1:
        del content[key]
    else:
        content[key] = json.loads(json.dumps(chance.choice(ODD_VALUES)))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_with_odd_values(tmp_path, name):
    path = write_checkpoint(tmp_path, **CONFIGS[name]) / "config.json"
    whole, refusals = path.read_text(), []
    for seed in range(300):
        config, chance = json.loads(whole), random.Random(seed)
        for _ in range(1 + seed % 2):
            damage(config, chance)
        write_json(path, config)
        refusals.append(refusal_of(tmp_path))
    assert None in refusals and len(set(refusals)) > 50


def test_a_safetensors_header_with_odd_values(tmp_path):
    path = write_checkpoint(tmp_path, **QWEN2) / "model.safetensors"
    whole = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", whole)[0]
    for seed in range(200):
        header = json.loads(whole[8:end])
        damage(header, random.Random(seed))
        text = json.dumps(header).encode()
        path.write_bytes(struct.pack("<Q", len(text)) + text + whole[end:])
        assert refusal_of(tmp_path) or header == json.loads(whole[8:end])


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_that_is_cut_or_has_a_wrong_byte(tmp_path, name):
    path = write_checkpoint(tmp_path) / name
    whole, chance = path.read_bytes(), random.Random(0)
    for size in [0, 4, 8, *chance.sample(range(len(whole)), 30)]:
        path.write_bytes(whole[:size])
        assert name in refusal_of(tmp_path)
    refused = 0
    for at in [*range(8), *chance.sample(range(min(len(whole), 2000)), 92)]:
        path.write_bytes(whole[:at] + chance.randbytes(1) + whole[at + 1 :])
        refused += bool(refusal_of(tmp_path))
    assert refused > 70


@pytest.mark.parametrize(
    ("dtype", "bits"), [("I32", 32), ("C64", 64), ("F8_E4M3", 8), ("F6_E2M3", 6), ("F4", 4), ("BOOL", 8)]
)
def test_a_tensor_of_another_type_is_named(tmp_path, dtype, bits):
    path, size = write_checkpoint(tmp_path) / "model.safetensors", 300 * 64 * bits // 8
    entry = {"dtype": dtype, "shape": [300, 64], "data_offsets": [0, size]}
    text = json.dumps({"model.embed_tokens.weight": entry}).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + bytes(size))
    assert dtype in refusal_of(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"GGUF\3\0\0\0" + bytes(99), "GGUF"), (b"version https://git-lfs.github.com", "LFS")],
)
def test_another_kind_of_file_under_the_name_of_the_weights_is_named(tmp_path, content, cause):
    (write_checkpoint(tmp_path) / "model.safetensors").write_bytes(content)
    assert cause in refusal_of(tmp_path).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "deepseek_v3"}, "deepseek_v3"),
        ({"num_local_experts": 8}, "mixture of experts is not supported in the Llama family"),
        ({"model_type": "gemma2"}, "'gemma2' is not supported"),
        ({"text_config": []}, "text_config should be an object"),
        ({"num_hidden_layers": 10**9}, "at most 1024"),
        (GEMMA3 | {"use_bidirectional_attention": True}, "cannot chat"),
        (GEMMA4 | {"num_kv_shared_layers": 3}, "no earlier layer is of its kind"),
        ({"model_type": None}, "model_type is missing"),
        ({"model_type": "qwen2"}, "must be Qwen2ForCausalLM"),
        ({"quantization": {"bits": 4}}, "Pre-quantised"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings should be true or false"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_parameters": {"full_attention": YARN}}, "each kind of layer"),
        ({"rope_scaling": YARN | {"factor": 0.5}}, "factor should be at least 1"),
        ({"rope_scaling": YARN, "rope_theta": 1}, "rope_theta"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": 4}}, "high_freq_factor"),
        (QWEN2 | {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        (QWEN3 | {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        (QWEN3 | {"layer_types": ["sliding_attention"] * 2}, "no sliding_window is in use"),
        (QWEN3 | {"attention_bias": True}, "attention_bias"),
    ],
)
def test_what_the_decoder_cannot_do_is_refused_before_any_weights_are_read(tmp_path, change, cause):
    edit_json(write_checkpoint(tmp_path) / "config.json", **change)
    with pytest.raises(DraftlightError, match=cause):
        read_spec(tmp_path)
