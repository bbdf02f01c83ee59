"""Corpora as they are on storage: which items they list, and where the clip of each is."""
