"""Small templates in the formats of the families, with tokenizers that have those families' marks."""

from typing import NamedTuple

import torch

from draftlight_models.text.message import Tool
from draftlight_models.text.template import ChatTemplate, read_template
from draftlight_models.text.tokenizer import load_tokenizer
from tests.support.checkpoints import edit_json, write_byte_tokenizer
from tests.support.replies import certain, scripted

WEATHER = Tool(
    "weather",
    "Tells the weather.",
    {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
        "required": ["city"],
    },
)
CLOCK = Tool("clock", "Tells the time.", {"type": "object", "properties": {}})

IM = ["<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
GEMMA4_MARKS = ["<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", '<|"|>', "<|tool>", "<tool|>"]
GEMMA4_MARKS += ["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"]


def chatml(head, body, tail):
    turns = "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n"
    return head + turns + body + "<|im_end|>\n{% endfor %}<|im_start|>assistant\n" + tail


def listing(how):
    return "{% if tools %}<|im_start|>system\n{{ tools | tojson }} " + how + "<|im_end|>\n{% endif %}"


RESULT = "{{ '<tool_response>\n' ~ m.content ~ '\n</tool_response>' if m.role == 'tool' else m.content }}"
UNLESS_THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
JSON_CALL = """{% for c in m.tool_calls or [] %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}"""
XML_CALL = """{% for c in m.tool_calls or [] %}<tool_call>
<function={{ c.function.name }}>
{% for key, value in c.function.arguments.items() %}<parameter={{ key }}>
{{ value }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}"""
# It has levels of effort, keeps earlier reasoning unless told not to, and takes one system message.
QWEN38 = """{% set effort = reasoning_effort | default('xhigh') %}
{% if effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('no such effort') }}{% endif %}
{% if enable_thinking is not false and effort != 'medium' %}<|im_start|>system
Effort: {{ effort }}<|im_end|>
{% endif %}"""
KEPT_REASONING = """{% if m.role == 'system' and not loop.first %}{{ raise_exception('too late') }}{% endif %}
{% if m.role == 'assistant' and preserve_thinking is not false %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}"""
QWEN38 += chatml(
    listing("Use <tool_call><function=name>."),
    KEPT_REASONING + RESULT + XML_CALL,
    "<think>\n{% if enable_thinking is false %}{{ '\n' }}</think>\n\n{% endif %}",
)
GEMMA3 = """{{ bos_token }}{% for m in messages %}
{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('take turns') }}{% endif %}
<start_of_turn>{{ 'user' if m.role == 'user' else 'model' }}
{{ m.content | trim }}<end_of_turn>
{% endfor %}<start_of_turn>model
{{ '' }}"""
GEMMA4 = """{{ bos_token }}{% if enable_thinking or tools %}<|turn>system
{{ '<|think|>' if enable_thinking }}{% for t in tools or [] %}<|tool>declaration:{{ t.function.name }}<tool|>
{%- endfor %}<turn|>
{% endif %}{% for m in messages %}{% if m.role == 'tool' %}
<|tool_response>response:{value:<|"|>{{ m.content }}<|"|>}<tool_response|>{% else %}
<|turn>{{ 'model' if m.role == 'assistant' else m.role }}
{% if m.reasoning_content %}<|channel>thought
{{ m.reasoning_content }}<channel|>{% endif %}
{{ m.content if m.tool_calls -}}
{% for c in m.tool_calls or [] %}<|tool_call>call:{{ c.function.name }}{{ '{' }}
{%- for key, value in c.function.arguments | dictsort %}{{ key }}:<|"|>{{ value }}<|"|>
{%- endfor %}}<tool_call|>
{%- else %}{{ m.content | trim }}<turn|>
{% endfor %}{% endif %}{% endfor %}{% if messages[-1].role != 'tool' %}<|turn>model
{% endif %}"""
HARMONY_MARKS = ["<|call|>", "<|return|>", "<|channel|>", "<|message|>", "<|constrain|>"]
HARMONY = """<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}<|end|>
{%- if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}{% if m.tool_calls %}
{%- if m.content and m.thinking %}{{ raise_exception('one or the other') }}{% endif %}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
{%- set c = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ c.name }}
{{- '<|channel|>commentary json<|message|>' ~ c.arguments | tojson }}<|call|>
{%- elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant"""
LLAMA3_MARKS = ["<|eom_id|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]
LLAMA3 = """{% if tools %}{{ tools | tojson }} {"name": a name, "parameters": dictionary of argument name}
{% endif %}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>
{% if m.tool_calls %}{% if m.tool_calls[1:] %}{{ raise_exception('one call at a time') }}{% endif %}
{% set c = m.tool_calls[0].function %}{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}
{%- else %}{{ m.content }}{% endif %}<|eot_id|>{% endfor %}<|start_header_id|>assistant<|end_header_id|>"""
MISTRAL_MARKS = ["[INST]", "</s>", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[ARGS]", "[CALL_ID]"]


def mistral(calls):
    return (
        """{{ tools | tojson if tools }}{% for m in messages %}
{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] * (m.role == 'tool') %}
{% if id | length != 9 %}{{ raise_exception('an id has nine letters') }}{% endif %}{% endfor %}
{% if m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}{{ m.content }}
{%- elif m.role != 'assistant' %}[INST]{{ m.content }}[/INST]{% else %}{{ m.content }}"""
        + calls
        + "</s>{% endif %}{% endfor %}"
    )


MISTRAL_LIST = "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | tojson }}{% endif %}"
MISTRAL_NAMED = """{% for c in m.tool_calls or [] %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]
{{- c.function.arguments | tojson }}{% endfor %}"""


class Family(NamedTuple):
    template: str
    special: list  # its second is the token that ends a turn
    ordinary: list


FAMILIES = {
    "smollm2": Family(chatml("", "{{ m.content }}", "{{ '' }}"), IM, []),
    # Its template lists tools but drops earlier calls, and a system prompt overrules its thinking switch.
    "smollm3": Family(
        chatml(
            listing("Use <tool_call>."),
            "{{ m.content }}",
            "{% if enable_thinking is false or '/no_think' in messages[0].content %}"
            "<think>\n\n</think>\n{% endif %}",
        ),
        IM,
        TAGS,
    ),
    "qwen3": Family(chatml(listing("Use <tool_call>."), RESULT + JSON_CALL, UNLESS_THINKING), IM, TAGS),
    "qwen3.5": Family(
        chatml(
            listing("Use <tool_call><function=name>."),
            RESULT + XML_CALL,
            "<think>\n{% if enable_thinking is false %}{{ '\n' }}</think>\n\n{% endif %}",
        ),
        IM,
        TAGS,
    ),
    "gemma3": Family(GEMMA3, ["<start_of_turn>", "<end_of_turn>"], []),
    "gemma4": Family(GEMMA4, GEMMA4_MARKS, []),
    "gpt-oss": Family(HARMONY, HARMONY_MARKS, []),
    "llama3": Family(LLAMA3, LLAMA3_MARKS, []),
    "mistral-nemo": Family(mistral(MISTRAL_LIST), MISTRAL_MARKS, []),
    "mistral-small": Family(mistral(MISTRAL_NAMED), MISTRAL_MARKS, []),
    "granite": Family(
        chatml(listing("Use <|tool_call|>."), "{{ m.content }}", "{{ '' }}"), [*IM, "<|tool_call|>"], []
    ),
}


def write_family_text(folder, name, template=None):
    """The config's own end token is not the one that ends a turn, as with Gemma."""
    family = FAMILIES[name]
    write_byte_tokenizer(folder, template or family.template)
    listed = [(text, True) for text in family.special] + [(text, False) for text in family.ordinary]
    added = {
        str(token): {"content": text, "special": special, "normalized": False}
        for token, (text, special) in enumerate(listed, 300)
    }
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    if name == "gpt-oss":
        edit_json(folder / "tokenizer_config.json", eos_token="<|return|>")
    return folder


class Puppet:
    """An engine with a real tokenizer and template, whose target and draft a test can swap at any time."""

    def __init__(self, folder, context=4096):
        self.tokenizer = load_tokenizer(folder)
        self.template = ChatTemplate(read_template(folder), self.tokenizer)
        self.size = self.tokenizer.size
        self.prompt = []
        self.model = None
        logits = lambda tokens: self.model(tokens[len(self.prompt) :])  # noqa: E731
        self.engine = scripted(logits, logits, context=context, vocabulary=self.size)
        self.engine.tokenizer, self.engine.template = self.tokenizer, self.template
        self.engine.end_tokens = self.template.end_tokens
        reply = self.engine.reply

        def noting_the_prompt(request, steering):
            self.engine.pair.invalidate_caches()
            for event in reply(request, steering):
                self.prompt = list(getattr(event, "prompt_token_ids", self.prompt))
                yield event

        self.engine.reply = noting_the_prompt

    def says(self, text):
        """The model writes this, with control tokens by their names, and then ends its turn."""
        script = [*self.template.raw_ids(text), max(self.template.end_tokens)]
        self.model = lambda written: certain(script[min(len(written), len(script) - 1)], self.size)

    def babbles(self, seed):
        """The model is random, but likes what closes things, so that its replies end."""
        table = torch.randn(97, self.size, generator=torch.Generator().manual_seed(seed))
        for token in range(self.size):
            spelt = self.tokenizer.token_bytes(token)
            table[:, token] += 3.5 * (
                spelt in (b'"', b"}", b"]", b",", b"") or (spelt[:1] == b"<" and token >= 300)
            )
        self.model = lambda written: table[hash(tuple(written)) % 97]

    def prompt_text(self):
        pieces = self.tokenizer.pieces
        return b"".join(self.tokenizer.token_bytes(t) or pieces[t].encode() for t in self.prompt).decode()
