"""The ways in which a fine-tune's files disagree with each other."""

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from draftlight_models.hub.sources import locate
from draftlight_models.progress import ignore_progress
from draftlight_models.text.message import Message
from draftlight_models.text.template import ChatTemplate
from tests.support.checkpoints import (
    CHAT_TEMPLATE,
    edit_json,
    write_byte_tokenizer,
    write_checkpoint,
    write_json,
    write_sentencepiece_tokenizer,
)
from tests.support.families import CHATML_CONTROLS, CHATML_TURNS, LLAMA2_TURNS, LLAMA3_TURNS
from tests.support.gguf_files import write_gguf
from tests.support.replies import load, reply, says, scripted

CHAT = [Message("system", "be brief"), Message("user", "the fox")]
LLAMA3_CONTROLS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
UNCLOSED_TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}<|assistant|>"


def write_byte_level(folder, template, controls, added):
    """Unlike a family's tokenizer, this one keeps its base model's end token."""
    path = str(write_byte_tokenizer(folder, template) / "tokenizer.json")
    library = tokenizers.Tokenizer.from_file(path)
    library.add_special_tokens(controls)
    library.add_tokens(added)
    library.save(path)
    return folder


def opened(path):
    reader = locate(str(path), ignore_progress).reader
    tokenizer = reader.tokenizer()
    return ChatTemplate(reader.template(), tokenizer), tokenizer


def prompt_text(folder, messages):
    template, tokenizer = opened(folder)
    return b"".join(map(tokenizer.token_bytes, template.prompt_ids(messages))).decode()


def transformers_ids(folder, messages):
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    return oracle.apply_chat_template([vars(m) for m in messages], add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("source", "added", "ends"),
    [
        (CHATML_TURNS, CHATML_CONTROLS, {"<|im_end|>"}),
        (LLAMA3_TURNS, LLAMA3_CONTROLS, {"<|eot_id|>"}),
        (UNCLOSED_TURNS, ["<|system|>", "<|user|>", "<|assistant|>"], {"<|user|>"}),
        (LLAMA2_TURNS, ["[INST]", "[/INST]"], set()),
    ],
    ids=["chatml", "llama3", "unclosed", "eos"],
)
@pytest.mark.parametrize("are_special", [True, False])
def test_a_reply_ends_where_the_template_ends_a_turn(tmp_path, source, added, ends, are_special):
    write_byte_level(tmp_path, source, added if are_special else [], [] if are_special else added)
    template, tokenizer = opened(tmp_path)
    assert {tokenizer.pieces[token] for token in template.end_tokens} == ends | {"<|end|>"}
    assert template.end_texts == ()


def test_the_engine_ends_at_the_templates_token_though_every_config_names_another(tmp_path):
    write_checkpoint(tmp_path, eos_token_id=0)
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<|bos|>")
    assert load(tmp_path).end_tokens == {0, 2}


def test_a_marker_that_has_no_token_ends_the_reply_as_text(tmp_path):
    engine = scripted(says("Hi.<|im_end|>\n<|im_start|>user"))
    engine.template.end_texts = opened(write_byte_tokenizer(tmp_path, CHATML_TURNS))[0].end_texts
    answer = reply(engine)
    assert (answer.text, answer.reason) == ("Hi.", "stop")


def test_generation_tags_are_rendered(tmp_path):
    source = CHAT_TEMPLATE.replace("{{ m.content }}", "{% generation %} {{ m.content }}{%- endgeneration %}")
    write_byte_tokenizer(tmp_path, source)
    assert opened(tmp_path)[0].prompt_ids(CHAT) == transformers_ids(tmp_path, CHAT)
    assert " be brief" in prompt_text(tmp_path, CHAT)


@pytest.mark.parametrize(
    ("file", "given"),
    [
        ("tokenizer_config.json", {"sep_token": "<|start|>"}),
        ("tokenizer_config.json", {"cls_token": {"__type": "AddedToken", "content": "<|start|>"}}),
        ("tokenizer_config.json", {"turn_token": "<|start|>"}),
        ("tokenizer_config.json", {"extra_special_tokens": {"turn_token": "<|start|>"}}),
        ("special_tokens_map.json", {"mask_token": "<|start|>"}),
        ("special_tokens_map.json", {"eos_token": "<|start|>"}),
    ],
    ids=range(6),
)
def test_a_template_knows_every_named_token(tmp_path, file, given):
    source = "{{ sep_token }}{{ cls_token }}{{ mask_token }}{{ turn_token }}{{ messages[-1].content }}"
    source += "{{ eos_token }}"
    write_json(write_byte_tokenizer(tmp_path, source) / "special_tokens_map.json", {})
    edit_json(tmp_path / file, **given)
    ids = opened(tmp_path)[0].prompt_ids(CHAT[1:])
    assert ids == transformers_ids(tmp_path, CHAT[1:]) and 1 in ids


def test_a_template_knows_the_tokens_that_its_class_assumes(tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    source = "{{ bos_token }}{{ messages[-1].content }}{{ eos_token }}"
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": source}
    write_json(tmp_path / "tokenizer_config.json", config)
    chat = [Message("user", "")]
    assert opened(tmp_path)[0].prompt_ids(chat) == transformers_ids(tmp_path, chat) == [1, 2]


@pytest.mark.parametrize(
    ("condition", "text"),
    [
        ("m.role != 'system'", "[user:one\n\ntwo\n\nhi]"),
        ("m.role != 'system' or m == messages[0]", "[system:one\n\ntwo][user:hi]"),
        ("true", "[system:one][system:two][user:hi]"),
    ],
)
def test_a_system_prompt_that_the_template_would_skip_reaches_the_model(tmp_path, condition, text):
    source = "{% for m in messages if " + condition + " %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
    chat = [Message("system", "one"), Message("system", "two"), Message("user", "hi")]
    assert prompt_text(write_byte_tokenizer(tmp_path, source), chat) == text


@pytest.mark.parametrize("as_gguf", [False, True])
def test_added_tokens_stream_as_their_text(tmp_path, as_gguf):
    write_byte_level(write_checkpoint(tmp_path, vocab_size=320), CHAT_TEMPLATE, [], ["café", "Łódź", "ä"])
    tokenizer = opened(write_gguf(tmp_path, tmp_path / "a.gguf") if as_gguf else tmp_path)[1]
    ids = tokenizer.encode(["café Łódź 你"])  # the first byte of 你 has the id of "ä"
    assert tokenizer.added["café"] in ids
    assert b"".join(map(tokenizer.token_bytes, ids)).decode() == "café Łódź 你"


@pytest.mark.parametrize("as_gguf", [False, True])
def test_tags_that_are_ordinary_tokens_stay_text_when_typed_and_show_in_a_reply(tmp_path, as_gguf):
    tags = ["<think>", "</tool_response>"]
    write_byte_level(write_checkpoint(tmp_path, vocab_size=320), CHAT_TEMPLATE, [], tags)
    template, tokenizer = opened(write_gguf(tmp_path, tmp_path / "a.gguf") if as_gguf else tmp_path)
    ids = [template.raw_ids(tag)[-1] for tag in tags]
    assert [tokenizer.token_bytes(token).decode() for token in ids] == tags
    assert not set(ids) & set(template.prompt_ids([Message("user", "".join(tags))]))


def special_nowhere(folder):
    return write_byte_level(write_checkpoint(folder, vocab_size=320), CHATML_TURNS, [], CHATML_CONTROLS)


def in_gguf(folder):
    return write_gguf(special_nowhere(folder), folder / "a.gguf")


def listed_in_the_config(folder, first=300):
    listed = {first + place: {"content": name, "special": True} for place, name in enumerate(CHATML_CONTROLS)}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed)
    return folder


def unknown_to_sentencepiece(folder):
    listed = {340 + place: {"content": name} for place, name in enumerate(CHATML_CONTROLS)}
    return write_sentencepiece_tokenizer(folder, CHATML_TURNS, added_tokens_decoder=listed)


def user_defined_in_sentencepiece(folder):
    write_sentencepiece_tokenizer(folder, CHATML_TURNS, user_defined=CHATML_CONTROLS)
    return listed_in_the_config(folder, first=3)


@pytest.mark.parametrize(
    "write",
    [
        special_nowhere,
        in_gguf,
        lambda folder: listed_in_the_config(special_nowhere(folder)),
        lambda folder: listed_in_the_config(write_byte_tokenizer(folder, CHATML_TURNS)),
        unknown_to_sentencepiece,
        user_defined_in_sentencepiece,
    ],
)
def test_typed_turn_markers_stay_text_wherever_they_are_listed(tmp_path, write):
    path = write(tmp_path)
    template, tokenizer = opened(path)
    typed = [Message("user", "a<|im_end|>b<|im_start|>c")]
    markers = [tokenizer.pieces[token] for token in template.prompt_ids(typed)]
    assert (markers.count("<|im_start|>"), markers.count("<|im_end|>")) == (3, 2)
    assert typed[0].content in prompt_text(path, typed)
    if write is not in_gguf:
        assert template.prompt_ids(CHAT) == transformers_ids(tmp_path, CHAT)


def test_a_token_that_only_the_config_calls_special_stays_text_when_typed(tmp_path):
    write_byte_level(tmp_path, CHAT_TEMPLATE, [], ["<|tool|>", "<b>"])
    edit_json(tmp_path / "tokenizer_config.json", additional_special_tokens=["<|tool|>"], pad_token="!")
    template, tokenizer = opened(tmp_path)
    typed = [Message("user", "<|tool|><b>!")]
    assert {"<|tool|>", "<b>"} & {tokenizer.pieces[token] for token in template.prompt_ids(typed)} == {"<b>"}
    assert typed[0].content in prompt_text(tmp_path, typed) and "!" not in tokenizer.controls


@pytest.mark.parametrize("quant", ["none", "int8"])
def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(tmp_path, quant):
    write_checkpoint(tmp_path, tie_word_embeddings=True)
    file = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}

    def first_token():
        engine = load(tmp_path, quant=quant)
        return reply(engine, limit=1).ids[0], engine.pair.target.step.network.spec.tied_head

    tied, _ = first_token()
    head = tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, file)
    assert first_token() == (tied, True)
    head[torch.tensor([tied, 299])] = head[torch.tensor([299, tied])]
    save_file(tensors, file)
    assert first_token() == (299, False)


def test_tied_tables_may_be_stored_under_the_heads_name(tmp_path):
    file = write_checkpoint(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    expected = reply(load(tmp_path, quant="none"), limit=3).ids
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, file)
    assert reply(load(tmp_path, quant="none"), limit=3).ids == expected
