"""These are the sizes that the CPU kernels can run, and how they lay out a cache. They mirror csrc/."""

from draftlight_models.config.block_types import GROUP
from draftlight_models.config.layers import AttentionSpec, DeltaNetSpec
from draftlight_models.config.spec import ModelSpec

from .formats import PANEL

MAX_ROWS = 64
CACHE_LINE_SLOTS = 16
LARGEST_DELTA_DIM = 256
MOST_TAPS = 8


def unsupported_shape(spec: ModelSpec) -> str | None:
    """Says why the kernels cannot run this model, if they cannot."""
    sizes = [("hidden size", spec.hidden, GROUP), ("per-layer embedding", spec.per_layer_width, GROUP)]
    for layer in set(spec.layers):
        mixer = layer.mixer
        parts = filter(None, (layer.feed_forward, layer.feed_forward.shared))
        sizes += [("intermediate size", part.width, GROUP) for part in parts]
        sizes.append(("attention width", mixer.width, GROUP))
        if isinstance(mixer, AttentionSpec):
            sizes.append(("head size", mixer.head_dim, CACHE_LINE_SLOTS))
            sizes.append(("rotated share of a head", mixer.rope.dims if mixer.rope else 0, CACHE_LINE_SLOTS))
        elif max(mixer.key_dim, mixer.value_dim) > LARGEST_DELTA_DIM or mixer.taps > MOST_TAPS:
            return f"its DeltaNet has heads over {LARGEST_DELTA_DIM} wide, or more than {MOST_TAPS} taps"
        else:
            sizes += [("DeltaNet head size", size, PANEL) for size in (mixer.key_dim, mixer.value_dim)]
    for name, size, multiple in sizes:
        if size % multiple:
            return f"its {name}, {size}, is not a multiple of {multiple}"
    return None


def cache_capacity(slots: int) -> int:
    """Gives an odd number of lines. With a power of two, every head would land on the same CPU cache sets."""
    return (-(-slots // CACHE_LINE_SLOTS) | 1) * CACHE_LINE_SLOTS


def logged_channels(spec: DeltaNetSpec) -> int:
    """The write strengths and the decays each fill whole panels."""
    return spec.convolved + 2 * -(-spec.value_heads // PANEL) * PANEL
