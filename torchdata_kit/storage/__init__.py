"""The only code that touches fsspec: locations, reading, publishing, the cache, and tables."""
