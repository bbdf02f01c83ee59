"""Summarise what a source of codes holds, so that settings can be fitted to it.

``CodecConfig.from_pack``, ``check`` and a template all start from this summary. The first fits
every item, the second fits the usual item, and the third checks that it has room for the ids.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torchdata_kit.corpora.listing import sample_of
from torchdata_kit.corpora.text_corpus import TextCorpus, clip_files
from torchdata_kit.errors import DataError
from torchdata_kit.pack.index import PackIndex
from torchdata_kit.tensors import Ints

if TYPE_CHECKING:
    from torchdata_kit.codec.config import CodecConfig

_SAMPLE_CLIPS = 64


@dataclass(frozen=True)
class CodecContents:
    """The sizes of the items that were looked at: all of a pack's, or a sample of a corpus's.

    Attributes:
        codebooks: how many rows of codes each item has.
        top_codes: each item's greatest code.
        top_text_id: the greatest id in any text, or in the vocabulary.
        text_lengths: how many ids each item's text has.
        metadata: what the source records of itself, under the keys of a pack's metadata.
        faults: why other clips of the sample could not be read.
    """

    codebooks: Ints
    top_codes: NDArray[Any]
    top_text_id: int
    text_lengths: Ints
    metadata: Mapping[str, Any]
    faults: Sequence[DataError] = ()

    @property
    def top_code(self) -> int:
        """The greatest code of all, or 0 if there is none."""
        return int(self.top_codes.max(initial=0))


def pack_contents(index: PackIndex) -> CodecContents:
    """The contents of a codec pack, from its index alone."""
    metadata, top_codes = index.header.metadata, index.extremes("codes")[1]
    top_text_id = max([int(index.extremes("text")[1].max()), *metadata.get("vocab", {}).values()])
    codebooks = index.shapes("codes")[:, 0]
    return CodecContents(codebooks, top_codes, top_text_id, index.lengths("text"), metadata)


def corpus_contents(corpus: TextCorpus, ids_of_splits: Iterable[pa.ChunkedArray]) -> CodecContents:
    """The contents of a text corpus, from a sample of each split's files."""
    files, sample = clip_files(corpus), []
    for ids in ids_of_splits:
        sample += files.load(ids.take(sample_of(len(ids), _SAMPLE_CLIPS)).to_pylist())
    clips = [clip for clip in sample if not isinstance(clip, DataError)]
    faults = [clip for clip in sample if isinstance(clip, DataError)]
    codes, texts = ([clip[name] for clip in clips] for name in ("codes", "text"))
    return array_contents(codes, texts, files.vocab, faults)


def array_contents(
    clips: Sequence[NDArray[Any]],
    texts: Sequence[NDArray[Any]],
    vocab: Mapping[str, int],
    faults: Sequence[DataError] = (),
) -> CodecContents:
    """The contents of items that are in memory, each with codes ``[K, T]`` and a text ``[N]``."""
    return CodecContents(
        codebooks=np.array([len(codes) for codes in clips], np.int64),
        top_codes=np.array([codes.max(initial=0) for codes in clips], np.int64),
        top_text_id=max([0, *(int(text.max(initial=0)) for text in texts), *vocab.values()]),
        text_lengths=np.array([len(text) for text in texts], np.int64),
        metadata={"vocab": vocab},
        faults=faults,
    )


def recorded_sizes(
    contents: CodecContents, top_code: int, defaults: "CodecConfig", reserved_text_ids: int = 0
) -> dict[str, Any]:
    """The frame rate and both vocabulary sizes of a config, as the source records them.

    A size that it does not record is that of ``defaults``, unless the texts or ``top_code`` need
    more. A codebook's size is then taken to be a power of two.
    """
    metadata = contents.metadata
    n_text_ids = max(contents.top_text_id + 1, metadata.get("text_vocab_size", 0))
    n_text_ids += reserved_text_ids
    if "text_vocab_size" not in metadata:
        n_text_ids = max(n_text_ids, defaults.text_vocab_size)
    n_codes = max(1 << max(top_code, 0).bit_length(), defaults.audio_vocab_size)
    return {
        "audio_vocab_size": metadata.get("audio_vocab_size", n_codes),
        "encodec_sr": metadata.get("encodec_sr", defaults.encodec_sr),
        "text_vocab_size": n_text_ids,
    }


def settings_for_every_item(
    contents: CodecContents, defaults: "CodecConfig", reserved_text_ids: int = 0
) -> dict[str, Any]:
    """The settings of a config that neither refuses nor filters any of the items."""
    return {
        "n_codebooks": int(contents.codebooks.min()),
        **recorded_sizes(contents, contents.top_code, defaults, reserved_text_ids),
        "audio_min_length": 0,
        "audio_max_length": math.inf,
        "text_min_length": 0,
        "text_max_length": max(int(contents.text_lengths.max()), defaults.text_max_length),
    }
