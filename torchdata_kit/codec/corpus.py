"""Pickles that release 0.1 made of a ``TextCorpus`` name this module."""

from torchdata_kit.corpora.text_corpus import TextCorpus

__all__ = ["TextCorpus"]
