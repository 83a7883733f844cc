"""The newer families' tokenizers give transformers' ids from a GGUF file, and their turns end rightly."""

import pytest
import torch
import transformers
from gguf import TokenType

from draftlight_models.errors import DraftlightError
from draftlight_models.readers.folder import FolderReader
from draftlight_models.text.calls.gemma_calls import GemmaCalls
from draftlight_models.text.message import Message, Tool, ToolCall
from draftlight_models.text.template import ChatTemplate
from tests.support.checkpoints import edit_json, write_checkpoint, write_sentencepiece_tokenizer
from tests.support.convertible import write_convertible, write_gemma4_tokenizer
from tests.support.families import write_byte_level
from tests.support.gguf_files import open_gguf, write_gguf

TEXTS = ["the quick brown fox", "  two  spaces\n\n and\ttabs ", "你好 🦙 cafe\u0301 ▁ <0x41>"]
CHAT = [Message("system", "Be brief."), Message("user", "a"), Message("assistant", "b"), Message("user", "c")]
NO_TEMPLATE = {"tokenizer.chat_template": None}
AS_OLLAMA = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4", "gemma4.vision.block_count": 1}


@pytest.fixture(scope="module")
def gemmas(tmp_path_factory):
    names = ("gemma4", "gemma4-e")
    return {n: write_gemma4_tokenizer(write_convertible(tmp_path_factory.mktemp(n), n)) for n in names}


def with_kinds(folder, path, kind, texts):
    """Writes the model with these tokens marked as another kind."""
    vocabulary = open_gguf(write_gguf(folder, path))._vocabulary
    kinds = [
        kind if text in texts else own for text, own in zip(vocabulary.texts, vocabulary.kinds, strict=True)
    ]
    return open_gguf(write_gguf(folder, path, keys={"tokenizer.ggml.token_type": list(map(int, kinds))}))


def prompt_of(reader, chat, thinking=None, tools=()):
    tokenizer = reader.tokenizer()
    ids = ChatTemplate(reader.template(), tokenizer).prompt_ids(chat, thinking=thinking, tools=tools)
    controls = tokenizer.controls.values()
    return "".join(tokenizer.pieces[t] if t in controls else tokenizer.token_bytes(t).decode() for t in ids)


@pytest.mark.parametrize(
    "keys", [{}, AS_OLLAMA, {"tokenizer.ggml.add_bos_token": False}], ids=["llama.cpp", "ollama", "early"]
)
def test_gemma_4_gives_the_ids_of_transformers(gemmas, tmp_path, keys):
    tokenizer = open_gguf(write_gguf(gemmas["gemma4"], tmp_path / "a.gguf", keys=keys)).tokenizer()
    original = transformers.AutoTokenizer.from_pretrained(gemmas["gemma4"])
    assert tokenizer.start_ids == [original.bos_token_id]
    for text in TEXTS:
        ids = tokenizer.encode([text])
        assert ids == original.encode(text, add_special_tokens=False)
        assert b"".join(map(tokenizer.token_bytes, ids)).decode() == text.replace("▁", " ")


def test_gemma_4s_markers_show_in_a_reply_but_cannot_be_typed(gemmas, tmp_path):
    markers = ("<|channel>", "<channel|>", "<|tool_response>")
    reader = with_kinds(gemmas["gemma4"], tmp_path / "a.gguf", TokenType.USER_DEFINED, markers)
    tokenizer = reader.tokenizer()
    assert not set(tokenizer.encode([" ".join(markers)])) & {tokenizer.controls[each] for each in markers}
    assert tokenizer.token_bytes(tokenizer.controls["<channel|>"]) == b"<channel|>"
    ends = {tokenizer.pieces[token] for token in reader.defaults().end_tokens}
    assert ends == {"</s>", "<turn|>", "<|tool_response>"}


def test_a_closing_tag_of_html_does_not_end_gemmas_reply(tmp_path):
    folder = write_byte_level(
        write_checkpoint(tmp_path / "f", vocab_size=320), "a", ["<end_of_turn>", "<eos>"], ["</s>"]
    )
    reader = open_gguf(write_gguf(folder, tmp_path / "a.gguf"))
    tokenizer = reader.tokenizer()
    assert {tokenizer.pieces[t] for t in reader.defaults().end_tokens} == {
        "<|end|>",
        "<end_of_turn>",
        "<eos>",
    }
    assert tokenizer.token_bytes(*tokenizer.encode(["</s>"])) == b"</s>"


@pytest.mark.parametrize(
    ("keys", "composes"),
    [({"pre": "qwen35"}, True), ({"pre": "qwen2"}, True), ({}, False), ({"normalizer.nfc": True}, True)],
)
def test_qwen_composes_accents_as_its_own_tokenizer_does(pair, tmp_path, keys, composes):
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tokenizer = open_gguf(write_gguf(pair[0], tmp_path / "a.gguf", keys=keys)).tokenizer()
    assert (tokenizer.encode(["cafe\u0301"]) == tokenizer.encode(["caf\u00e9"])) == composes


def test_smollm3_takes_a_word_that_no_merge_reaches(pair, tmp_path):
    keys = {"tokenizer.ggml.pre": "smaug-bpe", "tokenizer.ggml.merges": ["h e"]}
    tokenizer = open_gguf(write_gguf(pair[0], tmp_path / "a.gguf", keys=keys)).tokenizer()
    assert [tokenizer.pieces[token] for token in tokenizer.encode([" the"])] == ["Ġthe"]
    assert tokenizer.start_ids == []


def test_ollamas_gemma_3_gets_a_template_and_drops_the_token_with_no_embedding(tmp_path):
    folder = write_convertible(tmp_path / "f", "gemma3")
    vocabulary = open_gguf(write_gguf(folder, tmp_path / "a.gguf"))._vocabulary
    keys = NO_TEMPLATE | {
        "gemma3.vision.block_count": 1,
        "tokenizer.ggml.tokens": [*vocabulary.texts, "<image_soft_token>"],
        "tokenizer.ggml.token_type": [*map(int, vocabulary.kinds), int(TokenType.CONTROL)],
    }
    reader = open_gguf(write_gguf(folder, tmp_path / "b.gguf", keys=keys))
    assert "uses its own" in reader.notices()[0]
    assert prompt_of(reader, CHAT) == (
        "<|bos|><start_of_turn>user\nBe brief.\n\na<end_of_turn>\n<start_of_turn>model\nb<end_of_turn>\n"
        "<start_of_turn>user\nc<end_of_turn>\n<start_of_turn>model\n"
    )
    with pytest.raises(DraftlightError, match="has no chat template"):
        open_gguf(write_gguf(folder, tmp_path / "c.gguf", keys=NO_TEMPLATE)).template()


@pytest.mark.parametrize(
    ("name", "no_thought"), [("gemma4", "<|channel>thought\n<channel|>"), ("gemma4-e", "")]
)
def test_ollamas_gemma_4_gets_a_template_that_switches_thinking(gemmas, tmp_path, name, no_thought):
    reader = open_gguf(write_gguf(gemmas[name], tmp_path / "a.gguf", keys=AS_OLLAMA | NO_TEMPLATE))
    turn = "<|turn>user\na<turn|>\n<|turn>model\n"
    assert prompt_of(reader, CHAT[1:2]) == f"<s>{turn}{no_thought}"
    assert prompt_of(reader, CHAT[1:2], True) == f"<s><|turn>system\n<|think|>\n<turn|>\n{turn}"
    assert prompt_of(reader, CHAT[:2], True) == f"<s><|turn>system\n<|think|>\nBe brief.<turn|>\n{turn}"


def test_gemma_4_after_ollamas_migration_has_its_own_format_for_tools(gemmas, tmp_path):
    keys = NO_TEMPLATE | {"tokenizer.ggml.pre": "gemma4"}
    reader = open_gguf(write_gguf(gemmas["gemma4"], tmp_path / "a.gguf", keys=keys))
    assert isinstance(ChatTemplate(reader.template(), reader.tokenizer()).call_format, GemmaCalls)
    properties = {
        "type": {"type": "string", "enum": ["c", "f"], "description": "Unit"},
        "days": {"type": "array", "items": {"type": "integer"}},
    }
    tool = Tool("sky", "Looks.", {"type": "object", "properties": properties, "required": ["type"]})
    calls = (ToolCall("sky", {"type": "c", "days": [1, 2]}, "1"), ToolCall("wind", {"x": {"up": True}}, "2"))
    chat = [
        Message("user", "a"),
        Message("assistant", "", calls, reasoning="Hm"),
        Message("tool", "calm", tool_call_id="2"),
        Message("tool", "blue", tool_call_id="1"),
    ]
    start = (
        "<s><|turn>system\n<|tool>declaration:sky{description:'Looks.',parameters:{properties:{"
        "days:{items:{type:'INTEGER'},type:'ARRAY'},type:{description:'Unit',enum:['c','f'],type:'STRING'}},"
        "required:['type'],type:'OBJECT'}}<tool|><turn|>\n<|turn>user\na<turn|>\n<|turn>model\n"
    )
    exchange = (
        "<|tool_call>call:sky{days:[1,2],type:'c'}<tool_call|><|tool_call>call:wind{x:{up:true}}<tool_call|>"
        "<|tool_response>response:wind{value:'calm'}<tool_response|>"
        "<|tool_response>response:sky{value:'blue'}<tool_response|>"
    )

    def shown(chat):
        return prompt_of(reader, chat, False, [tool]).replace('<|"|>', "'")

    assert shown(chat) == f"{start}<|channel>thought\nHm\n<channel|>{exchange}"
    assert shown([*chat, *CHAT[2:]]) == (
        f"{start}{exchange}b<turn|>\n<|turn>user\nc<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
    )
    with pytest.raises(DraftlightError, match="instruct or chat version"):  # a base model of llama.cpp's
        open_gguf(write_gguf(gemmas["gemma4"], tmp_path / "b.gguf", keys=NO_TEMPLATE)).template()


def test_gemma_3_adds_no_space_after_a_marker(tmp_path):
    folder = write_convertible(tmp_path / "f", "gemma3")
    (folder / "tokenizer.json").unlink()
    write_sentencepiece_tokenizer(folder)
    tokenizer = open_gguf(write_gguf(folder, tmp_path / "a.gguf")).tokenizer()
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode([1, "user\n", 2, "\n"]))) == b"user\n\n"


@pytest.mark.parametrize("pre", ["default", None])
@pytest.mark.parametrize(
    ("architecture", "token", "words"),
    [
        ("llama", "<|begin_of_text|>", "It|'s| |123|4"),
        ("llama", "<jupyter_start>", "It|'s| |1|2|3|4"),
        ("qwen2", "<|im_start|>", "It|'s| |1|2|3|4"),
        ("llama", "<|unheard_of|>", "It|'|s| |123|4"),
    ],
)
def test_a_missing_pre_tokenizer_is_told_from_the_family(tmp_path, pre, architecture, token, words):
    folder = write_checkpoint(tmp_path / "f", model_type=architecture, vocab_size=320)
    write_byte_level(folder, "a", [token], [])
    biases = {
        f"blk.{layer}.attn_{part}.bias": torch.ones(size)
        for layer in range(2 * (architecture == "qwen2"))
        for part, size in (("q", 64), ("k", 32), ("v", 32))
    }
    reader = open_gguf(write_gguf(folder, tmp_path / "a.gguf", "F32", {"tokenizer.ggml.pre": pre}, biases))
    text = words.replace("|", "")
    split = reader.tokenizer()._library.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in split) == words
    assert bool(reader.notices()) == (token == "<|unheard_of|>")


def test_a_template_that_is_only_a_name_is_written_out_or_refused(tmp_path):
    folder = write_checkpoint(tmp_path / "f")

    def readers(name):
        edit_json(folder / "tokenizer_config.json", chat_template=name)
        return FolderReader(folder), open_gguf(write_gguf(folder, tmp_path / "a.gguf"))

    for reader in readers("chatml\n"):
        assert prompt_of(reader, CHAT[1:2]) == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    for reader in readers("mistral-v7"):
        with pytest.raises(DraftlightError, match="only the name 'mistral-v7'"):
            reader.template()
