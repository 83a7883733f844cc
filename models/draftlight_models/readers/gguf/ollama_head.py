"""Ollama's library keeps Qwen's prediction head under the checkpoint's names. This makes it a last block."""

import re
from collections import defaultdict
from dataclasses import replace

from .header import Header, TensorInfo
from .names import MTP_NAMES

ARCHITECTURES = ("qwen35", "qwen35moe")
LAYER = "mtp.layers.0."
EXPERT = re.compile(r"mlp\.experts\.(\d{1,9})\.(gate|up|down)_proj\.weight")


def with_head_as_blocks(header: Header) -> Header:
    metadata = header.metadata
    name = metadata["general.architecture"]
    blocks = metadata.get(f"{name}.block_count")
    is_counted = metadata.get(f"{name}.nextn_predict_layers")
    if (
        name not in ARCHITECTURES
        or "mtp.fc.weight" not in header.tensors
        or is_counted
        or not isinstance(blocks, int)
    ):
        return header
    head = {MTP_NAMES[key]: header.tensors[key] for key in MTP_NAMES.keys() & header.tensors}
    experts: dict[str, dict[int, TensorInfo]] = defaultdict(dict)
    for key, tensor in header.tensors.items():
        if found := EXPERT.fullmatch(key.removeprefix(LAYER)):
            experts[f"ffn_{found[2]}_exps.weight"][int(found[1])] = tensor
        elif key.startswith(LAYER):
            head[key.removeprefix(LAYER)] = tensor
    head |= {key: stack for key, each in experts.items() if (stack := _stacked(each))}
    tensors = {
        f"blk.{blocks}.{key}": replace(tensor, lacks_one=key.endswith("norm.weight"))
        for key, tensor in head.items()
    }
    # Each list has a value for every block. The head's layer is like the model's last.
    lists = {
        key: (*value, value[-1])
        for key, value in metadata.items()
        if key.startswith((f"{name}.attention.", f"{name}.feed_forward"))
        and isinstance(value, tuple)
        and value
    }
    counts = {f"{name}.block_count": blocks + 1, f"{name}.nextn_predict_layers": 1}
    return Header(metadata | lists | counts, tensors | header.tensors)


def _stacked(experts: dict[int, TensorInfo]) -> TensorInfo | None:
    """Gives None unless they are all there and alike. The model then runs without its head."""
    kinds = {(each.part, each.type, each.shape) for each in experts.values()}
    if len(kinds) > 1 or max(experts) >= len(experts):
        return None
    first = experts[0]
    starts = [experts[number].offset for number in range(len(experts))]
    return replace(first, shape=(len(starts), *first.shape), size=len(starts) * first.size, starts=starts)
