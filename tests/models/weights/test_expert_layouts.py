"""Files lay experts out in several ways. One that disagrees with its settings is refused."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from draftlight_backend.loading import networks
from draftlight_models.config.spec import read_spec
from draftlight_models.config.tensors import weights_read_each_pass
from draftlight_models.errors import DraftlightError
from tests.support.checkpoints import edit_json
from tests.support.convertible import write_convertible
from tests.support.families import MIXTURES, write_family
from tests.support.gguf_files import open_gguf, write_gguf
from tests.support.replies import load, reply


@torch.inference_mode()
def logits_of(engine):
    return engine.pair.target.score(list(range(3, 40)), 9).logits


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def test_gpt_oss_runs_from_its_own_mxfp4_blocks(tmp_path):
    packed, floats = {}, {}
    for name, tensor in load_file(write_family(tmp_path / "floats", "gpt-oss") / "model.safetensors").items():
        if not name.endswith("_proj"):
            packed[name] = floats[name] = tensor
            continue
        count, inputs, outputs = tensor.shape
        blocks = packed[f"{name}_blocks"] = torch.randint(
            256, (count, outputs, inputs // 32, 16), dtype=torch.uint8
        )
        scales = packed[f"{name}_scales"] = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    expected = logits_of(load(edit_tensors(tmp_path / "floats", lambda _: floats), quant="none"))
    folder = edit_tensors(write_family(tmp_path / "packed", "gpt-oss"), lambda _: packed)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})

    assert torch.equal(logits_of(load(folder, quant="none")), expected)
    engine = load(folder)
    experts = engine.pair.target.step.network.layers[0].feed_forward.experts
    assert "MXFP4" in engine.info.path and experts.down[0].format == "MXFP4"
    assert (logits_of(engine) - expected).std() < 0.15 * expected.std()


def test_experts_may_be_stacked_and_transposed_as_in_qwen3_vl(tmp_path):
    def transposed(tensors):
        return {name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()}

    folder = write_family(tmp_path, "qwen3.5-moe", moe_intermediate_size=96)
    expected = logits_of(load(folder, quant="none"))
    assert torch.equal(logits_of(load(edit_tensors(folder, transposed), quant="none")), expected)


def test_a_mixture_may_have_dense_layers(tmp_path):
    spec = read_spec(write_family(tmp_path, "qwen3-moe", mlp_only_layers=[0]))
    assert [layer.feed_forward.width for layer in spec.layers] == [128, 64]
    engine = load(tmp_path, tmp_path)
    assert reply(engine, k=3, drafter="model", limit=20).ids == reply(engine, limit=20).ids


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("change", [-1, 1])
def test_a_wrong_count_of_experts_is_refused_before_anything_loads(tmp_path, monkeypatch, name, change):
    folder = write_convertible(tmp_path / "model", name)
    count = read_spec(folder).experts.count + change
    architecture = open_gguf(write_gguf(folder, tmp_path / "a.gguf"))._header.metadata["general.architecture"]
    with pytest.raises(DraftlightError, match=rf"_exps.weight has the shape .* imply \({count}, "):
        open_gguf(write_gguf(folder, tmp_path / "b.gguf", keys={f"{architecture}.expert_count": count}))

    edit_json(folder / "config.json", num_experts=count, num_local_experts=count)
    monkeypatch.setattr(networks, "load_step", lambda *_: pytest.fail("it began to load"))
    with pytest.raises(DraftlightError, match=re.escape("layers.0.mlp.experts.")):
        load(folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_experts_per_tok": 10}, "uses 10 of 9 experts"),
        ({"num_experts": 10**6}, "1024 in a layer"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"moe_intermediate_size": None}, "moe_intermediate_size is missing"),
        ({"mlp_only_layers": 3}, "a list of layers"),
    ],
)
def test_settings_that_cannot_run_are_named(tmp_path, settings, cause):
    edit_json(write_family(tmp_path, "qwen3-moe") / "config.json", **settings)
    with pytest.raises(DraftlightError, match=cause):
        read_spec(tmp_path)


def test_a_pass_counts_only_the_experts_that_one_row_reads(tmp_path):
    network = load(write_family(tmp_path, "qwen3-moe"), quant="none").pair.target.step.network
    assert network.bytes_read_each_pass() == pytest.approx(4 * weights_read_each_pass(network.spec), rel=0.02)
