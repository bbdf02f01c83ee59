"""What a checkpoint may hold of templates, rows, windows and waves still loads, and still works."""

import io
import json
import pickle

import pytest
import torch

from tests.release import later_cases
from tests.release.cases import FROZEN, digest

STATES = json.loads((FROZEN / "loader_state_v2_datasets.json").read_text())


@pytest.fixture(scope="module")
def pickled():
    return pickle.loads((FROZEN / "later_settings.pickle").read_bytes())


def as_lists(batch):
    return {key: each.tolist() if torch.is_tensor(each) else each for key, each in batch.items()}


@pytest.mark.parametrize("name", later_cases.LOADERS)
def test_a_state_resumes_to_the_batches_that_followed_it(name):
    loader, frozen = later_cases.LOADERS[name](), STATES[name]
    loader.load_state_dict(frozen["state"])
    batches = list(loader)
    assert [batch["id"] for batch in batches] == frozen["ids"]
    assert digest(batches) == frozen["digest"]


def test_pickled_settings_equal_fresh_ones(pickled):
    assert pickled == later_cases.settings()


@pytest.mark.skipif(torch.__version__ < "2.4", reason="torch has no list of safe classes")
def test_torch_loads_the_settings_with_weights_only(pickled):
    torch.save(pickled, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == pickled


def test_the_pickled_template_builds_and_parses(pickled):
    record = {"codes": [[5], [6]], "text": [7]}
    partner = {"codes": [[0, 1, 2], [3, 4, 5]], "text": [8, 9]}
    assert as_lists(pickled["template"].build(record, partner)) == {
        "input_ids": [1, 2, 18, 19, 17, 300, 3303, 301, 3304, 305, 3306, 3],
        "labels": [-100, -100, -100, -100, 17, -100, -100, -100, -100, 305, 3306, 3],
    }
    assert pickled["template"].parse([305, 3306, 3, 0]).tolist() == [[5], [6]]


def test_the_pickled_collates_of_sequences_pad_and_pack(pickled):
    items = [
        {"input_ids": [4, 5], "labels": [-100, 5]},
        {"input_ids": [6, 7, 8], "labels": [-100, -100, 8]},
    ]
    assert as_lists(pickled["padded collate"](items)) == {
        "input_ids": [[4, 5, 0], [6, 7, 8]],
        "attention_mask": [[1, 1, 0], [1, 1, 1]],
        "labels": [[-100, 5, -100], [-100, -100, 8]],
    }
    with_pitch = [item | {"pitch": torch.tensor([2.5])} for item in items]
    packed = as_lists(pickled["packed collate"](with_pitch))
    assert packed["input_ids"] == [[4, 5, 6, 7, 8] + [0] * 507]
    assert packed["cu_seq_lens_q"] == [0, 2, 5, 512]
    assert packed["pitch"] == [[2.5] + [-1] * 199] * 2


def test_the_pickled_collate_of_waves_pads_waves_and_mels(pickled):
    items = [
        {"wave": torch.tensor([0.5, 0.25]), "mel": torch.tensor([[1.0]])},
        {"wave": torch.tensor([1.0, 0, 0, -1]), "mel": torch.tensor([[2.0, 3.0]])},
    ]
    assert as_lists(pickled["wave collate"](items)) == {
        "wave": [[0.5, 0.25, 0, 0], [1, 0, 0, -1]],
        "wave_lens": [2, 4],
        "mel": [[[1, pytest.approx(-11.512925)]], [[2, 3]]],
        "mel_lens": [1, 2],
    }
