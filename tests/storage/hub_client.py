"""Uses hf://, in a process of its own, since the Hub's client reads its endpoint on import."""

import gc
import shutil

import pytest

from tests.support import servers
from torchdata_kit.storage import publishing
from torchdata_kit.storage.failures import MissingBucketError
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import is_file, read


def publish_one_large_file_and_half_of_another():
    def copy_half(source, target, _):
        target.write(source.read(125))
        raise KeyboardInterrupt

    repository = Location.of("hf://datasets/me/data")
    publishing._SPOOL_BYTES = 100
    publishing.write(repository / "large", bytes(range(250)))
    assert read(repository / "large") == bytes(range(250))
    shutil.copyfileobj = copy_half
    with pytest.raises(KeyboardInterrupt):
        publishing.write(repository / "half", bytes(250))
    gc.collect()


def be_refused():
    with pytest.raises(MissingBucketError, match="no such repository"):
        is_file(Location.of("hf://datasets/me/absent/file"))
    with pytest.raises(PermissionError, match="403"):
        read(Location.of("hf://datasets/me/data/refused"))
    with servers.web(lambda _: (403, {"X-Error-Code": "GatedRepo"}, b"")) as url:
        for action in (read, is_file):
            with pytest.raises(PermissionError, match="gated repo"):
                action(Location.of("hf://datasets/me/gated/file", {"endpoint": url}))
