"""Ragged arrays on storage: the format, and how packs are written, read and merged."""
