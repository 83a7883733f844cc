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
SMOLLM3 = {
    "model_type": "smollm3",
    "architectures": ["SmolLM3ForCausalLM"],
    "no_rope_layer_interval": 2,
    "pad_token_id": 0,
}
GEMMA = {"head_dim": 16, "num_hidden_layers": 4, "sliding_window": WINDOW, "pad_token_id": 0}
GEMMA3 = GEMMA | {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 24,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = GEMMA | {  # as the 31B is
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 3.0,
}
GEMMA4_E = GEMMA4 | {
    "hidden_size_per_layer_input": 64,
    "vocab_size_per_layer_input": 352,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "attention_k_eq_v": False,
}
QWEN35 = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}

MINISTRAL = {
    "model_type": "ministral3",
    "architectures": ["Ministral3ForCausalLM"],
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1000.0,
        "factor": 16.0,
        "original_max_position_embeddings": 256,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
PHI3 = {
    "model_type": "phi3",
    "architectures": ["Phi3ForCausalLM"],
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
    "sliding_window": WINDOW,
    "pad_token_id": 0,
    "partial_rotary_factor": 0.5,
    "original_max_position_embeddings": 32,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.5] * 8,
        "long_factor": [1.0 + 2 * n for n in range(8)],
    },
}
EXPERTS = {"num_experts_per_tok": 6, "moe_intermediate_size": 64}
GRANITE = {
    "model_type": "granitemoe",
    "architectures": ["GraniteMoeForCausalLM"],
    "num_local_experts": 8,
    "num_experts_per_tok": 6,
    "intermediate_size": 64,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.125,
    "logits_scaling": 0.6,
}
QWEN3_MOE = QWEN3 | EXPERTS | {"num_experts": 9, "norm_topk_prob": True}
QWEN3_MOE |= {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
QWEN35_MOE = QWEN35 | EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 128}
QWEN35_MOE |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
QWEN35_MOE |= {"model_type": "qwen3_5_moe_text", "architectures": ["Qwen3_5MoeForCausalLM"]}
GEMMA4_MOE = GEMMA4 | {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 6,
    "moe_intermediate_size": 64,
}
GPT_OSS = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "head_dim": 16,
    "sliding_window": WINDOW,
    "num_local_experts": 8,
    "num_experts_per_tok": 6,
    "intermediate_size": 64,
    "rope_theta": 1000.0,
    "rope_scaling": YARN | {"truncate": False},
}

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
GEMMA_TURNS = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n"
    "{{ m.content | trim }}<end_of_turn>\n{% endfor %}{{ '<start_of_turn>model\n' }}"
)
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


def write_chatml_tokenizer(folder):
    return write_byte_level(folder, CHATML_TURNS, CHATML_CONTROLS)


def write_gemma_tokenizer(folder):
    return write_byte_level(folder, GEMMA_TURNS, ["<start_of_turn>", "<end_of_turn>"])


def write_thinking_tokenizer(folder):
    return write_qwen_tokenizer(folder, THINKING_TURNS, ["<think>", "</think>"])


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
    "smollm2": Family({"tie_word_embeddings": True}, write_chatml_tokenizer),
    "mistral": Family(MISTRAL, lambda f: write_mistral_tokenizer(f, MISTRAL_TURNS)),
    "qwen2": Family(QWEN2, lambda f: write_qwen_tokenizer(f, CHATML_TURNS)),
    "qwen3": Family(QWEN3 | {"rope_scaling": YARN}, write_thinking_tokenizer),
    "smollm3": Family(SMOLLM3, write_thinking_tokenizer),
    "qwen3.5": Family(QWEN35, write_thinking_tokenizer),
    "gemma3": Family(GEMMA3, write_gemma_tokenizer, "PreTrainedTokenizerFast"),
    "gemma4": Family(GEMMA4, write_gemma_tokenizer, "PreTrainedTokenizerFast"),
    "gemma4-e": Family(GEMMA4_E, write_gemma_tokenizer, "PreTrainedTokenizerFast"),
    "ministral3": Family(MINISTRAL, write_chatml_tokenizer, "PreTrainedTokenizerFast"),
    "phi3": Family(PHI3, write_chatml_tokenizer, "PreTrainedTokenizerFast"),
    "granite-moe": Family(GRANITE, write_chatml_tokenizer, "PreTrainedTokenizerFast"),
    "qwen3-moe": Family(QWEN3_MOE, write_thinking_tokenizer),
    "qwen3.5-moe": Family(QWEN35_MOE, write_thinking_tokenizer),
    "gemma4-moe": Family(GEMMA4_MOE, write_gemma_tokenizer, "PreTrainedTokenizerFast"),
    "gpt-oss": Family(GPT_OSS, write_chatml_tokenizer, "PreTrainedTokenizerFast"),
}


MIXTURES = ("granite-moe", "qwen3-moe", "qwen3.5-moe", "gemma4-moe", "gpt-oss")


def write_family(folder, name, **overrides):
    family = FAMILIES[name]
    family.write_tokenizer(write_checkpoint(folder, **{"vocab_size": 352} | family.config | overrides))
    return folder


QWEN_VISION = {"depth": 1, "hidden_size": 32, "embed_dim": 32, "num_heads": 2, "out_hidden_size": 64}


def write_seeing_qwen(root, kind, text):
    """Gives the language model of a Qwen that only reads a vision tower, and positions on three axes."""
    language = transformers.AutoModelForCausalLM.from_pretrained(
        write_checkpoint(root / "text", vocab_size=352, **text)
    )
    settings = {name: value for name, value in language.config.to_dict().items() if name != "model_type"}
    waves = text.get("head_dim", 16) // 2
    settings["rope_parameters"] |= {"mrope_section": [waves - 4, 2, 2]}
    config = transformers.AutoConfig.for_model(kind, text_config=settings, vision_config=QWEN_VISION)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(language.model.state_dict())
    model.lm_head.load_state_dict(language.lm_head.state_dict())
    model.save_pretrained(write_byte_tokenizer(root / "whole"))
    return root / "whole"
