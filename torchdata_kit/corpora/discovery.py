"""Recognise the layout of a file or a folder, and divide it into parts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import pyarrow as pa

from torchdata_kit.audio.decoding import SOUND_NAME
from torchdata_kit.corpora.layouts.folders import AudioFolder
from torchdata_kit.corpora.layouts.frames import Frame, is_instance
from torchdata_kit.corpora.layouts.kaldi import RECORDINGS, KaldiFolder
from torchdata_kit.corpora.layouts.manifests import ManifestFile, needs_recipe
from torchdata_kit.corpora.layouts.parquet import parquet_parts
from torchdata_kit.corpora.layouts.tars import TAR_NAME, Tar
from torchdata_kit.corpora.parts import Files, Part, ReadSettings, Rows, Stream
from torchdata_kit.corpora.paths import split_last
from torchdata_kit.corpora.splits import splits_of_paths
from torchdata_kit.corpora.walking import check_name, visible, walk
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.pack.format import split_name
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import is_file, read_up_to
from torchdata_kit.storage.requests import concurrently
from torchdata_kit.tables.reading import MissingColumnError

_METADATA = [f"metadata.{kind}{gz}" for kind in ("csv", "jsonl", "parquet") for gz in ("", ".gz")]
# Files that may list a corpus. Whether they do shows when they are read.
_POSSIBLE_MANIFEST = re.compile(
    r"(?is)(.*\.jsonl|(.*[\W_])?(train|dev|val|valid|validation|test|manifest|metadata|(file)?list)"
    r"([\W_].*)?(?<!\.trans)(?<!\.book)\.(csv|tsv|json|parquet|txt|list))(\.gz)?"
)
_PATTERN = re.compile(r"\*|\{.*(\.\.|,).*\}")  # A shell's *.tar, or WebDataset's {000..127}.tar.
_COMMON_VOICE_SPLITS = ["dev.tsv", "test.tsv", "train.tsv"]


@dataclass
class Layout:
    """A source's parts, each with the split that its name gives it.

    ``folder`` is set if the source is one, all of whose files should then be used.
    """

    parts: Sequence[tuple[Part, str | None]]
    folder: Location | None = None
    warnings: list[str] = field(default_factory=list)


def find_parts(source: Any, working: Location, settings: ReadSettings) -> Layout:
    """The layout of a ``Location``, a DataFrame, or a Hugging Face dataset or dict of them."""
    if is_instance(source, "datasets", "DatasetDict"):
        frames = {str(name): Frame(d, str(name), working, settings) for name, d in source.items()}
        return Layout([(frame, split_name(name)) for name, frame in frames.items()])
    if not isinstance(source, Location):
        return Layout([(Frame(source, describe(source), working, settings), None)])
    if not is_file(source):
        return _folder_layout(source, settings)
    if source.name.endswith(".npy") or SOUND_NAME.fullmatch(source.name):
        raise ConfigError(f"{source} is one clip. Give a manifest, or a folder of audio.")
    return Layout([(part, None) for part in _file_parts(source, settings)])


def describe(source: Any) -> str:
    """What to call a source in a message."""
    return str(source) if isinstance(source, Location) else f"the {type(source).__name__}"


def _file_parts(file: Location, settings: ReadSettings) -> Sequence[Part]:
    if file.name == RECORDINGS:
        return [KaldiFolder(file.parent, visible(file.parent).keys(), settings)]
    if TAR_NAME.fullmatch(file.name):
        return [Tar(file, settings)]
    if (start := read_up_to(file, 0, 512))[257:263] in (b"ustar\0", b"ustar "):
        return [Tar(file, settings)]
    groups = parquet_parts(file, settings) if start.startswith(b"PAR1") else None
    return [ManifestFile(file, settings)] if groups is None else groups


def _folder_layout(root: Location, settings: ReadSettings) -> Layout:
    """The first of these that a folder has.

    1. At its top: ``*.tsv`` manifests, a ``metadata`` file, or Kaldi's ``wav.scp``.
    2. Anywhere in it: files that are named like manifests and turn out to be such.
    3. Sound files.
    4. Tars and Parquet files.
    """
    top = [name for name, size in visible(root).items() if size is not None]
    manifests = [name for name in top if name.lower().endswith(".tsv")]
    if {*_COMMON_VOICE_SPLITS, "validated.tsv"} <= {*manifests}:  # The others repeat their rows.
        manifests = _COMMON_VOICE_SPLITS
    if manifests:
        return _named(root, manifests, [[ManifestFile(root / n, settings)] for n in manifests])
    if name := next((name for name in (*_METADATA, RECORDINGS) if name in top), None):
        parts = _file_parts(root / name, settings)
        parts = [_SplitByFolder(p) if isinstance(p, ManifestFile) else p for p in parts]
        return Layout([(part, None) for part in parts], root)
    return _deep_layout(root, walk(root), settings)


def _deep_layout(root: Location, paths: Sequence[str], settings: ReadSettings) -> Layout:
    sounds = [path for path in paths if SOUND_NAME.fullmatch(path)]
    shards = [p for p in paths if TAR_NAME.fullmatch(p) or p.lower().endswith(".parquet")]
    if shards and not sounds and not any(path.endswith(RECORDINGS) for path in paths):
        divided = concurrently(lambda path: _file_parts(root / path, settings), shards)
        lists = [path for path in {*paths} - {*shards} if _is_possible_manifest(path)]
        return _named(root, shards, divided, _passed_over(root, lists, "tars or Parquet files"))
    found, refusals = _read_possible_manifests(root, paths, sounds, settings)
    if found:
        return _named(root, list(found), list(found.values()))
    if not sounds and refusals:
        raise refusals[0]
    if not sounds:
        advice = " A name is not a pattern: give the folder, or a list of the files."
        raise FileNotFoundError(
            f"There is no pack or manifest at {root}, and no folder of *.tsv or audio files."
            + advice * bool(_PATTERN.search(str(root)))
        )
    if not settings.reads_audio:
        raise needs_recipe(f"{root} holds audio files and no *.tsv manifest")
    for path in sounds:
        check_name(root, path)
    warnings = [f"A file was not used as a manifest. {error}" for error in refusals[:3]]
    warnings += _passed_over(root, shards, "sound files")
    # Each run of files whose folders are in one split is a part.
    folders = sorted({path.rpartition("/")[0] for path in sounds})
    splits = dict(zip(folders, splits_of_paths(folders), strict=True))
    runs = groupby(sounds, lambda path: splits[path.rpartition("/")[0]])
    others = frozenset(paths) - {*sounds}
    parts = [(AudioFolder(root, list(run), others, settings), split) for split, run in runs]
    return Layout(parts, root, warnings + _other_split(root, folders, list(splits.values())))


@dataclass(frozen=True)
class _SplitByFolder:
    """A folder's one ``metadata`` file, whose audio may be in subfolders that name splits."""

    manifest: ManifestFile

    def read(self) -> Rows:
        rows = self.manifest.read()
        if not isinstance(rows.clips, Files):
            return rows
        folders = split_last(rows.clips.paths, "/")[0].dictionary_encode()
        names = folders.dictionary.to_pylist()
        splits = splits_of_paths(names)
        if len({*splits}) < 2 or any(name[:1] == "/" or ":" in name for name in names):
            return rows
        warnings = [*rows.warnings, *_other_split(self.manifest.file.parent, names, splits)]
        return replace(rows, splits=pa.array(splits).take(folders.indices), warnings=warnings)


@dataclass(frozen=True)
class _ReadAlready:
    """A part that had to be read to learn whether it is one."""

    rows: Rows

    def read(self) -> Rows:
        return self.rows


def _read_possible_manifests(
    root: Location, paths: Sequence[str], sounds: Sequence[str], settings: ReadSettings
) -> tuple[dict[str, list[Part]], list[DataError]]:
    """The parts of each file that lists audio, and what is wrong with the other candidates."""
    stems = {path.rpartition(".")[0] for path in sounds}
    found: dict[str, list[Part]] = {}
    refusals = []
    for path in paths:
        name, stem = path.rpartition("/")[2], path.rpartition(".")[0]
        if {stem, stem.rpartition(".")[0]} & stems:  # It is a sidecar.
            continue
        if name == RECORDINGS:
            found[path] = list(_file_parts(root / path, settings))
        elif _is_possible_manifest(path):
            try:
                parts = _file_parts(root / path, settings)
                found[path] = [
                    p if isinstance(p, Stream) else _ReadAlready(p.read()) for p in parts
                ]
            except DataError as error:
                refusals.append(error)
    # Beside a manifest that reads well, one that does not is broken, and its rows would be lost.
    if found and (broken := [e for e in refusals if not isinstance(e, MissingColumnError)]):
        raise broken[0]
    return found, refusals


def _is_possible_manifest(path: str) -> bool:
    return bool(_POSSIBLE_MANIFEST.fullmatch(path.rpartition("/")[2]))


def _named(
    root: Location,
    paths: Sequence[str],
    parts: Sequence[Sequence[Part]],
    warnings: Sequence[str] = (),
) -> Layout:
    """The layout in which ``parts[i]`` came from ``paths[i]``, whose name may give their split."""
    splits = splits_of_paths(paths)
    pairs = [(part, split) for some, split in zip(parts, splits, strict=True) for part in some]
    return Layout(pairs, root, [*warnings, *_other_split(root, paths, splits)])


def _other_split(root: Location, paths: Sequence[str], splits: Sequence[str | None]) -> list[str]:
    if "other" not in splits:
        return []
    return [
        f"{root / paths[splits.index('other')]} is not named for a split, as the others beside it "
        'are, so its rows are in the split "other".'
    ]


def _passed_over(root: Location, paths: Sequence[str], read_as: str) -> list[str]:
    """A warning if a folder has the files of a second layout."""
    if not paths:
        return []
    return [f"{root} is read as a folder of {read_as}, so {min(paths)!r} is not used."]
