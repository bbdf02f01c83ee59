"""Open a source of codes for a template, and refuse one whose ids the template has no room for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchdata_kit.batching.bad_items import ErrorPolicy
from torchdata_kit.batching.ranks import warn_on_first_rank
from torchdata_kit.batching.source import rows_in_split
from torchdata_kit.codec.config import CodecConfig, limits_of
from torchdata_kit.codec.limits import Limits
from torchdata_kit.codec.sources import CodecSource, PackedCodes, open_source
from torchdata_kit.codec.stored import check_is_codec
from torchdata_kit.corpora.identify import identify
from torchdata_kit.corpora.listing import sample_of
from torchdata_kit.corpora.text_corpus import TextCorpus, clip_files
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.lm.id_ranges import UNLIMITED, require_room
from torchdata_kit.lm.parts import Codes, codebooks_taken, takes_partner, takes_text
from torchdata_kit.lm.template import Template, ranges_of
from torchdata_kit.pack.index import SHARD
from torchdata_kit.pack.opening import open_pack
from torchdata_kit.pack.store import ShardStore
from torchdata_kit.storage.cache import Cache
from torchdata_kit.storage.location import Location, StorageOptions
from torchdata_kit.tables.columns import value_numbers
from torchdata_kit.tensors import compact

_SAMPLE_CLIPS = 64
_UNFILTERED = CodecConfig(
    n_codebooks=1,
    audio_vocab_size=UNLIMITED,
    text_vocab_size=UNLIMITED,
    audio_min_length=0,
    text_min_length=0,
    drop_long=False,
)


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


class _Contents(NamedTuple):
    """What a source is seen to hold. ``has_text`` has a flag for each item."""

    codebooks: list[int]
    top_code: int
    top_text: int
    has_text: NDArray[np.bool_]
    metadata: Mapping[str, Any]


def open_for_template(
    template: Template,
    source: Any,
    split: str,
    errors: ErrorPolicy,
    cache: Cache,
    options: StorageOptions,
    verify: bool,
) -> OpenSource:
    """A pack, a text corpus or records. Whatever it reads has ids that fit the template."""
    form, source = identify(source, options)
    if form == "pack":
        return _open_pack(template, source, split, cache, verify)
    config = replace(_UNFILTERED, n_codebooks=codebooks_taken(template.parts, 1))
    opened = open_source(source, split, config, errors, cache, options)
    if isinstance(source, TextCorpus):
        # Only a sample is seen now, so it is opened again, to check each clip as it is read.
        config = _fitted_config(template, _corpus_contents(source, opened), opened.name)
        opened = open_source(source, split, config, errors, cache, options)
    else:
        config = _fitted_config(template, _record_contents(opened), opened.name)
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
    top_code, top_text = (int(index.extremes(array)[1].max()) for array in ("codes", "text"))
    codebooks, metadata = np.unique(index.shapes("codes")[:, 0]).tolist(), index.header.metadata
    contents = _Contents(codebooks, top_code, top_text, index.lengths("text") > 0, metadata)
    config = _fitted_config(template, contents, name)

    # A value beyond the index's extremes is damage, even where the template has room for it.
    frame_rate = metadata.get("encodec_sr")
    stored = replace(
        config,
        audio_vocab_size=metadata.get("audio_vocab_size") or max(top_code, 0) + 1,
        text_vocab_size=max(top_text, 0) + 1,
        encodec_sr=frame_rate or config.encodec_sr,
    )
    source = PackedCodes(name, index, ShardStore(folder, index.header, cache, verify), stored)
    places = None
    if takes_partner(template.parts):
        places = ClipPlaces(compact(index.places("codes")[:, SHARD]), index.clip_numbers("codes"))
    return OpenSource(source, limits_of(config), frame_rate, places)


def _corpus_contents(corpus: TextCorpus, opened: CodecSource) -> _Contents:
    files, ids = clip_files(corpus), opened.table["id"]
    if not len(ids):
        raise DataError(f"{opened.name} has no items in this split: it is empty.")
    sample = files.load(ids.take(sample_of(len(ids), _SAMPLE_CLIPS)).to_pylist())
    clips = [clip["codes"] for clip in sample if not isinstance(clip, DataError)]
    if not clips:
        raise DataError(f"None of {len(sample)} clips of {opened.name} can be read. {sample[0]}")
    top_code = max(int(codes.max(initial=0)) for codes in clips)
    has_text = np.full(len(ids), files.phonemes_folder is not None)
    return _Contents([mode(map(len, clips))], top_code, 0, has_text, {"vocab": files.vocab})


def _record_contents(opened: CodecSource) -> _Contents:
    """Of all the records that have enough codebooks. The others are reported when they are used."""
    batch = opened.read(opened.rows.astype(np.int64), (), lambda row, cause: None)
    clips, texts = (list(batch.arrays[name].views()) for name in ("codes", "text"))
    return _Contents(
        sorted(set(map(len, clips))),
        max((int(codes.max()) for codes in clips), default=0),
        max((int(text.max(initial=0)) for text in texts), default=0),
        batch.arrays["text"].lengths > 0,
        {"vocab": opened.vocab},
    )


def _fitted_config(template: Template, contents: _Contents, name: str) -> CodecConfig:
    """A config that takes what the template has room for, if that covers the source's contents."""
    n_codebooks = _codebooks(template, contents.codebooks, name)
    ranges, metadata = ranges_of(template, n_codebooks), contents.metadata
    if n_codes := metadata.get("audio_vocab_size"):
        require_room(ranges.codes, n_codes, f"{name}, whose codebooks have {n_codes} codes")
    else:
        top = contents.top_code
        require_room(ranges.codes, top + 1, f"{name}, which has codes up to {top}")
    if takes_text(template.parts):
        if not contents.has_text.any():
            raise ConfigError(
                f"The template has a Text part, but {name} has no texts in this split. Remove that "
                "part, or pack the clips with their texts."
            )
        if missing := int((~contents.has_text).sum()):
            warn_on_first_rank(
                f"{missing:,} items of {name} have no text, so their Text part is empty."
            )
        top = max(contents.top_text, max(metadata.get("vocab", {}).values(), default=0))
        # A tokenizer that was extended for a codec has the codes' ids in its own vocabulary.
        size = metadata.get("text_vocab_size") or 0
        if size <= ranges.last_codebook + contents.top_code:
            top = max(top, size - 1)
        require_room(ranges.text, top + 1, f"{name}, whose text ids go up to {top}")
    return replace(
        _UNFILTERED,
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
