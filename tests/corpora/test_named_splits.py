"""Files and folders that are named for splits give those splits."""

import pytest

from tests.corpora.layouts import (
    RECIPE,
    UTTERANCES,
    emilia_members,
    expected,
    found,
    hub_rows,
    json_lines,
    lines,
    parquet,
    tar,
    wavs,
)
from tests.support.files import put
from torchdata_kit import DataError, check, pack_mels
from torchdata_kit.corpora.splits import splits_of_paths


def tsv(us):
    return lines(["audio_path\ttext", *(f"{u.id}.wav\t{u.text}" for u in us)])


def with_texts(us, folder):
    return wavs(us, folder) | {f"{folder}{u.id}.txt": u.text.encode() for u in us}


def with_metadata(us, folder):
    rows = [{"file_name": f"{u.id}.wav", "text": u.text} for u in us]
    return wavs(us, folder) | {f"{folder}metadata.jsonl": json_lines(rows)}


WRITERS = {
    "manifests": lambda split, us: wavs(us) | {f"{split}.tsv": tsv(us)},
    "folders": lambda split, us: with_texts(us, f"{split}-clean/"),
    "metadata": lambda split, us: with_metadata(us, f"data/{split}/"),
    "lists": lambda split, us: (
        wavs(us, "wavs/")
        | {f"filelists/ljs_{split}_filelist.txt": lines(f"wavs/{u.id}.wav|{u.text}" for u in us)}
    ),
    "kaldi": lambda split, us: (
        wavs(us)
        | {
            f"{split}/wav.scp": lines(f"{u.id} {u.id}.wav" for u in us),
            f"{split}/text": lines(f"{u.id} {u.text}" for u in us),
        }
    ),
    "tars": lambda split, us: {f"{split}/0.tar": tar(emilia_members(us))},
    "parquet": lambda split, us: {f"data/{split}-00000-of-00001.parquet": parquet(hub_rows(us))},
}


def write(folder, form, **splits):
    for split, utterances in splits.items():
        put(folder, WRITERS[form](split, utterances))
    return folder


@pytest.mark.parametrize("form", WRITERS)
def test_no_test_row_is_trained_on_and_validation_comes_out_of_train(tmp_path, stored, form):
    source = stored(write(tmp_path, form, train=UTTERANCES[:3], test=UTTERANCES[3:]), **RECIPE)
    assert found(source, "test") == expected(UTTERANCES[3:])
    assert found(source, "validation", valid_size=1) == expected(UTTERANCES[:1])
    assert found(source, "train", valid_size=1) == expected(UTTERANCES[1:3])


def test_dev_is_the_validation_split_and_train_is_then_whole(tmp_path, stored):
    source = stored(write(tmp_path, "tars", train=UTTERANCES[:3], Dev=UTTERANCES[3:]), **RECIPE)
    assert found(source, "train") == expected(UTTERANCES[:3])
    assert found(source, "dev") == found(source, "validation") == expected(UTTERANCES[3:])
    with pytest.raises(DataError, match="Its splits are: dev, train"):
        found(source, "test")


def test_a_list_of_named_manifests_and_a_pack_packed_again_keep_the_splits(tmp_path):
    write(tmp_path, "manifests", train=UTTERANCES[:3], test=UTTERANCES[3:])
    pack_mels([tmp_path / "train.tsv", tmp_path / "test.tsv"], tmp_path / "first", **RECIPE)
    assert pack_mels(tmp_path / "first", tmp_path / "second").splits == {"train": 3, "test": 1}
    assert found(tmp_path / "second", "train", valid_size=1) == expected(UTTERANCES[1:3])


def test_common_voices_other_lists_are_left_out_and_named(tmp_path):
    us = UTTERANCES
    write(tmp_path, "manifests", train=us[:2], dev=us[2:3], test=us[3:], validated=us)
    put(tmp_path, {"clip_durations.tsv": b"clip\tduration[ms]\n"})
    report = check(tmp_path, **RECIPE)
    assert (report.ok, report.splits) == (True, {"dev": 1, "test": 1, "train": 2})
    assert report.warnings == (
        f"{tmp_path}: files not used: 'clip_durations.tsv', 'validated.tsv'.",
    )


@pytest.mark.parametrize(
    ("paths", "splits"),
    [
        (["dog", "train"], [None, None]),
        (["latest.tsv", "training_notes.tsv", "sounds_test.tsv"], [None] * 3),
        (["a/Train", "a/val_2", "test-other/3"], ["train", "validation", "test"]),
        (["data.tsv", "test.tsv"], ["train", "test"]),
        (["extra.tsv", "test.tsv", "train.tsv"], ["other", "test", "train"]),
        (["train/test_1.tar", "dev/0.tar"], ["train", "dev"]),
    ],
)
def test_which_names_give_splits(paths, splits):
    assert splits_of_paths(paths) == splits


def test_one_metadata_file_above_the_splits_folders_gives_their_splits(tmp_path, stored):
    files = wavs(UTTERANCES[:3], "data/train/") | wavs(UTTERANCES[3:], "data/test/")
    rows = [{"file_name": name, "text": u.text} for name, u in zip(files, UTTERANCES, strict=True)]
    put(tmp_path, files | {"metadata.jsonl": json_lines(rows)})
    assert found(stored(tmp_path, **RECIPE), "train", valid_size=1) == expected(UTTERANCES[1:3])
