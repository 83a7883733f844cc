"""These chat templates stand in where a model's files have none, or only the name of one."""

import re

from draftlight_models.errors import DraftlightError

CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>assistant\n' }}"
)
# Gemma 3 has no system turn. The system prompt starts the first of the user's.
GEMMA3 = (
    "{{ bos_token }}{% set system = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for turn in messages[1 if system else 0:] %}"
    "<start_of_turn>{{ 'model' if turn.role == 'assistant' else 'user' }}\n"
    "{{ system if loop.first else '' }}{{ turn.content | trim }}<end_of_turn>\n"
    "{% endfor %}{{ '<start_of_turn>model\n' }}"
)
# Gemma 4 writes values as JSON with sorted, bare keys and a token for quotes. Types are in capitals.
_GEMMA4_VALUES = """
{%- macro value(given) -%}
  {%- if given is string -%} <|"|>{{ given }}<|"|>
  {%- elif given is mapping -%} {{ members(given, value) }}
  {%- elif given is sequence -%} {{ list(given, value) }}
  {%- else -%} {{ given | tojson }}
  {%- endif -%}
{%- endmacro -%}

{%- macro members(given, write) -%}
  { {%- for key, each in given | dictsort -%}
    {{ ',' if not loop.first }}{{ key }}:{{ write(each) }}
  {%- endfor -%} }
{%- endmacro -%}

{%- macro list(given, write) -%}
  [ {%- for each in given -%} {{ ',' if not loop.first }}{{ write(each) }} {%- endfor -%} ]
{%- endmacro -%}

{%- macro type(name) -%} {{ value(name | upper) }} {%- endmacro -%}

{%- macro schema(given) -%}
  {%- if given is mapping -%}
    { {%- for key, each in given | dictsort if key not in ('$schema', 'additionalProperties', 'title') -%}
      {{ ',' if not loop.first }}{{ key }}:
      {%- if key in ('properties', '$defs') and each is mapping -%} {{ members(each, schema) }}
      {%- elif key in ('items', 'anyOf', 'oneOf', 'allOf') -%} {{ schema(each) }}
      {%- elif key == 'type' -%} {{ type(each) if each is string else list(each, type) }}
      {%- else -%} {{ value(each) }}
      {%- endif -%}
    {%- endfor -%} }
  {%- else -%} {{ list(given, schema) if given is sequence and given is not string else value(given) }}
  {%- endif -%}
{%- endmacro -%}
"""
# The system turn switches thinking on and declares the tools. Calls and results lie within the model's turn.
_GEMMA4_TURNS = r"""
{{- bos_token -}}
{%- set has_system = messages[0].role == 'system' -%}
{%- if has_system or tools or enable_thinking -%}
  {{ '<|turn>system\n' }}{{ '<|think|>\n' if enable_thinking }}{{ messages[0].content | trim if has_system }}
  {%- for tool in (tools or []) | map(attribute='function') -%}
    <|tool>declaration:{{ tool.name }}{description:{{ value(tool.description or '') }}
    {%- if tool.parameters -%} ,parameters:{{ schema(tool.parameters) }} {%- endif -%} }<tool|>
  {%- endfor -%}
  {{ '<turn|>\n' }}
{%- endif -%}

{%- set chat = namespace(last_question=-1, role='', calls=[]) -%}
{%- set turns = messages[1 if has_system else 0:] -%}
{%- for turn in turns -%}
  {%- if turn.role == 'user' -%} {%- set chat.last_question = loop.index -%} {%- endif -%}
{%- endfor -%}

{%- for turn in turns -%}
  {%- set role = 'model' if turn.role in ('assistant', 'tool') else turn.role -%}
  {%- if not role == chat.role == 'model' -%}
    {{ '<turn|>\n' if chat.role }}<|turn>{{ role ~ '\n' }}
  {%- endif -%}
  {%- set chat.role = role -%}
  {%- if turn.role == 'tool' -%}
    {%- set answered = chat.calls | selectattr('id', 'eq', turn.tool_call_id) | list -%}
    <|tool_response>response:{{ answered[0].function.name if answered else turn.name or 'unknown' }}
    {{- value({'value': turn.content}) }}<tool_response|>
  {%- else -%}
    {%- set chat.calls = turn.tool_calls or [] -%}
    {%- if turn.reasoning_content and loop.index > chat.last_question -%}
      {{ '<|channel>thought\n' ~ turn.reasoning_content ~ '\n<channel|>' }}
    {%- endif -%}
    {{ turn.content | trim }}
    {%- for call in chat.calls -%}
      <|tool_call>call:{{ call.function.name }}{{ value(call.function.arguments) }}<tool_call|>
    {%- endfor -%}
  {%- endif -%}
{%- endfor -%}

{%- if messages[-1].role == 'tool' -%}
  {{ '<|channel>thought\n' if enable_thinking }}
{%- else -%}
  {{ '<turn|>\n' if chat.role }}{{ '<|turn>model\n' }}
{%- endif -%}
"""
GEMMA4_E = _GEMMA4_VALUES + _GEMMA4_TURNS
# All but the E models are kept from thinking by a thought that is empty.
GEMMA4 = (
    GEMMA4_E + r"{{ '<|channel>thought\n<channel|>' if not enable_thinking and messages[-1].role != 'tool' }}"
)

BY_NAME = {"chatml": CHATML, "gemma": GEMMA3}  # by llama.cpp's names for them
NAME = re.compile(r"[\w.-]{1,40}")


def written_out(template: str, origin: str) -> str:
    """llama.cpp and some training tools take the name of a format in place of its template."""
    name = template.strip().lower()
    if NAME.fullmatch(name) and name not in BY_NAME:
        raise DraftlightError(
            f"The chat template in {origin} is only the name {name!r}, and Draftlight knows no names but "
            f"{' and '.join(BY_NAME)}. Choose a copy of the model that has its whole template."
        )
    return BY_NAME.get(name, template)
