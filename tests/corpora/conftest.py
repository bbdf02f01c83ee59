from tests.codec.conftest import corpus, pack, records  # noqa: F401
from tests.mel.conftest import manifest, stored  # noqa: F401
