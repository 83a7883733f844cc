"""Which numbers the CPU kernels get from a GGUF file, what they take, and what is kept on disk."""

import gguf
import pytest
import torch

from draftlight_backend.backends.interface import AS_STORED, NetworkPlan
from draftlight_models.weights import packed_cache
from tests.support.backends import ON_CPU
from tests.support.gguf_files import write_gguf
from tests.support.replies import load, reply


@pytest.fixture(autouse=True)
def cached(tmp_path, monkeypatch):
    monkeypatch.setattr(packed_cache, "cache_folder", lambda: tmp_path / "cache")
    return lambda: list((tmp_path / "cache").glob("weights/*.packed"))


@pytest.mark.parametrize(
    ("kind", "quant", "formats", "is_cached"),
    [
        ("Q8_0", "auto", {"Q8_0"}, False),
        ("Q5_1", "auto", {"Q5_1"}, False),
        ("Q4_1", "int8", {"Q4_1"}, False),
        ("Q4_1", "int4", {"Q4_1"}, False),
        ("Q5_1", "int4", {"Q4_0", "Q5_0", "Q8_0"}, True),
        ("MXFP4", "auto", {"MXFP4"}, False),
        ("F16", "auto", {"Q8_0"}, True),
    ],
)
def test_a_file_keeps_its_blocks_unless_it_must_be_rounded(
    pair, tmp_path, cached, kind, quant, formats, is_cached
):
    if kind not in gguf.GGMLQuantizationType.__members__:
        pytest.skip("this version of gguf lacks the type")
    file = write_gguf(pair[0], tmp_path / "model.gguf", kind)
    cold, warm = (load(file, quant=quant).pair.target for _ in range(2))
    network = cold.step.network
    matrices = [network.embedding, network.head]
    for layer in network.layers:
        matrices += [layer.mixer_in, layer.mixer_out, *layer.feed_forward]
    segments = [segment for matrix in matrices for segment in matrix]
    assert {segment.format for segment in segments} == formats
    estimate = ON_CPU[0].weight_bytes(NetworkPlan(network.spec, quant.replace("auto", AS_STORED)))
    assert estimate == network.bytes_read_each_pass() + network.embedding[0].panels.nbytes
    assert bool(cached()) == is_cached
    assert torch.equal(cold.score([5, 6, 7]).logits, warm.score([5, 6, 7]).logits)


def test_a_quantised_file_says_the_same_at_any_k(pair, tmp_path):
    engine = load(write_gguf(pair[0], tmp_path / "model.gguf", "Q5_0"), pair[1])
    plain, *drafted = (reply(engine, "the quick", k, limit=24).ids for k in (0, 3, "auto"))
    assert drafted == [plain, plain]
