"""Checkpoints written as GGUF, as llama.cpp's converter writes them. The tensors' names are the library's."""

import hashlib
import json
import math
import re

import gguf
import sentencepiece
import tokenizers
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType, TokenType
from safetensors.torch import load_file

from draftlight_models.readers.gguf.parts import parts_on_disk
from draftlight_models.readers.gguf.reader import GgufReader
from tests.support.checkpoints import write_json

ARCHITECTURE_OF = {
    "mistral": "llama",
    "qwen3_5_text": "qwen35",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_moe_text": "qwen35moe",
    "gpt_oss": "gpt-oss",
}
MTP_PARTS = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def open_gguf(path):
    return GgufReader(parts_on_disk(path))


def write_gguf(folder, path, kind="F32", keys=None, tensors=None, **writer_options):
    """`keys` and `tensors` add to the model's own, or with None take one out. Gives the first file.

    `tensors` may also be a function that is given the model's own, and gives those to write.
    """
    config = read_json(folder / "config.json")
    architecture = ARCHITECTURE_OF.get(config["model_type"], config["model_type"])
    metadata = settings_of(config, architecture) | _vocabulary(folder, config) | (keys or {})
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", architecture), **writer_options)
    for key, value in metadata.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    own = _tensors(folder, config, architecture)
    for name, tensor in (tensors(own) if callable(tensors) else own | (tensors or {})).items():
        if isinstance(tensor, tuple):  # blocks that are made already, and their type
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        elif tensor is not None:
            is_matrix = tensor.dim() > 1 and not re.search("conv1d|gate_inp|bias|conv_base|conf_proj", name)
            stored = Type[kind] if is_matrix else Type.F32
            writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def settings_of(config, architecture):
    settings = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.value_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(config.get("rope_theta", 1e4)),
    }
    if (rope := config.get("rope_scaling") or {}).get("type") == "yarn":
        settings |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        }
    settings |= {key: config[name] for name, key in OTHER_KEYS.items() if name in config}
    if architecture in OWN_SETTINGS:
        settings |= OWN_SETTINGS[architecture](config)
    return {f"{architecture}.{key}": value for key, value in settings.items()}


def _smollm3_settings(config):
    interval = config["no_rope_layer_interval"]
    pattern = [(index + 1) % interval != 0 for index in range(config["num_hidden_layers"])]
    return {"attention.rope_pattern": pattern, "rope.freq_base": 2e6}


def _gemma3_settings(config):
    return {
        "attention.sliding_window": config["sliding_window"],
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": config["rope_local_base_freq"],
        "rope.scaling.type": "linear",
        "rope.scaling.factor": config["rope_scaling"]["factor"],
    }


def _gemma4_settings(config):
    windowed = [kind == "sliding_attention" for kind in config["layer_types"]]
    shared = config.get("num_kv_shared_layers", 0)
    settings = {
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "final_logit_softcapping": config["final_logit_softcapping"],
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings |= {key: config["global_head_dim"], f"{key}_swa": config["head_dim"]}
    if config["attention_k_eq_v"]:
        heads = (config["num_global_key_value_heads"], config["num_key_value_heads"])
        settings["attention.head_count_kv"] = [heads[each] for each in windowed]
    if config.get("use_double_wide_mlp"):
        width = config["intermediate_size"]
        settings["feed_forward_length"] = [width] * (len(windowed) - shared) + [2 * width] * shared
    return settings


def _qwen35_settings(config):
    rope = config["rope_parameters"]
    mtp_layers = config.get("mtp_num_hidden_layers", 0)
    recurrent = [kind == "linear_attention" for kind in config["layer_types"]] + [False] * mtp_layers
    return {
        "block_count": len(recurrent),
        "nextn_predict_layers": mtp_layers or None,
        "attention.recurrent_layers": recurrent,
        "full_attention_interval": 4,
        "rope.freq_base": rope["rope_theta"],
        "rope.dimension_count": int(config["head_dim"] * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
    }


def _ministral_settings(config):
    rope = config["rope_parameters"]
    return {
        "rope.freq_base": rope["rope_theta"],
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": rope["factor"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.scaling.yarn_log_multiplier": rope["mscale_all_dim"],
        "attention.temperature_scale": rope["llama_4_scaling_beta"],
    }


def _phi3_settings(config):
    original = config["original_max_position_embeddings"]
    return {
        "attention.sliding_window": config["sliding_window"],
        "rope.dimension_count": 2 * len(config["rope_scaling"]["long_factor"]),
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": math.log(config["max_position_embeddings"], original) ** 0.5,
    }


OTHER_KEYS = {
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
OWN_SETTINGS = {
    "mistral3": _ministral_settings,
    "phi3": _phi3_settings,
    "qwen35moe": _qwen35_settings,
    "gpt-oss": lambda config: {
        "attention.sliding_window": config["sliding_window"],
        "expert_feed_forward_length": config["intermediate_size"],
    },
    "smollm3": _smollm3_settings,
    "gemma3": _gemma3_settings,
    "gemma4": _gemma4_settings,
    "qwen35": _qwen35_settings,
}


def _vocabulary(folder, config):
    names = read_json(folder / "tokenizer_config.json")
    if (folder / "tokenizer.model").exists():
        listed = _sentencepiece_tokens(folder / "tokenizer.model")
    else:
        listed = _bpe_tokens(folder / "tokenizer.json")
    padding = range(len(listed["tokens"]), config["vocab_size"])
    listed["tokens"] += [f"[PAD{token}]" for token in padding]
    listed["token_type"] += [int(TokenType.UNUSED)] * len(padding)
    if "scores" in listed:
        listed["scores"] += [-10000.0] * len(padding)
    for name in ("bos", "eos"):
        if text := names.get(f"{name}_token"):
            listed[f"{name}_token_id"] = listed["tokens"].index(text)
    keys = {f"tokenizer.ggml.{key}": value for key, value in listed.items()}
    return keys | {"tokenizer.chat_template": names["chat_template"]}


def _sentencepiece_tokens(path):
    library = sentencepiece.SentencePieceProcessor(str(path))
    tokens = range(library.get_piece_size())
    kinds = {TokenType.UNKNOWN: library.is_unknown, TokenType.CONTROL: library.is_control}
    kinds |= {TokenType.BYTE: library.is_byte, TokenType.NORMAL: lambda token: True}
    return {
        "model": "llama",
        "tokens": [library.id_to_piece(token) for token in tokens],
        "scores": [library.get_score(token) for token in tokens],
        "token_type": [int(next(kind for kind, holds in kinds.items() if holds(t))) for t in tokens],
    }


def _bpe_tokens(path):
    library = tokenizers.Tokenizer.from_file(str(path))
    content = read_json(path)
    kinds = {
        each["id"]: TokenType.CONTROL if each["special"] else TokenType.USER_DEFINED
        for each in content["added_tokens"]
    }
    tokens = range(library.get_vocab_size())
    splitting = json.dumps(content["pre_tokenizer"])
    pre = "qwen2" if "(?i:" in splitting else "smollm" if "Digits" in splitting else "gpt-2"
    is_gemma4 = content["model"].get("byte_fallback")
    return {
        "model": "gemma4" if is_gemma4 else "gpt2",
        "pre": None if is_gemma4 else pre,
        "tokens": [library.id_to_token(token) for token in tokens],
        "token_type": [int(kinds.get(token, TokenType.NORMAL)) for token in tokens],
        "merges": [each if isinstance(each, str) else " ".join(each) for each in content["model"]["merges"]],
    }


def _tensors(folder, config, architecture):
    layers = config["num_hidden_layers"]
    number = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, layers + 1)
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    # Row i of a head is rotated with row i + head / 2. Llama's files put each such pair side by side.
    paired = torch.tensor([row for first in range(head // 2) for row in (first, first + head // 2)])
    tensors = {}
    for name, tensor in _with_experts_stacked(load_file(folder / "model.safetensors"), architecture).items():
        if architecture in ("llama", "smollm3", "mistral3", "granitemoe") and (
            "q_proj" in name or "k_proj" in name
        ):
            tensor = torch.cat([rows[paired] for rows in tensor.split(head)])
        if "linear_attn" in name:
            tensor = _delta_net_tensor(name, tensor, config)
        elif architecture in ("gemma3", "qwen35", "qwen35moe") and "norm" in name:
            tensor = tensor + 1
        tensors[_name_in_file(name, names, layers)] = tensor
    if architecture == "gemma4":  # a quarter of the waves turn
        waves = config["global_head_dim"] // 2
        tensors["rope_freqs.weight"] = torch.where(torch.arange(waves) < waves // 4, 1.0, 1e30)
    if (config.get("rope_scaling") or {}).get("rope_type") == "llama3":
        tensors["rope_freqs.weight"] = _rope_factors(folder, config["rope_theta"], head)
    for length in ("long", "short") if architecture == "phi3" else ():
        tensors[f"rope_factors_{length}.weight"] = torch.tensor(config["rope_scaling"][f"{length}_factor"])
    return tensors


def _with_experts_stacked(tensors, architecture):
    """Only Gemma's files leave the gates and ups in one tensor."""
    stacked = {}
    for name, tensor in tensors.items():
        name = name.replace("block_sparse_moe.input_linear.weight", "mlp.experts.gate_up_proj")
        if apart := re.fullmatch(r"(.*experts)\.(\d+)\.(.*)", name):
            each = (tensors.get(f"{apart[1]}.{expert}.{apart[3]}") for expert in range(len(tensors)))
            stacked[f"{apart[1]}.{apart[3]}"] = torch.stack([one for one in each if one is not None])
        elif re.search(r"experts\.|sinks", name):
            name = name.replace("_bias", ".bias") if name.endswith("_bias") else f"{name}.weight"
            if architecture == "gpt-oss" and tensor.dim() == 3:
                tensor = tensor.mT.contiguous()
            if "gate_up" not in name or architecture == "gemma4":
                stacked[name] = tensor
                continue
            halves = (tensor[:, ::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, 1)
            for part, half in zip(("gate", "up"), halves, strict=True):
                stacked[name.replace("gate_up", part)] = half.contiguous()
        else:
            stacked[name] = tensor[0] if "shared_expert_gate" in name else tensor
    return stacked


def _name_in_file(name, names, layers):
    if scale := re.fullmatch(r"model.layers.(\d+).router.(per_expert_)?scale", name):
        return f"blk.{scale[1]}.ffn_{'down_exps' if scale[2] else 'gate_inp'}.scale"
    if name.startswith("mtp.") and (part := MTP_PARTS.get(name.split(".")[1])):
        return f"blk.{layers}.nextn.{part}.weight"
    name = name.replace("mtp.layers.0.", f"model.layers.{layers}.")
    name = name.replace("dt_bias", "dt_proj.bias").replace("layer_scalar", "layer_scalar.weight")
    return names.get_name(name, try_suffixes=(".weight", ".bias"))


def _delta_net_tensor(name, tensor, config):
    """A checkpoint keeps the value heads of one key head together. A file deals them out in turn."""
    heads = config["linear_num_value_heads"]
    order = torch.arange(heads).view(config["linear_num_key_heads"], -1).T.flatten()

    def tiled(rows):
        return rows.unflatten(0, (heads, -1))[order].flatten(0, 1)

    if "norm" in name:
        return tensor
    if "out_proj" in name:
        return tiled(tensor.T).T.contiguous()
    if "qkv" in name or "conv1d" in name:
        first = len(tensor) - heads * config["linear_value_head_dim"]
        return torch.cat([tensor[:first], tiled(tensor[first:])]).squeeze()
    return tiled(-tensor.exp() if "A_log" in name else tensor)


def _rope_factors(folder, theta, head):
    import transformers

    settings = transformers.AutoConfig.from_pretrained(folder)
    scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](settings, "cpu")
    return theta ** (-torch.arange(0, head, 2) / head) / scaled


def add_to_ollama(store, name, layout="manifests/registry.ollama.ai", **layers):
    """Stores each layer's bytes as Ollama does. `name` is NAMESPACE/MODEL/TAG."""
    entries = [
        ollama_blob(store, data, f"application/vnd.ollama.image.{kind}") for kind, data in layers.items()
    ]
    manifest = store / layout / name
    manifest.parent.mkdir(parents=True, exist_ok=True)
    write_json(manifest, {"schemaVersion": 2, "layers": entries})
    return manifest


def ollama_blob(store, data, media_type):
    digest = hashlib.sha256(data).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / "blobs" / f"sha256-{digest}").write_bytes(data)
    return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}
