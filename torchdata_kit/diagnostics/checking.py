"""Find everything that is wrong with a source, before a training run does."""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchdata_kit.codec.config import CodecConfig, checked_config
from torchdata_kit.codec.dataset import CodecMaskDataset
from torchdata_kit.corpora.identify import identify_as_one
from torchdata_kit.corpora.item_columns import durations_of
from torchdata_kit.corpora.paths import PathMap
from torchdata_kit.corpora.suspicions import split_warnings
from torchdata_kit.corpora.text_corpus import corpus_root
from torchdata_kit.diagnostics import inspection
from torchdata_kit.diagnostics.check_report import BadItem, CheckReport
from torchdata_kit.diagnostics.fitted_config import (
    config_for_corpus,
    config_for_pack,
    contents_of,
    describe,
    open_to_look_at,
)
from torchdata_kit.diagnostics.inspection import Findings
from torchdata_kit.errors import ConfigError, DataError, require_int, require_number
from torchdata_kit.jobs import check_executor
from torchdata_kit.mel.recipes import MelRecipe, as_recipe
from torchdata_kit.pack.opening import open_pack, read_header
from torchdata_kit.pack.reader import damaged_files
from torchdata_kit.pack.rows import split_sizes
from torchdata_kit.sampling.sampler import DDPIndexBatchSampler
from torchdata_kit.storage.location import StorageOptions
from torchdata_kit.tables.columns import as_text, value_numbers

_PERCENTILES = {"min": 0, "5%": 5, "25%": 25, "50%": 50, "75%": 75, "95%": 95, "max": 100}


def check(
    source: Any,
    *,
    config: CodecConfig | None = None,
    recipe: MelRecipe | str | None = None,
    path_map: PathMap = None,
    max_tokens: float | None = None,
    num_replicas: int | None = None,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> CheckReport:
    """Read a whole corpus, mel manifest or pack, and report its faults and its sizes.

    Faults of items are reported, and leave ``report.ok`` false. A source whose items cannot even
    be listed, such as a malformed manifest, raises.

    Args:
        source: a pack or a corpus. A list of manifests, folders or tars is read as one corpus.
        config: what codec items are judged by. By default, one is fitted to the usual item.
        recipe, path_map: as for ``MelSpecDataset``. Audio without a recipe counts in samples.
        max_tokens, num_replicas: add a sampler's summary, for the training split if there is one.
        executor: where the work runs. By default, on this machine's cores.
    """
    check_executor(executor)
    if max_tokens is not None:
        require_number("max_tokens", max_tokens)
    elif num_replicas is not None:
        raise ConfigError("num_replicas is for the sampler's summary, which needs max_tokens too.")
    ranks = require_int("num_replicas", 1 if num_replicas is None else num_replicas, 1)
    recipe = None if recipe is None else as_recipe(recipe)
    given = None if config is None else checked_config(config)

    form, source = identify_as_one(source, storage_options)
    if form == "records":
        raise ConfigError(
            f"check reads stored data, but got a {type(source).__name__}. Pass the pack or the "
            "corpus that a dataset was made from, and pack any records first."
        )
    if form == "text corpus":
        report = CheckReport(str(corpus_root(source)), "codec corpus")
        config = given or config_for_corpus(source)
        findings = inspection.inspect_corpus(source, config, executor)
    elif form != "pack":
        corpus, rate = open_to_look_at(source, recipe, path_map, storage_options)
        manifest = corpus.manifest
        warnings = (*manifest.warnings, *corpus.unused_file_warnings(manifest))
        report = CheckReport(manifest.where, "mel manifest", warnings=warnings)
        if rate:
            report = replace(report, kind="audio corpus", assumed=f"sample_rate={rate}")
            config, findings = None, inspection.inspect_audio(manifest, rate, executor)
        else:
            config, findings = None, inspection.inspect_manifest(manifest, recipe, executor)
    else:
        header = read_header(source)
        contents = contents_of(header)
        report = CheckReport(str(source), f"{contents} pack", checksums=len(header.files) + 1)
        if damaged := damaged_files(source, header, executor):
            return replace(report, damaged_files=tuple(damaged))
        index = open_pack(source)
        if contents == "codec":
            config = given or config_for_pack(index)
            findings = inspection.inspect_codec_pack(source, index, config)
        elif contents == "mel":
            config, findings = None, inspection.inspect_mel_pack(source, index, recipe)
        elif contents == "wave":
            config, findings = None, inspection.inspect_wave_pack(source, index, recipe)
        else:
            config, findings = None, inspection.inspect_other_pack(index)

    report = _with_findings(report, findings)
    if config and not given:
        report = replace(report, assumed=describe(config))
    if max_tokens is None or not report.frames:
        return report
    lengths = _training_lengths(source, config, findings, list(report.splits))
    fitting = lengths[lengths <= max_tokens]
    report = replace(report, over_budget=len(lengths) - len(fitting))
    if not len(fitting):
        return report
    sampler = DDPIndexBatchSampler(None, None, ranks, 0, lengths=fitting, max_tokens=max_tokens)
    return replace(report, sampler=sampler.summary())


def _with_findings(report: CheckReport, findings: Findings) -> CheckReport:
    rows, is_good = findings.rows, np.ones(len(findings.rows), bool)
    if not len(rows):
        raise DataError(f"{report.source} lists no items.")
    is_good[list(findings.faults)] = False
    frames, bad_rows = findings.frames[is_good], rows.select(["id", "split"]).filter(~is_good)
    causes = [findings.faults[row] for row in sorted(findings.faults)]
    ids, splits = value_numbers(rows["id"]), value_numbers(rows["split"])
    if findings.clips is None:
        clips, is_repeated = ids, _has_several(ids * len(rows) + splits, np.arange(len(rows)))
    else:  # A clip's several captions are no repeats, and neither are a file's segments.
        clips, is_repeated = findings.clips, _has_several(ids, _recordings(rows, findings.clips))
    return replace(
        report,
        items=len(rows),
        splits=split_sizes(rows["split"]),
        hours=_hours(findings, is_good),
        frames={
            name: int(np.percentile(frames, share, method="inverted_cdf"))
            for name, share in _PERCENTILES.items()
            if len(frames)
        },
        bad_items=tuple(
            BadItem(**row, cause=cause)
            for row, cause in zip(bad_rows.to_pylist(), causes, strict=True)
        ),
        repeated_ids=_ids(rows, is_repeated),
        shared_ids=_ids(rows, _has_several(clips, splits)),
        stale_frame_counts=findings.stale_frame_counts,
        warnings=(*report.warnings, *split_warnings(rows["split"]), *findings.warnings),
    )


def _recordings(rows: pa.Table, clips: NDArray[np.int64]) -> NDArray[np.int64]:
    """The clips' numbers, with one number for all the segments of a file."""
    if not {"offset", "audio_path"} <= {*rows.column_names}:
        return clips
    has_path = np.asarray(pc.not_equal(as_text(rows["audio_path"]), ""))
    return np.where(has_path, -1 - value_numbers(rows["audio_path"]), clips)


def _hours(findings: Findings, is_good: NDArray[np.bool_]) -> float | None:
    if findings.frame_rate:
        return int(findings.frames[is_good].sum()) / findings.frame_rate / 3600
    durations = durations_of(findings.rows, np.flatnonzero(is_good))
    return None if np.isnan(durations).any() else float(durations.sum()) / 3600


def _training_lengths(
    source: Any, config: CodecConfig | None, findings: Findings, splits: list[str]
) -> NDArray[np.int64]:
    split = "train" if "train" in splits else next(iter(splits), None)
    if config:  # The dataset knows the filters, and the columns that masks and delays add.
        return CodecMaskDataset(source, split or "train", config).lengths
    is_wanted = findings.frames > 0
    if split:
        is_wanted &= np.asarray(pc.equal(findings.rows["split"], split).fill_null(False))
    return findings.frames[is_wanted]


def _has_several(keys: NDArray[np.int64], values: NDArray[np.int64]) -> NDArray[np.bool_]:
    """For each row, whether another row has its key and another value."""
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return np.isin(numbers, numbers[values != values[firsts][numbers]])


def _ids(rows: pa.Table, flags: NDArray[np.bool_]) -> tuple[str, ...]:
    return tuple(pc.unique(rows["id"].filter(flags)).to_pylist())
