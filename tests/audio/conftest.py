from tests.mel.conftest import manifest, stored  # noqa: F401
