import pytest

from tests.storage.shards import SIZE, Shard


@pytest.fixture
def shards(tmp_path):
    def make(count, group="a", folder=f"memory://{tmp_path}", size=SIZE):
        return [Shard(folder, f"{group}{number}", group, size) for number in range(count)]

    return make
