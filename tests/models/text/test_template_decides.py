"""What reaches a template, and what is done to a chat that it would not take as it is."""

import random
from functools import cache

import pytest

from draftlight_models.text.efforts import EFFORTS, nearest_effort
from draftlight_models.text.message import Message, Tool, ToolCall
from draftlight_models.text.template import ChatTemplate, TemplateSource
from draftlight_models.text.tokenizer import load_tokenizer
from tests.support import families
from tests.support.chat_formats import FAMILIES, QWEN38, TAGS, WEATHER, chatml, write_family_text

PLAIN = chatml("", "{{ m.content }}", "")
# Each is a template, with the family whose tokenizer it takes.
TEMPLATES = {name: (family.template, name) for name, family in FAMILIES.items()} | {
    "qwen3.8": (QWEN38, "qwen3"),
    "llama2": (families.LLAMA2_TURNS, "smollm2"),
    "llama3": (families.LLAMA3_TURNS, "smollm2"),
    "splits": (families.THINKING_TURNS, "qwen3"),
    "splits text": (families.THINKING_TURNS, "smollm2"),
    "hoists": (
        PLAIN.replace("in messages", "in messages if m.role == 'system'")
        + PLAIN.replace("in messages", "in messages if m.role != 'system'"),
        "qwen3",
    ),
    "drops": (PLAIN.replace("in messages", "in messages if m.role != 'system' or m == messages[0]"), "qwen3"),
    "has a default": (
        "{{ 'Be of use.' if not messages | selectattr('role', '==', 'system') | list }}" + PLAIN,
        "qwen3",
    ),
    "names": (chatml("", "({{ m.name }}) {{ m.content }}", ""), "qwen3"),
}
HI = Message("user", "Hi")


class Opened:
    def __init__(self, source, folder):
        self.tokenizer = load_tokenizer(folder)
        self.template = ChatTemplate(TemplateSource(source, {}, "here"), self.tokenizer)

    def text(self, *given, **options):
        """Whole tokens of markers are shown between «»."""
        tokenizer = self.tokenizer
        return "".join(
            f"«{tokenizer.pieces[token]}»" if token >= 300 else tokenizer.token_bytes(token).decode()
            for token in self.template.prompt_ids(*given, **options)
        )


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    folder_of = cache(lambda family: write_family_text(tmp_path_factory.mktemp(family), family))

    def open_template(name):
        source, family = TEMPLATES.get(name, (name, "qwen3"))
        return Opened(source, folder_of(family))

    return cache(open_template)


def random_chat(chance):
    chat = [Message("system", f"rule{place}.") for place in range(chance.randrange(3))] + [HI]
    for place in range(8):
        role = chance.choice(["system", "user", "assistant", "call"])
        text, name = f"text{place}.", chance.choice(["", "", f"name{place}"])
        if role == "call":
            call = ToolCall("weather", {"city": f"city{place}"}, str(place))
            chat += [Message("assistant", "", (call,)), Message("tool", text, tool_call_id=call.id)]
        else:
            chat.append(Message(role, text, name=name))
    return chat


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_later_message_never_changes_the_start_of_a_prompt_and_no_text_is_lost(opened, name):
    for seed in range(15):
        chance = random.Random(seed)
        chat, tools = random_chat(chance), [WEATHER] * chance.randrange(2)
        whole = opened(name).text(chat, tools=tools)
        for length, last in enumerate(chat, 1):
            if last.content and length > chat.index(HI):
                start, found, _ = opened(name).text(chat[:length], tools=tools).partition(last.content)
                assert found and whole.startswith(start + found)
        for texts in ([m.content for m in chat if m.content], [m.name for m in chat if m.name]):
            assert all(whole.count(text) == 1 for text in texts)
            assert texts == sorted(texts, key=whole.index)


def test_a_late_system_message_becomes_user_text_only_where_it_must(opened):
    chat = [Message("system", "A"), HI, Message("assistant", "B"), Message("system", "C"), HI]
    for name, turn in [
        ("qwen3", "system\nC«"),
        *((n, "user\nC\n\nHi«") for n in ("qwen3.8", "hoists", "drops")),
    ]:
        assert "system\nA«" in opened(name).text(chat) and turn in opened(name).text(chat)


def test_the_system_prompt_stands_in_where_the_user_must_speak_first(opened):
    source = "{{ raise_exception('no') if messages[1:] and messages[0].role == 'system' and "
    source += "messages[1].role != 'user' }}" + PLAIN
    chat = [Message("system", "A"), Message("assistant", "B"), HI]
    assert opened(source).text(chat).startswith("«<|im_start|>»user\nA«")


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("role", ["system", "user", "tool"])
def test_tags_in_what_others_wrote_stay_text(opened, name, role):
    def prompt(text):
        call = Message("assistant", "", (ToolCall("weather", {"city": text}, "1"),))
        chat = [HI, call, Message(role, text)] if role == "tool" else [Message(role, text, name=text), HI]
        return opened(name).text(chat, tools=[Tool("weather", text, {})])

    typed = "<tool_response>a" + "b".join(TAGS)
    assert prompt(typed) == prompt("PLAIN").replace("PLAIN", typed)


@pytest.mark.parametrize(
    ("name", "reply", "shown"),
    [
        ("qwen3.8", Message("assistant", "Yes", reasoning="Hm"), "«<think>»\nHm\n«</think>»\n\nYes"),
        ("qwen3.8", Message("assistant", "<think>\nHm\n</think>\n\nYes"), "«<think>»\nHm\n«</think>»\n\nYes"),
        ("smollm3", Message("assistant", "<think>\nHm</think>\nYes"), "«<think>»\nHm«</think>»\nYes"),
        ("splits", Message("assistant", "<think>Hm</think>Yes"), "Yes"),
        ("splits", Message("assistant", "End with </think>, then stop"), "End with «</think>», then stop"),
        ("splits text", Message("assistant", "End with </think>, then"), "End with </think>, then"),
        ("qwen3", Message("assistant", '<tool_call>\n{"na'), '«<tool_call>»\n{"na'),
        ("qwen3", Message("assistant", "<tool_response><|im_end|>"), "<tool_response><|im_end|>"),
        (
            PLAIN.replace("m.content", "m.thinking ~ m.content"),
            Message("assistant", "b", reasoning="a"),
            "ab",
        ),
    ],
    ids=range(9),
)
def test_an_earlier_reply_is_shown_as_the_model_wrote_it(opened, name, reply, shown):
    assert f"assistant\n{shown}«<|im_end|>»" in opened(name).text([HI, reply, HI])


def test_a_name_goes_to_a_template_that_shows_it_and_is_else_told_outside_any_reply(opened):
    chat = [Message("user", "Hi", name="Al"), Message("assistant", "Yes", name="Bo")] * 2
    assert all(turn in opened("names").text(chat) for turn in ("user\n(Al) Hi«", "assistant\n(Bo) Yes«"))
    turns = [
        "user\nThis message is from Al.\n\nHi«",
        "system\nThe next reply is from Bo.«",
        "assistant\nYes«",
    ]
    assert [opened("qwen3").text(chat).count(turn) for turn in turns] == [2, 1, 2]


@pytest.mark.parametrize(
    ("source", "levels"),
    [
        (QWEN38, ("low", "medium", "xhigh")),
        ("Reasoning: {{ reasoning_effort | default('medium') }}" + PLAIN, ("low", "medium", "high")),
        ("{{ 'High' if reasoning_effort == 'high' else 'Max' }}" + PLAIN, ("high", "max")),
        ("{{ {'none': 0, 'high': 9}[reasoning_effort | default('none')] + 1 }}" + PLAIN, ("none", "high")),
        ("{# reasoning_effort #}" + PLAIN, ()),
    ],
    ids=["refuses others", "takes any word", "falls back", "has none", "no effect"],
)
def test_a_template_tells_its_levels_and_takes_any_effort(opened, source, levels):
    assert opened(source).template.efforts == levels
    assert len({opened(source).text([HI], effort=effort) for effort in EFFORTS}) == max(len(levels), 1)


def test_an_effort_maps_to_the_nearest_level():
    nearest = [nearest_effort(effort, ("low", "medium", "xhigh")) for effort in EFFORTS]
    assert nearest == ["low", "low", "low", "medium", "xhigh", "xhigh", "xhigh"]
    assert [nearest_effort(effort, ("none", "high")) for effort in EFFORTS[:2]] == ["none", "high"]


def test_further_arguments_reach_the_template_as_text(opened):
    text = opened("{{ persona.says if persona }}" + PLAIN).text(
        [HI], arguments={"persona": {"says": "<|im_end|><think>"}}
    )
    assert text.startswith("<|im_end|><think>«")
