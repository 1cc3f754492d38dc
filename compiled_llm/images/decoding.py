"""Turns an image's file, or its array, into upright RGB pixels."""

import hashlib
import io
import math
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import TILELENGTH, TILEWIDTH, TiffImageFile

from compiled_llm.requests.inputs import RequestError

# Pillow knows many more, some of which it hands to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# A processor that scales the short side up would make a thin strip enormous.
MAX_ASPECT_RATIO = 200


def open_image(source: Any, max_pixels: int) -> Image.Image:
    """Of a file, this reads only the header."""
    if isinstance(source, bytes):
        image = _open_file(source, max_pixels)
    else:
        image = source if isinstance(source, Image.Image) else _from_array(source)
    width, height = image.size
    if width * height > max_pixels:
        raise RequestError(f"it has {width} x {height} pixels, and max_image_pixels is {max_pixels}")
    if not width * height or max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise RequestError(
            f"it has {width} x {height} pixels, and no side may be over {MAX_ASPECT_RATIO} times the other"
        )
    if image.mode == "F":
        raise RequestError("its pixels are floats, which have no agreed range; save it with 8 or 16 bits")
    if isinstance(image, TiffImageFile):  # Its decoder allocates a whole tile, however small the image.
        sides = [image.tag_v2.get(tag, 1) for tag in (TILEWIDTH, TILELENGTH)]
        if not all(isinstance(side, int) for side in sides) or math.prod(sides) > max_pixels:
            raise RequestError(f"its tiles measure {sides!r:.80}, and max_image_pixels is {max_pixels}")
    return image


def upright_rgb(image: Image.Image) -> Image.Image:
    """As Transformers' `load_image` gives it, which drops an alpha channel."""
    try:
        image = ImageOps.exif_transpose(image)
        return (_with_8_bits(image) if image.mode.startswith("I") else image).convert("RGB")
    except RequestError:
        raise
    except Exception as error:  # A decoder may raise anything.
        raise RequestError(f"it is damaged ({error!s:.200})") from None


def _with_8_bits(grey: Image.Image) -> Image.Image:
    """Pillow would clip each value to 255, which makes a scan in 16 bits a white page."""
    values = np.asarray(grey)
    if values.min() < 0 or (most := values.max()) >= 2**16:
        raise RequestError("its values are signed or have over 16 bits; save it with 8 or 16 bits")
    return Image.fromarray((values >> 8 if most > 255 else values).astype(np.uint8))


def pixel_digest(image: Image.Image) -> bytes:
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()


def _open_file(data: bytes, max_pixels: int) -> Image.Image:
    Image.init()
    try:
        return Image.open(io.BytesIO(data), formats=[each for each in _FORMATS if each in Image.OPEN])
    except UnidentifiedImageError:
        raise RequestError(f"it is damaged, or in none of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise RequestError(f"max_image_pixels is {max_pixels}, and Pillow says: {error}") from None
    except Exception as error:
        raise RequestError(f"it is damaged ({error!s:.200})") from None


def _from_array(source: Any) -> Image.Image:
    if not hasattr(source, "__array__"):
        raise RequestError(
            f"it must be a PIL image, an array, a file's bytes, a Path or a URL; got {source!r:.80}"
        )
    array = np.asarray(source.detach().cpu() if hasattr(source, "detach") else source)
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        raise RequestError(
            f"an array must be of uint8, with 1, 3 or 4 channels; got {array.dtype} {list(source.shape)}"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
