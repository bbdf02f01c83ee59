"""Batches of masked, delayed codec sequences with their texts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchdata_kit.batching.batch import BatchCollate, Item
from torchdata_kit.batching.collate import PadCollate
from torchdata_kit.batching.dataset import BatchedDataset, read_only
from torchdata_kit.batching.keys import Keys, generator, uniforms
from torchdata_kit.batching.source import Record, as_sources
from torchdata_kit.batching.transforms import LongerItemError, Transform, check_function
from torchdata_kit.codec.config import (
    CodecConfig,
    checked_config,
    layout_of,
    limits_of,
    span_rule_of,
)
from torchdata_kit.codec.records import as_codes, as_text
from torchdata_kit.codec.sources import CodecSource, open_source
from torchdata_kit.codec.spans import Ints, Spans, checked_spans
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.pack.arrays import checked_cache
from torchdata_kit.storage.cache import Cache
from torchdata_kit.storage.location import StorageOptions

SpanFunction = Callable[[Record, np.random.Generator], Iterable[tuple[int, int]]]

_TEXT_DROPOUT = 0.1


@dataclass(frozen=True)
class CodecCollate(BatchCollate):
    """Items become ``{"x": [B, N], "x_lens": [B], "y": [B, K, S], "y_lens": [B]}``."""

    text_pad_token: int
    audio_pad_token: int
    text_width: int | None
    audio_width: int | None

    _keys = ("x", "x_len", "y", "y_len")

    def _join(self, items: list[Item]) -> dict[str, Any]:
        batch = {}
        for key, pad, width in (
            ("x", self.text_pad_token, self.text_width),
            ("y", self.audio_pad_token, self.audio_width),
        ):
            batch[key] = PadCollate(pad, min_len=width)([item[key] for item in items]).long()
            batch[f"{key}_lens"] = torch.tensor([item[f"{key}_len"] for item in items])
        return batch


class CodecMaskDataset(BatchedDataset):
    """Codec sequences in which random spans are cut out and moved to the end.

    ``dataset[i]`` is ``{"x": [N], "x_len": N, "y": [K, S], "y_len": S}``: text ids and tokens.

    Args:
        source: a pack, a corpus (its folder or a ``TextCorpus``), records, or a list of these.
        spans: ``spans(record, rng) -> [(start, end), ...]``, in place of the random spans.
        columns: columns, or further arrays of a pack, to add to items and batches.
        transform: ``transform(record, rng)`` returns the record, changed before it is masked.
        seed: with the epoch and an item's position, it decides the item's masks.
        on_error: ``"skip"`` leaves a bad item out of its batch, and logs it.
        cache: where a remote pack's shards are kept.
    """

    collate: CodecCollate

    def __init__(
        self,
        source: Any,
        split: str = "train",
        config: CodecConfig = CodecConfig(),  # noqa: B008 (it is frozen)
        *,
        spans: SpanFunction | None = None,
        columns: Sequence[str] = (),
        transform: Transform | None = None,
        seed: int = 0,
        on_error: str = "raise",
        cache: Cache | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__(split, columns, transform, seed, on_error)
        self._config = checked_config(config)
        self._layout, self._rule = layout_of(config), span_rule_of(config)
        self._limits = limits_of(config)
        if not self._split:
            raise ConfigError(f'split must be a name such as "train", but is {split!r}.')
        check_function("spans", spans, "[(start, end), ...]")
        if spans is not None and not self._layout.max_spans:
            raise ConfigError('spans needs layout="ssr", with max_n_spans of at least 1.')
        if taken := {*CodecCollate._keys, "x_lens", "y_lens"}.intersection(self._columns):
            raise ConfigError(f"The column {taken.pop()!r} has the name of one of a batch's keys.")
        self._spans = spans
        self._needs_all_columns |= spans is not None

        opening = (self._split, config, self._report, checked_cache(cache), storage_options)
        sources = [open_source(each, *opening) for each in as_sources(source)]
        self._vocab = self._shared_vocab(sources)
        self._use(sources)
        self._width: int | None = None
        if not config.dynamic_batching:
            self._width = int(self._widths(self.frames).max())
        text_width = config.text_max_length if config.pad_x else None
        pads = config.text_pad_token, config.audio_pad_token
        self.collate = CodecCollate(*pads, text_width, self._width)

    @property
    def config(self) -> CodecConfig:
        return self._config

    @property
    def vocab(self) -> dict[str, int]:
        """Each symbol's id. It is empty if the texts came as ids."""
        return self._vocab

    @cached_property
    def text_lengths(self) -> NDArray[np.int64]:
        """Each item's number of text ids. A corpus's phoneme files are read to find them."""
        return read_only(
            self._selection.gather(lambda source, rows: source.text_lengths(rows, self._report))
        )

    def _shared_vocab(self, sources: Sequence[CodecSource]) -> dict[str, int]:
        vocab: dict[str, int] = {}
        symbols: dict[int, str] = {}
        for source in sources:
            self._limits.check_vocab(source.vocab, source.name)
            for symbol, id in source.vocab.items():
                if vocab.setdefault(symbol, id) != id or symbols.setdefault(id, symbol) != symbol:
                    raise DataError(
                        f"The sources' vocabularies differ: {source.name} gives {symbol!r} the id "
                        f"{id}, unlike an earlier source. Pack them all with the same vocab=."
                    )
        return vocab

    def _widths(self, frames: Ints) -> Ints:
        if self._width is not None:
            return np.full_like(frames, self._width)
        counts = self._layout.max_spans if self._spans else self._rule.most_spans(frames)
        return np.asarray(self._layout.length(frames, counts))

    def _seconds(self) -> float:
        return int(self.frames.sum()) / self._config.encodec_sr

    def _editable(self, record: Record) -> Record:
        return {name: np.array(record[name], np.int64, order="C") for name in ("codes", "text")}

    def _accept(self, record: Record, stored: Record) -> Record:
        codes, text = as_codes(record.get("codes")), as_text(record.get("text"))
        if codes.shape[1] > stored["codes"].shape[1]:
            raise LongerItemError(stored["codes"].shape[1], codes.shape[1])
        if self._config.pad_x and len(text) > self._config.text_max_length:
            raise LongerItemError(len(stored["text"]), len(text))
        self._limits.check_text(text)
        return {**record, "codes": self._limits.checked_codes(codes), "text": text}

    def _build(
        self, records: list[Record], keys: Keys
    ) -> tuple[dict[str, Any], Callable[[], list[Item]]]:
        config, slots = self._config, self._layout.max_spans
        clips = [record["codes"] for record in records]
        frames = np.array([clip.shape[1] for clip in clips])
        # The rows of `random`: text dropout, the spans, and the order of the mask tokens.
        first_id = 1 + self._rule.draws
        random = uniforms(keys, first_id + slots * config.shuffle_mask_embedding)
        if self._spans is None:
            spans = self._rule.draw(frames, random[1:])
        else:
            spans = self._users_spans(self._spans, records, keys, frames.tolist())
        mask_ids = random[first_id:].argsort(0) if config.shuffle_mask_embedding else None
        y, y_lens = self._layout.build(clips, frames, spans, mask_ids, self._width)

        texts = [record["text"] for record in records]
        if config.cfg_enhanced and self._is_training:
            for item in np.flatnonzero(random[0] < _TEXT_DROPOUT):
                texts[item] = np.array([config.text_vocab_size - 1])
        x, x_lens = _padded(texts, self.collate.text_pad_token, self.collate.text_width)

        def items() -> list[Item]:
            # Each in memory of its own, so that keeping or sending an item does not take its batch.
            x_widths = [x.shape[1]] * len(x) if config.pad_x else x_lens.tolist()
            y_widths = y_lens.tolist() if config.dynamic_batching else [y.shape[2]] * len(y)
            return [
                {
                    "x": torch.from_numpy(x[item, : x_widths[item]].copy()),
                    "x_len": int(x_lens[item]),
                    "y": torch.from_numpy(y[item, :, : y_widths[item]].copy()),
                    "y_len": int(y_lens[item]),
                }
                for item in range(len(x))
            ]

        tensor = torch.from_numpy
        batch = {"x": tensor(x), "x_lens": tensor(x_lens), "y": tensor(y), "y_lens": tensor(y_lens)}
        return batch, items

    def _users_spans(
        self, function: SpanFunction, records: list[Record], keys: Keys, frames: list[int]
    ) -> Spans:
        lists, most = [], self._layout.max_spans
        for record, key, length in zip(records, keys, frames, strict=True):
            spans = function({**record, **self._editable(record)}, generator(key, "spans"))
            try:
                lists.append(checked_spans(spans, length, most))
            except DataError as error:
                raise DataError(
                    f"spans= gave item {record.get('id')!r} bad spans. {error}"
                ) from None
        return Spans.of(lists, frames, most)


def _padded(texts: Sequence[NDArray[Any]], pad: int, width: int | None) -> tuple[Ints, Ints]:
    """``[B, N]`` and each text's length, with no loop over the texts."""
    sizes = list(map(len, texts))
    lengths = np.array(sizes)
    padded = np.empty((len(texts), max(*sizes, width or 0)), np.int64)
    padded.fill(pad)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = np.concatenate(texts)
    return padded, lengths
