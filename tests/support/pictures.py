"""Images to ask about."""

import io
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from draftlight_models.images import mark_of, read_image
from tests.support.replies import request


def saved(pixels, kind="PNG", **options):
    pixels.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def word_pixels(word, size):
    width, height = size
    pixels = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(pixels)
    pen.ellipse((width // 12, height // 12, width // 4, height // 4), "red")
    font = ImageFont.load_default(min(width // 6, height // 3))
    pen.text((width // 2, height // 2), word, "black", font, anchor="mm")
    return pixels


def word_picture(word, size=(640, 480)):
    return read_image(saved(word_pixels(word, size)), word)


def noise(seed, size):
    """It has coarse patches, which outlast any scaling."""
    patches = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return read_image(saved(Image.fromarray(patches).resize(size, Image.Resampling.BICUBIC)), "noise")


def marked(*parts):
    return "".join(part if isinstance(part, str) else mark_of(part.digest) for part in parts)


def about(*parts, **options):
    """Gives a request for one message of these texts and images."""
    images = tuple(part for part in parts if not isinstance(part, str))
    return replace(request(marked(*parts), **options), images=images)
