"""Decode and encode one image, refusing those that are cut short or huge."""

import contextlib
import io
import struct
import zlib
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from torchdata_kit.errors import DataError

MAX_PIXELS = 100_000_000

# Pillow knows many more, and reads some of them by running another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP")
_LIMIT = f"the limit of {MAX_PIXELS // 10**6} megapixels"
_JPEG_QUALITY = 95
_JPEG_LONGEST_SIDE = 65_500
_PNG_FILTER_UP = 2
_ROTATIONS = {  # What makes an image upright, for each EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(data: bytes, where: object) -> Image.Image:
    """The RGB pixels of an image file. ``where`` names it in errors."""
    with _opened(data, where) as image:
        return image.convert("RGB")


def fit_image(data: bytes, where: object, size: int, image_format: str) -> bytes:
    """An image file as an upright RGB ``"png"`` or ``"jpeg"``, its shorter side ``size`` long."""
    with _opened(data, where) as image:
        rotation = _ROTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        fits = image.mode == "RGB" and rotation is None and min(image.size) == size
        if fits and image.format == "JPEG" and image_format == "jpeg":
            # Decoding at an eighth of the size still goes through every byte, so it finds a cut.
            image.draft("L", (1, 1))
            image.load()
            return data
        pixels = image.convert("RGB")
    if rotation is not None:
        pixels = pixels.transpose(rotation)
    width, height = (side * size // min(pixels.size) for side in pixels.size)
    if width * height > MAX_PIXELS:
        raise DataError(f"{where} would be resized to {width} x {height}, which is over {_LIMIT}.")
    if (width, height) != pixels.size:
        pixels = pixels.resize((width, height), Image.Resampling.BICUBIC)
    if image_format == "png":
        return _png(pixels)
    if max(width, height) > _JPEG_LONGEST_SIDE:
        raise DataError(f"{where} would be resized to {width} x {height}, too long for a JPEG.")
    pixels.info = {}  # An orientation in there is no longer true.
    file = io.BytesIO()
    pixels.save(file, "JPEG", quality=_JPEG_QUALITY)
    return file.getvalue()


def _png(image: Image.Image) -> bytes:
    """An RGB image as a PNG that stores each row as its difference from the row above.

    Pillow tries several filters on every row, which doubles the time for about the same size.
    """
    rows = np.asarray(image).reshape(image.height, -1)
    filtered = np.empty((image.height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0] = _PNG_FILTER_UP
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    header = struct.pack(">IIBBBBB", *image.size, 8, 2, 0, 0, 0)  # 8 bits, RGB, no interlacing
    pieces = [b"\x89PNG\r\n\x1a\n"]
    for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(filtered.data, 1), b"IEND"):
        pieces += [struct.pack(">I", len(chunk) - 4), chunk, struct.pack(">I", zlib.crc32(chunk))]
    return b"".join(pieces)


class _StrictFile(io.BytesIO):
    """Raises on a read past its end, since programs often tell Pillow to accept cut images."""

    is_strict = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.is_strict and size and not data:
            raise DataError("the file is cut short")
        return data


@contextlib.contextmanager
def _opened(data: bytes, where: object) -> Iterator[Image.Image]:
    """Open an image. Any failure to decode it inside the block becomes a ``DataError``."""
    file = _StrictFile(data)
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            file.is_strict = True
            yield image
    except Image.DecompressionBombError:
        raise DataError(f"{where}: the image is over {_LIMIT}.") from None
    except UnidentifiedImageError:
        raise DataError(f"{where} is not a JPEG, PNG, BMP, GIF or WebP image.") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds, even SyntaxError.
        raise DataError(f"{where}: the image cannot be decoded: {error}.") from None
