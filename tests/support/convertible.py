"""The tiny families, with only such settings as a GGUF file can hold."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json, write_sentencepiece_tokenizer
from tests.support.families import write_family

# llama.cpp knows these of Gemma 3, and so its converter writes neither.
OVERRIDES = {
    "gemma3": {"query_pre_attn_scalar": 16, "sliding_window_pattern": 6, "num_hidden_layers": 7},
    "qwen3.5": {"mtp_num_hidden_layers": 1},
    "qwen3.5-moe": {"mtp_num_hidden_layers": 1},
}
GEMMA4_MARKERS = ["<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", "<|tool_response>"]
GEMMA4_MARKERS += ["<tool_response|>", "<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", '<|"|>']


def write_convertible(folder, name, **overrides):
    write_family(folder, name, **OVERRIDES.get(name, {}) | overrides)
    if name.startswith("qwen3.5"):
        _add_prediction_head(folder / "model.safetensors")
    return folder


def write_gemma4_tokenizer(folder):
    """It is a BPE over text with marks for its spaces, and spells in bytes what it has no piece for."""
    (folder / "tokenizer.json").unlink()
    pieces = transformers.LlamaTokenizer.from_pretrained(write_sentencepiece_tokenizer(folder))
    (folder / "tokenizer.model").unlink()
    model = json.loads(pieces.backend_tokenizer.to_str())["model"]
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<unk>"}
    tokenizer = transformers.GemmaTokenizer(model["vocab"], list(map(tuple, model["merges"])), **names)
    tokenizer.add_special_tokens({"additional_special_tokens": GEMMA4_MARKERS})
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GemmaTokenizer", **names)
    return folder


def _add_prediction_head(path):
    """Its one layer has the shapes of the model's last."""
    tensors = load_file(path)
    hidden = len(tensors["model.norm.weight"])
    last = max(name.split(".")[2] for name in tensors if name.startswith("model.layers."))
    prefix = f"model.layers.{last}."
    shapes = {f"layers.0.{n.removeprefix(prefix)}": t.shape for n, t in tensors.items() if prefix in n}
    shapes |= {
        f"{norm}.weight": (hidden,) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    shapes["fc.weight"] = (hidden, 2 * hidden)
    generator = torch.Generator().manual_seed(0)
    head = {f"mtp.{name}": torch.randn(shape, generator=generator) / 8 for name, shape in shapes.items()}
    save_file(tensors | head, path)
