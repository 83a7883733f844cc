"""Trained drafters as GGUF files: their logits, and how the one that came with a model is found."""

import shutil
from functools import cache

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from draftlight_models.errors import DraftlightError
from draftlight_models.hub.library import local_models
from draftlight_models.kernels.blocks import as_floats
from tests.support.convertible import write_convertible
from tests.support.drafters import KINDS, with_states
from tests.support.gguf_drafters import write_drafter, write_with_ollamas_head
from tests.support.gguf_files import add_to_ollama, open_gguf, write_gguf
from tests.support.hub import mock_hub
from tests.support.replies import load
from tests.support.steered_drafts import listened, steered, worst_error


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda kind: KINDS[kind][0](tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="module")
def published(folders, tmp_path_factory):
    """A repository of a model with no head of its own, a drafter for it, and one for another model."""
    folder = tmp_path_factory.mktemp("published")
    write_gguf(folders("dflash")[0], folder / "tiny-Q8_0.gguf", "Q8_0")
    write_drafter(*folders("dflash"), folder / "dflash-a-Q8_0.gguf", "Q8_0", {"dflash.target_layers": [1, 9]})
    write_drafter(*folders("mtp"), folder / "MTP/mtp-tiny-Q8_0.gguf", "Q8_0")
    return folder


@pytest.mark.parametrize(("stored", "quant", "limit"), [("F32", "none", 1e-3), ("Q8_0", "int8", 0.12)])
@pytest.mark.parametrize("kind", ["mtp", "assistant", "dflash-gemma", "dflash2", "dspark"])
def test_its_logits_match_the_oracle(folders, monkeypatch, tmp_path, kind, stored, quant, limit):
    target, folder = folders(kind)
    file = write_drafter(target, folder, tmp_path / "drafter.gguf", stored)
    engine = load(target, file, quant=quant, context=200)
    assert engine.info.drafters == ("lookup", kind.removesuffix("-gemma").removesuffix("2"))
    heard = listened(engine)
    _, rounds = steered(engine, monkeypatch, limit=10)
    oracle = KINDS[kind][1](target, folder and _rounded_as(stored, folder, tmp_path / "rounded"))
    taps = engine.pair.drafters[-1].step.network.spec.taps
    with with_states(oracle, taps if quant == "int8" else (), heard):
        assert worst_error(rounds, oracle) < limit


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"dflash.attention.value_scale": 0.5}, "the setting 'attention.value_scale' is not supported"),
        ({"dflash.target_layers": None}, "target_layers"),
        ({"dflash.conv_kernel_size": None}, "a tensor 'blk.0.attn_conv_base' are not supported"),
        ({"dflash.selector_rank": 128}, "has the shape"),
    ],
)
def test_a_setting_or_tensor_with_no_role_is_refused_by_name(folders, tmp_path, keys, cause):
    with pytest.raises(DraftlightError, match=cause):
        open_gguf(write_drafter(*folders("dflash2"), tmp_path / "drafter.gguf", keys=keys))


def test_the_one_that_suits_a_model_is_found_beside_it_and_cannot_chat(published):
    for name in (published, published / "tiny-Q8_0.gguf"):
        info = load(name, load_draft=True).info
        assert info.drafters == ("lookup", "mtp") and info.draft_model.endswith("mtp-tiny-Q8_0.gguf")
        assert "came with the model" in " ".join(info.notices)
    assert load(published).info.drafters == ("lookup",)
    with pytest.raises(DraftlightError, match="is a trained drafter, and cannot chat"):
        load(published / "MTP/mtp-tiny-Q8_0.gguf")


def test_a_damaged_one_does_not_keep_the_model_from_loading(published, tmp_path):
    file = shutil.copytree(published, tmp_path / "copy") / "MTP/mtp-tiny-Q8_0.gguf"
    file.write_bytes(file.read_bytes()[:-1000])
    assert load(tmp_path / "copy", load_draft=True).info.drafters == ("lookup",)


def test_it_is_found_in_a_repository_and_then_without_the_hub(published, tmp_path, monkeypatch):
    monkeypatch.setattr("pathlib.Path.home", lambda: tmp_path / "user")
    with mock_hub({"test/tiny-GGUF": published}, tmp_path / "cache", monkeypatch) as hub:
        assert load("test/tiny-GGUF:Q8_0", load_draft=True).info.drafters == ("lookup", "mtp")
        assert not list((tmp_path / "cache").rglob("dflash-a-*"))
        hub.requests.clear()
        assert (
            load("test/tiny-GGUF:Q8_0", load_draft=True).info.drafters == ("lookup", "mtp")
            and hub.requests == []
        )


def test_ollamas_draft_layer_drafts_for_its_model(published, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    model, draft = ((published / name).read_bytes() for name in ("tiny-Q8_0.gguf", "MTP/mtp-tiny-Q8_0.gguf"))
    add_to_ollama(tmp_path, "library/tiny/latest", model=model, draft=draft)
    info = load("ollama:tiny", load_draft=True).info
    assert (info.draft_model, info.drafters) == ("ollama:tiny:latest+draft", ("lookup", "mtp"))
    listed = {each.name: each.drafts for each in local_models()}
    assert "ollama:tiny:latest+draft" in listed["ollama:tiny:latest"]


@pytest.mark.parametrize(("family", "part"), [("qwen3.5", "attn_q."), ("qwen3.5-moe", "mlp.experts.3.up")])
def test_ollamas_head_holds_what_llama_cpps_does(tmp_path, family, part):
    folder = write_convertible(tmp_path / "model", family)
    usual = open_gguf(write_gguf(folder, tmp_path / "usual.gguf", "Q8_0"))
    ollamas = open_gguf(write_with_ollamas_head(folder, tmp_path / "ollama.gguf", "Q8_0"))
    assert ollamas.spec() == usual.spec() and usual.spec().mtp_layers == 1
    for name, tensor in usual._tensors.items():
        ours, theirs = (
            as_floats(each.weights().read(name, *_as_matrix(tensor))) for each in (ollamas, usual)
        )
        torch.testing.assert_close(ours, theirs)
    stripped = write_with_ollamas_head(folder, tmp_path / "stripped.gguf", without=f"mtp.layers.0.{part}")
    assert open_gguf(stripped).spec().mtp_layers == 0


def _rounded_as(kind, folder, copy):
    """The oracle gets the file's own numbers, so that any error is ours."""
    tensors = load_file(folder / "model.safetensors")
    stored = gguf.GGMLQuantizationType[kind]
    for name, tensor in tensors.items():
        if tensor.dim() == 2:
            tensors[name] = torch.tensor(gguf.dequantize(gguf.quantize(tensor.numpy(), stored), stored))
    save_file(tensors, shutil.copytree(folder, copy) / "model.safetensors")
    return copy


def _as_matrix(tensor):
    *rows, inputs = tensor.info.shape
    return (torch.Size(rows).numel(), inputs) if rows else (inputs,)
