"""The tiny trained drafters as GGUF files, as llama.cpp's converter and Ollama's write them."""

import re

import gguf
from safetensors.torch import load_file

from tests.support.gguf_files import MTP_PARTS, read_json, settings_of, write_gguf

OWN_NAMES = {  # the gguf package does not know these yet
    "^hidden_norm": "enc.output_norm",
    "^markov_head.": "",
    "^lm_head": "output",
    "^confidence_head.": "conf_",
    "^(pre|post)_projection": r"nextn.\1_projection",
    "^candidate_selector.(.*)_(codebook|projection.weight)": r"selector_\1.weight",
    r"^layers.(\d).attention_conv": r"blk.\1.attn_conv",
    r"^layers.(\d).mlp_conv": r"blk.\1.ffn_conv",
    ".base_kernel": "_base",
    ".kernel_projection": "_proj",
}


def write_drafter(target, folder, path, kind="F32", keys=None):
    """With no folder, it writes the target's own prediction head."""
    if folder is None:
        return write_gguf(target, path, kind, keys, tensors=_head_alone)
    config = read_json(folder / "config.json")
    architecture = "gemma4-assistant" if "text_config" in config else "dflash"
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH["QWEN3" if architecture == "dflash" else "GEMMA4"], 8)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        usual = "model." * (architecture == "dflash") + name + ".weight" * name.endswith("scalar")
        for pattern, in_file in OWN_NAMES.items():
            name = re.sub(pattern, in_file, name)
        tensors[names.get_name(usual, try_suffixes=(".weight",)) or name] = tensor
    own = (_block_keys if architecture == "dflash" else _assistant_keys)(config)
    keys = own | {"general.architecture": architecture} | (keys or {})
    rope = ["rope_freqs.weight"] * (architecture != "dflash")
    return write_gguf(
        target, path, kind, keys, lambda theirs: tensors | {each: theirs[each] for each in rope}
    )


def _head_alone(tensors):
    block = next(name for name in tensors if ".nextn." in name).partition("nextn.")[0]
    return {name: each for name, each in tensors.items() if name.startswith(block) or "blk." not in name}


def _assistant_keys(config):
    text = config["text_config"] | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-6}
    keys = settings_of(text, "gemma4") | {
        "gemma4.embedding_length_out": config["backbone_hidden_size"],
        "gemma4.nextn_predict_layers": text["num_hidden_layers"],
    }
    return {key.replace("gemma4", "gemma4-assistant"): value for key, value in keys.items()}


def _block_keys(config):
    config = (
        {"max_position_embeddings": 4096, "rms_norm_eps": 1e-6} | config | config.get("dflash_config", {})
    )
    same = ("block_size", "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
    own = {name: config.get(name) for name in same} | {
        "target_layers": [each + 1 for each in config["target_layer_ids"]],
        "logit_scale": config.get("output_multiplier"),
        "attention.causal": config.get("is_causal"),
        "attention.sliding_window": config.get("sliding_window"),
    }
    if "layer_types" in config:
        own["attention.sliding_window_pattern"] = [
            each == "sliding_attention" for each in config["layer_types"]
        ]
    keys = settings_of(config, "dflash") | {f"dflash.{key}": value for key, value in own.items()}
    return keys | {"tokenizer.ggml.mask_token_id": config["mask_token_id"]}


def write_with_ollamas_head(folder, path, kind="F32", without="nothing"):
    """Its head keeps the checkpoint's names, its norms' gains less one, and each expert apart."""
    config = read_json(folder / "config.json")
    layers = config["num_hidden_layers"]
    parts = {f"nextn.{part}.weight": f"mtp.{name}.weight" for name, part in MTP_PARTS.items()}

    def renamed(tensors):
        block = f"blk.{layers}."
        kept = {name: each for name, each in tensors.items() if not name.startswith(block)}
        for name, each in ((name.removeprefix(block), tensors[name]) for name in tensors.keys() - kept):
            if name.endswith("_exps.weight"):
                part = name.split("_")[1]
                kept |= {
                    f"mtp.layers.0.mlp.experts.{at}.{part}_proj.weight": one for at, one in enumerate(each)
                }
            else:
                kept[parts.get(name, f"mtp.layers.0.{name}")] = each - int("norm" in name)
        return {name: kept[name] for name in sorted(kept) if without not in name}

    architecture = "qwen35moe" if "num_experts" in config else "qwen35"
    is_recurrent = [each == "linear_attention" for each in config["layer_types"]]
    keys = {"block_count": layers, "nextn_predict_layers": None, "attention.recurrent_layers": is_recurrent}
    keys["attention.head_count_kv"] = [config["num_key_value_heads"] * (not each) for each in is_recurrent]
    return write_gguf(
        folder, path, kind, {f"{architecture}.{key}": each for key, each in keys.items()}, renamed
    )
