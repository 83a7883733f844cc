"""Prefix spaces, added tokens and reasoning tags."""

import pytest
import sentencepiece
import transformers

from draftlight_models.text.message import Message
from draftlight_models.text.template import ChatTemplate, read_template
from draftlight_models.text.tokenizer import load_tokenizer
from tests.support.checkpoints import edit_json, write_byte_tokenizer, write_sentencepiece_tokenizer
from tests.support.families import (
    CHATML_CONTROLS,
    LLAMA2_TURNS,
    MISTRAL_TURNS,
    THINKING_TURNS,
    TINYLLAMA_TURNS,
    write_byte_level,
    write_llama2_tokenizer,
)

CHAT = [Message("user", "the fox"), Message("assistant", "a dog"), Message("user", "talk")]


def template_in(folder):
    return ChatTemplate(read_template(folder), load_tokenizer(folder))


def transformers_ids(folder, messages):
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    return oracle.apply_chat_template([vars(m) for m in messages], add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("normalized", [False, True])
def test_llama_2_gets_the_ids_of_sentencepiece_turn_by_turn(tmp_path, normalized):
    write_llama2_tokenizer(tmp_path, LLAMA2_TURNS, normalized)
    encode = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode
    expected = [1, *encode("[INST] the fox [/INST] a dog "), 2, 1, *encode("[INST] talk [/INST]")]
    assert template_in(tmp_path).prompt_ids(CHAT) == expected


@pytest.mark.parametrize("template", [LLAMA2_TURNS, MISTRAL_TURNS, TINYLLAMA_TURNS], ids=range(3))
@pytest.mark.parametrize(
    "config", [{"legacy": True}, {"legacy": False}, {"add_prefix_space": False}], ids=str
)
def test_tokenizer_model_alone_follows_its_config_as_transformers_does(tmp_path, template, config):
    write_sentencepiece_tokenizer(tmp_path, template, **config)
    assert template_in(tmp_path).prompt_ids(CHAT) == transformers_ids(tmp_path, CHAT)


@pytest.mark.parametrize("legacy", [False, True])
def test_ordinary_tokens_added_to_tokenizer_model_are_used(tmp_path, legacy):
    added = {"340": {"content": "<|user|>", "special": False, "normalized": False}}
    write_sentencepiece_tokenizer(tmp_path, TINYLLAMA_TURNS, added_tokens_decoder=added, legacy=legacy)
    ids = template_in(tmp_path).prompt_ids(CHAT)
    assert ids == transformers_ids(tmp_path, CHAT) and ids.count(340) == 2


def test_think_tags_have_text_even_as_control_tokens(tmp_path):
    write_byte_level(tmp_path, THINKING_TURNS, ["<think>", "</think>", *CHATML_CONTROLS])
    ids = template_in(tmp_path).prompt_ids(CHAT, thinking=False)
    text = b"".join(map(load_tokenizer(tmp_path).token_bytes, ids))
    assert text.endswith(b"talk\nassistant\n<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    ("source", "reasons", "can_switch"),
    [
        ("{{ messages[-1].content }}", False, False),
        ("{{ messages[-1].content }}<think>\n", True, False),
        (THINKING_TURNS, True, True),
        ("{% set enable_thinking = true %}" + THINKING_TURNS, True, False),
        ("{{ raise_exception('no') if enable_thinking else messages[-1].content }}", False, False),
    ],
    ids=["plain", "always", "switch", "overruled", "failing"],
)
def test_a_template_tells_whether_it_reasons_and_can_be_switched(tmp_path, source, reasons, can_switch):
    template = template_in(write_byte_tokenizer(tmp_path, source))
    assert (bool(template.reasoning_tags), template.can_switch_thinking) == (reasons, can_switch)


def test_tags_in_the_vocabulary_alone_mean_that_a_model_may_reason(tmp_path):
    assert template_in(
        write_byte_level(tmp_path, MISTRAL_TURNS, CHATML_CONTROLS, ["<think>", "</think>"])
    ).reasoning_tags


def test_without_a_choice_the_template_sees_no_switch(tmp_path):
    edit_json(
        write_byte_tokenizer(tmp_path) / "tokenizer_config.json",
        chat_template="{{ enable_thinking | default('unset') }} {{ messages[-1].content }}",
    )
    template, token_bytes = template_in(tmp_path), load_tokenizer(tmp_path).token_bytes
    texts = [b"".join(map(token_bytes, template.prompt_ids(CHAT[2:], each))) for each in (None, True, False)]
    assert texts == [b"unset talk", b"True talk", b"False talk"]
