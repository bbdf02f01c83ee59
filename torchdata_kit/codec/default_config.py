"""What a codec dataset does about settings that its user did not choose."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torchdata_kit.batching.ranks import warn_on_first_rank
from torchdata_kit.codec.config import CodecConfig
from torchdata_kit.codec.contents import pack_contents, settings_for_every_item
from torchdata_kit.codec.sources import CodecSource
from torchdata_kit.corpora.identify import identify
from torchdata_kit.pack.opening import open_pack, read_header
from torchdata_kit.storage.cache import Cache
from torchdata_kit.storage.location import StorageOptions

NO_CONFIG = CodecConfig()
"""The default of ``config=``. It is told from a ``CodecConfig()`` of the user's by identity."""

_FILTER_SETTINGS = {
    "audio too short": "audio_min_length",
    "audio too long": "audio_max_length",
    "text too short": "text_min_length",
    "text too long": "text_max_length",
}


def default_config(sources: Sequence[Any], cache: Cache, options: StorageOptions) -> CodecConfig:
    """The config for sources that came without one.

    Packs that an encoder made record all their sizes, so they get what ``from_pack`` gives. Any
    other source gets SSR-Speech's settings.
    """
    configs = []
    for source in sources:
        form, folder = identify(source, options)
        if form != "pack" or "encoder" not in read_header(folder).metadata:
            return NO_CONFIG
        contents = pack_contents(open_pack(folder, cache))
        configs.append(CodecConfig(**settings_for_every_item(contents, NO_CONFIG)))
    return replace(
        configs[0],
        n_codebooks=min(each.n_codebooks for each in configs),
        text_vocab_size=max(each.text_vocab_size for each in configs),
        text_max_length=max(each.text_max_length for each in configs),
    )


def warn_of_default_filters(sources: Sequence[CodecSource], config: CodecConfig) -> None:
    """Warn if filters that nobody chose remove over 5% of the items."""
    default, counts = CodecConfig(), {}
    for reason, setting in _FILTER_SETTINGS.items():
        if getattr(config, setting) == (value := getattr(default, setting)):
            counts[f"{setting}={value}"] = sum(each.removed.get(reason, 0) for each in sources)
    if 20 * sum(counts.values()) > (total := sum(len(each.table) for each in sources)):
        causes = ", ".join(f"{count:,} by {setting}" for setting, count in counts.items() if count)
        warn_on_first_rank(
            f"CodecConfig's default filters remove {sum(counts.values()):,} of the {total:,} "
            f"items: {causes}. To keep them, change those settings, and check encodec_sr."
        )
