"""Tiny trained drafters with random weights, each with an independent implementation as its oracle.

An oracle takes the chat's tokens and a draft, and gives the logits from which each draft token was drawn. It
works from scratch each time, on the target's hidden states as transformers computes them.
"""

import contextlib
import copy
import warnings
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json, write_json
from tests.support.families import GEMMA4, write_family

VOCABULARY = 352
HIDDEN = 64
MASK = 351
BLOCK = {
    "model_type": "qwen3",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_theta": 1000.0,
}
DFLASH = BLOCK | {  # as z-lab writes it, here with one layer that slides
    "architectures": ["DFlashDraftModel"],
    "block_size": 5,
    "num_target_layers": 3,
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 12,
    "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 1]},
}
DFLASH2_KEYS = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 64, "selector_top_k": 8}
DFLASH2 = DFLASH | {
    "architectures": ["DFlash2DraftModel"],
    "is_causal": False,
    "dflash_config": DFLASH["dflash_config"] | DFLASH2_KEYS | {"output_multiplier": 0.5},
}
DSPARK_KEYS = {
    "mask_token_id": MASK,
    "target_layer_ids": [1, 0],
    "markov_rank": 64,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
DSPARK = BLOCK | DSPARK_KEYS | {"architectures": ["Qwen3DSparkModel"], "block_size": 4}  # as DeepSeek does
SELECTOR_TABLES = [f"candidate_selector.{each}_codebook" for each in ("predecessor", "successor")]
MTP_NAMES = {
    "enorm.": "pre_fc_norm_embedding.",
    "hnorm.": "pre_fc_norm_hidden.",
    "eh_proj.": "fc.",
    "post_norm.": "norm.",
    "mtp_block.": "layers.0.",
}


def write_weights(folder, shapes, gain=1.0, seed=5, others=None):
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=generator)
        tensors[name] = gain * (1 + values / 10) if len(shape) == 1 else values * 1.5 / shape[-1] ** 0.5
    folder.mkdir(exist_ok=True)
    save_file(tensors | (others or {}), folder / "model.safetensors")


def shapes_of(module):
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@contextlib.contextmanager
def with_states(oracle, taps, states):
    """Replaces the outputs of these layers of the oracle's target, by position."""
    with contextlib.ExitStack() as hooks:
        for layer, given in zip(taps, states.split(HIDDEN, dim=1), strict=False):
            replacing = partial(lambda given, module, inputs, output: given[None, : output.shape[1]], given)
            hooks.enter_context(
                oracle.target.model.layers[layer].register_forward_hook(replacing, prepend=True)
            )
        yield


def mtp_layer(target):
    from transformers.modeling_layers import MtpLayer

    last = target.model.layers[-1]
    return MtpLayer(target.config, type(last), type(last.input_layernorm), len(target.model.layers) - 1)


def mtp_name(name):
    start = next(filter(name.startswith, MTP_NAMES))
    return "mtp." + MTP_NAMES[start] + name.removeprefix(start)


def write_mtp(root):
    folder = write_family(root / "target", "qwen3.5")
    shapes = {mtp_name(name): shape for name, shape in shapes_of(mtp_layer(in_transformers(folder))).items()}
    write_weights(folder, shapes, gain=0.3, others=load_file(folder / "model.safetensors"))
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    return folder, None


def mtp_oracle(folder, _):
    target = in_transformers(folder)
    layer = mtp_layer(target).eval()
    stored = load_file(folder / "model.safetensors")
    layer.load_state_dict({name: stored[mtp_name(name)] for name in layer.state_dict()})

    def oracle(tokens, drafted):
        states = target.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for length in range(len(drafted)):
            embedded = target.model.embed_tokens(torch.tensor([tokens[1:] + drafted[:length]]))
            positions = 1 + torch.arange(embedded.shape[1])[None]
            rotations = target.model.rotary_emb(embedded, positions)
            guessed = layer(embedded, states, rotations, None, positions, None)[:, -1:]
            states = torch.cat([states, guessed], dim=1)
            yield target.lm_head(guessed)[0, 0]

    oracle.target = target
    return oracle


def write_assistant(root, family="gemma4", clusters=False):
    target = write_family(root / "target", family)
    text = GEMMA4 | {
        "architectures": None,
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "num_kv_shared_layers": 3,
        "vocab_size_per_layer_input": 0,
        "attention_k_eq_v": family == "gemma4",
    }
    config = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "backbone_hidden_size": HIDDEN,
        "use_ordered_embeddings": clusters,
        "num_centroids": 22,
        "centroid_intermediate_top_k": 5,
        "text_config": text,
    }
    model = transformers.Gemma4AssistantForCausalLM(
        transformers.Gemma4AssistantConfig(**copy.deepcopy(config))
    )
    shapes = {name: shape for name, shape in shapes_of(model).items() if name != "lm_head.weight"}
    others = {name: torch.full(shape, shape[0] ** -0.5) for name, shape in shapes.items() if "q_norm" in name}
    if clusters:
        order = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(0))
        others["masked_embedding.token_ordering"] = order
    write_weights(root / "assistant", shapes, others=others)
    write_json(root / "assistant/config.json", config | {"model_type": "gemma4_assistant"})
    return target, root / "assistant"


def assistant_oracle(target_folder, folder):
    """transformers gives a finite logit to the tokens outside the chosen clusters, and we give none."""
    target = in_transformers(target_folder)
    assistant = transformers.Gemma4AssistantForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    earlier_in_window = target.config.sliding_window - 1

    def oracle(tokens, drafted):
        seen = target.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True, use_cache=False)
        shared = dict(seen.shared_kv_states)
        shared["sliding_attention"] = [
            each[:, :, -earlier_in_window:] for each in shared["sliding_attention"]
        ]
        state = seen.last_hidden_state[:, -1:]
        for token in [tokens[-1], *drafted[:-1]]:
            result = assistant(
                inputs_embeds=torch.cat([target.model.embed_tokens(torch.tensor([[token]])), state], dim=-1),
                position_ids=torch.tensor([[len(tokens) - 1]]),
                shared_kv_states=shared,
            )
            state = result.last_hidden_state
            logits = result.logits[0, 0]
            yield logits.where(logits > logits.min(), -torch.inf) if assistant.masked_embedding else logits

    oracle.target = target
    return oracle


def block_shapes(config):
    head = config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    inner = config["intermediate_size"]
    layer = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (HIDDEN,))
    layer |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (head,))
    layer |= dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (keys, HIDDEN))
    layer |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, HIDDEN))
    layer |= {"self_attn.q_proj": (queries, HIDDEN), "self_attn.o_proj": (HIDDEN, queries)}
    layer["mlp.down_proj"] = (HIDDEN, inner)
    shapes = {f"layers.{at}.{name}.weight": shape for at in range(2) for name, shape in layer.items()}
    return shapes | {
        "fc.weight": (HIDDEN, 2 * HIDDEN),
        "norm.weight": (HIDDEN,),
        "hidden_norm.weight": (HIDDEN,),
    }


def write_dflash(root, family="qwen3.5", config=DFLASH):
    shapes = block_shapes(config)
    if config is DFLASH2:
        rank = DFLASH2_KEYS["selector_rank"]
        shapes |= dict.fromkeys(SELECTOR_TABLES, (VOCABULARY, rank))
        shapes["candidate_selector.hidden_projection.weight"] = (rank, HIDDEN)
        for part in (f"layers.{at}.{part}_conv" for at in range(2) for part in ("attention", "mlp")):
            shapes[f"{part}.base_kernel"] = (2, 2, HIDDEN)
            shapes[f"{part}.kernel_projection.weight"] = (2 * 2 * HIDDEN // 16, HIDDEN)
    write_weights(root / "dflash", shapes)
    if config is DFLASH2:
        _near_identity(root / "dflash/model.safetensors")
    write_json(root / "dflash/config.json", config)
    return write_family(root / "target", family), root / "dflash"


def _near_identity(file):
    """Convolutions that are wholly random would multiply each rounding error by another.

    The selector is made strong enough to part its candidates, whose spread is the measure of an error.
    """
    tensors = {name: each / 4 if "_conv." in name else each.clone() for name, each in load_file(file).items()}
    for name in filter(lambda name: name.endswith("base_kernel"), tensors):
        tensors[name][:, 0] += 1
    tensors[SELECTOR_TABLES[1]] *= 4
    save_file(tensors, file)


def write_dspark(root):
    """It holds a copy of the target's embedding, and a head that is its own."""
    target = write_family(root / "target", "qwen3", num_hidden_layers=3)
    rank = DSPARK["markov_rank"]
    shapes = block_shapes(DSPARK) | {f"markov_head.markov_w{n}.weight": (VOCABULARY, rank) for n in (1, 2)}
    shapes |= {"confidence_head.proj.weight": (1, HIDDEN + rank), "confidence_head.proj.bias": (1,)}
    shapes["lm_head.weight"] = (VOCABULARY, HIDDEN)
    embedding = load_file(target / "model.safetensors")["model.embed_tokens.weight"]
    write_weights(root / "dspark", shapes, others={"embed_tokens.weight": embedding})
    write_json(root / "dspark/config.json", DSPARK)
    return target, root / "dspark"


def oracle_package(module, requirement):
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip(module, reason=f"needs `pip install --no-deps {requirement}`")


def block_states(package, model, target, tokens):
    seen = target(torch.tensor([tokens[:-1]]), output_hidden_states=True)
    block = torch.tensor([[tokens[-1]] + [MASK] * (model.block_size - 1)])
    return model(
        position_ids=torch.arange(len(tokens) - 1 + model.block_size)[None],
        noise_embedding=target.model.embed_tokens(block),
        target_hidden=package.extract_context_feature(seen.hidden_states, model.target_layer_ids),
    )[0]


def dflash_oracle(target_folder, folder):
    package = oracle_package("dflash.model", "dflash==0.1.0")
    target = in_transformers(target_folder)
    config = transformers.Qwen3Config.from_pretrained(folder)
    config.final_logit_softcapping = getattr(target.config, "final_logit_softcapping", None)
    model = getattr(package, config.architectures[0])(config).eval()
    stored = load_file(folder / "model.safetensors")
    model.load_state_dict({name + ".weight" * (name in SELECTOR_TABLES): stored[name] for name in stored})

    def oracle(tokens, drafted):
        states = block_states(package, model, target, tokens)[1:]
        logits = model.compute_logits(states, target.lm_head)
        if not (selector := getattr(model, "candidate_selector", None)):
            return logits
        rows = []
        for state, row, previous in zip(states, logits, [tokens[-1], *drafted], strict=False):
            _, candidates, chances = selector.select(
                state[None, None], row[None, None], torch.tensor([previous]), 1.0
            )
            scores = chances.flatten().log()
            # The chances fix the scores only up to a constant, which any one candidate's gives.
            first = candidates.flatten()[0]
            gate = selector.predecessor_codebook.weight[previous] * selector.hidden_projection(state)
            scores += row[first] + gate @ selector.successor_codebook.weight[first] - scores[0]
            rows.append(torch.full_like(row, -torch.inf).scatter(0, candidates.flatten(), scores))
        return rows

    oracle.target = target
    return oracle


def dspark_oracle(target_folder, folder):
    """Each row is trained on the token after its own. `confidences` holds those of the latest call."""
    package = oracle_package("specforge.modeling.draft", "specforge==0.2.0")
    target = in_transformers(target_folder)
    config = transformers.Qwen3Config(**DSPARK, num_target_layers=3, dflash_config=DSPARK_KEYS)
    model = package.DSparkDraftModel(config).eval()
    stored = load_file(folder / "model.safetensors")
    model.load_state_dict({name: stored[name] for name in model.state_dict()})

    def oracle(tokens, drafted):
        states = block_states(package, model, target, tokens)[: len(drafted)]
        previous = torch.tensor([tokens[-1], *drafted[:-1]])
        oracle.confidences = model.predict_confidence(states, prev_token_ids=previous).sigmoid()
        logits = states @ stored["lm_head.weight"].T
        return model.apply_logits_head(logits, prev_token_ids=previous, hidden_states=states)

    oracle.target = target
    return oracle


KINDS = {
    "mtp": (write_mtp, mtp_oracle),
    "assistant": (write_assistant, assistant_oracle),
    "assistant-clusters": (lambda root: write_assistant(root, "gemma4-e", clusters=True), assistant_oracle),
    "dflash": (write_dflash, dflash_oracle),
    "dflash-gemma": (
        lambda root: write_dflash(root, "gemma4", DFLASH | {"num_target_layers": 4}),
        dflash_oracle,
    ),
    "dflash2": (lambda root: write_dflash(root, "qwen3.5", DFLASH2), dflash_oracle),
    "dspark": (write_dspark, dspark_oracle),
}
