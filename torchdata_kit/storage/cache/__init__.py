"""Verified local copies of remote files, shared by all the processes of a machine."""

from torchdata_kit.storage.cache.copies import Cache

__all__ = ["Cache"]
