import math

import numpy as np
import pandas as pd
import pytest

from tests.mel.data import expected_items, items_of, make_mel, make_rows, npy, tsv, write_data
from tests.support.files import AS_SAVED, contents, put
from torchdata_kit import ConfigError, DataError, MelSpecDataset, pack_mels

FORMS = {
    **AS_SAVED,
    "excel-unicode": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "commas": lambda text: text.replace("\t", ",").encode(),
    "pipes": lambda text: text.replace("\t", "|").encode(),
    "semicolons": lambda text: text.replace("\t0.", "\t0,").replace("\t", ";").encode(),
    "title": lambda text: f"My sounds\n\n{text}".encode(),
    "empty-rows": lambda text: text.replace("\n", "\n\t\t\t\t\t\n\n").encode(),
    "empty-columns": lambda text: text.replace("\n", "\t\t\n").encode(),
    "spaces": lambda text: text.replace("\t", " \t ").encode(),
    "headings": lambda text: text.replace("mel_path", "Mel Path").replace("ori_", "ORI ").encode(),
    "backslashes": lambda text: text.replace("/", "\\").encode(),
    "quoted": lambda text: (
        '"' + text.strip().replace("\t", '"\t"').replace("\n", '"\n"') + '"'
    ).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_manifest_as_people_save_it_gives_the_clean_items(manifest, form):
    manifest.write_bytes(FORMS[form](manifest.read_text()))
    dataset = MelSpecDataset(manifest)
    assert items_of(dataset) == expected_items(range(30))
    assert dataset.table["duration"].tolist() == [row["duration"] for row in make_rows()]


def test_every_kind_of_table_gives_the_same_items(manifest, stored, monkeypatch):
    frame, folder = pd.DataFrame(make_rows()), manifest.parent
    frame.to_parquet(folder / "data.parquet")
    frame.to_json(folder / "data.jsonl", orient="records", lines=True)
    frame.to_csv(folder / "indexed.csv")
    monkeypatch.chdir(folder)
    frames = [frame, frame.set_index("name"), frame.set_axis(range(30, 0, -1))]
    for source in ["data.parquet", "data.jsonl", "indexed.csv", *frames]:
        assert items_of(MelSpecDataset(stored(source))) == expected_items(range(30))


def test_a_folders_manifests_are_joined_whatever_their_columns(manifest, stored):
    rows, folder = make_rows(3), manifest.parent
    manifest.unlink()
    bare = {"mel_path": [rows[2]["mel_path"]], "caption": "plain"}
    put(folder, {"b.TSV": tsv(bare), "a.tsv": tsv(rows[:2]), "._a.tsv": b"\0\5", "c.txt": b"x"})
    last = {**expected_items([2])[0], "caption": "plain", "struct_caption": "plain"}
    assert items_of(MelSpecDataset(stored(folder))) == [*expected_items([0, 1]), last]


@pytest.mark.parametrize(
    ("columns", "name", "caption", "struct_caption"),
    [
        ({}, "clip0", "", ""),
        ({"caption": "c"}, "clip0", "c", "c"),
        ({"text": "t", "name": ""}, "clip0", "t", "t"),
        ({"text": "t", "caption": "c", "id": "i"}, "clip0", "t", "c"),
        ({"ori_cap": "o", "text": "t"}, "clip0", "o", "o"),
        ({"ori_cap": "NA", "caption": "None", "name": "0100"}, "0100", "NA", "None"),
        ({"text": 'a "b"\tc\nd', "name": "é [1]"}, "é [1]", 'a "b"\tc\nd', 'a "b"\tc\nd'),
    ],
)
def test_names_and_captions_have_their_defaults_and_stay_text(
    manifest, stored, columns, name, caption, struct_caption
):
    manifest.write_bytes(tsv([{"mel_path": "mels/clip0.npy", **columns}]))
    item = MelSpecDataset(stored(manifest))[0]
    assert [item["name"], item["caption"], item["struct_caption"]] == [
        name,
        caption,
        struct_caption,
    ]


def test_a_lone_quote_swallows_no_rows(manifest):
    captions = ['"open', 'a 12" record', "plain"]
    manifest.write_text("text\tmel_path\n" + "".join(f"{c}\tmels/clip0.npy\n" for c in captions))
    assert [item["caption"] for item in MelSpecDataset(manifest)] == captions


def test_a_relative_path_is_tried_from_the_manifest_then_from_where_it_was_opened(
    tmp_path, stored, monkeypatch
):
    files = {"data/a.npy": 0, "a.npy": 1, "b [*].npy": 2}
    put(tmp_path, {name: npy(make_mel(clip)) for name, clip in files.items()})
    put(tmp_path, {"data/m.tsv": b"mel_path\na.npy\nb [*].npy\n../a.npy\n"})
    monkeypatch.chdir(tmp_path)
    dataset = MelSpecDataset(stored("data/m.tsv"))
    monkeypatch.chdir(tmp_path.parent)
    assert [item["mel"] for item in items_of(dataset)] == [make_mel(n).tolist() for n in (0, 2, 1)]


def test_path_map_moves_whole_folders_and_the_longest_prefix_wins(folder):
    put(folder, {f"{name}/a.npy": npy(make_mel(clip)) for clip, name in enumerate("xyz")})
    path_map = {"/old": f"{folder}/x", "/old/deep/": f"{folder}/y", "C:\\mels": f"{folder}/z"}
    written = ["/old/a.npy", "/old/deep/a.npy", "C:\\mels\\a.npy", "/older/a.npy"]
    dataset = MelSpecDataset(pd.DataFrame({"mel_path": written}), path_map=path_map)
    for clip in range(3):
        np.testing.assert_array_equal(dataset[clip]["mel"], make_mel(clip))
    with pytest.raises(DataError, match=r"/older/a.npy: the file is missing.*path_map"):
        dataset[3]


def test_a_remote_manifest_may_name_a_folder_beside_its_own(folder):
    put(folder, {"mels/a.npy": npy(make_mel(0)), "lists/m.tsv": b"mel_path\n./../mels/a.npy\n"})
    np.testing.assert_array_equal(MelSpecDataset(f"{folder}/lists")[0]["mel"], make_mel(0))


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (b"", DataError, "it is empty"),
        (b"mel_path\n", DataError, "no items"),
        (b"file\ttext\na.npy\tx\n", DataError, "needs a column named mel_path or audio_path"),
        (b"a.npy|x\n", DataError, "needs a column named mel_path or audio_path"),
        (b"audio_path\na.wav\n", ConfigError, "needs a recipe"),
        (b"mel_path\ttext\na.npy\tx\n\ty\n", DataError, "line 3: the row has no mel_path"),
        (b"mel_path\ttext\na.npy\tx\ty\nb.npy\tx\n", DataError, "line 2: the row has 3 fields"),
        (b"mel_path\tMel Path\na\tb\n", DataError, "appears twice"),
        (b"mel_path\tduration\na.npy\t0:10\n", DataError, "line 2: duration is '0:10'"),
        (b"mel_path\ttext\na.npy\tcaf\xe9\n", DataError, "line 2"),
    ],
)
def test_a_manifest_that_cannot_be_read_says_where_and_why(tmp_path, content, error, message):
    put(tmp_path, {"m.tsv": content})
    with pytest.raises(error, match=f"m.tsv.*{message}"):
        MelSpecDataset(tmp_path / "m.tsv")


def test_a_source_that_is_not_there_is_named(folder):
    with pytest.raises(FileNotFoundError, match="nothing"):
        MelSpecDataset(f"{folder}/nothing")


def test_a_single_clip_is_not_taken_for_a_manifest(manifest):
    with pytest.raises(ConfigError, match=r"clip0\.npy is one clip"):
        MelSpecDataset(manifest.parent / "mels/clip0.npy")


def test_records_are_sent_to_the_packer():
    with pytest.raises(ConfigError, match="pack_mels"):
        MelSpecDataset([{"mel": make_mel(0)}])


def test_a_manifest_and_a_pack_open_for_someone_who_may_only_get_objects(s3_folder, proxy):
    manifest = write_data(s3_folder, 3, 3)
    pack = pack_mels(manifest, f"{s3_folder}/pack").dest
    names = {"data.tsv", *contents(pack), *contents(f"{s3_folder}/mels")}

    def is_forbidden(request):
        return request.path.rpartition("/")[2] not in names or "data.tsv/" in request.path

    proxy.fail(403, math.inf, is_forbidden)
    for source in (manifest, pack):
        assert items_of(MelSpecDataset(source)) == expected_items(range(3))
    with pytest.raises(PermissionError):
        MelSpecDataset(f"{s3_folder}/other.tsv")
