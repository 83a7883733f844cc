"""Each family's way of marking turns, reasoning and tools."""

import pytest
import transformers

from draftlight_models.text.markers import THINK, THOUGHT_CHANNEL
from draftlight_models.text.message import Message, Tool, ToolCall
from draftlight_models.text.template import ChatTemplate, read_template
from draftlight_models.text.tokenizer import load_tokenizer
from tests.support.chat_formats import FAMILIES, WEATHER, write_family_text

TURNS = ["the quick  fox 🦊", "def add(a, b):\n    return", " 你好 and", "12345", "talk"]
CHAT = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(TURNS)]
EXCHANGE = [
    Message("user", "Rain?"),
    Message("assistant", "", (ToolCall("weather", {"city": "Oslo"}, "c1"),), reasoning="Hm"),
    Message("tool", "Sunny", tool_call_id="c1"),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write_family_text(tmp_path_factory.mktemp(name), name) for name in FAMILIES}


def opened(folder):
    tokenizer = load_tokenizer(folder)
    return ChatTemplate(read_template(folder), tokenizer), tokenizer


@pytest.mark.parametrize("name", FAMILIES)
def test_prompt_ids_equal_transformers_on_turns_1_and_3(folders, name):
    template, _ = opened(folders[name])
    oracle = transformers.AutoTokenizer.from_pretrained(folders[name])
    for chat in (CHAT[:1], CHAT):
        for thinking in (None, True, False):
            switch = {} if thinking is None else {"enable_thinking": thinking}
            expected = oracle.apply_chat_template(chat, add_generation_prompt=True, **switch)["input_ids"]
            assert template.prompt_ids([Message(**each) for each in chat], thinking) == expected


@pytest.mark.parametrize(
    ("name", "ends", "tags", "calls"),
    [
        ("smollm2", {"<|im_end|>"}, None, "JsonCalls"),
        ("smollm3", {"<|im_end|>"}, THINK, "JsonCalls"),
        ("qwen3", {"<|im_end|>"}, THINK, "JsonCalls"),
        ("qwen3.5", {"<|im_end|>"}, THINK, "XmlCalls"),
        ("gemma3", {"<end_of_turn>"}, None, "JsonCalls"),
        ("gemma4", {"<turn|>", "<|tool_response>"}, THOUGHT_CHANNEL, "GemmaCalls"),
        ("llama3", {"<|eot_id|>", "<|eom_id|>"}, None, "NamedCalls"),
        ("mistral-nemo", {"</s>"}, None, "ListedCalls"),
        ("mistral-small", {"</s>"}, None, "NamedCalls"),
        ("granite", {"<|im_end|>"}, None, "ListedCalls"),
    ],
)
def test_a_template_tells_its_familys_marks(folders, name, ends, tags, calls):
    template, tokenizer = opened(folders[name])
    assert {tokenizer.pieces[token] for token in template.end_tokens} == {"<|end|>", *ends}
    assert (template.reasoning_tags, template.can_switch_thinking) == (tags, bool(tags))
    assert type(template.call_format).__name__ == calls


@pytest.mark.parametrize("name", FAMILIES)
def test_tools_calls_and_results_all_reach_the_model_once(folders, name):
    template, tokenizer = opened(folders[name])
    ids = template.prompt_ids([Message("system", "Be brief"), *EXCHANGE], None, [WEATHER])
    text = b"".join(map(tokenizer.token_bytes, ids)).decode()
    assert [text.count(part) for part in ("Be brief", "Rain?", "Oslo", "Sunny")] == [1, 1, 1, 1]
    assert text.index("weather") < text.index("Rain?") < text.rindex("weather") < text.index("Sunny")
    assert ("You can call these tools" in text) == (name in ("smollm2", "gemma3"))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_turn_with_text_and_several_calls_loses_none(folders, name):
    template, tokenizer = opened(folders[name])
    cities = ("Oslo", "Rome")
    calls = tuple(ToolCall("weather", {"city": city}, f"call_for_{city}") for city in cities)
    results = [
        Message("tool", f"Sunny in {city.upper()}", tool_call_id=f"call_for_{city}") for city in cities
    ]
    chat = [EXCHANGE[0], Message("assistant", "Let me see", calls, reasoning="Hm"), *results[::-1]]
    text = b"".join(map(tokenizer.token_bytes, template.prompt_ids(chat, None, [WEATHER]))).decode()
    assert "Let me see" in text and all(text.index(city) < text.index(city.upper()) for city in cities)


def test_harmony_goes_on_past_the_end_of_a_message(folders):
    template, tokenizer = opened(folders["gpt-oss"])
    assert {tokenizer.pieces[token] for token in template.end_tokens} == {"<|return|>", "<|call|>"}
    assert template.efforts == ("low", "medium", "high") and not template.end_texts
    begun = template.begun_ids(Message("assistant", "So", reasoning="Hm"), "<|end|><|start|>assistant")
    assert begun == template.raw_ids(
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>So"
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_control_tokens_in_tools_calls_and_results_stay_text(folders, name):
    template, tokenizer = opened(folders[name])

    def controls_with(text):
        call = ToolCall("weather", {text: text}, text)
        chat = [EXCHANGE[0], Message("assistant", "", (call,), reasoning="Hm"), Message("tool", text)]
        ids = template.prompt_ids(chat, None, [Tool("weather", text, {"properties": {text: {}}})])
        return [token for token in ids if token in tokenizer.controls.values()]

    assert controls_with("".join(tokenizer.controls)) == controls_with("plain")
