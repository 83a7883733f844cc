"""Models that other programs keep are found, read in place and never changed."""

import json
from pathlib import Path

import pytest

from draftlight.cli import main
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.library import local_models
from draftlight_models.hub.sources import fetch_weights, locate
from draftlight_models.progress import ignore_progress
from draftlight_models.text.message import Message
from tests.support.checkpoints import write_checkpoint, write_json
from tests.support.convertible import write_convertible
from tests.support.gguf_files import add_to_ollama, ollama_blob, write_gguf
from tests.support.library import hub  # noqa: F401
from tests.support.replies import load, reply

# ruff: noqa: F811 - `hub` is a fixture


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("large"), num_hidden_layers=8)


@pytest.fixture
def lm_studio(hub):
    return Path.home() / ".lmstudio" / "models"


@pytest.fixture
def ollama(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path / "ollama"


@pytest.fixture
def tiny(pair, tmp_path):
    return write_gguf(pair[0], tmp_path / "tiny.gguf", "Q8_0").read_bytes()


def by_title():
    return {model.title: model for model in local_models()}


def stamps(*folders):
    return {path: path.stat().st_mtime_ns for folder in folders for path in folder.rglob("*")}


def test_each_model_is_listed_with_whether_it_loads_and_its_drafts(hub, lm_studio, ollama, large, pair, tiny):
    write_gguf(large, lm_studio / "maker/large-GGUF/large-Q4_0.gguf", "Q4_0", split_max_tensors=40)
    write_gguf(pair[0], lm_studio / "maker/large-GGUF/mmproj-F16.gguf", keys={"general.architecture": "clip"})
    write_gguf(pair[0], lm_studio / "maker/other/other.gguf", keys={"general.architecture": "mamba"})
    write_checkpoint(lm_studio / "mlx-community/tiny-4bit", quantization={"bits": 4})
    add_to_ollama(ollama, "library/tiny/latest", model=tiny)
    add_to_ollama(ollama, "library/cut/1b", model=tiny[:-100])
    add_to_ollama(ollama, "library/far/cloud")
    fetch_weights([locate(name, ignore_progress) for name in ("test/tiny", "test/foreign")], ignore_progress)
    hub.requests.clear()

    models = by_title()
    target = models.pop("maker/large-GGUF/large-Q4_0-00001-of-00002.gguf")
    assert (target.keeper, target.spec.storage.label) == ("LM Studio", "Q4_0")
    assert target.size == sum(path.stat().st_size for path in lm_studio.rglob("large-Q4_0-*"))
    assert target.drafts == ("test/tiny", "ollama:tiny:latest")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("draftlight_models.hub.library.LARGEST_FOREIGN_DRAFT", 0.4)
        lenient = by_title()[target.title]
    assert (lenient.drafts[2:], lenient.foreign_drafts) == (("test/foreign",), ("test/foreign",))
    causes = {
        "maker/other/other.gguf": "the architecture 'mamba'",
        "mlx-community/tiny-4bit": "Pre-quantised",
        "ollama:cut:1b": "cut short",
        "ollama:far:cloud": "no GGUF file on this machine",
    }
    for title, cause in causes.items():
        model = models.pop(title)
        assert cause in model.problem and model.spec is None
    assert {title: (model.problem, model.drafts) for title, model in models.items()} == dict.fromkeys(
        ["ollama:tiny:latest", "test/tiny", "test/foreign"], ("", ())
    )
    assert hub.requests == []


def test_a_file_that_changes_is_read_again(lm_studio, pair):
    file = write_gguf(pair[0], lm_studio / "maker/tiny/tiny.gguf")
    assert by_title()["maker/tiny/tiny.gguf"].spec
    file.write_bytes(b"?" + file.read_bytes()[1:])
    assert "not a GGUF file" in by_title()["maker/tiny/tiny.gguf"].problem


def test_lm_studios_folder_is_found_where_it_has_been_moved(hub, pair, tmp_path):
    write_gguf(pair[0], tmp_path / "drive/maker/tiny/tiny.gguf")
    (tmp_path / "studio").mkdir()
    write_json(tmp_path / "studio/settings.json", {"downloadsFolder": str(tmp_path / "drive")})
    Path.home().mkdir()
    (Path.home() / ".lmstudio-home-pointer").write_text(f"{tmp_path / 'studio'}\r\n")
    assert list(by_title()) == ["maker/tiny/tiny.gguf"]


def test_a_model_of_ollamas_runs_with_its_parameters_and_nothing_there_changes(ollama, tiny, tmp_path):
    add_to_ollama(
        ollama, "library/tiny/latest", model=tiny, params=b'{"temperature": 0.25}', system=b"Rhyme."
    )
    before = stamps(ollama)
    engine = load("ollama:tiny")
    bare = load(tmp_path / "tiny.gguf")
    rhyming, brief = ([Message("system", text), Message("user", "hi")] for text in ("Rhyme.", "Be brief."))
    for given, meant in (("hi", rhyming), (brief, brief)):
        ours, expected = reply(engine, given, limit=6), reply(bare, meant, limit=6)
        assert (ours.prompt_ids, ours.ids) == (expected.prompt_ids, expected.ids)
    assert engine.default_sampling.temperature == 0.25
    assert main(["models", "remove", "ollama:tiny", "--yes"]) == 1
    assert stamps(ollama) == before


def test_ollamas_stops_and_penalties_are_honoured_but_never_cut_reasoning_or_a_call(ollama, tiny):
    def loaded(**parameters):
        add_to_ollama(ollama, "library/tiny/latest", model=tiny, params=json.dumps(parameters).encode())
        return load("ollama:tiny")

    stops = ["<think>", "</think>\n", "<tool_call>", "", "USER:"]
    engine = loaded(top_k=-1, presence_penalty=1.5, frequency_penalty=0.5, top_p=7, stop=stops)
    sampling = engine.default_sampling
    assert (sampling.top_k, sampling.presence_penalty, sampling.frequency_penalty) == (0, 1.5, 0.5)
    assert sampling.top_p == 1 and "top-p must be" in " ".join(engine.pair.fast_paths.findings.notices)
    assert engine.template.end_texts == ("USER:",)
    whole = reply(engine, limit=12).text
    stop = whole[len(whole) // 2 :][:2]
    assert reply(loaded(stop=[stop]), limit=12).text == whole[: whole.index(stop)]


def test_top_k_of_minus_one_is_off_in_a_header_and_in_a_folder(tmp_path):
    folder = write_checkpoint(tmp_path / "folder")
    write_json(folder / "generation_config.json", {"top_k": -1, "presence_penalty": 1.5})
    file = write_gguf(folder, tmp_path / "a.gguf", keys={"general.sampling.top_k": -1})
    defaults = [locate(str(each), ignore_progress).reader.defaults().sampling for each in (folder, file)]
    assert defaults == [{"top_k": 0, "presence_penalty": 1.5}, {"top_k": 0}]


def test_without_a_template_in_its_file_only_a_gemma_of_ollamas_chats(ollama, pair, tmp_path):
    for name, folder in (("gemma4", write_convertible(tmp_path / "g", "gemma4")), ("llama2", pair[0])):
        file = write_gguf(folder, tmp_path / "a.gguf", keys={"tokenizer.chat_template": None})
        add_to_ollama(ollama, f"library/{name}/latest", model=file.read_bytes())
    models = by_title()
    assert models["ollama:gemma4:latest"].spec
    assert "in Ollama's own language" in models["ollama:llama2:latest"].problem


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("ollama:Tiny", "ollama:tiny:latest"),
        ("ollama:tiny:1B", "ollama:tiny:1b"),
        ("ollama:someone/tuned", "ollama:someone/tuned:v2"),
        ("ollama:hf.co/maker/Tiny-GGUF:Q8_0", "ollama:hf.co/maker/Tiny-GGUF:Q8_0"),
    ],
)
def test_a_model_of_ollamas_is_named_as_in_ollama(ollama, tiny, typed, name):
    for each in ("library/tiny/latest", "library/tiny/1b", "someone/tuned/v2"):
        add_to_ollama(ollama, each, model=tiny)
    add_to_ollama(ollama, "maker/Tiny-GGUF/Q8_0", "manifests/hf.co", model=tiny)
    assert locate(typed, ignore_progress).name == name


def test_a_manifest_that_lists_other_manifests_is_followed(ollama, tiny):
    manifest = add_to_ollama(ollama, "library/tiny/latest", "manifests-v2/ollama.com", model=tiny)
    child = ollama_blob(ollama, manifest.read_bytes(), "application/vnd.docker.distribution.manifest.v2+json")
    absent = {"digest": "sha256:" + "0" * 64, "format": "safetensors"}
    write_json(manifest, {"manifests": [absent, child | {"format": "gguf"}]})
    assert locate("ollama:tiny", ignore_progress).path.read_bytes() == tiny


def test_a_mistake_with_ollama_is_named(ollama, tiny):
    with pytest.raises(DraftlightError, match="set OLLAMA_MODELS"):
        locate("ollama:tiny", ignore_progress)
    add_to_ollama(ollama, "library/tuned/latest", model=tiny, adapter=b"GGUF")
    add_to_ollama(ollama, "library/broken/latest").write_text('{"layers": 3}')
    causes = {
        "ollama:tiny": "which has ollama:broken:latest, ollama:tuned:latest",
        "ollama:tuned": "LoRA adapter",
        "ollama:broken": "is damaged",
        "qwen3:8b": "write ollama:qwen3:8b",
    }
    for name, cause in causes.items():
        with pytest.raises(DraftlightError, match=cause):
            locate(name, ignore_progress)


def test_the_list_says_what_fits_and_why_a_model_does_not_load(ollama, tiny, capsys, monkeypatch):
    from draftlight_backend.loading import probe
    from draftlight_backend.machine.host import HostMemory

    add_to_ollama(ollama, "library/tiny/latest", model=tiny)
    add_to_ollama(ollama, "library/cut/latest", model=tiny[:-100])

    def listed(*flags):
        assert main(["models", "list", *flags]) == 0
        return capsys.readouterr().out

    text = listed()
    assert "The file of ollama:cut:latest is cut short" in text and "Q8_0  yes, in 3" in text
    monkeypatch.setattr(probe, "host_memory", lambda: HostMemory(10**8, 10**8))
    rows = {row["id"]: (row["loads"], row["fits"]) for row in json.loads(listed("--json")) if row["kept_by"]}
    assert rows == {"ollama:cut:latest": (False, None), "ollama:tiny:latest": (True, False)}


def test_a_gguf_target_takes_its_draft_from_disk_unless_told_otherwise(lm_studio, large, pair):
    target = write_gguf(large, lm_studio / "maker/large/large.gguf", "Q8_0")
    assert load(target, load_draft=True).info.draft_model is None
    draft = write_gguf(pair[0], lm_studio / "maker/tiny/tiny.gguf", "Q4_0")
    assert load(target, load_draft=True).info.draft_model == str(draft)
    assert load(target).info.draft_model is None
