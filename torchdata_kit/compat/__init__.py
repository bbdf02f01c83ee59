"""The original scripts' class names, as thin adapters: moving over means changing an import."""

from torchdata_kit.compat.codec import dataset
from torchdata_kit.compat.mel import (
    JoinManifestSpecs,
    JoinManifestSpecs_Caption,
    JoinSpecsTest,
    JoinSpecsTest_Caption,
    JoinSpecsTrain,
    JoinSpecsTrain_Caption,
    JoinSpecsValidation,
    JoinSpecsValidation_Caption,
    TestManifest,
)
from torchdata_kit.compat.mel_collate import collate_1d_or_2d, collate_1d_or_2d_tile
from torchdata_kit.sampling.sampler import DDPIndexBatchSampler

__all__ = [
    "DDPIndexBatchSampler",
    "JoinManifestSpecs",
    "JoinManifestSpecs_Caption",
    "JoinSpecsTest",
    "JoinSpecsTest_Caption",
    "JoinSpecsTrain",
    "JoinSpecsTrain_Caption",
    "JoinSpecsValidation",
    "JoinSpecsValidation_Caption",
    "TestManifest",
    "collate_1d_or_2d",
    "collate_1d_or_2d_tile",
    "dataset",
]
