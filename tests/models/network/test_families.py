"""Each family, on every way of running it, against transformers."""

import re
from dataclasses import is_dataclass, replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_leaves

from draftlight_backend.backends.interface import NetworkPlan
from draftlight_backend.backends.pytorch import network_bytes
from draftlight_backend.running.prompt_cache import PromptCache
from draftlight_backend.running.runner import Runner
from draftlight_backend.steps.interface import Pass
from draftlight_backend.steps.step import Step
from draftlight_models.config.spec import read_spec
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.rope import rotation_table
from draftlight_models.text.message import Message
from draftlight_models.text.template import ChatTemplate, read_template
from draftlight_models.text.tokenizer import TextStream, load_tokenizer
from draftlight_models.weights.assembly import load_transformer
from draftlight_models.weights.checkpoint import Checkpoint
from draftlight_models.weights.random import RandomWeights
from tests.support import replies
from tests.support.backends import FLOAT32
from tests.support.checkpoints import write_byte_tokenizer, write_checkpoint
from tests.support.families import (
    FAMILIES,
    GEMMA3,
    GEMMA4,
    GEMMA4_E,
    MINISTRAL,
    MISTRAL,
    QWEN2,
    QWEN3,
    QWEN3_MOE,
    QWEN35,
    QWEN_VISION,
    SMOLLM3,
    WINDOW,
    YARN,
    write_family,
    write_seeing_qwen,
)
from tests.support.pretend_gpu import pretend_gpu
from tests.support.replies import reply

load = partial(replies.load, threads=1)  # on a busy machine, more threads only wait for each other
TOKENS = torch.randint(300, (150,), generator=torch.Generator().manual_seed(0))
CHAT = [
    Message("user", "the quick  fox 🦊"),
    Message("assistant", "def add(a, b):\n    return"),
    Message("user", " 你好 and the dog's 12345"),
    Message("assistant", "<think>\nhm\n</think>\n\nthe north"),
    Message("user", "talk"),
]
# The quantisation, whether the GPU's static steps run it, and the error allowed as a share of the spread.
QUANTISED_LIMIT = 0.15
PATHS = {
    "float32": ("none", False, 1e-4),
    "native int8": ("int8", False, QUANTISED_LIMIT),
    "native int4": ("int4", False, QUANTISED_LIMIT),
    "static float32": ("none", True, 1e-4),
    "static int8": ("int8", True, QUANTISED_LIMIT),
    "static int4": ("int4", True, QUANTISED_LIMIT),
}
# The values that take a feature out of a model, or out of its attention.
WITHOUT_FEATURE = {
    "gelu": False,
    "embedding_scale": 1.0,
    "layer_scales": False,
    "per_layer_width": 0,
    "logit_cap": None,
    "zero_centred_norms": False,
    "post_norms": False,
    "window": None,
    "score_scale": None,
    "qkv_bias": False,
    "head_norms": False,
    "value_norm": False,
    "scaling": None,
    "logit_scale": 1.0,
    "sinks": False,
    "out_bias": False,
    "active": 1,
}


def on_int4_levels(folder):
    """Gives the matrices values that every format holds, so that rounding hides no missing feature."""
    tensors = load_file(path := folder / "model.safetensors")
    for name, values in tensors.items():
        if (
            values.ndim > 1
            and ("layers." in name or "projection" in name)
            and not re.search("conv|bias", name)
        ):
            is_transposed = f"{name}_bias" in tensors
            values = values.mT if is_transposed else values
            step = 2 ** (values.float().std() / 3).log2().round()
            levels = (values / step).round().clamp(-8, 7)
            levels[..., ::32], levels[..., 1::32] = -8, 7
            tensors[name] = ((levels.mT if is_transposed else levels) * step).to(values.dtype).contiguous()
        elif name.endswith("layer_scalar"):  # a generated one is too near 1 to be missed
            tensors[name] = values * 0.8
    save_file(tensors, path, {"format": "pt"})
    return folder


def without(part, feature):
    if isinstance(part, tuple):
        return tuple(without(each, feature) for each in part)
    if not is_dataclass(part):
        return part
    changed = {
        name: WITHOUT_FEATURE[name] if name == feature else without(value, feature)
        for name, value in vars(part).items()
    }
    return replace(part, **changed)


@torch.inference_mode()
def expected_logits(folder):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return oracle(TOKENS[None]).logits[0, :, :300]


@torch.inference_mode()
def error_of(target, expected):
    """Over passes of several sizes, before, across and long after the first window, and round its ring."""
    passes = [(9, 9), (WINDOW + 2, 5), (WINDOW + 3, 1), (90, 9), (140, 3), (150, 10)]
    ours = torch.cat([target.score(TOKENS[:end].tolist(), rows).logits for end, rows in passes])
    theirs = torch.cat([expected[end - rows : end] for end, rows in passes])
    return (ours[:, :300] - theirs).std() / theirs.std()


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    root, name = tmp_path_factory.mktemp(request.param), request.param
    target = on_int4_levels(write_family(root / "target", name))
    draft = on_int4_levels(write_family(root / "draft", name, noise=0.08))
    tokenizer = getattr(transformers, FAMILIES[name].oracle).from_pretrained(target)
    return SimpleNamespace(target=target, draft=draft, logits=expected_logits(target), tokenizer=tokenizer)


# These families have every kind of matrix between them, so the rest need not meet every format.
IN_EVERY_FORMAT = ("llama2", "qwen2", "qwen3.5", "gemma4", "gemma4-e", "qwen3.5-moe")
WITH_FEATURES = ["llama3", "mistral", "qwen2", "qwen3", "qwen3.5", "gemma3", "gemma4", "gemma4-e"]
WITH_FEATURES += ["phi3", "granite-moe", "gpt-oss"]
USUAL_PATHS = ("float32", "native int8", "static float32")


@pytest.mark.parametrize(
    ("family", "path"),
    [(name, path) for name in FAMILIES for path in (PATHS if name in IN_EVERY_FORMAT else USUAL_PATHS)],
    indirect=["family"],
    scope="module",
)
def test_logits_equal_transformers_and_speculation_changes_no_token(family, monkeypatch, path):
    quant, is_static, limit = PATHS[path]
    if is_static:
        pretend_gpu(monkeypatch)
    engine = load(family.target, family.draft, quant=quant, context=200)
    wanted = "CUDA graphs" if is_static else "eager" if quant == "none" else "kernels"
    if is_static and engine.pair.target.step.network.spec.experts:
        assert wanted not in engine.info.path and "experts on the host" in engine.info.notices[-1]
        wanted = "PyTorch kernels"
    assert wanted in engine.info.path, engine.info.notices
    assert error_of(engine.pair.target, family.logits) < limit

    engine.end_tokens = frozenset()
    chat = partial(reply, engine, "a dog", limit=WINDOW + 4, repetition_penalty=3)
    speculative = chat(k=4)
    assert speculative.ids == chat().ids and len(speculative.ids) > WINDOW
    assert {"accepted", "resampled"} <= set(speculative.origins)


@pytest.mark.parametrize("family", WITH_FEATURES, indirect=True, scope="module")
def test_taking_out_any_feature_breaks_the_loosest_limit(family):
    spec, errors = read_spec(family.target), {}
    for feature in WITHOUT_FEATURE:
        if (lacking := without(spec, feature)) != spec:
            kernels = FLOAT32.kernels(NetworkPlan(lacking, "none"))
            step = Step(
                [FLOAT32.stage(load_transformer(Checkpoint(family.target), lacking, kernels), 200)], 200
            )
            errors[feature] = float(
                error_of(Runner(step, 200, 300, PromptCache(step.cache, 0)), family.logits)
            )
    assert errors and {feature: error for feature, error in errors.items() if error <= QUANTISED_LIMIT} == {}


@pytest.mark.parametrize("thinking", [None, True, False])
@pytest.mark.parametrize("messages", [CHAT[:1], CHAT], ids=["turn 1", "turn 3"])
def test_prompt_ids_equal_transformers(family, messages, thinking):
    switch = {} if thinking is None else {"enable_thinking": thinking}
    turns = [vars(message) for message in messages]
    expected = family.tokenizer.apply_chat_template(turns, add_generation_prompt=True, **switch)["input_ids"]
    assert (
        ChatTemplate(read_template(family.target), load_tokenizer(family.target)).prompt_ids(
            messages, thinking
        )
        == expected
    )


def test_streamed_text_equals_transformers_at_every_token(family):
    ids = family.tokenizer.encode("the  fox 🦊 <think>é你\n    return a  +  b", add_special_tokens=False)
    stream, text = TextStream(load_tokenizer(family.target)), ""
    for end, token in enumerate(ids, start=1):
        text += stream.push(token)
        if "\ufffd" not in (expected := family.tokenizer.decode(ids[:end])):
            assert text == expected
    assert text.endswith("a  +  b") and "\ufffd" not in text


@pytest.mark.parametrize(
    ("config", "windows"),
    [
        (MISTRAL | {"sliding_window": None}, [None]),
        (QWEN2 | {"use_sliding_window": True}, [WINDOW]),
        (QWEN2 | {"use_sliding_window": True, "max_window_layers": 2}, [None]),
        (QWEN2 | {"use_sliding_window": True, "max_window_layers": 1}, [None, WINDOW]),
        (SMOLLM3 | {"use_sliding_window": True, "sliding_window": WINDOW}, [None, WINDOW]),
        (QWEN3 | {"use_sliding_window": True, "layer_types": ["full_attention"] * 2}, [None]),
        (QWEN3 | {"use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}, [WINDOW]),
        ({"sliding_window": WINDOW}, [None]),
    ],
)
def test_the_window_is_on_exactly_where_transformers_has_it(tmp_path, config, windows):
    assert read_spec(write_checkpoint(tmp_path, **config)).windows == windows
    assert error_of(load(tmp_path, quant="none").pair.target, expected_logits(tmp_path)) < 1e-4


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        (YARN, 256),
        (YARN | {"original_max_position_embeddings": 32768}, 131072),
        ({"rope_type": "yarn", "factor": 2.0}, 1024),
        (YARN | {"factor": None}, 512),
        (YARN | {"attention_factor": 0.8}, 256),
        (YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}, 256),
        (YARN | {"mscale": 0.7}, 256),
        (YARN | {"attn_factor": 0.8782488562869419, "finetuned": True}, 256),
        (YARN | {"beta_fast": 4, "beta_slow": 0.1}, 256),
        (YARN | {"beta_fast": 2, "beta_slow": 2, "truncate": False}, 256),
        (YARN | {"beta_slow": 1e-9, "truncate": False, "rope_theta": 50.0}, 256),
    ],
    ids=str,
)
@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
def test_every_yarn_option_gives_transformers_rotations(tmp_path, spelling, rope, context):
    spec = read_spec(write_checkpoint(tmp_path, **QWEN3, **{spelling: rope}))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    oracle = transformers.models.qwen3.modeling_qwen3.Qwen3RotaryEmbedding(config)
    expected = torch.stack(oracle(torch.zeros(1), torch.arange(256)[None]), dim=2)[0, ..., :16]
    torch.testing.assert_close(rotation_table(spec.mixers[0].rope, 256), expected, atol=1e-4, rtol=0)
    assert spec.max_context == context


@pytest.mark.parametrize("name", ["qwen2", "qwen3.5", "gemma4-e", "gemma4-moe", "gpt-oss"])
@torch.inference_mode()
def test_every_part_of_a_layer_comes_back_from_the_packed_cache(tmp_path, monkeypatch, name):
    cold = load(write_family(tmp_path, name)).pair.target.score([5, 6, 7]).logits
    monkeypatch.setattr(Checkpoint, "read", lambda *_: pytest.fail("the checkpoint was read again"))
    assert torch.equal(load(tmp_path).pair.target.score([5, 6, 7]).logits, cold)


def test_the_memory_sums_count_every_tensor(family):
    spec, place = read_spec(family.target), torch.device("cpu")
    network = load_transformer(RandomWeights(place), spec, TorchKernels(spec, place, torch.bfloat16))
    head = None if spec.tied_head else network.head
    held = tree_leaves([network.embedding, network.layers, network.final_norm, head, network.per_layer])
    assert sum(each.nbytes for each in held if each is not None) == network_bytes(spec, 2)


VISION = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("kind", "text", "towers"),
    [
        (
            "gemma3",
            GEMMA3,
            {"vision_config": VISION | {"image_size": 16, "patch_size": 4}, "mm_tokens_per_image": 4},
        ),
        (
            "gemma4",
            GEMMA4_E,
            {
                "vision_config": VISION
                | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8}
            },
        ),
        ("gemma4_unified", GEMMA4 | {"model_type": "gemma4_unified_text", "architectures": None}, {}),
        (
            "qwen3_5",
            QWEN35,
            {"vision_config": QWEN_VISION},
        ),
        ("mistral3", MISTRAL, {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 16}}),
        ("mistral3", MINISTRAL, {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 16}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_also_sees_runs_as_transformers_saves_it(tmp_path, kind, text, towers):
    plain = write_checkpoint(tmp_path / "text", vocab_size=352, tie_word_embeddings=True, **text)
    language = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    config = transformers.AutoConfig.for_model(
        kind, text_config=language.config, tie_word_embeddings=True, **towers
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(language.model.state_dict())
    model.save_pretrained(write_byte_tokenizer(tmp_path / "whole"))
    assert "text_config" in (tmp_path / "whole/config.json").read_text()
    assert error_of(load(tmp_path / "whole", quant="none").pair.target, expected_logits(plain)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "text"),
    [("qwen2_vl", QWEN2), ("qwen2_5_vl", QWEN2), ("qwen3_vl", QWEN3), ("qwen3_vl_moe", QWEN3_MOE)],
)
@torch.inference_mode()
def test_the_text_of_a_qwen_with_three_axes_of_positions_is_transformers(tmp_path, kind, text):
    folder = write_seeing_qwen(tmp_path, kind, text)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    assert error_of(load(folder, quant="none").pair.target, oracle(TOKENS[None]).logits[0, :, :300]) < 1e-4


def test_longrope_takes_its_short_factors_if_the_context_is_within_the_original(tmp_path):
    target = load(write_family(tmp_path, "phi3"), quant="none", context=32).pair.target
    with torch.inference_mode():
        expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS[None, :30]).logits[
            0, -9:
        ]
        torch.testing.assert_close(
            target.score(TOKENS[:30].tolist(), 9).logits[:, :300], expected[:, :300], atol=1e-4, rtol=0
        )


def test_ministral_stays_within_the_context_in_which_its_queries_need_no_scale(tmp_path):
    assert read_spec(write_family(tmp_path, "ministral3")).max_context == 256


def test_more_outputs_than_rows_never_reach_the_native_kernels(pair):
    with pytest.raises(ValueError, match="more rows than it has"):
        load(pair[0]).pair.target.step(Pass(TOKENS[:64], 0, 150))


@pytest.mark.parametrize("name", ["gemma4-e", "qwen3.5"])
def test_every_kind_of_layer_traces_as_a_whole_graph(tmp_path, monkeypatch, name):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))  # generating code is slow
    write_family(tmp_path, name)
    engine = load(tmp_path, quant="none", compile=True)
    assert engine.info.compiled, engine.info.notices
    with torch.compiler.set_stance("fail_on_recompile"):
        assert error_of(engine.pair.target, expected_logits(tmp_path)) < 1e-4
