"""Turns an image file into the pixels that a model sees. Clients, engines, trainers and the checker all call this."""

from __future__ import annotations

import io

from PIL import Image, ImageOps

from rollout.errors import InputError, one_line

MOST_BYTES = 32 << 20
MOST_PIXELS = 1 << 26
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError)
_CAUSE = "rollout_damage"


def decode(data: bytes) -> Image.Image:
    if len(data) > MOST_BYTES:
        raise InputError(f"it has more than {MOST_BYTES >> 20} MiB")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.UnidentifiedImageError:
        raise InputError(f"it is no {', '.join(FORMATS[:-1])} or {FORMATS[-1]} file") from None
    except Image.DecompressionBombError:
        raise InputError(f"it has more than {MOST_PIXELS:,} pixels") from None
    except _DAMAGE as error:
        raise InputError(f"it is damaged: {one_line(error)}") from None
    return _as_shown(image)


def encode(image: Image.Image) -> bytes:
    """A PNG file, which `decode` turns into the same pixels."""
    _as_shown(image).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def load(image: Image.Image) -> None:
    """Decode its pixels. PIL reports some damage only the first time, so the image keeps the cause."""
    if not 0 < image.width * image.height <= MOST_PIXELS:
        raise InputError(f"it has {image.width} by {image.height} pixels, and the most is {MOST_PIXELS:,}")
    if _CAUSE not in image.info:
        try:
            image.load()
        except (*_DAMAGE, AssertionError) as error:  # PIL asserts that its file is still open
            image.info[_CAUSE] = one_line(error)
    if _CAUSE in image.info:
        raise InputError(f"it is damaged: {image.info[_CAUSE]}")


def _as_shown(image: Image.Image) -> Image.Image:
    """As a viewer shows it: upright, in RGB, and on white where it is transparent."""
    load(image)
    if image.mode in ("I", "F"):
        raise InputError("its pixels are numbers with no stated range: convert it to RGB")
    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # `convert` would clip nearly all of it to white
            image = image.convert("I").point(lambda value: value / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except _DAMAGE as error:
        raise InputError(f"it is damaged: {one_line(error)}") from None
