"""Downloads, against a mock hub."""

import errno
import json
import os
import shutil
import threading
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from draftlight_backend.loading.pipeline import load_engine
from draftlight_backend.requests import LoadOptions
from draftlight_models.errors import Cancelled, DraftlightError
from draftlight_models.hub import transfer
from draftlight_models.hub.catalog import DRAFT_FOR
from draftlight_models.hub.inventory import stored
from draftlight_models.hub.names import hub_name
from draftlight_models.hub.sources import is_downloaded, locate
from draftlight_models.progress import ignore_progress
from tests.support.hub import TOKEN
from tests.support.library import hub, pull  # noqa: F401
from tests.support.processes import run, start, wait_for
from tests.support.replies import load, reply

# ruff: noqa: F811 - `hub` is a fixture


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def partial_files(hub):
    return list(hub.cache.rglob("*.incomplete"))


def cancel_part_way(hub, name="test/tiny"):
    def cancel(progress):
        if progress.in_bytes and progress.done >= int(0.6 * progress.total):
            raise Cancelled

    hub.weights_released.clear()
    with pytest.raises(Cancelled):
        pull(name, report=cancel)
    hub.weights_released.set()
    return partial_files(hub)[0]


def test_a_sharded_model_downloads_with_progress_and_then_starts_without_the_hub(hub):
    first = run("generate", "hi", "--model=test/sharded", "--max-tokens=3", "--json", **hub.environment)
    assert len(json.loads(first.stdout)["tokens"]) == 3, first.stderr
    assert "Downloading test/sharded: 100%" in first.stderr
    assert not any(path.endswith(".bin") for _, path in hub.requests)
    assert all("test/sharded" in path for _, path in hub.requests)
    hub.requests.clear()
    assert (len(reply(load("test/sharded"), limit=3).ids), hub.requests) == (3, [])


def test_other_tools_see_the_files(hub, pair):
    pull("test/tiny")
    path = huggingface_hub.hf_hub_download("test/tiny", "model.safetensors", local_files_only=True)
    scan = huggingface_hub.scan_cache_dir(hub.cache)
    assert Path(path).read_bytes() == weights(pair[0])
    assert ([repo.repo_id for repo in scan.repos], scan.warnings) == (["test/tiny"], [])


def test_a_mirror_that_lists_files_only_by_branch_delivers_the_model(hub, pair):
    hub.lists_commits = False
    pull("test/tiny")
    path = Path(huggingface_hub.hf_hub_download("test/tiny", "model.safetensors", local_files_only=True))
    assert (path.parent.name, path.read_bytes()) == (hub.commit, weights(pair[0]))


def test_a_download_killed_at_60_percent_resumes_and_leaves_no_orphan(hub, pair):
    held = int(0.6 * len(weights(pair[0])))
    hub.weights_released.clear()
    process = start("models", "pull", "test/tiny", **hub.environment)
    try:
        wait_for(lambda: hub.weight_requests and [p.stat().st_size for p in partial_files(hub)] == [held])
    finally:
        process.kill()
        process.communicate(timeout=30)
    hub.weights_released.set()
    assert not stored("test/tiny").ready
    assert weights(pull("test/tiny")) == weights(pair[0])
    assert [asked for _, _, asked, _ in hub.weight_requests] == [0, held]
    assert partial_files(hub) == [] and stored("test/tiny").ready


@pytest.mark.parametrize("trouble", ["no ranges", "a hole", "a new revision"])
def test_a_cancelled_download_ends_right_whatever_happened_since(hub, pair, trouble):
    partial = cancel_part_way(hub)
    if trouble == "a hole":
        partial.write_bytes(bytes(partial.stat().st_size))
    elif trouble == "a new revision":
        hub.commit, hub.models["test/tiny"] = "1" * 40, pair[1]
    else:
        hub.ranges = False
    assert weights(pull("test/tiny")) == weights(hub.models["test/tiny"])
    assert partial_files(hub) == [] and len(hub.weight_requests) == (3 if trouble == "a hole" else 2)


def test_a_connection_that_keeps_breaking_is_resumed_until_it_brings_nothing(hub, pair, monkeypatch):
    monkeypatch.setattr(transfer, "RETRY_WAITS_S", (0, 0))
    hub.most_bytes = 100_000
    assert weights(pull("test/tiny")) == weights(pair[0])
    assert [asked for _, _, asked, _ in hub.weight_requests] == [*range(0, len(weights(pair[0])), 100_000)]
    hub.most_bytes = 0
    with pytest.raises(DraftlightError, match=r"test/draft .* Check the connection"):
        pull("test/draft")


@pytest.mark.parametrize("damage", [lambda d: d[::-1], lambda d: d + b"more", lambda d: d[:-1]])
def test_a_file_damaged_on_the_way_is_not_kept(hub, damage):
    hub.in_transit = damage
    with pytest.raises(DraftlightError, match=r"model\.safetensors of test/tiny arrived damaged"):
        pull("test/tiny")
    assert partial_files(hub) == [] and not is_downloaded("test/tiny")


def test_two_downloads_of_one_model_fetch_it_once(hub, pair):
    seen = []
    hub.weights_released.clear()
    first = threading.Thread(target=pull, args=("test/tiny",))
    first.start()
    wait_for(lambda: hub.weight_requests)

    def release_once_waiting(progress):
        if progress.in_bytes and progress.done:
            seen.append(progress.done)
            hub.weights_released.set()

    assert weights(pull("test/tiny", report=release_once_waiting)) == weights(pair[0])
    first.join(30)
    assert len(hub.weight_requests) == 1 and seen[0] < seen[-1]


def test_speed_counts_only_what_this_run_received(hub, monkeypatch):
    held, reports = cancel_part_way(hub).stat().st_size, []
    file = locate("test/tiny", ignore_progress).missing_weights()[0]
    meter = transfer.Meter("", [file], reports.append, in_bytes=True)
    for now, received in ((100, 0), (102, 3000), (120, 3000), (124, 3400)):
        meter.received = received
        with monkeypatch.context() as patch:
            patch.setattr(transfer.time, "monotonic", lambda now=now: now)
            meter.show()
    assert [each.bytes_per_s for each in reports] == [None, 1500, None, 100] and reports[0].done == held


def test_a_disk_with_room_for_one_model_is_refused_before_any_weights(hub, pair, monkeypatch):
    room = transfer.SPARE_DISK_BYTES + 1.5 * len(weights(pair[0]))
    monkeypatch.setattr(transfer, "free_disk_bytes", lambda: room)
    with pytest.raises(DraftlightError, match=r"test/tiny and test/draft needs .* HF_HOME"):
        load("test/tiny", "test/draft")
    assert hub.weight_requests == []
    assert load("test/tiny").info.model == "test/tiny"


def test_a_disk_that_fills_in_the_second_shard_leaves_the_model_incomplete(hub, monkeypatch):
    def fsync(descriptor):
        if len(hub.weight_requests) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(DraftlightError, match=r"filled up .* test/sharded"):
        patch.setattr(os, "fsync", fsync)
        pull("test/sharded")
    assert not stored("test/sharded").ready
    assert load("test/sharded").info.model == "test/sharded" and len(hub.weight_requests) == 2


@pytest.mark.parametrize("says_so", [True, False])
def test_without_links_the_files_are_stored_in_place(hub, pair, monkeypatch, says_so):
    def refuse(*arguments):
        if says_so:
            raise PermissionError

    monkeypatch.setattr(Path, "symlink_to", refuse)
    assert weights(pull("test/tiny")) == weights(pair[0]) and stored("test/tiny").ready


@pytest.mark.parametrize("as_draft", [False, True])
@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("test/tyni", "spelling"),
        ("test/private", "HF_TOKEN if it is private"),
        ("test/gated", "Accept its terms"),
        ("./a/b/c", "neither a folder"),
    ],
)
def test_a_model_that_cannot_be_had_gives_its_id_and_the_next_step(hub, model, advice, as_draft):
    with pytest.raises(DraftlightError, match=f"{model}.*{advice}"):
        load(*["test/tiny"] * as_draft, model)
    assert hub.weight_requests == []


def test_the_token_goes_to_the_hub_alone_and_into_no_log(hub, monkeypatch, caplog):
    caplog.set_level("DEBUG")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    pull("test/private")
    assert [authorization for *_, authorization in hub.weight_requests] == [None]
    monkeypatch.setenv("HF_TOKEN", TOKEN + "\x7f")
    with pytest.raises(DraftlightError, match="HF_TOKEN holds") as refusal:
        pull("test/tiny")
    assert "test/private" in caplog.text and TOKEN not in caplog.text + str(refusal.value)


def test_offline_a_cached_target_runs_without_its_missing_draft(hub, monkeypatch):
    pull("test/tiny")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setitem(DRAFT_FOR, "test/tiny", "test/draft")
    info = load_engine(LoadOptions("test/tiny", device="cpu")).info
    assert info.draft_model is None and "test/draft is not downloaded" in info.notices[0]
    with pytest.raises(DraftlightError, match="test/draft is not downloaded yet, and HF_HUB_OFFLINE"):
        load("test/tiny", "test/draft")
    assert hub.requests == []


def test_a_draft_that_does_not_suit_is_refused_before_any_weights(hub):
    with pytest.raises(DraftlightError, match=r"test/mute cannot draft for test/tiny.*no chat template"):
        load("test/tiny", "test/mute")
    assert hub.weight_requests == []


@pytest.mark.parametrize("lacking", ["config.json", "model.safetensors"])
def test_other_formats_are_refused_by_name(hub, pair, tmp_path, lacking):
    folder = hub.models["test/other"] = shutil.copytree(pair[0], tmp_path / "other")
    (folder / lacking).rename(folder / "pytorch_model.bin")
    with pytest.raises(DraftlightError, match=f"test/other has no {lacking}.*not pickles"):
        load("test/other")


@pytest.mark.parametrize("tail", ["", "/", "/tree/main", "/blob/main/config.json", "?library=x#use"])
def test_the_address_of_a_models_page_names_it(tail):
    for host in ("https://huggingface.co", "huggingface.co", "https://hf.co", "hf.co"):
        assert hub_name(f"{host}/a/b.1{tail}") == ("a/b.1", None)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("http://127.0.0.2/a/b", "not on huggingface.co"),
        ("https://[", "not on huggingface.co"),
        ("https://huggingface.co/datasets/a/b", "not a model's page"),
        ("https://huggingface.co/a/b/tree/v2", "Only the main branch"),
        ("a/../b", "neither"),
        ("a--b/c", "neither"),
        ("~\0", "neither"),
        ("x" * 5000, "neither"),
        ("", "neither"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_name_that_is_no_model_asks_the_hub_nothing(hub, name, cause):
    with pytest.raises(DraftlightError, match=cause):
        locate(name, ignore_progress)
    assert hub.requests == []
