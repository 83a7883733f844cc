"""How far the kernels are from transformers in float32, on the same GGUF file of a Llama or SmolLM3.

The reference reads the file with the gguf package, one matrix at a time, so it needs little memory.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import gguf
import torch
import transformers

from draftlight.commands.text_input import read_tasks
from draftlight_assets import FOLDER
from draftlight_backend.loading.pipeline import load_engine
from draftlight_backend.requests import LoadOptions
from draftlight_models.config.layers import AttentionSpec
from tests.measure.quality import log_probabilities, own_reply


def reference_model(file, spec):
    """SmolLM3 is a Llama in which some layers may have no RoPE, so its class serves both."""
    mixer = spec.mixers[0]
    plain = AttentionSpec(mixer.heads, mixer.kv_heads, mixer.head_dim, None)
    is_plain = all(replace(each, rope=None) == plain for each in spec.mixers) and not mixer.rope.scaling
    assert is_plain, "only a plain Llama or SmolLM3 is described here"
    config = transformers.SmolLM3Config(
        vocab_size=spec.vocab_rows,
        hidden_size=spec.hidden,
        intermediate_size=spec.layers[0].feed_forward.width,
        num_hidden_layers=len(spec.layers),
        num_attention_heads=mixer.heads,
        num_key_value_heads=mixer.kv_heads,
        rms_norm_eps=spec.norm_epsilon,
        rope_theta=mixer.rope.theta,
        no_rope_layers=[int(bool(each.rope)) for each in spec.mixers],
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    )
    with torch.device("meta"):
        model = transformers.SmolLM3ForCausalLM(config)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    stored.setdefault("output.weight", stored["token_embd.weight"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(spec.layers))
    name_of = {module: name for name, module in model.named_modules() if hasattr(module, "weight")}

    def fill(module, inputs):
        tensor = stored[names.get_name(name_of[module]) + ".weight"]
        weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if name_of[module].endswith(("q_proj", "k_proj")):
            weight = weight.view(-1, mixer.head_dim // 2, 2, spec.hidden).transpose(1, 2).flatten(0, 2)
        module.weight = torch.nn.Parameter(weight, requires_grad=False)

    for module in name_of:
        module.register_forward_pre_hook(fill)
        module.register_forward_hook(lambda module, inputs, output: setattr(module, "weight", None))
    return model


def reference_log_probabilities(model, replies, vocabulary):
    """The chats share one row, in which transformers tells them apart by their positions."""
    tokens = torch.tensor([[token for ids, _ in replies for token in ids]])
    positions = torch.cat([torch.arange(len(ids)) for ids, _ in replies])[None]
    is_scored = [start - 1 <= place < len(ids) - 1 for ids, start in replies for place in range(len(ids))]
    scored = torch.tensor(is_scored).nonzero()[:, 0]
    logits = model(tokens, position_ids=positions, use_cache=False, logits_to_keep=scored).logits
    return logits[0, :, :vocabulary].double().log_softmax(-1)


@torch.inference_mode()
def measure(file, prompts, max_tokens, threads):
    engine = load_engine(LoadOptions(str(file), load_draft=False, device="cpu", threads=threads))
    replies = []
    rows = []
    for prompt in prompts:
        replies.append(own_reply(engine, prompt, max_tokens))
        rows.append(log_probabilities(engine, *replies[-1]))
    path = engine.info.path
    spec = engine.pair.target.step.network.spec
    del engine
    p = torch.cat(rows)
    q = reference_log_probabilities(reference_model(file, spec), replies, p.shape[1])
    return {
        "path": path,
        "positions": len(p),
        "mean_kl": float((q.exp() * (q - p)).sum(-1).mean()),
        "same_top_token": float((q.argmax(-1) == p.argmax(-1)).double().mean()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--prompts", type=Path, default=FOLDER / "prompts/bench_prompts.jsonl")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--threads", type=int)
    flags = parser.parse_args()
    prompts = [task.prompt for task in read_tasks(flags.prompts)]
    print(json.dumps(measure(flags.file, prompts, flags.max_tokens, flags.threads)))
