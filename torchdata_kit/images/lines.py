"""Find and parse the lines of an image-pair shard."""

import base64
import binascii
import codecs
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from torchdata_kit.errors import DataError
from torchdata_kit.images.pixels import decode_image
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import MAX_ITEM_BYTES, read_chunks

_SPACES = re.compile(rb"[ \r]*")


def find_rows(shard: Location) -> NDArray[np.int64]:
    """``[rows, 3]``: the number, first byte and end of each line that is not blank.

    Only LF ends a line, since the original script leaves other separators inside its prompts.
    """
    return np.fromiter(_scan_lines(shard), np.dtype((np.int64, 3)))


def parse_row(row: bytes, where: str) -> dict[str, Any]:
    """A line's prompts and pairs of images."""
    fields = row.removesuffix(b"\r").split(b"\t")
    if len(fields) % 2:
        raise DataError(
            f"{where} has {len(fields)} columns, but a row has two prompts and then pairs of "
            "images. The shard may be cut short: copy or pack it again."
        )
    caption, edit = (_parse_text(fields[i], f"{where}, column {i + 1}") for i in (0, 1))
    images = [_parse_image(fields[i], f"{where}, column {i + 1}") for i in range(2, len(fields))]
    pairs = list(zip(images[::2], images[1::2], strict=True))
    return {"input": caption, "edit": edit, "pairs": pairs}


def _scan_lines(shard: Location) -> Iterator[tuple[int, int, int]]:
    line, start, offset, is_blank = 1, 0, 0, True
    for chunk in read_chunks(shard):
        if offset == 0 and chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise DataError(f"{shard} is in UTF-16. Save it as UTF-8.")
        if offset == 0 and chunk.startswith(codecs.BOM_UTF8):
            start = len(codecs.BOM_UTF8)
        while True:
            begin = max(start - offset, 0)
            newline = chunk.find(b"\n", begin)
            end = len(chunk) if newline < 0 else newline
            is_blank = is_blank and _SPACES.fullmatch(chunk, begin, end) is not None
            if offset + end - start > MAX_ITEM_BYTES:
                raise DataError(f"{shard}, line {line} is over the limit of 1 GiB for one item.")
            if newline < 0:
                break
            if not is_blank:
                yield line, start, offset + end
            line, start, is_blank = line + 1, offset + end + 1, True
        offset += len(chunk)
    if not is_blank:
        yield line, start, offset


def _parse_text(field: bytes, where: str) -> str:
    try:
        return field.decode()
    except UnicodeDecodeError:
        raise DataError(f"{where}: the prompt is not valid UTF-8. Pack the shard again.") from None


def _parse_image(field: bytes, where: str) -> Image.Image:
    try:
        data = base64.b64decode(field.strip(), validate=True)
    except binascii.Error as error:
        raise DataError(f"{where}: not valid base64 ({error}). Pack the shard again.") from None
    return decode_image(data, where)
