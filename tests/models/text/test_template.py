import pytest
import tokenizers
import transformers

from draftlight_models.errors import DraftlightError
from draftlight_models.hub.sources import locate
from draftlight_models.progress import ignore_progress
from draftlight_models.text.message import Message
from draftlight_models.text.template import ChatTemplate, read_template
from draftlight_models.text.tokenizer import load_tokenizer
from tests.support.checkpoints import (
    CHAT_TEMPLATE,
    SMALL,
    write_byte_tokenizer,
    write_sentencepiece_tokenizer,
)

CHAT = [
    Message("user", "the quick  fox 🦊"),
    Message("assistant", "def add(a, b):\n    return"),
    Message("user", " 你好 and the dog"),
    Message("assistant", "12345"),
    Message("user", "talk"),
]
INSTRUCTIONS = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
)


def prompt_ids(folder, messages):
    return ChatTemplate(read_template(folder), load_tokenizer(folder)).prompt_ids(messages)


def prompt_text(folder, messages):
    return b"".join(map(load_tokenizer(folder).token_bytes, prompt_ids(folder, messages))).decode()


def bytes_adding_bos(folder):
    path = str(write_byte_tokenizer(folder, "{{ bos_token }}" + CHAT_TEMPLATE) / "tokenizer.json")
    library = tokenizers.Tokenizer.from_file(path)
    library.post_processor = tokenizers.processors.TemplateProcessing(
        "<|bos|> $A", special_tokens=[("<|bos|>", 0)]
    )
    library.save(path)
    return folder


def converted_sentencepiece(folder):
    original = write_sentencepiece_tokenizer(folder / "original", INSTRUCTIONS, add_bos_token=True)
    transformers.AutoTokenizer.from_pretrained(original).save_pretrained(folder)
    (folder / "tokenizer.model").unlink(missing_ok=True)
    return folder


@pytest.fixture(
    params=[
        bytes_adding_bos,
        converted_sentencepiece,
        pytest.param(
            lambda f: write_sentencepiece_tokenizer(f, INSTRUCTIONS, add_bos_token=True), id="sentencepiece"
        ),
        pytest.param(lambda f: write_sentencepiece_tokenizer(f, INSTRUCTIONS, legacy=True), id="legacy"),
        pytest.param(lambda f: locate(SMALL, ignore_progress).folder, id="SmolLM2", marks=pytest.mark.real),
    ]
)
def folder(request, tmp_path):
    return request.param(tmp_path)


@pytest.mark.parametrize("messages", [CHAT[:1], CHAT], ids=["turn 1", "turn 3"])
def test_prompt_ids_equal_transformers(folder, messages):
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    expected = oracle.apply_chat_template([vars(m) for m in messages], add_generation_prompt=True)[
        "input_ids"
    ]
    assert prompt_ids(folder, messages) == expected


def test_typed_control_tokens_stay_text(folder):
    controls = load_tokenizer(folder).controls
    typed = "look: " + "".join(controls) + " and <" + " ".join(controls)

    def control_ids(text):
        return [token for token in prompt_ids(folder, [Message("user", text)]) if token in controls.values()]

    assert control_ids(typed) == control_ids("hello")
    assert typed in prompt_text(folder, [Message("user", typed)])


def test_a_strict_template_still_gets_the_system_prompt_and_both_user_turns(tmp_path):
    write_byte_tokenizer(tmp_path, ALTERNATING)
    messages = [Message("system", "be brief"), Message("user", "one"), Message("user", "two")]
    assert prompt_text(tmp_path, messages) == "[user:be brief\n\none\n\ntwo]"
    with pytest.raises(DraftlightError, match="roles must alternate"):
        prompt_ids(tmp_path, [Message("assistant", "hi")])


def test_the_jinja_file_wins_and_has_the_usual_helpers(tmp_path):
    source = "  {% for m in messages[::-1] %}\n{{ m.content | tojson }}{% break %}{% endfor %}"
    source += "{{ strftime_now('%%') }}"
    (write_byte_tokenizer(tmp_path) / "chat_template.jinja").write_text(source)
    assert prompt_text(tmp_path, [Message("assistant", "unread"), Message("user", "<é>")]) == '"<é>"%'


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{% if", "not valid"),
        ("{{ ''.__class__.mro() }}", "unsafe"),
        ("chatml", "does not show the user's message"),
        ("{{ messages[0].content }}", "does not show the user's message"),
        ("{% for m in messages %}{% for part in m.content %}{{ part.url }}{% endfor %}{% endfor %}", "show"),
    ],
)
def test_an_unusable_template_is_refused(tmp_path, template, cause):
    with pytest.raises(DraftlightError, match=cause):
        ChatTemplate(read_template(write_byte_tokenizer(tmp_path, template)), load_tokenizer(tmp_path))


def test_a_raw_prompt_keeps_its_control_tokens_and_gets_one_bos(tmp_path):
    tokenizer = load_tokenizer(bytes_adding_bos(tmp_path))
    template = ChatTemplate(read_template(tmp_path), tokenizer)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)("<|start|>the fox")["input_ids"]
    assert template.raw_ids("<|start|>the fox") == template.raw_ids("<|bos|><|start|>the fox") == expected
