"""Optional reference material: the original scripts, known-good results and real data.

It lives outside the repository, in the folder that TORCHDATA_KIT_REFERENCE names (by default
``shared`` beside the checkout). Tests that need it skip without it.
"""

import json
import os
from pathlib import Path

import pytest

from tests.support.originals import load_originals

FOLDER = Path(os.environ.get("TORCHDATA_KIT_REFERENCE", Path(__file__).parents[2] / "shared"))


def path(name):
    if not (FOLDER / name).exists():
        pytest.skip("needs the reference material: set TORCHDATA_KIT_REFERENCE")
    return FOLDER / name


def cases(name):
    return json.loads(path(f"cases/{name}.json").read_text())


def originals():
    return load_originals(path("reference"))
