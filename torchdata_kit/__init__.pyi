# The public names. Type checkers read this file, and so does lazy_loader.
from . import codec as codec
from . import compat as compat
from . import trainers as trainers
from .batching.collate import DictCollate as DictCollate
from .batching.collate import PadCollate as PadCollate
from .batching.collate import TileCollate as TileCollate
from .codec.config import CodecConfig as CodecConfig
from .codec.dataset import CodecMaskDataset as CodecMaskDataset
from .codec.packing import pack_codec as pack_codec
from .codec.patterns import CoarseFirstPattern as CoarseFirstPattern
from .codec.patterns import DelayPattern as DelayPattern
from .codec.patterns import UnrolledPattern as UnrolledPattern
from .codec.pretrained import PretrainedCodec as PretrainedCodec
from .codec.unpacking import unpack_codec as unpack_codec
from .corpora.text_corpus import TextCorpus as TextCorpus
from .diagnostics.checking import check as check
from .diagnostics.plots import show as show
from .errors import ConfigError as ConfigError
from .errors import DataError as DataError
from .images.dataset import ImagePairDataset as ImagePairDataset
from .images.packing import pack_image_pairs as pack_image_pairs
from .mel.dataset import MelSpecDataset as MelSpecDataset
from .mel.packing import pack_mels as pack_mels
from .mel.recipes import MelRecipe as MelRecipe
from .mel.spectrogram import mel_spectrogram as mel_spectrogram
from .merging.revisions import merge_dataset_revisions as merge_dataset_revisions
from .merging.splits import merge_split_manifests as merge_split_manifests
from .pack.add_columns import add_columns as add_columns
from .pack.merge import merge_packs as merge_packs
from .pack.reader import Pack as Pack
from .pack.writer import PackWriter as PackWriter
from .sampling.loader import ResumableLoader as ResumableLoader
from .sampling.sampler import DDPIndexBatchSampler as DDPIndexBatchSampler
from .storage.cache import Cache as Cache

__version__: str
