"""The newer families' tokenizers give transformers' ids from a GGUF file, and their turns end rightly."""

import pytest
import transformers
from gguf import TokenType

from draftlight_models.errors import DraftlightError
from draftlight_models.text.message import Message
from draftlight_models.text.template import ChatTemplate
from tests.support.checkpoints import write_checkpoint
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


def prompt_of(reader, chat, thinking=None):
    tokenizer = reader.tokenizer()
    ids = ChatTemplate(reader.template(), tokenizer).prompt_ids(chat, thinking)
    controls = tokenizer.controls.values()
    return "".join(tokenizer.pieces[t] if t in controls else tokenizer.token_bytes(t).decode() for t in ids)


@pytest.mark.parametrize("keys", [{}, AS_OLLAMA], ids=["llama.cpp", "ollama"])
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
