"""A tiny checkpoint of each family, with a tokenizer and a chat template in that family's manner."""

import json
from collections.abc import Callable
from typing import NamedTuple

import tokenizers
import transformers
from tokenizers import normalizers

from tests.support.checkpoints import (
    edit_json,
    write_byte_tokenizer,
    write_checkpoint,
    write_sentencepiece_tokenizer,
)

WINDOW = 24
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": WINDOW}
# Released Qwens name a window that is switched off.
QWEN = {"sliding_window": WINDOW, "use_sliding_window": False, "max_window_layers": 0, "rope_theta": 1e6}
QWEN2 = QWEN | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
QWEN3 = QWEN | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "head_dim": 32}

LLAMA2_TURNS = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content | trim }} [/INST]"
    "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
MISTRAL_TURNS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %} [INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
TINYLLAMA_TURNS = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{{ eos_token }}\n{% endfor %}<|assistant|>\n\n"
)
LLAMA3_TURNS = (
    "{{ bos_token }}{% for m in messages + [{'role': 'assistant'}] %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{% if not loop.last %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}"
)
CHATML_TURNS = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe of use.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.rpartition('</think>')[2] }}<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>assistant\n' }}"
)
THINKING_TURNS = CHATML_TURNS + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
CHATML_CONTROLS = ["<|im_start|>", "<|im_end|>"]


def edit_tokenizer(folder, **parts):
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, part in parts.items():
        setattr(library, name, part)
    library.save(str(folder / "tokenizer.json"))


def write_byte_level(folder, template, controls, added=()):
    path = str(write_byte_tokenizer(folder, template) / "tokenizer.json")
    library = tokenizers.Tokenizer.from_file(path)
    library.add_special_tokens(controls)
    library.add_tokens(list(added))
    library.save(path)
    edit_json(folder / "tokenizer_config.json", eos_token=controls[-1])
    return folder


def write_qwen_tokenizer(folder, template, added=()):
    write_byte_level(folder, template, ["<|endoftext|>", *CHATML_CONTROLS], added)
    usual = transformers.Qwen2Tokenizer().backend_tokenizer
    edit_tokenizer(folder, normalizer=usual.normalizer, pre_tokenizer=usual.pre_tokenizer)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer", bos_token=None)


def write_mistral_tokenizer(folder, template):
    """Both files. The JSON one gives a prefix space to the start of the text only."""
    (folder / "tokenizer.json").unlink(missing_ok=True)
    write_sentencepiece_tokenizer(folder, template, legacy=False, add_bos_token=True)
    transformers.LlamaTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_llama2_tokenizer(folder, template, normalized=False):
    """The JSON file gives a prefix space after every control token, although `legacy` is false."""
    spaces = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    edit_tokenizer(write_mistral_tokenizer(folder, template), normalizer=spaces, pre_tokenizer=None)
    added = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["added_tokens"]
    edit_json(folder / "tokenizer.json", added_tokens=[each | {"normalized": normalized} for each in added])
    return folder


class Family(NamedTuple):
    config: dict
    write_tokenizer: Callable
    # AutoTokenizer overrules a Llama 2 style tokenizer.json, and PreTrainedTokenizerFast follows it.
    oracle: str = "AutoTokenizer"


FAMILIES = {
    "llama2": Family(
        {"num_key_value_heads": 4},
        lambda f: write_llama2_tokenizer(f, LLAMA2_TURNS),
        "PreTrainedTokenizerFast",
    ),
    "tinyllama": Family(
        {"num_key_value_heads": 1},
        lambda f: write_llama2_tokenizer(f, TINYLLAMA_TURNS),
        "PreTrainedTokenizerFast",
    ),
    "llama3": Family(
        {"rope_theta": 500.0, "rope_scaling": LLAMA3},
        lambda f: write_byte_level(
            f, LLAMA3_TURNS, ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
        ),
    ),
    "smollm2": Family(
        {"tie_word_embeddings": True}, lambda f: write_byte_level(f, CHATML_TURNS, CHATML_CONTROLS)
    ),
    "mistral": Family(MISTRAL, lambda f: write_mistral_tokenizer(f, MISTRAL_TURNS)),
    "qwen2": Family(QWEN2, lambda f: write_qwen_tokenizer(f, CHATML_TURNS)),
    "qwen3": Family(
        QWEN3 | {"rope_scaling": YARN},
        lambda f: write_qwen_tokenizer(f, THINKING_TURNS, ["<think>", "</think>"]),
    ),
}


def write_family(folder, name, **overrides):
    family = FAMILIES[name]
    family.write_tokenizer(write_checkpoint(folder, **{"vocab_size": 352} | family.config | overrides))
    return folder
