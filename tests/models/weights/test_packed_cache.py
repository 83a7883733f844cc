import os
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from draftlight_models.weights import packed_cache
from draftlight_models.weights.checkpoint import Checkpoint
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.replies import load


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Lists the cache's files, in a folder of this test's own."""
    monkeypatch.setattr(packed_cache, "cache_folder", lambda: tmp_path / "cache")
    return lambda pattern="*.packed": sorted((tmp_path / "cache" / "weights").glob(pattern))


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "model")


@pytest.fixture
def start(monkeypatch, cached):
    """Loads a model, and gives its logits and whether it had to read the checkpoint."""
    reads, read = [], Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda *arguments: reads.append(1) or read(*arguments))

    def start(folder, **options):
        reads.clear()
        engine = load(folder, **options)
        logits = engine.pair.target.score([5, 6, 7]).logits.tolist()
        return SimpleNamespace(logits=logits, packed=bool(reads), notices=engine.info.notices)

    return start


@pytest.mark.parametrize("tied", [False, True])
def test_a_second_start_reads_no_checkpoint_and_each_precision_has_its_own_file(
    tmp_path, start, cached, tied
):
    model = write_checkpoint(tmp_path / "model", tie_word_embeddings=tied)
    cold, warm = ([start(model, quant=quant) for quant in ("int8", "int4")] for _ in range(2))
    assert [each.packed for each in cold + warm] == [True, True, False, False]
    assert [each.logits for each in cold] == [each.logits for each in warm]
    assert cold[0].logits != cold[1].logits and len(cached()) == 2


def test_other_weights_of_the_same_size_and_date_are_noticed(model, start, cached):
    first, stamp = start(model), (model / "model.safetensors").stat()
    write_checkpoint(model, seed=1)
    os.utime(model / "model.safetensors", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert start(model).logits != first.logits and len(cached()) == 1


def test_a_changed_config_or_format_is_packed_again(model, start, monkeypatch):
    start(model)
    edit_json(model / "config.json", num_hidden_layers=1)
    assert start(model).packed
    monkeypatch.setattr(packed_cache, "FORMAT_SOURCES", ("network/rope.py",))
    assert [start(model).packed, start(model).packed] == [True, False]


@pytest.mark.parametrize("seed", range(6))
def test_a_cut_or_damaged_file_is_replaced(model, start, cached, seed):
    expected, (path,) = start(model).logits, cached()
    whole = path.read_bytes()
    at = random.Random(seed).randrange(300 if seed < 2 else len(whole))
    path.write_bytes(whole[:at] if seed % 2 else whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    again = start(model)
    assert (again.packed, again.logits, path.read_bytes()) == (True, expected, whole)


def test_what_a_kill_or_a_removed_model_left_is_cleared(tmp_path, model, start, cached):
    start(write_checkpoint(tmp_path / "gone"))
    shutil.rmtree(tmp_path / "gone")
    (orphan,) = cached()
    orphan.with_name("unfinished").write_bytes(b"half a file")
    start(model)
    assert len(cached()) == 1 and not orphan.exists() and not cached("unfinished")


def test_a_second_launch_does_not_wait_for_the_first_to_write(tmp_path, model, start, cached):
    with FileLock(tmp_path / "cache" / "weights" / "lock"):
        assert start(model).notices == () and not cached()


def test_a_full_disk_is_reported_and_the_model_runs(model, start, cached, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1 << 30))
    result = start(model)
    assert "disk is nearly full" in result.notices[0] and not cached()
    assert torch.tensor(result.logits).isfinite().all()


def test_a_format_source_that_has_moved_is_an_error(model, start, monkeypatch):
    monkeypatch.setattr(packed_cache, "FORMAT_SOURCES", ("moved_away.py",))
    with pytest.raises(RuntimeError, match="moved_away"):
        start(model)
