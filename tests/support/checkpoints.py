"""Tiny checkpoints with random weights, written the way the hub holds real ones."""

import io
import json

import sentencepiece
import tokenizers
import torch
from safetensors.torch import save_file

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # on a roomy CPU
SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"

CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CORPUS = [
    "the quick brown fox jumps over the lazy dog",
    "def add(a, b):\n    return a  +  b",
    "a user and an assistant talk about the weather in the north",
] * 5
END = 2
LLAMA_LIKE_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "ministral3", "granite")
GRANITE_NAMES = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}


def write_json(path, content):
    path.write_text(json.dumps(content), encoding="utf-8")


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text(encoding="utf-8")) | changes)


def write_byte_tokenizer(folder, template=CHAT_TEMPLATE):
    """Three control tokens, the 256 bytes and 41 merges: 300 tokens."""
    folder.mkdir(parents=True, exist_ok=True)
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<|bos|>", "<|start|>", "<|end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    library.train_from_iterator(CORPUS, trainer)
    library.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|bos|>", "eos_token": "<|end|>"}
    write_json(folder / "tokenizer_config.json", config | {"chat_template": template})
    return folder


def write_sentencepiece_tokenizer(folder, template=CHAT_TEMPLATE, user_defined=(), **config):
    """Set up as Llama 2's is: a prefix space, byte fallback and spaces kept."""
    folder.mkdir(parents=True, exist_ok=True)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=340,
        byte_fallback=True,
        user_defined_symbols=list(user_defined),
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    names = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
    }
    write_json(folder / "tokenizer_config.json", names | {"chat_template": template} | config)
    return folder


def write_checkpoint(folder, seed=0, noise=0.0, shards=1, **overrides):
    """`noise` gives a model that mostly, but not always, agrees with the one of the same seed."""
    write_byte_tokenizer(folder)
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 300,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "eos_token_id": END,
    } | overrides
    write_json(folder / "config.json", config)

    base, extra = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed + 1000)
    tensors = {}
    for name, shape in _shapes(config).items():
        values = torch.randn(shape, generator=base) + noise * torch.randn(shape, generator=extra)
        if name.endswith(("bias", "A_log")):
            tensors[name] = values / 2
        elif name.endswith(("sinks", "per_expert_scale")):
            tensors[name] = values + 3 if name.endswith("sinks") else (values / 2).exp()
        elif "router.scale" in name:
            tensors[name] = (1 + values / 10) * shape[0] ** 0.5
        elif len(shape) == 1:
            tensors[name] = _usual_gain(config["model_type"], name, shape[0]) * (1 + values / 10)
        else:
            tensors[name] = values * 1.5 / shape[-1] ** 0.5
    if "lm_head.weight" in tensors:
        tensors["lm_head.weight"][END] = 0  # so that a greedy reply runs to its limit
    tensors = _as_released(config["model_type"], tensors)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
    return folder


def _as_released(model_type, tensors):
    """transformers renames and stacks these families' experts as it loads them."""
    released = {}
    for name, tensor in tensors.items():
        start, _, end = name.partition("block_sparse_moe.")
        if end:
            released[f"{start}block_sparse_moe.{GRANITE_NAMES[end]}"] = tensor
        elif model_type == "qwen3_moe" and ".experts." in name:
            start, _, end = name.rpartition(".")
            parts = end.split("_")[:-1]
            for expert, stacked in enumerate(tensor):
                for part, rows in zip(parts, stacked.chunk(len(parts)), strict=True):
                    released[f"{start}.{expert}.{part}_proj.weight"] = rows.clone()
        else:
            released[name] = tensor
    return released


def _usual_gain(model_type, name, size):
    """Some families add 1 to a gain. Gemma 4 leaves the scale of its attention scores to the gains."""
    if model_type in ("gemma3_text", "qwen3_5_text", "qwen3_5_moe_text") and "linear_attn" not in name:
        return 0.3
    return size**-0.5 if model_type.startswith("gemma4") and "q_norm" in name else 1


def _shapes_in_transformers(config):
    import transformers  # here, so that the other checkpoints can be written without it

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    return {
        name: shape
        for name, shape in shapes.items()
        if name != "lm_head.weight" or not config["tie_word_embeddings"]
    }


def _shapes(config):
    if config["model_type"] not in LLAMA_LIKE_TYPES:
        return _shapes_in_transformers(config)
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    layers = range(config["num_hidden_layers"])
    shapes = {f"model.layers.{i}.{name}.weight": shape for i in layers for name, shape in layer.items()}
    if config["model_type"] == "qwen2":
        biases = {"q": (queries,), "k": (keys,), "v": (keys,)}
        shapes |= {f"model.layers.{i}.self_attn.{p}_proj.bias": biases[p] for i in layers for p in biases}
    shapes |= {"model.norm.weight": (hidden,), "model.embed_tokens.weight": (vocabulary, hidden)}
    return shapes if config["tie_word_embeddings"] else shapes | {"lm_head.weight": (vocabulary, hidden)}
