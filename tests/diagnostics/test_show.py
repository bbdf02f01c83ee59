import io
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from tests.codec.data import make_records, write_corpus
from tests.lm import oracle
from torchdata_kit import (
    CodecConfig,
    CodecLMDataset,
    CodecMaskDataset,
    ConfigError,
    DataError,
    DDPIndexBatchSampler,
    MelSpecDataset,
    Pack,
    pack_codec,
    pack_mels,
    show,
)
from torchdata_kit.cli import main
from torchdata_kit.codec import build_sequence

CODES = np.array([[1, 2, 3], [4, 5, 6]])


def roles(panel):
    """Kept, masked, special, fill and padding, by their first letters."""
    return ["".join("kmsfp"[role] for role in row) for row in panel.images[0].get_array()]


def title(panel):
    return panel.get_title("left")


@pytest.mark.parametrize("special_first", [False, True])
def test_each_token_is_coloured_by_its_role(special_first):
    config = CodecConfig(n_codebooks=2, special_first=special_first)
    y = np.full((2, 2, 11), config.audio_pad_token)
    y[0], y[1, :, :6] = build_sequence(CODES, [(1, 2)], config), build_sequence(CODES, [], config)
    masked, plain = show({"y": torch.from_numpy(y)}, config=config).axes
    assert roles(masked) == ["skfsksfsmsf", "fsksfkssfms"]
    assert roles(plain) == ["skkksfppppp", "fskkksppppp"]
    assert (title(masked), title(plain)) == ("3 frames; masked: 1:2", "3 frames; masked: none")
    assert [text.get_text() for text in masked.texts[2:6:3]] == ["", "eos"]


@pytest.mark.parametrize(
    "settings",
    [{"delays": (0, 2, 2, 2)}, {"delays": (1, 0, 0, 0)}, {"special_first": True}, {"eog": 3000}],
    ids=str,
)
def test_a_batch_of_other_settings_is_refused_rather_than_coloured_wrongly(settings):
    y = build_sequence(np.tile(CODES, (2, 1)), [(1, 2)], CodecConfig(**settings))
    for item in ({"y": y}, {"y": y, "y_len": y.shape[1]}):
        with pytest.raises(DataError, match="pass config="):
            show(item)


@pytest.mark.parametrize("layout", ["ssr", "raw"])
@pytest.mark.parametrize(("rows", "size"), [(8, 2048), (2, 1024), (1, 65_536)])
def test_a_batch_and_an_item_of_any_codec_are_drawn_without_their_config(rows, size, layout):
    rng = np.random.default_rng(0)
    records = [{"id": n, "codes": rng.integers(size, size=(rows, n))} for n in (90, 70, 80)]
    config = CodecConfig(n_codebooks=rows, audio_vocab_size=size, max_n_spans=6, layout=layout)
    dataset = CodecMaskDataset(records, "train", config).for_evaluation()
    for subject in (dataset.collate(list(dataset)), dataset[0]):
        if (rows, layout) == (1, "raw") and "y_len" in subject:  # Its first code could be sos.
            with pytest.raises(DataError, match="pass config="):
                show(subject)
            continue
        guessed, told = show(subject).axes, show(subject, config=config).axes
        assert [(title(p), roles(p)) for p in guessed] == [(title(p), roles(p)) for p in told]
        assert title(guessed[0]).startswith("90 frames")


def test_a_packs_item_and_a_list_of_packs_are_drawn(tmp_path):
    for name, frames in (("a", 3), ("b", 2)):
        pack_codec([{"id": name, "codes": CODES[:, :frames]}], tmp_path / name)
    assert roles(show(Pack(tmp_path / "a")[0]).axes[0]) == ["kkk", "kkk"]
    panels = show([tmp_path / "a", tmp_path / "b"]).axes
    assert [title(panel)[:8] for panel in panels] == ["3 frames", "2 frames"]


def test_showing_a_dataset_or_its_source_leaves_the_global_generator_alone(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", make_records(codebooks=3))
    pack_codec(corpus, tmp_path / "pack")
    dataset = CodecMaskDataset(corpus, "train", CodecConfig(n_codebooks=3))
    before = torch.get_rng_state()
    pictures = [list(map(roles, show(each).axes)) for each in (dataset, corpus, tmp_path / "pack")]
    assert pictures[0] == pictures[1] == pictures[2]
    assert (len(pictures[0]), len(pictures[0][0])) == (4, 3)
    assert torch.equal(before, torch.get_rng_state())


def losses(figure):
    """No loss, loss and padding, by their first letters."""
    return ["".join("nlp"[role] for role in row) for row in figure.axes[0].images[0].get_array()]


def test_a_language_models_rows_show_their_items_loss_and_padding():
    sizes = {"a": 1, "b": 2, "c": 3, "too long": 20}
    records = [{"id": id, "codes": [[5] * size], "text": [1]} for id, size in sizes.items()]
    padded = CodecLMDataset(records[:3], template=oracle.SPEECH)
    assert losses(show(padded)) == ["nnnllpp", "nnnlllp", "nnnllll"]
    assert losses(show(padded[0])) == ["nnnll"]
    for row_length, rows in ((12, ["nnnllnnnlllp", "nnnllllppppp"]), (18, ["nnnllnnnlllnnnllll"])):
        figure = show(CodecLMDataset(records, template=oracle.SPEECH, row_length=row_length))
        assert losses(figure) == rows
    starts = [line[0, 0] + 0.5 for line in figure.axes[0].collections[0].get_segments()]
    assert (starts, title(figure.axes[0])) == ([0, 5, 11], "items: 3; padding: 0.0%")


def test_a_mel_batch_shows_its_padding_and_its_captions_as_plain_text(tmp_path):
    captions = [r"$\nonsense{ for 5$", "bell\x07 and \x1b[2J"]
    for name, frames in (("a", 30), ("b", 20)):
        np.save(tmp_path / f"{name}.npy", np.ones((8, frames), np.float32))
    paths = [str(tmp_path / f"{name}.npy") for name in "ab"]
    frame = pd.DataFrame({"mel_path": paths, "caption": captions})
    dataset = MelSpecDataset(frame)
    figure = show(dataset)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # A missing glyph's warning would print the character.
        assert Image.open(io.BytesIO(figure._repr_png_())).format == "PNG"
    whole, padded = figure.axes
    assert title(whole) == f"30 frames: {captions[0]}"
    assert title(padded) == r"20 frames: bell\x07 and \x1b[2J"
    (hatching,) = padded.patches
    left = padded.transData.inverted().transform(hatching.get_extents().min)[0]
    assert (len(whole.patches), left) == (0, pytest.approx(19.5))
    assert title(show(dataset[1]).axes[0]) == title(padded)
    pack_mels(frame, tmp_path / "pack")
    assert title(show(tmp_path / "pack").axes[1]) == title(padded)


def test_a_sampler_shows_its_lengths_and_the_shape_of_every_batch():
    lengths = np.random.default_rng(0).integers(10, 200, 300)
    sampler = DDPIndexBatchSampler(lengths=lengths, max_tokens=1000)
    histogram, shapes = show(sampler).axes
    assert sum(bar.get_height() for bar in histogram.patches) == 300
    expected = sorted([lengths[batch].max(), len(batch)] for batch in sampler)
    assert sorted(shapes.collections[0].get_offsets().tolist()) == expected


def test_packed_batches_show_their_real_tokens_beside_the_budget():
    dataset = CodecLMDataset(oracle.make_records(30), template=oracle.SPEECH, row_length=40)
    sampler = DDPIndexBatchSampler(lengths=dataset.lengths, max_tokens=80, row_length=40)
    shapes = show(dataset, max_tokens=80).axes[1]
    expected = sorted([dataset.lengths[batch].sum(), len(batch)] for batch in sampler)
    assert sorted(shapes.collections[0].get_offsets().tolist()) == expected
    assert list(shapes.lines[0].get_xdata()) == [80, 80]


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        ({"audio": [1]}, {}, "keys"),
        ({"input_ids": [1, 2], "labels": [1]}, {}, "shape of input_ids"),
        ({"mel": np.zeros(3)}, {}, "shape"),
        ({"mel": np.zeros((2, 3))}, {"max_tokens": 5}, "dataset or a source"),
        (DDPIndexBatchSampler([0, 1], 1), {}, "lengths="),
        (torch.utils.data.DataLoader([1]), {}, "its dataset, its batch_sampler or a batch"),
        (3, {}, "path or a URL"),
    ],
)
def test_what_cannot_be_drawn_is_named(subject, options, message):
    with pytest.raises(ConfigError, match=message):
        show(subject, **options)


def test_without_matplotlib_the_install_command_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"pip install .*\[plot\]"):
        show({})


@pytest.mark.parametrize("flags", [["--split", "val"], ["--max_tokens", "500"]])
def test_the_command_saves_a_picture(tmp_path, flags):
    corpus = write_corpus(tmp_path / "corpus", make_records())
    assert main(["show", str(corpus), "-o", str(tmp_path / "new/a.png"), *flags]) == 0
    assert Image.open(tmp_path / "new/a.png").width == 1000
    assert main(["show", str(corpus), "-o", str(tmp_path / "a.txt"), *flags]) == 2
