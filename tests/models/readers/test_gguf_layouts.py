"""Converters lay one model out in several ways. Each gives the same model."""

from dataclasses import replace

import pytest
import torch
from gguf import GGMLQuantizationType
from safetensors.torch import load_file

from draftlight_models.config.tensors import all_stacks, vocabulary_tables
from draftlight_models.errors import DraftlightError
from draftlight_models.readers.folder import FolderReader
from tests.support.convertible import write_convertible
from tests.support.gguf_files import open_gguf, write_gguf
from tests.support.replies import load, reply


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    names = ("smollm3", "qwen2", "qwen3.5", "gemma3", "gemma4", "gemma4-e")
    return {name: write_convertible(tmp_path_factory.mktemp(name), name) for name in names}


def tensors_of(reader):
    weights = reader.weights()
    return {name: weights.read(name, *each.info.shape).tolist() for name, each in weights._tensors.items()}


def assert_same_model(folder, tmp_path, **changes):
    usual = open_gguf(write_gguf(folder, tmp_path / "usual.gguf"))
    other = open_gguf(write_gguf(folder, tmp_path / "other.gguf", **changes))
    assert other.spec() == usual.spec()
    assert tensors_of(other) == tensors_of(usual)


def without(*starts):
    return lambda tensors: {name: each for name, each in tensors.items() if not name.startswith(starts)}


def fusing(**stacks):
    def fuse(tensors):
        fused = dict(tensors)
        for name in tensors:
            for stack, parts in stacks.items():
                if f".{parts[0]}." in name:
                    rows = [fused.pop(name.replace(parts[0], part)) for part in parts]
                    fused[name.replace(parts[0], stack)] = torch.cat(rows)
        assert len(fused) < len(tensors)
        return fused

    return fuse


@pytest.mark.parametrize("name", ["smollm3", "gemma3", "gemma4", "gemma4-e"])
def test_the_layers_are_those_of_the_folder(folders, tmp_path, name):
    spec = open_gguf(write_gguf(folders[name], tmp_path / "a.gguf")).spec()
    expected = FolderReader(folders[name]).spec()
    assert spec == replace(expected, norm_epsilon=pytest.approx(1e-5), zero_centred_norms=False)


def test_the_prediction_head_is_read_by_the_checkpoints_names(folders, tmp_path):
    reader = open_gguf(write_gguf(folders["qwen3.5"], tmp_path / "a.gguf"))
    spec = reader.spec()
    weights = reader.weights()
    head = {n: t for n, t in load_file(folders["qwen3.5"] / "model.safetensors").items() if "mtp." in n}
    assert (len(spec.layers), spec.mtp_layers, len(head)) == (3, 1, 15)
    assert not spec.zero_centred_norms
    for name, tensor in head.items():
        assert name in weights
        assert torch.equal(weights.read(name, *tensor.shape), tensor + ("norm" in name))


def test_a_model_runs_without_its_head(folders, tmp_path):
    reader = open_gguf(write_gguf(folders["qwen3.5"], tmp_path / "a.gguf", tensors=without("blk.3.nextn")))
    assert (len(reader.spec().layers), reader.spec().mtp_layers) == (3, 0)
    assert "mtp.layers.0.mlp.up_proj.weight" not in reader.weights()


@pytest.mark.parametrize("name", ["smollm3", "qwen2", "qwen3.5"])
def test_fused_queries_keys_and_values_are_parted(folders, tmp_path, name):
    assert_same_model(folders[name], tmp_path, tensors=fusing(attn_qkv=("attn_q", "attn_k", "attn_v")))


def test_the_fused_projections_of_a_delta_net_are_parted(folders, tmp_path):
    fuse = fusing(attn_qkv_gate=("attn_qkv", "attn_gate"), ssm_beta_alpha=("ssm_beta", "ssm_alpha"))
    assert_same_model(folders["qwen3.5"], tmp_path, tensors=fuse)


def test_an_interval_stands_for_a_list_of_layers(folders, tmp_path):
    keys = {"qwen35.attention.recurrent_layers": None, "qwen35.full_attention_interval": 3}
    assert_same_model(folders["qwen3.5"], tmp_path, keys=keys)
    assert_same_model(folders["gemma4"], tmp_path, keys={"gemma4.attention.sliding_window_pattern": 2})


def test_smollm3_has_no_rope_in_every_fourth_layer_unless_the_file_says(tmp_path):
    folder = write_convertible(tmp_path / "f", "smollm3", num_hidden_layers=5, no_rope_layer_interval=4)
    assert_same_model(folder, tmp_path, keys={"smollm3.attention.rope_pattern": None})


def test_gemma_3_27b_scales_its_scores_by_its_width(tmp_path):
    sizes = {"num_hidden_layers": 62, "num_attention_heads": 2, "query_pre_attn_scalar": 32}
    folder = write_convertible(tmp_path / "f", "gemma3", intermediate_size=32, **sizes)
    layers = open_gguf(write_gguf(folder, tmp_path / "a.gguf")).spec().layers
    assert layers == FolderReader(folder).spec().layers


def test_towers_and_the_keys_of_layers_that_share_are_skipped(folders, tmp_path):
    spare = ("v.blk.0.attn_q.weight", "a.conv1d.0.weight", "mm.input_projection.weight")
    spare += ("blk.2.attn_k.weight", "blk.3.attn_v.weight", "blk.3.attn_k_norm.weight")
    assert_same_model(folders["gemma4-e"], tmp_path, tensors=dict.fromkeys(spare, torch.ones(32, 64)))


@pytest.mark.parametrize("extra", ["blk.3.ffn_gate_inp.weight", "blk.4.attn_k.weight"])
def test_other_tensors_are_still_refused(folders, tmp_path, extra):
    file = write_gguf(folders["gemma4-e"], tmp_path / "a.gguf", tensors={extra: torch.ones(32, 64)})
    with pytest.raises(DraftlightError, match=extra):
        open_gguf(file)


def test_ollamas_qwen_is_read(folders, tmp_path):
    keys = {
        "qwen35.attention.head_count_kv": [0, 0, 1, 1],
        "qwen35.attention.recurrent_layers": None,
        "qwen35.full_attention_interval": 3,
        "qwen35.ssm.v_head_reordered": True,
    }

    def rename(tensors):
        return {name.replace("ssm_dt.bias", "ssm_dt"): each for name, each in tensors.items()}

    assert_same_model(folders["qwen3.5"], tmp_path, keys=keys, tensors=rename)


def test_ollamas_gemma_3_is_read(tmp_path):
    folder = write_convertible(tmp_path / "f", "gemma3", max_position_embeddings=131072, rms_norm_eps=1e-6)
    left_out = ("rope.freq_base", "rope.freq_base_swa", "rope.scaling.type", "rope.scaling.factor")
    keys = {f"gemma3.{key}": None for key in (*left_out, "attention.layer_norm_rms_epsilon")}
    keys["gemma3.rope.local.freq_base"] = 100.0
    spec = open_gguf(write_gguf(folder, tmp_path / "a.gguf", keys=keys)).spec()
    assert spec == replace(FolderReader(folder).spec(), zero_centred_norms=False)


@pytest.mark.parametrize(
    ("layers", "keys", "cap"),
    [
        (7, {"gemma3.rope.local.freq_base": 1e4}, None),
        (26, {}, None),  # the 1B, after Ollama's migration
        (7, {"gemma3.rope.local.freq_base": 1e4, "gemma3.attention.sliding_window": 1 << 20}, 30),
    ],
)
def test_the_logit_cap_in_ollamas_gemma_3_is_ignored(tmp_path, layers, keys, cap):
    folder = write_convertible(tmp_path / "f", "gemma3", num_hidden_layers=layers, intermediate_size=32)
    file = write_gguf(folder, tmp_path / "a.gguf", keys=keys | {"gemma3.final_logit_softcapping": 30.0})
    assert open_gguf(file).spec().logit_cap == cap


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "gemma4-e"])
def test_a_quantised_file_counts_what_the_target_loads_and_says_the_same_at_any_k(folders, tmp_path, name):
    def as_quantisers_leave_them(tensors):
        small = [each for each in tensors if "ssm_alpha" in each or "per_layer_model_proj" in each]
        floats = {each: (tensors[each].half().numpy(), GGMLQuantizationType.F16) for each in small}
        return tensors | floats | {"v.blk.0.attn_q.weight": torch.ones(32, 64)}

    file = write_gguf(folders[name], tmp_path / "a.gguf", "Q8_0", tensors=as_quantisers_leave_them)
    engine = load(file, file)
    spec = engine.pair.target.step.network.spec
    layers = [each for stack in all_stacks(spec) for each in stack]
    for is_vocabulary, shapes in ((True, vocabulary_tables(spec)), (False, layers)):
        counted = sum(each.weights for each in spec.storage.matrices if each.is_vocabulary == is_vocabulary)
        assert counted == sum(each.outputs * each.inputs for each in shapes)
    assert reply(engine, k=3, drafter="model", limit=30).ids == reply(engine, limit=30).ids
