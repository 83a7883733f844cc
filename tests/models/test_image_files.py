"""An image as people have it gives the pixels that they see."""

import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from draftlight.chats.documents.files import read_file
from draftlight_models import images
from draftlight_models.config.vision import usual_tower
from draftlight_models.errors import DraftlightError
from tests.support.pictures import saved
from tests.support.seeing import processor_of

SHADES = np.kron(np.array([[0, 80, 255], [255, 160, 40]], np.uint8), np.ones((16, 16), np.uint8))
CLEAN = Image.fromarray(SHADES).convert("RGB")


def turned(kind):
    exif = Image.Exif()
    exif[274] = 6
    return (
        saved(CLEAN.rotate(90, expand=True), kind, exif=exif, quality=100)
        if kind != "TIFF"
        else saved(CLEAN.rotate(90, expand=True), kind, exif=exif)
    )


def ink():
    """Black, with the shades in its transparency."""
    pixels = Image.new("RGBA", CLEAN.size)
    pixels.putalpha(Image.fromarray(255 - SHADES))
    return pixels


def with_clear_white():
    pixels = Image.fromarray(SHADES).convert("P")
    pixels.putpalette([value for shade in [*range(255), 0] for value in [shade] * 3])
    return pixels


FILES = {
    **{kind: lambda kind=kind: saved(CLEAN, kind) for kind in images.FORMATS},
    **{f"turned {kind}": lambda kind=kind: turned(kind) for kind in ("JPEG", "PNG", "WEBP", "TIFF")},
    "transparent": lambda: saved(ink()),
    "grey and transparent": lambda: saved(ink().convert("LA")),
    "a clear colour": lambda: saved(with_clear_white(), transparency=255),
    "CMYK JPEG": lambda: saved(CLEAN.convert("CMYK"), "JPEG"),
    "CMYK TIFF": lambda: saved(CLEAN.convert("CMYK"), "TIFF"),
    "16-bit PNG": lambda: saved(Image.fromarray(SHADES.astype(np.uint16) * 257)),
    "16-bit TIFF": lambda: saved(Image.fromarray(SHADES.astype(">u2") * 257), "TIFF"),
    "float TIFF": lambda: saved(Image.fromarray(SHADES.astype(np.float32) / 255), "TIFF"),
    "a phone's two pictures": lambda: saved(CLEAN, "MPO", save_all=True, append_images=[CLEAN]),
}


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_gives_the_clean_pixels_whatever_its_name(kind):
    file = read_file("photo.txt", FILES[kind]())
    assert (file.image.width, file.image.height, file.notes) == (48, 32, ())
    assert np.abs(np.asarray(file.image.pixels(), float) - np.asarray(CLEAN)).mean() < 1.5


def test_an_animation_says_that_only_its_first_frame_counts():
    file = read_file("a.gif", saved(CLEAN, "GIF", save_all=True, append_images=[CLEAN.rotate(180)]))
    assert "first frame" in file.notes[0] and np.array_equal(file.image.pixels(), CLEAN)


def declaring(width, height):
    data = saved(CLEAN)
    head = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + head + struct.pack(">I", zlib.crc32(head)) + data[33:]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jpg", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64), "HEIC format"),
        ("a.png", saved(CLEAN, "AVIF"), "AVIF format"),
        ("a.ico", saved(CLEAN, "ICO"), "ICO\\w* format"),
        ("a.dng", saved(CLEAN, "TIFF"), "DNG format"),
        ("a.jpg", saved(CLEAN, "JPEG")[:-40], "damaged"),
        ("a.png", declaring(11_000, 10_001), "110 megapixels"),
        ("a.png", declaring(2**30, 2**30), "110 megapixels"),
        ("a.png", saved(CLEAN) + bytes(images.MAX_IMAGE_BYTES), "40 MiB"),
    ],
    ids=range(8),
)
def test_a_refusal_names_its_cause(name, data, cause):
    with pytest.raises(DraftlightError, match=cause):
        read_file(name, data)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_huge_image_keeps_its_shape_and_one_size(monkeypatch, kind):
    monkeypatch.setattr(images, "MOST_KEPT_PIXELS", 50_000)
    image = images.read_image(saved(CLEAN.resize((601, 403)), kind), "a")
    assert image.pixels().size == (image.width, image.height) == (200, 134)
    assert image.pixels(50).size in ((50, 33), (50, 34))


def test_layouts_are_those_of_transformers_for_any_shape():
    chance = random.Random(0)
    smol = usual_tower("smolvlm", 32, 1, 16, 32, 4, 32, 1e-6)
    smol = type(smol)(**vars(smol) | {"longest_side": 96})
    qwen, gemma = (usual_tower(kind, 32, 1, 16, 32, 4, 0, 1e-6) for kind in ("qwen", "gemma4"))
    for _ in range(25):
        size = tuple(int(2 ** chance.uniform(2, 9.5)) for _ in range(2))
        pixels = Image.new("RGB", size)
        tiles = processor_of("smolvlm")([[pixels]], return_row_col_info=True)
        assert smol.layout(*size).tiles == (tiles["rows"][0][0], tiles["cols"][0][0])
        grid = processor_of("qwen3.5")([pixels])["image_grid_thw"][0]
        assert qwen.layout(*size).grid == (grid[1] // 2, grid[2] // 2)
        assert (
            gemma.layout(*size).run_length == processor_of("gemma4")([pixels])["num_soft_tokens_per_image"][0]
        )
    for spec in (smol, qwen, gemma):  # which transformers refuses
        assert all(
            0 < spec.layout(*size).run_length <= spec.longest_run
            for size in ((1, 60_000), (60_000, 1), (1, 1))
        )
