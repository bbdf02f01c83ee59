"""Write the same utterances in every layout. A writer gives the path of its source, or ``""``."""

import csv
import gzip
import io
import json
import tarfile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.mel.data import make_wave, sound
from torchdata_kit import MelSpecDataset, mel_spectrogram

RATE = 22_050
RECIPE = {"recipe": "hifigan"}
TEXTS = ['Good day, "Ann".', "It's 5 o'clock; été 1455", "One path, then, audio, there", "The end."]


class Utterance(NamedTuple):
    id: str
    text: str
    wave: np.ndarray

    @property
    def wav(self):
        return sound(self.wave, RATE)

    @property
    def seconds(self):
        return len(self.wave) / RATE


UTTERANCES = [Utterance(f"u{n}", text, make_wave(n)) for n, text in enumerate(TEXTS)]


def expected(utterances=UTTERANCES):
    return [(u.text, mel_spectrogram(u.wave, RATE, "hifigan").tobytes()) for u in utterances]


def found(source, split=None, **options):
    """What a dataset gives, in the form of ``expected``."""
    dataset = MelSpecDataset(source, split, **RECIPE, **options)
    items = dataset.__getitems__(range(len(dataset)))
    return [(item["caption"], item["mel"].numpy().tobytes()) for item in items]


def wavs(utterances, folder=""):
    return {f"{folder}{u.id}.wav": u.wav for u in utterances}


def lines(rows):
    return "".join(f"{row}\n" for row in rows).encode()


def json_lines(rows):
    return lines(map(json.dumps, rows))


def delimited(rows, delimiter):
    writer = csv.DictWriter(file := io.StringIO(), rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue().encode()


def tar(members, format=tarfile.GNU_FORMAT, **header):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.pax_headers = len(data), header
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def emilia_members(utterances):
    members = {}
    for u in utterances:
        facts = {"id": u.id, "wav": "EN/mp3/x.mp3", "text": f" {u.text}", "duration": u.seconds}
        members |= {
            f"{u.id}.json": json.dumps(facts | {"dnsmos": 3.1}).encode(),
            f"{u.id}.wav": u.wav,
        }
    return members


def parquet(rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), **options)
    return file.getvalue()


def hub_rows(utterances):
    return [
        {"audio": {"bytes": u.wav, "path": f"{u.id}.wav"}, "sentence": u.text} for u in utterances
    ]


def recording(utterances):
    """One long file, and where in it each utterance starts."""
    starts = np.cumsum([0, *(len(u.wave) for u in utterances)]) / RATE
    return sound(np.concatenate([u.wave for u in utterances]), RATE), starts.tolist()


def cut(id, path, start, duration, supervision):
    sources = [{"type": "file", "channels": [0], "source": path}]
    return {
        "id": id,
        "start": start,
        "duration": duration,
        "channel": 0,
        "supervisions": [{"id": id, "start": 0, "duration": duration, **supervision}],
        "recording": {"id": path, "sources": sources, "sampling_rate": RATE},
        "type": "MonoCut",
    }


def nemo(us):
    rows = [{"audio_filepath": f"a/{u.id}.wav", "duration": u.seconds, "text": u.text} for u in us]
    return wavs(us, "a/") | {"m.json": json_lines(rows)}, "m.json"


def nemo_segments(us):
    data, starts = recording(us)
    rows = [
        {"audio_filepath": "all.wav", "offset": start, "duration": u.seconds, "text": u.text}
        for u, start in zip(us, starts, strict=False)
    ]
    return {"all.wav": data, "m.jsonl.gz": gzip.compress(json_lines(rows))}, "m.jsonl.gz"


def common_voice(us):
    rows = ["client_id\tpath\tsentence", *(f"ab12\t{u.id}.wav\t{u.text}" for u in us)]
    return wavs(us, "clips/") | {"validated.tsv": lines(rows)}, "validated.tsv"


def wenet(us):
    rows = [{"key": u.id, "wav": f"{u.id}.wav", "txt": u.text} for u in us]
    return wavs(us) | {"data.list": json_lines(rows)}, "data.list"


def speechbrain(us):
    rows = {u.id: {"wav": f"{{data_root}}/{u.id}.wav", "transcript": u.text} for u in us}
    return wavs(us) | {"m.json": json.dumps(rows, indent=2).encode()}, "m.json"


def json_array(us):
    rows = [{"audio_file": f"{u.id}.wav", "description": u.text} for u in us]
    return wavs(us, "wavs/") | {"m.json": json.dumps(rows, indent=1).encode("utf-16")}, "m.json"


def ljspeech(us):
    return wavs(us, "wavs/") | {
        "metadata.csv": lines(f"{u.id}|As written.|{u.text}" for u in us)
    }, ""


def styletts(us):
    return wavs(us, "wavs/") | {"l.txt": lines(f"{u.id}.wav|{u.text}|0" for u in us)}, "l.txt"


def vits(us):
    listed = lines(f"wavs/{u.id}.wav|p225|{u.text}" for u in us)
    return wavs(us, "wavs/") | {"filelists/all.txt": listed}, "filelists/all.txt"


def f5(us):
    listed = lines(["audio_file|text", *(f"wavs/{u.id}.wav|{u.text}" for u in us)])
    return wavs(us, "wavs/") | {"metadata.csv": listed}, ""


def piper(us):
    return wavs(us, "wav/") | {"metadata.txt": lines(f"{u.id}|Mary Ann|{u.text}" for u in us)}, ""


def audio_folder(us):
    rows = [{"file_name": f"{u.id}.wav", "transcription": u.text} for u in us]
    return wavs(us, "data/") | {"data/metadata.csv": delimited(rows, ",")}, ""


def metadata_jsonl(us):
    rows = [{"file_name": f"{u.id}.wav", "text": u.text} for u in us]
    return wavs(us) | {"metadata.jsonl": json_lines(rows)}, ""


def metadata_parquet(us):
    rows = [{"file_name": f"{u.id}.wav", "text": u.text} for u in us]
    return wavs(us) | {"metadata.parquet": parquet(rows)}, ""


def sidecars(us):
    forms = [
        lambda u: {"txt": f"{u.text}\r\n".encode("utf-8-sig")},
        lambda u: {"normalized.txt": u.text.encode(), "txt": b"As written."},
        lambda u: {"lab": u.text.encode()},
        lambda u: {"json": json.dumps({"text": u.text, "name": "A title", "tags": {}}).encode()},
    ]
    files = {f"s/{u.id}.{e}": data for n, u in enumerate(us) for e, data in forms[n % 4](u).items()}
    return wavs(us, "s/") | files, ""


def librispeech(us):
    return wavs(us, "19/1/") | {"19/1/19-1.trans.txt": lines(f"{u.id} {u.text}" for u in us)}, ""


def kaldi(us):
    files = {
        "data/all/wav.scp": lines(f"{u.id} audio/{u.id}.wav" for u in us),
        "data/all/text": lines(f"{u.id}\t{u.text}" for u in us[::-1]),
        "data/all/utt2spk": lines(f"{u.id} ann" for u in us),
    }
    return wavs(us, "audio/") | files, "data/all"


def kaldi_segments(us):
    data, starts = recording(us)
    spans = zip(us, starts, [*starts[1:-1], -1], strict=False)
    segments = lines(f"{u.id} all {start} {end}" for u, start, end in spans)
    texts = lines(f"{u.id} {u.text}" for u in us)
    return {"all.wav": data, "wav.scp": b"all all.wav\n", "segments": segments, "text": texts}, ""


def libriheavy(us):
    data, starts = recording(us)
    cuts = [
        cut(u.id, "all.wav", start, u.seconds, {"custom": {"texts": [u.text, "HEARD"]}})
        for u, start in zip(us, starts, strict=False)
    ]
    return {"all.wav": data, "cuts.jsonl.gz": gzip.compress(json_lines(cuts))}, "cuts.jsonl.gz"


def emilia(us):
    return {"EN/0.tar": tar(emilia_members(us[:3])), "EN/1.tar": tar(emilia_members(us[3:]))}, ""


def mac_tar(us):
    """Members in the order of a directory, with resource forks and extended attributes."""
    members = {f"./my clips/{u.id}.txt": u.text.encode() for u in us[::-1]} | wavs(
        us, "./my clips/"
    )
    members = {"./my clips/._u0.wav": b"\0\5\x16\7", "./.DS_Store": b"\0", **members}
    return {
        "a.tar": tar(members, tarfile.PAX_FORMAT, **{"LIBARCHIVE.xattr.com.apple.x": "AQ"})
    }, "a.tar"


def gzipped_tar(us):
    return {"a.tar.gz": gzip.compress(tar(emilia_members(us)), 1)}, "a.tar.gz"


def tars_joined_by_cat(us):
    return {"shard": tar(emilia_members(us[:1])) + tar(emilia_members(us[1:]))}, "shard"


def hub_parquet(us):
    parts = {"data/0.parquet": us[:3], "data/1.parquet": us[3:]}
    return {name: parquet(hub_rows(some), row_group_size=2) for name, some in parts.items()}, ""


LAYOUTS = [
    nemo, nemo_segments, common_voice, wenet, speechbrain, json_array,
    ljspeech, styletts, vits, f5, piper,
    audio_folder, metadata_jsonl, metadata_parquet, sidecars, librispeech,
    kaldi, kaldi_segments, libriheavy,
    emilia, mac_tar, gzipped_tar, tars_joined_by_cat, hub_parquet,
]  # fmt: skip
