from pathlib import Path

import pytest

from tests.mel.data import write_data
from torchdata_kit import pack_mels


@pytest.fixture
def manifest(tmp_path):
    """30 rows of 12 clips."""
    return Path(write_data(tmp_path / "data"))


@pytest.fixture(params=["files", "pack"])
def stored(request, tmp_path_factory):
    """A function that gives a source as it is, and then as a pack."""

    def store(source, **options):
        if request.param == "files":
            return source
        return pack_mels(source, tmp_path_factory.mktemp("pack"), **options).dest

    return store
