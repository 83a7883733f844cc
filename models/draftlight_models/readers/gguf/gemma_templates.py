"""Ollama has Gemma's chat formats in its code, and may leave them out of its files. These stand in."""

# Gemma 3 has no system turn. The system prompt starts the first of the user's.
GEMMA3 = (
    "{{ bos_token }}{% set system = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for turn in messages[1 if system else 0:] %}"
    "<start_of_turn>{{ 'model' if turn.role == 'assistant' else 'user' }}\n"
    "{{ system if loop.first else '' }}{{ turn.content | trim }}<end_of_turn>\n"
    "{% endfor %}{{ '<start_of_turn>model\n' }}"
)
# Thinking is switched on at the start of the system turn.
GEMMA4 = (
    "{{ bos_token }}{% set switch = '<|think|>\n' if enable_thinking else '' %}"
    "{% set lacks_system = switch and messages[0].role != 'system' %}"
    "{% for turn in ([{'role': 'system', 'content': ''}] if lacks_system else []) + messages %}"
    "<|turn>{{ 'model' if turn.role == 'assistant' else turn.role }}\n"
    "{{ switch if loop.first else '' }}{{ turn.content | trim }}<turn|>\n"
    "{% endfor %}{{ '<|turn>model\n' }}"
)
# All but the E models are kept from thinking by a thought that is empty.
EMPTY_THOUGHT = "{{ '' if enable_thinking else '<|channel>thought\n<channel|>' }}"
