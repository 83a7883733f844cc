"""One GGUF file of a repository is downloaded alone, against a mock hub."""

import shutil

import pytest
from huggingface_hub import constants

from draftlight.cli import main
from draftlight_models.errors import Cancelled, DraftlightError
from draftlight_models.hub.inventory import stored_models
from draftlight_models.hub.offers import offers_of
from draftlight_models.hub.sources import fetch_weights, is_downloaded, locate
from draftlight_models.hub.variants import SeveralVariants, matching, variants_among
from draftlight_models.progress import ignore_progress
from tests.support.checkpoints import write_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.library import hub  # noqa: F401
from tests.support.replies import load, reply

# ruff: noqa: F811 - `hub` is a fixture

REPO = "test/tiny-GGUF"


@pytest.fixture
def repo(hub, pair, tmp_path):
    folder = hub.models[REPO] = tmp_path / "repo"
    for kind in ("Q4_0", "Q8_0"):
        write_gguf(pair[0], folder / f"tiny-{kind}.gguf", kind)
    write_gguf(pair[0], folder / "F16" / "tiny-f16.gguf", "F16", split_max_tensors=12)
    write_gguf(pair[0], folder / "mmproj-F32.gguf", keys={"general.architecture": "clip"})
    return folder


def pull(name, report=ignore_progress):
    source = locate(name, report)
    fetch_weights([source], report)
    return source


def states():
    return {model.name: model.ready for model in stored_models()}


def fetched(hub):
    """The projector's header is read, to learn that it does not suit."""
    return {file for _, file, _, _ in hub.weight_requests} - {"mmproj-F32.gguf"}


@pytest.mark.parametrize(
    "name",
    [
        f"{REPO}:Q4_0",
        f"{REPO}:q4_0",
        f"{REPO}:tiny-Q4_0.gguf",
        f"hf.co/{REPO}:Q4_0",
        f"https://huggingface.co/{REPO}/blob/main/tiny-Q4_0.gguf",
        f"https://huggingface.co/{REPO}/resolve/main/tiny-Q4_0.gguf?download=true",
        f"https://huggingface.co/{REPO}?show_file_info=tiny-Q4_0.gguf",
    ],
)
def test_only_the_named_file_is_fetched(hub, repo, name):
    source = pull(name)
    assert (source.name, source.path.read_bytes()) == (f"{REPO}:Q4_0", (repo / "tiny-Q4_0.gguf").read_bytes())
    assert fetched(hub) == {"tiny-Q4_0.gguf"} and states() == {f"{REPO}:Q4_0": True}
    assert [path.name for path in source.folder.iterdir()] == ["tiny-Q4_0.gguf"]


def test_a_split_file_downloads_whole_and_then_runs_without_the_hub(hub, repo):
    first = reply(load(f"{REPO}:F16"), limit=4).ids
    assert fetched(hub) == {f"F16/tiny-f16-0000{part}-of-00002.gguf" for part in (1, 2)}
    hub.requests.clear()
    assert (reply(load(f"{REPO}:F16"), limit=4).ids, hub.requests) == (first, [])


def test_a_repository_of_several_offers_each_and_leaves_nothing_on_disk(hub, repo):
    with pytest.raises(SeveralVariants, match=r"has 3 GGUF models: Q4_0 .*Name one") as several:
        locate(REPO, ignore_progress)
    offers = offers_of(several.value, ignore_progress)
    assert [offer.name for offer in offers] == [f"{REPO}:{kind}" for kind in ("Q4_0", "Q8_0", "F16")]
    assert offers[2].size == sum(path.stat().st_size for path in (repo / "F16").iterdir())
    assert [offer.spec.storage and offer.spec.storage.label for offer in offers] == ["Q4_0", "Q8_0", None]
    assert len(fetched(hub)) == 1 and not hub.cache.exists()


def test_a_repository_of_one_needs_no_type_and_offline_the_one_on_disk_runs(hub, repo, monkeypatch):
    hub.models["test/one"] = repo / "F16"
    assert pull("test/one").name == "test/one:F16"
    pull(f"{REPO}:Q8_0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(REPO, ignore_progress).name == f"{REPO}:Q8_0"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (f"{REPO}:Q5_K_M", "has no Q5_K_M. It has Q4_0"),
        (f"{REPO}:mmproj-F32.gguf", "vision projector"),
        ("test/tiny:Q4_K_M", "has no GGUF files"),
    ],
)
def test_a_wrong_name_is_refused_before_any_download(hub, repo, name, cause):
    with pytest.raises(DraftlightError, match=cause):
        pull(name)
    assert fetched(hub) == set()


def test_a_file_that_cannot_run_is_refused_from_its_header_on_the_hub(hub, repo, pair):
    write_gguf(pair[0], repo / "tiny-Q5_0.gguf", "Q5_0", {"llama.expert_count": 8})
    with pytest.raises(DraftlightError, match="mixture of experts"):
        pull(f"{REPO}:Q5_0")
    assert not hub.cache.exists()


def test_a_cancelled_file_resumes_even_after_another_of_its_repository_has_come(hub, repo):
    def cancel(progress):
        if progress.in_bytes and progress.done >= int(0.6 * progress.total):
            raise Cancelled

    hub.weights_released.clear()
    with pytest.raises(Cancelled):
        pull(f"{REPO}:Q8_0", cancel)
    hub.weights_released.set()
    pull(f"{REPO}:Q4_0")
    assert states() == {f"{REPO}:Q4_0": True, f"{REPO}:Q8_0": False} and not is_downloaded(f"{REPO}:Q8_0")
    whole = (repo / "tiny-Q8_0.gguf").read_bytes()
    assert pull(f"{REPO}:Q8_0").path.read_bytes() == whole
    assert hub.weight_requests[-1][2] == int(0.6 * len(whole))
    assert list(hub.cache.rglob("*.incomplete")) == []


def test_pull_mends_one_file_and_remove_takes_one_file(hub, repo):
    kept = pull(f"{REPO}:Q4_0").path
    damaged = pull(f"{REPO}:Q8_0").path
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:-9] + bytes(9))
    assert main(["models", "pull", f"{REPO}:Q8_0"]) == 0 and damaged.read_bytes() == whole
    assert main(["models", "remove", f"{REPO}:q8_0", "--yes"]) == 0
    assert [path.name for path in hub.cache.glob("*/blobs/*")] == [kept.readlink().name]
    assert main(["models", "remove", f"{REPO}:Q4_0", "--yes"]) == 0
    assert list(hub.cache.glob("models--*")) == []


def test_files_are_labelled_as_their_publishers_name_them():
    files = [
        "qwen2.5-7b-instruct-q4_k_m-00002-of-00002.gguf",
        "Qwen3-8B-UD-Q4_K_XL.gguf",
        "model.i1-IQ4_XS.gguf",
        "a-Q8_0.gguf",
        "b-Q8_0.gguf",
        "plain.gguf",
        "README.md",
    ]
    labels = {variant.label for variant in variants_among(dict.fromkeys(files, 1))}
    assert labels == {"Q4_K_M", "UD-Q4_K_XL", "IQ4_XS", "a-Q8_0.gguf", "b-Q8_0.gguf", "plain.gguf"}


def test_drafters_and_importance_matrices_are_not_models():
    companions = ["MTP/mtp-a-Q8_0.gguf", "dflash-a-Q8_0.gguf", "imatrix_unsloth.gguf", "a-BF16.imatrix.gguf"]
    models = ["a-MTP-Q8_0.gguf", "a-Q4_K_M-imatrix.gguf", "imatrix/a-IQ4_XS.gguf"]
    variants = variants_among(dict.fromkeys(companions + models, 1))
    assert [each.files[0] for each in matching(variants, None)] == sorted(models)
    assert [each.files[0] for each in matching(variants, "Q8_0")] == ["a-MTP-Q8_0.gguf"]
    assert [each.files[0] for each in matching(variants, "mtp-a-Q8_0.gguf")] == companions[:1]


def test_a_type_finds_unsloths_mixture_only_where_the_hub_has_no_plain_one(hub, repo, monkeypatch):
    (repo / "tiny-Q4_0.gguf").rename(repo / "tiny-UD-Q4_K_M.gguf")
    assert pull(f"{REPO}:q4_k_m").name == f"{REPO}:UD-Q4_K_M"
    shutil.copy(repo / "tiny-Q8_0.gguf", repo / "tiny-Q4_K_M.gguf")
    assert locate(f"{REPO}:Q4_K_M", ignore_progress).path.name == "tiny-Q4_K_M.gguf"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(f"{REPO}:Q4_K_M", ignore_progress).path.name == "tiny-UD-Q4_K_M.gguf"


@pytest.mark.parametrize("on_hub", [False, True])
def test_different_models_in_one_place_each_have_their_name_and_their_own_figures(
    hub, pair, tmp_path, on_hub
):
    folder = hub.models[REPO] = tmp_path / "mixed"
    write_gguf(pair[0], folder / "large-Q8_0.gguf", "Q8_0")
    write_gguf(write_checkpoint(tmp_path / "deep", num_hidden_layers=5), folder / "deep-F16.gguf", "F16")
    for name in ("embed-Q4_0.gguf", "embed-Q4_1.gguf"):
        write_gguf(pair[1], folder / name, "Q4_0", {"llama.pooling_type": 1})
    with pytest.raises(SeveralVariants, match=r"large-Q8_0\.gguf \(") as several:
        locate(REPO if on_hub else str(folder), ignore_progress)
    offers = offers_of(several.value, ignore_progress)
    assert {each.label: each.spec and len(each.spec.layers) for each in offers} == {
        "large-Q8_0.gguf": 2,
        "deep-F16.gguf": 5,
        "embed-Q4_0.gguf": None,
        "embed-Q4_1.gguf": None,
    }
    assert all(("an embedding model" in each.problem) == (each.spec is None) for each in offers)


@pytest.mark.parametrize("removed", [REPO, f"{REPO}:Q4_0"])
def test_removing_one_format_of_a_repository_frees_its_size_and_keeps_the_other(hub, repo, pair, removed):
    shutil.copytree(pair[0], repo, dirs_exist_ok=True)
    for name in (REPO, f"{REPO}:Q4_0"):
        pull(name)

    def bytes_held():
        return sum(path.stat().st_size for path in hub.cache.glob("*/blobs/*"))

    before = bytes_held()
    sizes = {model.name: model.size for model in stored_models()}
    assert main(["models", "remove", removed, "--yes"]) == 0
    assert before - bytes_held() == sizes.pop(removed)
    assert states() == dict.fromkeys(sizes, True)
