"""A GGUF model's vision tower is a file of its own, which llama.cpp calls a projector or mmproj."""

from dataclasses import replace

from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.values import Config, count, positive
from draftlight_models.config.vision import (
    TowerKind,
    VisionSpec,
    checked,
    usual_tower,
    whole_numbers,
    with_colours,
)
from draftlight_models.errors import DraftlightError

from .header import Header

# Each type of projector, with its kind and the architectures that read it.
PROJECTORS: dict[str, tuple[TowerKind, tuple[str, ...]]] = {
    "idefics3": ("smolvlm", ("llama",)),
    "qwen3vl_merger": ("qwen", ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")),
    "gemma3": ("gemma3", ("gemma3",)),
    "gemma4v": ("gemma4", ("gemma4",)),
    "gemma4uv": ("gemma4_unified", ("gemma4",)),
}
PREFIX = "clip.vision."


def vision_of(projector: Header, model: Config, spec: ModelSpec) -> VisionSpec:
    """`model` is the metadata of the language model's file."""
    metadata = projector.metadata
    named = metadata.get(f"{PREFIX}projector_type") or metadata.get("clip.projector_type")
    if str(named) not in PROJECTORS:
        raise DraftlightError(f"A projector of the type {named!r:.100} is not supported.")
    kind, architectures = PROJECTORS[str(named)]
    settings = {key.removeprefix(PREFIX): value for key, value in metadata.items()}
    architecture = model["general.architecture"]
    if architecture not in architectures or count(settings, "projection_dim") != spec.hidden:
        raise DraftlightError("The projector was made for another model.")
    width = count(settings, "embedding_length")
    vision = usual_tower(
        kind,
        width=width,
        layers=count(settings, "block_count", least=0),
        head_dim=width // max(count(settings, "attention.head_count", least=0), 1),
        mlp_width=count(settings, "feed_forward_length", least=0),
        patch=count(settings, "patch_size"),
        tile=count(settings, "image_size"),
        epsilon=positive(settings, "attention.layer_norm_epsilon", 1e-6),
    )
    merge = count(settings, "spatial_merge_size", count(settings, "projector.scale_factor", vision.merge))
    vision = replace(vision, merge=merge)
    if kind.startswith("gemma4"):  # the files do not say so, but only the E models read an image one way
        return checked(replace(vision, looks_ahead="never" if spec.per_layer_width else "in_windows"))
    vision = with_colours(vision, settings.get("image_mean"), settings.get("image_std"))
    if kind == "smolvlm":
        vision = replace(vision, longest_side=count(settings, "preproc_image_size", vision.longest_side))
    if kind == "qwen":
        deepstack = (
            each for each in range(vision.layers) if f"v.deepstack.{each}.fc1.weight" in projector.tensors
        )
        sections = whole_numbers(model, f"{architecture}.rope.dimension_sections", ())
        vision = replace(vision, deepstack=tuple(deepstack), rope_sections=sections[:3])
    return checked(vision)
