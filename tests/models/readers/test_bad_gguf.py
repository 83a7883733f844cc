"""A file that cannot run is refused by name, from its header alone."""

import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import torch

from draftlight_models.errors import DraftlightError
from draftlight_models.hub.sources import locate
from draftlight_models.progress import ignore_progress
from draftlight_models.readers.gguf.header import read_header
from draftlight_models.readers.gguf.parts import part_on_disk
from draftlight_models.text.template import ChatTemplate
from tests.support.gguf_files import write_gguf
from tests.support.replies import load


def check(path):
    reader = locate(str(path), ignore_progress).reader
    ChatTemplate(reader.template(), reader.tokenizer())
    reader.defaults()


def refusal(path):
    with pytest.raises(DraftlightError) as refused:
        check(path)
    return str(refused.value)


@pytest.fixture
def file(pair, tmp_path):
    return write_gguf(pair[0], tmp_path / "model.gguf", "Q8_0")


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "clip"}, "a vision projector"),
        ({"general.type": "adapter", "adapter.type": "lora"}, "a LoRA adapter"),
        ({"general.type": "imatrix"}, "an importance matrix"),
        ({"general.architecture": "nomic-bert"}, "an embedding model"),
        ({"llama.pooling_type": 3}, "an embedding model"),
        ({"general.architecture": "mamba"}, "the architecture 'mamba'"),
        ({"llama.expert_count": 8}, "a mixture of experts"),
        ({"llama.rope.scaling.type": "longrope"}, "RoPE scaling of the kind 'longrope'"),
        ({"llama.rope.dimension_count": 8}, "only a part of each head"),
        ({"llama.block_count": 2**31 - 1}, "block_count should be at most 1024"),
        ({"llama.block_count": 3}, "blk.2.attn_norm.weight is missing"),
        ({"llama.block_count": 3}, "blk.2.attn_norm.weight is missing"),
        ({"llama.feed_forward_length": 2**30}, "has the shape (128, 64)"),
        ({"llama.attention.head_count": [4, 4, 4]}, "head_count should be one value, or a list of 2"),
        ({"llama.attention.head_count": [4, 0]}, "llama.attention.head_count should be a whole number"),
        ({"llama.attention.key_length": 2**30}, "key_length should be at most"),
        ({"prism.hadamard.version": 1}, "a Hadamard rotation"),
        ({"llama.embedding_length": None}, "llama.embedding_length is missing"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer.ggml.model should be"),
        ({"tokenizer.ggml.pre": "klingon"}, "The pre-tokenizer 'klingon'"),
        ({"tokenizer.ggml.merges": None}, "tokenizer.ggml.merges is missing"),
        ({"tokenizer.ggml.token_type": [1, 1]}, "a list of 300 numbers"),
        ({"tokenizer.chat_template": None}, "has no chat template"),
        ({"split.count": 3, "split.no": 1}, "one part of a split model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_that_cannot_run_is_named(pair, tmp_path, keys, cause):
    message = refusal(write_gguf(pair[0], tmp_path / "model.gguf", keys=keys))
    assert cause in message and "model.gguf" in message


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("blk.0.attn_output.bias", torch.ones(64), "a tensor 'blk.0.attn_output.bias'"),
        ("rope_freqs.weight", torch.ones(3), "should hold 8 numbers"),
        ("rope_freqs.weight", torch.zeros(8), "should be a positive number"),
        ("output.weight", (np.zeros((300, 64), np.int8), gguf.GGMLQuantizationType.I8), "the type I8"),
    ],
)
def test_a_tensor_that_cannot_run_is_named(pair, tmp_path, name, tensor, cause):
    assert cause in refusal(write_gguf(pair[0], tmp_path / "model.gguf", tensors={name: tensor}))


def test_a_type_that_llama_cpp_has_withdrawn_is_named(file):
    name = b"token_embd.weight"
    overwrite(file, file.read_bytes().index(name) + len(name) + 4 + 2 * 8, struct.pack("<I", 31))
    assert "the type Q4_0_4_4" in refusal(file)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"GGUF\1\0\0\0", "GGUF version 1"),
        (b"GGUF\4\0\0\0", "GGUF version 4"),
        (b"tjgg", "GGML, the format before GGUF"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "a web page"),
        (b"PK\3\4", "not a GGUF file"),
    ],
)
def test_another_format_is_named(file, start, cause):
    overwrite(file, 0, start)
    assert cause in refusal(file)


def test_version_2_loads_and_the_other_byte_order_is_named(file, pair, tmp_path):
    overwrite(file, 4, b"\2")
    check(file)
    assert "big-endian" in refusal(write_gguf(pair[0], tmp_path / "b.gguf", endianess=gguf.GGUFEndian.BIG))


def test_a_file_cut_anywhere_says_so(file):
    whole = file.read_bytes()
    for size in (len(whole) - 1, len(whole) // 2, *range(8000, 0, -97), 3):
        file.write_bytes(whole[:size])
        assert "cut short" in refusal(file)
    file.write_bytes(b"")
    assert "is empty" in refusal(file)


def test_a_missing_file_or_part_is_named(pair, tmp_path):
    first = write_gguf(pair[0], tmp_path / "a.gguf", split_max_tensors=8)
    (tmp_path / "a-00002-of-00003.gguf").unlink()
    assert "a-00002-of-00003.gguf is missing. All parts" in refusal(first)
    assert "There is no file" in refusal("models/absent.gguf")


def test_a_folder_of_several_models_lists_them(pair, tmp_path):
    for kind in ("Q4_0", "Q8_0"):
        write_gguf(pair[0], tmp_path / f"tiny.{kind}.gguf", kind)
    write_gguf(pair[0], tmp_path / "mmproj-f16.gguf", keys={"general.architecture": "clip"})
    assert "has 2 GGUF models: Q4_0 (" in refusal(tmp_path)
    (tmp_path / "tiny.Q4_0.gguf").unlink()
    check(tmp_path)


@pytest.mark.parametrize("after", [b"GGUF\3\0\0\0", b"tokenizer.ggml.tokens\t\0\0\0\b\0\0\0"])
@pytest.mark.parametrize("count", [2**64 - 1, 2**40, 2**26])
def test_a_huge_count_in_a_huge_file_takes_no_memory(file, after, count):
    overwrite(file, file.read_bytes().index(after) + len(after), struct.pack("<Q", count))
    with file.open("r+b") as grown:
        grown.truncate(4 << 30)  # sparse
    tracemalloc.start()
    try:
        assert "damaged" in refusal(file)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_random_damage_to_a_header_gives_a_message_or_a_model(file):
    whole = file.read_bytes()
    header_bytes = min(tensor.offset for tensor in read_header(part_on_disk(file)).tensors.values())
    chance = random.Random(0)
    refused = 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[chance.randrange(header_bytes)] = chance.choice([0, 1, 8, 9, 255, chance.randrange(256)])
        file.write_bytes(damaged)
        try:
            check(file)
        except DraftlightError:
            refused += 1
    assert 100 < refused < 400


def test_weights_that_are_not_numbers_are_refused(file):
    offset = read_header(part_on_disk(file)).tensors["blk.0.ffn_up.weight"].offset
    overwrite(file, offset, np.float16("nan").tobytes())
    with pytest.raises(DraftlightError, match="NaN"):
        load(file)
