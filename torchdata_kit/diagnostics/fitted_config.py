"""What kind of data a source holds, and which codec settings fit it."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from torchdata_kit.codec.config import CodecConfig
from torchdata_kit.codec.stored import check_is_codec
from torchdata_kit.corpora.manifests import is_frame
from torchdata_kit.corpora.text_corpus import TextCorpus, as_corpus, clip_files, read_manifest
from torchdata_kit.errors import DataError
from torchdata_kit.pack.format import Header
from torchdata_kit.pack.index import is_pack
from torchdata_kit.pack.reader import pack_location
from torchdata_kit.storage.location import StorageOptions
from torchdata_kit.storage.reading import listing

_SAMPLE_CLIPS = 64
_MOST_CODEBOOKS = 64
_UNFILTERED = {"audio_min_length": 0, "text_min_length": 0, "drop_long": False}


def identify(source: Any, options: StorageOptions) -> tuple[str, Any]:
    """``"corpus"`` and a ``TextCorpus``, ``"pack"`` and its folder, or ``"manifest"`` and it."""
    if is_frame(source):
        return "manifest", source
    if isinstance(source, TextCorpus):
        return "corpus", as_corpus(source, options)
    location = pack_location(source, options)
    if is_pack(location):
        return "pack", location
    entries = listing(location)
    has_codes = any(name.startswith("encodec") and size is None for name, size in entries.items())
    if has_codes or {"manifest", "vocab.txt"} <= entries.keys():
        return "corpus", as_corpus(location, options)
    return "manifest", location


def contents_of(header: Header) -> str:
    """``"codec"``, ``"mel"`` or ``"arrays"``. ``PackWriter`` can write any, so arrays decide."""
    with contextlib.suppress(DataError):
        check_is_codec(header, "")
        return "codec"
    return "mel" if "mel" in header.fields else "arrays"


def config_for_pack(header: Header, index: pa.Table) -> CodecConfig:
    """A config without filters that takes the usual item of a codec pack."""
    top_text = int(np.max(index["text.max"])) if "text" in header.fields else 0
    return _config(header.metadata, index["codes.dim0"], index["codes.max"], top_text)


def config_for_corpus(source: TextCorpus) -> CodecConfig:
    """A config without filters that takes the usual item of a corpus, going by a sample."""
    files, clips = clip_files(source), []
    for split in source.splits:
        ids = read_manifest(source, split)["id"]
        sample = ids.take(np.arange(0, len(ids), len(ids) // _SAMPLE_CLIPS + 1)).to_pylist()
        clips += [clip["codes"] for clip in files.load(sample) if isinstance(clip, dict)]
    rows, top_codes = [len(codes) for codes in clips], [codes.max() for codes in clips]
    return _config({"vocab": files.vocab}, rows, top_codes, 0)


def describe(config: CodecConfig) -> str:
    """The settings that are fitted to the data."""
    names = ("n_codebooks", "audio_vocab_size", "text_vocab_size", "encodec_sr")
    return ", ".join(f"{name}={getattr(config, name):.10g}" for name in names) + ", no filters"


def _config(
    stored: Mapping[str, Any], rows: ArrayLike, top_codes: ArrayLike, top_text: int
) -> CodecConfig:
    default = CodecConfig()
    if (usual_rows := _median(rows)) > _MOST_CODEBOOKS:
        raise DataError(
            f"The usual item has {usual_rows} rows of codes, so they look transposed: codes must "
            f"be [codebooks, frames]. If not, pass a config with n_codebooks={usual_rows}."
        )
    # Medians, so that a few bad items do not set the standard that they are judged by.
    n_codes = max(1 << max(_median(top_codes), 0).bit_length(), default.audio_vocab_size)
    top_text = max(top_text, max(stored.get("vocab", {}).values(), default=0))
    return CodecConfig.from_args(
        {
            "n_codebooks": usual_rows or default.n_codebooks,
            "audio_vocab_size": n_codes,
            "text_vocab_size": max(top_text + 1, default.text_vocab_size),
            **_UNFILTERED,
            **{name: stored[name] for name in ("audio_vocab_size", "encodec_sr") if name in stored},
        }
    )


def _median(values: ArrayLike) -> int:
    ordered = np.sort(values)
    return int(ordered[len(ordered) // 2]) if len(ordered) else 0
