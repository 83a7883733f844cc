"""The tiny families, with only such settings as a GGUF file can hold."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.families import write_family

# llama.cpp knows these of Gemma 3, and so its converter writes neither.
OVERRIDES = {
    "gemma3": {"query_pre_attn_scalar": 16, "sliding_window_pattern": 6, "num_hidden_layers": 7},
    "qwen3.5": {"mtp_num_hidden_layers": 1},
}


def write_convertible(folder, name, **overrides):
    write_family(folder, name, **OVERRIDES.get(name, {}) | overrides)
    if name == "qwen3.5":
        _add_prediction_head(folder / "model.safetensors")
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
