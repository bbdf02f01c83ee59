"""Fast, repeatable PyTorch batches from variable-length speech and audio data.

Names are imported on first use, so that a merge or a pack job never pays for importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchdata_kit.batching.collate import DictCollate, PadCollate, TileCollate
    from torchdata_kit.codec.config import CodecConfig
    from torchdata_kit.codec.corpus import TextCorpus
    from torchdata_kit.codec.dataset import CodecMaskDataset
    from torchdata_kit.codec.packing import pack_codec
    from torchdata_kit.codec.patterns import CoarseFirstPattern, DelayPattern, UnrolledPattern
    from torchdata_kit.codec.unpacking import unpack_codec
    from torchdata_kit.errors import ConfigError, DataError
    from torchdata_kit.mel.dataset import MelSpecDataset
    from torchdata_kit.mel.packing import pack_mels
    from torchdata_kit.mel.recipes import MelRecipe
    from torchdata_kit.mel.spectrogram import mel_spectrogram
    from torchdata_kit.pack.merge import merge_packs
    from torchdata_kit.pack.reader import Pack
    from torchdata_kit.pack.writer import PackWriter
    from torchdata_kit.sampling.loader import ResumableLoader
    from torchdata_kit.sampling.sampler import DDPIndexBatchSampler
    from torchdata_kit.storage.cache import Cache
    from torchdata_kit.tools.checking import check
    from torchdata_kit.tools.image_dataset import ImagePairDataset
    from torchdata_kit.tools.image_pairs import pack_image_pairs
    from torchdata_kit.tools.merge_revisions import merge_dataset_revisions
    from torchdata_kit.tools.merge_splits import merge_split_manifests
    from torchdata_kit.tools.plots import show

__version__ = "0.1.0"

__all__ = [
    "Cache",
    "CoarseFirstPattern",
    "CodecConfig",
    "CodecMaskDataset",
    "ConfigError",
    "DDPIndexBatchSampler",
    "DataError",
    "DelayPattern",
    "DictCollate",
    "ImagePairDataset",
    "MelRecipe",
    "MelSpecDataset",
    "Pack",
    "PackWriter",
    "PadCollate",
    "ResumableLoader",
    "TextCorpus",
    "TileCollate",
    "UnrolledPattern",
    "check",
    "mel_spectrogram",
    "merge_dataset_revisions",
    "merge_packs",
    "merge_split_manifests",
    "pack_codec",
    "pack_image_pairs",
    "pack_mels",
    "show",
    "unpack_codec",
]

_HOMES = {
    "Cache": "storage.cache",
    "CoarseFirstPattern": "codec.patterns",
    "CodecConfig": "codec.config",
    "CodecMaskDataset": "codec.dataset",
    "ConfigError": "errors",
    "DDPIndexBatchSampler": "sampling.sampler",
    "DataError": "errors",
    "DelayPattern": "codec.patterns",
    "DictCollate": "batching.collate",
    "ImagePairDataset": "tools.image_dataset",
    "MelRecipe": "mel.recipes",
    "MelSpecDataset": "mel.dataset",
    "Pack": "pack.reader",
    "PackWriter": "pack.writer",
    "PadCollate": "batching.collate",
    "ResumableLoader": "sampling.loader",
    "TextCorpus": "codec.corpus",
    "TileCollate": "batching.collate",
    "UnrolledPattern": "codec.patterns",
    "check": "tools.checking",
    "mel_spectrogram": "mel.spectrogram",
    "merge_dataset_revisions": "tools.merge_revisions",
    "merge_packs": "pack.merge",
    "merge_split_manifests": "tools.merge_splits",
    "pack_codec": "codec.packing",
    "pack_image_pairs": "tools.image_pairs",
    "pack_mels": "mel.packing",
    "show": "tools.plots",
    "unpack_codec": "codec.unpacking",
}


def __getattr__(name: str) -> object:
    if name in ("codec", "compat"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__", "codec", "compat"]
