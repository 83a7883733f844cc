"""A GGUF file gives what the folder that it was made from gives."""

import gguf
import numpy as np
import pytest
import torch
import transformers

from draftlight_backend.steps.interface import Pass
from draftlight_models.config.block_types import BLOCK_TYPES
from draftlight_models.folders import cache_folder
from draftlight_models.readers.folder import FolderReader
from draftlight_models.readers.gguf.header import Strings, read_header
from draftlight_models.readers.gguf.parts import part_on_disk
from draftlight_models.readers.gguf.pre_tokenizers import PRE_TOKENIZERS
from draftlight_models.text.message import Message
from draftlight_models.text.template import ChatTemplate
from tests.support.blocks import loadable, random_blocks
from tests.support.checkpoints import END, write_checkpoint
from tests.support.convertible import write_convertible
from tests.support.families import FAMILIES, WINDOW, write_family
from tests.support.gguf_files import open_gguf, write_gguf
from tests.support.library import hub  # noqa: F401
from tests.support.replies import load, reply

# ruff: noqa: F811 - `hub` is a fixture

TEXTS = [
    "the quick brown fox",
    "  two  spaces   and\ttabs \n\n end ",
    "It's 1234567 o'clock, isn't it?",
    "你好，世界 🦙😶‍🌫️ naïve",
]
CHAT = [Message("user", TEXTS[0]), Message("assistant", "def add(a, b):"), Message("user", TEXTS[3])]


def logits_of(model, tokens):
    engine = load(model, quant="none")
    with torch.inference_mode():
        return engine.pair.target.step(Pass(tokens, 0, len(tokens))).logits


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = write_convertible(tmp_path_factory.mktemp(request.param), request.param)
    return folder, write_gguf(folder, tmp_path_factory.mktemp("gguf") / "model.gguf")


def test_the_logits_are_those_of_transformers(family):
    folder, file = family
    length = WINDOW if folder.name.startswith("mistral") else 2 * WINDOW  # its file has no window
    tokens = torch.randint(300, (length,), generator=torch.Generator().manual_seed(0))
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens[None]).logits[0]
    torch.testing.assert_close(logits_of(file, tokens), expected, atol=2e-4, rtol=1e-3)


def test_the_vocabulary_is_the_folders_and_text_comes_back_whole(family):
    folder, file = family
    tokenizer = open_gguf(file).tokenizer()
    original = FolderReader(folder).tokenizer()
    assert (tokenizer.pieces, tokenizer.controls) == (original.pieces, original.controls)
    for text in TEXTS:
        ids = tokenizer.encode([text])
        prefix = " " * tokenizer.strips_leading_space
        assert b"".join(map(tokenizer.token_bytes, ids)).decode() == prefix + text
        if not text.startswith(" "):  # where Mistral's tokenizer.json adds no space of its own
            assert ids == original.encode([text])


def test_a_prompt_has_one_bos_if_the_file_asks_for_it_and_typed_control_tokens_stay_text(family):
    folder, file = family
    reader = open_gguf(file)
    tokenizer = reader.tokenizer()
    template = ChatTemplate(reader.template(), tokenizer)
    ids = template.prompt_ids(CHAT)
    if (folder / "tokenizer.model").exists():
        assert ids[0] == 1 != ids[1]
    else:
        original = FolderReader(folder)
        assert ids == ChatTemplate(original.template(), original.tokenizer()).prompt_ids(CHAT)

    def controls_in(ids):
        return [token for token in ids if token in tokenizer.controls.values()]

    typed = [*CHAT[:2], Message("user", " ".join(tokenizer.controls))]
    assert controls_in(template.prompt_ids(typed)) == controls_in(ids)


def test_the_header_is_read_as_the_library_reads_it(pair, tmp_path):
    file = write_gguf(pair[0], tmp_path / "a.gguf", "Q4_0", {"flag": True, "numbers": [0.5, 2.0]})
    header = read_header(part_on_disk(file))
    library = gguf.GGUFReader(file)
    for key, field in library.fields.items():
        if not key.startswith("GGUF."):
            value = header.metadata.pop(key)
            value = value.decode() if isinstance(value, Strings) else value
            assert (list(value) if isinstance(value, tuple) else value) == field.contents()
    assert header.metadata == {}
    assert {name: (t.type, t.shape[::-1], t.offset, t.size) for name, t in header.tensors.items()} == {
        t.name: (t.tensor_type.name, tuple(t.shape), t.data_offset, t.n_bytes) for t in library.tensors
    }


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("llama-bpe", "It|'S| |123|456|7| fooBar|,| | x"),
        ("qwen2", "It|'S| |1|2|3|4|5|6|7| fooBar|,| | x"),
        ("qwen35", "It|'S| |1|2| हिन्दी|,| | x"),
        ("smaug-bpe", "It|'S| |123|456|7| fooBar|,| | x"),
        ("smollm", "It|'|S| |1|2|3|4|5|6|7| fooBar|,| | x"),
        ("gpt-2", "It|'|S| 1234567| fooBar|,| | x"),
        ("tekken", "It|'S| |1|2|3|4|5|6|7| foo|Bar|,| | x"),
        ("gpt-4o", "It'S| |123|456|7| foo|Bar|,| | x"),
    ],
)
def test_each_pre_tokenizer_splits_words_in_its_own_way(pair, tmp_path, kind, words):
    file = write_gguf(pair[0], tmp_path / "a.gguf", keys={"tokenizer.ggml.pre": kind})
    text = words.replace("|", "")
    split = open_gguf(file).tokenizer()._library.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in split) == words
    assert PRE_TOKENIZERS[kind].adds_bos == (kind in ("llama-bpe", "tekken"))


def test_end_tokens_and_sampling_come_from_the_file(tmp_path):
    folder = write_family(tmp_path / "folder", "llama3")
    keys = {"tokenizer.ggml.eos_token_id": 0, "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    engine = load(write_gguf(folder, tmp_path / "a.gguf", keys=keys))
    assert engine.end_tokens == {0, END, engine.tokenizer.controls["<|eot_id|>"]}
    assert (engine.default_sampling.temperature, engine.default_sampling.top_k) == (0.6, 20)


def test_a_linear_rope_factor_is_that_of_transformers(tmp_path):
    folder = write_checkpoint(tmp_path / "folder", rope_scaling={"rope_type": "linear", "factor": 4.0})
    file = write_gguf(folder, tmp_path / "a.gguf", keys={"llama.rope.scale_linear": 4.0})
    tokens = torch.arange(20)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens[None]).logits[0]
    torch.testing.assert_close(logits_of(file, tokens), expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_model_is_named_by_any_part_or_its_folder(pair, tmp_path, small_first_shard):
    write_gguf(pair[0], tmp_path / "a.gguf", split_max_tensors=8, small_first_shard=small_first_shard)
    parts = sorted(tmp_path.iterdir())
    expected = reply(load(pair[0]), limit=8).ids
    assert len(parts) == 3 + small_first_shard
    for name in (parts[0], parts[-1], tmp_path):
        assert reply(load(name), limit=8).ids == expected


@pytest.mark.parametrize("gguf_role", [0, 1], ids=["target", "draft"])
def test_a_gguf_file_pairs_with_a_folder(pair, tmp_path, gguf_role):
    models = list(pair)
    models[gguf_role] = write_gguf(pair[gguf_role], tmp_path / "a.gguf", "Q8_0")
    engine = load(*models)
    speculated = reply(engine, k=4, drafter="model", limit=40)
    assert speculated.ids == reply(engine, limit=40).ids and speculated.stats.accepted > 10


def test_rows_are_put_back_in_order_without_a_change_to_their_numbers(pair, tmp_path):
    name = "model.layers.1.self_attn.k_proj.weight"
    stored = open_gguf(write_gguf(pair[0], tmp_path / "a.gguf", "Q5_1")).weights().read(name, 32, 64)
    original = FolderReader(pair[0]).weights().read(name, 32, 64).numpy()
    assert np.array_equal(stored.blocks, gguf.quantize(original, gguf.GGMLQuantizationType.Q5_1))


def test_a_type_with_no_kernel_becomes_int8():
    matrix = random_blocks("NVFP4", 40)
    widened = loadable(matrix)
    assert widened.type == "Q8_0"
    assert (widened.widen() - matrix.widen()).abs().max() <= matrix.widen().abs().max() / 250


@pytest.mark.parametrize(
    ("kind", "quant", "running", "notice", "is_packed"),
    [
        ("Q5_0", "auto", "Q5_0", "", False),
        ("Q4_1", "int4", "Q4_1", "", False),
        ("Q8_0", "int4", "int4", "The Q8_0 weights of FILE are rounded again, to int4.", True),
        ("Q8_0", "none", "float32", "The Q8_0 weights of FILE are widened to floating point.", False),
        ("MXFP4", "auto", "MXFP4", "", False),
        ("F16", "auto", "int8", "", True),
    ],
)
def test_a_file_runs_with_its_own_numbers_or_says_why_not(
    hub, pair, tmp_path, kind, quant, running, notice, is_packed
):
    file = write_gguf(pair[0], tmp_path / "a.gguf", kind)
    engine = load(file, quant=quant, load_draft=False)
    paths = engine.pair.fast_paths
    told = " ".join(paths.findings.notices).replace(str(file), "FILE")
    assert paths.describe().split(", ")[1] == running
    assert notice in told if notice else not told
    assert any(cache_folder().glob("weights/*.packed")) == is_packed
    if running in BLOCK_TYPES:
        assert {segment.format for segment in engine.pair.target.step.network.layers[0].mixer_in} == {kind}
    if is_packed:
        assert reply(load(file, quant=quant), limit=8).ids == reply(engine, limit=8).ids
