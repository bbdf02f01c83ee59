"""What kind of data a pack holds, and which settings fit a pack or a corpus."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from torchdata_kit.audio.decoding import measure
from torchdata_kit.codec.config import UNFILTERED, CodecConfig
from torchdata_kit.codec.contents import (
    CodecContents,
    corpus_contents,
    pack_contents,
    recorded_sizes,
)
from torchdata_kit.codec.stored import check_is_codec
from torchdata_kit.corpora.audio_corpus import open_corpus
from torchdata_kit.corpora.corpus import Corpus
from torchdata_kit.corpora.listing import sample_of
from torchdata_kit.corpora.paths import PathMap
from torchdata_kit.corpora.places import read_places
from torchdata_kit.corpora.text_corpus import TextCorpus, read_manifest
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.mel.recipes import MelRecipe
from torchdata_kit.pack.format import Header
from torchdata_kit.pack.index import PackIndex
from torchdata_kit.storage.location import StorageOptions
from torchdata_kit.wave.stored import has_waves

_MOST_CODEBOOKS = 64
_USUAL_RATE = 16_000


def contents_of(header: Header) -> str:
    """``"codec"``, ``"mel"``, ``"wave"`` or ``"arrays"``, also for a pack from ``PackWriter``."""
    with contextlib.suppress(DataError):
        check_is_codec(header, "")
        return "codec"
    if "mel" in header.fields and header.kind != "wave":
        return "mel"
    return "wave" if has_waves(header) and "sample_rate" in header.metadata else "arrays"


def open_to_look_at(
    source: Any, recipe: MelRecipe | None, path_map: PathMap, options: StorageOptions
) -> tuple[Corpus, int | None]:
    """A corpus, and its usual sample rate if it is audio of which no recipe makes mels."""
    if recipe:
        return open_corpus([source], path_map, options), None
    with contextlib.suppress(ConfigError):  # It asks for a recipe, or else is raised again below.
        corpus = open_corpus([source], path_map, options, reads_audio=False)
        _ = corpus.manifest  # Some layouts show only in their rows that they name audio.
        return corpus, None
    corpus = open_corpus([source], path_map, options)
    clips = corpus.manifest.clips
    lengths = read_places(clips.at(sample_of(len(clips))), measure)
    rates = [length.rate for length in lengths if not isinstance(length, DataError)]
    return corpus, _median(rates) or _USUAL_RATE


def config_for_pack(index: PackIndex) -> CodecConfig:
    """A config without filters that takes the usual item of a codec pack."""
    return _config_for_usual_item(pack_contents(index))


def config_for_corpus(source: TextCorpus) -> CodecConfig:
    """A config without filters that takes the usual item of a corpus, going by a sample."""
    ids = (read_manifest(source, split)["id"] for split in source.splits)
    return _config_for_usual_item(corpus_contents(source, ids))


def describe(config: CodecConfig) -> str:
    """The settings that are fitted to the data."""
    names = ("n_codebooks", "audio_vocab_size", "text_vocab_size", "encodec_sr")
    return ", ".join(f"{name}={getattr(config, name):.10g}" for name in names) + ", no filters"


def _config_for_usual_item(contents: CodecContents) -> CodecConfig:
    """It goes by medians, so that a few bad items do not set the standard that judges them."""
    if (usual_rows := _median(contents.codebooks)) > _MOST_CODEBOOKS:
        raise DataError(
            f"The usual item has {usual_rows} rows of codes, so they look transposed: codes must "
            f"be [codebooks, frames]. If not, pass a config with n_codebooks={usual_rows}."
        )
    sizes = recorded_sizes(contents, _median(contents.top_codes), UNFILTERED)
    return replace(UNFILTERED, n_codebooks=usual_rows or UNFILTERED.n_codebooks, **sizes)


def _median(values: ArrayLike) -> int:
    ordered = np.sort(values)
    return int(ordered[len(ordered) // 2]) if len(ordered) else 0
