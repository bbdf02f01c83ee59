"""From InstructPix2Pix's files to one row of a shard.

seeds.json             [["0000000", ["123", "456"]], ...]
0000000/prompt.json    {"input": ..., "edit": ...}
0000000/123_0.jpg      before
0000000/123_1.jpg      after

input <TAB> edit <TAB> 123_0 <TAB> 123_1 <TAB> 456_0 <TAB> 456_1     the images in base64
"""

import base64
import re
from collections.abc import Sequence
from typing import NamedTuple

from torchdata_kit.errors import DataError
from torchdata_kit.images.pixels import fit_image
from torchdata_kit.storage.location import MAX_REQUESTS, Location, is_plain_name
from torchdata_kit.storage.reading import MAX_ITEM_BYTES, read, read_each
from torchdata_kit.tables.text import MAX_ROW_BYTES, decode, parse_json

_PROMPT = "prompt.json"
_LAYOUT = 'The file should look like [["0000000", ["123", "456"]], ...].'
# A tab, and all that str.splitlines splits at.
_SEPARATORS = re.compile("[\t-\r\x1c-\x1e\x85\u2028\u2029]+")


class Entry(NamedTuple):
    """One element of seeds.json: its number, a folder, and the seeds of that folder's pairs."""

    number: int
    name: str
    seeds: tuple[str, ...]

    def files(self, data_dir: Location) -> list[Location]:
        """The prompt, then the images in the order of their columns."""
        images = [f"{seed}_{side}.jpg" for seed in self.seeds for side in (0, 1)]
        folder = data_dir / self.name
        return [folder / name for name in (_PROMPT, *images)]


def parse_seeds(data: bytes, where: object) -> list[Entry]:
    """The entries of a seeds.json."""
    listed = parse_json(decode(data, where), where)
    if not isinstance(listed, list) or not listed:
        raise DataError(f"{where}: found {listed!r:.60}, not a list of entries. {_LAYOUT}")
    return [_parse_entry(each, number, where) for number, each in enumerate(listed, 1)]


def parse_prompt(data: bytes, where: object) -> list[bytes]:
    """A prompt.json's input and edit, as fields that cannot break a row."""
    prompt = parse_json(decode(data, where), where)
    fields = []
    for key in ("input", "edit"):
        if not isinstance(prompt, dict) or key not in prompt:
            raise DataError(f'{where} has no "{key}". It needs {{"input": "...", "edit": "..."}}.')
        if not isinstance(prompt[key], str):
            raise DataError(f'{where}: "{key}" is {prompt[key]!r:.60}, not text.')
        try:
            fields.append(_SEPARATORS.sub(" ", prompt[key]).strip().encode())
        except UnicodeEncodeError:
            raise DataError(f'{where}: "{key}" holds half of a UTF-16 surrogate pair.') from None
    return fields


def read_entry(data_dir: Location, entry: Entry) -> list[bytes] | DataError:
    """The contents of an entry's files, or the error that reading them gave."""
    files = entry.files(data_dir)
    contents: list[bytes] = []
    total = 0
    step = 1 if data_dir.is_local else MAX_REQUESTS
    for start in range(0, len(files), step):
        for content in read_each(files[start : start + step], _read_file):
            if isinstance(content, DataError):
                return content
            contents.append(content)
            total += len(content)
        if total > MAX_ITEM_BYTES:
            return _too_large(data_dir, entry)
    return contents


def build_row(
    data_dir: Location, entry: Entry, contents: Sequence[bytes], size: int, image_format: str
) -> bytes:
    """Encode the contents of an entry's files as one line of a shard, with its line end."""
    files = entry.files(data_dir)
    fields = parse_prompt(contents[0], files[0])
    total = sum(map(len, fields)) + 2
    for file, content in zip(files[1:], contents[1:], strict=True):
        fields.append(base64.b64encode(fit_image(content, file, size, image_format)))
        total += len(fields[-1]) + 1
        if total > MAX_ITEM_BYTES:
            raise _too_large(data_dir, entry)
    fields[-1] += b"\n"
    return b"\t".join(fields)


def _parse_entry(listed: object, number: int, file: object) -> Entry:
    where = f"{file}, entry {number}"
    match listed:
        case [str(name), list(seeds)] if all(type(seed) in (str, int) for seed in seeds):
            entry = Entry(number, name, tuple(map(str, seeds)))
        case _:
            raise DataError(f"{where}: found {listed!r:.60}, not a name and its seeds. {_LAYOUT}")
    if len(entry.name) + sum(len(seed) + 1 for seed in entry.seeds) > MAX_ROW_BYTES:
        raise DataError(f"{where} is over the limit of {MAX_ROW_BYTES >> 20} MiB for a row.")
    for path in (entry.name, *(f"{entry.name}/{seed}_0.jpg" for seed in entry.seeds)):
        if not is_plain_name(path):
            raise DataError(f"{where}: {path!r:.60} is not a path inside the data folder.")
    return entry


def _read_file(file: Location) -> bytes:
    return read(file, MAX_ROW_BYTES if file.name == _PROMPT else MAX_ITEM_BYTES)


def _too_large(data_dir: Location, entry: Entry) -> DataError:
    return DataError(
        f"{data_dir / entry.name}: its images are over the limit of 1 GiB for one item. "
        "List its seeds in several entries."
    )
