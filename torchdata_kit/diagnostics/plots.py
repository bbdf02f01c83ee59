"""``show``: from whatever the user has at hand to the picture that explains it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from torchdata_kit.batching.indices import epoch_indices
from torchdata_kit.codec.config import CodecConfig, checked_config
from torchdata_kit.codec.dataset import CodecMaskDataset
from torchdata_kit.corpora.identify import identify
from torchdata_kit.corpora.paths import PathMap
from torchdata_kit.diagnostics.fitted_config import (
    config_for_corpus,
    config_for_pack,
    contents_of,
)
from torchdata_kit.errors import ConfigError, DataError, require_extra
from torchdata_kit.mel.dataset import MelSpecDataset
from torchdata_kit.mel.recipes import MelRecipe
from torchdata_kit.pack.opening import open_pack, read_header
from torchdata_kit.sampling.sampler import DDPIndexBatchSampler, measured_plan
from torchdata_kit.storage.location import StorageOptions
from torchdata_kit.tensors import to_numpy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ITEMS = 4


def show(
    subject: Any,
    *,
    split: str | None = None,
    max_tokens: float | None = None,
    config: CodecConfig | None = None,
    recipe: MelRecipe | str | None = None,
    path_map: PathMap = None,
    storage_options: StorageOptions = None,
) -> "Figure":
    """A figure of up to four items, or of a sampler's epoch. It needs the ``plot`` extra.

    Args:
        subject: a dataset, a batch, an item, a ``DDPIndexBatchSampler``, or a dataset's source.
        max_tokens: draw the batches that this budget makes of a dataset, instead of its items.
        config: the token ids of a codec batch or item, if they are not the defaults. For a source,
            one is by default fitted to the data.
        split, recipe, path_map, storage_options: open a source, as in the datasets.
    """
    require_extra("matplotlib", "plot")
    from torchdata_kit.diagnostics import drawing

    if not isinstance(subject, (Mapping, CodecMaskDataset, MelSpecDataset, DDPIndexBatchSampler)):
        subject = _dataset(subject, split, config, recipe, path_map, storage_options)
    if max_tokens is not None:
        if not isinstance(subject, (CodecMaskDataset, MelSpecDataset)):
            raise ConfigError("max_tokens makes batches of a dataset or a source. Pass one.")
        subject = DDPIndexBatchSampler(
            None, None, 1, 0, lengths=subject.lengths, max_tokens=max_tokens
        )
    if isinstance(subject, DDPIndexBatchSampler):
        return drawing.draw_epoch(measured_plan(subject), subject.summary())
    if isinstance(subject, CodecMaskDataset):
        config = subject.config
    batch = subject if isinstance(subject, Mapping) else _some_items(subject)

    if "y" in batch:
        config = CodecConfig() if config is None else checked_config(config)
        return drawing.draw_sequences(_first(batch["y"], 2), config)
    if (key := next((key for key in ("mel", "image") if key in batch), None)) is None:
        raise ConfigError(f'A batch to draw needs "y" or "mel", but has the keys {list(batch)}.')
    mels = _first(batch[key], 2)
    lengths = _first(batch.get("mel_lens", [mels.shape[2]] * len(mels)), 0).tolist()
    captions = batch.get("caption")
    if not isinstance(captions, (list, tuple)):
        captions = [captions if isinstance(captions, str) else ""] * len(mels)
    return drawing.draw_mels(mels, lengths, list(map(str, captions[:_MOST_ITEMS])))


def _dataset(
    source: Any,
    split: str | None,
    config: CodecConfig | None,
    recipe: MelRecipe | str | None,
    path_map: PathMap,
    options: StorageOptions,
) -> CodecMaskDataset | MelSpecDataset:
    form, source = identify(source, options)
    contents = contents_of(read_header(source)) if form == "pack" else form
    if contents in ("codec", "text corpus"):
        if config is None:
            is_pack = form == "pack"
            config = config_for_pack(open_pack(source)) if is_pack else config_for_corpus(source)
        return CodecMaskDataset(source, split or "train", config)
    if contents == "arrays":
        raise DataError(f"{source} holds neither codes nor mels, so there is nothing to draw.")
    return MelSpecDataset(source, split, recipe=recipe, path_map=path_map, storage_options=options)


def _some_items(dataset: CodecMaskDataset | MelSpecDataset) -> dict[str, Any]:
    """A batch of items from all over a dataset, which draws nothing from a global generator."""
    indices = np.unique(np.linspace(0, len(dataset) - 1, _MOST_ITEMS).astype(int)).tolist()
    return dataset.collate([dataset[index] for index in epoch_indices(indices, 0)])


def _first(values: Any, item_axes: int) -> Any:
    """A batch's first items. A single item becomes a batch of one."""
    array = to_numpy(values)
    if array.ndim not in (item_axes, item_axes + 1) or not array.size:
        raise ConfigError(f"The shape {list(array.shape)} is neither an item's nor a batch's.")
    return array[None] if array.ndim == item_axes else array[:_MOST_ITEMS]
