"""A GGUF model sees through the projector that came with it."""

import json
from dataclasses import replace

import gguf
import pytest
from safetensors.torch import load_file, save_file

from draftlight.cli import main
from draftlight_models.hub import inventory
from draftlight_models.hub.cache import CachedModel
from draftlight_models.hub.sources import locate
from draftlight_models.hub.variants import projectors_for
from draftlight_models.progress import ignore_progress
from draftlight_models.weights.layouts import our_name
from tests.backend.running.test_images import WIDE, answer
from tests.support.checkpoints import write_json
from tests.support.gguf_files import add_to_ollama, write_gguf
from tests.support.library import hub, pull  # noqa: F401
from tests.support.pictures import about
from tests.support.replies import load
from tests.support.seeing import write_seer

# ruff: noqa: F811 - these are fixtures

ASKED = replace(about(WIDE, "what?", limit=8), logprobs=3)


def write_projector(folder, path, swapped=False, **keys):
    """`tests.measure.gguf_converter` checks these names against llama.cpp's own files."""
    reader = locate(str(folder), ignore_progress).reader
    spec, tower = reader.spec().vision, reader.tower()
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_string("clip.projector_type", "idefics3")
    sizes = {"projection_dim": 64, "embedding_length": 32, "block_count": 2, "attention.head_count": 2}
    sizes |= {"feed_forward_length": 96, "patch_size": 4, "image_size": 32, "preproc_image_size": 96}
    for key, value in (sizes | keys).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_array("clip.vision.image_mean", spec.mean)
    writer.add_array("clip.vision.image_std", spec.deviation)
    for name in tower._stored:
        other = name.replace("_up", "_X").replace("_down", "_up").replace("_X", "_down")
        writer.add_tensor(other if swapped else name, tower(name).numpy())
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    return path


@pytest.fixture
def files(tmp_path):
    """Gives the safetensors folder, and a folder with the language model's GGUF file."""
    folder = write_seer(tmp_path, "smolvlm")
    text = tmp_path / "text"
    tensors = {our_name(name): each for name, each in load_file(folder / "model.safetensors").items()}
    save_file({name: tensors[name] for name in load_file(text / "model.safetensors")}, text / "new")
    (text / "new").replace(text / "model.safetensors")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        write_json(text / name, json.loads((folder / name).read_text()))
    write_gguf(text, tmp_path / "gguf/Seer-F32.gguf")
    return folder, tmp_path / "gguf"


def test_it_is_found_in_a_folder_in_ollama_and_on_the_hub_and_goes_with_the_last_model(
    files, hub, monkeypatch
):
    folder, place = files
    hub.models["test/seer"] = place
    pull("test/seer:F32")
    assert locate("test/seer:F32", ignore_progress).reader.spec().vision is None
    projector = write_projector(folder, place / "mmproj-Seer-f16.gguf")
    assert main(["models", "pull", "test/seer:F32"]) == 0
    old = write_projector(folder, place.parent / "old", swapped=True).read_bytes()
    monkeypatch.setenv("OLLAMA_MODELS", str(place.parent / "ollama"))
    add_to_ollama(
        place.parent / "ollama",
        "library/seer/latest",
        model=(place / "Seer-F32.gguf").read_bytes(),
        projector=old,
    )

    expected = answer(load(folder, quant="none"), ASKED).ids
    for name in (place, "ollama:seer", "test/seer:F32"):
        assert answer(load(name, quant="none"), ASKED).ids == expected, name
    assert (
        inventory.stored("test/seer:F32").size
        > projector.stat().st_size + (place / "Seer-F32.gguf").stat().st_size - 1
    )
    inventory.remove("test/seer:F32")
    assert not CachedModel("test/seer").folder.exists()


def test_one_for_another_model_or_cut_short_is_named_and_not_used(files):
    folder, place = files
    path = write_projector(folder, place / "mmproj.gguf", projection_dim=32)
    assert "made for another model" in " ".join(load(place).info.notices)
    path.write_bytes(write_projector(folder, path).read_bytes()[:-500])
    info = load(place).info
    assert not info.can_see and "mmproj.gguf" in " ".join(info.notices)


def test_the_choice_among_several():
    files = [
        "a-4b-Q4_0.gguf",
        "b-4b-Q4_0.gguf",
        "mmproj-F32.gguf",
        "mmproj-model-f16.gguf",
        "mmproj-b-4b-Q8_0.gguf",
    ]
    assert projectors_for(files[0], files) == [files[3], files[2]]
    assert projectors_for(files[1], files) == [files[4], files[3], files[2]]
