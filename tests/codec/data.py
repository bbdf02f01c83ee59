"""Small records and corpora, and ways to compare batches."""

import numpy as np
import torch
from hypothesis import strategies as st

from torchdata_kit import CodecConfig
from torchdata_kit.batching.indices import epoch_indices
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.publishing import write

VOCAB = {symbol: id for id, symbol in enumerate("zyxabcdeé_")}


def make_records(count=24, codebooks=4, seed=0, prefix="utt"):
    """Every sixth is for validation."""
    rng = np.random.default_rng(seed)
    return [
        {
            "id": f"{prefix}{number}",
            "codes": rng.integers(2048, size=(codebooks, rng.integers(50, 120))),
            "text": rng.choice(list(VOCAB), rng.integers(5, 20)).tolist(),
            "split": "validation" if number % 6 == 5 else "train",
        }
        for number in range(count)
    ]


def write_corpus(root, records):
    folder, manifests = Location.of(root), {}
    for record in records:
        rows = "\n".join(" ".join(map(str, row)) for row in record["codes"])
        write(folder / f"encodec_codes/{record['id']}.txt", rows.encode())
        write(folder / f"phonemes/{record['id']}.txt", " ".join(record["text"]).encode())
        row = f"0\t{record['id']}\t{len(record['codes'][0])}\n"
        manifests[record["split"]] = manifests.get(record["split"], "") + row
    for split, rows in manifests.items():
        write(folder / f"manifest/{split}.txt", rows.encode())
    write(
        folder / "vocab.txt", "\n".join(f"{id} {s}" for s, id in reversed(VOCAB.items())).encode()
    )
    return root


def items_of(dataset, indices=None, epoch=0):
    indices = range(len(dataset)) if indices is None else indices
    return plain(list(dataset.__getitems__(epoch_indices(indices, epoch))))


def batch_of(dataset, indices=None, epoch=0):
    indices = range(len(dataset)) if indices is None else indices
    return dataset.collate(dataset.__getitems__(epoch_indices(indices, epoch)))


def plain(value):
    """Nested lists and dicts, which compare with ==."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value.tolist()
    return [plain(each) for each in value] if isinstance(value, list) else value


@st.composite
def configs(draw, **fixed):
    codebooks, least = draw(st.integers(1, 5)), draw(st.integers(0, 12))
    settings = {
        "n_codebooks": codebooks,
        "audio_vocab_size": draw(st.sampled_from([7, 250, 2048, 32765, 65536, 2**33])),
        "n_special": draw(st.integers(5, 7)),
        "special_first": draw(st.booleans()),
        "delays": draw(
            st.none() | st.lists(st.integers(0, 6), min_size=codebooks, max_size=codebooks)
        ),
        "max_n_spans": draw(st.integers(0, 5)),
        "mask_len_min": least,
        "mask_len_max": least + draw(st.integers(0, 60)),
        "max_mask_portion": draw(st.sampled_from([0, 0.1, 0.35, 0.9, 1])),
        "min_gap": draw(st.integers(0, 8)),
        "mask_sample_dist": draw(
            st.sampled_from(["uniform", "poisson0", "poisson1", "Poisson2.5"])
        ),
        "tts_enhanced": draw(st.booleans()),
        "shuffle_mask_embedding": draw(st.booleans()),
        "audio_min_length": 0,
    }
    return CodecConfig(**{**settings, **fixed})


def random_codes(config, frames, seed=0):
    """Includes the lowest and highest code."""
    size = config.audio_vocab_size
    choices = [0, size - 1, *np.random.default_rng(seed).integers(size, size=6)]
    return np.random.default_rng(seed).choice(choices, (config.n_codebooks, frames))
