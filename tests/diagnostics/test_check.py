import json
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import pytest
import soundfile

from tests.codec.data import make_records, write_corpus
from torchdata_kit import (
    CodecConfig,
    CodecMaskDataset,
    ConfigError,
    DataError,
    DDPIndexBatchSampler,
    Pack,
    PackWriter,
    TextCorpus,
    check,
    pack_codec,
    pack_mels,
)
from torchdata_kit.cli import main

RECORDS = make_records()
FRAMES = sorted(record["codes"].shape[1] for record in RECORDS)


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus", RECORDS)


@pytest.fixture
def manifest(tmp_path):
    """Clips of 10 to 50 frames. The first has two captions."""
    for number in range(5):
        np.save(tmp_path / f"m{number}.npy", np.zeros((8, 10 * number + 10), np.float32))
    rows = [f"m{n}.npy\tcaption\t{n + 1}\t{'train' if n < 4 else 'test'}" for n in (0, *range(5))]
    (tmp_path / "all.tsv").write_text("\n".join(["mel_path\tcaption\tduration\tsplit", *rows, ""]))
    return tmp_path / "all.tsv"


def append(file, text):
    file.write_text(file.read_text() + text)


def causes(report):
    return {item.id: item.cause for item in report.bad_items}


def test_a_clean_corpus_and_its_pack_have_the_same_sizes_and_no_faults(folder):
    write_corpus(f"{folder}/corpus", RECORDS)
    pack_codec(f"{folder}/corpus", f"{folder}/pack")
    corpus, pack = check(f"{folder}/corpus"), check(f"{folder}/pack")
    assert (corpus.kind, pack.kind) == ("codec corpus", "codec pack")
    assert (corpus.checksums, pack.checksums) == (0, 3)
    for report in (corpus, pack):
        assert report.ok
        assert (report.items, report.splits) == (24, {"train": 20, "validation": 4})
        assert report.hours == pytest.approx(sum(FRAMES) / 50 / 3600)
        expected = [FRAMES[rank] for rank in (0, 1, 5, 11, 17, 22, 23)]
        assert list(report.frames.values()) == expected
        assert str(report).endswith("No faults.")


def test_every_bad_item_of_a_corpus_is_listed_with_its_cause(corpus):
    codes = corpus / "encodec_codes"
    (codes / "utt0.txt").unlink()
    (codes / "utt1.txt").write_text("1 2\n3\n")
    (codes / "utt2.txt").write_text("1 2049\n" * 4)
    (codes / "utt3.txt").write_text("1 2\n" * 3)
    (codes / "utt4.txt").write_text(("1 " * 500 + "\n") * 4)
    (corpus / "phonemes/utt5.txt").write_text("a Q b")
    (codes / "utt6.txt").write_text("1 2\n" * 4)
    with ProcessPoolExecutor(2) as executor:
        report = check(TextCorpus(corpus), executor=executor)
    expected = ["missing", "row 2 has 1", "2049 is not below", "3 rows", "500 frames", "'Q'"]
    assert sorted(causes(report)) == [f"utt{number}" for number in range(6)]
    for number, cause in enumerate(expected):
        assert cause in causes(report)[f"utt{number}"]
        assert f"utt{number}.txt" in causes(report)[f"utt{number}"]
    assert report.bad_items[-1].split == "validation"
    assert (report.ok, report.stale_frame_counts, report.frames["min"]) == (False, 2, 2)
    assert report == check(corpus)


def test_a_stale_frame_count_that_is_safe_is_no_fault(corpus):
    (corpus / "encodec_codes/utt6.txt").write_text("1 2\n" * 4)
    report = check(corpus)
    assert (report.ok, report.stale_frame_counts) == (True, 1)


def test_repeated_ids_and_items_in_two_splits_are_faults(corpus):
    append(corpus / "manifest/train.txt", "0\tutt0\t200\n0\tutt5\t200\n")
    report = check(corpus)
    assert (report.ok, report.repeated_ids, report.shared_ids) == (False, ("utt0",), ("utt5",))


def test_codec_settings_are_fitted_to_the_usual_item_unless_they_are_given(tmp_path):
    records = [{**record, "codes": record["codes"] * 4} for record in make_records(codebooks=8)]
    records[3]["codes"][7, 0] = 9000
    pack_codec(records, tmp_path / "pack")
    report = check(Pack(tmp_path / "pack"))
    assert report.assumed.startswith("n_codebooks=8, audio_vocab_size=8192,")
    assert causes(report) == {"utt3": "the code 9000 is not below audio_vocab_size=8192."}

    report = check(tmp_path / "pack", config=CodecConfig(audio_vocab_size=8192, encodec_sr=25))
    assert (report.ok, report.assumed) == (True, None)
    assert report.hours == pytest.approx(sum(r["codes"].shape[1] for r in records) / 25 / 3600)
    with pytest.raises(ConfigError, match="text_vocab_size"):
        check(tmp_path / "pack", config=CodecConfig(text_vocab_size=3))


def test_what_a_pack_remembers_is_not_guessed(corpus, tmp_path):
    pack_codec(corpus, tmp_path / "pack", audio_vocab_size=3000, encodec_sr=12.5)
    assumed = check(tmp_path / "pack").assumed
    assert "audio_vocab_size=3000" in assumed
    assert "encodec_sr=12.5" in assumed


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"\x7f", None])
def test_every_damaged_file_of_a_pack_is_named(corpus, tmp_path, damage):
    pack_codec(corpus, tmp_path / "pack")
    files = [*tmp_path.glob("pack/*.npy"), tmp_path / "pack/index.parquet"]
    for file in files:
        file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    report = check(tmp_path / "pack")
    assert (report.ok, set(report.damaged_files)) == (False, {file.name for file in files})


def test_a_mel_manifest_and_its_pack_allow_several_captions_for_a_clip(manifest, tmp_path):
    pack_mels(manifest, tmp_path / "pack")
    for source, kind in (
        (manifest, "manifest"),
        (tmp_path, "manifest"),
        (tmp_path / "pack", "pack"),
    ):
        report = check(source)
        assert (report.ok, report.kind) == (True, f"mel {kind}")
        assert report.splits == {"train": 5, "test": 1}
        assert report.hours == pytest.approx(16 / 3600)
        assert [report.frames[name] for name in ("min", "50%", "max")] == [10, 20, 50]


@pytest.mark.parametrize(("last", "hours"), [(5400, 2), (5400.0, 2), (0, None), (None, None)])
def test_hours_need_a_positive_duration_for_every_mel(last, hours, tmp_path):
    mel, first = np.zeros((8, 10), np.float32), 1800.0 if isinstance(last, float) else 1800
    records = [{"name": str(each), "mel": mel, "duration": each} for each in (first, last)]
    pack_mels(records, tmp_path / "pack")
    assert check(tmp_path / "pack").hours == hours


def test_bad_mels_leaked_clips_and_namesakes_are_found(manifest, tmp_path):
    np.save(tmp_path / "m0.npy", np.full((8, 10), np.nan, np.float32))
    np.save(tmp_path / "m1.npy", np.zeros((20, 8), np.float32))
    (tmp_path / "other").mkdir()
    shutil.copy(tmp_path / "m2.npy", tmp_path / "other/m2.npy")
    append(manifest, "other/m2.npy\tc\t1\ttrain\nother/../m3.npy\tc\t1\ttest\nno.npy\tc\t1\ttest\n")
    report = check(manifest)
    assert [item.id for item in report.bad_items] == ["m0", "m0", "m1", "no"]
    assert "NaN" in causes(report)["m0"]
    assert "transposed" in causes(report)["m1"]
    assert (report.repeated_ids, report.shared_ids) == (("m2",), ("m3",))


def test_audio_is_decoded_and_measured_with_the_recipe(tmp_path):
    soundfile.write(tmp_path / "good.wav", np.zeros(22_050), 22_050)
    (tmp_path / "bad.wav").write_bytes(b"no sound")
    report = check(tmp_path, recipe="hifigan")
    assert (list(causes(report)), report.frames["max"]) == (["bad"], 22_050 // 256)


def test_a_data_frame_is_checked_with_its_paths_moved(manifest, tmp_path):
    frame = pd.DataFrame({"mel_path": ["/old/m0.npy", "/old/m1.npy"]})
    assert not check(frame).ok
    report = check(frame, path_map={"/old": tmp_path})
    assert (report.ok, report.hours, report.splits) == (True, None, {})


def test_a_pack_of_other_arrays_has_its_checksums_and_lengths_checked(tmp_path):
    with PackWriter(tmp_path / "pack") as writer:
        writer.add("a", arrays={"pitch": np.zeros(7)})
    report = check(tmp_path / "pack", max_tokens=10)
    assert (report.ok, report.kind, report.frames["max"]) == (True, "arrays pack", 7)
    assert report.sampler.budget_fill == 0.7


def test_the_sampler_summary_is_that_of_the_training_split(corpus, manifest, monkeypatch):
    config = CodecConfig(audio_max_length=2)
    lengths = CodecMaskDataset(corpus, "train", config).lengths
    sampler = DDPIndexBatchSampler(lengths=lengths, max_tokens=500, num_replicas=2, rank=0)
    monkeypatch.setenv("RANK", "5")
    assert check(corpus, config=config, max_tokens=500, num_replicas=2).sampler == sampler.summary()
    assert check(manifest, max_tokens=100).sampler.items == 5
    with pytest.raises(ConfigError, match="needs max_tokens"):
        check(corpus, num_replicas=2)


def test_a_source_that_cannot_be_listed_raises(corpus, tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing"):
        check(tmp_path / "nothing")
    pack_codec(corpus, tmp_path / "pack")
    (tmp_path / "pack/pack.json").unlink()
    with pytest.raises(DataError, match="unfinished"):
        check(tmp_path / "pack")
    for file in corpus.glob("manifest/*"):
        file.write_text("")
    with pytest.raises(DataError, match="lists no items"):
        check(corpus)


def test_the_command_exits_1_on_a_fault_and_prints_no_control_characters(corpus, capsys):
    assert main(["check", str(corpus), "--max_tokens", "999", "--num-replicas", "2"]) == 0
    assert "budget fill" in capsys.readouterr().out
    assert main(["check", str(corpus), "--config", '{"n_codebooks": 5}']) == 1
    assert "Bad items: 24" in capsys.readouterr().out
    assert main(["check", str(corpus), "--config", '{"codebooks": 5}']) == 2
    assert "codebooks" in capsys.readouterr().err

    append(corpus / "manifest/train.txt", "".join(f"0\t\x1b[2J{n}\t9\n" for n in range(60)))
    assert main(["check", str(corpus), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], len(report["bad_items"])) == (False, 60)
    assert "\x1b" not in str(check(corpus))


def test_items_over_the_budget_are_counted_instead_of_costing_the_report(manifest):
    report = check(manifest, max_tokens=25)
    assert (report.over_budget, report.sampler.items) == (2, 3)
    assert "2 items, which a sampler refuses" in str(report)
    assert check(manifest, max_tokens=5).sampler is None


def test_transposed_codes_are_not_taken_for_many_codebooks(tmp_path):
    pack_codec([{"id": "a", "codes": np.ones((750, 4), int)}], tmp_path / "pack")
    with pytest.raises(DataError, match="transposed"):
        check(tmp_path / "pack")
