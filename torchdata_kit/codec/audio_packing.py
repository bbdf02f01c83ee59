"""Pack a corpus of audio as codec tokens.

workers:  clips --decode, encode--> a small shard for each task --join--> full shards
caller:   captions --tokenize--> a file of text ids beside each shard --> commit
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from torchdata_kit.codec.encoders import Encoder
from torchdata_kit.codec.encoding import CodesLoader, SharedEncoder, one_torch_thread
from torchdata_kit.codec.pretrained import encoder_name
from torchdata_kit.codec.tokenizing import Tokenizer, with_texts
from torchdata_kit.corpora.corpus import Corpus
from torchdata_kit.corpora.storing import StoredCorpus, store_corpus
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.pack.job import PackJob
from torchdata_kit.pack.report import PackReport

_TASK_SECONDS = 600.0
"""The most audio in a task: a few minutes of work for a codec such as Mimi on one core."""


def pack_encoded(
    job: PackJob,
    corpus: Corpus,
    encoder: Encoder,
    tokenizer: Any,
    vocab: dict[str, int] | None,
    settings: Mapping[str, Any],
) -> PackReport:
    """Do a job of ``pack_codec`` that has an encoder.

    ``settings`` has ``audio_vocab_size`` and ``encodec_sr`` if the user gave them. They must agree
    with the encoder's own.
    """
    metadata = encoder_metadata(encoder)
    for name, given in settings.items():
        if given != metadata[name]:
            raise ConfigError(
                f"{name} is {given:g}, but the encoder's is {metadata[name]:g}. Leave it out."
            )
    symbols = job.metadata.get("vocab") if vocab is None else vocab
    texts = Tokenizer(tokenizer, symbols, is_fixed=vocab is not None)
    job.check("codec", metadata | texts.metadata)

    loader = CodesLoader(SharedEncoder(encoder))
    with one_torch_thread():  # Threads that start inside the block take its setting.
        items = store_corpus(job, corpus, loader, task_seconds=_TASK_SECONDS, unique_names=True)
    if vocab is not None:
        _reject_unknown_symbols(job, items, texts)
    codebooks = np.unique(job.shapes("codes", 2)[:, 0])
    if len(codebooks := codebooks[codebooks > 0]) > 1:
        raise ConfigError(
            f"The encoder gave some clips {codebooks[0]} codebooks, and others {codebooks[1]}. "
            "It must give all the same number."
        )

    job.join_small_shards()
    stored, index = job.items(_codec_rows(items.rows), items.clips)
    if len(index):
        stored, index = with_texts(job.folder, stored, index, index["caption"], texts)
        metadata["n_codebooks"] = int(codebooks[0])
    report = job.commit("codec", metadata | texts.metadata, stored, index)
    return replace(report, warnings=items.warnings)


def encoder_metadata(encoder: Encoder) -> dict[str, Any]:
    """What a pack records of its encoder. The packer adds ``n_codebooks`` once it has codes."""
    return {
        "encoder": encoder.fingerprint,
        "encoder_name": encoder_name(encoder),
        "encodec_sr": float(encoder.frame_rate),
        "audio_vocab_size": int(encoder.vocab_size),
    }


def _reject_unknown_symbols(job: PackJob, items: StoredCorpus, tokenizer: Tokenizer) -> None:
    for id, text, clip in zip(items.rows["id"], items.rows["caption"], items.clips, strict=True):
        try:
            tokenizer.ids(text.as_py(), f"The item {id.as_py()!r}")
        except DataError as error:
            job.reject(int(clip), str(error))


def _codec_rows(rows: pa.Table) -> pa.Table:
    """A corpus's rows with a split for each, and with no column that is named like an array."""
    copies = [
        name
        for name in ("text", "struct_caption")
        if name in rows.column_names and rows[name].equals(rows["caption"])
    ]
    rows = rows.drop_columns(copies).set_column(1, "split", rows["split"].fill_null("train"))
    names = [f"source_{name}" if name in ("codes", "text") else name for name in rows.column_names]
    return rows.rename_columns(names)
