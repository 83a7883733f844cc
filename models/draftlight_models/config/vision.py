"""This describes a model's vision tower, and works out how it cuts an image into tokens."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from draftlight_models.errors import DraftlightError

from .values import Config, count, flag, positive, section, wrong_value

TowerKind = Literal["smolvlm", "qwen", "gemma3", "gemma4", "gemma4_unified"]
KINDS: dict[str, TowerKind] = {  # by model_type
    **dict.fromkeys(("idefics3", "smolvlm"), "smolvlm"),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "qwen"),
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "gemma4_unified": "gemma4_unified",
}
CANNOT_SEE = "This model cannot be given images."
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # as Pillow numbers them
# Qwen allows 16,384 tokens, which a CPU would read for many minutes. These hold a 1080p screen unshrunk.
MOST_QWEN_TOKENS = 2048
LARGEST_SIDE = 4096
MLP_ROWS = 1024  # a tower's MLP takes so many patches at a time


class ImageTokens(NamedTuple):
    """These are a family's tokens by name. `row` stands wherever the model reads a row of the tower's."""

    shown: str  # what its template writes for an image
    row: str
    before: str = ""
    after: str = ""


GEMMA4_TOKENS = ImageTokens("<|image|>", "<|image|>", "<|image>", "<image|>")
AROUND_TILE, WHOLE_TILE = "<fake_token_around_image>", "<global-img>"
TOKENS: dict[TowerKind, ImageTokens] = {
    "smolvlm": ImageTokens("<image>", "<image>", AROUND_TILE + WHOLE_TILE, AROUND_TILE),
    "qwen": ImageTokens(
        "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>"
    ),
    "gemma3": ImageTokens(
        "<start_of_image>", "<image_soft_token>", "\n\n<start_of_image>", "<end_of_image>\n\n"
    ),
    "gemma4": GEMMA4_TOKENS,
    "gemma4_unified": GEMMA4_TOKENS,
}


class Layout(NamedTuple):
    """An image is one run of tokens, after one for each tile if it is cut into tiles."""

    sizes: tuple[tuple[int, int], ...]  # the widths and heights that it is scaled to, one after another
    grid: tuple[int, int]  # the rows and columns of tokens in a run
    tiles: tuple[int, int] = (0, 0)  # rows and columns

    @property
    def num_runs(self) -> int:
        return math.prod(self.tiles) + 1

    @property
    def run_length(self) -> int:
        return math.prod(self.grid)


@dataclass(frozen=True)
class VisionSpec:
    kind: TowerKind
    width: int
    layers: int
    head_dim: int
    mlp_width: int
    patch: int  # in pixels
    merge: int  # so many patches along each side make one token
    epsilon: float = 1e-6
    tile: int = 0  # the side, in pixels, of a tower that takes one size
    longest_side: int = 0  # of an image that is cut into tiles
    least_tokens: int = 1
    most_tokens: int = 0  # for a tower that takes any shape
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.5, 0.5, 0.5)
    resampling: int = BICUBIC
    deepstack: tuple[int, ...] = ()  # these layers' outputs are added after the language model's first ones
    # The rest is how the language model reads an image.
    rope_sections: tuple[int, ...] = ()  # how many waves turn with time, height and width
    looks_ahead: Literal["never", "in_windows", "always"] = "never"  # to an image's later rows

    @property
    def tokens(self) -> ImageTokens:
        return TOKENS[self.kind]

    @property
    def longest_run(self) -> int:
        return self.most_tokens or (self.tile // self.patch // self.merge) ** 2

    def layout(self, width: int, height: int) -> Layout:
        unit = self.patch * self.merge
        if self.tile:
            grid = (self.tile // unit, self.tile // unit)
            sizes = self._tiled(width, height) if self.longest_side else ((self.tile, self.tile),)
            tiles = (sizes[-1][1] // self.tile, sizes[-1][0] // self.tile)
            return Layout(sizes, grid, tiles if tiles != (1, 1) else (0, 0))
        scale = math.sqrt(self.most_tokens * unit**2 / (width * height))
        rows, columns = (math.floor(side * scale / unit) for side in (height, width))
        if self.kind == "qwen":
            rows, columns = self._qwen_grid(width, height)
        rows, columns = (min(max(each, 1), self.most_tokens) for each in (rows, columns))  # for a thin strip
        return Layout(((columns * unit, rows * unit),), (rows, columns))

    def written(self, layout: Layout, row_token: str) -> str:
        """Gives the text that stands for an image in a prompt."""
        run = row_token * layout.run_length
        rows, columns = layout.tiles
        lines = [
            "".join(f"{AROUND_TILE}<row_{row + 1}_col_{column + 1}>{run}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + "\n" * bool(rows) + self.tokens.before + run + self.tokens.after

    def working_bytes(self, hidden: int, value_bytes: int) -> int:
        """Gives the most that encoding an image takes. The tower's weights are held one layer at a time."""
        run = self.longest_run * self.merge**2
        patches = run * ((-(-self.longest_side // self.tile)) ** 2 + 1 if self.longest_side else 1)
        merged = self.width * self.merge**2
        projector = merged * (hidden + merged * (self.kind == "qwen"))
        weights = max(self.width * (4 * self.width + 3 * self.mlp_width), projector)
        in_float32 = patches * (self.width + 3 * self.patch**2) + 8 * run * self.width
        return 4 * in_float32 + value_bytes * (2 * weights + 3 * MLP_ROWS * self.mlp_width)

    def _tiled(self, width: int, height: int) -> tuple[tuple[int, int], ...]:
        """The shorter side is made even, and then each is stretched to whole tiles."""
        is_wide = width >= height
        long = self.longest_side
        short = int(long / (width / height) if is_wide else long * (width / height))
        short = max(short + short % 2, 1)
        tiled_long = math.ceil(long / self.tile) * self.tile
        tiled_short = int(tiled_long / (long / short) if is_wide else tiled_long * (short / long))
        sizes = ((long, short), (tiled_long, max(math.ceil(tiled_short / self.tile), 1) * self.tile))
        return sizes if is_wide else tuple((b, a) for a, b in sizes)

    def _qwen_grid(self, width: int, height: int) -> tuple[int, int]:
        unit = self.patch * self.merge
        rows, columns = round(height / unit), round(width / unit)
        if rows * columns > self.most_tokens:
            shrink = math.sqrt(height * width / (self.most_tokens * unit**2))
            return math.floor(height / shrink / unit), math.floor(width / shrink / unit)
        if rows * columns < self.least_tokens:
            grow = math.sqrt(self.least_tokens * unit**2 / (height * width))
            return math.ceil(height * grow / unit), math.ceil(width * grow / unit)
        return rows, columns


def vision_from(config: Config, processor: Config) -> VisionSpec | None:
    """`processor` holds the image processor's settings. Where it is silent, the published models' hold."""
    if not (tower := section(config, "vision_config")):
        return None
    if not (kind := KINDS.get(str(config.get("model_type")))):
        raise DraftlightError(f"The vision tower of {config.get('model_type')!r:.100} is not supported.")
    activation = tower.get("hidden_act") or tower.get("hidden_activation") or "gelu_pytorch_tanh"
    if activation != "gelu_pytorch_tanh":
        raise DraftlightError(f"The activation {activation!r:.100} in a vision tower is not supported.")
    is_large = kind == "qwen" or config["model_type"] == "smolvlm"  # by transformers' defaults
    width = count(tower, "hidden_size", 1152 if is_large else 768)
    heads = count(tower, "num_heads", count(tower, "num_attention_heads", 16 if is_large else 12))
    spec = usual_tower(
        kind,
        width=width,
        layers=count(
            tower, "depth", count(tower, "num_hidden_layers", {"qwen": 27, "gemma4": 16}.get(kind, 12))
        ),
        head_dim=count(tower, "head_dim", width // heads),
        mlp_width=count(tower, "intermediate_size", 4304 if kind == "qwen" else 3072),
        patch=count(tower, "patch_size", 16),
        tile=count(tower, "image_size", 224),
        epsilon=positive(tower, "layer_norm_eps", positive(tower, "rms_norm_eps", 1e-6)),
    )
    if not kind.startswith("gemma4"):
        spec = with_colours(spec, processor.get("image_mean"), processor.get("image_std"))
    spec = replace(spec, resampling=min(count(processor, "resample", spec.resampling, least=0), 5))
    return checked(_with_own_settings(spec, config, processor))


def usual_tower(
    kind: TowerKind,
    width: int,
    layers: int,
    head_dim: int,
    mlp_width: int,
    patch: int,
    tile: int,
    epsilon: float,
) -> VisionSpec:
    spec = VisionSpec(kind, width, layers, head_dim, mlp_width, patch, 1, epsilon)
    match kind:
        case "smolvlm":
            return replace(spec, merge=2, tile=tile, longest_side=4 * tile, resampling=LANCZOS)
        case "gemma3":
            return replace(spec, merge=4, tile=tile, resampling=BILINEAR, looks_ahead="always")
        case "qwen":
            return replace(spec, merge=2, least_tokens=64, most_tokens=MOST_QWEN_TOKENS)
        case "gemma4":
            return replace(spec, merge=3, most_tokens=280)
    return replace(spec, layers=0, merge=3, most_tokens=280, mean=(0, 0, 0), deviation=(1, 1, 1))


def with_colours(spec: VisionSpec, mean: object, deviation: object) -> VisionSpec:
    def channels(name: str, given: object, usual: tuple[float, ...]) -> tuple[float, ...]:
        if given is None:
            return usual
        if not isinstance(given, list | tuple) or len(given) != len(usual):
            raise wrong_value(name, "three numbers", given)
        return tuple(
            0.0 if each == 0 and name == "image_mean" else positive({name: each}, name) for each in given
        )

    return replace(
        spec,
        mean=channels("image_mean", mean, spec.mean),
        deviation=channels("image_std", deviation, spec.deviation),
    )


def whole_numbers(config: Config, name: str, default: tuple[int, ...]) -> tuple[int, ...]:
    listed = default if config.get(name) is None else config[name]
    if not isinstance(listed, list | tuple):
        raise wrong_value(name, "a list of whole numbers", listed)
    return tuple(count({name: each}, name, least=0) for each in listed)


def checked(spec: VisionSpec) -> VisionSpec:
    unit = spec.patch * spec.merge
    side = max(spec.tile, spec.longest_side, unit * math.isqrt(spec.most_tokens))
    if side > LARGEST_SIDE or spec.tile % unit or spec.least_tokens > spec.longest_run:
        raise DraftlightError(f"The vision tower's sizes do not fit together, or pass {LARGEST_SIDE} pixels.")
    if spec.kind == "qwen" and len(spec.rope_sections) != 3:
        raise wrong_value("mrope_section", "three whole numbers", spec.rope_sections)
    return spec


def _with_own_settings(spec: VisionSpec, config: Config, processor: Config) -> VisionSpec:
    tower, text = section(config, "vision_config"), section(config, "text_config")
    size = section(processor, "size")
    if spec.kind == "smolvlm":
        longest = count(
            size, "longest_edge", count(section(tower, "size"), "longest_edge", spec.longest_side)
        )
        is_tiled = flag(processor, "do_image_splitting", True)
        return replace(spec, merge=count(config, "scale_factor", 2), longest_side=longest * is_tiled)
    if spec.kind == "gemma3":
        side = math.isqrt(count(config, "mm_tokens_per_image", 256))
        return replace(spec, merge=max(spec.tile // spec.patch // side, 1))
    if spec.kind == "qwen":
        merge = count(tower, "spatial_merge_size", 2)
        area = (spec.patch * merge) ** 2
        least = count(processor, "min_pixels", count(size, "shortest_edge", spec.least_tokens * area))
        most = count(processor, "max_pixels", count(size, "longest_edge", spec.most_tokens * area))
        rope = section(text, "rope_parameters") | section(text, "rope_scaling")
        is_vl = "_vl" in config["model_type"]
        return replace(
            spec,
            merge=merge,
            least_tokens=least // area,
            most_tokens=min(max(most // area, 1), MOST_QWEN_TOKENS),
            deepstack=whole_numbers(tower, "deepstack_visual_indexes", (8, 16, 24)) if is_vl else (),
            rope_sections=whole_numbers(rope, "mrope_section", (24, 20, 20) if is_vl else (11, 11, 10)),
        )
    is_unified = spec.kind == "gemma4_unified"
    looks_ahead = text.get("use_bidirectional_attention", "vision" if is_unified else None) == "vision"
    if looks_ahead and count(text, "hidden_size_per_layer_input", 0 if is_unified else 256, least=0):
        raise DraftlightError("Images are not supported with both per-layer inputs and two-way attention.")
    return replace(
        spec,
        width=count(tower, "mm_embed_dim", 3840) if is_unified else spec.width,
        merge=count(tower, "pooling_kernel_size", 3),
        most_tokens=count(processor, "max_soft_tokens", spec.most_tokens),
        looks_ahead="in_windows" if looks_ahead else "never",
    )
