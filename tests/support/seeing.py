"""Tiny models of each family that sees, and transformers' logits for a chat with images."""

from typing import NamedTuple

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json, write_byte_tokenizer, write_checkpoint
from tests.support.convertible import write_gemma4_tokenizer
from tests.support.families import GEMMA3, GEMMA4, GEMMA4_E, QWEN3, QWEN35

ROWS = 384
# It reads parts as the released templates do, with SHOWN for the family's own token.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'SHOWN' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{{ eos_token }}{% endfor %}assistant:"
)
SIGLIP = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
HALVES = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.6, 0.4]}
QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": 64}
QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 36}
QWEN_PIXELS = HALVES | {"patch_size": 4, "size": {"shortest_edge": 64 * 64, "longest_edge": 2048 * 64}}
QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
GEMMA4_TOWER = SIGLIP | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4}
GEMMA4_TOWER |= {"position_embedding_size": 900}
GEMMA4_TOKENS = ["<|image|>", "<|image>", "<image|>"]
GEMMA4_ROPE = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
LARGE_GEMMA4 = GEMMA4 | {"rope_parameters": GEMMA4_ROPE, "use_bidirectional_attention": "vision"}
SMALL_GEMMA4 = GEMMA4_E | {"rope_parameters": GEMMA4_ROPE, "vocab_size_per_layer_input": ROWS}
SMALL_GEMMA4 |= {"num_global_key_value_heads": None}
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]


class Seer(NamedTuple):
    model_type: str
    text: dict
    tower: dict
    tokens: list  # the one for an image's rows comes first
    shown: str
    processor: str
    pixels: dict
    outer: dict = {}  # noqa: RUF012


SEERS = {
    "smolvlm": Seer(
        "idefics3",
        {},
        SIGLIP | {"patch_size": 4, "image_size": 32},
        ["<image>", "<fake_token_around_image>", "<global-img>", *TILES],
        "<image>",
        "Idefics3",
        HALVES | {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        {"scale_factor": 2, "pad_token_id": 0},
    ),
    "qwen3-vl": Seer(
        "qwen3_vl",
        QWEN3 | {"num_hidden_layers": 3},
        QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
        QWEN_TOKENS,
        "<|vision_start|><|image_pad|><|vision_end|>",
        "Qwen2VL",
        QWEN_PIXELS,
    ),
    "qwen3.5": Seer(
        "qwen3_5",
        QWEN35 | {"linear_key_head_dim": 32},
        QWEN_TOWER,
        QWEN_TOKENS,
        "<|vision_start|><|image_pad|><|vision_end|>",
        "Qwen2VL",
        QWEN_PIXELS,
    ),
    "gemma3": Seer(
        "gemma3",
        GEMMA3 | {"query_pre_attn_scalar": 16, "sliding_window_pattern": 6, "num_hidden_layers": 7},
        SIGLIP | {"patch_size": 2, "image_size": 64, "vision_use_head": False},
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
        "Gemma3",
        HALVES | {"size": {"height": 64, "width": 64}},
    ),
    "gemma4": Seer(
        "gemma4",
        LARGE_GEMMA4,
        GEMMA4_TOWER | {"standardize": True},
        GEMMA4_TOKENS,
        "<|image|>",
        "Gemma4",
        {"patch_size": 4},
    ),
    "gemma4-e": Seer(
        "gemma4",
        SMALL_GEMMA4,
        GEMMA4_TOWER | {"use_clipped_linears": True},
        GEMMA4_TOKENS,
        "<|image|>",
        "Gemma4",
        {"patch_size": 4},
    ),
    # Its own processor needs torchvision. Gemma 4's gives the same patches, if told to pool none.
    "gemma4-unified": Seer(
        "gemma4_unified",
        LARGE_GEMMA4,
        {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 300},
        GEMMA4_TOKENS,
        "<|image|>",
        "Gemma4",
        {"patch_size": 12, "pooling_kernel_size": 1},
    ),
}


def processor_of(name):
    return getattr(transformers, f"{SEERS[name].processor}ImageProcessorPil")(**SEERS[name].pixels)


@torch.no_grad()
def write_seer(root, name, **outer):
    seer, folder = SEERS[name], root / name
    is_tied = name.startswith("gemma4")  # or the converter takes the head for a part of the tower
    sizes = {"vocab_size": ROWS, "max_position_embeddings": 2048, "tie_word_embeddings": is_tied}
    text = write_checkpoint(root / "text", **sizes, **seer.text)
    language = transformers.AutoModelForCausalLM.from_pretrained(text)
    settings = language.config.to_dict()
    if name != "smolvlm":
        del settings["model_type"], settings["architectures"]
    if name.startswith("qwen"):
        waves = len(language.model.rotary_emb.inv_freq)
        settings["rope_parameters"] |= {"mrope_section": [waves - 4, 2, 2], "mrope_interleaved": True}
    row_token = _write_tokenizer(folder, name)
    tokens = {"image_token_index" if name == "gemma3" else "image_token_id": row_token}
    config = transformers.AutoConfig.for_model(
        seer.model_type, text_config=settings, vision_config=seer.tower, **tokens | seer.outer | outer
    )
    config.tie_word_embeddings = is_tied
    model = transformers.AutoModelForImageTextToText.from_config(config)
    _randomise(model)
    model.get_decoder().load_state_dict(language.model.state_dict())
    model.lm_head.load_state_dict(language.lm_head.state_dict())
    model.save_pretrained(folder)
    if name == "gemma3":  # its released files have an older name for the tower, which the converter needs
        tensors = load_file(folder / "model.safetensors").items()
        save_file({key.replace("tower.", "tower.vision_model."): each for key, each in tensors}, root / "new")
        (root / "new").replace(folder / "model.safetensors")
    processor_of(name).save_pretrained(folder)
    return folder


def _write_tokenizer(folder, name):
    seer = SEERS[name]
    write_byte_tokenizer(folder)
    if name.startswith("gemma"):
        write_gemma4_tokenizer(folder)
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    library.add_special_tokens(seer.tokens)
    if name.startswith("gemma"):  # llama.cpp's converter pads only the others
        library.add_tokens([f"<unused{row}>" for row in range(library.get_vocab_size(), ROWS)])
    library.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE.replace("SHOWN", seer.shown))
    return library.token_to_id(seer.tokens[0])


def _randomise(model):
    """With transformers' own small numbers, a wrong position or a lost bias would hardly show."""
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape, generator=generator)
        if name.endswith(("_min", "_max")):
            tensor.copy_((2 + values / 4) * (1 if name.endswith("_max") else -1))
        elif tensor.ndim == 1:
            tensor.copy_(values / 5 + (0 if name.endswith("bias") else 0.5 if "q_norm" in name else 1))
        else:
            tensor.copy_(values / (2 if "pos" in name else tensor[0].numel() ** 0.5))


@torch.no_grad()
def oracle_logits(folder, name, ids, images):
    """transformers refuses the ids unless they have one place for each of its tower's rows."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    pixels = [image.pixels() for image in images]
    inputs = dict(processor_of(name)([pixels] if name == "smolvlm" else pixels, return_tensors="pt"))
    for extra in ("num_crops", "num_soft_tokens_per_image", "rows", "cols"):
        inputs.pop(extra, None)
    tokens = torch.tensor([ids])
    if name != "smolvlm":
        is_image = (tokens == model.config.image_token_id).long()
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = is_image
    if name == "gemma4-unified":
        # Its forward() alone would look ahead in every layer. These masks, like llama.cpp, do so in windows.
        rows, places = torch.empty(1, len(ids), 1), torch.arange(len(ids))[None]
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, rows, None, None, places, is_image
        )
    return model(input_ids=tokens, **inputs).logits[0]
