from tests.pack.conftest import _empty_cache, small_shards  # noqa: F401
