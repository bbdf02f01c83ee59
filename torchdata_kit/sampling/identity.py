"""Whether a saved state belongs to a loader's dataset, which may be wrapped in torch's classes."""

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from torchdata_kit.batching.dataset import BatchedDataset, fingerprints_of
from torchdata_kit.batching.fingerprints import Fingerprints, digest
from torchdata_kit.errors import ConfigError
from torchdata_kit.sampling.state import START_AFRESH


def holds_our_dataset(dataset: object) -> bool:
    """Whether it is one of this library's datasets, or wraps one."""
    if isinstance(dataset, Subset):
        return holds_our_dataset(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return any(map(holds_our_dataset, dataset.datasets))
    return isinstance(dataset, BatchedDataset)


def identify(dataset: object) -> Fingerprints | None:
    """The digests of a dataset. Those of other libraries have none."""
    if isinstance(dataset, BatchedDataset):
        return fingerprints_of(dataset)
    if isinstance(dataset, Subset) and (whole := identify(dataset.dataset)):
        indices = np.ascontiguousarray(dataset.indices, "<i8")
        return whole._replace(ids=digest([whole.ids, indices.data]))
    if isinstance(dataset, ConcatDataset) and holds_our_dataset(dataset):
        parts = [identify(part) or Fingerprints("", "", "", "") for part in dataset.datasets]
        ids, orders, sets, settings = zip(*parts, strict=True)
        return Fingerprints(*map(digest, (ids, orders, sorted(sets), settings)))
    return None


def require_same_items(saved: Fingerprints, current: Fingerprints) -> None:
    """Refuse a dataset in which the indices of a saved state name other items."""
    if saved.source_set == current.source_set and saved.source_order != current.source_order:
        raise ConfigError(
            "This state was saved with the dataset's sources in another order, so some items "
            f"would come twice and others never. List them as before. {START_AFRESH}"
        )
    if saved.ids != current.ids:
        raise ConfigError(
            "This state was saved with a dataset that has other ids, or has them in another "
            f"order. Use the same sources, filters and selection. {START_AFRESH}"
        )
