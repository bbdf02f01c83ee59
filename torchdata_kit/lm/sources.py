"""Open a source of codes for a template, and refuse one whose ids the template has no room for."""

from dataclasses import dataclass, replace
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchdata_kit.batching.bad_items import ErrorPolicy
from torchdata_kit.batching.ranks import warn_on_first_rank
from torchdata_kit.batching.source import rows_in_split
from torchdata_kit.codec.config import UNFILTERED, CodecConfig, limits_of
from torchdata_kit.codec.contents import (
    CodecContents,
    array_contents,
    corpus_contents,
    pack_contents,
)
from torchdata_kit.codec.limits import Limits
from torchdata_kit.codec.sources import CodecSource, PackedCodes, open_source
from torchdata_kit.codec.stored import check_is_codec
from torchdata_kit.corpora.identify import identify
from torchdata_kit.corpora.text_corpus import TextCorpus, clip_files
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.lm.id_ranges import UNLIMITED, require_capacity
from torchdata_kit.lm.parts import Codes, codebooks_taken, takes_partner, takes_text
from torchdata_kit.lm.template import Template, ranges_of
from torchdata_kit.pack.index import SHARD
from torchdata_kit.pack.opening import open_pack
from torchdata_kit.pack.store import ShardStore
from torchdata_kit.storage.cache import Cache
from torchdata_kit.storage.location import Location, StorageOptions
from torchdata_kit.tables.columns import value_numbers
from torchdata_kit.tensors import compact

_ANY_IDS = replace(UNFILTERED, audio_vocab_size=UNLIMITED, text_vocab_size=UNLIMITED)


class ClipPlaces(NamedTuple):
    """For each row of a source: its shard, and a number that is equal for rows of one clip."""

    shards: NDArray[Any]
    clips: NDArray[Any]


@dataclass(frozen=True)
class OpenSource:
    """One split of a source, unfiltered.

    Attributes:
        limits: what the template can take of this source's items, also after a transform.
        frame_rate: frames a second, if the source records that.
        places: where each row's clip is, if the template takes partners.
    """

    source: CodecSource
    limits: Limits
    frame_rate: float | None
    places: ClipPlaces | None


def open_for_template(
    template: Template,
    source: Any,
    split: str,
    errors: ErrorPolicy,
    cache: Cache,
    options: StorageOptions,
    verify: bool,
) -> OpenSource:
    """Open a pack, a text corpus or records, so that every id that is read fits the template."""
    form, source = identify(source, options)
    if form == "pack":
        return _open_pack(template, source, split, cache, verify)
    config = replace(_ANY_IDS, n_codebooks=codebooks_taken(template.parts, 1))
    opened = open_source(source, split, config, errors, cache, options)
    if isinstance(source, TextCorpus):
        config = _config_for_corpus(template, source, opened)
        # Only a sample has been seen. Opened with this config, it checks each clip that it reads.
        opened = open_source(source, split, config, errors, cache, options)
    else:
        config = _config_for_records(template, opened)
    places = None
    if takes_partner(template.parts):
        clips = compact(value_numbers(opened.table["id"]))
        places = ClipPlaces(np.zeros(len(clips), np.uint8), clips)
    return OpenSource(opened, limits_of(config), None, places)


def _open_pack(
    template: Template, folder: Location, split: str, cache: Cache, verify: bool
) -> OpenSource:
    index, name = open_pack(folder, cache), str(folder)
    check_is_codec(index.header, folder)
    index = index.take(rows_in_split(index.splits, split, name))
    contents, metadata = pack_contents(index), index.header.metadata
    config = _config_with_room(template, contents, name)
    _check_texts(template, contents.text_lengths > 0, name)

    # A value beyond the index's extremes is damage, even where the template has room for it.
    frame_rate = metadata.get("encodec_sr")
    stored = replace(
        config,
        audio_vocab_size=metadata.get("audio_vocab_size") or contents.top_code + 1,
        text_vocab_size=int(index.extremes("text")[1].max(initial=0)) + 1,
        encodec_sr=frame_rate or config.encodec_sr,
    )
    source = PackedCodes(name, index, ShardStore(folder, index.header, cache, verify), stored)
    places = None
    if takes_partner(template.parts):
        places = ClipPlaces(compact(index.places("codes")[:, SHARD]), index.clip_numbers("codes"))
    return OpenSource(source, limits_of(config), frame_rate, places)


def _config_for_corpus(template: Template, corpus: TextCorpus, opened: CodecSource) -> CodecConfig:
    """Goes by a sample, in which clips with an unusual number of codebooks count as bad items."""
    if not len(ids := opened.table["id"]):
        raise DataError(f"{opened.name} has no items in this split: it is empty.")
    contents = corpus_contents(corpus, [ids])
    if not len(contents.codebooks):
        count, first = len(contents.faults), contents.faults[0]
        raise DataError(f"None of {count} clips of {opened.name} can be read. {first}")
    usual = np.array([mode(contents.codebooks.tolist())])
    config = _config_with_room(template, replace(contents, codebooks=usual), opened.name)
    has_phonemes = clip_files(corpus).phonemes_folder is not None
    _check_texts(template, np.array([has_phonemes]), opened.name)
    return config


def _config_for_records(template: Template, opened: CodecSource) -> CodecConfig:
    """Goes by all records with enough codebooks. The others are reported when they are used."""
    batch = opened.read(opened.rows.astype(np.int64), (), lambda row, cause: None)
    clips, texts = (list(batch.arrays[name].views()) for name in ("codes", "text"))
    contents = array_contents(clips, texts, opened.vocab)
    config = _config_with_room(template, contents, opened.name)
    _check_texts(template, contents.text_lengths > 0, opened.name)
    return config


def _check_texts(template: Template, has_text: NDArray[np.bool_], name: str) -> None:
    """If the template takes texts, refuse a source without any, and warn of items without one."""
    if not takes_text(template.parts):
        return
    if not has_text.any():
        raise ConfigError(
            f"The template has a Text part, but {name} has no texts in this split. Remove that "
            "part, or pack the clips with their texts."
        )
    if missing := int((~has_text).sum()):
        warn_on_first_rank(
            f"{missing:,} items of {name} have no text, so their Text part is empty."
        )


def _config_with_room(template: Template, contents: CodecContents, name: str) -> CodecConfig:
    """A config that takes all the ids that the template has room for.

    It is a ``ConfigError`` if the source's contents need more room than that.
    """
    n_codebooks = _codebooks(template, np.unique(contents.codebooks).tolist(), name)
    ranges, metadata = ranges_of(template, n_codebooks), contents.metadata
    if n_codes := metadata.get("audio_vocab_size"):
        require_capacity(ranges.codes, n_codes, f"{name}, whose codebooks have {n_codes} codes")
    else:
        top = contents.top_code
        require_capacity(ranges.codes, top + 1, f"{name}, which has codes up to {top}")
    if takes_text(template.parts):
        top, size = contents.top_text_id, metadata.get("text_vocab_size") or 0
        # A tokenizer that was extended for a codec has the codes' ids in its own vocabulary. Its
        # size then says nothing about the texts.
        if size <= ranges.last_codebook + contents.top_code:
            top = max(top, size - 1)
        require_capacity(ranges.text, top + 1, f"{name}, whose text ids go up to {top}")
    return replace(
        UNFILTERED,
        n_codebooks=n_codebooks,
        audio_vocab_size=n_codes or ranges.codes.size,
        text_vocab_size=ranges.text.size,
    )


def _codebooks(template: Template, stored: list[int], name: str) -> int:
    """How many codebooks the template takes of a source whose items have ``stored`` many."""
    takes_all = any(isinstance(part, Codes) and not part.n_codebooks for part in template.parts)
    if takes_all and len(stored) > 1:
        raise ConfigError(
            f"The items of {name} have from {stored[0]} to {stored[-1]} codebooks. Say how many to "
            "use, with Codes(n_codebooks=...)."
        )
    most = max(stored, default=0)
    if (taken := codebooks_taken(template.parts, max(most, 1))) > most:
        raise ConfigError(
            f"No item of {name} has {taken} codebooks. Lower the template's n_codebooks."
        )
    return taken
