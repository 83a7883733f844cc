"""These are the tensors that a spec implies, by transformers' names. Loading and every estimate read them."""

from .layers import EXPERTS, LayerSpec, MatrixShape, MatrixStack
from .spec import ModelSpec

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
PER_LAYER_EMBEDDING = "model.embed_tokens_per_layer.weight"
PER_LAYER_PROJECTION = "model.per_layer_model_projection.weight"
PER_LAYER_NORM = "model.per_layer_projection_norm.weight"


def layer_stacks(spec: ModelSpec, layer: LayerSpec) -> dict[str, MatrixStack]:
    """Gives a layer's matrices by the field that holds them. Their names have no prefix."""
    hidden = spec.hidden
    stacks = layer.mixer.matrices(hidden) | layer.feed_forward.matrices(hidden)
    if width := spec.per_layer_width:
        stacks["input_gate"] = (MatrixShape("per_layer_input_gate.weight", width, hidden),)
        stacks["input_out"] = (MatrixShape("per_layer_projection.weight", hidden, width),)
    return stacks


def kept_and_offloadable(spec: ModelSpec, layer: LayerSpec) -> tuple[list[MatrixShape], list[MatrixShape]]:
    """Parts a layer's matrices. A card can leave its experts to the CPU, or else its MLP."""
    feed_forward = [each for stack in layer.feed_forward.matrices(spec.hidden).values() for each in stack]
    offloadable = [each for each in feed_forward if each.name.startswith(EXPERTS)] or feed_forward
    matrices = (each for stack in layer_stacks(spec, layer).values() for each in stack)
    return [each for each in matrices if each not in offloadable], offloadable


def all_stacks(spec: ModelSpec) -> list[MatrixStack]:
    """Gives every matrix that is not a vocabulary table."""
    stacks = [stack for layer in spec.layers for stack in layer_stacks(spec, layer).values()]
    if spec.per_layer_width:
        stacks.append((MatrixShape(PER_LAYER_PROJECTION, spec.per_layer_channels, spec.hidden),))
    return stacks


def vocabulary_tables(spec: ModelSpec) -> list[MatrixShape]:
    widths = {EMBEDDING: spec.hidden, HEAD: 0 if spec.tied_head else spec.hidden}
    widths[PER_LAYER_EMBEDDING] = spec.per_layer_channels
    return [MatrixShape(name, spec.vocab_rows, width) for name, width in widths.items() if width]


def weights_read_each_pass(spec: ModelSpec) -> int:
    """One row reads the layers and the head, but only some of the experts, and one row of an embedding."""
    matrices = (each for stack in all_stacks(spec) for each in stack)
    layers = sum(each.outputs * each.inputs * each.active // each.experts for each in matrices)
    return layers + spec.vocab_rows * spec.hidden


def vector_values(spec: ModelSpec) -> int:
    """Counts the numbers that a loaded model holds outside its matrices."""
    each_layer = 2 + 2 * spec.post_norms + bool(spec.per_layer_width) + spec.layer_scales
    total = spec.hidden * (1 + each_layer * len(spec.layers)) + 2 * spec.per_layer_width
    parts = (part for layer in spec.layers for part in (layer.mixer, layer.feed_forward))
    return total + sum(part.vector_values(spec.hidden) for part in parts)
