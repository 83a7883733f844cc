"""Finding, checking and refusing trained drafters."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftlight.cli import main
from draftlight_models.config.drafters import drafter_spec_from
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.catalog import MODELS
from draftlight_models.hub.library import local_models
from draftlight_models.hub.sources import is_downloaded
from tests.support.checkpoints import edit_json
from tests.support.drafters import DFLASH, DSPARK, write_assistant, write_dspark
from tests.support.families import write_family
from tests.support.hub import mock_hub
from tests.support.replies import load, reply


@pytest.fixture(scope="module")
def dspark(tmp_path_factory):
    return write_dspark(tmp_path_factory.mktemp("dspark"))


@pytest.fixture
def hub(dspark, pair, tmp_path, monkeypatch):
    models = {"test/target": dspark[0], "test/dspark": dspark[1], "test/other": pair[0]}
    monkeypatch.setattr("pathlib.Path.home", lambda: tmp_path / "user")
    with mock_hub(models, tmp_path / "cache", monkeypatch) as served:
        yield served


def test_a_drafter_without_a_tokenizer_downloads_and_is_then_listed_for_its_target(hub, capsys):
    assert load("test/target", "test/dspark", quant="none").info.draft_model == "test/dspark"
    hub.requests.clear()
    assert is_downloaded("test/dspark")
    assert {model.name: model.drafts for model in local_models()} == {
        "test/target": ("test/dspark",),
        "test/dspark": (),
    }
    assert main(["models", "list"]) == 0 and "as a drafter" in capsys.readouterr().out
    assert load("test/target", "test/dspark", quant="none").info.drafters == ("lookup", "dspark")
    assert hub.requests == []


def test_a_drafter_for_another_target_is_refused_by_both_names_before_any_weights(hub, monkeypatch):
    monkeypatch.setitem(MODELS, "test/dspark", replace(MODELS["Qwen/Qwen3-4B"], made_for="test/target"))
    with pytest.raises(
        DraftlightError, match=r"dspark cannot draft for test/other\. It was trained for test/target"
    ):
        load("test/other", "test/dspark")
    with pytest.raises(
        DraftlightError, match=r"test/dspark is a trained drafter.*--draft-model\) of test/target"
    ):
        load("test/dspark")
    assert hub.weight_requests == []


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_target_layers": 36}, "it needs 36 layers, not 3"),
        ({"target_layer_ids": [1, 3]}, "it reads layer 3, and there are only 3"),
        ({"hidden_size": 128}, "it needs a hidden size of 128, not 64"),
        ({"intermediate_size": 256}, "has the shape"),
    ],
)
def test_a_mismatch_is_named(dspark, tmp_path, changes, cause):
    edit_json(shutil.copytree(dspark[1], tmp_path / "changed") / "config.json", **changes)
    with pytest.raises(DraftlightError, match=cause):
        load(dspark[0], tmp_path / "changed", quant="none")


def test_an_assistant_needs_its_targets_keys_and_a_sound_token_order(dspark, tmp_path):
    target, assistant = write_assistant(tmp_path, clusters=True)
    with pytest.raises(DraftlightError, match="keys and values, and those have another shape or window"):
        load(dspark[0], assistant)
    tensors = {name: each.clone() for name, each in load_file(assistant / "model.safetensors").items()}
    tensors["masked_embedding.token_ordering"][3] = 352
    save_file(tensors, assistant / "model.safetensors")
    with pytest.raises(DraftlightError, match="token_ordering with 352 token ids"):
        load(target, assistant, quant="none")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dflash_config": {"attention_sink_bias": True}}, "attention_sink_bias set to True"),
        ({"shift_label": True}, "shift_label set to True"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "Eagle3.* is not supported"),
        ({"speculators_model_type": "dspark"}, "speculators package"),
        ({"markov_head_type": "rnn"}, "markov_head_type set to 'rnn'"),
        ({"draft_vocab_size": 100}, "reduced vocabulary"),
        ({"mask_token_id": 352}, "mask_token_id should be within"),
        ({"mask_token_id": None}, "mask_token_id is missing"),
        ({"markov_rank": 8}, "markov_rank should be a multiple of 64"),
        ({"block_size": 1000}, "block_size should be at most 32"),
        ({"target_layer_ids": ["1"]}, "target_layer_ids should be a list"),
        ({"dflash_config": 3}, "dflash_config should be an object"),
    ],
)
def test_a_variant_or_a_bad_config_is_refused_by_name(changes, cause):
    with pytest.raises(DraftlightError, match=cause):
        drafter_spec_from(DSPARK | changes)


@pytest.mark.parametrize(
    ("keys", "causal"),
    [({}, (True, False)), ({"causal": True}, (True, True)), ({"causal": False}, (False, False))],
)
def test_a_config_decides_whether_a_block_is_causal(keys, causal):
    assert (
        drafter_spec_from(DFLASH | {"dflash_config": DFLASH["dflash_config"] | keys}).block.causal == causal
    )


def test_unnamed_layers_are_spread_as_dflash_spreads_them():
    config = DFLASH | {"num_target_layers": 36, "num_hidden_layers": 5, "layer_types": None}
    assert drafter_spec_from(config | {"dflash_config": {"mask_token_id": 0}}).taps == (1, 9, 17, 25, 33)


def test_a_model_that_has_lost_its_head_says_so_and_runs(tmp_path):
    engine = load(write_family(tmp_path, "qwen3.5", mtp_num_hidden_layers=1), quant="none")
    assert "name an MTP head, but its weights have none" in " ".join(engine.info.notices)
    assert reply(engine, k=2, drafter="mtp", limit=4).notices == [
        "No prediction head is loaded with this model, so drafts come from context lookup."
    ]


@pytest.mark.parametrize("quant", ["none", "int8"])
def test_a_drafter_full_of_nan_changes_no_text(dspark, tmp_path, quant):
    file = shutil.copytree(dspark[1], tmp_path / "damaged") / "model.safetensors"
    save_file({name: each * torch.nan for name, each in load_file(dspark[1] / file.name).items()}, file)
    engine = load(dspark[0], file.parent, quant=quant)
    plain = reply(engine, limit=12).ids
    assert reply(engine, k=3, drafter="model", limit=12).ids == plain == reply(engine, k="auto", limit=12).ids
